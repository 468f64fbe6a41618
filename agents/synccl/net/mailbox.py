"""Messages from one rank to another, outside the order of collectives.

A thread serves all that are under way at once, so two ranks may send to each other. Messages from
one rank with one tag are received in the order sent.
"""

import threading
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue

import numpy as np

from synccl.arrays import Array, as_bytes, named_type, type_name
from synccl.errors import job_error, placed, timed_out
from synccl.net.group import Group
from synccl.net.inbound import PeerError
from synccl.net.steps import StalledError
from synccl.net.transport import Transport
from synccl.net.watch import GRACE_SECONDS
from synccl.net.wire import HEADER, Header, Kind, Pattern, Signature, slices
from synccl.worker import MAILBOX_THREAD, Outcome


@dataclass(eq=False)
class Request:
    sending: bool
    array: Array
    #: None to receive from any rank.
    peer: int | None
    tag: int
    #: How much longer than the timeout its peer may stay silent.
    extra_seconds: float = 0.0
    #: Gives the other rank.
    future: "Future[int]" = field(default_factory=Outcome)


@dataclass(eq=False)
class _Letter:
    peer: int
    tag: int
    array: Array
    missing: int
    request: Request | None = None


class Mailbox:
    def __init__(
        self, group: Group, transport: Transport, timeout: float, least_slice_bytes: int
    ) -> None:
        self._rank, self._watch, self._job_ranks = group.mail.rank, group.watch, group.job_ranks
        self.transport, self.timeout = transport, timeout
        #: When something last moved, the collectives done by then, and if the roll has been called.
        self._since, self._completed, self._asked = time.monotonic(), 0, False
        self._least_slice_bytes = least_slice_bytes
        self._posted: SimpleQueue[Request] = SimpleQueue()
        self._pending: set[Request] = set()
        #: By peer. Only the first is under way, so that no connection holds slices out of order.
        self._sends: dict[int, deque[Request]] = defaultdict(deque)
        self._receives: list[Request] = []
        self._opened: Counter[int] = Counter()
        #: By peer and number, those still arriving; and those that nobody has asked for yet.
        self._arriving: dict[tuple[int, bytes], _Letter] = {}
        self._unclaimed: list[_Letter] = []
        self._closing, self._error, self._lock = False, "", threading.Lock()
        self._watch.on_news.append(transport.wake)
        self._thread = threading.Thread(target=self._run, name=MAILBOX_THREAD, daemon=True)
        self._thread.start()

    def post(self, request: Request) -> "Future[int]":
        with self._lock:
            if self._error:
                raise job_error(self._error, self._job_ranks)
            self._pending.add(request)
            self._posted.put(request)
        self.transport.wake()
        return request.future

    def close(self) -> None:
        """Finish the sends that are under way, unless this rank has left already."""
        self._closing = True
        self.transport.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def place(self, peer: int, header: Header) -> Array | None:
        if not (letter := self._arriving.get((peer, header.signature))):
            signature = Signature.unpack(header.signature)
            asking = [request for request in self._receives if request.peer in (peer, None)]
            if signature.sequence != self._opened[peer] or not asking:
                return None
            array = np.empty(header.total, named_type(signature.dtype))
            letter = _Letter(peer, header.tag, array, header.total)
            self._arriving[peer, header.signature] = letter
            self._opened[peer] += 1
            self.transport.wake()  # the next one may be waiting on another connection
            if request := next((each for each in asking if each.tag == letter.tag), None):
                self._receives.remove(request)
                self._claim(letter, request)
                letter.array = request.array
            else:
                self._unclaimed.append(letter)
        return letter.array[header.start : header.start + header.length]

    def arrived(self, peer: int, header: Header, data: Array) -> None:
        letter = self._arriving[peer, header.signature]
        letter.missing -= header.length
        if not letter.missing:
            self._deliver(self._arriving.pop((peer, header.signature)))

    def _claim(self, letter: _Letter, request: Request) -> None:
        sent, due = (f"{len(x.array)} × {type_name(x.array.dtype)}" for x in (letter, request))
        if sent != due:
            raise PeerError(letter.peer, f"sent {sent} where {due} were due")
        letter.request = request

    def _deliver(self, letter: _Letter) -> None:
        if request := letter.request:
            if request.array is not letter.array:
                request.array[:] = letter.array
            self._settle(request, letter.peer)

    def _settle(self, request: Request, peer: int) -> None:
        self._pending.remove(request)
        request.future.set_result(peer)

    def _take(self, request: Request) -> None:
        if request.sending:
            assert request.peer is not None
            if gone := self._watch.departures.get(request.peer):
                raise StalledError(gone.cause or f"rank {request.peer} has left the group")
            self._sends[request.peer].append(request)
            if len(self._sends[request.peer]) == 1:
                self._start(request.peer)
            return
        for letter in self._unclaimed:
            if letter.tag == request.tag and request.peer in (letter.peer, None):
                self._unclaimed.remove(letter)
                self._claim(letter, request)
                if letter not in self._arriving.values():
                    self._deliver(letter)
                return
        self._receives.append(request)

    def _start(self, peer: int) -> None:
        array, tag = self._sends[peer][0].array, self._sends[peer][0].tag
        number = self._watch.letters[peer]
        signature = Signature(number, Kind.SEND, "", type_name(array.dtype)).pack()
        sizes = {to: sends[0].array.nbytes for to, sends in self._sends.items()}
        self.transport.connections.announce(Pattern.SEND, sizes)
        for part in slices(len(array), array.itemsize, self._least_slice_bytes):
            header = HEADER.pack(signature, 0, tag, len(array), part.start, part.stop - part.start)
            self.transport.send(peer, Pattern.SEND, header, as_bytes(array[part]))

    def _flush(self) -> None:
        while sent := self._sends.keys() - self.transport.flush():
            for peer in sent:
                request = self._sends[peer].popleft()
                self._watch.letters[peer] += 1
                if self._sends[peer]:
                    self._start(peer)
                else:
                    del self._sends[peer]
                self._settle(request, peer)

    def _patience(self) -> float | None:
        """Return how long to wait for the sockets, or raise why there is no use in it."""
        watch, pending = self._watch, list(self._pending)
        watch.awaited = min((each.peer for each in pending if each.peer is not None), default=None)
        if self._rank in watch.departures:
            raise StalledError(watch.failure)
        if not pending:
            return None
        for peer in (request.peer for request in self._receives):
            gone = watch.departures.get(-1 if peer is None else peer)
            if gone and gone.after is not None and peer is not None:
                unread = gone.letters.get(str(self._rank), 0) - self._opened[peer]
                if unread <= 0:
                    raise StalledError(gone.cause or f"rank {peer} has left the group")
        if watch.completed != self._completed:  # a receive may be posted long before it is due
            self._moved()
        notice = min(GRACE_SECONDS, self.timeout / 2)
        limit = self.timeout + max(request.extra_seconds for request in pending)
        if watch.failure:
            limit = min(GRACE_SECONDS, limit)
        if (left := self._since + limit - time.monotonic()) <= 0:
            who = "no rank was" if watch.awaited is None else f"rank {watch.last_awaited()} was not"
            raise StalledError(watch.failure or timed_out(f"{who} heard", limit))
        if left <= notice and not self._asked:
            watch.call_roll(notice)
            self._asked = True
        return left if self._asked else min(left - notice, notice)

    def _moved(self) -> None:
        self._since, self._completed, self._asked = time.monotonic(), self._watch.completed, False

    def _run(self) -> None:
        error = "this communicator is closed"
        try:
            while True:
                while not self._posted.empty():
                    self._take(self._posted.get())
                    self._moved()
                self.transport.resume(self)
                self._flush()
                if self._closing and not self._sends and self._posted.empty():
                    return
                if self.transport.wait(self, self._patience()):
                    self._moved()
        except Exception as cause:
            error = placed(str(cause), self._rank, "send or receive")
            self._watch.leave(self._watch.failure or error)
        finally:
            with self._lock:
                self._error = error
            self.transport.close()
            for request in self._pending:
                request.future.set_exception(job_error(error, self._job_ranks))
