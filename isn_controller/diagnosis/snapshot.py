"""One job and the fabric round it. It is taken at one instant, and examined in another thread."""

from copy import copy
from functools import cached_property

import numpy as np

from isn_controller.allocator.graph import BoolArray, FloatArray, IntArray
from isn_controller.allocator.routes import Routes
from isn_controller.controller import Controller
from isn_controller.diagnosis.troubles import Trouble, link_troubles
from isn_controller.diagnosis.windows import LAG_SECONDS, Lately, Windows
from isn_controller.flows.intents import Assignment, State
from isn_controller.flows.view import FlowView

#: The kernel counts the wait for a last, delayed ACK as busy. So the time for which a flow sends
#: is taken as no more than this many times its time backlogged.
_MOST_BUSY = 1.5


class JobSnapshot:
    """Arrays by flow cover every job's flows; those by entry are as in `Routes`."""

    def __init__(
        self,
        controller: Controller,
        flows: FlowView,
        job: str,
        seconds: float,
        now: float,
        troubles: list[Trouble] | None = None,
    ) -> None:
        self.job = job
        self.seconds = seconds
        self.flows = flows
        self.fabric = controller.fabric
        self.graph = flows.graph
        self.observing = controller.settings.observe
        self.windows = Windows(controller.telemetry, seconds, now)
        self.troubles = troubles or list(link_troubles(controller))
        self.rising_errors = controller.network.errors.rising(now)
        self._settled_by = now - seconds - LAG_SECONDS
        #: By link: over the window, and over its end; and whether some switch's counters cover it.
        self.measured_bps = controller.traffic.loads.mean_bps(seconds, len(self.graph.head))
        self.lately_bps = controller.traffic.loads.mean_bps(LAG_SECONDS, len(self.graph.head))
        self.counted = ~np.isnan(controller.network.unmanaged.known_bps(now))

    def of_job(self, job: str) -> "JobSnapshot":
        """Return the same instant for another job. This one must not have been examined."""
        other = copy(self)
        other.job = job
        return other

    @property
    def routes(self) -> Routes:
        return self.flows.routes

    @cached_property
    def in_job(self) -> BoolArray:
        return np.asarray(self.flows["job"] == self.job)

    @cached_property
    def own(self) -> BoolArray:
        """Queue pairs are explained apart."""
        return np.asarray(self.in_job & (self.flows["qp_number"] == 0))

    @cached_property
    def assignments(self) -> dict[int, Assignment]:
        """Those of the job's own flows, by row."""
        _, found = self.flows.take(np.flatnonzero(self.own), with_rates=False)
        return dict(zip(self.rows, found, strict=True))

    @cached_property
    def reserved_bps(self) -> FloatArray:
        """By flow: what ISN sets aside for it."""
        return np.asarray(self.flows["rate_bps"] * self.flows["rated"])

    @cached_property
    def rows(self) -> list[int]:
        """The job's own flows."""
        return list(np.flatnonzero(self.own).tolist())

    @cached_property
    def capacity_bps(self) -> FloatArray:
        return np.repeat([float(link.rate_bps) for link in self.fabric.topology.links], 2)

    @cached_property
    def used(self) -> BoolArray:
        """By link: whether the job's traffic crosses it, or may."""
        used = np.zeros(len(self.graph.head), np.bool_)
        used[self.routes.link[self.own[self.flow_of]]] = True
        return used

    @cached_property
    def flow_of(self) -> IntArray:
        return self.routes.flow.astype(np.int32)

    @cached_property
    def placed(self) -> BoolArray:
        """By flow: whether it is held to its planned path."""
        return np.asarray(self.flows.state == State.CONFIRMED)

    @cached_property
    def certain(self) -> BoolArray:
        """By entry: whether the flow is known to cross the link."""
        return self.placed[self.flow_of] | (self.graph.cut[self.routes.link] < 0)

    @cached_property
    def lately(self) -> Lately:
        """With an array by flow in each field. Flows that are nowhere near the job are unknown."""
        near = self.own.copy()
        near[self.flow_of[self.used[self.routes.link]]] = True
        table = np.zeros((len(self.flows), len(Lately._fields)))
        for row in np.flatnonzero(near & ~self.flows["standing"]).tolist():
            table[row] = self.windows[self.flows["agent"][row]].flow(self.flows["id"][row])
        return Lately(*table.T)

    def column(self, name: str) -> FloatArray:
        return np.asarray(getattr(self.lately, name))

    @cached_property
    def measured(self) -> BoolArray:
        return self.column("seconds") > 0

    @cached_property
    def wire_bps(self) -> FloatArray:
        """By flow: its mean rate. An ACK is all headers, so the ACKs' ratio gives their part."""
        headers = np.minimum(2 * self.flows["ack_ratio"], 0.1)
        return np.asarray(self.column("sent_bps") / (1 - headers))

    @cached_property
    def waiting(self) -> FloatArray:
        """By flow: the part of the time in which it waits for the network."""
        stalled = self.column("retransmitted_bps") > self.column("sent_bps")
        return np.where(stalled, self.column("busy"), self.column("backlogged"))

    @cached_property
    def busy(self) -> FloatArray:
        """By flow: the part of the time in which the network has its data. It errs high."""
        return np.maximum(self.column("busy") - self.column("receiver_limited"), 1e-3)

    @cached_property
    def sending(self) -> FloatArray:
        """By flow: the part of the time in which it sends. It errs low, so speeds err high."""
        bounded = np.minimum(self.busy, _MOST_BUSY * self.waiting)
        return np.where(self.waiting > 0, bounded, self.busy)

    def entries(self, row: int) -> slice:
        return slice(self.routes.start[row], self.routes.start[row + 1])

    def nics(self, row: int) -> tuple[int, int]:
        return int(self.flows.src[row]), int(self.flows.dst[row])

    def ends(self, row: int) -> tuple[int, int]:
        """Return the links out of a flow's sender and into its receiver; negative with no cable."""
        src, dst = self.nics(row)
        return int(self.graph.nic_link[src]), int(self.graph.nic_link[dst]) ^ 1

    def has_moved(self, row: int) -> bool:
        """Tell whether a flow's measurements may be of another path than it has now."""
        return bool(self.flows["moved_at"][row] > self._settled_by)

    def pair(self, row: int) -> str:
        return " to ".join(self.fabric.nic_names[nic] for nic in self.nics(row))
