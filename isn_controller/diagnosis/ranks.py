"""Finding the rank that the others wait for."""

from collections import defaultdict
from statistics import median_high
from typing import NamedTuple

from isn.v1.diagnosis_pb2 import Finding
from isn_controller.diagnosis.snapshot import JobSnapshot
from isn_controller.errors import counted, some

#: Others must wait for this part of the time: by ranks' own clocks, and as seen from outside.
_BEHIND, _SEEN_BEHIND = 0.15, 0.2
_ADVICE = "Look at its accelerator, its CPU, its input pipeline and its share of the work."


class Timed(NamedTuple):
    host: str
    seconds: float
    communicating: float


def timed_ranks(snapshot: JobSnapshot) -> dict[int, Timed]:
    """Return the ranks that report their own time."""
    found = {}
    for agent, telemetry in snapshot.windows.telemetry.items():
        host = snapshot.fabric.nics[telemetry.nics[0]].node if telemetry.nics else agent
        for rank, seconds, part in snapshot.windows[agent].ranks(snapshot.job):
            found[rank] = Timed(host, seconds, part)
    return found


def slow_by_clocks(ranks: dict[int, Timed]) -> Finding | None:
    """Ranks leave a collective together, so the one that comes last spends least time in it."""
    parts = [each.communicating for each in ranks.values()]
    if min(parts) > (usual := median_high(parts)) - _BEHIND:
        usual = max(parts)  # the slow ones may be the majority
    slow = [rank for rank, each in ranks.items() if each.communicating <= usual - _BEHIND]
    if not slow:
        return None
    slow.sort(key=lambda rank: ranks[rank].communicating)
    least = ranks[slow[0]].communicating
    named = some([f"{rank} on {ranks[rank].host}" for rank in slow])
    who = (
        f"Rank {named} is slow: it spends"
        if len(slow) == 1
        else f"Ranks {named} are slow: they spend up to"
    )
    text = (
        f"{who} {1 - least:.0%} of the time outside collectives, and the others {1 - usual:.0%}. "
        "They wait for the difference."
    )
    hosts = list(dict.fromkeys(ranks[rank].host for rank in slow))
    return Finding(
        kind="slow_rank", text=text, advice=_ADVICE, cost=usual - least, ranks=slow, hosts=hosts
    )


def slow_by_connections(snapshot: JobSnapshot) -> Finding | None:
    """Find the hosts that are waited for, and that themselves wait for nobody.

    A receiver waits for a sender that it has prompted, and a sender for a receiver that does not
    read. A host whose flows in and out are busy for different times is waiting for the network.
    """
    awaited, waits, busy_in, busy_out = (defaultdict[str, float](float) for _ in range(4))
    prompted, unread = snapshot.column("prompted"), snapshot.column("receiver_limited")
    busy, nics = snapshot.busy, snapshot.fabric.nics
    for row in snapshot.rows:
        src, dst = (nics[nic].node for nic in snapshot.nics(row))
        for table, host, part in (
            (awaited, src, prompted[row]),
            (waits, dst, prompted[row]),
            (awaited, dst, unread[row]),
            (waits, src, unread[row]),
            (busy_out, src, busy[row]),
            (busy_in, dst, busy[row]),
        ):
            table[host] = max(table[host], part)
    lead = {h: part - waits[h] - abs(busy_in[h] - busy_out[h]) for h, part in awaited.items()}
    slow = sorted((host for host in lead if lead[host] >= _SEEN_BEHIND), key=lambda h: -lead[h])
    if not slow or len(slow) > len(lead) / 2:
        return None
    who = slow[0] if len(slow) == 1 else f"each of {counted(len(slow), 'host')} ({some(slow)})"
    text = (
        f"A rank on {who} is probably slow: for {lead[slow[0]]:.0%} of the time its peers are "
        "ready, and it neither sends nor reads."
    )
    return Finding(kind="slow_rank", text=text, advice=_ADVICE, cost=lead[slow[0]], hosts=slow)
