"""A topology as it would be with some links down, or with other room for rules."""

from collections import defaultdict
from dataclasses import replace

from isn_controller.errors import InputError, suggestion
from isn_controller.topology.model import Topology


def with_down(topology: Topology, targets: list[str]) -> Topology:
    """Each target is a `node:port`, or a node with all its links; or several, with commas."""
    names = [name.strip() for target in targets for name in target.split(",") if name.strip()]
    if not names:
        raise InputError("--down is empty; name a link by one of its ends, like leaf1:5")
    cables = defaultdict(list)
    for cable, link in enumerate(topology.links):
        for port in (link.a, link.b):
            cables[port.node].append(cable)
            cables[str(port)].append(cable)
    by_fold = {name.casefold(): name for name in cables}
    down = set()
    for name in names:
        known = name if name in cables else by_fold.get(name.casefold())
        if not known:
            hint = suggestion(name, cables) or "; name a switch, or a link's end like leaf1:5"
            raise InputError(f"--down: {topology.name} has no {name!r:.80}{hint}")
        down.update(cables[known])
    links = (link._replace(down=link.down or at in down) for at, link in enumerate(topology.links))
    return replace(topology, links=tuple(links))


def with_rule_room(topology: Topology, max_rules: int) -> Topology:
    switches = (switch._replace(max_rules=max_rules) for switch in topology.switches)
    return replace(topology, switches=tuple(switches))
