"""The two halves of the flow table.

A *flow* is one intent. An *aggregate* is all flows with one header: no match can tell them apart,
so they take one path. A striped aggregate sends over several *subflows*: itself, and for each
further source port a row that it owns.
"""

from dataclasses import MISSING, fields
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.graph import NO_LINK
from isn_controller.flows.intents import INTENT_TYPES, Intent, Mechanism
from isn_controller.flows.rows import Rows, column


class Planning(IntEnum):
    DONE = 0
    #: It is to be planned in the next step; or with many others, away from the event loop.
    DUE = 1
    DEFERRED = 2
    #: It is part of the plan that is being made there.
    UNDER_WAY = 3


class Stale(IntEnum):
    """Why an aggregate is yet to be held to its path, in rising order of urgency."""

    NO = 0
    LARGE_PLAN = 1
    SMALL_PLAN = 2


class Trace(IntEnum):
    """How far a queue pair's path under the hash is known."""

    #: It is no queue pair, or its source port is unknown.
    NONE = 0
    WANTED = 1
    UNDER_WAY = 2
    DONE = 3


class RateChange(IntEnum):
    NONE = 0
    ACTIVITY = 1
    ROUTE = 2


class FlowRows(Rows):
    #: These and the other fields of `Intent`.
    id: NDArray[Any]
    job: NDArray[Any]
    header: NDArray[Any]
    phase: NDArray[Any]
    size_bytes: NDArray[Any]
    weight: NDArray[Any]
    demand_bps: NDArray[Any]
    ack_ratio: NDArray[Any]
    nic_share: NDArray[Any]
    can_pin: NDArray[Any]
    can_pace: NDArray[Any]
    can_reconnect: NDArray[Any]
    immovable: NDArray[Any]
    discovered: NDArray[Any]
    stripe_ports: NDArray[Any]
    taken_ports: NDArray[Any]
    qp_number: NDArray[Any]
    peer_qp_number: NDArray[Any]
    turn: NDArray[Any]
    why_no_offer: NDArray[Any]

    def __init__(self) -> None:
        super().__init__()
        for field in fields(Intent):
            if field.name == "header":
                self.header = column(np.int32, width=5)
            else:
                blank = "" if field.default is MISSING else field.default
                setattr(self, field.name, column(INTENT_TYPES[field.name], blank))
        self.agent = column(object, "")
        self.standing = column(np.bool_)
        self.job_code = column(np.int32)
        self.collective_code = column(np.int32)
        self.aggregate = column(np.int32)
        #: Its weight, times its bytes over the largest in its collective.
        self.scaled_weight = column(np.float64)
        self.idle = column(np.bool_)
        self.app_limited_bps = column(np.float64)
        #: Whether it takes a share of its links. A standing flow does while seen to send, and
        #: a queue pair while any flow could be paced to leave it that share.
        self.rated = column(np.bool_)
        self.rate_change = column(np.int8)
        self.rate_bps = column(np.float64)
        self.paced = column(np.bool_)
        #: Its host has yet to hear of a change; and that change is of a path or a port.
        self.untold = column(np.bool_)
        self.moved = column(np.bool_)
        #: Its host has reconnected, and is to hear again what has not changed.
        self.to_repeat = column(np.bool_)
        self.moved_at = column(np.float64)
        self.generation = column(np.int64)
        self.unsaved = column(np.bool_)


class AggregateRows(Rows):
    def __init__(self, hops: int) -> None:
        """A path has up to so many links."""
        super().__init__()
        self.header = column(np.int32, width=5)
        #: How many flows it has, and the first. A further subflow has none, and has an owner.
        self.members = column(np.int32)
        self.lead = column(np.int32)
        self.owner = column(np.int32)

        # The planner's.
        self.planning = column(np.int8)
        #: As it counts in the links' loads.
        self.weight = column(np.float64)
        #: Its path when whole, which the next plan starts from; and that of this subflow.
        self.home = column(np.int32, NO_LINK, hops)
        self.path = column(np.int32, NO_LINK, hops)
        self.share = column(np.float64, 1)
        self.steered = column(np.bool_)
        #: Why it has no path.
        self.reason = column(object, "")
        #: Others' coming and going could give it a path, or stripes.
        self.contingent = column(np.bool_)

        # The tracer's, for queue pairs.
        self.trace = column(np.int8)
        #: The path that the hash gives it, as last found; and why it could not be found again.
        self.hashed = column(np.int32, NO_LINK, hops)
        self.why_untraced = column(object, "")
        #: That of the offer which it took, while its port leads where the offer did.
        self.turn = column(np.int32)
        self.has_sent = column(np.bool_)

        # Enforcement's.
        self.stale = column(np.int8)
        self.confirmed = column(np.bool_)
        #: A `State`, or 0 until it has been planned.
        self.state = column(np.int8)
        self.mechanism = column(np.int8, Mechanism.ECMP)
        #: It is in the hands of steering; and the source port that was last found for it.
        self.steering = column(np.bool_)
        self.port = column(np.int32)
        self.why_not_steered = column(object, "")
        #: No port led to a better path than it has, so no plan moves it for a gain.
        self.is_compromise = column(np.bool_)
        self.failed_searches = column(np.int32)
        self.steer_again_at = column(np.float64)
        #: A switch would not hold its pin. It is not pinned again before this time.
        self.refusal = column(object, "")
        self.refused_until = column(np.float64)
        self.pin_unused = column(np.bool_)

        # The rollout's. Its pins are by direction, data first, and then by hop.
        self.pin_link = column(np.int32, NO_LINK, 2 * (hops - 2))
        self.pin_only_from = column(np.int32, NO_LINK, 2 * (hops - 2))
        self.rollout = column(np.int32)
        self.wave = column(np.int8)
        self.awaited = column(np.int8)
