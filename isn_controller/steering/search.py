"""The search for one connection's source port.

Several candidates are under way at once. Each is asked about hop by hop and drops out at the first
wrong turn, so most cost one probe, and a lost probe holds up no other.
"""

import math
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

import numpy as np

from isn_controller.steering.hashes import SwitchHash
from isn_controller.steering.hops import Hop, Hops, ProbeKey
from isn_controller.steering.probes import NO_ANSWER, PORT_TAKEN
from isn_controller.topology.headers import FIRST_STEERED_PORT, Header

MAX_PROBES = 2048
#: ACKs are steered too, unless that makes fewer than one port in this many fit.
_MAX_ODDS = 256
#: A fair hash misses a link this many times its choices in a row once in nine million tries.
_MISSES_PER_CHOICE = 16
_MAX_SILENCE = 16
_MIN_WINDOW, _MAX_WINDOW = 8, 16
_WITNESSES = 128
#: Linux hands out ports up to this one by itself.
_LAST_EPHEMERAL_PORT = 60999


class Oracle(Protocol):
    hops: Hops

    def hash_of(self, switch: int) -> SwitchHash: ...

    def ask(self, key: ProbeKey, waiter: "tuple[Search, int] | None") -> None: ...

    def is_pending(self, key: ProbeKey) -> bool: ...

    def is_free(self, search: "Search", port: int) -> bool: ...


@dataclass
class _Tally:
    """How candidates have fared at one hop."""

    hits: int = 0
    misses: int = 0
    lost: int = 0
    links: set[int] = field(default_factory=set)
    error: str = ""


def _candidates(header: Header) -> tuple[range, range]:
    """Return the ports in an order that is the same each time, so that past answers serve again."""
    turn = zlib.crc32(repr(tuple(map(int, header._replace(src_port=0)))).encode())
    first = _LAST_EPHEMERAL_PORT + 1 + turn % ((1 << 16) - _LAST_EPHEMERAL_PORT - _WITNESSES)
    return range(first, 1 << 16), range(first - 1, FIRST_STEERED_PORT - 1, -1)


class Search:
    """It ends with a `port` or a `failure`. `before` is a port in use, which is kept if it fits."""

    def __init__(
        self, oracle: Oracle, header: Header, hops: list[Hop], ack_hops: list[Hop], before: int
    ) -> None:
        self.header, self.hops = header, hops + ack_hops
        self.port, self.failure = 0, ""
        #: After a failure: the hop whose router works, and seems to have stopped using the link.
        self.shunned_hop: Hop | None = None
        self._data_hops, self._ack_hops = hops, ack_hops
        self._oracle, self.before, self._probes = oracle, before, 0
        self._live: dict[int, int] = {}
        self._tallies: list[_Tally] = []
        self._untried: Iterator[int] = iter(())
        self._window = 0
        self._witnesses: Sequence[int] = ()
        self._turns: dict[int, int] = {}

    @property
    def done(self) -> bool:
        return bool(self.port or self.failure)

    def start(self) -> None:
        """Begin, or begin again. What has been learnt is not asked a second time."""
        both = self._data_hops + self._ack_hops
        self.hops = both if self._odds(both) <= _MAX_ODDS else self._data_hops
        odds = self._odds(self.hops)
        self._live, self._tallies = {}, [_Tally() for _ in self.hops]
        self._window = 1 if odds == 1 else min(max(odds, _MIN_WINDOW), _MAX_WINDOW)
        ranges = _candidates(self.header)
        parts: Sequence[Sequence[int]] = ranges
        if computed := [hop for hop in self.hops if self._hash(hop).computed]:
            ports = np.concatenate([np.arange(r.start, r.stop, r.step) for r in ranges])
            for hop in computed:
                if not len(ports := self._hash(hop).sift(hop, self.header, ports)):
                    link = self._oracle.hops.port(hop.link)
                    self._fail(hop, f"the declared hash is polarised: no port leaves by {link}")
                    return
            parts = [array("H", ports.astype(np.uint16).tobytes())]
        self._witnesses = parts[0][:_WITNESSES]
        self._untried = chain(filter(None, [self.before]), *parts)
        self._go_on()

    def awaits(self, port: int, key: ProbeKey) -> bool:
        at = self._live.get(port)
        return at is not None and self.hops[at].key(self.header, port) == key

    def answer(self, port: int, key: ProbeKey, link: int | None, error: str) -> None:
        at = self._live.pop(port)
        if link is None:
            # A taken port says nothing of the others. But all ACKs' probes start from the same one.
            self._tallies[at].lost += error != PORT_TAKEN or self.hops[at].backward
            self._tallies[at].error = error
        elif self._passes(at, link):
            self._walk(port, at + 1)
        elif self._hash(self.hops[at]).take_repeat():
            self._oracle.ask(key, None)
        self._go_on()

    def witness(self, switch: int) -> ProbeKey | None:
        """Return the next probe by which a change in the switch's hash would show.

        The port in use cannot be probed, so the first few candidates take turns.
        """
        for _ in self._witnesses:
            self._turns[switch] = self._turns.get(switch, 0) + 1
            if (port := self._witnesses[self._turns[switch] % len(self._witnesses)]) == self.port:
                continue
            for hop in self.hops:
                link = self._hash(hop).known(key := hop.key(self.header, port))
                if link is not None and hop.switch == switch:
                    return key
                if link != hop.link:
                    break
        return None

    def _hash(self, hop: Hop) -> SwitchHash:
        return self._oracle.hash_of(hop.switch)

    def _odds(self, hops: list[Hop]) -> int:
        """Return how many ports must be probed for one to fit, on average."""
        return math.prod(len(hop.among) for hop in hops if not self._hash(hop).computed)

    def _go_on(self) -> None:
        while not self.done and self.before not in self._live and len(self._live) < self._window:
            hop, cause = self._hopeless()
            if not cause and (port := next(self._untried, 0)):
                self._walk(port, 0)
            elif self._live:  # they may be slow only because their link is busy
                return
            else:
                self._fail(hop, cause or "every source port that fits is taken")
                return

    def _walk(self, port: int, first: int) -> None:
        """Take a candidate as far as what is known allows. A taken one only adds to the tallies."""
        free = self._oracle.is_free(self, port)
        for at in range(first, len(self.hops)):
            key = self.hops[at].key(self.header, port)
            link = self._hash(self.hops[at]).known(key)
            # While a host is sending a probe from a port, no rank can connect from it.
            if free and (link is None or self._oracle.is_pending(key)):
                self._ask(port, at)
                return
            if link is None or not self._passes(at, link):
                return
        for at, hop in enumerate(self.hops if free else ()):
            if not self._hash(hop).is_sure(hop.key(self.header, port).header):
                self._ask(port, at)
                return
        if free:
            self.port, self._live, self._untried = port, {}, iter(())

    def _ask(self, port: int, at: int) -> None:
        if self._probes < MAX_PROBES:
            key = self.hops[at].key(self.header, port)
            # Until the switch has proved steady, it may be asked twice.
            self._probes += 2 - self._hash(self.hops[at]).is_sure(key.header)
            self._live[port] = at
            self._oracle.ask(key, (self, port))

    def _passes(self, at: int, link: int) -> bool:
        tally, hit = self._tallies[at], link == self.hops[at].link
        tally.hits, tally.misses = tally.hits + hit, tally.misses + (not hit)
        tally.links.add(link)
        return hit

    def _hopeless(self) -> tuple[Hop, str]:
        """Return the hop at which it is no use going on and why, or no reason."""
        for hop, tally in zip(self.hops, self._tallies, strict=True):
            if tally.lost >= _MAX_SILENCE and tally.lost > 2 * (tally.hits + tally.misses):
                return hop, self._why_missed(hop, tally)
            if not tally.hits and tally.misses + tally.lost >= _MISSES_PER_CHOICE * len(hop.among):
                return hop, self._why_missed(hop, tally)
        if self.hops[-1].backward and self._probes >= MAX_PROBES // 2:
            return self.hops[-1], "the ACKs' way takes too many probes"
        if self._probes >= MAX_PROBES:
            cure = "declare the switches' hash in the topology"
            return self.hops[-1], f"{MAX_PROBES:,} probes found no port for the path; {cure}"
        return self.hops[-1], ""

    def _why_missed(self, hop: Hop, tally: _Tally) -> str:
        name, link = self._oracle.hops.name(hop.switch), self._oracle.hops.port(hop.link)
        if tally.lost > tally.misses / len(hop.among) / 2:
            limit = ", as when routers limit ICMP" * (tally.error == NO_ANSWER and hop.ttl > 0)
            return f"probes of {link} failed: {tally.error}{limit}"
        has_changed = hop.ttl and self._hash(hop).changed_at > -math.inf
        if hop is self.hops[0] and len(tally.links) == 1 and not has_changed:
            return f"the hash of {name} ignores the source port"
        if hop is self.hops[0] or has_changed:
            self.shunned_hop = hop if hop.ttl and not hop.backward else None
            return f"{name} sent none of {tally.misses} ports by {link}, which may be down"
        return (
            f"the hash of {name} is polarised: of {tally.misses} ports that reach it, "
            f"none left by {link}"
        )

    def _fail(self, hop: Hop, cause: str) -> None:
        if hop.backward:  # the data's path matters fifty times more
            self._ack_hops = []
            self.start()
        else:
            self.failure, self._live = cause, {}
