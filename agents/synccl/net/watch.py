"""Finding out which rank is at fault.

When one rank of a ring stops, every other sees only that its neighbour is silent. So each rank
keeps its rendezvous connection, and a thread behind it. Rank 0 passes on news of each departure,
and holds a roll call for a rank that is about to give up waiting.
"""

import json
import select
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from synccl.errors import ranks_text
from synccl.net.wire import Kind, Signature

#: How long a rank that vanished is given for its last data to arrive, and ranks to say goodbye.
GRACE_SECONDS = 1.0


class Departure(NamedTuple):
    #: Empty for a rank that left in good order.
    cause: str
    #: The operations that it completed; None if it vanished.
    after: int | None
    #: By rank, as text: the messages that it sent with `send`.
    letters: dict[str, int]


class Watch:
    def __init__(self, rank: int, size: int, lines: dict[int, socket.socket]) -> None:
        self.entered, self.completed = Signature(0, Kind.JOIN), 0
        self.letters: Counter[int] = Counter()
        #: The rank that this one's sends or receives wait for, if any.
        self.awaited: int | None = None
        #: The same of other ranks, by the last roll call.
        self._awaited_by: dict[str, int | None] = {}
        #: By rank, in the order heard. It is replaced, never changed, so any thread may read it.
        self.departures: dict[int, Departure] = {}
        #: Called from the watch's thread after each departure.
        self.on_news: list[Callable[[], None]] = []
        self._rank, self._size, self._lines = rank, size, dict(lines)
        self._lock, self._news = threading.RLock(), threading.Event()
        self._answers: dict[int, tuple[int, str]] = {}
        self._askers: set[int] = set()
        self._roll_ends = 0.0
        #: Of the last roll call: each operation's number and name, and the ranks that were in it.
        self._roll: list[tuple[int, str, list[int]]] | None = None
        for sock in lines.values():
            sock.settimeout(GRACE_SECONDS)
            sock.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        self._thread = threading.Thread(target=self._run, name="synccl-watch", daemon=True)
        self._thread.start()

    def doom(self, sequence: int) -> str:
        """Return why the operation with this number can never complete, if so."""
        for rank, departure in self.departures.items():
            if departure.after is not None and departure.after < sequence:
                return self.failure or f"rank {rank} has left the group"
        return ""

    @property
    def failure(self) -> str:
        """The first that this rank heard of."""
        return next((each.cause for each in self.departures.values() if each.cause), "")

    def await_news(self) -> None:
        """A peer's connection broke: give the reason a moment to arrive."""
        self._news.wait(GRACE_SECONDS / 2)

    def call_roll(self, seconds: float) -> None:
        """Ask where all ranks are. `absentees` knows after this long."""
        self._roll = None
        if self._rank:
            self._tell({"ask": seconds / 2}, 0)
        else:
            self._take(0, {"ask": seconds / 2})

    def absentees(self) -> str:
        """Return who, by the roll call, is keeping this rank's operation from completing."""
        with self._lock:
            roll = self._tally() if self._rank == 0 else self._roll
            if roll is None:
                return "rank 0 did not answer" if 0 in self._lines else ""
        present = {rank for _, _, ranks in roll for rank in ranks}
        if mute := set(range(self._size)) - present - self.departures.keys():
            return f"{ranks_text(mute)} did not answer"
        for sequence, name, ranks in sorted(roll):
            if sequence < self.entered.sequence:
                return f"{ranks_text(ranks)} did not call it"
            if sequence == self.entered.sequence and name != str(self.entered):
                return f"{ranks_text(ranks)} called {name}"
        return ""

    def last_awaited(self) -> int | None:
        """Return the rank at the end of the chain of ranks that wait for one another's messages."""
        chain = {self._rank: None}
        rank = self.awaited
        while rank is not None and rank not in chain:
            chain[rank], rank = None, self._awaited_by.get(str(rank))
        return list(chain)[-1]

    def leave(self, cause: str = "") -> None:
        """Tell the others, once. Operations of this rank's that are under way fail."""
        with self._lock:
            if self._rank not in self.departures:
                letters = {str(rank): count for rank, count in self.letters.items()}
                self._depart(self._rank, Departure(cause, self.completed, letters))
                for sock in self._lines.values():
                    with suppress(OSError):
                        sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Wait for the others to hang up, since closing on unread data could lose the goodbye."""
        self._thread.join(GRACE_SECONDS)
        with self._lock:
            self.on_news.clear()
            for sock in self._lines.values():
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RD)

    def _run(self) -> None:
        poll, unread = select.poll(), defaultdict[int, bytes](bytes)
        ranks = {sock.fileno(): rank for rank, sock in self._lines.items()}
        for fd in ranks:
            poll.register(fd, select.POLLIN)
        while self._lines:
            wait = max(self._roll_ends - time.monotonic(), 0) * 1000 if self._askers else None
            for fd, _ in poll.poll(wait):
                rank, data = ranks[fd], b""
                with suppress(OSError):
                    data = self._lines[rank].recv(1 << 16)
                *lines, unread[rank] = (unread[rank] + data).split(b"\n")
                for line in lines:
                    with suppress(ValueError):  # cut short, because this rank had stopped reading
                        self._take(rank, json.loads(line))
                if not data:
                    poll.unregister(fd)
                    self._hung_up(rank)
            with self._lock:
                if self._askers and time.monotonic() >= self._roll_ends:
                    awaited = self._awaited_by | {"0": self.awaited}
                    self._tell({"roll": self._tally(), "awaited": awaited}, *self._askers)
                    self._askers = set()

    def _hung_up(self, rank: int) -> None:
        with self._lock:
            self._lines.pop(rank).close()
            if rank not in self.departures and self._rank not in self.departures:
                self._depart(rank, Departure(f"rank {rank} went away", None, {}))

    def _take(self, sender: int, message: dict[str, Any]) -> None:
        with self._lock:
            match message:
                case {"left": [rank, departure]}:
                    self._depart(rank, Departure(*departure))
                case {"ask": seconds}:
                    if time.monotonic() >= self._roll_ends:
                        self._answers, self._roll_ends = {}, time.monotonic() + seconds
                        self._awaited_by = {}
                        self._tell({"where": True}, *self._lines)
                    self._askers |= {sender} - {0}
                case {"where": _}:
                    self._tell({"at": [self.entered.sequence, str(self.entered), self.awaited]}, 0)
                case {"at": [sequence, name, awaited]}:
                    self._answers[sender], self._awaited_by[str(sender)] = (sequence, name), awaited
                case {"roll": roll, "awaited": awaited}:
                    self._roll, self._awaited_by = roll, awaited

    def _tally(self) -> list[tuple[int, str, list[int]]]:
        ranks = defaultdict(list)
        for rank, at in (self._answers | {0: (self.entered.sequence, str(self.entered))}).items():
            ranks[at].append(rank)
        return [(*at, there) for at, there in ranks.items()]

    def _depart(self, rank: int, departure: Departure) -> None:
        self.departures = self.departures | {rank: departure}
        if self._rank in (0, rank):
            self._tell({"left": [rank, departure]}, *self._lines.keys() - {rank})
        self._news.set()
        for callback in self.on_news:
            callback()

    def _tell(self, message: dict[str, Any], *ranks: int) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._lock:
            for rank in self._lines.keys() & set(ranks):
                with suppress(OSError):
                    self._lines[rank].sendall(line, socket.MSG_NOSIGNAL)
