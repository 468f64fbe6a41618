"""What a topology file states: switches, hosts and the cables between them."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from isn_controller.allocator.crc import Crc

#: What a NIC is for. Only a `gpu` one carries a training job's traffic.
Role = Literal["gpu", "frontend", "storage", "management"]


class Port(NamedTuple):
    """A switch's port or a host's NIC."""

    node: str
    name: str

    def __str__(self) -> str:
        return f"{self.node}:{self.name}"


class Switch(NamedTuple):
    """A switch. Without a dpid it is planned across and not programmed."""

    name: str
    dpid: int | None = None
    tier: int | None = None
    #: The most pin rules that ISN may put in it.
    max_rules: int | None = None
    #: The address that it answers TTL probes from, if its links have none of their own.
    ip: str | None = None
    hash: Crc | None = None
    #: Where a router is asked by SNMP: a host, and perhaps a port.
    management: str | None = None


class Nic(NamedTuple):
    name: str
    ip: str
    #: Its RDMA device, such as mlx5_0.
    rdma: str | None = None
    #: As the file states it. `Fabric.roles` infers the rest.
    role: Role | None = None


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    nics: tuple[Nic, ...]
    inventory: dict[str, Any] = field(default_factory=dict)


class Link(NamedTuple):
    """A full-duplex cable."""

    a: Port
    b: Port
    rate_bps: float
    down: bool = False
    #: The addresses of its two ends, on a routed fabric.
    ips: tuple[str, str] | None = None


@dataclass(frozen=True, slots=True)
class Topology:
    name: str
    switches: tuple[Switch, ...]
    hosts: tuple[Host, ...]
    links: tuple[Link, ...]
