"""Ports that are miswired and links that are out of service, in the words of `isn links`.

When a switch is drained or dies, hundreds of links go out at once. They share one text, so that
readers can say it once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from isn_controller.controller import Controller
from isn_controller.diagnosis.messages import WHY_OUT
from isn_controller.routing.health import Cause
from isn_controller.topology.fabric import Fabric

CHECK_CABLE = "Check its cable and both ports."
#: More links of one switch than this, out for one cause, share a text.
_MOST_APART = 4
_MARKED_DOWN = "marked down in the topology"
_ADVICE = {
    WHY_OUT[Cause.DRAINED]: "`isn undrain` returns it.",
    WHY_OUT[Cause.FOREIGN]: "`isn status` says why the switch is left alone.",
    WHY_OUT[Cause.REFUSED]: "Make room in the switch's tables.",
    _MARKED_DOWN: "Once it is mended, correct the file and `isn reload`.",
}


class Trouble(NamedTuple):
    link: int
    text: str
    advice: str
    miswired: bool = False
    #: When it went out of service.
    since: float = -math.inf
    #: The switch whose links share this text, if they do.
    switch: str = ""


def link_troubles(controller: Controller) -> Iterator[Trouble]:
    """Yield the miswired ports, and then the links that are out of service."""
    fabric, health = controller.network.cabled, controller.network.health
    names = fabric.port_names
    for link, found in sorted(controller.cabling.miswired.items()):
        text = f"{names[link]} is miswired: it leads to {found}, not {names[link ^ 1]}"
        yield Trouble(link, text, "Move the cable, or correct the file and `isn reload`.", True)
    marked_down = np.flatnonzero(fabric.graph.capacity_bps[::2] == 0).tolist()
    why_out = dict.fromkeys(marked_down, _MARKED_DOWN)
    why_out |= {cable: WHY_OUT[cause] for cable, cause in health.out.items()}
    switch_of = _common_switches(fabric, why_out) if why_out else {}
    counts = Counter((switch, why_out[cable]) for cable, switch in switch_of.items())
    for cable, why in sorted(why_out.items()):
        switch = switch_of.get(cable, "")
        if (count := counts[switch, why]) > 1:
            text = f"{count:,} links of {switch} are {why}"
        else:
            text = f"link {fabric.cable_name(2 * cable)} is {why}"
            switch = ""
        advice = _ADVICE.get(why, "Check the switch." if switch else CHECK_CABLE)
        since = health.out_since.get(cable, -math.inf)
        yield Trouble(2 * cable, text, advice, since=since, switch=switch)


def by_text(troubles: Iterable[Trouble]) -> list[list[Trouble]]:
    """Return the troubles that share a text together, in order of first appearance."""
    groups = defaultdict(list)
    for trouble in troubles:
        groups[trouble.text].append(trouble)
    return list(groups.values())


def _common_switches(fabric: Fabric, why_out: dict[int, str]) -> dict[int, str]:
    """Return, by cable, a switch at its end that has lost many links alike, or all its links to
    other switches."""
    graph, switches = fabric.graph, fabric.topology.switches
    to_switches = np.bincount(graph.head[graph.cut >= 0], minlength=len(switches)).tolist()
    ends = graph.head.reshape(-1, 2)[list(why_out)].tolist()
    lost, lost_to_switches = Counter[tuple[int, str]](), Counter[tuple[int, str]]()
    for (a, b), why in zip(ends, why_out.values(), strict=True):
        lost.update([(a, why), (b, why)])
        if min(a, b) >= 0:
            lost_to_switches.update([(a, why), (b, why)])
    found = {}
    for both, (cable, why) in zip(ends, why_out.items(), strict=True):
        is_cut_off, count, switch = max(
            (1 < lost_to_switches[end, why] == to_switches[end], lost[end, why], end)
            for end in both
            if end >= 0
        )
        if is_cut_off or count > _MOST_APART:
            found[cable] = switches[switch].name
    return found
