"""What follows a schedule on a rank's connections, and a pump that does so in Python.

native.py has the same in C, which is used where the package was built with a compiler. The two
speak one wire format, so a job may have both.
"""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from synccl.arrays import Array, DType, as_bytes
from synccl.net.connections import Connections
from synccl.net.inbound import PeerError
from synccl.net.schedule import BORROWED, Action, Message, Rule, Schedule, Span, Verb
from synccl.net.transport import Transport
from synccl.net.wire import HEADER, Header, Signature, slices
from synccl.reductions import Reduction

_SEQUENCE_BYTES = 8


class Run(NamedTuple):
    schedule: Schedule
    #: Working memory, and then the caller's. All are flat, contiguous and of one type.
    buffers: Sequence[Array]
    reduction: Reduction | None
    signature: bytes
    #: The steps that the operation has already taken.
    first_step: int
    least_slice_bytes: int


class Pump(Protocol):
    @property
    def heard_at(self) -> float:
        """When a peer last did anything, by `time.monotonic`."""

    def start(self, run: Run) -> None: ...

    def advance(self, seconds: float) -> bool:
        """Work on the oldest run for at most so long, and tell whether it is complete."""

    def awaited(self) -> set[int]:
        """Return the ranks that it is waiting for."""

    def wake(self) -> None:
        """From any thread: have `advance` return."""

    def received_bytes(self) -> int: ...

    def close(self) -> None: ...


def other_call(peer: int, signature: bytes) -> PeerError:
    return PeerError(peer, f"called {Signature.unpack(signature)}")


def other_length(peer: int, sent: int, due: int) -> PeerError:
    return PeerError(peer, f"sent {sent} elements where {due} were due")


class PythonPump:
    def __init__(self, connections: Connections) -> None:
        self.heard_at = 0.0
        self._transport = Transport(connections)
        self._ranks = len(connections.ends.peers)
        self._run: Run
        self._step = -1
        #: By peer and tag.
        self._expected: dict[tuple[int, int], Message] = {}
        self._arrived_elements: Counter[Message] = Counter()
        #: By rule and the start of a slice: how many messages have brought it.
        self._joins: Counter[tuple[Rule, int]] = Counter()
        self._held_up: set[int] = set()

    def start(self, run: Run) -> None:
        self._run = run
        self._step = -1

    def advance(self, seconds: float) -> bool:
        self._held_up = self._transport.flush()
        while not self._held_up and not self._expected:
            if self._step == len(self._run.schedule.steps) - 1:
                del self._run  # its buffers must not stay alive
                return True
            self._next_step()
            self._held_up = self._transport.flush()
        if self._transport.wait(self, seconds):
            self.heard_at = time.monotonic()
        return False

    def awaited(self) -> set[int]:
        return {peer for peer, _ in self._expected} | self._held_up

    def wake(self) -> None:
        self._transport.wake()

    def received_bytes(self) -> int:
        return self._transport.received_bytes()

    def close(self) -> None:
        self._transport.close()

    def place(self, peer: int, header: Header) -> Array | DType | None:
        run = self._run
        if header.signature != run.signature:
            if header.signature[:_SEQUENCE_BYTES] > run.signature[:_SEQUENCE_BYTES]:
                return None
            raise other_call(peer, header.signature)
        if header.step > run.first_step + self._step:
            return None
        message = self._expected.get((peer, header.tag))
        due = len(message.place) if message else 0
        if not message or header.total != due or header.start + header.length > due:
            raise other_length(peer, header.total, due)
        if message.place.buffer != BORROWED:
            return self._view(message.place, slice(header.start, header.start + header.length))
        dtype = run.buffers[0].dtype
        sent = (act.a for rule in message.rules for act in rule.actions if act.verb is Verb.SEND)
        return np.empty(header.length, dtype) if message.place in sent else dtype

    def arrived(self, peer: int, header: Header, data: Array) -> None:
        message = self._expected[peer, header.tag]
        self._arrived_elements[message] += header.length
        if self._arrived_elements[message] == header.total:
            del self._expected[peer, header.tag]
        for rule in message.rules:
            self._joins[rule, header.start] += 1
            if self._joins[rule, header.start] == rule.needs:
                for action in rule.actions:
                    self._act(action, slice(header.start, header.start + header.length), data)

    def _next_step(self) -> None:
        run = self._run
        self._step += 1
        step = run.schedule.steps[self._step]
        self._expected = {(message.peer, message.tag): message for message in step.messages}
        self._arrived_elements.clear()
        self._joins.clear()
        for action in step.actions:
            parts = [slice(0, len(action.a))]
            if action.verb is Verb.SEND:
                parts = slices(len(action.a), run.buffers[0].itemsize, run.least_slice_bytes)
            for part in parts:
                self._act(action, part, None)
        self._transport.resume(self)

    def _act(self, action: Action, part: slice, borrowed: Array | None) -> None:
        run = self._run
        a, b, out = (self._view(span, part, borrowed) for span in (action.a, action.b, action.out))
        if action.verb is Verb.SEND:
            step = run.first_step + self._step
            header = HEADER.pack(run.signature, step, action.tag, len(action.a), part.start, len(a))
            self._transport.send(action.peer, action.pattern, header, as_bytes(a))
        elif action.verb is Verb.COPY:
            out[:] = a
        elif run.reduction and action.verb is Verb.COMBINE:
            run.reduction.combine(a, b, out)
        elif run.reduction:
            run.reduction.finish(out, self._ranks)

    def _view(self, span: Span, part: slice, borrowed: Array | None = None) -> Array:
        if span.buffer == BORROWED and borrowed is not None:
            return borrowed
        return self._run.buffers[span.buffer][span.start + part.start : span.start + part.stop]
