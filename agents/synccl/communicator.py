"""A group of ranks, and the operations that they do together on NumPy arrays."""

import operator
import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np

from isn_agent.settings import launcher_job
from synccl.algorithms.flat import Call
from synccl.arguments import check_root, output, parts_by_rank, row_ranges, writable, write_back
from synccl.arrays import Array, flatten
from synccl.engine import Engine
from synccl.islands.choice import launched_island
from synccl.net.wire import Kind
from synccl.reductions import reduction
from synccl.settings import MAX_RANKS, Settings, parse_address, required, whole_number
from synccl.worker import chain

P = ParamSpec("P")
T = TypeVar("T")
_REDUCING = (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER)


class Statistics(NamedTuple):
    #: From all peers over SynCCL's own connections, its headers included.
    received_bytes: int
    #: For each connection that ISN planned, the time from first use to its path being ready.
    confirm_seconds: list[float]
    #: How many collectives each algorithm has served.
    algorithms: dict[str, int]


class Communicator:
    """One rank's handle on its group. All ranks must call the same collectives in the same order.

    With an `isn-agent` on the host its connections are planned and paced; without, it runs as it
    is. Call collectives from one thread at a time.
    """

    def __init__(
        self,
        rank: int | None = None,
        size: int | None = None,
        rendezvous: str | None = None,
        *,
        address: str | None = None,
        island: str | None = None,
        job: str | None = None,
        weight: float = 1.0,
        connections: int | None = None,
        ports: Iterable[int] = (),
        timeout: float = 300.0,
    ) -> None:
        """Wait for all ranks to arrive at `rendezvous`, which is rank 0's `host:port`.

        The first three arguments default to RANK, WORLD_SIZE and MASTER_ADDR:MASTER_PORT.
        `address` picks the local NICs, `connections` is the number to each peer, `ports` are local
        ports to use first, and `timeout` is how many seconds a peer may stay silent.
        """
        given = required("WORLD_SIZE", "size") if size is None else size
        size = whole_number("the number of ranks", given, 1, MAX_RANKS)
        rank = whole_number("rank", required("RANK", "rank") if rank is None else rank, 0, size - 1)
        if rendezvous is None:
            rendezvous = ":".join(required(f"MASTER_{x}", "rendezvous") for x in ("ADDR", "PORT"))
        settings = Settings(job or launcher_job() or "", timeout, weight, ports)
        settings = replace(
            settings,
            address=address or settings.address,
            island=island or settings.island or launched_island(),
            connections=settings.connections if connections is None else connections,
        )
        self._adopt(Engine(rank, size, parse_address(rendezvous), settings))

    def all_reduce(self, array: Array, op: str = "sum") -> Array:
        """Replace `array` by the combination of all ranks' arrays, and return it."""
        flat = writable(array)
        self._collective(Kind.ALL_REDUCE, flat, flat, op)
        return write_back(array, flat)

    def reduce(self, array: Array, root: int = 0, op: str = "sum") -> Array | None:
        """As `all_reduce` at `root`. Elsewhere, leave `array` as it is and return None."""
        is_root = check_root(root, self.size) == self.rank
        flat = writable(array) if is_root else flatten(array)
        self._collective(Kind.REDUCE, flat, flat, op, root)
        return write_back(array, flat) if is_root else None

    def broadcast(self, array: Array, root: int = 0) -> Array:
        """Replace `array` by the root's, and return it."""
        is_root = check_root(root, self.size) == self.rank
        flat = flatten(array) if is_root else writable(array)
        self._collective(Kind.BROADCAST, flat, flat, "", root)
        return array if is_root else write_back(array, flat)

    def all_gather(self, array: Array, *, out: Array | None = None) -> Array:
        """Return all ranks' arrays, stacked."""
        flat = flatten(array)
        out = output(out, (self.size, *array.shape), array, in_place_at=self.rank)
        self._collective(Kind.ALL_GATHER, flatten(out), flat, "")
        return out

    def reduce_scatter(self, array: Array, op: str = "sum", *, out: Array | None = None) -> Array:
        """Combine all ranks' arrays, and return this rank's equal part of the first axis."""
        flat = flatten(array)
        row_ranges(array.shape, self.size, None)
        out = output(out, (len(array) // self.size, *array.shape[1:]), array, in_place_at=self.rank)
        self._collective(Kind.REDUCE_SCATTER, flatten(out), flat, op)
        return out

    def all_to_all(
        self,
        array: Array,
        *,
        send_counts: Sequence[int] | None = None,
        receive_counts: Sequence[int] | None = None,
        out: Array | None = None,
    ) -> Array:
        """Split `array` along its first axis, a part for each rank; return the parts sent here.

        Parts are equal unless `send_counts` gives their rows. Without `receive_counts`, ranks then
        first tell each other theirs.
        """
        outgoing = parts_by_rank(array, self.size, send_counts)
        if send_counts is not None and receive_counts is None:
            receive_counts = self.all_to_all(np.array(send_counts, np.int64)).tolist()
        rows = len(array) if receive_counts is None else sum(receive_counts)
        out = output(out, (rows, *array.shape[1:]), array)
        incoming = parts_by_rank(out, self.size, receive_counts)
        self._run(self._engine.exchange, Kind.ALL_TO_ALL, outgoing, incoming)
        return out

    def gather(self, array: Array, root: int = 0, *, out: Array | None = None) -> Array | None:
        """Return all ranks' arrays, stacked, at `root`; and None elsewhere."""
        flat, is_root = flatten(array), check_root(root, self.size) == self.rank
        out = output(out, (self.size, *array.shape), array) if is_root else None
        incoming = {} if out is None else parts_by_rank(out, self.size)
        self._run(self._engine.exchange, Kind.GATHER, {root: flat}, incoming, root)
        return out

    def scatter(self, array: Array | None, root: int = 0, *, out: Array | None = None) -> Array:
        """Return row `rank` of the root's `array`. Other ranks pass None for it, and give `out`."""
        outgoing = {}
        if check_root(root, self.size) == self.rank:
            if array is None or np.shape(array)[:1] != (self.size,):
                raise ValueError(f"the root's array needs a row for each of {self.size} ranks")
            outgoing, out = parts_by_rank(array, self.size), output(out, array.shape[1:], array)
        elif out is None:
            raise ValueError("ranks other than the root must give `out`")
        flat = writable(out)
        self._run(self._engine.exchange, Kind.SCATTER, outgoing, {root: flat}, root)
        return write_back(out, flat)

    def barrier(self) -> None:
        """Return once every rank has called this."""
        self._run(self._engine.barrier)

    def start(self, collective: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> "Future[T]":
        """Run one of this communicator's collectives in the background, in its turn."""
        if getattr(collective, "__name__", "") in ("send", "receive"):
            raise ValueError("sends and receives take no turns; use start_send or start_receive")
        return self._engine.worker.submit(partial(collective, *args, **kwargs))

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        """Return once `array` may be changed, which can take until its receiver asks for it."""
        self.start_send(array, to, tag).result()

    def receive(self, array: Array, source: int | None = None, tag: int = 0) -> int:
        """Fill `array` with the next message that has this tag, and return who sent it."""
        return self.start_receive(array, source, tag).result()

    def start_send(self, array: Array, to: int, tag: int = 0) -> "Future[int]":
        return self._engine.post(True, flatten(array), operator.index(to), tag)

    def start_receive(self, array: Array, source: int | None = None, tag: int = 0) -> "Future[int]":
        flat = writable(array)
        return chain(self._engine.post(False, flat, source, tag), lambda: write_back(array, flat))

    def split(self, colour: int | None, key: int = 0) -> "Communicator | None":
        """Return a group of the ranks that give the same colour, in order of `key`, then of rank.

        Every rank must call this. One that gives None joins no group.
        """
        engine, own = self._engine, [colour is None, operator.index(colour or 0), key]
        with ExitStack() as stack:
            where = engine.group.address, 0
            server = stack.enter_context(socket.create_server(where, backlog=4096))
            table = self.all_gather(np.array([*own, server.getsockname()[1]], np.int64)).tolist()
            if colour is None:
                return None
            mates = sorted((row[2], rank) for rank, row in enumerate(table) if row[:2] == own[:2])
            first, rank = mates[0][1], mates.index((key, self.rank))
            ends = engine.group.collectives
            root = (ends.peers[first][0][0], table[first][3]) if rank else server
            settings = replace(
                engine.settings,
                secret=ends.token.hex(),
                ports=(),
                job_rank=engine.group.job_ranks[self.rank],
                address=",".join(host for host, _ in ends.peers[self.rank]),
            )
            group = Communicator.__new__(Communicator)
            group._adopt(Engine(rank, len(mates), root, settings))
            return group

    def explain(self, size_bytes: int) -> str:
        """Return which algorithm a buffer of this size gets, and why. Any one rank may ask."""
        return self._engine.collectives.explain(size_bytes)

    def statistics(self) -> Statistics:
        """Return this rank's figures so far. Any thread may ask."""
        engine = self._engine
        received = engine.steps.received_bytes()
        confirm_seconds = list(engine.steps.confirm_seconds())
        if engine.mailbox:
            received += engine.mailbox.transport.received_bytes()
            confirm_seconds += engine.mailbox.transport.connections.isn.confirm_seconds
        return Statistics(received, confirm_seconds, dict(engine.collectives.algorithms))

    def close(self) -> None:
        """Finish what was started, leave the group, and give up this rank's paths and rates."""
        self._engine.close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        self._engine.close(f"rank {self.rank} failed: {error!r:.200}" if failed else "")

    def _adopt(self, engine: Engine) -> None:
        self._engine, self.rank, self.size = engine, engine.rank, engine.size
        engine.prepare()

    def _collective(
        self, kind: Kind, out: Array, source: Array, op: str, root: int | None = None
    ) -> None:
        how = reduction(op, source.dtype) if kind in _REDUCING else None
        self._run(self._engine.run, Call(kind, out, source, how, root))

    def _run(self, operation: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        self._engine.worker.call(partial(operation, *args, **kwargs))
