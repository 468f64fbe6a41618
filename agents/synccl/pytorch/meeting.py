"""Forming a group through PyTorch's store, which tells the ranks where rank 0 listens."""

import hashlib
import json
import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress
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
    """Form a group of ranks that know nothing of each other."""
    settings, (host, port) = Settings("", timeout), _store_address(store)
    # torchrun's store outlives a group and its workers, so each rank is answered under a nonce.
    store, nonce = dist.PrefixStore("synccl", store), secrets.token_hex(8)
    store.set(f"hello/{rank}", f"{nonce} {_resolve(host)}")
    with ExitStack() as stack:
        if rank == 0:
            keys = {each: f"hello/{each}" for each in range(size)}
            known = [hello.split()[1] for hello in _get(store, keys, timeout)]
            own = next(iter(settings.addresses), "") or _own_address(known)
            server = stack.enter_context(socket.create_server((own, 0), backlog=socket.SOMAXCONN))
            facts: list[Any] = [
                server.getsockname(),
                secrets.token_hex(16),
                launcher_job() or f"{host}:{port}",
            ]
            answering = store, [*keys.values()], json.dumps(facts), server
            threading.Thread(target=_answer, args=answering, daemon=True).start()
        else:
            facts = json.loads(_get(store, {0: nonce}, timeout)[0])
        (own, own_port), key, job = facts
        return Engine(rank, size, (own, own_port) if rank else server, _own(settings, job, key))


def meet_again(world: Engine, store: Any, rank: int, size: int, timeout: float) -> Engine:
    """Form a sub-group. The world's token is new in every run, so no stale key can mislead."""
    settings = Settings("", timeout)
    token = world.group.collectives.token
    key = f"synccl/{hashlib.sha256(token).hexdigest()[:16]}"
    key += f"/{store.add(f'{key}/rank {rank}', 1)}"  # a group's name may come again
    settings = _own(settings, world.group.job, token.hex())
    if rank:
        host, port = _get(store, {0: key}, timeout)[0].split()
        return Engine(rank, size, (host, int(port)), settings)
    own = next(iter(settings.addresses), world.group.default_address)
    with socket.create_server((own, 0), backlog=socket.SOMAXCONN) as server:
        store.set(key, f"{own} {server.getsockname()[1]}")
        return Engine(rank, size, server, settings)


def _own(settings: Settings, job: str, key: str) -> Settings:
    return replace(
        settings,
        job=job,
        island=settings.island or accelerator_island() or launched_island() or "gloo:{host}",
        secret=key + settings.secret,
        job_rank=dist.get_rank() if dist.is_initialized() else None,
    )


def _answer(store: Any, keys: list[str], facts: str, server: socket.socket) -> None:
    """Tell each rank where rank 0 listens, for as long as it does."""
    answered: set[str] = set()
    with suppress(dist.DistError):
        while True:
            nonces = {hello.decode().split()[0] for hello in store.multi_get(keys)}
            if server.fileno() < 0:
                return
            for nonce in nonces - answered:
                store.set(nonce, facts)
            answered |= nonces
            time.sleep(0.05)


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


def _own_address(known: list[str]) -> str:
    """Return the address that reaches the store's host, as the other hosts know that one.

    On that host itself, its name often stands for a loopback address.
    """
    return address_towards(next((ip for ip in known if not IPv4Address(ip).is_loopback), known[0]))


def _get(store: Any, keys: dict[int, str], timeout: float) -> list[str]:
    """Return the values that these ranks set."""
    try:
        store.wait(list(keys.values()), timedelta(seconds=timeout))
    except dist.DistStoreError:
        late = [rank for rank, key in keys.items() if not store.check([key])] or list(keys)
        raise CommunicationError(f"{ranks_text(late)} did not arrive in time") from None
    return [store.get(key).decode() for key in keys.values()]
