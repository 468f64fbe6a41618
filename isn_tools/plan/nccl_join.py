"""Joining each `[send]` line to its `[receive]` line, since each end logs only its own NIC.

The two share ranks, channel and GPUs, and name no communicator. Large jobs have thousands of
communicators whose lines look alike, so nothing here compares each send with each receive.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from isn_tools.plan.nccl_process import End, Half, Link, Process

#: In place of a communicator's identity.
_UNKNOWN, _ANY = "?", "*"
#: Each pair that is found may settle others. Real jobs need two or three rounds.
_ROUNDS = 8


class Connection(NamedTuple):
    src: End
    dst: End
    #: rings, trees or p2p.
    use: str
    #: Only one end's line is there, so the other end's NIC is a guess.
    one_sided: bool
    #: No line says what it is for.
    use_inferred: bool


class Join:
    def __init__(self, processes: list[Process]) -> None:
        self.connections: list[Connection] = []
        self.lost = 0
        #: For each line of a communicator that was ended and made anew: whether it is a send.
        self.replaced: list[bool] = []
        #: By communicator and rank; and by rank and GPU, for processes that lack `Init` lines.
        self._ranks: dict[tuple[str | int, ...], dict[Process, None]] = defaultdict(dict)
        #: By communicator, channel and rank: the next ranks in the ring.
        self._next: dict[tuple[str, int, int], set[int]] = defaultdict(set)
        self._used: dict[Process, set[tuple[int, tuple[str, ...], int]]] = {}
        replaced = {identity for process in processes for identity in process.replaced}
        alike: dict[Link, list[Half]] = defaultdict(list)
        for process in processes:
            self._learn(process)
            for half in process.halves:
                if half.comms and replaced.issuperset(half.comms):
                    self.replaced.append(half.sends)
                else:
                    alike[half.link].append(half)
        for halves in alike.values():
            self._join(halves)

    def _learn(self, process: Process) -> None:
        for comm in process.comms:
            self._ranks[comm.identity, comm.rank][process] = None
            self._ranks[_ANY, comm.rank][process] = None
        for setup, channel, ranks in process.rings:
            if setup.comm:
                closed = ranks + ranks[:1] if len(ranks) == setup.comm.size else ranks
                for rank, following in pairwise(closed):
                    self._next[setup.comm.identity, channel, rank].add(following)
        known: dict[tuple[object, ...], tuple[str, ...]] = {}
        for half in process.halves:
            rank, gpu = half.link[2:4] if half.sends else half.link[4:]
            highest = max(half.link.src, half.link.dst)
            asked = (half.setup, id(half.live), half.pointer, rank, highest)
            if asked not in known:
                known[asked] = _communicators(half, rank, highest)
            half.comms = known[asked]
            if not half.comms:
                self._ranks[rank, gpu][process] = None

    def _join(self, halves: list[Half]) -> None:
        if len(halves) == 2 and _plain_pair(*halves):
            self._connect(halves[0], halves[1])
            return
        waiting = _Waiting(halves)
        joined: set[tuple[Process, Process]] = set()
        for _ in range(_ROUNDS):
            before = len(waiting.halves)
            for half in list(waiting.halves):
                if half in waiting.halves and (other := waiting.only_partner(half)):
                    waiting.remove(half, other)
                    self._connect(half, other)
                    joined.add((half.end.process, other.end.process))
                    joined.add((other.end.process, half.end.process))
            if len(waiting.halves) in (0, before):
                break
        left = Counter((half.end.process, half.sends) for half in waiting.halves)
        lost: Counter[bool] = Counter()
        for half in waiting.halves:
            process = half.end.process
            peers = [] if any(waiting.partners(half)) else self._peers(half)
            peers = [peer for peer in peers if (process, peer) not in joined] or peers
            # A process that has the same line in several communicators has it once for each peer.
            if len(peers) in (1, left[process, half.sends]):
                self._connect(half, None, self._far_end(half, peers[0]))
                joined.add((process, peers[0]))
            else:
                lost[half.sends] += 1
            left[process, half.sends] -= 1
        self.lost += max(lost.values(), default=0)

    def _peers(self, half: Half) -> list[Process]:
        """Return the processes on other hosts that have the rank of this line's other end."""
        rank, gpu = half.link[4:] if half.sends else half.link[2:4]
        holders = [self._ranks[identity, rank] for identity in half.comms or (_ANY,)]
        if not any(holders):
            holders = [self._ranks[rank, gpu]]
        if max(map(len, holders)) > 2:
            return []
        peers = {peer: None for each in holders for peer in each}
        return [peer for peer in peers if peer.host != half.end.host]

    def _far_end(self, half: Half, peer: Process) -> End:
        """Guess the peer's device: the same number, unless it uses another on this channel."""
        if peer not in self._used:
            self._used[peer] = {(h.link.channel, h.comms, h.end.device) for h in peer.halves}
        devices = [
            device
            for channel, comms, device in self._used[peer]
            if channel == half.link.channel and (not comms or set(comms) & set(half.comms))
        ]
        same = half.end.device in devices or not devices
        return End(peer, half.end.plugin, half.end.device if same else min(devices))

    def _connect(self, half: Half, other: Half | None, guess: End | None = None) -> None:
        if other and other.sends:
            half, other = other, half
        far = other.end if other else guess
        assert far
        src, dst = (half.end, far) if half.sends else (far, half.end)
        use = half.use or (other.use if other else "")
        self.connections.append(Connection(src, dst, use or self._use(half), not other, not use))

    def _use(self, half: Half) -> str:
        """Return what a line with no `Connected` line after it is for, as before NCCL 2.8."""
        link = half.link
        made_later = half.live and half.setup.writer.thread not in half.end.process.init_threads
        if link.slot is None and made_later:
            return "p2p"
        for identity in half.comms:
            if following := self._next.get((identity, link.channel, link.src)):
                return "rings" if link.dst in following else "trees"
        return "rings" if half.first else "trees"


def _communicators(half: Half, rank: int, highest: int) -> tuple[str, ...]:
    """From NCCL 2.22, other threads connect when a collective first needs it."""
    setup = half.setup
    everything = half.end.process.comms
    pointed = [comm for comm in half.live if comm.pointer == half.pointer]
    for comms in (pointed[-1:], [setup.comm] if setup.comm else [], half.live, everything):
        fitting = [
            comm.identity
            for comm in comms
            if comm.rank == rank and comm.size > highest and comm.gpu == setup.writer.gpu
        ]
        if fitting:
            return tuple(dict.fromkeys(fitting))
    return ()


def _plain_pair(one: Half, other: Half) -> bool:
    return one.sends != other.sends and one.comms == other.comms and not _same_gpu(one, other)


def _same_gpu(one: Half, other: Half) -> bool:
    return one.end.process is other.end.process and one.setup.writer.gpu == other.setup.writer.gpu


class _Waiting:
    """Lines that look alike and are not yet joined, by direction and communicator."""

    def __init__(self, halves: list[Half]) -> None:
        self.halves = dict.fromkeys(halves)
        self._by_comm: dict[tuple[bool, str], dict[Half, None]] = defaultdict(dict)
        for half in halves:
            for identity in (_ANY, *(half.comms or [_UNKNOWN])):
                self._by_comm[half.sends, identity][half] = None

    def remove(self, *halves: Half) -> None:
        for half in halves:
            del self.halves[half]
            for identity in (_ANY, *(half.comms or [_UNKNOWN])):
                del self._by_comm[half.sends, identity][half]

    def partners(self, half: Half) -> Iterator[Half]:
        for identity in (*half.comms, _UNKNOWN) if half.comms else (_ANY,):
            for other in self._by_comm.get((not half.sends, identity), ()):
                if not _same_gpu(half, other):
                    yield other

    def only_partner(self, half: Half) -> Half | None:
        """Return a line that fits, if all that fit are of one process."""
        partners = self.partners(half)
        first = next(partners, None)
        if first and all(other.end.process is first.end.process for other in partners):
            return first
        return None
