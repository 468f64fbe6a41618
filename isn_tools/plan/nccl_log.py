"""The network connections in `NCCL_DEBUG=INFO` logs, of NCCL 2.4 onwards and RCCL.

Each end of a connection logs its own NIC, so a `[send]` line must be joined to its `[receive]`
line. They share ranks, channel and GPU ids, and name no communicator; where a job has several, a
line's is worked out from the `comm … rank … nranks` lines of the same process.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from isn_controller.errors import InputError
from isn_tools.plan.nccl_calls import MAX_CALLS, Calls, Comm, call_fields, time_in

MAX_LINE_CHARACTERS = 1 << 20
#: NCCL cuts its messages at about 1,000 characters. What follows is another program's output.
_MESSAGE_CHARACTERS = 4000
#: A communicator logs two or three.
MAX_COMM_LINES = 4096
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RECORD = re.compile(r":(\d+):(\d+) \[(-?\d+)\] NCCL INFO ")
_HOST = re.compile(r"[\w.\-]{1,253}")
_HALF = re.compile(
    r"(?:Ring|Channel) (\d+)(?:/(\d+))? ?: (\d+)(?:\[(\w+)\])? -> (\d+)(?:\[(\w+)\])? "
    r"\[(send|receive)\] via NET/([^/]+)/(\d+)(?:.* comm (0x[0-9a-f]+))?"
)
_COMM = re.compile(r"comm (0x[0-9a-f]+) rank (\d+) nranks (\d+)")
_COMM_ID = re.compile(r" commId (0x[0-9a-f]+)")
_CHILD = re.compile(r"parent 0x[0-9a-f]+ (?:splitCount \d+ |childCount \d+ )?color (-?\d+)")
_DEVICES = re.compile(r"NET/(\w+) ?: Using(.*)")
_DEVICE = re.compile(r"\[(\d+)\]([\w.+\-]+)(?::(\d+\.\d+\.\d+\.\d+))?")
_BOOTSTRAP = re.compile(r"Bootstrap ?: Using .*?:(\d+\.\d+\.\d+\.\d+)")
_CONNECTED = re.compile(r"Connected (?:all )?(rings|trees|NVLS tree|binomial trees)")


class End(NamedTuple):
    """A NIC as NCCL knows it: a host, a transport plugin, and the plugin's device number."""

    host: str
    plugin: str
    device: int


def _end(host: str, plugin: str, device: str) -> End:
    # HPC-X's plugin connects as IBext_v8 and the like, and lists its devices as IB.
    return End(host, "IB" if plugin.startswith("IB") else plugin, int(device))


class Connection(NamedTuple):
    src: End
    dst: End
    #: rings, trees or p2p. Old releases do not say, and theirs count as rings.
    use: str


#: Channel, connection index, and the rank and GPU of sender and receiver.
_Key = tuple[int, int, int, str, int, str]


@dataclass(eq=False)
class _Half:
    key: _Key
    sends: bool
    end: End
    pointer: str | None
    thread: str
    comms: list[Comm]
    use: str = "rings"

    def communicators(self) -> frozenset[str]:
        """Return the communicators that this line could belong to; none if the log cannot say."""
        src, dst = self.key[2], self.key[4]
        fitting = [
            c
            for c in self.comms
            if c.rank == (src if self.sends else dst) and c.size > max(src, dst)
        ]
        sure = [c for c in fitting if c.pointer == self.pointer]
        sure = sure or [c for c in fitting if c.thread == self.thread]
        return frozenset(comm.identity for comm in sure or fitting)


@dataclass
class NcclLog:
    connections: list[Connection] = field(default_factory=list)
    #: By host, plugin and number: a device's name and address, where the log gives them.
    devices: dict[End, tuple[str, str]] = field(default_factory=dict)
    #: By host: the address that it bootstrapped from.
    addresses: dict[str, str] = field(default_factory=dict)
    #: Sends whose receiving NIC was guessed, and sends whose receiving host is unknown.
    guessed: int = 0
    lost: int = 0
    #: By communicator's identity and rank. There are several where the log cannot tell some apart.
    hosts: dict[str, dict[int, set[str]]] = field(default_factory=lambda: defaultdict(dict))
    #: By host and pid, if they were asked for.
    calls: dict[tuple[str, str], Calls] = field(default_factory=lambda: defaultdict(Calls))


class _Record(NamedTuple):
    host: str
    pid: str
    thread: str
    gpu: str
    text: str
    #: In place of the text: a call's fields, and its time.
    call: tuple[str, ...] = ()
    at: float = 0.0


def read_logs(paths: list[Path], with_calls: bool = False) -> NcclLog:
    log, halves = NcclLog(), list[_Half]()
    comms: dict[tuple[str, ...], list[Comm]] = defaultdict(list)
    unlabelled: dict[tuple[str, ...], list[_Half]] = defaultdict(list)
    for host, pid, thread, gpu, text, call, at in _records(paths, with_calls):
        process = (host, pid, gpu)
        if call:
            log.calls[host, pid].add(call, at)
        elif match := _HALF.match(text):
            key = (
                int(match[1]),
                int(match[2] or 0),
                int(match[3]),
                match[4],
                int(match[5]),
                match[6],
            )
            end = _end(host, match[8], match[9])
            halves.append(_Half(key, match[7] == "send", end, match[10], thread, comms[process]))
            if key[1] == 1:
                halves[-1].use = "p2p"
            else:
                unlabelled[process].append(halves[-1])
        elif match := _CONNECTED.match(text):
            for half in unlabelled.pop(process, ()):
                half.use = "rings" if match[1] == "rings" else "trees"
        elif (match := _COMM.search(text)) and "Init" in text[match.end() :]:
            if len(comms[process]) == MAX_COMM_LINES:
                raise InputError(
                    f"process {pid:.20} of {host} logs more than {MAX_COMM_LINES:,} lines about "
                    "new communicators, which is the limit; give the logs of one run"
                )
            comm_id = _COMM_ID.search(text, match.end())
            child = _CHILD.search(text)
            identity = f"{comm_id and comm_id[1]}/{match[3]}/{child and child[1]}"
            comm = Comm(match[1], int(match[2]), int(match[3]), identity, thread)
            comms[process].append(comm)
            log.calls[host, pid].comms[comm.pointer] = comm
            log.hosts[identity].setdefault(comm.rank, set()).add(host)
        elif match := _DEVICES.match(text):
            for number, name, address in _DEVICE.findall(match[2]):
                log.devices[_end(host, match[1], number)] = (name, address)
        elif match := _BOOTSTRAP.match(text):
            log.addresses[host] = match[1]
    _join(halves, log)
    log.calls = {process: calls for process, calls in log.calls.items() if calls}
    return log


def _records(paths: list[Path], with_calls: bool) -> Iterator[_Record]:
    """Records that share a line are told apart last, once all hosts' names are known."""
    hosts: set[str] = set()
    records: list[tuple[bool, _Record]] = []
    calls = 0
    for path in paths:
        for line in _lines(path):
            before, *parts = _RECORD.split(_COLOUR.sub("", line))
            for i in range(0, len(parts), 4):
                tail = _HOST.match(before[:-254:-1])
                word, prefix, before = tail[0][::-1] if tail else "", before, parts[i + 3]
                hosts.update([word] * (i == 0))
                host, pid, thread, gpu = map(sys.intern, (word, *parts[i : i + 3]))
                text = before[:_MESSAGE_CHARACTERS]
                if not (fields := call_fields(text)):
                    if i + 4 < len(parts) or re.search("NET/|omm|Connected|Bootstrap", text):
                        records.append((i == 0, _Record(host, pid, thread, gpu, text)))
                elif with_calls:
                    record = _Record(host, pid, thread, gpu, "", fields, time_in(prefix))
                    records.append((i == 0, record))
                    if (calls := calls + 1) > MAX_CALLS:
                        raise InputError(f"{path}: over {MAX_CALLS:,} calls; log fewer steps")
    for first, record in records:
        word = record.host
        endings = () if first else (word[i:] for i in range(len(word)) if word[i:] in hosts)
        yield record if first else record._replace(host=next(iter(endings), word))


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            while line := file.readline(MAX_LINE_CHARACTERS):
                if "NCCL INFO" in line:
                    yield line
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


class _Receivers:
    """The NICs at which a send could end, by key and communicator.

    Large jobs have thousands of communicators whose lines share a key, so nothing here compares
    each send with each receive.
    """

    def __init__(self, log: NcclLog) -> None:
        self._log = log
        #: By key and communicator: each NIC, and the place of its first line.
        self._ends: dict[_Key, dict[str | None, dict[End, int]]] = defaultdict(dict)
        self._by_host: dict[tuple[_Key, frozenset[str]], dict[str, list[End]]] = {}
        self._ranked: dict[tuple[int, frozenset[str]], set[str]] = {}

    def add(self, half: _Half, possible: frozenset[str], place: int) -> None:
        for identity in possible or (None,):
            self._ends[half.key].setdefault(identity, {}).setdefault(half.end, place)

    def by_host(self, key: _Key, possible: frozenset[str]) -> dict[str, list[End]]:
        """Return the NICs that logged a matching receive, in the order of the log."""
        if (key, possible) not in self._by_host:
            known = self._ends[key]
            identities = (*possible, None) if possible else tuple(known)
            found = [item for each in identities for item in known.get(each, {}).items()]
            hosts: dict[str, list[End]] = {}
            for end in dict.fromkeys(end for end, _ in sorted(found, key=itemgetter(1))):
                hosts.setdefault(end.host, []).append(end)
            self._by_host[key, possible] = hosts
        return self._by_host[key, possible]

    def hosts_of_rank(self, rank: int, possible: frozenset[str]) -> set[str]:
        if (rank, possible) not in self._ranked:
            ranks = (self._log.hosts[identity] for identity in possible)
            self._ranked[rank, possible] = {host for each in ranks for host in each.get(rank, ())}
        return self._ranked[rank, possible]


def _join(halves: list[_Half], log: NcclLog) -> None:
    receivers = _Receivers(log)
    known: dict[tuple[object, ...], frozenset[str]] = {}
    sends = []
    twins: Counter[tuple[int, _Key]] = Counter()
    for place, half in enumerate(halves):
        asked = (id(half.comms), half.sends, half.key[2], half.key[4], half.pointer, half.thread)
        if asked not in known:
            known[asked] = half.communicators()
        if half.sends:
            sends.append((half, known[asked], twins[id(half.comms), half.key]))
            twins[id(half.comms), half.key] += 1
        else:
            receivers.add(half, known[asked], place)
    for half, possible, turn in sends:
        logged = receivers.by_host(half.key, possible)
        hosts = logged or receivers.hosts_of_rank(half.key[4], possible)
        host = _peer(hosts, half.end.host, turn, twins[id(half.comms), half.key])
        if host is None:
            log.lost += 1
            continue
        ends = logged.get(host) or [half.end._replace(host=host)]
        log.connections.append(Connection(half.end, ends[0], half.use))
        log.guessed += not logged or len(ends) > 1


def _peer(hosts: Collection[str], own: str, turn: int, twins: int) -> str | None:
    """Return the receiving host, if the log tells it.

    A process that sends alike in several communicators, `twins` times, sends once to each of their
    hosts.
    """
    others = len(hosts) - (own in hosts)
    if others == 0:
        return own if hosts else None
    if others not in (1, twins):
        return None
    peers = sorted(host for host in hosts if host != own)
    return peers[turn if others == twins else 0]
