"""A recorded run, played again with other ranks or another bandwidth.

Each rank's own work is kept as it was timed, with the points in it where an operation became ready
and where the loop needed its result. An operation starts when the last rank is ready and the one
before it is over. So overlap and stragglers follow from the record, and only the transfers are
modelled: a latency, and the bytes that a ring sends over the bus bandwidth.
"""

from math import log2
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.errors import InputError
from isn_tools.energy.figures import COMMUNICATING
from isn_tools.energy.recording import Operation, Rank, Run

#: A longer run is judged by its last steps that hold about this many.
_MOST_OPERATIONS = 4000
#: Up to this size SynCCL doubles, in log n rounds, and above it goes round a ring.
_DOUBLING_BYTES = 64 << 10
#: On an asynchronous device, an operation that starts this long after its turn awaited its data.
_LATE_SECONDS = 0.002
_TRIPS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
_SCALABLE = {*_TRIPS, "broadcast", "reduce", "barrier"}


class Scenario(NamedTuple):
    ranks: int
    #: Bus bandwidth, as nccl-tests defines it. None keeps the recorded one.
    bandwidth_bps: float | None = None
    #: Of each rank's preprocessing and computing, against the recorded ones.
    work: float = 1.0


def sent_bytes(operation: Operation, ranks: int) -> float:
    """Return what each rank of a ring sends."""
    if trips := _TRIPS.get(operation.kind):
        return trips * operation.size_bytes * (ranks - 1) / ranks
    return operation.size_bytes * (ranks > 1)


class Replay:
    def __init__(self, run: Run) -> None:
        self._run = run
        each_step = max(len(run.ranks[0].operations) / run.steps, 1)
        self.steps = max(1, min(run.steps, int(_MOST_OPERATIONS / each_step)))
        starts = [float(rank.step_ends[-1 - self.steps]) for rank in run.ranks]
        lists = _aligned(run, starts)
        self._operations = lists[0]
        points = np.array(list(map(_work_points, run.ranks, lists, starts)))
        self._ready, self._needed = points[:, 0].T, points[:, 1].T
        #: By operation and rank: how many earlier ones the rank waited for before it was ready.
        self._after = np.minimum(
            np.array([np.searchsorted(needed, ready, "right") for ready, needed in points]).T,
            np.arange(len(lists[0]))[:, None],
        )
        self._seconds = np.array(
            [r.seconds - r.until(np.array([s]))[0] for r, s in zip(run.ranks, starts, strict=True)]
        )
        took = np.array([[op.ended - op.began for op in own] for own in lists])
        self._transfer = self._calibrate(took.min(axis=0), took.mean(axis=0))
        self._sent = np.array([sent_bytes(op, run.size) for op in self._operations])
        self._latency = np.minimum(self._transfer, _latency(self._sent, self._transfer))
        self._latency[self._sent == 0] = self._transfer[self._sent == 0]

    @property
    def bandwidth_bps(self) -> float | None:
        """The recorded bus bandwidth, without latency and without waits for other ranks."""
        seconds = float((self._transfer - self._latency).sum())
        return 8 * float(self._sent.sum()) / seconds if seconds > 0 else None

    def predict(self, scenario: Scenario) -> FloatArray:
        """Return a step's seconds, by recorded rank and phase."""
        size, ranks = self._run.size, scenario.ranks
        sent = np.array([sent_bytes(op, ranks) for op in self._operations])
        if scenario.bandwidth_bps:
            transfer = 8 * sent / scenario.bandwidth_bps
        elif not self.bandwidth_bps and sent.any():
            raise InputError(
                f"{self._run.name} shows no bandwidth; give one, like --bandwidth 100Gbps"
            )
        else:
            transfer = (self._transfer - self._latency) * sent / np.maximum(self._sent, 1e-9)
        if size > 1:
            small = np.array([op.size_bytes <= _DOUBLING_BYTES for op in self._operations])
            rounds = np.where(small, log2(ranks) / log2(size), (ranks - 1) / (size - 1))
            transfer = transfer + self._latency * rounds
        seconds = self._seconds * scenario.work
        seconds[:, COMMUNICATING] = self._waits(transfer, scenario.work) if ranks > 1 else 0
        return np.array(seconds / self.steps)

    def _waits(self, transfer: FloatArray, work: float = 1.0) -> FloatArray:
        """Return how long each rank waits in all."""
        ready, needed, ranks = (
            self._ready * work,
            self._needed * work,
            np.arange(len(self._seconds)),
        )
        waited, ended = np.zeros((len(transfer) + 1, len(ranks))), 0.0
        for i, seconds in enumerate(transfer.tolist()):
            ended = max(ended, (ready[i] + waited[self._after[i], ranks]).max()) + seconds
            waited[i + 1] = np.maximum(waited[i], ended - needed[i])
        return np.array(waited[-1])

    def _calibrate(self, least: FloatArray, mean: FloatArray) -> FloatArray:
        """Return the transfers' times with which the replay waits as long as the run did.

        The last rank to arrive sees no wait for others, so the shortest time is close. It errs low
        where ranks do not end together. Neither needs the hosts' clocks to agree.
        """
        recorded, low, high = self._seconds[:, COMMUNICATING].mean(), 0.0, 1.0
        for _ in range(10):
            part = (low + high) / 2
            if self._waits(least + part * (mean - least)).mean() < recorded:
                low = part
            else:
                high = part
        return least + low * (mean - least)


def _aligned(run: Run, starts: list[float]) -> list[list[Operation]]:
    """Return each rank's operations from its start on, which must be the same collectives."""
    lists = [
        sorted((op for op in rank.operations if _asked(op) >= start), key=_asked)
        for rank, start in zip(run.ranks, starts, strict=True)
    ]
    lists = [own[: min(map(len, lists))] for own in lists]
    if not lists[0]:
        raise InputError(f"{run.name}: no communication was recorded, so none can be predicted")
    for rank, own in zip(run.ranks, lists, strict=True):
        for op, first in zip(own, lists[0], strict=True):
            if op.ranks != run.size or op.kind not in _SCALABLE:
                raise InputError(
                    f"{run.name}: only data-parallel runs can be predicted, and rank "
                    f"{rank.header.rank} did a {op.kind:.30} among {op.ranks} of {run.size} ranks"
                )
            if op.kind != first.kind or (op[1] != first[1] and op.kind != "all_to_all"):
                raise InputError(
                    f"{run.name}: the operations of rank {rank.header.rank} are not those of the "
                    "others; all ranks must start `recorder.steps` at the same point"
                )
    return lists


def _asked(operation: Operation) -> float:
    return operation.began if operation.queued is None else operation.queued


def _work_points(rank: Rank, operations: list[Operation], start: float) -> FloatArray:
    """Return how much of its own work a rank had done when each was ready, and when needed."""
    asked = np.array(list(map(_asked, operations)))
    began, ended = np.array([op[-2:] for op in operations]).T
    turn = np.maximum(asked, np.concatenate([[-np.inf], ended[:-1]]))
    ready = np.where((began - turn > _LATE_SECONDS) & rank.header.asynchronous, began, asked)
    waits = rank.waits[np.argsort(rank.waits[:, 0], kind="stable")]
    first_wait = np.minimum.accumulate(np.append(waits[:, 1], rank.ended)[::-1])[::-1]
    needed = first_wait[np.searchsorted(waits[:, 0], asked)]
    needed = np.where([op.queued is None for op in operations], began, np.maximum(needed, ready))
    needed = np.minimum.accumulate(needed[::-1])[::-1]  # they end in order

    def work(times: FloatArray) -> FloatArray:
        return np.array(rank.until(times)[:, :COMMUNICATING].sum(axis=1))

    return np.array([work(ready), work(needed)]) - work(np.array([start]))


def _latency(sent: FloatArray, seconds: FloatArray) -> float:
    """Return the time of an empty operation, if the sizes differ enough to tell."""
    if not sent.any() or sent.min() > sent.max() / 16:
        return 0.0
    small, large = sent <= sent.min() * 2, sent >= sent.max() / 2
    (x0, y0), (x1, y1) = ((sent[at].mean(), np.median(seconds[at])) for at in (small, large))
    return float(np.clip(y0 - x0 * max(y1 - y0, 0) / (x1 - x0), 0, y1 / 2))
