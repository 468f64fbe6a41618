"""The job that is trained, as the lab describes it to the ranks."""

from typing import NamedTuple

#: Each is one of DDP's buckets.
LAYERS = 16
#: DDP lays out its buckets after the first, and the sampler has compared speeds twice by the end.
WARM_UP_STEPS = 4
#: What a rank of speed 1 computes in a step.
SAMPLES_PER_RANK = 128
#: On a full link, the gradients' all-reduce takes this part of a step's compute.
EXCHANGE_SHARE = 0.35


class Group(NamedTuple):
    """Form a process group, and report how long the gradients' all-reduce takes."""

    url: str
    rank: int
    size: int
    gradient_bytes: int
    environment: dict[str, str]


class Lesson(NamedTuple):
    """Train; report as the timed steps begin, and when they end."""

    batch_size: int
    #: This rank's, in samples a second.
    speed: float
    balanced: bool
    steps: int
