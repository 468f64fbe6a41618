"""What `isn status`, `explain` and `accept` all say."""

from typing import TYPE_CHECKING

from isn_controller.errors import some
from isn_controller.routing.health import Cause
from isn_controller.topology.units import format_rate

if TYPE_CHECKING:  # `isn accept` need not load it
    from isn_controller.controller import Controller

#: These follow "is" or "are", and begin with the state that `isn links` gives.
WHY_OUT = {
    Cause.DOWN: "down",
    Cause.SILENT: "silent: the ports are up, but nothing crosses",
    Cause.FOREIGN: "foreign: ISN leaves the switch at one end alone",
    Cause.REFUSED: "refused: the switch at one end refused its routes",
    Cause.LOSSY: "lossy, and so out of service",
    Cause.UNUSED: "unused by the routers, and so probably down",
    Cause.DRAINED: "drained",
    Cause.HELD: "held out of service for a moment, after coming back",
}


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
