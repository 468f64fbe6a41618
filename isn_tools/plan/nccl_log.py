"""The processes and connections of the last run in `NCCL_DEBUG=INFO` logs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from isn_controller.errors import InputError
from isn_tools.plan.nccl_calls import Calls
from isn_tools.plan.nccl_join import Connection, Join
from isn_tools.plan.nccl_process import Process
from isn_tools.plan.nccl_records import Records


@dataclass
class NcclLog:
    processes: list[Process]
    connections: list[Connection]
    #: Connections whose other host is unknown, and those of earlier runs.
    lost: int
    earlier: int
    #: `[send]` and `[receive]` lines that cannot be read, and lines that Ray left out.
    torn: int
    repeats: int
    #: By communicator's identity and rank. There are several where the log cannot tell some apart.
    hosts: dict[str, dict[int, set[str]]]
    #: By host and pid, if they were asked for.
    calls: dict[tuple[str, str], Calls]


def read_logs(
    paths: list[Path], with_calls: bool = False, is_host: Callable[[str], bool] = lambda _: False
) -> NcclLog:
    """`is_host` tells the names that are known to be whole, with nothing stuck to them."""
    records = Records(with_calls)
    for path in paths:
        records.read(path)
    everyone = _processes(records, is_host)
    gone = _earlier_runs(everyone)
    processes = [process for process in everyone if process not in gone]
    _name_hosts(processes)
    hosts: dict[str, dict[int, set[str]]] = defaultdict(dict)
    for process in processes:
        for comm in process.comms:
            hosts[comm.identity].setdefault(comm.rank, set()).add(process.host)
    join = Join(processes)
    old = [half.sends for process in gone for half in process.halves] + join.replaced
    return NcclLog(
        processes,
        join.connections,
        lost=join.lost,
        earlier=max(old.count(True), old.count(False)),
        torn=records.connection_lines - sum(len(process.halves) for process in everyone),
        repeats=records.repeats,
        hosts=hosts,
        calls={(each.host, each.pid): each.calls for each in processes if each.calls},
    )


def _processes(records: Records, is_host: Callable[[str], bool]) -> list[Process]:
    """Containers repeat names and pids, so a line goes to the last process that it fits."""
    processes: list[Process] = []
    latest: dict[tuple[str, ...], Process] = {}
    namesakes = []
    for place, (writer, message) in enumerate(records.drain(is_host)):
        labelled = (writer.host, writer.pid, writer.label)
        process = latest.get(labelled) or latest.get(writer[:2])
        if process is None or (isinstance(message, str) and process.precedes(message)):
            if process:
                namesakes.append(process)
            process = latest[labelled] = latest[writer[:2]] = Process(writer, place)
            processes.append(process)
        process.stop = place
        if isinstance(message, str):
            process.read(writer, message)
        else:
            process.calls.add(*message)
    for process in {latest[each.name, each.pid]: None for each in namesakes}:
        ranks = {(comm.identity, comm.gpu, comm.rank) for comm in process.comms if comm.has_id}
        if len(ranks) > len({each[:2] for each in ranks}):
            raise InputError(
                f"several processes log as {process.name}:{process.pid}, and their lines are "
                "mixed; give a file for each host, or label the lines, as `srun --label` does"
            )
    return processes


def _earlier_runs(processes: list[Process]) -> set[Process]:
    """Return the processes of each run that had a place which a later run took."""
    runs = _runs(processes)
    busy = {runs[process] for process in processes if process.halves or process.calls}
    holders: dict[Hashable, Process] = {}
    over = set()
    for process in processes:
        for place in _places(process) if runs[process] in busy else ():
            holder = holders.get(place, process)
            if holder.stop < process.start and runs[holder] is not runs[process]:
                over.add(min(runs[holder], runs[process], key=lambda run: run.start))
            holders[place] = process
    left = [process for process in processes if runs[process] not in over]
    # Some runs have no commId, or the same one. A rank of the whole job has one process.
    gone = set(processes) - set(left)
    for process in left:
        for comm in process.comms[:1]:
            if comm.has_id or (over and 2 * comm.size > len(left)):
                holder = holders.get((comm.identity, comm.rank), process)
                if holder.stop < process.start:
                    gone.add(holder)
                holders[comm.identity, comm.rank] = process
    return gone


def _runs(processes: list[Process]) -> dict[Process, Process]:
    """Return for each process the last to start of those that `commId`s join it to."""
    members = defaultdict(list)
    for process in processes:
        for comm in process.comms:
            if comm.has_id:
                members[comm.identity].append(process)
    runs: dict[Process, Process] = {}
    for last in reversed(processes):
        waiting = [last]
        while waiting:
            process = waiting.pop()
            if process not in runs:
                runs[process] = last
                for comm in process.comms:
                    waiting += members.pop(comm.identity, ())
    return runs


def _places(process: Process) -> Iterator[Hashable]:
    """Yield what a restarted job is likely to use again: a GPU, or a rank's first connection."""
    for comm in process.comms[:1]:
        if process.address or comm.has_id:
            yield process.name, process.address, comm.gpu, comm.bus
    for half in process.halves[:1]:
        yield process.name, half.setup.writer.gpu, half.link, half.sends


def _name_hosts(processes: list[Process]) -> None:
    """Tell hosts that share a name apart by their addresses."""
    addresses = defaultdict(set)
    for process in processes:
        if process.address:
            addresses[process.name].add(process.address)
    for process in processes:
        if len(addresses[process.name]) > 1:
            process.host = process.address or f"{process.name}/{process.pid}"
