"""The search for one connection's source port.

Several candidates are under way at once. Each is asked about hop by hop and drops out at the first
wrong turn, so most cost one probe, and a lost probe holds up no other.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from isn_controller.control.intents import FIRST_STEERED_PORT, Header
from isn_controller.control.steering.hashes import SwitchHash
from isn_controller.control.steering.hops import Hop, Hops, Question
from isn_controller.control.steering.probes import PORT_TAKEN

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

    def ask(self, question: Question, waiter: "tuple[Search, int] | None") -> None: ...

    def is_pending(self, question: Question) -> bool: ...

    def is_free(self, search: "Search", port: int) -> bool: ...


@dataclass
class _Tally:
    """How candidates have fared at one hop."""

    hits: int = 0
    misses: int = 0
    lost: int = 0
    links: set[int] = field(default_factory=set)
    error: str = ""


def _candidates(header: Header) -> NDArray[np.int32]:
    """Return the ports in an order that is the same each time, so that past answers serve again."""
    turn = zlib.crc32(repr(tuple(map(int, header._replace(src_port=0)))).encode())
    unused = np.arange(_LAST_EPHEMERAL_PORT + 1, 1 << 16, dtype=np.int32)
    others = np.arange(FIRST_STEERED_PORT, _LAST_EPHEMERAL_PORT + 1, dtype=np.int32)
    return np.append(np.roll(unused, turn % len(unused)), others)


class Search:
    """It ends with a `port` or a `failure`. `before` is a port in use, which is kept if it fits."""

    def __init__(
        self, oracle: Oracle, header: Header, hops: list[Hop], ack_hops: list[Hop], before: int
    ) -> None:
        self.header, self.hops = header, hops + ack_hops
        self.port, self.failure = 0, ""
        self._oracle, self._before, self._probes = oracle, before, 0
        self._live: dict[int, int] = {}
        self._tallies: list[_Tally] = []
        self._untried: Iterator[int] = iter(())
        self._window = 0
        self._witnesses: list[int] = []
        self._turns: Counter[int] = Counter()

    @property
    def done(self) -> bool:
        return bool(self.port or self.failure)

    def start(self) -> None:
        """Begin, or begin again. What has been learnt is not asked a second time."""
        odds = math.prod(len(h.among) for h in self.hops if not self._hash(h).computed)
        if odds > _MAX_ODDS and self._give_up_on_acks():
            return
        self._live, self._tallies = {}, [_Tally() for _ in self.hops]
        self._window = min(max(odds, _MIN_WINDOW), _MAX_WINDOW)
        ports = _candidates(self.header)
        for hop in (hop for hop in self.hops if self._hash(hop).computed):
            if not len(ports := self._hash(hop).sift(hop, self.header, ports)):
                link = self._oracle.hops.port(hop.link)
                self._fail(hop, f"the declared hash is polarised: no port leaves by {link}")
                return
        self._witnesses = ports[:_WITNESSES].tolist()
        self._untried = chain(filter(None, [self._before]), map(int, ports))
        self._go_on()

    def answer(self, port: int, question: Question, link: int | None, error: str) -> None:
        at = self._live.get(port)
        if at is None or self.hops[at].question(self.header, port) != question:
            return  # it was asked before a new start
        del self._live[port]
        if link is None:
            # A taken port says nothing of the others. But all ACKs' probes start from the same one.
            self._tallies[at].lost += error != PORT_TAKEN or self.hops[at].backward
            self._tallies[at].error = error
        elif self._passes(at, port, link):
            self._walk(port, at + 1)
        elif not self._hash(self.hops[at]).repeatable:
            self._oracle.ask(question, None)
        self._go_on()

    def witness(self, switch: int) -> Question | None:
        """Return the next question by which a change in the switch's hash would show.

        The port in use cannot be probed, so the first few candidates take turns.
        """
        for _ in self._witnesses:
            self._turns[switch] += 1
            if (port := self._witnesses[self._turns[switch] % len(self._witnesses)]) == self.port:
                continue
            for hop in self.hops:
                link = self._hash(hop).known(question := hop.question(self.header, port))
                if link is not None and hop.switch == switch:
                    return question
                if link != hop.link:
                    break
        return None

    def _hash(self, hop: Hop) -> SwitchHash:
        return self._oracle.hash_of(hop.switch)

    def _go_on(self) -> None:
        while not self.done and self._before not in self._live and len(self._live) < self._window:
            hop, cause = self._hopeless()
            if not cause and (port := next(self._untried, 0)):
                if self._oracle.is_free(self, port):
                    self._walk(port, 0)
            elif self._live:  # they may be slow only because their link is busy
                return
            else:
                self._fail(hop, cause or "every source port that fits is taken")
                return

    def _walk(self, port: int, first: int) -> None:
        """Take a candidate as far as what is known allows."""
        for at in range(first, len(self.hops)):
            question = self.hops[at].question(self.header, port)
            link = self._hash(self.hops[at]).known(question)
            # While a host is sending a probe from a port, no rank can connect from it.
            if link is None or self._oracle.is_pending(question):
                self._ask(port, at)
                return
            if not self._passes(at, port, link):
                return
        for at, hop in enumerate(self.hops):
            if not self._hash(hop).repeatable:
                self._ask(port, at)
                return
        if self._oracle.is_free(self, port):
            self.port, self._live, self._untried = port, {}, iter(())

    def _ask(self, port: int, at: int) -> None:
        if self._probes < MAX_PROBES:
            self._probes += 1 + (not self._hash(self.hops[at]).repeatable)  # may be asked twice
            self._live[port] = at
            self._oracle.ask(self.hops[at].question(self.header, port), (self, port))

    def _passes(self, at: int, port: int, link: int) -> bool:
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
            return f"probes of {link} failed: {tally.error}"
        if hop is self.hops[0] and len(tally.links) == 1:
            return f"the hash of {name} ignores the source port"
        if hop is self.hops[0]:
            return f"{name} sent none of {tally.misses} ports by {link}, which may be down"
        return (
            f"the hash of {name} is polarised: of {tally.misses} ports that reach it, "
            f"none left by {link}"
        )

    def _fail(self, hop: Hop, cause: str) -> None:
        if not (hop.backward and self._give_up_on_acks()):
            self.failure, self._live = cause, {}

    def _give_up_on_acks(self) -> bool:
        if not self.hops[-1].backward:
            return False
        self.hops = [hop for hop in self.hops if not hop.backward]
        self.start()
        return True
