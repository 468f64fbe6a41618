"""The real daemon under load, with Open vSwitch bridges that have no hosts. Needs an idle machine.

python -m benchmarks.load [agents] [rules] [experts]
"""

import asyncio
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.targets import Targets
from isn.v1 import flow_pb2
from isn_common.descriptors import allow_more_descriptors
from tests.support.clients import Operator
from tests.support.crowd import announce_at_once, echoing, fabric, permutations
from tests.support.processes import eventually

Intents = list[flow_pb2.Intent]
RULES_FABRIC = "leaves: 8, spines: 8, hosts_per_leaf: 16"


def peak_mb(process: Any) -> float:
    return (
        int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1e3
    )


def cpu_seconds(process: Any) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def agents(targets: Targets) -> None:
    with fabric("leaves: 32, spines: 8, hosts_per_leaf: 32") as (_, process):
        with echoing(process) as echoes:
            answered, settled = asyncio.run(
                announce_at_once(process.address, permutations(1024, 16))
            )
        targets.check("1,024 agents of 16 flows: the last is answered in, s", answered, "<", 2)
        targets.check("the daemon's peak memory, MB", peak_mb(process), "<", 1000)
        targets.check("the slowest OpenFlow echo, s", max(echoes), "<", 5)
        targets.check("switches that disconnected", process.said().count("disconnected"), "<=", 0)
        print(f"       all confirmed in {settled:.2f} s; median echo {1e3 * median(echoes):.1f} ms")


def pins_written(bridges: Any, process: Any) -> list[float]:
    """Wait for the daemon to rest, since asking would slow it. Return when each pin was written."""
    used = -1.0
    while (now := cpu_seconds(process)) - used > 0.4:
        used = now
        time.sleep(1)
    return pin_times(bridges)


def pin_times(bridges: Any) -> list[float]:
    written = []
    for name in bridges.names:
        asked_at, dump = time.monotonic(), bridges.ofctl("dump-flows", name)
        ages = re.findall(r"duration=([\d.]+)s.*priority=[23]\d\d,", dump)
        written += [asked_at - float(age) for age in ages]
    return written


def submit(bridges: Any, process: Any, intents: Intents) -> tuple[list[float], float]:
    """Return when each pin was written, and the seconds from the submission to the last."""
    began = time.monotonic()
    Operator(process.address).call("Submit", intents=intents)
    written = pins_written(bridges, process)
    print(f"{len(intents):,} flows: {len(written):,} pins in {max(written) - began:.2f} s")
    return written, max(written) - began


def per_second(written: list[float]) -> float:
    return len(written) / (max(written) - min(written))


def rules(targets: Targets) -> None:
    seconds = []
    for each in (25, 250):
        with fabric(RULES_FABRIC) as (bridges, process):
            intents = [intent for host in permutations(128, each) for intent in host]
            new, whole = submit(bridges, process, intents)
            seconds.append(whole)
            bridges.daemon.kill()
            bridges.daemon.wait()
            time.sleep(1)
            bridges.start_switch_daemon()
            eventually(Operator(process.address).forwarding)
            restored = pins_written(bridges, process)
    targets.check("pins missing after a restart of Open vSwitch", len(new) - len(restored), "<=", 0)
    targets.check("rules a second, into restarted switches", per_second(restored), ">=", 20_000)
    targets.check("rules a second, for new flows", per_second(new), ">=", 20_000)
    targets.check("ten times the flows: times as long", seconds[1] / seconds[0], "<=", 11)


def experts(targets: Targets) -> None:
    """Groups of 8 hosts under different leaves. Each NIC sends RoCE to the other hosts' 56."""
    shape = "leaves: 64, spines: 32, hosts_per_leaf: 32, rails: 8, max_rules: 2000"
    intents = [
        flow_pb2.Intent(
            id=f"{src}-{dst}-{pair}",
            job=f"experts{src % 32}",
            src=f"h{src + 1}:eth{pair // 8}",
            dst=f"h{dst + 1}:eth{pair % 8}",
            protocol=flow_pb2.PROTOCOL_UDP,
            dst_port=4791,
        )
        for src in range(256)
        for dst in range(src % 32, 256, 32)
        for pair in range(64 * (src != dst))
    ]
    with fabric(shape) as (bridges, process):
        submit(bridges, process, intents)
        print(f"       the daemon's peak memory: {peak_mb(process):.0f} MB")
        flows = (operator := Operator(process.address)).flows()
        fates = Counter(re.sub(r"leaf\d+", "a leaf", f["reason"] or f["state"]) for f in flows)
        print(f"       {dict(fates)}")
        loads = Counter(flow["path"][1] for flow in flows if flow["mechanism"] == "pin").values()
        print(
            f"       pinned flows on an uplink: {min(loads, default=0)} to {max(loads, default=0)}"
        )
        most = max(switch.pins for switch in operator.call("ListSwitches").switches)
        targets.check("the most pins in a switch", most, "<=", 2000)


def main() -> None:
    allow_more_descriptors()
    targets, parts = Targets(), {part.__name__: part for part in (agents, rules, experts)}
    for name in sys.argv[1:] or parts:
        parts[name](targets)
    targets.exit()


if __name__ == "__main__":
    main()
