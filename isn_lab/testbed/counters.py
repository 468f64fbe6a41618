"""Reading the switches' port counters, and what the machine spent on them."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from isn_lab.testbed.linux import run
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
    queues = json.loads(run(["tc", "-json", "-statistics", "qdisc", "show"]))
    rows = (line.replace(":", " ").split() for line in _read("net/dev").splitlines()[2:])
    by_interface = {name: list(map(int, values)) for name, *values in rows}
    ports = network.fabric.ports
    counts = [
        by_interface[network.interface(port)][8:10]
        if port.node in network.bridges
        else by_interface[network.interface(ports[link ^ 1])][0:2]
        for link, port in enumerate(ports)
    ]
    tick = os.sysconf("SC_CLK_TCK")
    vswitchd = _read(f"{network.vswitchd_pid}/stat").rpartition(")")[2].split()
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    idle = [row[4:6] for row in map(str.split, _read("stat").splitlines()) if row[0] in cores]
    return Counters(
        seconds=time.monotonic(),
        bytes=[count[0] for count in counts],
        packets=[count[1] for count in counts],
        drops=sum(queue["drops"] for queue in queues if queue["kind"] == "tbf"),
        vswitchd_cpu_seconds=(int(vswitchd[11]) + int(vswitchd[12])) / tick,
        idle_seconds=sum(int(a) + int(b) for a, b in idle) / tick / len(cores),
    )


def peak_memory_bytes(pid: int) -> int:
    return 1024 * int(_read(f"{pid}/status").partition("VmHWM:")[2].split()[0])


def _read(name: str) -> str:
    return Path("/proc", name).read_text()
