"""One rank's part in a collective: steps, each a set of messages that travel at once."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from synccl.arrays import Array, DType, as_bytes
from synccl.net.inbound import PeerError
from synccl.net.transport import Transport
from synccl.net.watch import GRACE_SECONDS, Watch
from synccl.net.wire import HEADER, MAX_SLICE_BYTES, Header, Pattern, Signature, slices

T = TypeVar("T")
#: Takes the place of a slice in its message, and its data.
OnSlice = Callable[[slice, Array], object]
_SEQUENCE_BYTES, _STEPS_APART = 8, 1 << 20


class StalledError(Exception):
    """The operation cannot complete. The text says who is at fault."""


@dataclass(slots=True)
class _Expected:
    array: Array
    missing: int
    then: OnSlice | None
    borrowed: bool


class Steps:
    """Declare a step's messages with `send` and `expect`, then `finish` it.

    All ranks must finish equally many steps in an operation, even those in which they do nothing.
    """

    def __init__(self, rank: int, transport: Transport, watch: Watch, timeout: float) -> None:
        self.rank, self._transport, self._watch, self._timeout = rank, transport, watch, timeout
        #: The connections that `send` uses.
        self.pattern = Pattern.SMALL
        #: While false, ISN is told nothing.
        self.announcing = False
        self.least_slice_bytes = MAX_SLICE_BYTES
        self._signature, self._step = b"", 0
        self._expected: dict[tuple[int, int], _Expected] = {}

    def begin(self, signature: Signature) -> None:
        self._signature, self._step, self._watch.entered = signature.pack(), 0, signature
        self.pattern = Pattern.SMALL
        if self._watch.departures and (
            cause := self._watch.failure or self._watch.doom(signature.sequence)
        ):
            raise StalledError(cause)

    def use(self, pattern: Pattern, bytes_by_peer: Mapping[int, int]) -> None:
        """Choose the connections to send on, and say what the operation will send."""
        self.pattern = pattern
        if self.announcing:
            self._transport.announce(pattern, bytes_by_peer)

    def send(self, peer: int, tag: int, array: Array) -> None:
        """Queue a message. It must stay as it is until the peer can have received it."""
        for part in slices(len(array), array.itemsize, self.least_slice_bytes):
            self.send_slice(peer, tag, len(array), part.start, array[part])

    def send_slice(self, peer: int, tag: int, total: int, start: int, data: Array) -> None:
        header = HEADER.pack(self._signature, self._step, tag, total, start, len(data))
        self._transport.send(peer, self.pattern, header, as_bytes(data))

    def send_signature(self, peer: int, tag: int) -> None:
        """Queue an empty message, which does not wait behind the operation's data."""
        header = HEADER.pack(self._signature, self._step, tag, 0, 0, 0)
        self._transport.send(peer, Pattern.SMALL, header, memoryview(b""))

    def expect(self, peer: int, tag: int, into: Array, then: OnSlice | None = None) -> None:
        self._expected[peer, tag] = _Expected(into, len(into), then, False)

    def expect_like(self, peer: int, tag: int, like: Array, then: OnSlice) -> None:
        """Expect a message that has no place of its own: `then` must use each slice at once."""
        self._expected[peer, tag] = _Expected(like, len(like), then, True)

    def finish(self) -> None:
        """Return when all expected messages have arrived and the kernel has all queued ones."""
        self._transport.resume(self)
        self._run(lambda: not self._expected)
        self._step += 1

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Let ranks take different numbers of steps here, with those who take the same."""
        resume_at = self._step + _STEPS_APART
        yield
        self._step = resume_at

    def wait(self, future: "Future[T]") -> T:
        """Between steps, wait for the island's library, but not for a rank that is gone."""
        if not future.done():
            future.add_done_callback(lambda _: self._transport.wake())
            step, self._step = self._step, -1  # whatever comes now is early
            self._run(future.done)
            self._step = step
        return future.result()

    def place(self, peer: int, header: Header) -> Array | DType | None:
        if header.signature != self._signature:
            if header.signature[:_SEQUENCE_BYTES] > self._signature[:_SEQUENCE_BYTES]:
                return None
            raise PeerError(peer, f"called {Signature.unpack(header.signature)}")
        if header.step > self._step:
            return None
        message = self._expected.get((peer, header.tag))
        due = len(message.array) if message else 0
        if not message or header.total != due or header.start + header.length > due:
            raise PeerError(peer, f"sent {header.total} elements where {due} were due")
        if message.borrowed:
            return message.array.dtype
        return message.array[header.start : header.start + header.length]

    def arrived(self, peer: int, header: Header, data: Array) -> None:
        message = self._expected[peer, header.tag]
        message.missing -= header.length
        if not message.missing:
            del self._expected[peer, header.tag]
        if message.then:
            message.then(slice(header.start, header.start + header.length), data)

    def _run(self, done: Callable[[], bool]) -> None:
        watch, timeout = self._watch, self._timeout
        notice = min(GRACE_SECONDS, timeout / 2)
        since, asked = time.monotonic(), False
        while (held_up := self._transport.flush()) or not done():
            quiet = time.monotonic() - since
            patience = timeout if asked else timeout - notice
            if watch.departures:
                if cause := watch.doom(watch.entered.sequence):
                    raise StalledError(cause)
                if any(departure.after is None for departure in watch.departures.values()):
                    if quiet >= notice:
                        raise StalledError(watch.failure)
                    patience = notice
            if quiet >= patience and asked:
                raise StalledError(f"{self._culprit(held_up)} within {timeout:g} s")
            if quiet >= patience:
                watch.call_roll(notice)
                asked = True
            elif self._transport.wait(self, patience - quiet):
                since, asked = time.monotonic(), False

    def _culprit(self, held_up: set[int]) -> str:
        silent = {peer for peer, _ in self._expected} | held_up
        return self._watch.absentees() or (
            f"rank {min(silent)} was not heard" if silent else "its island's library did not return"
        )
