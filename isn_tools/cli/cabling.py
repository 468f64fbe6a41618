"""`isn topology check --cabling`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from isn_controller.errors import InputError, counted, some
from isn_tools.cli.console import warn
from isn_tools.cli.terminal import out

if TYPE_CHECKING:
    from isn_controller.topology.model import Topology

OBSERVING = "the controller runs with --observe, so it sends no LLDP and adds no rule to catch any"
_DOUBTS = {
    "down": "down",
    "unheard": "up, but no LLDP arrives",
    "unseen": "with neither end on a connected switch",
}


def compare(reply: Any, topology: "Topology | None", strict: bool) -> dict[str, Any]:
    """Return the verdict on a controller's `ListNeighbours`, in the form of `--json`."""
    cables = {frozenset(cable.endpoints) for cable in reply.cables}
    if topology and (odd := cables ^ {frozenset(map(str, link[:2])) for link in topology.links}):
        raise InputError(
            f"the controller's topology and this one differ in {counted(len(odd), 'link')}"
            f", such as {' - '.join(min(map(sorted, odd)))}; run `isn reload`, or name no file"
        )
    ends: dict[str, list[dict[str, str]]] = {"miswired": [], "unmatched": []}
    for cable in reply.cables:
        for end, found in enumerate(cable.leads_to):
            if found:
                port, expected = cable.endpoints[end], cable.endpoints[1 - end]
                ends[cable.state].append({"port": port, "expected": expected, "found": found})
    unlisted = [
        {"port": f"{switch.name}:{port.name}", "found": f"{far.node}:{far.port}"}
        for switch in reply.switches
        for port in switch.ports
        if not port.rate_bps
        for far in port.neighbours[:1]
    ]
    states = Counter(cable.state for cable in reply.cables)
    doubts = bool(unlisted) or states["confirmed"] < len(reply.cables)
    return {
        "passed": bool(states["confirmed"]) and not states["miswired"] and not (strict and doubts),
        "observing": reply.observing,
        **ends,
        "unlisted": unlisted,
        "links": [{"endpoints": list(c.endpoints), "state": c.state} for c in reply.cables],
    }


def show(document: dict[str, Any]) -> None:
    links, miswired = document["links"], document["miswired"]
    confirmed = sum(link["state"] == "confirmed" for link in links)
    verdict = f"{counted(len(miswired), 'port')} miswired" if miswired else "no port seen miswired"
    out.print(f"LLDP confirms {confirmed:,} of {counted(len(links), 'link')}; {verdict}")
    for row in miswired:
        line = "  {port} leads to {found}, not {expected}".format_map(row)
        out.print(line, style="red", soft_wrap=True)
    for row in document["unlisted"]:
        warn("{port} leads to {found}, and is not in the topology".format_map(row))
    for row in document["unmatched"]:
        warn("{port} hears {found}, which may or may not be {expected}".format_map(row))
    for state, words in _DOUBTS.items():
        if found := [" - ".join(link["endpoints"]) for link in links if link["state"] == state]:
            warn(f"{counted(len(found), 'link')} {words}: {some(found)}")
    if document["observing"]:
        warn(OBSERVING)
    if not confirmed and not miswired:
        out.print("nothing could be checked", style="red")
