"""What `isn status`, `explain` and `accept` all say."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from isn_controller.errors import some
from isn_controller.routing.health import Cause
from isn_controller.topology.units import format_rate

if TYPE_CHECKING:  # `isn accept` need not load it
    from isn_controller.controller import Controller

WHY_OUT = {
    Cause.DOWN: "is down",
    Cause.SILENT: "carries nothing, though its ports are up",
    Cause.FOREIGN: "is not used, since it leads to a switch that ISN leaves alone",
    Cause.REFUSED: "is avoided, since it leads to a switch that refused its routes",
    Cause.LOSSY: "loses packets, and is out of service",
    Cause.UNUSED: "is not used by the routers, so is probably down",
    Cause.DRAINED: "is drained",
    Cause.HELD: "has just returned, and is still held out of service",
}
_ADVICE = {
    Cause.DRAINED: "`isn undrain` returns it.",
    Cause.FOREIGN: "`isn status` says why the switch is left alone.",
    Cause.REFUSED: "Make room in the switch's tables.",
}


class Trouble(NamedTuple):
    link: int
    text: str
    advice: str
    miswired: bool = False
    #: When it went out of service.
    since: float = -math.inf


def link_troubles(controller: "Controller") -> Iterator[Trouble]:
    """Yield the miswired ports, and then the links that are out of service."""
    network = controller.network
    names, out = network.fabric.port_names, network.health.out
    for link, found in sorted(controller.cabling.miswired.items()):
        text = f"{names[link]} is cabled to {found}, but the topology says {names[link ^ 1]}"
        yield Trouble(link, text, "Move the cable, or correct the file and `isn reload`.", True)
    for cable, link_ in enumerate(network.fabric.topology.links):
        if cause := out.get(cable):
            advice = _ADVICE.get(cause, "Check its cable and both ports.")
            text = f"link {link_.a} - {link_.b} {WHY_OUT[cause]}"
            yield Trouble(2 * cable, text, advice, since=network.health.out_since[cable])
        elif link_.down:
            text = f"link {link_.a} - {link_.b} is marked down in the topology"
            yield Trouble(2 * cable, text, "Once it is mended, correct the file and `isn reload`.")


def why_not_drained(controller: "Controller", target: str) -> str:
    """Return what a drain cannot move, if there is any such traffic."""
    if controller.settings.observe:
        return f"the drain of {target} moves no traffic: the controller only observes"
    routed = {
        each.name
        for each in controller.driver.status(0)
        if each.connected and not (each.left_alone or each.routes_refused)
    }
    if not (beyond := [name for name in controller.fabric.switch_index if name not in routed]):
        return ""
    return (
        f"the drain of {target} cannot move all traffic: ISN does not set the routes of "
        f"{some(beyond)}, so there it moves only the flows that it steers. Take the link out "
        "of those routes too, and check its counters, before you pull a cable"
    )


def capitalised(text: str) -> str:
    """Begin a sentence with it. A port's name keeps its case."""
    return f"L{text[1:]}" if text.startswith("link") else text


def rate(bps: float) -> str:
    return format_rate(float(f"{bps:.3g}"))


def duration(seconds: float) -> str:
    return f"{max(seconds, 0):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
