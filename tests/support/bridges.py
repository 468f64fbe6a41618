"""A real Open vSwitch whose ports are joined by patches. It needs no root, and has no hosts."""

import json
import os
import re
import socket
import subprocess
from contextlib import ExitStack

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from tests.support.processes import eventually, started

STRAY_ADDRESS = "10.99.99.99"


def count_pins(dump):
    return len(re.findall(r"priority=[23]\d\d,", dump))


def stray_pin(dump):
    """Return a copy of one of a switch's pins, for an address that no flow can claim."""
    pin = next(line for line in dump.splitlines() if count_pins(line))
    return re.sub(r"nw_src=[\d.]+", f"nw_src={STRAY_ADDRESS}", pin)


class Bridges(ExitStack):
    """A bridge for each switch of a topology, under the switch's name."""

    def __init__(self, folder, topology):
        super().__init__()
        self.folder, self.fabric = folder, Fabric(load_topology(str(topology)))
        self.names = list(self.fabric.switch_index)
        places = {f"OVS_{name}DIR": str(folder) for name in ("RUN", "DB", "LOG", "SYSCONF")}
        self._environment = os.environ | places | {"PATH": os.environ["PATH"] + ":/usr/sbin"}
        self.tool("ovsdb-tool", "create", folder / "conf.db")
        self._start("ovsdb-server", folder / "conf.db", f"--remote=punix:{folder}/db.sock")
        eventually((folder / "db.sock").exists)
        self.vsctl("--no-wait", "init")
        self._far = {port: self.fabric.ports[n ^ 1] for n, port in enumerate(self.fabric.ports)}
        self.add({switch.name: switch.dpid for switch in self.fabric.topology.switches})
        self.start_switch_daemon()
        self.vsctl("init")

    def add(self, dpids):
        """Add bridges. ovs-vsctl would take minutes over thousands of ports."""
        rows = []

        def insert(table, **row):
            rows.append({"op": "insert", "table": table, "row": row, "uuid-name": f"r{len(rows)}"})
            return ["named-uuid", rows[-1]["uuid-name"]]

        def port(near, far):
            name, patch = f"{near.node}-{near.name}", far.node in self.names
            peer = ["map", [["peer", f"{far.node}-{far.name}"]] * patch]
            kind = {"type": "patch" if patch else "dummy", "ofport_request": int(near.name)}
            return insert(
                "Port", name=name, interfaces=insert("Interface", name=name, options=peer, **kind)
            )

        def bridge(name, dpid):
            return insert(
                "Bridge",
                name=name,
                datapath_type="dummy",
                fail_mode="secure",
                protocols="OpenFlow13",
                other_config=["map", [["datapath-id", f"{dpid:016x}"]]],
                ports=["set", [port(*ends) for ends in self._far.items() if ends[0].node == name]],
            )

        added = ["bridges", "insert", ["set", [bridge(*each) for each in dpids.items()]]]
        rows.append({"op": "mutate", "table": "Open_vSwitch", "where": [], "mutations": [added]})
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(f"{self.folder}/db.sock")
            request = {"id": 0, "method": "transact", "params": ["Open_vSwitch", *rows]}
            sock.sendall(json.dumps(request).encode())
            sock.recv(1)

    def start_switch_daemon(self):
        self.daemon = self._start("ovs-vswitchd", "--enable-dummy=override", "--disable-system")

    def _start(self, *command):
        quiet = ["-vconsole:off", "--pidfile", "--log-file"]
        return self.enter_context(started("/usr/bin/env", *command, *quiet, env=self._environment))

    def tool(self, *command, **options):
        done = subprocess.run(
            list(map(str, command)),
            env=self._environment,
            capture_output=True,
            text=True,
            **options,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def vsctl(self, *arguments):
        return self.tool("ovs-vsctl", "--timeout=120", *arguments)

    def ofctl(self, command, *arguments, **options):
        return self.tool("ovs-ofctl", "-OOpenFlow13", command, *arguments, **options)

    def connect(self, *targets, names=None):
        """Point bridges at controllers. Open vSwitch empties its tables on the first."""
        commands = []
        for name in names or self.names:
            ids = [f"@{name}_{number}" for number in range(len(targets))]
            for record, target in zip(ids, targets, strict=True):
                target = target if target.startswith("ssl:") else f"tcp:{target}"
                commands += ["--", f"--id={record}", "create", "Controller", f'target="{target}"']
                commands += ["max_backoff=1000", "connection_mode=out-of-band"]
            commands += ["--", "set", "Bridge", name, f"controller={','.join(ids)}"]
        self.vsctl(*commands)

    def limit_routes(self, name, most):
        table = ["--id=@t", "create", "Flow_Table", f"flow_limit={most}", "overflow_policy=refuse"]
        self.vsctl("--", *table, "--", "set", "Bridge", name, "flow_tables=1=@t")

    def rules(self, name):
        return sorted(self.ofctl("dump-flows", name, "--no-stats").splitlines())

    def groups(self, name):
        return sorted(self.ofctl("dump-groups", name).splitlines()[1:])

    def tables(self):
        return {name: self.rules(name) + self.groups(name) for name in self.names}

    def pins(self):
        return sum(count_pins(self.ofctl("dump-flows", name)) for name in self.names)

    def youngest(self):
        """Return the age in seconds of the rule that was last written."""
        dumps = "".join(self.ofctl("dump-flows", name) for name in self.names)
        return min(map(float, re.findall(r"duration=([\d.]+)s", dumps)))

    def way(self, src, dst, port=1):
        """Return the bridges that a RoCE packet crosses, or None if it does not reach a host."""
        fabric = self.fabric
        first = fabric.ports[fabric.graph.nic_link[fabric.nic(src)] ^ 1]
        a, b = (fabric.addresses[fabric.nic(host)] for host in (src, dst))
        flow = f"in_port={first.name},udp,nw_src={a},nw_dst={b},udp_src={port},udp_dst=4791"
        trace = self.tool("ovs-appctl", "ofproto/trace", first.node, flow)
        return None if "actions: drop" in trace else re.findall(r'bridge\("(\w+)"\)', trace)
