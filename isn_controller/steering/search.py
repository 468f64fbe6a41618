"""The search for one connection's source port.

Where a hash can be predicted, only the ports that fit are candidates. Elsewhere several are under
way at once. Each is asked about hop by hop and drops out at the first wrong turn, so most cost one
probe, and a lost probe holds up no other.

Among many links, few ports take the planned one. There a wrong turn may be made the right one: see
`diversions`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from isn_controller.allocator.ports import Ports
from isn_controller.routing.next_hops import Links
from isn_controller.steering.candidates import candidates
from isn_controller.steering.hashes import SwitchHash
from isn_controller.steering.hops import Hop, ProbeKey
from isn_controller.steering.learning import Learning
from isn_controller.steering.probes import NO_ANSWER, PORT_TAKEN
from isn_controller.topology.headers import Header

MAX_PROBES = 2048
#: ACKs are steered too, unless fewer than one port in this many would fit: of those that must be
#: probed, and of all.
_MAX_ODDS = 256
_MAX_COMPUTED_ODDS = 4096
#: With so many paths to choose from, a search on routers may take another than the planned one.
_DIVERTING_ODDS = 16
#: A fair hash misses a link this many times its choices in a row once in nine million tries.
_MISSES_PER_CHOICE = 16
#: After so many, one that may take other paths takes the best that it has found.
_PATIENCE_PER_CHOICE = 12
_MAX_SILENCE = 16
#: Candidates under way. Routers' answers are rationed, so there it grows from one.
_MIN_WINDOW = 8
_MAX_WINDOW = 16
_WITNESSES = 128
_PORTS_AT_A_TIME = 32


class Searches(Protocol):
    """What a search needs of those that run it."""

    learning: Learning

    def is_running(self, search: "Search") -> bool: ...

    def is_free(self, search: "Search", port: int) -> bool: ...

    def divert(self, search: "Search", ways: list[Links], at_any_cost: bool) -> bool:
        """Put it on a path that begins in one of these ways, by `retarget`, if that is fit."""

    def report(self, search: "Search", now: float) -> None: ...


@dataclass
class _Tally:
    """How candidates have fared at one hop."""

    hits: int = 0
    misses: int = 0
    lost: int = 0
    links: set[int] = field(default_factory=set)
    #: By link: a free port that took it.
    ports: dict[int, int] = field(default_factory=dict)
    error: str = ""


class _Wait(NamedTuple):
    at: int
    key: ProbeKey
    #: How many hops the candidate has got through.
    passed: int


def _choices(hops: list[Hop]) -> int:
    return math.prod(len(hop.among) for hop in hops)


def _each(ports: Ports) -> Iterator[int]:
    for start in range(0, len(ports), _PORTS_AT_A_TIME):
        yield from ports[start : start + _PORTS_AT_A_TIME].tolist()


class Search:
    """It ends with a `port` or a `failure`. `before` is a port in use, which is kept if it fits."""

    def __init__(
        self,
        searches: Searches,
        header: Header,
        path: Links,
        hops: list[Hop],
        ack_hops: list[Hop],
        before: int,
    ) -> None:
        self.header = header
        self.path = path
        self.hops = hops + ack_hops
        self.before = before
        self.port = 0
        self.failure = ""
        #: After a failure: the hop whose router works, and seems to have stopped using the link.
        self.shunned_hop: Hop | None = None
        self._searches = searches
        self._learning = searches.learning
        self._data_hops = hops
        self._ack_hops = ack_hops
        self._probes = 0
        self._missed_probes = 0
        self._live: dict[int, _Wait] = {}
        self._tallies = [_Tally() for _ in self.hops]
        self._tried: set[int] = set()
        self._untried: Iterator[int] = iter(())
        #: The hops that all candidates are predicted to pass; and one that none can, or -1.
        self._computed: set[int] = set()
        self._blocked_at = -1
        self._may_divert = False
        self._takes_any_path = False
        self._has_compromised = False
        self._witnesses: Ports = np.zeros(0, np.uint16)
        self._turns: dict[int, int] = {}
        self._own_turns: set[int] = set()

    @property
    def done(self) -> bool:
        return bool(self.port or self.failure)

    def has_passed(self, at: int) -> bool:
        """Tell whether a candidate has got through this hop, and is still in the running."""
        return any(wait.passed > at for wait in self._live.values())

    def start(self) -> None:
        """Begin, or begin again. What has been learnt is not asked a second time."""
        data = self._data_hops
        both = data + self._ack_hops
        self._may_divert = bool(data[0].ttl) and _choices(data) >= _DIVERTING_ODDS
        will_divert = self._may_divert and self._odds(data) > 1
        if will_divert or self._odds(both) > _MAX_ODDS or _choices(both) > _MAX_COMPUTED_ODDS:
            both = data
        self.hops = both
        self._live = {}
        self._tallies = [_Tally() for _ in both]
        self._tried = set()
        self._sift()
        self._go_on()

    def retarget(self, path: Links) -> None:
        """Look for another path, which begins like the last up to some hop."""
        hops = self._learning.hops.of_path(self.header, path)
        at = 0
        while at < min(len(hops), len(self.hops)) and hops[at] == self.hops[at]:
            at += 1
        self.path = path
        self.hops = self._data_hops = hops
        self._ack_hops = []
        fresh = [_Tally() for _ in hops[at:]]
        if fresh and at < len(self._tallies):
            fresh[0].ports = self._tallies[at].ports
        self._tallies = self._tallies[:at] + fresh
        self._live = {port: wait for port, wait in self._live.items() if wait.passed <= at}
        if self._searches.is_running(self):
            self._sift()
            if fresh and (port := fresh[0].ports.get(hops[at].link)):
                self._tried.discard(port)
                self._untried = chain([port], self._untried)

    def hurry(self) -> None:
        """Time is running out, so take the best path that has been found."""
        if self._may_divert and not self.done:
            self._lower_aims()
            self._go_on()

    def witness(self, switch: int) -> ProbeKey | None:
        """Return the next probe by which a change in the switch's hash would show.

        A socket's port cannot be probed while it is in use, so the first few candidates take turns.
        No socket holds a queue pair's, and that has every other turn.
        """
        self._own_turns ^= {switch}
        if switch in self._own_turns and self._learning.hops.traffic(self.header) >= 0:
            hop = next((hop for hop in self.hops if hop.switch == switch), None)
            return hop.key(self.header, self.port) if hop else None
        unknown = None
        for _ in range(len(self._witnesses)):
            self._turns[switch] = self._turns.get(switch, 0) + 1
            port = int(self._witnesses[self._turns[switch] % len(self._witnesses)])
            if port == self.port:
                continue
            for hop in self.hops:
                key = hop.key(self.header, port)
                link = self._hash(hop).known(key)
                if link is not None and hop.switch == switch:
                    return key
                if link is None and (hop.switch == switch or not unknown):
                    unknown = key  # once it is answered, it may serve
                if link != hop.link:
                    break
        return unknown

    def _hash(self, hop: Hop) -> SwitchHash:
        return self._learning.hash_of(hop.switch)

    def _odds(self, hops: list[Hop]) -> int:
        """Return how many ports must be probed for one to fit, on average."""
        return _choices([hop for hop in hops if not self._hash(hop).predicts(hop.among)])

    def _sift(self) -> None:
        """Choose the candidates, by what can be predicted now."""
        ports = everything = candidates(self.header)
        self._computed = set()
        self._blocked_at = -1
        for at, hop in enumerate(self.hops):
            if not self._hash(hop).predicts(hop.among):
                continue
            hits, unknown = self._hash(hop).sift(hop, self.header, ports)
            if len(hits):
                self._computed.add(at)
            elif not len(unknown):  # a few are followed all the same, to see where they go
                self._blocked_at = at
                ports = ports[: 2 * len(hop.among)]
                break
            ports = hits if len(hits) else unknown
        self._witnesses = ports[:_WITNESSES].astype(np.uint16)
        self._untried = chain(filter(None, [self.before]), _each(ports.astype(np.uint16)))
        if ports is not everything and self._blocked_at < 0:  # a fit may know only some ports
            self._untried = chain(self._untried, self._all_ports())

    def _all_ports(self) -> Iterator[int]:
        yield from _each(candidates(self.header))

    def _window(self) -> int:
        first = self._tallies[0]
        if first.lost and not first.hits + first.misses:
            return max(_MAX_SILENCE - first.lost, 1)
        if any(tally.lost for tally in self._tallies):
            return _MAX_WINDOW
        if self.hops[0].ttl:
            return min(1 + (self._missed_probes + 1) // 2, _MAX_WINDOW)
        odds = self._odds(self.hops)
        return 1 if odds == 1 else min(max(odds, _MIN_WINDOW), _MAX_WINDOW)

    def _awaits_one(self) -> bool:
        """Tell whether a candidate is under way that is likely to make others needless."""
        if self.before in self._live:
            return True
        return self._may_divert and 0 not in self._computed and self.has_passed(0)

    def _go_on(self) -> None:
        enough = _PATIENCE_PER_CHOICE * sum(len(hop.among) for hop in self.hops)
        if self._may_divert and self._probes > enough and not (self._takes_any_path or self.done):
            self._lower_aims()
        while not self.done and not self._awaits_one() and len(self._live) < self._window():
            at, cause = self._hopeless()
            if not cause and (port := next(self._untried, 0)):
                if port not in self._tried:
                    self._walk(port, 0)
            elif self._live:  # they may be slow only because their link is busy
                return
            elif cause:
                self._give_up(at, cause)
            elif self._blocked_at >= 0:
                self._give_up(self._blocked_at, self._why_missed(self._blocked_at))
            else:
                self._give_up(at, "every source port that fits is taken")

    def _walk(self, port: int, at: int) -> None:
        """Take a candidate as far as what is known allows. A taken one only adds to the tallies."""
        self._tried.add(port)
        is_free = self._searches.is_free(self, port)
        while at < len(self.hops):
            key = self.hops[at].key(self.header, port)
            link = self._hash(self.hops[at]).known(key)
            # While a host is sending a probe from a port, no rank can connect from it.
            if is_free and (link is None or self._learning.is_pending(key)):
                self._ask(port, at, at)
                return
            if link is None or not self._passes(at, link, port if is_free else 0):
                return
            at += 1
        if not is_free:
            return
        for at, hop in enumerate(self.hops):
            if not self._hash(hop).is_sure(hop.key(self.header, port)):
                self._ask(port, at, len(self.hops))
                return
        self.port = port
        self._end()

    def _ask(self, port: int, at: int, passed: int) -> None:
        if self._probes >= MAX_PROBES:
            return
        # A probe tells of a switch only if it surely gets there.
        keys = [hop.key(self.header, port) for hop in self.hops[: at + 1]]
        at = next((i for i in range(at) if self._hash(self.hops[i]).is_guess(keys[i])), at)
        own = self._hash(self.hops[at])
        key = own.probe_for(keys[at], self._learning.is_pending)
        # Until the switch has proved steady, it may be asked twice.
        self._probes += 1 if own.steadiness(key.header).is_proved else 2
        wait = self._live[port] = _Wait(at, key, passed)
        is_wanted = partial(self._is_waiting, port, wait)
        self._learning.watch(key, is_wanted, partial(self._answered, port, wait))

    def _is_waiting(self, port: int, wait: _Wait) -> bool:
        return self._live.get(port) is wait and self._searches.is_running(self)

    def _answered(
        self, port: int, wait: _Wait, key: ProbeKey, link: int | None, error: str, now: float
    ) -> None:
        if not self._is_waiting(port, wait):
            return
        del self._live[port]
        at = wait.at
        hop = self.hops[at]
        own = self._hash(hop)
        if link is not None and at not in self._computed and own.predicts(hop.among):
            self._sift()
            if at in self._computed:  # the others were drawn blindly
                blind = [other for other, each in self._live.items() if each.passed <= at]
                self._tried.difference_update(blind)
                for other in blind:
                    del self._live[other]
        if key != hop.key(self.header, port) or (link is None and not error):
            self._walk(port, 0)
        elif link is None:
            # A taken port says nothing of the others. But all ACKs' probes start from the same one.
            self._tallies[at].lost += error != PORT_TAKEN or hop.backward
            self._tallies[at].error = error
        elif self._passes(at, link, port):
            self._walk(port, at + 1)
        else:
            self._missed_probes += at not in self._computed
            if own.steadiness(key.header).take_repeat(len(hop.among)):
                self._learning.watch(key, partial(self._searches.is_running, self), lambda *_: None)
        self._go_on()
        self._searches.report(self, now)

    def _passes(self, at: int, link: int, free_port: int) -> bool:
        is_hit = link == self._learning.hops.seen_as(self.hops[at].link)
        if free_port:
            self._tallies[at].ports.setdefault(link, free_port)
            is_hit = is_hit or self._divert(at, link)
        tally = self._tallies[at]
        tally.hits += is_hit
        tally.misses += not is_hit
        tally.links.add(link)
        return is_hit

    def _way(self, at: int, link: int) -> Links:
        return (*self.path[: self.path.index(self.hops[at].link)], link)

    def _divert(self, at: int, link: int) -> bool:
        if not self._may_divert or self.hops[at].backward or self.has_passed(at):
            return False
        if at in self._computed and not self._takes_any_path:
            return False
        return self._searches.divert(self, [self._way(at, link)], self._takes_any_path)

    def _lower_aims(self) -> None:
        self._takes_any_path = True
        reached = [at for at, tally in enumerate(self._tallies) if tally.ports]
        if reached and not self.has_passed(reached[-1]):
            self._compromise(reached[-1])

    def _compromise(self, at: int) -> bool:
        """Take the least crowded of the links that ports were seen to take at this hop."""
        ports = self._tallies[at].ports
        ways = [self._way(at, link) for link in ports]
        if self._has_compromised or not self._searches.divert(self, ways, True):
            return False
        self._has_compromised = self._takes_any_path = True
        self._live = {}
        self._probes = min(self._probes, MAX_PROBES - _MAX_WINDOW)
        self._walk(ports[self.hops[at].link], 0)
        return True

    def _hopeless(self) -> tuple[int, str]:
        """Return the hop at which it is no use going on and why, or no reason."""
        for at, (hop, tally) in enumerate(zip(self.hops, self._tallies, strict=True)):
            if tally.lost >= _MAX_SILENCE and tally.lost > 2 * (tally.hits + tally.misses):
                return at, self._why_missed(at)
            if not tally.hits and tally.misses + tally.lost >= _MISSES_PER_CHOICE * len(hop.among):
                return at, self._why_missed(at)
        last = len(self.hops) - 1
        if self.hops[last].backward and self._probes >= MAX_PROBES // 2:
            return last, "the ACKs' way takes too many probes"
        if self._probes >= MAX_PROBES:
            return last, f"{MAX_PROBES:,} probes found no port for the path"
        return last, ""

    def _why_missed(self, at: int) -> str:
        hop = self.hops[at]
        tally = self._tallies[at]
        name = self._learning.hops.name(hop.switch)
        link = self._learning.hops.port(hop.link)
        if self._is_lossy(at):
            is_policed = tally.error == NO_ANSWER and hop.ttl
            limit = ", as when routers limit ICMP" if is_policed else ""
            return f"probes of {link} failed: {tally.error}{limit}"
        has_changed = hop.ttl and self._hash(hop).changed_at > -math.inf
        if at == 0 and len(tally.links) == 1 and not has_changed:
            return f"the hash of {name} ignores the source port"
        if at == 0 or has_changed:
            self.shunned_hop = hop if hop.ttl and not hop.backward else None
            return f"{name} sent none of {tally.misses} ports by {link}, which may be down"
        return (
            f"the hash of {name} is polarised: of {tally.misses} ports that reach it, "
            f"none left by {link}"
        )

    def _is_lossy(self, at: int) -> bool:
        tally = self._tallies[at]
        return tally.lost > tally.misses / len(self.hops[at].among) / 2

    def _give_up(self, at: int, cause: str) -> None:
        hop = self.hops[at]
        if hop.backward:  # the data's path matters fifty times more
            self._ack_hops = []
            self.shunned_hop = None
            self.start()
            return
        # Routers take no pin, so a path that is right up to here is the best that can be had.
        may_compromise = hop.ttl and at > 0 and not self.shunned_hop and not self._is_lossy(at)
        if not (may_compromise and self._compromise(at)):
            self.failure = cause
            self._end()

    def _end(self) -> None:
        self._live = {}
        self._tried = set()
        self._untried = iter(())
