"""One rank's operations on flat buffers, which are NumPy arrays or its island's own.

`Communicator` and the PyTorch backend check their users' arguments, and both end here.
"""

import atexit
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from isn_agent.flows.usage import clock_of
from isn_common.descriptors import allow_more_descriptors
from synccl import averaging, timings
from synccl.algorithms.direct import exchange
from synccl.algorithms.doubling import Doubling, agree
from synccl.algorithms.hierarchy import Hierarchy, IslandError
from synccl.algorithms.ring import Ring
from synccl.arrays import Array, DType, type_name
from synccl.cost import CostModel
from synccl.errors import CommunicationError, job_error, placed, ranks_text
from synccl.fitting import Fitting
from synccl.islands import interface
from synccl.islands.choice import NONE, adapter, library_of
from synccl.islands.interface import Buffer
from synccl.joining import group_islands, join_island
from synccl.net.group import form
from synccl.net.inbound import PeerError, PeerGoneError
from synccl.net.mailbox import Mailbox, Request
from synccl.net.sockets import Address
from synccl.net.steps import StalledError, Steps
from synccl.net.transport import Transport
from synccl.net.wire import Kind, Pattern, Signature
from synccl.reductions import Reduction, reduction
from synccl.settings import Settings
from synccl.worker import Worker

_PATTERNS = {
    Kind.ALL_TO_ALL: Pattern.ALL_TO_ALL,
    Kind.GATHER: Pattern.GATHER,
    Kind.SCATTER: Pattern.SCATTER,
}
_ANY = reduction("or", np.dtype(bool))


class Engine:
    """Operations run in the caller's thread. Pass them through `worker` to keep their order."""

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
        #: How many collectives each algorithm has served.
        self.algorithms: Counter[str] = Counter()
        self._watch, self._pid, self._closed = group.watch, os.getpid(), False
        self._lock, self._mail_lock = threading.RLock(), threading.Lock()
        self.transport = Transport(group.collectives, settings)
        self.transport.isn.clock = self._clock = clock_of(settings.job, group.job_ranks[rank])
        self.mailbox: Mailbox | None = None
        self._watch.on_news.append(self.transport.wake)
        self._steps = steps = Steps(rank, self.transport, self._watch, settings.timeout)
        doubling, ring = Doubling(steps, group.ring), Ring(steps, group.ring)
        self._doubling = doubling
        self._flat = {"doubling": doubling, "ring": ring}
        self._hierarchy: Hierarchy | None = None
        atexit.register(self._at_exit)
        with self.operation(Kind.JOIN):
            names = [NONE] * size if group.algorithm in self._flat else group.islands
            islands = group_islands(names, group.ring)
            island = join_island(steps, islands, library, self.address, settings.timeout)
            self._hierarchy = Hierarchy(steps, islands, island)
            self.model = CostModel("ring")
            if size > 1:
                fitting = Fitting(steps, doubling, ring, self._hierarchy)
                self.model = fitting.model(group.algorithm, group.chunk_kb << 10)
        self._choose = lru_cache(1024)(self.model.choose)
        steps.announcing = True

    @property
    def hierarchy(self) -> Hierarchy:
        assert self._hierarchy
        return self._hierarchy

    @property
    def address(self) -> str:
        return self.group.collectives.peers[self.rank][0][0]

    def all_reduce(self, flat: Buffer, reduction: Reduction) -> None:
        self._collective(Kind.ALL_REDUCE, flat, flat, reduction, None)

    def reduce(self, flat: Buffer, reduction: Reduction, root: int) -> None:
        self._collective(Kind.REDUCE, flat, flat, reduction, root)

    def broadcast(self, flat: Buffer, root: int) -> None:
        self._collective(Kind.BROADCAST, flat, flat, None, root)

    def all_gather(self, out: Buffer, own: Buffer) -> None:
        self._collective(Kind.ALL_GATHER, out, own, None, None)

    def reduce_scatter(self, out: Buffer, flat: Buffer, reduction: Reduction) -> None:
        self._collective(Kind.REDUCE_SCATTER, out, flat, reduction, None)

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
        with self.operation(kind, "", like.dtype, root, elements), self._timed(kind, size_bytes):
            if kind is not Kind.ALL_TO_ALL:
                agree(self._steps, range(self.size))
            exchange(self._steps, _PATTERNS[kind], outgoing, incoming)

    def barrier(self) -> None:
        with self.operation(Kind.BARRIER), self._timed(Kind.BARRIER, 0):
            agree(self._steps, range(self.size))
            self._steps.finish()

    def post(self, sending: bool, flat: Array, peer: int | None, tag: int) -> "Future[int]":
        """Start to send or receive. The future gives the other rank."""
        if peer == self.rank or not (peer is None or 0 <= peer < self.size):
            raise ValueError(f"rank {peer} is not another of these {self.size} ranks")
        if not 0 <= tag < 1 << 63:
            raise ValueError(f"a tag must be from 0 to 2**63 - 1, not {tag}")
        with self._mail_lock:
            self._check_open()
            if not self.mailbox:
                transport = Transport(self.group.mail, self.settings)
                timeout, least = self.settings.timeout, self._steps.least_slice_bytes
                self.mailbox = Mailbox(self.group, transport, timeout, least)
        future = self.mailbox.post(Request(sending, flat, peer, tag))
        self._clock.enter()
        future.add_done_callback(lambda _: self._clock.leave())
        if recording := timings.current:
            now = time.monotonic()
            send = partial(timings.Operation, "send", flat.nbytes, 2, now, now)
            future.add_done_callback(lambda _: recording.add(send(time.monotonic())))
        return future

    def explain(self, size_bytes: int) -> str:
        names, nics = self.group.islands, len(self.group.collectives.peers[self.rank])
        lines = [self.model.explain(size_bytes) if self.size > 1 else "one rank: nothing is sent"]
        lines.append(
            f"ring: {' '.join(map(str, self.group.ring))}, over {nics} NIC{'s' * (nics > 1)} a rank"
        )
        lines += [
            f"island {names[members[0]].rstrip(':')}: {ranks_text(members)}"
            for members in self.hierarchy.islands
            if len(members) > 1
        ]
        return "\n".join(lines)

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
            self.transport.close()
            for listener in self.group.mail.listeners:
                listener.close()
            if self._hierarchy:
                self._hierarchy.close(failed=bool(self._watch.failure))

    @contextmanager
    def operation(
        self, kind: Kind, op: str = "", dtype: DType | None = None, root: int = 0, elements: int = 0
    ) -> Iterator[None]:
        """Any failure inside closes the group, and the other ranks hear why."""
        watch, name = self._watch, "" if dtype is None else type_name(dtype)
        with self._lock:
            self._check_open()
            signature = Signature(watch.completed + 1, kind, op, name, root, elements)
            self._clock.enter()
            try:
                self._steps.begin(signature)
                self.transport.isn.in_operation = True
                with np.errstate(all="ignore"):
                    yield
                self.transport.isn.in_operation = False
                watch.completed += 1
            except (PeerError, StalledError, IslandError, OSError) as error:
                self.close(cause := self._blame(error, signature))
                raise job_error(cause, self.group.job_ranks) from error.__cause__
            except BaseException as error:
                self.close(f"rank {self.rank} failed in {signature}: {error!r:.200}")
                raise
            finally:
                self._clock.leave()

    @contextmanager
    def _timed(self, kind: Kind, size_bytes: int) -> Iterator[None]:
        began = time.monotonic()
        yield
        if recording := timings.current:
            times = self.worker.queued, began, time.monotonic()
            recording.add(timings.Operation(kind.name.lower(), size_bytes, self.size, *times))
            if self.size > recording.widest:
                ring, recording.widest = self.group.ring, self.size
                after = ring[(ring.index(self.rank) + 1) % self.size]
                recording.place = self.address, self.group.job_ranks[after]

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
        self.close("" if self.worker.idle else f"rank {self.rank} ended with operations under way")

    def _collective(
        self,
        kind: Kind,
        out: Buffer,
        source: Buffer,
        reduction: Reduction | None,
        root: int | None,
    ) -> None:
        hierarchy, steps = self.hierarchy, self._steps
        dtype, op = hierarchy.dtype_of(source), reduction.op if reduction else ""
        size_bytes = max(len(out), len(source)) * dtype.itemsize
        with self.operation(kind, op, dtype, root or 0, len(source)), self._timed(kind, size_bytes):
            if self.size == 1:
                if out is not source:
                    out[:] = source
                return
            suits = type_name(dtype) in interface.TYPES and op in ("", "average", *interface.OPS)
            algorithm, chunk_bytes = self._choose(size_bytes, suits)
            self.algorithms[algorithm] += 1
            # Only a rank whose result depends on all others' data learns that they agree with it.
            if root is not None or (algorithm == "islands" and not len(source)):
                agree(steps, range(self.size))
            elif algorithm == "islands":
                agree(steps, hierarchy.members)
            if algorithm == "islands":
                steps.finish()  # a vendor's library may hang or crash on ranks that disagree
                hierarchy.chunk_bytes = chunk_bytes
            run = partial(self._run, algorithm, kind, root)
            if reduction and op == "average" and self._sum_may_overflow(source, dtype):
                self._large_average(run, out, source, reduction, root in (None, self.rank))
            else:
                run(out, source, reduction)

    def _sum_may_overflow(self, source: Buffer, dtype: DType) -> bool:
        """All ranks get the same answer."""
        if not len(source):
            return False
        answer = np.array([averaging.may_overflow(source, dtype, self.size)])
        self._doubling.all_reduce(answer, _ANY)
        return bool(answer[0])

    def _large_average(
        self,
        run: Callable[[Buffer, Buffer, Reduction], None],
        out: Buffer,
        source: Buffer,
        average: Reduction,
        gets_result: bool,
    ) -> None:
        scaled = averaging.scaled_down(self._to_host(source), self.size)
        scaled_sum = scaled if out is source else np.empty(len(out), scaled.dtype)
        run(scaled_sum, scaled, average._replace(op="sum"))
        run(out, source, average)
        if gets_result:
            result = self._to_host(out)
            averaging.mend(result, scaled_sum, self.size)
            self._from_host(out, result)

    def _run(
        self,
        algorithm: str,
        kind: Kind,
        root: int | None,
        out: Buffer,
        source: Buffer,
        reduction: Reduction | None,
    ) -> None:
        """Run one algorithm. For a flat one, stage buffers that are the island's."""
        buffers = [out, source] if kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER) else [out]
        options = [option for option in (reduction, root) if option is not None]
        if algorithm == "islands":
            getattr(self.hierarchy, kind.name.lower())(*buffers, *options)
            return
        arrays = [self._to_host(buffer) for buffer in buffers]
        getattr(self._flat[algorithm], kind.name.lower())(*arrays, *options)
        self._from_host(out, arrays[0])

    def _to_host(self, buffer: Buffer) -> Array:
        return buffer if isinstance(buffer, np.ndarray) else self.hierarchy.island.to_host(buffer)

    def _from_host(self, buffer: Buffer, array: Array) -> None:
        if buffer is not array:
            buffer[:] = self.hierarchy.island.from_host(array)
