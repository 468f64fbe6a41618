"""The queue pairs that have ended lately, so that a job can be explained after it has died.

An agent withdraws a queue pair at once, and its last sample follows in a later report. So rows and
samples are kept apart, and joined by whoever asks. Nothing here is stored.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable

import numpy as np

from isn.v1.evidence_pb2 import QueuePairSample
from isn_controller.allocator.graph import IndexArray
from isn_controller.flows.intents import Columns
from isn_controller.flows.table import FlowTable
from isn_controller.flows.telemetry import Totals
from isn_controller.flows.view import copy_rows

KEPT_SECONDS = 3600.0
MOST_KEPT = 1 << 18
#: What diagnosis needs of a queue pair, live or ended.
KEPT_COLUMNS = ("agent", "id", "job", "header", "qp_number", "peer_qp_number", "moved_at", "path")
#: Those that end within this time share a batch, so that the batches are few.
_BATCH_SECONDS = 10.0
_BATCH_ROWS = 4096
_SAMPLE_BYTES = 512


class EndedQueuePairs:
    def __init__(self, table: FlowTable) -> None:
        self._table = table
        #: Oldest first, with KEPT_COLUMNS and `ended_at`. A batch is replaced and never changed.
        self.batches: deque[Columns] = deque()
        #: By agent and id, for those that have ended or failed, or whose agent has gone.
        self.samples: OrderedDict[tuple[str, str], Totals] = OrderedDict()
        #: By agent and id, oldest first: the job of one that failed, and when that was first heard.
        self.failures: OrderedDict[tuple[str, str], tuple[str, float]] = OrderedDict()
        self._jobs: dict[tuple[str, str], str] = {}
        self._count = 0

    def add(self, rows: IndexArray, now: float) -> None:
        """These flows are about to leave the table."""
        rows = rows[self._table.flows.qp_number[rows] > 0]
        if not len(rows):
            return
        columns = copy_rows(self._table, rows, KEPT_COLUMNS[:-1])
        batch = {name: columns[name] for name in KEPT_COLUMNS}
        batch["ended_at"] = np.full(len(rows), now)
        for agent, flow_id, job in zip(batch["agent"], batch["id"], batch["job"], strict=True):
            self._jobs[agent, flow_id] = job
        self._count += len(rows)
        if self.batches and _has_room(self.batches[-1], now):
            last = self.batches.pop()
            batch = {name: np.concatenate([last[name], batch[name]]) for name in batch}
        self.batches.append(batch)

    def take_samples(
        self, agent: str, samples: Iterable[QueuePairSample], held: dict[str, int], now: float
    ) -> None:
        """Keep those of queue pairs that the agent holds, by id and row, or has held."""
        for sample in samples:
            key = agent, sample.id
            row = held.get(sample.id)
            job = self._table.flows.job[row] if row else self._jobs.get(key)
            if job is None or len(encoded := sample.SerializeToString()) > _SAMPLE_BYTES:
                continue
            if key not in self.samples or self.samples[key].at <= now:
                self.samples[key] = Totals(now, encoded)
            if sample.HasField("seconds_since_failed"):
                self.failures.setdefault(key, (job, now))
        for kept in (self.samples, self.failures):
            while len(kept) > MOST_KEPT:
                kept.popitem(last=False)

    def expire(self, now: float) -> None:
        while self.batches and (
            self._count > MOST_KEPT or now - self.batches[0]["ended_at"][-1] > KEPT_SECONDS
        ):
            batch = self.batches.popleft()
            self._count -= len(batch["id"])
            for key in zip(batch["agent"], batch["id"], strict=True):
                self._jobs.pop(key, None)
                self.samples.pop(key, None)
                self.failures.pop(key, None)


def _has_room(batch: Columns, now: float) -> bool:
    return len(batch["id"]) < _BATCH_ROWS and now - batch["ended_at"][0] < _BATCH_SECONDS
