"""Reading the switches' port counters, and what the machine spent on them."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from isn_controller.topology.model import Port
from isn_lab.testbed.linux import inside, run
from isn_lab.testbed.network import Network


class Counters(NamedTuple):
    seconds: float
    #: By link. A NIC's link is counted at the switch port that receives it.
    bytes: list[int]
    packets: list[int]
    drops: int
    vswitchd_cpu_seconds: float
    #: Of the cores that the lab may use, as a mean.
    idle_seconds: float

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(
            self.seconds - earlier.seconds,
            [now - then for now, then in zip(self.bytes, earlier.bytes, strict=True)],
            [now - then for now, then in zip(self.packets, earlier.packets, strict=True)],
            self.drops - earlier.drops,
            self.vswitchd_cpu_seconds - earlier.vswitchd_cpu_seconds,
            self.idle_seconds - earlier.idle_seconds,
        )


def read_counters(network: Network) -> Counters:
    drops = 0
    for pid in set(network.switches.pids.values()):
        queues = json.loads(run(inside(pid, ["tc", "-json", "-statistics", "qdisc", "show"])))
        drops += sum(queue["drops"] for queue in queues if queue["kind"] == "tbf")
    return glance(network)._replace(drops=drops)


def glance(network: Network) -> Counters:
    """Return all but the drops, which are slow to read."""
    by_interface = {}
    for pid in set(network.switches.pids.values()):
        for line in _read(f"{pid}/net/dev").splitlines()[2:]:
            name, *values = line.replace(":", " ").split()
            by_interface[pid, name] = list(map(int, values))

    def of(port: Port) -> list[int]:
        return by_interface[network.pids[port.node], network.interface(port)]

    ports = network.fabric.ports
    counts = [
        of(ports[link ^ 1])[0:2] if port.node in network.host_pids else of(port)[8:10]
        for link, port in enumerate(ports)
    ]
    tick, vswitchd_ticks = os.sysconf("SC_CLK_TCK"), 0
    if daemon := network.switches.vswitchd_pid:
        vswitchd_ticks = sum(map(int, _read(f"{daemon}/stat").rpartition(")")[2].split()[11:13]))
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    idle = [row[4:6] for row in map(str.split, _read("stat").splitlines()) if row[0] in cores]
    return Counters(
        seconds=time.monotonic(),
        bytes=[count[0] for count in counts],
        packets=[count[1] for count in counts],
        drops=0,
        vswitchd_cpu_seconds=vswitchd_ticks / tick,
        idle_seconds=sum(int(a) + int(b) for a, b in idle) / tick / len(cores),
    )


def peak_memory_bytes(pid: int) -> int:
    return 1024 * int(_read(f"{pid}/status").partition("VmHWM:")[2].split()[0])


def _read(name: str) -> str:
    return Path("/proc", name).read_text()
