"""A flow's counters, as its transport gives them."""

from typing import NamedTuple


class Progress(NamedTuple):
    #: Since data last left, and last came.
    sent_ago_ms: int = 0
    received_ago_ms: int = 0
    received_bytes: int = 0
    unsent_bytes: int = 0
    #: Time so far with data queued or unacknowledged, and the part of that in which the receiver's
    #: window held the sender back.
    busy_us: int = 0
    receiver_limited_us: int = 0
    #: With those that were sent again.
    sent_bytes: int = 0
    retransmitted_bytes: int = 0


def combined(*parts: Progress) -> Progress:
    """Return the progress of several connections as one, with the first one's times of silence."""
    return Progress(*parts[0][:2], *map(sum, zip(*(part[2:] for part in parts), strict=True)))
