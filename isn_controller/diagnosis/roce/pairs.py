"""Queue pairs, live and ended, each with its path, its peer and its samples.

Agents give ages. Here they become times on the controller's clock, so that hosts can be compared.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from isn.v1.evidence_pb2 import Evidence, QueuePairSample
from isn_controller.allocator.graph import BoolArray, IndexArray
from isn_controller.controller import Controller
from isn_controller.diagnosis.troubles import Trouble, link_troubles
from isn_controller.errors import counted, some
from isn_controller.flows.ended import KEPT_COLUMNS
from isn_controller.flows.intents import DST, SRC, Columns
from isn_controller.flows.telemetry import FRESH_SECONDS
from isn_controller.flows.view import FlowView
from isn_controller.routing.next_hops import Links, links_of
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol

NEVER = -math.inf
#: Probes and counters are held against the loads of the last so many seconds.
LOAD_SECONDS = 3.0
#: A queue pair's first path is found within this time.
_FIRST_PATH_SECONDS = 3.0
_MOST_NAMED = 64


class Sample(NamedTuple):
    reported_at: float
    at: float
    born_at: float
    path_mtu: int
    sent_pps: float | None
    received_pps: float | None
    send_psn: int | None
    receive_psn: int | None
    #: When each PSN was last seen to have advanced.
    sent_at: float
    received_at: float
    #: The packets that were seen at `received_at` came after this.
    received_after: float
    sending_pauses: int
    receiving_pauses: int
    rewinds: int
    failed_at: float | None
    ended: bool


def _read(message: QueuePairSample, now: float) -> Sample | None:
    def amount(name: str) -> float | None:
        value: float = getattr(message, name)
        return value if message.HasField(name) and 0 <= value < 1e10 else None

    def when(name: str) -> float:
        seconds = amount(name)
        return NEVER if seconds is None else now - seconds

    if when("seconds_since_sample") == NEVER or not 0 <= message.observed_seconds < 1e10:
        return None
    failed_at = when("seconds_since_failed")
    return Sample(
        reported_at=now,
        at=when("seconds_since_sample"),
        born_at=now - message.observed_seconds,
        path_mtu=min(message.path_mtu, 4096),
        sent_pps=amount("sent_pps"),
        received_pps=amount("received_pps"),
        send_psn=message.send_psn if message.HasField("send_psn") else None,
        receive_psn=message.receive_psn if message.HasField("receive_psn") else None,
        sent_at=when("seconds_since_sent"),
        received_at=when("seconds_since_received"),
        received_after=when("seconds_before_received"),
        sending_pauses=message.sending_pauses,
        receiving_pauses=message.receiving_pauses,
        rewinds=message.rewinds,
        failed_at=None if failed_at == NEVER else failed_at,
        ended=message.ended,
    )


def _has_moved(message: QueuePairSample, seconds: float) -> bool:
    names = "seconds_since_sent", "seconds_since_received"
    return any(message.HasField(name) and getattr(message, name) < seconds for name in names)


@dataclass(eq=False, slots=True)
class QueuePair:
    #: Its place among the flows; ended ones come after all those.
    row: int
    job: str
    number: int
    header: Header
    #: Empty if unknown.
    path: Links
    moved_at: float
    ended_at: float | None
    #: Oldest first. One that has long been idle has only its last.
    samples: list[Sample]
    peer: "QueuePair | None" = None

    @property
    def last(self) -> Sample | None:
        return self.samples[-1] if self.samples else None

    @property
    def rerouted_at(self) -> float:
        """When it last left one path for another."""
        is_first = not self.last or self.moved_at < self.last.born_at + _FIRST_PATH_SECONDS
        return NEVER if is_first else self.moved_at


class Pairs:
    """It is made at one instant, and examined in another thread."""

    def __init__(
        self,
        controller: Controller,
        flows: FlowView,
        seconds: float,
        now: float,
        troubles: list[Trouble] | None = None,
    ) -> None:
        self.flows = flows
        self.seconds = seconds
        self.now = now
        self.fabric = controller.fabric
        self.graph = controller.network.cabled.graph
        self.troubles = troubles or list(link_troubles(controller))
        self.rising_errors = controller.network.errors.rising(now)
        #: By link: what a switch has counted lately, or NaN; and what surely belongs to no job.
        self.counted_bps = controller.traffic.loads.mean_bps(LOAD_SECONDS, len(self.graph.head))
        self.counted_bps[np.isnan(controller.network.unmanaged.known_bps(now))] = np.nan
        self.unmanaged_bps = controller.network.unmanaged.rate_bps
        self._hops = controller.learning.hops
        self._telemetry = {agent: each.reports for agent, each in controller.telemetry.items()}
        self._ended_batches = list(controller.agents.ended.batches)
        self._last_samples = controller.agents.ended.samples
        self._reports: dict[str, list[tuple[float, dict[str, QueuePairSample]]]] = {}
        self._made: dict[int, QueuePair] = {}

    @cached_property
    def _columns(self) -> Columns:
        live = {name: self.flows[name] for name in KEPT_COLUMNS}
        live["ended_at"] = np.full(len(self.flows), np.nan)
        parts = [live, *self._ended_batches]
        return {name: np.concatenate([part[name] for part in parts]) for name in live}

    @cached_property
    def is_busy(self) -> BoolArray:
        """By live flow: whether it is a queue pair that is not idle."""
        return np.asarray((self.flows["qp_number"] > 0) & ~self.flows["idle"])

    @cached_property
    def jobs(self) -> set[str]:
        """Those that have queue pairs, or had some lately."""
        live = self.flows["job"][self.flows["qp_number"] > 0]
        return set().union(live.tolist(), *(batch["job"].tolist() for batch in self._ended_batches))

    def of_job(self, job: str) -> list[QueuePair]:
        """Return those of the latest run that had this name."""
        columns = self._columns
        rows = np.flatnonzero((columns["job"] == job) & (columns["qp_number"] > 0))
        found = self.at(rows[rows < len(self.flows)])
        began_at = min(map(self._born_at, found), default=None)
        for row in rows[rows >= len(self.flows)][::-1].tolist():
            if began_at is not None and columns["ended_at"][row] < began_at:
                break
            pair = self._pair(row)
            found.append(pair)
            began_at = min(self._born_at(pair), math.inf if began_at is None else began_at)
        self._find_peers(found)
        return found

    def at(self, rows: IndexArray) -> list[QueuePair]:
        return [self._pair(row) for row in rows.tolist()]

    def with_peers(self, rows: IndexArray) -> list[QueuePair]:
        found = self.at(rows)
        self._find_peers([pair for pair in found if not pair.peer])
        return found

    def awaits_last_report(self, pair: QueuePair) -> bool:
        """Tell whether it has just been withdrawn by an agent that is still there."""
        is_recent = pair.ended_at is not None and pair.ended_at > self.now - FRESH_SECONDS
        return is_recent and self._columns["agent"][pair.row] in self._telemetry

    def name(self, pair: QueuePair) -> str:
        return f"{self.fabric.nic_names[pair.header.src]}/{pair.number}"

    def names(self, pairs: list[QueuePair]) -> list[str]:
        return [self.name(pair) for pair in pairs[:_MOST_NAMED]]

    def describe(self, pairs: list[QueuePair], most: int = 3) -> str:
        names = self.fabric.nic_names
        each = [f"{self.name(pair)} to {names[pair.header.dst]}" for pair in pairs]
        return f"{counted(len(pairs), 'queue pair')} ({some(each, most)})"

    def _born_at(self, pair: QueuePair) -> float:
        if pair.last:
            return pair.last.born_at
        return self.now if pair.ended_at is None else pair.ended_at - FRESH_SECONDS

    def _find_peers(self, pairs: list[QueuePair]) -> None:
        """Numbers are used again, so of several the one that was born nearest in time is taken."""
        columns = self._columns
        ends = columns["header"][:, [SRC, DST]].astype(np.int64)
        own_keys = ends[:, 0] << 32 | columns["qp_number"]
        peer_keys = ends[:, 1] << 32 | columns["peer_qp_number"]
        rows = np.array([pair.row for pair in pairs], np.int64)
        matches = np.flatnonzero(np.isin(own_keys, peer_keys[rows]))
        candidates: dict[tuple[int, int], list[int]] = {}
        for row in matches.tolist():
            candidates.setdefault((int(own_keys[row]), int(peer_keys[row])), []).append(row)
        for pair in pairs:
            found = candidates.get((int(peer_keys[pair.row]), int(own_keys[pair.row])), [])
            born_at = self._born_at(pair)
            # When an agent restarts, its queue pairs end and come again.
            live = [row for row in found if row < len(self.flows) and pair.ended_at is None]
            pair.peer = min(
                map(self._pair, live or found),
                key=lambda peer: abs(self._born_at(peer) - born_at),
                default=None,
            )

    def _pair(self, row: int) -> QueuePair:
        if row not in self._made:
            columns = self._columns
            src, dst, _, port, _ = columns["header"][row].tolist()
            is_live = row < len(self.flows)
            path = links_of(columns["path"][row])
            self._made[row] = QueuePair(
                row=row,
                job=columns["job"][row],
                number=int(columns["qp_number"][row]),
                header=Header(src, dst, Protocol.UDP, port, ROCE_PORT),
                path=() if self._hops.why_blurred(path) else path,
                moved_at=float(columns["moved_at"][row]),
                ended_at=None if is_live else float(columns["ended_at"][row]),
                samples=self._samples(row, is_live),
            )
        return self._made[row]

    def _samples(self, row: int, is_live: bool) -> list[Sample]:
        agent = self._columns["agent"][row]
        flow_id = self._columns["id"][row]
        found = [(at, each[flow_id]) for at, each in self._reports_of(agent) if flow_id in each]
        kept = None if is_live else self._last_samples.get((agent, flow_id))
        if kept and (not found or kept.at > found[-1][0]):
            found.append((kept.at, QueuePairSample.FromString(kept.encoded)))
        if found and not (is_live and _has_moved(found[-1][1], 2 * self.seconds)):
            del found[:-1]
        return [sample for at, message in found if (sample := _read(message, at))]

    def _reports_of(self, agent: str) -> list[tuple[float, dict[str, QueuePairSample]]]:
        if agent not in self._reports:
            reports = self._telemetry.get(agent, ())
            recent = [report for report in reports if report.at > self.now - self.seconds]
            if reports and not recent and reports[-1].at > self.now - FRESH_SECONDS:
                recent = [reports[-1]]
            self._reports[agent] = [
                (at, {sample.id: sample for sample in Evidence.FromString(encoded).queue_pairs})
                for at, encoded in recent
            ]
        return self._reports[agent]
