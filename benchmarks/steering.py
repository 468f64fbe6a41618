"""Learning routers' hashes at their real size: 1,024 hosts, and three tiers of 64 uplinks.

Simulated. The controller is the real one, and its computing counts as time. Routers have seeds and
orders of next hops of their own, one address each, and SONiC's policer. Nothing is declared.
Each job is a ring of all hosts in random order, so the leaves' uplinks are nearly all in use.
"""

import random
import sys
from collections.abc import Callable

from benchmarks.targets import Targets, print_table
from isn_controller.flows.intents import State
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol
from tests.support.fabrics import clos
from tests.support.hashing import good_hash
from tests.support.silicon import SiliconBench, count_alone, crc16, crc32, crc_by_tier, unnumbered

SHAPE = {"pods": 4, "leaves": 4, "hosts_per_leaf": 64, "spines": 64, "cores": 4096}
HOSTS = 1024
HASHES: dict[str, Callable[[str, bytes], int]] = {
    "mixed": crc_by_tier,
    "crc16": crc16,
    "crc32": crc32,
    "not-linear": good_hash,
}
#: Between jobs.
PAUSE_SECONDS = 30
#: How long a rank waits for a queue pair's port.
PATIENCE_SECONDS = 1.0


def shuffled(seed: int) -> list[int]:
    return random.Random(seed).sample(range(HOSTS), HOSTS)


def steer_ring(bench: SiliconBench, seed: int) -> tuple[float, float, float, int]:
    """Return the time until no flow waits, the parts that are steered and alone, and the probes."""
    probes = len(bench.probed)
    intents = bench.ring(shuffled(seed), f"job{seed}")

    def none_waits() -> bool:
        told = bench.told.get("agent", {})
        return all(each.id in told and told[each.id].state is not State.PLANNED for each in intents)

    seconds = bench.run_until(none_waits, 120)
    paths = bench.wire_paths(intents)
    probes = len(bench.probed) - probes
    bench.withdraw_all()
    return seconds, len(paths) / HOSTS, count_alone(paths) / HOSTS, probes


def connect_ring(bench: SiliconBench, seed: int) -> tuple[float, float, float, int]:
    """The same for queue pairs that all connect at once. One with no offer takes a random port."""
    probes = len(bench.probed)
    nics = shuffled(seed)
    names = bench.fabric.nic_names
    pairs = zip(nics, nics[1:] + nics[:1], strict=True)
    requests = [bench.ask(names[src], names[dst], job=f"job{seed}") for src, dst in pairs]
    seconds = bench.run_until(lambda: len(bench.offers) == HOSTS, PATIENCE_SECONDS)
    paths = []
    for request in requests:
        offer = bench.offers.get(("agent", request.id, 0))
        port = (offer and offer.port) or bench.random.randrange(0xC000, 0x10000)
        header = Header(request.src, request.dst, Protocol.UDP, port, ROCE_PORT)
        paths.append(bench.hashed_path(header))
    steered = sum(not offer.reason for offer in bench.offers.values())
    return seconds, steered / HOSTS, count_alone(paths) / HOSTS, len(bench.probed) - probes


def alone_under_ecmp(bench: SiliconBench) -> float:
    nics = shuffled(1)
    headers = (
        Header(src, dst, Protocol.UDP, bench.random.randrange(0xC000, 0x10000), ROCE_PORT)
        for src, dst in zip(nics, nics[1:] + nics[:1], strict=True)
    )
    return float(count_alone(list(map(bench.hashed_path, headers))) / HOSTS)


def main() -> None:
    targets = Targets()
    fabric = unnumbered(clos(**SHAPE))
    rows: list[list[object]] = [["hash", "job", "seconds", "steered", "alone", "probes"]]
    for name in sys.argv[1:] or HASHES:
        bench = SiliconBench(fabric, HASHES[name], counts_cpu=True)
        bench.attach_agents()
        found = {"first": steer_ring(bench, 1)}
        bench.rest(PAUSE_SECONDS)
        found["later"] = steer_ring(bench, 2)
        bench.rest(2)
        found["queue pairs"] = connect_ring(bench, 3)
        for job, (seconds, steered, alone, probes) in found.items():
            rows.append([name, job, f"{seconds:.1f}", f"{steered:.1%}", f"{alone:.1%}", probes])
        rows.append([name, "ECMP", "", "", f"{alone_under_ecmp(bench):.1%}", ""])
        if name == "not-linear":
            targets.check(f"{name}: flows on conflict-free paths", found["first"][2], ">=", 0.99)
            targets.check(f"{name}: seconds for that", found["first"][0], "<=", 60)
        else:
            for job, most in (("first", 30), ("later", 2)):
                targets.check(f"{name}: the {job} job's flows steered", found[job][1], ">=", 1)
                targets.check(f"{name}: seconds for that", found[job][0], "<=", most)
        targets.check(f"{name}: a router's probes in a second", bench.busiest_second(), "<", 100)
    print_table("Rings of 1,024 hosts (simulated); alone: on links of their own", rows)
    targets.exit()


if __name__ == "__main__":
    main()
