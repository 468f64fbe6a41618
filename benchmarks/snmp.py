"""What reading 536 routers of 128 ports every 10 s costs the daemon. Needs an idle machine.

The routers are simulated, in another process, and answer SNMPv2c on loopback. All their ports are
busy, and half of them refresh their counters only every 5 s. The daemon is the real one.
"""

import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import grpc
import numpy as np

from benchmarks.targets import Targets
from isn_common.descriptors import allow_more_descriptors
from isn_controller.southbound.snmp import mib
from isn_controller.topology.file import dump_topology
from tests.support import snmp_routers
from tests.support.clients import Operator, session
from tests.support.fabrics import clos
from tests.support.processes import daemon, eventually

#: No regular fabric of such routers has just 512.
SHAPE = {"pods": 32, "leaves": 8, "spines": 5, "cores": 120, "parallel": 4, "hosts_per_leaf": 108}
ROUTERS = 536
PORTS = 128
LOAD_BPS = 50e9
SETTLING_SECONDS = 35
SECONDS = 60


def serve_routers(file: Path, connection: Connection) -> None:
    allow_more_descriptors()
    with snmp_routers.serving(clos(**SHAPE)) as (fabric, routers):
        for number, router in enumerate(routers.values()):
            router.cache_seconds = 5 + number / 1e4 if number % 2 else 0
            for port in router.links:
                for column in (mib.IF_HC_OUT_OCTETS, mib.IF_HC_IN_OCTETS):
                    router.set_rate(column, port, LOAD_BPS / 8)
        file.write_text(dump_topology(fabric.topology))
        connection.send([len(router.links) for router in routers.values()])
        connection.recv()


def cpu_seconds(pid: int) -> float:
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def watch(pid: int, address: str, seconds: float) -> tuple[float, float, float]:
    """Return the daemon's share of a core, and an agent's 99th percentile and longest wait."""
    waits = []
    began = time.monotonic()
    cpu_before = cpu_seconds(pid)
    with grpc.insecure_channel(address) as channel, session(channel, timeout=None) as ask:
        ask()
        while (asked_at := time.monotonic()) < began + seconds:
            ask()
            waits.append(time.monotonic() - asked_at)
            time.sleep(0.1)
    share = (cpu_seconds(pid) - cpu_before) / (time.monotonic() - began)
    return share, float(np.percentile(waits, 99)), max(waits)


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "fabric.yaml")
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve_routers, args=(file, theirs), daemon=True).start()
        assert ours.recv() == [PORTS] * ROUTERS
        with daemon(file) as process:
            idle = watch(process.pid, process.address, 10)
        secrets = snmp_routers.write_credentials(Path(folder))
        with daemon(file, "--snmp", secrets, "--snmp-interval", "10s") as process:
            operator = Operator(process.address)
            starting = watch(process.pid, process.address, SETTLING_SECONDS)
            eventually(lambda: operator.status()["answering_routers"] == ROUTERS)
            polling = watch(process.pid, process.address, SECONDS)
            loads = [link["measured_bps"] for link in operator.links()["links"]]
        ours.send(None)
    for name, (share, usual, longest) in zip(
        ("without --snmp", "while it first reads all tables", "polling"),
        (idle, starting, polling),
        strict=True,
    ):
        print(
            f"       {name}: {share:.1%} of a core; an agent waits {1e3 * usual:.1f} ms 1 time in "
            f"100, and {1e3 * longest:.1f} ms at most"
        )
    errors = np.abs(np.array(loads, np.float64) / LOAD_BPS - 1)
    print(
        f"       loads are off by {np.nanmedian(errors):.2%}, and at worst {np.nanmax(errors):.2%}"
    )
    targets.check("the daemon's share of a core", polling[0], "<", 0.2)
    targets.check("an agent's longest wait, ms", 1e3 * polling[2], "<=", 100)
    targets.check("directions of links with no load known", np.isnan(errors).sum(), "<=", 0)
    targets.exit()


if __name__ == "__main__":
    main()
