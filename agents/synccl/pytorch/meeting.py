"""Forming a group through PyTorch's store, which tells the ranks where rank 0 listens."""

import json
import os
import secrets
import socket
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from ipaddress import IPv4Address
from typing import Any

import torch.distributed as dist

from isn_agent.settings import launcher_job
from synccl.engine import Engine
from synccl.errors import CommunicationError, ranks_text
from synccl.islands.choice import launched_island
from synccl.islands.pytorch import accelerator_island
from synccl.net.sockets import address_towards
from synccl.settings import Settings


def meet(store: Any, rank: int, size: int, timeout: float) -> Engine:
    settings, (host, port) = Settings("", timeout), _store_address(store)
    # torchrun's store outlives a group, and the workers too.
    attempt = f"synccl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = dist.PrefixStore(f"{attempt}/{store.add(f'{attempt}/{rank}', 1)}", store)
    store.set(f"host/{rank}", _resolve(host))
    with ExitStack() as stack:
        if rank == 0:
            own = next(iter(settings.addresses), "") or _own_address(store, size, timeout)
            server = stack.enter_context(socket.create_server((own, 0), backlog=socket.SOMAXCONN))
            job = launcher_job() or f"{host}:{port}"
            store.set("root", json.dumps([server.getsockname(), secrets.token_hex(16), job]))
        root, key, job = json.loads(_get(store, {0: "root"}, timeout)[0])
        island = settings.island or accelerator_island() or launched_island() or "gloo:{host}"
        settings = replace(settings, job=job, island=island, secret=key + settings.secret)
        return Engine(rank, size, tuple(root) if rank else server, settings)


def _store_address(store: Any) -> tuple[str, object]:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host, store.port
    return os.environ.get("MASTER_ADDR") or socket.gethostname(), os.environ.get("MASTER_PORT", 0)


def _resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError:
        return "127.0.0.1"


def _own_address(store: Any, size: int, timeout: float) -> str:
    """Return the address that reaches the store's host, as the other hosts know that one.

    On that host itself, its name often stands for a loopback address.
    """
    known = _get(store, {rank: f"host/{rank}" for rank in range(size)}, timeout)
    return address_towards(next((ip for ip in known if not IPv4Address(ip).is_loopback), known[0]))


def _get(store: Any, keys: dict[int, str], timeout: float) -> list[str]:
    """Return the values that these ranks set."""
    try:
        store.wait(list(keys.values()), timedelta(seconds=timeout))
    except dist.DistStoreError:
        late = [rank for rank, key in keys.items() if not store.check([key])] or list(keys)
        raise CommunicationError(f"{ranks_text(late)} did not arrive in time") from None
    return [store.get(key).decode() for key in keys.values()]
