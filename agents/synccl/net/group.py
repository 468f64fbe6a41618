"""Forming a group: which NICs its ranks use, their order in a ring, and their islands."""

import platform
import socket
import time
from contextlib import ExitStack
from ipaddress import IPv4Address
from typing import NamedTuple

from isn_agent.client.link import fabric_nics
from synccl.errors import CommunicationError
from synccl.net import native, rendezvous
from synccl.net.connections import Ends
from synccl.net.devices import Devices
from synccl.net.rendezvous import Caller, Card
from synccl.net.secret import users_secret
from synccl.net.sockets import Address, Sockets, listen_on_device
from synccl.net.watch import Watch
from synccl.settings import Settings

#: The rail of the address that a rank falls back on.
_DEFAULT = "default"


class Group(NamedTuple):
    collectives: Ends
    mail: Ends
    watch: Watch
    #: The ranks, such that neighbours are near one another in the fabric.
    ring: list[int]
    #: By rank.
    islands: list[str]
    job_ranks: list[int]
    #: Rank 0's settings.
    algorithm: str
    chunk_kb: int
    job: str
    #: The one that this rank met the others from, which need not be in the fabric.
    default_address: str
    #: Whether all ranks get the same bits from the same operands, for NaNs and zeros too.
    computes_alike: bool

    @property
    def address(self) -> str:
        """This rank's first."""
        return self.collectives.peers[self.collectives.rank][0][0]


def form(rank: int, size: int, root: Address | socket.socket, settings: Settings) -> Group:
    """Return once all ranks have arrived at `root`. Rank 0 may give a socket that listens."""
    deadline = time.monotonic() + settings.timeout
    where = root.getsockname() if isinstance(root, socket.socket) else root
    name, sockets = f"{where[0]}:{where[1]}", Sockets(settings.ports)
    hint = ""
    try:
        with ExitStack() as stack:
            # A group of one accepts nobody.
            secret = settings.secret or (users_secret() if size > 1 else "")
            if not isinstance(root, socket.socket):
                root = rendezvous.dial(root, settings.timeout) if rank else _serve(root, size)
            stack.enter_context(root)
            local = root.getsockname()[0]
            if (
                rank == 0
                and IPv4Address(local).is_loopback
                and where[0] not in (local, "localhost")
            ):
                hint = f"; here {where[0]} is {local}, which other hosts cannot reach"
            hosts, place = _own_nics(settings, local)
            data, mail = (
                {
                    host: stack.enter_context(maker.listen(host))
                    for host in dict.fromkeys(hosts.values())
                }
                for maker in (sockets, Sockets())
            )
            card = {
                "data": {rail: data[host].getsockname() for rail, host in hosts.items()},
                "mail": {rail: mail[host].getsockname() for rail, host in hosts.items()},
                "place": place,
                "island": settings.island.replace("{host}", hosts[_DEFAULT]),
                "name": name,
                "arithmetic": f"{platform.machine()} {'C' if native.is_built() else 'NumPy'}",
                "job_rank": rank if settings.job_rank is None else settings.job_rank,
                "choices": [
                    settings.algorithm,
                    settings.chunk_kb,
                    settings.ring,
                    settings.job or name,
                ],
            }
            own = Caller(rank, size, settings.job, secret, card)
            cards, token, lines = (
                rendezvous.join(root, own) if rank else rendezvous.host(root, own, deadline)
            )
            for line in lines.values():
                stack.enter_context(line)
            rails = sorted(set.intersection(*(set(card["data"]) for card in cards)) - {_DEFAULT})
            rails = rails or [_DEFAULT]
            devices = Devices()
            for rail in rails:
                devices.choose(hosts[rail], (card["data"][rail][0] for card in cards))

            def ends(use: str, by_host: dict[str, socket.socket], sockets: Sockets) -> Ends:
                used = {hosts[rail] for rail in rails}
                for host in by_host.keys() - used:
                    by_host[host].close()
                listeners = [by_host[host] for host in used]
                for host, device in devices.bound.items():
                    bound = listen_on_device(by_host[host].getsockname(), device)
                    listeners.append(stack.enter_context(bound))
                peers = [[tuple(card[use][rail]) for rail in rails] for card in cards]
                return Ends(cards[0]["name"], rank, token, sockets, listeners, peers, devices)

            collectives = ends("data", data, sockets)
            messages = ends("mail", mail, Sockets())
            rendezvous.await_listeners(rank, lines, settings.timeout)
            stack.pop_all()
    except (OSError, CommunicationError) as error:
        raise CommunicationError(
            f"rank {rank} could not meet the others at {name}: {error}{hint}"
        ) from None

    algorithm, chunk_kb, order, job = cards[0]["choices"]
    return Group(
        collectives,
        messages,
        Watch(rank, size, lines),
        _ring(cards, rails[0]) if order == "fabric" else list(range(size)),
        [card["island"] for card in cards],
        [card["job_rank"] for card in cards],
        algorithm,
        chunk_kb,
        job,
        hosts[_DEFAULT],
        len({card["arithmetic"] for card in cards}) == 1,
    )


def _serve(address: Address, size: int) -> socket.socket:
    return socket.create_server(address, backlog=max(size, 128))


def _own_nics(
    settings: Settings, reaching_root: str
) -> tuple[dict[str, str], dict[str, list[int]]]:
    """Return this rank's addresses by rail, and by address its place in the fabric."""
    nics = fabric_nics()
    hosts = {str(rail): host for rail, host in enumerate(settings.addresses)}
    hosts = hosts or {str(nic["rail"]): nic["ip"] for nic in nics}
    hosts[_DEFAULT] = next(iter(settings.addresses), reaching_root)
    return hosts, {nic["ip"]: nic["place"] for nic in nics}


def _ring(cards: list[Card], rail: str) -> list[int]:
    """Return the ranks pod by pod, leaf by leaf and host by host, if all places are known."""
    places = [card["place"].get(card["data"][rail][0]) for card in cards]
    ranks = list(range(len(cards)))
    return sorted(ranks, key=places.__getitem__) if all(places) else ranks
