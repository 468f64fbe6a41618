"""A job's profile from its NCCL logs: by their calls, or failing those by their connections."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from isn_controller.errors import InputError, counted, some
from isn_tools.plan.nccl_calls import Call, Calls
from isn_tools.plan.nccl_log import NcclLog, read_logs
from isn_tools.profile.draft import Draft
from isn_tools.profile.profile import Pattern
from isn_tools.profile.shapes import Pair, find_shapes

_HOW = "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL"
#: Calls below this part of a process's usual large one, such as a loss's, need not repeat.
_SMALL = 0.001
_POINT_TO_POINT = ("send", "recv")
#: Timestamps may be whole seconds, so a shorter stretch of them says too little.
_LEAST_COARSE_SECONDS = 20


class _Stretch(NamedTuple):
    """The part of one process's calls that is counted."""

    calls: Sequence[Call]
    steps: float
    seconds: float | None


def draft_from_logs(paths: list[Path], step: float | None, steps: int | None) -> Draft:
    """`step` is a step's seconds and `steps` how many the logs hold, where the user says."""
    log, name = read_logs(paths, with_calls=True), some([str(path) for path in paths])
    used = {(key[0], call.comm) for key, own in log.calls.items() for call in set(own.calls)}
    whole = all(comm and len(log.hosts[comm.identity]) == comm.size for _, comm in used)
    if used and whole:
        draft = _from_calls(log, step, steps)
    elif log.connections:
        draft = _from_connections(log, step, bool(used))
    elif used or log.lost:
        raise InputError(f"{name}: the ranks' hosts are not all there; give all logs, of {_HOW}")
    else:
        raise InputError(
            f"{name}: no `[send] via NET` or `opCount` lines; run the job on two or more hosts "
            f"with {_HOW}"
        )
    if not draft:
        raise InputError(f"{name}: nothing is sent from one host to another")
    draft.notes.append(
        "NCCL logs when a call is queued and not when it ends, so the time spent communicating is "
        "unknown. Fill it in with the step, or the job is taken never to compute."
    )
    return draft


def _from_connections(log: NcclLog, step: float | None, has_calls: bool) -> Draft | None:
    pairs = [(each.src.host, each.dst.host, each.use) for each in log.connections]
    if not (pairs := [each for each in pairs if each[0] != each[1]]):
        return None
    hosts = len({host for each in pairs for host in each[:2]})
    direct = find_shapes({each[:2]: 1.0 for each in pairs if each[2] == "p2p"})
    notes = [
        f"From an NCCL log's {counted(len(pairs), 'connection')} among {hosts:,} hosts.",
        "Its calls cannot be placed without the `Init` lines of all ranks, so fill in the bytes."
        if has_calls
        else f"It gives no sizes. Fill in the bytes, or log a few steps with {_HOW}.",
        *direct.notes,
    ]
    parts: dict[Pattern, float | None] = dict.fromkeys(direct.amounts)
    if any(use != "p2p" for *_, use in pairs):
        parts[Pattern.RING] = None
        notes.append("NCCL may connect rings and trees that it never uses. Both count as a ring.")
    if log.lost:
        notes.append(f"{counted(log.lost, 'connection')} with no known receiver are left out.")
    return Draft(parts, hosts, step, None, notes)


def _from_calls(log: NcclLog, step: float | None, steps: int | None) -> Draft | None:
    stretches, step, how = _stretches(log.calls, step, steps)
    rings, direct = defaultdict[str, float](float), defaultdict[Pair, float](float)
    left_out: set[str] = set()
    local = Counter(
        (identity, host)
        for identity, own in log.hosts.items()
        for each in own.values()
        for host in each
    )
    for (host, _), stretch in stretches.items():
        for call, count in Counter(stretch.calls).items():
            assert call.comm
            homes, own = log.hosts[call.comm.identity], local[call.comm.identity, host]
            for peer, size in _sends(call, host, own, homes, left_out):
                if peer:
                    direct[host, peer] += size * count / (stretch.steps or 1)
                else:
                    rings[host] += size * count / (stretch.steps or 1)
    shapes = find_shapes(direct)
    amounts, ring = shapes.amounts, fmean(rings.values()) if rings else 0.0
    if not ring and not shapes.hosts and not left_out:
        return None
    amounts[Pattern.RING] = amounts.get(Pattern.RING, 0.0) + ring
    least = sum(amounts.values()) / 1000
    amounts = {p: size for p, size in sorted(amounts.items(), key=lambda i: -i[1]) if size > least}
    hosts, calls = len({host for host, _ in log.calls}), sum(map(len, log.calls.values()))
    notes = [f"Computed from an NCCL log's {counted(calls, 'call')} on {hosts:,} hosts.", how]
    notes += shapes.notes
    if ring > least:
        notes.append("Collectives are counted as rings, though NCCL may choose trees for some.")
    if left_out:
        notes.append(
            f"Calls of unknown size or destination are left out: {some(sorted(left_out))}."
        )
    # A ring's bytes grow with its ranks, and hardly with its hosts once each has several.
    any_hosts = ring > sum(amounts.values()) / 2 and max(map(len, log.hosts.values())) >= 2 * hosts
    if any_hosts:
        notes.append("With several ranks a host, a ring's bytes hold for any number of hosts.")
    known = all(stretch.steps for stretch in stretches.values())
    parts = {pattern: size if known else None for pattern, size in amounts.items()}
    return Draft(parts, None if any_hosts else hosts, step, None, notes)


def _sends(
    call: Call, host: str, local: int, hosts: dict[int, set[str]], left_out: set[str]
) -> Iterator[tuple[str, float]]:
    """Yield what one rank's call sends to each other host; with no host, round a ring.

    Its communicator's ranks are on `hosts`, and `local` of them on its own.
    """
    ranks = len(hosts)
    if local == ranks or call.name == "recv" or call.size == 0:
        return
    # A ring leaves each host once. The counts of the first two are of one rank's part.
    copies = {"allgather": ranks - 1, "reducescatter": ranks - 1, "allreduce": 2 - 2 / ranks}
    copies |= {"broadcast": 1, "reduce": 1}
    at_root = call.comm is not None and call.comm.rank == call.peer
    peers = {"send": [call.peer], "gather": [call.peer], "alltoall": range(ranks)}
    peers["scatter"] = range(ranks * at_root)
    if call.size is None or call.name not in copies | peers:
        left_out.add(call.name)
    elif call.name in copies:
        yield "", copies[call.name] * call.size / local
    else:
        for theirs in (hosts.get(peer, set()) for peer in peers[call.name]):
            if host not in theirs and len(theirs) == 1:
                yield min(theirs), call.size
            elif host not in theirs:
                left_out.add(call.name)


def _stretches(
    processes: dict[tuple[str, str], Calls], step: float | None, steps: int | None
) -> tuple[dict[tuple[str, str], _Stretch], float | None, str]:
    """Return what to count of each process, the step's seconds, and how they were chosen."""
    if steps:
        whole = {key: _Stretch(own.calls, steps, None) for key, own in processes.items()}
        return whole, step, f"All calls are spread over the {counted(steps, 'step')} given."
    found = {key: _repeats(own) for key, own in processes.items()}
    if all(stretch.steps for stretch in found.values()):
        # One process may do the same thing twice while another does two things.
        turns = {key: len(processes[key]) * s.steps / len(s.calls) for key, s in found.items()}
        fewest = min(turns.values())
        found = {k: s._replace(steps=s.steps / round(turns[k] / fewest)) for k, s in found.items()}
        timed = [stretch.seconds / stretch.steps for stretch in found.values() if stretch.seconds]
        calls = round(max(len(stretch.calls) / stretch.steps for stretch in found.values()))
        how = f"A step is taken to be the {counted(calls, 'call')} that a process keeps repeating."
        how += " If it is not, give --steps."
        return found, step or (median(timed) if timed else None), how
    return found, step, "No run of calls repeats throughout. Give --steps to get the bytes."


def _repeats(own: Calls) -> _Stretch:
    """Return whole steps from the middle of a process's calls, clear of its start and its end."""
    sizes = sorted(call.size or 0 for call in own.calls)
    least = _SMALL * sizes[-min(3, len(sizes))]
    large = [
        i
        for i, call in enumerate(own.calls)
        if call.name in _POINT_TO_POINT or (call.size or 0) >= least
    ]
    middle = large[len(large) // 4 : len(large) - len(large) // 8]
    # What is routed to experts changes size from step to step.
    calls = (own.calls[i] for i in middle)
    period = _period([c._replace(size=0) if c.name in _POINT_TO_POINT else c for c in calls])
    if (steps := (len(middle) - 1) // period) < 2:
        return _Stretch(own.calls, 0, None)
    first, last = middle[0], middle[steps * period]
    seconds = own.times[last] - own.times[first]
    timed = seconds >= (_LEAST_COARSE_SECONDS if seconds.is_integer() else 1e-3)
    return _Stretch(own.calls[first:last], steps, seconds if timed else None)


def _period(items: Sequence[Hashable]) -> int:
    """Return the least shift that leaves the items as they are, by Knuth, Morris and Pratt."""
    borders = [0]
    for item in items[1:]:
        length = borders[-1]
        while length and item != items[length]:
            length = borders[length - 1]
        borders.append(length + (item == items[length]))
    return len(borders) - borders[-1]
