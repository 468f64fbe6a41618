"""Driving `isn-lab up` and `exec` as a user would."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import BIN, run, started


class LiveLab:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.state = json.loads((folder / "lab.json").read_text())

    def run(self, node, *command, **options):
        return run("isn-lab", "exec", "--dir", self.folder, node, "--", *command, **options)

    def output(self, node, *command):
        """Return a command's output. nsenter starts a hundred times faster than `exec`."""
        place = self.state["nodes"][node]
        folder = f"/proc/{self.state['pid']}/root/proc/{place['pid']}/ns"
        enter = [f"--net={folder}/net", f"--pid={folder}/pid", f"--mount={folder}/mnt"]
        done = run("/usr/bin/nsenter", *enter, *command, env=os.environ | place["environment"])
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, node, *command, **options):
        return started("isn-lab", "exec", "--dir", self.folder, node, "--", *command, **options)

    def ofctl(self, switch, command, *arguments):
        script = f'ovs-ofctl -O OpenFlow13 {command} "$ISN_BRIDGE" "$@"'
        return self.output(switch, "sh", "-c", script, "sh", *arguments)

    def flows(self):
        return json.loads(self.output("h1", BIN / "isn", "flows", "--json"))["flows"]

    def _inside(self, name):
        return Path(f"/proc/{self.state['pid']}/root/proc/{name}").read_text()

    def _routers(self):
        return {
            name: node["pid"]
            for name, node in self.state["nodes"].items()
            if not {"ISN_BRIDGE", "ISN_AGENT"} & node["environment"].keys()
        }

    def _dump_all(self, command):
        bridges = {
            name: node["environment"]["ISN_BRIDGE"]
            for name, node in self.state["nodes"].items()
            if "ISN_BRIDGE" in node["environment"]
        }
        script = "".join(
            f"ovs-ofctl -O OpenFlow13 {command} {b}; echo @;" for b in bridges.values()
        )
        dumps = self.output(next(iter(bridges)), "sh", "-ec", script).split("@")[:-1]
        return dict(zip(bridges, dumps, strict=True))

    def sent_bytes(self):
        """Return each switch port's own counter."""
        if routers := self._routers():
            rows = (
                (name, line.split())
                for name, pid in routers.items()
                for line in self._inside(f"{pid}/net/dev").splitlines()[2:]
            )
            return {f"{name}:{row[0][:-1]}": int(row[9]) for name, row in rows}
        return {
            f"{switch}:{port}": int(sent)
            for switch, dump in self._dump_all("dump-ports").items()
            for port, sent in re.findall(
                r"port +(\d+):.*?tx pkts=\d+, bytes=(\d+)", dump, re.DOTALL
            )
        }

    @contextmanager
    def counting(self):
        """Give a dictionary that ends up holding the bytes that each port sent meanwhile."""
        before, sent = self.sent_bytes(), {}
        yield sent
        sent.update({port: total - before[port] for port, total in self.sent_bytes().items()})

    def pins(self):
        if self._routers():  # Linux has three rules of its own
            return self.output("leaf1", "ip", "rule").count("\n") - 3
        return sum(dump.count("nw_src=") for dump in self._dump_all("dump-flows").values())


@contextmanager
def live_lab(folder, topology, *arguments):
    command = ["up", "--topology", topology, "--dir", folder, *arguments]
    with started("isn-lab", *command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        yield LiveLab(folder, process)
