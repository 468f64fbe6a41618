"""The pump in C, whose sources are in ../native. It never takes the GIL.

A thread that wants the GIL from one that runs Python waits 5 ms for it, each time. So a collective
is handed over whole, and may be handed over while those before it are still under way.
"""

import ctypes
import errno
import os
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_double, c_int, c_int32, c_int64, c_uint8, c_void_p
from functools import cache
from pathlib import Path

from synccl.net.channel import Channel
from synccl.net.connections import Connections
from synccl.net.inbound import PeerGoneError
from synccl.net.pump import Run, other_call, other_length
from synccl.net.schedule import Action, Schedule
from synccl.net.wire import WIRE_OPS, Pattern

LIBRARY = Path(__file__).parent.parent / "native/libsynccl.so"

_PENDING, _DONE, _PEER_GONE, _OTHER_CALL, _OTHER_LENGTH = range(5)
_PATTERNS = 8
#: Python handles signals only between calls.
_LONGEST_CALL_SECONDS = 0.5
#: While a move waits for its channel to have something to send.
_MOVE_SECONDS = 0.005
#: By name: the result, and the arguments.
_FUNCTIONS: dict[str, tuple[type | None, list[type]]] = {
    "open": (c_void_p, [c_int, c_char_p, c_int, c_void_p]),
    "start": (None, [c_void_p, c_void_p]),
    "advance": (None, [c_void_p, c_void_p, c_double]),
    "await": (None, [c_void_p, c_double]),
    "wake": (None, [c_void_p]),
    "heard_at": (c_double, [c_void_p]),
    "pause": (None, [c_void_p]),
    "resume": (None, [c_void_p]),
    "set_shares": (c_bool, [c_void_p, c_int64, c_int, c_void_p, c_void_p]),
    "is_sending": (c_bool, [c_void_p, c_int64]),
    "awaited": (None, [c_void_p, c_void_p]),
    "received_bytes": (c_int64, [c_void_p]),
    "stop": (None, [c_void_p]),
    "free": (None, [c_void_p]),
}
#: These never block, and so keep the GIL.
_QUICK = {"start", "wake", "heard_at"}


def is_built() -> bool:
    return LIBRARY.exists()


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(LIBRARY), use_errno=True)
    holding_gil = ctypes.PyDLL(str(LIBRARY))
    for name, (result, arguments) in _FUNCTIONS.items():
        function = (holding_gil if name in _QUICK else library)[f"synccl_{name}"]
        function.restype = result
        function.argtypes = arguments
        setattr(library, f"synccl_{name}", function)
    return library


def _address(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]


class _Tables:
    """A schedule as `struct schedule` and the four tables that it points to."""

    def __init__(self, schedule: Schedule) -> None:
        self._steps, self._messages, self._rules, self._actions = (array("q") for _ in range(4))
        self._action_count = 0
        rule_count = 0
        message_count = 0
        for step in schedule.steps:
            numbers = {rule: rule_count + number for number, rule in enumerate(step.rules)}
            for rule in step.rules:
                self._rules.extend((rule.needs, *self._add(rule.actions)))
            for message in sorted(step.messages, key=lambda each: (each.peer, each.tag)):
                place = message.place
                first_rule = numbers[message.rules[0]] if message.rules else 0
                self._messages.extend((message.peer, message.tag, len(place)))
                self._messages.extend((place.buffer, place.start, first_rule, len(message.rules)))
            self._steps.extend((*self._add(step.actions), message_count, len(step.messages)))
            rule_count += len(step.rules)
            message_count += len(step.messages)
        tables = self._steps, self._messages, self._rules, self._actions
        self._head = array("q", [len(schedule.steps), *map(_address, tables)])
        self.address = _address(self._head)

    def _add(self, actions: list[Action]) -> tuple[int, int]:
        """Return the first one's number, and how many there are."""
        for verb, a, b, out, peer, pattern, tag in actions:
            self._actions.extend((verb, peer * _PATTERNS + pattern, tag, len(a)))
            self._actions.extend((a.buffer, a.start, b.buffer, b.start, out.buffer, out.start))
        self._action_count += len(actions)
        return self._action_count - len(actions), len(actions)


class NativeRun(ctypes.Structure):
    """`struct run`. It keeps alive all that it points to."""

    _fields_ = (
        ("schedule", c_void_p),
        ("buffers", c_void_p),
        ("signature", c_char_p),
        *((name, c_int64) for name in ("kind", "itemsize", "op", "first_step")),
        *((name, c_int64) for name in ("least_slice_bytes", "background")),
        ("state", c_int32),
        ("error", c_int32),
        *((name, c_int64) for name in ("peer", "sent", "due")),
        ("their_signature", c_uint8 * 32),
        ("next", c_void_p),
    )

    def __init__(self, run: Run, background: bool) -> None:
        schedule = run.schedule
        if not isinstance(schedule.compiled, _Tables):
            schedule.compiled = _Tables(schedule)
        self.run = run
        self._addresses = array("Q", [buffer.ctypes.data for buffer in run.buffers])
        dtype = run.buffers[0].dtype
        super().__init__(
            schedule.compiled.address,
            _address(self._addresses),
            run.signature,
            ord(dtype.kind),
            dtype.itemsize,
            WIRE_OPS.index(run.reduction.op) if run.reduction else 0,
            run.first_step,
            run.least_slice_bytes,
            background,
        )

    @property
    def succeeded(self) -> bool:
        return bool(self.state == _DONE)

    def wait(self, deadline: float) -> None:
        """From any thread: return once it has ended, or at this time."""
        while self.state == _PENDING and (left := deadline - time.monotonic()) > 0:
            _library().synccl_await(ctypes.addressof(self), min(left, _LONGEST_CALL_SECONDS))

    def failure(self) -> Exception:
        if self.state == _PEER_GONE:
            cause = f" ({os.strerror(self.error)})" if self.error else ""
            return PeerGoneError(self.peer, f"went away{cause}")
        if self.state == _OTHER_CALL:
            return other_call(self.peer, bytes(self.their_signature))
        if self.state == _OTHER_LENGTH:
            return other_length(self.peer, self.sent, self.due)
        number = self.error or errno.ECANCELED
        return OSError(number, os.strerror(number))


class NativePump:
    def __init__(self, connections: Connections) -> None:
        ends = connections.ends
        self._connections = connections
        self._c = _library()
        self._runs: deque[NativeRun] = deque()
        #: The channels that C knows.
        self._channels: dict[tuple[int, Pattern], Channel] = {}
        self._received_bytes = 0
        #: Both keep the pump from being freed. `_reading` may wait for a pause, so a thread that
        #: a move waits for must not need it.
        self._closing = threading.Lock()
        self._reading = threading.Lock()
        for listener in ends.listeners:
            listener.setblocking(False)
        fds = array("i", [listener.fileno() for listener in ends.listeners])
        self._pump = self._c.synccl_open(len(ends.peers), ends.token, len(fds), _address(fds))
        if not self._pump:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number))
        connections.isn.on_movable = self.wake

    @property
    def heard_at(self) -> float:
        return float(self._c.synccl_heard_at(self._pump))

    def start(self, run: Run) -> None:
        for key in run.schedule.channels - self._channels.keys():
            channel = self._connections.channel(*key)
            with self._paused():
                self._set_shares(key, channel)
            self._channels[key] = channel
        for key in self._movable(run.schedule):
            with self._paused():
                self._move(key)
        self._queue(NativeRun(run, background=False))

    def start_ahead(self, run: Run) -> NativeRun | None:
        """Have C's own thread drive a run after those before it, unless it needs connections."""
        if not run.schedule.channels <= self._channels.keys() or self._movable(run.schedule):
            return None
        with self._closing:
            return self._queue(NativeRun(run, background=True)) if self._pump else None

    def advance(self, seconds: float) -> bool:
        run = self._runs[0]
        for key in self._movable(run.run.schedule):
            seconds = min(seconds, _MOVE_SECONDS)
            with self._paused():
                if self._c.synccl_is_sending(self._pump, key[0] * _PATTERNS + key[1]):
                    self._move(key)
        if run.state == _PENDING:
            seconds = min(seconds, _LONGEST_CALL_SECONDS)
            self._c.synccl_advance(self._pump, ctypes.addressof(run), seconds)
        if run.state == _PENDING:
            return False
        if not run.succeeded:
            raise run.failure()
        self._runs.popleft()
        return True

    def awaited(self) -> set[int]:
        by_rank = array("b", bytes(len(self._connections.ends.peers)))
        with self._paused():
            self._c.synccl_awaited(self._pump, _address(by_rank))
        return {rank for rank, awaited in enumerate(by_rank) if awaited}

    def wake(self) -> None:
        with self._closing:
            if self._pump:
                self._c.synccl_wake(self._pump)

    def received_bytes(self) -> int:
        with self._reading:
            if self._pump:
                self._received_bytes = self._c.synccl_received_bytes(self._pump)
            return self._received_bytes

    def close(self) -> None:
        with self._reading, self._closing:
            self._c.synccl_stop(self._pump)
            self._received_bytes = self._c.synccl_received_bytes(self._pump)
            self._c.synccl_free(self._pump)
            self._pump = None
        self._runs.clear()
        self._connections.close()

    def _queue(self, run: NativeRun) -> NativeRun:
        self._runs.append(run)
        self._c.synccl_start(self._pump, ctypes.addressof(run))
        return run

    @contextmanager
    def _paused(self) -> Iterator[None]:
        try:
            self._c.synccl_pause(self._pump)
            yield
        finally:
            self._c.synccl_resume(self._pump)

    def _movable(self, schedule: Schedule) -> list[tuple[int, Pattern]]:
        if not self._connections.isn.movable:
            return []
        return [key for key in schedule.channels if self._connections.may_move(self._channels[key])]

    def _move(self, key: tuple[int, Pattern]) -> None:
        leaving = self._connections.move(self._channels[key])
        self._set_shares(key, self._channels[key])
        for outbound in leaving:
            outbound.sock.detach()  # C closes it

    def _set_shares(self, key: tuple[int, Pattern], channel: Channel) -> None:
        fds = array("i", [outbound.sock.fileno() for outbound in channel])
        shares = (c_double * len(channel))(*(outbound.share for outbound in channel))
        number = key[0] * _PATTERNS + key[1]
        if not self._c.synccl_set_shares(self._pump, number, len(fds), _address(fds), shares):
            raise MemoryError
