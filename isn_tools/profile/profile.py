"""A job's profile, as plain values."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Pattern(Enum):
    """Who sends to whom, among a job's hosts in rank order."""

    #: Each to the next, and the last to the first.
    RING = "ring"
    #: Each an equal part to every other.
    ALL_TO_ALL = "all-to-all"
    #: Each half to the next and half to the one before. The ends send only their one half.
    PIPELINE = "pipeline"
    #: All others to the first.
    INCAST = "incast"


class Part(NamedTuple):
    pattern: Pattern
    #: The payload that one host sends to others in a step, over all its NICs.
    bytes_per_step: float


@dataclass(frozen=True)
class Profile:
    #: They take turns, and each has another pattern.
    parts: tuple[Part, ...]
    #: The time of a step that is not spent waiting for the network.
    compute_seconds: float = 0.0
    #: How many hosts the bytes hold for; 0 for any number. Those of a ring and of an all-to-all
    #: grow as (n - 1) / n.
    hosts: int = 0
    #: The inventory's `speed` of the accelerators that `compute_seconds` holds for; 0 if unknown.
    speed: float = 0.0
