"""What a plan may do with queue pairs that are running.

Most stay where the hash put them, and only count as load. One can leave that path by a pin, or if
its host can change its port. That costs it the packets in flight, and undoes the balance of its
turn, so an idle one never moves, and a steered one only if it has its NIC nearly to itself.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.allocate import Flows
from isn_controller.allocator.graph import NO_LINK, BoolArray, IndexArray, IntArray
from isn_controller.flows.births import idle_weight
from isn_controller.flows.columns import Trace
from isn_controller.flows.intents import IDLE_SHARE, SRC_PORT
from isn_controller.flows.table import FlowTable, Members

_ALONE_SHARE = 0.9
_WHY_NO_PORT = "its path is unknown: its NIC does not tell its source port"
WHY_OUT_OF_SERVICE = "its path crosses a link that is out of service, and it cannot be moved"


class Hashed(NamedTuple):
    """By aggregate."""

    #: The path that a queue pair has without ISN's help, if that is known.
    path: IntArray
    #: It is a queue pair that can have no other.
    is_bound: BoolArray
    #: It is no queue pair, or one that would get another by its port.
    can_reconnect: BoolArray


def constrain(
    table: FlowTable,
    rows: IndexArray,
    members: Members,
    flows: Flows,
    previous: IntArray,
    objection: NDArray[Any],
    barred: BoolArray,
    programmed: BoolArray,
) -> Hashed:
    """Change the queue pairs' entries in `flows`, `previous` and `objection`.

    `programmed` is by NIC: whether its leaf takes pins.
    """
    aggregates = table.aggregates
    nobody = np.zeros(len(rows), np.bool_)
    found = Hashed(np.full_like(previous, NO_LINK), nobody, ~nobody)
    is_queue_pair = table.flows.qp_number[aggregates.lead[rows]] > 0
    if not is_queue_pair.any():
        return found
    share = np.zeros(len(rows))  # of the busiest, where several have one header
    np.maximum.at(share, members.place, table.flows.nic_share[members.flows])
    is_busy = share > 2 * IDLE_SHARE
    aggregates.has_sent[rows] |= is_queue_pair & is_busy

    # With no source port, only a pin for its whole pair can hold it. Most never send.
    has_no_port = is_queue_pair & (aggregates.header[rows, SRC_PORT] == 0)
    is_worth_a_pin = aggregates.has_sent[rows] | (previous[:, 0] != NO_LINK)
    left_alone = has_no_port & ~(is_worth_a_pin & programmed[flows.src])
    flows.placeable[left_alone] = False
    objection[left_alone] = _WHY_NO_PORT

    assert flows.steered is not None
    at = np.flatnonzero(aggregates.trace[rows])
    rows = rows[at]
    share = share[at]
    is_busy = is_busy[at]
    flows.weight[at] *= np.where(is_busy, 1, idle_weight(aggregates.turn[rows]))
    failed = aggregates.why_untraced[rows].astype(np.bool_)
    hashed = np.where(failed[:, None], NO_LINK, aggregates.hashed[rows])
    is_known = hashed[:, 0] != NO_LINK
    has_home = previous[at, 0] != NO_LINK

    can_pin = table.flows.can_pin[aggregates.lead[rows]] & programmed[flows.src[at]]
    can_pin &= flows.placeable[at]
    can_reconnect = flows.steered[at] & ~can_pin & (aggregates.trace[rows] == Trace.DONE)
    was_pinned = has_home & (aggregates.hashed[rows, 0] == NO_LINK)
    matters = aggregates.has_sent[rows] | (aggregates.turn[rows] > 0) | was_pinned
    may_leave = matters & ((can_pin & (is_known | has_home | failed)) | (can_reconnect & is_known))

    # A pin can keep it where it was when the hash changes. A port is changed only for a gain.
    keeps_home = may_leave & has_home & (can_pin | aggregates.steered[rows])
    previous[at] = np.where(keeps_home[:, None], previous[at], hashed)
    is_on_hash = is_known & (previous[at] == hashed).all(axis=1)
    is_balanced = is_on_hash & (aggregates.turn[rows] > 0) & (share < _ALONE_SHARE)
    flows.immovable[at] |= ~may_leave | ~is_busy | is_balanced
    flows.placeable[at] = (may_leave | is_known) & ~barred[at]
    flows.steered[at] = ~(may_leave & can_pin) | (is_on_hash & flows.immovable[at])
    objection[at] = np.where(failed, aggregates.why_untraced[rows], "")
    found.path[at] = hashed
    found.is_bound[at] = ~may_leave
    found.can_reconnect[at] = may_leave & can_reconnect
    return found
