"""What `init_process_group` and `new_group` call."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from synccl.islands.choice import library_of
from synccl.pytorch.backend import ProcessGroup
from synccl.pytorch.meeting import meet, meet_again
from synccl.pytorch.others import Others, backends_by_device
from synccl.pytorch.patches import extend_pytorch

_OF_ACCELERATORS = {"nccl", "rccl", "xccl"}


def create_group(store: Any, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    """A job makes many sub-groups and may use few, so only the whole job is measured at once.

    On accelerators that waits too, since many scripts choose their device only afterwards.
    """
    extend_pytorch(ProcessGroup)
    names = {device: name for device, name in backends_by_device().items() if name != "synccl"}
    others = Others(names, store, rank, size, timeout) if names else None
    world = dist.group.WORLD
    if isinstance(world, ProcessGroup):
        engine = meet_again(world.engine, store, rank, size, timeout.total_seconds())
        engine.steps.least_slice_bytes = world.engine.steps.least_slice_bytes
    else:
        engine = meet(store, rank, size, timeout.total_seconds())
    if world is None and _OF_ACCELERATORS.isdisjoint(map(library_of, engine.group.islands)):
        engine.prepare()
    return ProcessGroup(engine, store, others)
