"""A group of ranks, and the operations that they do together."""

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import NamedTuple

import numpy as np

from isn_agent.processes import allow_more_descriptors
from isn_agent.session import Session
from isn_agent.settings import launcher_job
from synccl.algorithms import Array, exchange, ring_all_reduce
from synccl.errors import CommunicationError
from synccl.rendezvous import meet
from synccl.transport import Transport
from synccl.wire import Kind

#: An operation that sends less to each peer is over before a plan could help it.
MIN_PLANNED_BYTES = 16 << 10
MAX_CONNECTIONS = 64


def _setting(name: str, argument: str) -> str:
    if not (value := os.environ.get(name)):
        raise ValueError(f"pass `{argument}` to Communicator, or set {name}")
    return value


class Statistics(NamedTuple):
    #: From all peers, SynCCL's own headers included.
    received_bytes: int
    #: For each connection that ISN planned, the time from first use to its path being ready.
    confirm_seconds: list[float]


class Communicator:
    """One rank's handle on its group. All ranks must call the same operations in the same order.

    With an `isn-agent` on the host its connections are planned and paced; without, it runs as it
    is. Use it from one thread at a time.
    """

    def __init__(
        self,
        rank: int | None = None,
        size: int | None = None,
        rendezvous: str | None = None,
        *,
        address: str | None = None,
        job: str | None = None,
        weight: float = 1.0,
        connections: int | None = None,
        ports: Iterable[int] = (),
        timeout: float = 300.0,
    ) -> None:
        """Wait for all ranks to arrive at `rendezvous`, which is rank 0's `host:port`.

        The first three arguments default to RANK, WORLD_SIZE and MASTER_ADDR:MASTER_PORT.
        `address` picks the local NIC, `connections` is the number to each peer, `ports` are local
        ports to use first, and `timeout` is how many seconds a peer may stay silent.
        """
        self.rank = int(_setting("RANK", "rank")) if rank is None else rank
        self.size = int(_setting("WORLD_SIZE", "size")) if size is None else size
        if rendezvous is None:
            rendezvous = ":".join(_setting(f"MASTER_{x}", "rendezvous") for x in ("ADDR", "PORT"))
        if connections is None:
            connections = int(os.environ.get("SYNCCL_CONNECTIONS") or 1)
        host, _, port = rendezvous.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError(f"rendezvous {rendezvous!r} must be like 10.0.1.1:29500")
        if not 0 <= self.rank < self.size:
            raise ValueError(f"rank {self.rank} is not among {self.size} ranks")
        if not 1 <= connections <= MAX_CONNECTIONS:
            raise ValueError(f"connections must be from 1 to {MAX_CONNECTIONS}, not {connections}")

        allow_more_descriptors()  # a steered connection stands beside the one that it replaces
        self._name = rendezvous
        self._agent = Session(job or launcher_job() or rendezvous, weight, reconnects=True)
        try:
            group = meet(self.rank, self.size, (host, int(port)), address, ports, timeout)
        except BaseException:
            self._agent.close()
            raise
        self._transport = Transport(self.rank, group, connections, timeout, self._agent)
        self._announced_bytes: dict[Kind, int] = {}
        self._closed, self._pid = False, os.getpid()
        atexit.register(self.close)

    def all_reduce(self, array: Array) -> Array:
        """Replace `array` by the sum of all ranks' arrays, and return it."""
        flat = _flat(array)
        if not array.flags.writeable:
            raise ValueError("all_reduce works in place, and this array is read-only")
        if self.size > 1:
            sent_bytes = 2 * (self.size - 1) * flat.nbytes // self.size
            with self._operation(Kind.ALL_REDUCE, flat, [(self.rank + 1) % self.size], sent_bytes):
                ring_all_reduce(self._transport, self.rank, self.size, flat)
        if not array.flags.c_contiguous:
            array[...] = flat.reshape(array.shape)
        return array

    def all_to_all(self, array: Array, *, out: Array | None = None) -> Array:
        """Split `array` along its first axis, a part for each rank; return the parts sent here."""
        flat = _flat(array)
        if not array.ndim or len(array) % self.size:
            raise ValueError(f"shape {array.shape} does not split into {self.size} equal parts")
        parts = flat.reshape(self.size, flat.size // self.size)
        out = _output(out, array.shape, array)
        result = out.reshape(parts.shape)
        result[self.rank] = parts[self.rank]
        peers = self._others()
        with self._operation(Kind.ALL_TO_ALL, flat, peers, parts[0].nbytes):
            exchange(self._transport, {p: parts[p] for p in peers}, {p: result[p] for p in peers})
        return out

    def gather(self, array: Array, root: int = 0, *, out: Array | None = None) -> Array | None:
        """Return all ranks' arrays, stacked, at `root`; and None elsewhere."""
        flat = _flat(array)
        if not 0 <= root < self.size:
            raise ValueError(f"root {root} is not among {self.size} ranks")
        if self.rank != root:
            with self._operation(Kind.GATHER, flat, [root], flat.nbytes, root):
                exchange(self._transport, {root: flat}, {})
            return None
        out = _output(out, (self.size, *array.shape), array)
        result = out.reshape(self.size, flat.size)
        result[root] = flat
        with self._operation(Kind.GATHER, flat, [], flat.nbytes, root):
            exchange(self._transport, {}, {peer: result[peer] for peer in self._others()})
        return out

    def barrier(self) -> None:
        """Return once every rank has called this."""
        nothing = np.empty(0, np.uint8)
        for doubling in range((self.size - 1).bit_length()):
            ahead, behind = ((self.rank + sign * 2**doubling) % self.size for sign in (1, -1))
            with self._operation(Kind.BARRIER, nothing, [], 0):
                exchange(self._transport, {ahead: nothing}, {behind: nothing})

    def statistics(self) -> Statistics:
        """Return this rank's figures so far. Any thread may ask, until the communicator closes."""
        return Statistics(self._transport.received_bytes(), list(self._agent.confirm_seconds))

    def close(self) -> None:
        """Leave the group, and give up this rank's paths and rates."""
        self._close(in_good_order=True)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._close(
            in_good_order=error is None or (isinstance(error, SystemExit) and not error.code)
        )

    def _close(self, in_good_order: bool) -> None:
        if not self._closed and self._pid == os.getpid():  # a forked child leaves it alone
            self._closed = True
            atexit.unregister(self.close)
            self._agent.close()
            self._transport.close(in_good_order)

    def _others(self) -> list[int]:
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    @contextmanager
    def _operation(
        self, kind: Kind, flat: Array, peers: list[int], bytes_each: int, root: int = 0
    ) -> Iterator[None]:
        if self._closed:
            raise CommunicationError("this communicator is closed")
        try:
            self._transport.start(kind, flat.dtype.str, flat.size, root)
            if bytes_each >= MIN_PLANNED_BYTES:
                # Only the ratios within a collective matter, and here they are always 1. Keeping
                # the first size spares the controller a new plan for every new buffer.
                size = self._announced_bytes.setdefault(kind, bytes_each)
                channels = [self._transport.channel(peer) for peer in peers]
                name = f"{kind.name.lower()}@{self._name}"
                sizes = {home: size // len(each.homes) for each in channels for home in each.homes}
                self._agent.begin(name, kind.value, sizes, channels[0].spares if channels else ())
            self._agent.in_operation = True
            yield
            self._agent.in_operation = False
        except BaseException:
            self._close(in_good_order=False)
            raise


def _output(out: Array | None, shape: tuple[int, ...], source: Array) -> Array:
    if out is None:
        return np.empty(shape, source.dtype)
    if (out.shape, out.dtype) != (shape, source.dtype) or not out.flags.carray:
        raise ValueError(
            f"out must be a writable, contiguous {source.dtype} array of shape {shape}"
        )
    if np.may_share_memory(out, source):
        raise ValueError("out must not overlap the input")
    return out


def _flat(array: Array) -> Array:
    """Return the elements in C order: a view if the array is contiguous, otherwise a copy."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        found = getattr(array, "dtype", type(array).__name__)
        raise TypeError(f"expected a NumPy array of numbers, not {found}")
    return np.ascontiguousarray(array).reshape(-1)
