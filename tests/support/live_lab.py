"""Driving `isn-lab up` and `exec` as a user would."""

import json
import os
import re
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from isn_lab.testbed.services import STATE_FILE, TOPOLOGY_FILE
from tests.support.bridges import count_pins
from tests.support.processes import BIN, eventually, run, started


class LiveLab(ExitStack):
    def __init__(self, folder, process):
        super().__init__()
        self.folder, self.process = folder, process
        self.state = json.loads((folder / "lab.json").read_text())
        self._address = next(iter(self.state["nodes"].values()))["environment"]["ISN_CONTROLLER"]
        self.controller_pid = self.state["controller_pid"]

    def run(self, node, *command, **options):
        return run("isn-lab", "exec", "--dir", self.folder, node, "--", *command, **options)

    def _entering(self, node):
        """nsenter starts a hundred times faster than `exec`. None is where the controller runs."""
        place = self.state["nodes"][node] if node else {"pid": 1, "environment": {}}
        folder = f"/proc/{self.state['pid']}/root/proc/{place['pid']}/ns"
        enter = [f"--net={folder}/net", f"--pid={folder}/pid", f"--mount={folder}/mnt"]
        return ["/usr/bin/nsenter", *enter], os.environ | place["environment"]

    def output(self, node, *command):
        enter, environment = self._entering(node)
        done = run(*enter, *command, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, node, *command, **options):
        return started("isn-lab", "exec", "--dir", self.folder, node, "--", *command, **options)

    def spawn(self, node, *command, **options):
        """Like `start`, but quick. The only signal that reaches the command is its end."""
        enter, environment = self._entering(node)
        return started(*enter, "setpriv", "--pdeathsig=KILL", *command, env=environment, **options)

    def bridge(self, switch):
        return self.state["nodes"][switch]["environment"]["ISN_BRIDGE"]

    def ofctl(self, switch, command, *arguments):
        return self.output(
            switch, "ovs-ofctl", "-OOpenFlow13", command, self.bridge(switch), *arguments
        )

    @cached_property
    def _asker(self):
        script, pipe = Path(__file__).with_name("asker.py"), subprocess.PIPE
        node = next(iter(self.state["nodes"]))
        return self.enter_context(self.spawn(node, BIN / "python", script, stdin=pipe, stdout=pipe))

    def ask(self, question):
        print(question, file=self._asker.stdin, flush=True)
        time.sleep(0.03)  # those who ask in a loop leave the lab some CPU
        return json.loads(self._asker.stdout.readline())

    def flows(self):
        flows = self.ask("flows")
        assert flows is not None
        return flows

    def links(self):
        return self.ask("links")

    def signal_controller(self, name):
        self.output("leaf1", "sh", "-c", f"kill -{name} {self.controller_pid}")

    def kill_controller(self):
        self.signal_controller("KILL")
        return time.monotonic()

    def start_controller(self, *options):
        """Start one in place of the lab's own, on the same state."""
        command = [
            BIN / "isn",
            "controller",
            f"--topology={TOPOLOGY_FILE}",
            f"--state={STATE_FILE}",
        ]
        command += ["--insecure", f"--listen={self._address}", *options]
        script = f'echo $$; exec nice -n -10 "$@" 2>>{self.folder}/controller.log'
        process = self.spawn(None, "sh", "-c", script, "sh", *command, stdout=subprocess.PIPE)
        self.controller_pid = int(self.enter_context(process).stdout.readline())
        eventually(lambda: self.ask("forwarding"))

    def _inside(self, name):
        return Path(f"/proc/{self.state['pid']}/root/proc/{name}").read_text()

    def _routers(self):
        return {
            name: node["pid"]
            for name, node in self.state["nodes"].items()
            if not {"ISN_BRIDGE", "ISN_AGENT"} & node["environment"].keys()
        }

    def dump_all(self, command):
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
            for switch, dump in self.dump_all("dump-ports").items()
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
        if self._routers():  # Linux has three rules of its own, and --hash crc has marks
            rules = self.output("leaf1", "ip", "rule").splitlines()
            return sum("fwmark" not in rule for rule in rules) - 3
        return sum(map(count_pins, self.dump_all("dump-flows").values()))


@contextmanager
def live_lab(folder, topology, *arguments):
    command = ["up", "--topology", topology, "--dir", folder, *arguments]
    with started("isn-lab", *command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        with LiveLab(folder, process) as lab:
            yield lab
