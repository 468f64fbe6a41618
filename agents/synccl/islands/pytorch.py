"""An island on any backend of torch.distributed: Gloo, NCCL, RCCL, XCCL or a registered one.

It is apart from PyTorch's own groups, so that it can serve the default one.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from synccl.arrays import Array, DType
from synccl.islands.interface import Island, Members
from synccl.islands.neighbours import RingIsland
from synccl.tensors import FUNCTIONS, on_stream, pinned_like, to_array, to_tensor, torch_type

_OPS = {"sum": "SUM", "product": "PRODUCT", "min": "MIN", "max": "MAX"}
_CLASSES = {name.lower(): f"ProcessGroup{name}" for name in ("Gloo", "NCCL", "UCC", "XCCL")}
#: Gloo picks an interface by the tag's remainder, and this one shares tag 0's for up to ten.
_UNSENT_TAG = 2520


def has_backend(name: str) -> bool:
    return name != "synccl" and name.upper() in dist.Backend._plugins


def create_backend(name: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Return one of PyTorch's backends, which belongs to no group yet."""
    if plugin := dist.Backend._plugins.get(name.upper()):
        if not plugin.extended_api:
            return plugin.creator_fn(store, rank, size, timeout)
        facts = dist.distributed_c10d._DistributedBackendOptions()
        facts.store, facts.group_rank, facts.group_size = store, rank, size
        facts.timeout, facts.group_id = timeout, "synccl-island"
        return plugin.creator_fn(facts, None)
    if not (kind := getattr(dist, _CLASSES.get(name, ""), None)):
        raise ValueError(f"SynCCL cannot start {name} in this build of PyTorch")
    if name in ("gloo", "ucc"):
        return kind(store, rank, size, timeout)
    options = kind.Options()
    options._timeout = timeout
    return kind(store, rank, size, options)


def accelerator_island() -> str:
    """Return the library of this process's accelerator, if it has one."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.accelerator.device_count():
        return ""  # vendors' libraries refuse two ranks on one device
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
            kind, index = (
                torch.accelerator.current_accelerator().type,
                int(os.getenv("LOCAL_RANK", 0)),
            )
            if torch.get_device_module(kind).is_initialized():  # the script has chosen its device
                index = torch.accelerator.current_device_index()
            self._device = torch.device(kind, index % torch.accelerator.device_count())
        on_host = self._device.type == "cpu"
        self._stream = None if on_host else torch.Stream(self._device, priority=-1)
        timeout = timedelta(seconds=members.timeout)
        self._store = self._meet(timeout)
        self._backend = self._create(timeout)

    def empty(self, count: int, dtype: DType) -> torch.Tensor:
        return torch.empty(count, dtype=torch_type(dtype), device=self._device)

    def from_host(self, array: Array) -> torch.Tensor:
        return to_tensor(array).to(self._device)  # from `to_host`, the array is pinned

    def to_host(self, buffer: torch.Tensor) -> Array:
        if not buffer.is_cpu:
            buffer = pinned_like(buffer).copy_(buffer)
        return to_array(buffer)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        with on_stream(self._stream) if self._stream else nullcontext():
            yield
        if self._stream:
            self._stream.synchronize()

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.device == self._device

    def reduce_scatter(self, out: torch.Tensor, buffer: torch.Tensor, op: str) -> None:
        options = dist.ReduceScatterOptions()
        options.reduceOp = getattr(dist.ReduceOp, _OPS[op])
        self._finish(self._backend._reduce_scatter_base(out, buffer, options))

    def all_gather(self, out: torch.Tensor, buffer: torch.Tensor) -> None:
        self._finish(self._backend._allgather_base(out, buffer))

    def broadcast(self, buffer: torch.Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._finish(self._backend.broadcast([buffer], options))

    def close(self) -> None:
        self._backend.abort()

    def _finish(self, work: Any) -> None:
        work.wait()
        if self._device.type != "cpu":  # there, `wait` only orders the streams
            torch.accelerator.current_stream(self._device).synchronize()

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
        return create_backend(
            self._name, self._store, self.members.rank, self.members.size, timeout
        )


class GlooIsland(RingIsland, TorchIsland):
    def pass_round(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        receiving = self._backend.recv([incoming], self.left, 0)
        self._backend.send([outgoing], self.right, 0).wait()
        receiving.wait()

    def combine(self, op: str, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        FUNCTIONS[op](a, b, out=out)

    def abort(self) -> None:
        """Gloo's own `abort` does nothing, but a receive that times out ends all of its calls."""
        for peer in (self.left, self.right):  # one may have hung up already
            with suppress(RuntimeError):
                never = self._backend.recv([torch.empty(1, device="cpu")], peer, _UNSENT_TAG)
                never.wait(timedelta(milliseconds=1))

    def _create(self, timeout: timedelta) -> Any:
        gloo, place = dist.ProcessGroupGloo, (self._store, self.members.rank, self.members.size)
        if os.environ.get("GLOO_SOCKET_IFNAME"):
            return super()._create(timeout)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(self.members.address)], timeout
        return gloo(*place, options)
