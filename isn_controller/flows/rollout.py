"""Rolling a path out to the switches: a rule at each hop that has a choice, downstream first.

A TCP flow's ACKs are pinned to the same path backwards. Left to ECMP, the ACKs of several flows
can land on one full link and slow the flow that owns it by a few percent each.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest

from isn_controller.flows.intents import Header, Outcome, Protocol
from isn_controller.routing.forwarding import Forwarding, way_back
from isn_controller.routing.next_hops import Links
from isn_controller.southbound.openflow.rules import ACK_PRIORITY, IPV4, PIN_PRIORITY, Match
from isn_controller.southbound.openflow.switch import Choice, ProgrammedSwitch

#: A switch, the rule that it is to hold, and what that chooses.
_Hop = tuple[ProgrammedSwitch, Match, Choice]
_PLANNED, _CONFIRMED = Outcome(confirmed=False), Outcome(confirmed=True)
#: Starting more in one step would keep failures waiting; and after a plan, hosts.
_STARTS_PER_STEP, _STARTS_AFTER_PLAN = 1024, 128


@dataclass(slots=True)
class _Rollout:
    stages: list[list[_Hop]]
    #: Every rule desired for the header, those of an earlier path included.
    placed: set[tuple[ProgrammedSwitch, Match]]
    #: The stage that is under way, and its hops that switches have yet to confirm.
    stage: int = -1
    awaited: Sequence[_Hop] = ()


class Pins:
    """The rollout of every pinned header. Its results gather in `outcomes`."""

    def __init__(self, forwarding: Forwarding, switches: dict[int, ProgrammedSwitch]) -> None:
        self.outcomes: dict[Header, Outcome] = {}
        self._forwarding, self._switches = forwarding, switches
        self._rollouts: dict[Header, _Rollout] = {}
        #: The rollouts to start: along a new path, or with None the same.
        self._queued: dict[Header, Links | None] = {}
        self._waiting_on: dict[int, set[Header]] = defaultdict(set)
        #: The headers whose pins matched no packet between a switch's last two readings.
        self.unused: set[Header] = set()
        self._matched_bytes: dict[int, Mapping[Match, int]] = {}
        self._nic_at = {address: nic for nic, address in enumerate(forwarding.address)}

    @property
    def busy(self) -> bool:
        return bool(self._queued)

    def pin(self, header: Header, path: Links) -> bool:
        """Have a header moved to a path, and tell whether that takes any rule."""
        self._queued[header], self.outcomes[header] = path, _PLANNED
        return any(self._forwarding.choices(path, header.dst))

    def unpin(self, header: Header) -> None:
        self.outcomes.pop(header, None)
        self._queued.pop(header, None)
        self.unused.discard(header)
        if rollout := self._rollouts.pop(header, None):
            for switch, match in rollout.placed:
                switch.unpin(match)
                self._waiting_on[switch.index].discard(header)

    def reroute(self, changed: Container[int]) -> None:
        """Drop at once the pins that lead where routes no longer do. A new path may take long."""
        next_links = self._forwarding.next_links
        for header, rollout in self._rollouts.items():
            for switch, match in [hop for hop in rollout.placed if hop[0].index in changed]:
                nic = header.dst if match.priority >= PIN_PRIORITY else header.src
                if switch.pins[match].link not in next_links(switch.index, nic):
                    switch.unpin(match)
                    rollout.placed.remove((switch, match))

    def start_rollouts(self, after_plan: bool) -> None:
        most = _STARTS_AFTER_PLAN if after_plan else _STARTS_PER_STEP
        for header in list(islice(self._queued, most)):
            path, old = self._queued.pop(header), self._rollouts.get(header)
            stages = old.stages if old and path is None else self._stages(header, path or ())
            rollout = self._rollouts[header] = _Rollout(stages, old.placed if old else set())
            self._advance(header, rollout)

    def switch_answered(self, switch: int) -> None:
        for header in self._waiting_on.pop(switch, ()):
            if header not in self._queued and (rollout := self._rollouts.get(header)):
                self._check(header, rollout, switch)

    def switch_counted(self, switch: int, matched_bytes: Mapping[Match, int]) -> None:
        before = self._matched_bytes.get(switch, {})
        self._matched_bytes[switch] = matched_bytes
        for match in matched_bytes.keys() & self._switches[switch].pins.keys():
            ends = self._nic_at[match.src], self._nic_at[match.dst]
            header = Header(*ends, Protocol(match.protocol), match.src_port, match.dst_port)
            if matched_bytes[match] == before.get(match):
                self.unused.add(header)
            else:
                self.unused.discard(header)

    def switch_changed(self, index: int) -> None:
        """Check again every path through a switch that has connected, or has other ports."""
        switch = self._switches[index]
        for header, rollout in self._rollouts.items() if switch.pins else ():
            if any(at is switch for at, _ in rollout.placed):
                self._queued.setdefault(header, None)
                self.outcomes[header] = _PLANNED

    def _stages(self, header: Header, path: Links) -> list[list[_Hop]]:
        hops, acks = self._hops(header, path, PIN_PRIORITY), []
        if header.protocol is Protocol.TCP:
            acks = self._hops(header.reversed(), way_back(path), ACK_PRIORITY)
        return [[hop for hop in pair if hop] for pair in zip_longest(hops, acks)]

    def _hops(self, header: Header, path: Links, priority: int) -> list[_Hop]:
        """Return the programmed hops of a path at which ECMP has a choice, downstream first."""
        forwarding, (src, dst, protocol, src_port, dst_port) = self._forwarding, header
        priority += 2 * (src_port > 0) + (dst_port > 0)
        ends = forwarding.address[dst], 32, forwarding.address[src], 32
        match, hops = Match(0, priority, IPV4, *ends, int(protocol), src_port, dst_port), []
        for index, ingress, link, among in forwarding.choices(path, dst):
            if switch := self._switches.get(index):
                only_from = ingress ^ 1 if forwarding.is_detour(index, link, dst) else -1
                hops.append((switch, match, Choice(link, among, only_from)))
        return hops[::-1]

    def _check(self, header: Header, rollout: _Rollout, only: int | None = None) -> None:
        """Ask the awaited switches, or one. Go on if all have confirmed the present stage."""
        if rollout.stage == len(rollout.stages):
            return
        awaited = []
        for hop in rollout.awaited:
            switch, match, _ = hop
            if only is None or switch.index == only:
                if switch.holds(match):
                    continue
                if refusal := switch.refusal(match):
                    self.unpin(header)
                    self.outcomes[header] = Outcome(confirmed=False, refusal=refusal)
                    return
                self._waiting_on[switch.index].add(header)
            awaited.append(hop)
        rollout.awaited = awaited
        if not awaited:
            self._advance(header, rollout)

    def _advance(self, header: Header, rollout: _Rollout) -> None:
        rollout.stage += 1
        if rollout.stage < len(rollout.stages):
            rollout.awaited = rollout.stages[rollout.stage]
            for switch, match, choice in rollout.awaited:
                switch.pin(match, choice)
                rollout.placed.add((switch, match))
            self._check(header, rollout)
            return
        if len(rollout.placed) > sum(map(len, rollout.stages)):
            current = {hop[:2] for stage in rollout.stages for hop in stage}
            for switch, match in rollout.placed - current:
                switch.unpin(match)
            rollout.placed = current
        self.outcomes[header] = _CONFIRMED
