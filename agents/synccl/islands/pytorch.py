"""An island on any backend of torch.distributed: Gloo, NCCL, RCCL, XCCL or a registered one.

It is apart from PyTorch's own groups, so that it can serve the default one.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from synccl.arrays import Array, DType
from synccl.islands.interface import Island, Members
from synccl.pytorch.tensors import fold, to_array, to_tensor, torch_type
from synccl.scratch import Scratch

_OPS = {"sum": "SUM", "product": "PRODUCT", "min": "MIN", "max": "MAX"}


def has_backend(name: str) -> bool:
    return name != "synccl" and name.upper() in dist.Backend._plugins


def accelerator_island() -> str:
    """Return the library of this process's accelerator, if it has one."""
    device = torch.accelerator.current_accelerator(check_available=True)
    library = dist.Backend.default_device_backend_map.get(device.type, "") if device else ""
    if library == "nccl" and torch.version.hip:
        return "rccl"  # PyTorch calls it nccl too, and the two cannot talk
    return library if library != "gloo" else ""


class TorchIsland(Island):
    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self._name = "nccl" if members.library == "rccl" else members.library
        self._device = torch.device("cpu")
        if "cpu" not in dist.Backend.backend_capability[self._name]:
            if not torch.accelerator.is_available():
                raise ValueError(f"{members.library} needs an accelerator, and PyTorch sees none")
            index = torch.accelerator.current_device_index() or int(os.environ.get("LOCAL_RANK", 0))
            kind = torch.accelerator.current_accelerator().type
            self._device = torch.device(kind, index % torch.accelerator.device_count())
        timeout = timedelta(seconds=members.timeout)
        self._scratch, self._store = Scratch(self.empty), self._meet(timeout)
        self._backend = self._create(timeout)

    def empty(self, count: int, dtype: DType) -> torch.Tensor:
        return torch.empty(count, dtype=torch_type(dtype), device=self._device)

    def from_host(self, array: Array) -> torch.Tensor:
        return to_tensor(array).to(self._device)

    def to_host(self, buffer: torch.Tensor) -> Array:
        return to_array(buffer.cpu())

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.device == self._device

    def reduce_scatter(self, out: torch.Tensor, buffer: torch.Tensor, op: str) -> None:
        if self._name == "gloo":  # its own is an all-reduce, which sends twice as much
            parts = self._scratch.take("parts", len(buffer), to_array(buffer).dtype)
            self._backend.alltoall_base(parts, buffer, [], []).wait()
            fold(parts.view(self.members.size, -1), op, out)
        else:
            options = dist.ReduceScatterOptions()
            options.reduceOp = getattr(dist.ReduceOp, _OPS[op])
            self._backend._reduce_scatter_base(out, buffer, options).wait()

    def all_gather(self, out: torch.Tensor, buffer: torch.Tensor) -> None:
        if self._name == "gloo":  # its own gathers into fresh memory, and copies from there
            parts, own, backend = out.view(self.members.size, -1), self.members.rank, self._backend
            others = [(own + step) % len(parts) for step in range(1, len(parts))]
            works = [backend.recv([parts[other]], other, 0) for other in others]
            works += [backend.send([buffer], other, 0) for other in others]
            parts[own] = buffer
            for work in works:
                work.wait()
        else:
            self._backend._allgather_base(out, buffer).wait()

    def broadcast(self, buffer: torch.Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._backend.broadcast([buffer], options).wait()

    def close(self) -> None:
        self._backend.abort()

    def _meet(self, timeout: timedelta) -> Any:
        """Return a store that the first member serves, on its own address alone."""
        members, store, where = self.members, None, ""
        if members.rank == 0:
            listener = socket.create_server((members.address, 0), backlog=socket.SOMAXCONN)
            host, port = listener.getsockname()
            options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
            store, where = (
                dist.TCPStore(host, port, None, True, timeout, **options),
                f"{host} {port}",
            )
        host, port = members.share(where.encode())[0].decode().split()
        return store or dist.TCPStore(host, int(port), None, False, timeout)

    def _create(self, timeout: timedelta) -> Any:
        place = self._store, self.members.rank, self.members.size
        if plugin := dist.Backend._plugins.get(self._name.upper()):
            if not plugin.extended_api:
                return plugin.creator_fn(*place, timeout)
            facts = dist.distributed_c10d._DistributedBackendOptions()
            facts.store, facts.group_rank, facts.group_size = place
            facts.timeout, facts.group_id = timeout, "synccl-island"
            return plugin.creator_fn(facts, None)
        if self._name == "gloo":
            gloo, interface = dist.ProcessGroupGloo, os.environ.get("GLOO_SOCKET_IFNAME")
            if interface:
                return gloo(*place, timeout)
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(self.members.address)], timeout
            return gloo(*place, options)
        if not (kind := getattr(dist, f"ProcessGroup{self._name.upper()}", None)):
            raise ValueError(f"this build of PyTorch has no {self.members.library}")
        options = kind.Options()
        options._timeout = timeout
        return kind(*place, options)
