"""A run on a topology: its hosts, and the bandwidth of its ring under ECMP and under ISN."""

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.allocator.paths import plan_paths
from isn_controller.defaults import DEFAULT_HEADROOM
from isn_controller.errors import InputError, suggestion
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.inventory import Inventory, inventory_of
from isn_tools.energy.recording import Rank, Run
from isn_tools.plan.prediction import Simulator
from isn_tools.plan.solution import Options, Solution
from isn_tools.plan.traffic import Demand, Traffic

#: What SynCCL may split a ring's flow over.
_STRIPES = 4
_EFFORT = 200_000


def rank_nics(run: Run, fabric: Fabric, hosts: list[str]) -> list[int]:
    """Return each recorded rank's NIC: from `hosts`, or by its address or its host's name."""
    names = {name.casefold(): name for name in fabric.host_nics}

    def nic_of(rank: Rank) -> int | None:
        if rank.place and rank.place[0] in fabric.nic_at:
            return fabric.nic_at[rank.place[0]]
        host = rank.header.host.casefold()
        if not (name := names.get(host) or names.get(host.partition(".")[0])):
            return None
        index, nics = rank.header.device[0], fabric.training_nics(name)
        return nics[int(index[:9]) % len(nics) if index.isdecimal() else 0]

    if hosts:
        seats = _seats(fabric, hosts, -(-run.size // len(hosts)) * len(hosts))
    elif None not in (found := list(map(nic_of, run.ranks))):
        return [nic for nic in found if nic is not None]
    elif set(found) == {None}:
        seats = _first_seats(fabric, run.size)
        run.notes.append(
            f"{fabric.topology.name} has none of the run's hosts, so the ranks are put on its "
            "first ones, in order. --hosts chooses others."
        )
    else:
        lost = run.ranks[found.index(None)].header
        raise InputError(
            f"rank {lost.rank} ran on {lost.host!r:.80}, which {fabric.topology.name} lacks; name "
            f"the ranks' hosts in order with --hosts{suggestion(lost.host, fabric.host_nics)}"
        )
    return [seats[rank.header.rank] for rank in run.ranks]


def inventories(fabric: Fabric, nics: list[int]) -> list[Inventory]:
    hosts = {host.name: host for host in fabric.topology.hosts}
    return [inventory_of(hosts[fabric.nics[nic].node]) for nic in nics]


def ring_of(run: Run, fabric: Fabric, hosts: list[str], ranks: int) -> list[int]:
    """Return the NICs in the order of the ring: as given, as recorded, or as the topology lists."""
    if hosts:
        return _seats(fabric, hosts, ranks)
    if ranks != run.size or ranks != len(run.ranks):
        run.notes.append("The saving is for a ring over the topology's first hosts, in order.")
        return _first_seats(fabric, ranks)
    nics, order = rank_nics(run, fabric, []), [0]
    for _ in range(ranks - 1):
        place = run.ranks[order[-1]].place
        order.append((place[1] if place else order[-1] + 1) % ranks)
    return [nics[rank] for rank in order] if len(set(order)) == ranks else nics


def _first_seats(fabric: Fabric, ranks: int) -> list[int]:
    seats: list[int] = []
    for host in fabric.topology.hosts:
        if host.nics and len(seats) < ranks:
            seats += _seats(fabric, [host.name], len(fabric.gpu_nics(host.name)))
    if len(seats) < ranks:
        raise InputError(f"{fabric.topology.name} has {len(seats):,} accelerators, not {ranks:,}")
    return seats[:ranks]


def _seats(fabric: Fabric, hosts: list[str], ranks: int) -> list[int]:
    """Deal the ranks to the hosts in equal runs, and a host's ranks to its NICs in turn."""
    if ranks % len(hosts):
        raise InputError(f"{ranks:,} ranks do not divide evenly among {len(hosts):,} --hosts")
    own = [
        fabric.training_nics(host) if host in fabric.host_nics else [fabric.nic(host)]
        for host in hosts
    ]
    return [nics[i % len(nics)] for nics in own for i in range(ranks // len(hosts))]


def ring_bandwidths(fabric: Fabric, ring: list[int]) -> tuple[FloatArray, float]:
    """Return the slowest hop's rate under each of many hashes, and under ISN's plan."""
    hops = zip(ring, ring[1:] + ring[:1], strict=True)
    flows = [
        Demand(src, dst, "run", "ring", 1e9)
        for src, dst in hops
        if fabric.nics[src].node != fabric.nics[dst].node
    ]
    if not flows:
        raise InputError("all ranks are on one host, so no path matters; spread them with --hosts")
    options = Options(DEFAULT_HEADROOM, 1e9, _STRIPES, by_pair=False)
    solution = Solution(fabric, Traffic(flows), options, plan_paths)
    for flow in np.flatnonzero(~solution.reachable):
        raise InputError(f"the ring is broken: {solution.reason(int(flow))}")
    ecmp, isn = Simulator(solution).compare(max(5, min(200, _EFFORT // len(flows))))
    # ISN does not pace flows that share no full link, so its headroom costs them nothing.
    planned = 8e9 / float(np.median(isn.seconds)) / (1 - DEFAULT_HEADROOM)
    return 8e9 / ecmp.seconds[:, 0], planned
