"""What the controller asks of the switches, in the topology's words.

A driver does no I/O: it keeps what each switch should hold, and its own server sends the
differences. It reports ports and counters straight to the `Network`, and the rest as `News`.
A `Reader` is a driver that can only read.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from isn_controller.allocator.graph import BoolArray, IndexArray, IntArray
from isn_controller.routing.next_hops import Links
from isn_controller.southbound.neighbours import SeenSwitch
from isn_controller.topology.headers import Header


class Pins(NamedTuple):
    """By pin: packets with a header are to leave a switch by a link, while that is up."""

    #: A row a pin, with the fields of `Header`.
    header: IntArray
    link: IntArray
    #: On a detour: the link back to the switch below, from which alone it may be taken. Else -1.
    only_from: IntArray
    #: It is for the ACKs of a flow the other way, and gives way to a pin for data.
    is_ack: BoolArray


@dataclass
class News:
    #: The tags of pins that switches have confirmed; and of those refused, with the cause.
    confirmed: list[IndexArray] = field(default_factory=list)
    refused: list[tuple[int, str]] = field(default_factory=list)
    #: The switches whose pins must be given again; and those of them whose hash may have changed.
    reset: set[int] = field(default_factory=set)
    rehashed: set[int] = field(default_factory=set)
    #: The ids of probes that have arrived, with the link that each came by.
    probes: list[tuple[int, int]] = field(default_factory=list)
    #: Headers whose pins have ceased to match packets (False), or match again (True).
    in_use: list[tuple[IntArray, bool]] = field(default_factory=list)


class SwitchStatus(NamedTuple):
    switch: int
    name: str
    connected: bool
    forwarding: bool
    #: Why it is to hold nothing of ISN's; why it lacks routes; why a namesake was turned away.
    left_alone: str
    routes_refused: str
    turned_away: str
    released: bool
    #: Whether traffic between NICs has rules of others to fall to.
    others_forward: bool
    missing_ports: list[str]
    #: What it holds, while it is connected.
    rules: int
    groups: int
    foreign_rules: int


class RouterStatus(NamedTuple):
    switch: int
    name: str
    #: Why it is not answering, in words that follow its name.
    failure: str
    missing_ports: list[str]
    #: Those that run slower than the topology says, each with its speed.
    #: One of its own names for a port.
    some_port: str
    slow_ports: list[str]
    #: Whether it gives 64-bit counters, and its LLDP tables.
    has_counters: bool
    has_lldp: bool


class HeldPath(Protocol):
    @property
    def is_held(self) -> bool: ...

    @property
    def why_lost(self) -> str:
        """Why it never will be held."""

    def release(self) -> None: ...


class Cabling(Protocol):
    """What LLDP shows, beside the topology."""

    #: By link: the "node:port" that its port really leads to, where the topology differs.
    miswired: dict[int, str]
    #: The cables that are as the topology says.
    confirmed: set[int]
    #: By link: a neighbour whose words neither confirm the topology nor contradict it.
    unmatched: dict[int, str]

    def seen(self) -> list[SeenSwitch]: ...


class BothCablings:
    """Of a fabric with programmed switches and routers."""

    def __init__(self, first: Cabling, second: Cabling) -> None:
        self.miswired = first.miswired | second.miswired
        self.confirmed = (first.confirmed | second.confirmed) - {
            link // 2 for link in self.miswired
        }
        self.unmatched = first.unmatched | second.unmatched
        self._parts = first, second

    def seen(self) -> list[SeenSwitch]:
        return [switch for part in self._parts for switch in part.seen()]


class Reader(Protocol):
    #: The time between two readings of the counters.
    sample_seconds: float

    @property
    def cabling(self) -> Cabling: ...

    def status(self) -> list[RouterStatus]: ...


class Driver(Protocol):
    #: By switch: whether this driver sets its routes and can pin there.
    programmed: BoolArray
    #: By switch: why no flow of its hosts can be held to a path.
    unusable: dict[int, str]
    #: The switches that have not confirmed their routes since they last connected, if ever.
    unready: set[int]
    #: The time between two readings of the counters.
    sample_seconds: float

    @property
    def cabling(self) -> Cabling: ...

    @property
    def has_news(self) -> bool: ...

    def status(self, now: float) -> list[SwitchStatus]: ...

    def review(self, now: float) -> None:
        """Bring `unusable` up to date, and with it the health of those switches' links."""

    def reroute(self, changed: Collection[int]) -> None:
        """These switches' next hops have changed."""

    def set_released(self, names: Collection[str]) -> None:
        """Take all that is ISN's out of these switches, and of no others."""

    def pin(self, pins: Pins, tags: IndexArray) -> None:
        """Each tag comes back in the news, unless its switch is reset first."""

    def unpin(self, pins: Pins) -> None: ...

    def all_pinned(self, now: float, at_once: bool) -> None:
        """Every wanted pin has been given. Those left by an earlier controller may go, in time."""

    def hold_path(self, header: Header, path: Links) -> HeldPath:
        """Send packets over these very links or none. Every switch on them is programmed."""

    def may_probe(self, switch: int, now: float) -> bool: ...

    def probe(self, probe_id: int, ingress: int, header: Header) -> None:
        """Put a packet through a switch's tables, as if it had come by a link."""

    def take_news(self) -> News: ...
