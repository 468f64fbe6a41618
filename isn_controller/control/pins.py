"""Rolling a path out to the switches: a rule at each hop that has a choice, downstream first.

A TCP flow's ACKs are pinned to the same path backwards. Left to ECMP, the ACKs of several flows
can land on one full link and slow the flow that owns it by a few percent each.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from isn_controller.control.forwarding import Forwarding, Links, way_back
from isn_controller.control.intents import Header, Outcome, Protocol
from isn_controller.control.rules import ACK_PRIORITY, IPV4, PIN_PRIORITY, Match
from isn_controller.control.switch import Choice, ProgrammedSwitch


class Hop(NamedTuple):
    switch: int
    match: Match
    choice: Choice


@dataclass(slots=True)
class _Rollout:
    stages: list[list[Hop]] = field(default_factory=list)
    stage: int = 0
    #: Every rule desired for the header, those of an earlier path included.
    placed: set[tuple[int, Match]] = field(default_factory=set)


class Pins:
    """The rollout of every pinned header. Its results gather in `outcomes`."""

    def __init__(self, forwarding: Forwarding, switches: dict[int, ProgrammedSwitch]) -> None:
        self.outcomes: dict[Header, Outcome] = {}
        self._forwarding, self._switches = forwarding, switches
        self._rollouts: dict[Header, _Rollout] = {}
        self._waiting_on: dict[int, set[Header]] = defaultdict(set)

    def _hops(self, header: Header, path: Links, priority: int = PIN_PRIORITY) -> list[Hop]:
        """Return the hops of a path at which ECMP has a choice, downstream first."""
        address = self._forwarding.address
        match = Match(
            table=0,
            priority=priority + 2 * bool(header.src_port) + bool(header.dst_port),
            eth_type=IPV4,
            dst=address[header.dst],
            dst_bits=32,
            src=address[header.src],
            protocol=int(header.protocol),
            src_port=header.src_port,
            dst_port=header.dst_port,
        )
        choices = self._forwarding.choices(path, header.dst)
        return [Hop(switch, match, Choice(link, among)) for switch, _, link, among in choices][::-1]

    def pin(self, header: Header, path: Links) -> bool:
        """Start to move a header to a path, and tell whether that takes any rule."""
        hops, acks = self._hops(header, path), []
        if header.protocol is Protocol.TCP:
            acks = self._hops(header.reversed(), way_back(path), ACK_PRIORITY)
        rollout = self._rollouts.setdefault(header, _Rollout())
        rollout.stages = [
            [hop for hop in pair if hop and hop.switch in self._switches]
            for pair in zip_longest(hops, acks)
        ]
        self._restart(header)
        return bool(hops)

    def unpin(self, header: Header) -> None:
        self.outcomes.pop(header, None)
        for switch, match in self._rollouts.pop(header, _Rollout()).placed:
            self._switches[switch].unpin(match)
            self._waiting_on[switch].discard(header)

    def switch_answered(self, switch: int) -> None:
        for header in self._waiting_on.pop(switch, ()):
            if header in self._rollouts:
                self._advance(header)

    def switch_changed(self, switch: int) -> None:
        """Check again every path through a switch that has connected, or has other ports."""
        for header, rollout in list(self._rollouts.items()):
            if any(at == switch for at, _ in rollout.placed):
                self._restart(header)

    def _restart(self, header: Header) -> None:
        self._rollouts[header].stage = 0
        self.outcomes[header] = Outcome(confirmed=False)
        self._advance(header)

    def _advance(self, header: Header) -> None:
        rollout = self._rollouts[header]
        while rollout.stage < len(rollout.stages):
            done = True
            for at, match, choice in rollout.stages[rollout.stage]:
                switch = self._switches[at]
                switch.pin(match, choice)
                rollout.placed.add((at, match))
                if refusal := switch.refusal(match):
                    self.unpin(header)
                    self.outcomes[header] = Outcome(confirmed=False, refusal=refusal)
                    return
                if not switch.holds(match):
                    self._waiting_on[at].add(header)
                    done = False
            if not done:
                return
            rollout.stage += 1
        current = {(hop.switch, hop.match) for stage in rollout.stages for hop in stage}
        for at, match in rollout.placed - current:
            self._switches[at].unpin(match)
        rollout.placed = current
        self.outcomes[header] = Outcome(confirmed=True)
