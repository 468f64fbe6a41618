"""The other backends of a group that was made with a name like "cpu:gloo,cuda:synccl".

PyTorch drops them when a backend turns out to be a process group in Python, and does not tell that
backend of them. So the name is read from its frame, and they are made here.
"""

import inspect
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from synccl.islands.pytorch import create_backend


def backends_by_device() -> dict[str, str]:
    """Return what the group that PyTorch is making in this thread was asked to have."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return dict(frame.f_locals["backend_config"].get_device_backend_map()) if frame else {}


class Others:
    def __init__(
        self, names: dict[str, str], store: Any, rank: int, size: int, timeout: timedelta
    ) -> None:
        #: An ordinary group, of these backends alone.
        self.group = dist.ProcessGroup(store, rank, size)
        self._names = names
        self._backends = {
            name: create_backend(name, dist.PrefixStore(name, store), rank, size, timeout)
            for name in sorted(set(names.values()))
        }
        self.register_with(self.group)

    def serve(self, device_type: str) -> bool:
        return device_type in self._names

    def register_with(self, group: dist.ProcessGroup) -> None:
        for device_type, name in self._names.items():
            kind = dist.Backend.backend_type_map[name]
            group._register_backend(torch.device(device_type), kind, self._backends[name])
            group._set_default_backend(kind)

    def set_timeout(self, timeout: timedelta) -> None:
        for backend in self._backends.values():
            backend._set_default_timeout(timeout)
