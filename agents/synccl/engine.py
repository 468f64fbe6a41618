"""One rank's place in a group: the order of its operations, their failures, and leaving.

`Communicator` and the PyTorch backend check their users' arguments, and both end here.
"""

import atexit
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from isn_agent.flows.usage import clock_of
from isn_common.descriptors import allow_more_descriptors
from synccl import timings
from synccl.ahead import Ahead
from synccl.algorithms.flat import Call
from synccl.algorithms.hierarchy import IslandError
from synccl.arrays import Array, type_name
from synccl.collectives import Collectives
from synccl.errors import CommunicationError, job_error, placed
from synccl.islands.choice import NONE, adapter, library_of
from synccl.net.connections import Connections
from synccl.net.group import form
from synccl.net.inbound import PeerError, PeerGoneError
from synccl.net.mailbox import Mailbox, Request
from synccl.net.sockets import Address
from synccl.net.steps import StalledError, Steps
from synccl.net.transport import Transport
from synccl.net.wire import Kind, Signature
from synccl.settings import Settings, check_timeout
from synccl.worker import Worker

_EXIT_SECONDS = 0.5


class Engine:
    """`run`, `exchange` and `barrier` work in the caller's thread. `worker` keeps their order."""

    def __init__(
        self, rank: int, size: int, root: Address | socket.socket, settings: Settings
    ) -> None:
        self.rank, self.size = rank, size
        if (library := library_of(settings.island)) not in ("", NONE):
            adapter(library)  # a mistake shows before the others are waited for
        allow_more_descriptors()  # a steered connection stands beside the one that it replaces
        self.group = group = form(rank, size, root, settings)
        self.settings = settings = replace(settings, job=group.job)
        self.worker = Worker("synccl")
        self.mailbox: Mailbox | None = None
        self._watch = group.watch
        self._pid = os.getpid()
        self._closed = False
        self._clock = clock_of(settings.job, group.job_ranks[rank])
        self.steps = Steps(group.collectives, settings, self._watch, self._clock)
        self.collectives = Collectives(self.steps, group)
        #: Held throughout an operation.
        self._lock = threading.RLock()
        self._mail_lock = threading.Lock()
        #: Guards the next three.
        self._order_lock = threading.Lock()
        #: How many operations have begun.
        self.sequence = 0
        #: What C has been given, and the worker has yet to follow to its end.
        self._ahead: deque[Ahead] = deque()
        self._in_python = False
        atexit.register(self._at_exit)

    def prepare(self) -> None:
        """Do now what the first large collective would have to do."""
        with self.operation(Signature(0, Kind.JOIN)):
            self.collectives.prepare()

    def run(self, call: Call) -> None:
        with self.operation(_signature(call, 0), call.size_bytes):
            self.collectives.run(call)

    def start_ahead(self, call: Call) -> "Future[None] | None":
        """Hand a collective to C at once, unless it needs Python, or one before it does."""
        if self._watch.departures or timings.current or self._pid != os.getpid():
            return None
        with self._order_lock:
            if self._in_python or not self.worker.only_follows:
                return None
            if not (whole := self.collectives.in_one_piece(call)):
                return None
            algorithm, schedule, buffers = whole
            signature = _signature(call, self.sequence + 1)
            run = self.steps.start_ahead(signature, schedule, buffers, call.reduction)
            if run is None:
                return None
            self.sequence += 1
            self.collectives.algorithms[algorithm] += 1
            self._ahead.append(ahead := Ahead(signature, run, self.worker))
        return self.worker.submit(partial(self._follow, ahead), ahead)

    def exchange(
        self,
        kind: Kind,
        outgoing: Mapping[int, Array],
        incoming: Mapping[int, Array],
        root: int = 0,
    ) -> None:
        """An all-to-all, gather or scatter, as arrays by rank."""
        like = next(iter((outgoing or incoming).values()))
        if self.rank in outgoing and len(outgoing[self.rank]) != len(incoming[self.rank]):
            raise ValueError("a rank must send itself as much as it expects from itself")
        elements = 0 if kind is Kind.ALL_TO_ALL else len(like)
        size_bytes = max(sum(a.nbytes for a in side.values()) for side in (outgoing, incoming))
        signature = Signature(0, kind, "", type_name(like.dtype), root, elements)
        with self.operation(signature, size_bytes):
            self.collectives.exchange(kind, outgoing, incoming)

    def barrier(self) -> None:
        with self.operation(Signature(0, Kind.BARRIER), 0):
            self.collectives.barrier()

    def set_timeout(self, seconds: float) -> None:
        with self._mail_lock:
            self.settings.timeout = self.steps.timeout = check_timeout(seconds)
            if self.mailbox:
                self.mailbox.timeout = seconds

    @contextmanager
    def own_timeout(self, seconds: float) -> Iterator[None]:
        """Give the operations inside another timeout than the group's."""
        self.steps.timeout = check_timeout(seconds)
        try:
            yield
        finally:
            self.steps.timeout = self.settings.timeout

    def post(
        self, sending: bool, flat: Array, peer: int | None, tag: int, extra_seconds: float = 0.0
    ) -> "Future[int]":
        """Start to send or receive, with so much beyond the timeout. The future gives the peer."""
        if peer == self.rank or not (peer is None or 0 <= peer < self.size):
            raise ValueError(f"rank {peer} is not another of these {self.size} ranks")
        if not 0 <= tag < 1 << 63:
            raise ValueError(f"a tag must be from 0 to 2**63 - 1, not {tag}")
        with self._mail_lock:
            self._check_open()
            if not self.mailbox:
                transport = Transport(Connections(self.group.mail, self.settings))
                timeout, least = self.settings.timeout, self.steps.least_slice_bytes
                self.mailbox = Mailbox(self.group, transport, timeout, least)
        future = self.mailbox.post(Request(sending, flat, peer, tag, extra_seconds))
        self._clock.enter()
        future.add_done_callback(lambda _: self._clock.leave())
        if recording := timings.current:
            now = time.monotonic()
            send = partial(timings.Operation, "send", flat.nbytes, 2, now, now)
            future.add_done_callback(lambda _: recording.add(send(time.monotonic())))
        return future

    def close(self, cause: str = "") -> None:
        """Leave the group: after what is under way, or with a cause at once."""
        if self._closed or self._pid != os.getpid():  # a forked child leaves it alone
            return
        if cause:
            self._watch.leave(cause)
        else:
            try:
                self.worker.call(lambda: None)
            except BaseException:
                self.close(f"rank {self.rank} was interrupted")
                raise
        with self._lock:
            with self._mail_lock:
                if self._closed:
                    return
                self._closed = True
            atexit.unregister(self._at_exit)
            if self.mailbox:
                self.mailbox.close()
            self._watch.leave()
            self.worker.stop()
            self._watch.close()
            self.steps.close()
            for listener in self.group.mail.listeners:
                listener.close()
            if hierarchy := self.collectives.hierarchy:
                hierarchy.close(failed=bool(self._watch.failure))

    @contextmanager
    def operation(self, signature: Signature, size_bytes: int | None = None) -> Iterator[None]:
        """Number an operation that Python drives. One with a size is shown to the recorder."""
        with self._lock:
            while True:
                with self._order_lock:
                    if not self._ahead:
                        self._check_open()
                        self._in_python = True
                        self.sequence += 1
                        signature = Signature(self.sequence, *signature[1:])
                        break
                self._follow(self._ahead[0])
            began = time.monotonic()
            try:
                with self._guarded(signature), np.errstate(all="ignore"):
                    self.steps.check_departures()
                    yield
            finally:
                self._in_python = False
            if timings.current and size_bytes is not None:
                self._record(timings.current, signature.kind, size_bytes, began)

    def _follow(self, ahead: Ahead) -> None:
        with self._lock:
            if self._ahead and self._ahead[0] is ahead:
                try:
                    if not self._closed:
                        with self._guarded(ahead.signature):
                            self.steps.follow(ahead.run)
                finally:
                    self._ahead.popleft()
            if not ahead.run.succeeded:
                self._check_open()

    @contextmanager
    def _guarded(self, signature: Signature) -> Iterator[None]:
        """Any failure inside closes the group, and the other ranks hear why."""
        self._clock.enter()
        try:
            self.steps.begin(signature)
            yield
            self.steps.end()
        except (PeerError, StalledError, IslandError, OSError) as error:
            self.close(cause := self._blame(error, signature))
            raise job_error(cause, self.group.job_ranks) from error.__cause__
        except BaseException as error:
            self.close(f"rank {self.rank} failed in {signature}: {error!r:.200}")
            raise
        finally:
            self._clock.leave()

    def _record(
        self, recording: timings.Timings, kind: Kind, size_bytes: int, began: float
    ) -> None:
        times = self.worker.queued, began, time.monotonic()
        recording.add(timings.Operation(kind.name.lower(), size_bytes, self.size, *times))
        if self.size > recording.widest:
            recording.widest = self.size
            ring = self.group.ring
            after = ring[(ring.index(self.rank) + 1) % self.size]
            recording.place = self.group.address, self.group.job_ranks[after]

    def _blame(self, error: Exception, signature: Signature) -> str:
        watch, cause = self._watch, str(error)
        if isinstance(error, PeerGoneError | IslandError):
            watch.await_news()
            if isinstance(error, IslandError):
                cause = f"the library of its island failed ({cause})"
            cause = watch.failure or watch.doom(signature.sequence) or cause
        return placed(cause, self.rank, signature)

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise CommunicationError("a forked child cannot use its parent's communicator")
        if self._closed:
            failure = self._watch.departures.get(self.rank)
            cause = (failure and failure.cause) or "this communicator is closed"
            raise job_error(cause, self.group.job_ranks)

    def _at_exit(self) -> None:
        """The worker may only have its books to keep, of operations that C has completed."""
        cause = ""
        busy = not self.worker.idle and self._pid == os.getpid()
        if busy and wait([self.worker.submit(lambda: None)], _EXIT_SECONDS).not_done:
            cause = f"rank {self.rank} ended with operations under way"
        self.close(cause)


def _signature(call: Call, sequence: int) -> Signature:
    op = call.reduction.op if call.reduction else ""
    dtype = type_name(call.source.dtype)
    return Signature(sequence, call.kind, op, dtype, call.root or 0, len(call.source))
