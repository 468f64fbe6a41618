"""Sending single flows through a live lab, from h1 to its last host, and seeing where they went."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from isn_controller.topology.file import load_topology
from tests.support.live_lab import live_lab
from tests.support.processes import BIN, eventually

TRAFFIC = [sys.executable, Path(__file__).with_name("traffic.py")]
SIZE = 100_000
#: A lab's start costs a second a host, so most tests take the least fabric that shows their point.
SHAPES = {
    "three-tiers": "pods: 2, leaves: 1, spines: 2, cores: 4, hosts_per_leaf: 2",
    "two-hosts": "leaves: 2, spines: 4, hosts_per_leaf: 1",
    "four-hosts": "leaves: 2, spines: 2, hosts_per_leaf: 2",
    "two-cores": "pods: 2, leaves: 1, spines: 2, cores: 2, hosts_per_leaf: 2",
    "parallel": "leaves: 2, spines: 2, parallel: 2, hosts_per_leaf: 1",
    "two-uplinks": "leaves: 2, spines: 2, hosts_per_leaf: 3",
}


def fabric(folder, name):
    if name not in SHAPES:
        return name
    (file := folder / f"{name}.yaml").write_text(
        f"version: 1\nclos: {{{SHAPES[name]}, rate: 25Mbps}}"
    )
    return str(file)


@contextmanager
def lab_with_sink(folder, topology, *arguments):
    with live_lab(folder, topology := fabric(folder, topology), *arguments) as lab:
        lab.topology = topology
        lab.addresses = {host.name: host.nics[0].ip for host in load_topology(topology).hosts}
        lab.last = list(lab.addresses)[-1]
        with lab.spawn(lab.last, *TRAFFIC, "sink", stdout=subprocess.PIPE) as sink:
            sink.stdout.readline()
            yield lab


@contextmanager
def announced(lab, ports, wait=True, **fields):
    """Hold intents. With `wait`, give their assignments, and see them gone at the end."""
    common = {"src": "h1", "dst": lab.last, "dst_port": 7000, **fields}
    intents = json.dumps([{"id": str(port), "src_port": port, **common} for port in ports])
    with lab.spawn("h1", *TRAFFIC, "hold", intents, stdout=subprocess.PIPE) as holder:
        yield wait and json.loads(holder.stdout.readline())
    eventually(lambda: not wait or not lab.flows())


def carriers(sent, size=SIZE):
    return {name for name, count in sent.items() if count >= size}


def taken(lab, port):
    """Send one TCP flow, and return the switch ports that carried its data."""
    with lab.counting() as sent:
        lab.output("h1", *TRAFFIC, "send", "10.0.1.1", lab.addresses[lab.last], port, SIZE)
    return carriers(sent)


def taken_by_roce(lab, ports, times=1):
    """Send UDP 4791 from these ports, and return the switch ports that carried at least one's.

    While ISN learns a hash, the answers to its probes come to about as much as one time sends.
    """
    with lab.counting() as sent:
        lab.output("h1", *TRAFFIC, "roce", lab.addresses[lab.last], *[*ports] * times)
    return carriers(sent, 12_000 * times)


def uplinks_in_use(lab):
    """Return the uplinks of leaf-spine-8 that carry the running traffic, ACKs aside."""
    before = sum(lab.sent_bytes().values())
    with lab.counting() as sent:
        eventually(lambda: sum(lab.sent_bytes().values()) > before + 8e6)
    uplinks = {f"leaf{leaf}:{port}" for leaf in (1, 2) for port in (5, 6, 7, 8)}
    return carriers(sent, max(sent[port] for port in uplinks) / 5) & uplinks


def check_steering(lab):
    """Steer flows over every path, and see that each takes its own with no rule to make it."""
    for protocol, dst_port in (("tcp", 7000), ("udp", 4791)):
        fields = {"can_reconnect": True, "protocol": protocol, "dst_port": dst_port}
        with announced(lab, range(25_000, 25_004), **fields) as assignments:
            assert {(a["mechanism"], a["state"]) for a in assignments.values()} == {
                ("steer", "confirmed")
            }
            stripes = [assignment["stripes"][0] for assignment in assignments.values()]
            assert len({tuple(stripe["path"]) for stripe in stripes}) == 4 and lab.pins() == 0
            for stripe in stripes:
                if protocol == "tcp":
                    used = taken(lab, stripe["src_port"])
                else:
                    label = stripe["flow_label"]
                    used = taken_by_roce(lab, [0xC000 | (label & 0x3FFF) ^ label >> 14], times=5)
                assert used == set(stripe["path"][1:]), (protocol, used, stripe)


def isn(lab, *arguments):
    return lab.run("h1", BIN / "isn", *arguments)
