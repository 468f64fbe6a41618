"""Which cables are out of service, and why. Cable `i` is links `2i` and `2i + 1`."""

import logging
import math
from enum import Enum

from isn_controller.topology.fabric import Fabric

log = logging.getLogger(__name__)

#: A cable that returns is held out for the first time, doubled for each recent failure before.
_FIRST_HOLD_SECONDS, _MAX_HOLD_SECONDS, _FORGIVEN_SECONDS = 0.5, 30.0, 60.0
#: Routers do not say when a link returns, so one that no probe has crossed is tried again.
SUSPECT_SECONDS = 60.0


class Cause(Enum):
    """The first three leave a cable dead. With the others it still serves as a last resort."""

    DOWN = "down"
    SILENT = "silent"
    FOREIGN = "foreign"
    REFUSED = "refused"
    LOSSY = "lossy"
    UNUSED = "unused"
    DRAINED = "drained"
    HELD = "held"


class Health:
    def __init__(self, fabric: Fabric) -> None:
        #: By cable, as of the last `update`.
        self.out: dict[int, Cause] = {}
        self.out_since: dict[int, float] = {}
        self._fabric = fabric
        self.down_links: set[int] = set()
        self._verdicts: dict[int, Cause] = {}
        self._drained: set[int] = set()
        #: By cable: what is wrong with a switch at its end.
        self.set_aside: dict[int, Cause] = {}
        #: By cable: when the suspicion ends, and the link and target that a router would not use.
        self._suspects: dict[int, tuple[float, int, int]] = {}
        self._held_until: dict[int, float] = {}
        #: By cable: its run of failures, and when it last returned.
        self._returns: dict[int, tuple[int, float]] = {}
        self._look_at = math.inf

    @property
    def dead(self) -> list[int]:
        causes = Cause.DOWN, Cause.SILENT, Cause.FOREIGN
        return [cable for cable, cause in self.out.items() if cause in causes]

    def port(self, link: int, up: bool, now: float) -> None:
        """Record the state of the port that a link leaves by."""
        if up == (link in self.down_links):
            self.down_links ^= {link}
            self._look_at = -math.inf
            if up and link ^ 1 not in self.down_links:
                self._returned(link // 2, now)

    def is_down(self, cable: int) -> bool:
        return 2 * cable in self.down_links or 2 * cable + 1 in self.down_links

    def verdict(self, cable: int) -> Cause | None:
        return self._verdicts.get(cable)

    def judge(self, cable: int, cause: Cause | None, now: float) -> None:
        """Record what beacons say of a cable."""
        if self._verdicts.pop(cable, None) is not cause:
            self._look_at = -math.inf
            if cause is None:
                self._returned(cable, now)
        if cause:
            self._verdicts[cable] = cause

    def drain(self, cables: set[int]) -> None:
        self._drained, self._look_at = cables, -math.inf

    def put_aside(self, cables: dict[int, Cause]) -> None:
        if cables != self.set_aside:
            self.set_aside = cables
            self._look_at = -math.inf

    def suspect(self, cables: list[int], link: int, target: int, now: float) -> None:
        """A router sends nothing for a target by a link, so one of these cables is likely down."""
        self._suspects |= dict.fromkeys(cables, (now + SUSPECT_SECONDS, link, target))
        self._look_at = -math.inf

    def vouch(self, link: int, target: int) -> None:
        """A router has sent a probe for a target by a link."""
        for cable, (_, *unused) in list(self._suspects.items()):
            if cable == link // 2 or unused == [link, target]:
                del self._suspects[cable]
                self._look_at = -math.inf

    def restore(self, cable: int, cause: Cause, now: float) -> None:
        """Believe what an earlier controller knew, until switches or probes say otherwise."""
        head, switches = self._fabric.graph.head, self._fabric.topology.switches
        ends = {link: head[link ^ 1] for link in (2 * cable, 2 * cable + 1)}
        programmed = [
            link for link, at in ends.items() if at >= 0 and switches[at].dpid is not None
        ]
        if cause is Cause.DOWN:
            for link in programmed:
                self.port(link, False, now)
        elif cause in (Cause.SILENT, Cause.LOSSY) and len(programmed) == 2:  # beacons can clear it
            self.judge(cable, cause, now)
        elif cause is Cause.FOREIGN and len(programmed) == 2:
            self.set_aside[cable] = cause
            self._look_at = -math.inf
        elif cause is Cause.UNUSED:
            self.suspect([cable], -1, -1, now)
        elif cause is Cause.HELD:
            self._returned(cable, now)

    def update(self, now: float) -> bool:
        """Bring `out` up to date, and tell whether it changed."""
        if now < self._look_at:
            return False
        self._held_until = {cable: end for cable, end in self._held_until.items() if end > now}
        self._suspects = {cable: why for cable, why in self._suspects.items() if why[0] > now}
        ends = [*self._held_until.values(), *(why[0] for why in self._suspects.values())]
        self._look_at = min(ends, default=math.inf)
        out = dict.fromkeys(self._held_until, Cause.HELD) | dict.fromkeys(
            self._suspects, Cause.UNUSED
        )
        out |= dict.fromkeys(self._drained, Cause.DRAINED) | self._verdicts | self.set_aside
        out |= dict.fromkeys((link // 2 for link in self.down_links), Cause.DOWN)
        links = self._fabric.topology.links
        out = {cable: cause for cable, cause in out.items() if not links[cable].down}
        for cable in out.keys() | self.out.keys():
            if (cause := out.get(cable)) is not self.out.get(cable):
                level, state = (logging.WARNING, cause.value) if cause else (logging.INFO, "up")
                log.log(level, "link %s - %s is %s", links[cable].a, links[cable].b, state)
        changed = out != self.out
        self.out = out
        self.out_since = {cable: self.out_since.get(cable, now) for cable in out}
        return changed

    def _returned(self, cable: int, now: float) -> None:
        if self._fabric.graph.cut[2 * cable] >= 0:  # a host's link has no stand-in to prefer
            failures, last = self._returns.get(cable, (0, -math.inf))
            failures = min(failures, 16) if now - last < _FORGIVEN_SECONDS else 0
            hold = min(_FIRST_HOLD_SECONDS * 2**failures, _MAX_HOLD_SECONDS)
            self._held_until[cable], self._returns[cable] = now + hold, (failures + 1, now)
            self._look_at = -math.inf
