"""Which nodes are hosts, where no file says. The wiring decides first, and a node's name last.

The first of these that tells is believed. `--hosts`, or what a file states. The node's ports: more
than 24, or names like swp1 or ens1. Its cables: a node with one neighbour is a host, and a host's
neighbour is a switch. The last telling word in its name: gpu-leaf1 is a switch.
"""

import re
from collections import Counter, defaultdict
from functools import lru_cache

from isn_tools.importers.cabling import Cable
from isn_tools.importers.facts import Kind

#: Eight GPUs of two ports, and front-end, storage and management ports.
_MOST_HOST_PORTS = 24
SWITCH_PORT = re.compile(
    r"swp\d|etp\d|Ethernet-?\d|(et|xe|ge)-\d|e\d+-\d|Eth?\d+/\d|\w*Gig(abit)?E(thernet)?\d+/\d"
)
_HOST_PORT = re.compile(r"(?i)(rail|gpu|nic|mlx|bond|rdma|roce|hca)|en[opsx]\d|ibp?\d|p\d+p\d")
_SWITCH_WORDS = "super|core|agg|aggregation|border|exit|router|rtr|sw|tor|bridge|br|lan"
_HOST_WORDS = "gpu|node|host|server|srv|dgx|hgx|worker|compute|client"
_WORD = re.compile(
    rf"(?P<switch>leaf|spine|switch|(?<![a-z])({_SWITCH_WORDS}))(?![a-z]{{2}})"
    rf"|({_HOST_WORDS})(?![a-z])",
    re.IGNORECASE,
)
_ONLY_A_SWITCH_NAME = re.compile(r"(leaf|spine|switch|sw|tor)[-_]?\d*", re.IGNORECASE)

Neighbours = dict[str, set[str]]


def infer_kinds(
    cables: list[Cable], stated: dict[str, Kind], forwarding: set[str]
) -> dict[str, Kind]:
    neighbours: Neighbours = defaultdict(set)
    ports = defaultdict(set)
    for a, b, *_ in cables:
        for near, far in ((a, b), (b, a)):
            ports[near.node].add(near.name)
            neighbours[near.node].update({far.node} - {near.node})
    kinds = {node: stated[node] for node in ports if node in stated}

    def undecided() -> list[str]:
        return [node for node in ports if node not in kinds]

    def hosts_on(node: str) -> int:
        return sum(kinds.get(other) == "host" for other in neighbours[node])

    for node in undecided():
        if kind := _by_ports(ports[node]):
            kinds[node] = kind
    plain = {node for node in ports if (kinds.get(node) or _by_name(node)) == "switch"}
    for node in undecided():
        if _is_dead_end(node, neighbours) and not _only_named_switch(node, forwarding):
            kinds[node] = "host"
    for node in undecided():  # a host may have one cable straight to another
        if hosts_on(node) > (1 if _by_name(node) == "host" else 0):
            kinds[node] = "switch"
    for node in undecided():
        if kind := _by_name(node) or ("switch" if node in forwarding else None):
            kinds[node] = kind
    kinds |= {node: "switch" for node in undecided() if hosts_on(node)}
    _find_upper_switches(neighbours, kinds, plain)
    rest = set(undecided())
    for node in rest:  # of two that are cabled together, one is a switch
        fewest = min((len(ports[other]) for other in neighbours[node] & rest), default=None)
        kinds[node] = "switch" if fewest and fewest < len(ports[node]) else "host"
    return kinds


def _by_ports(names: set[str]) -> Kind | None:
    if len(names) > _MOST_HOST_PORTS:
        return "switch"
    votes = Counter(filter(None, map(_by_port, names)))
    return max(sorted(votes), key=votes.__getitem__, default=None)


@lru_cache(1 << 12)
def _by_port(name: str) -> Kind | None:
    if SWITCH_PORT.match(name):
        return "switch"
    return "host" if _HOST_PORT.match(name) else None


def _by_name(name: str) -> Kind | None:
    """The last word counts: gpu-leaf1 is a switch, and leaf1-gpu3 a host."""
    words = list(_WORD.finditer(name))
    if not words:
        return None
    return "switch" if words[-1]["switch"] else "host"


def _is_dead_end(node: str, neighbours: Neighbours) -> bool:
    return len(neighbours[node]) == 1 and len(neighbours[min(neighbours[node])]) > 1


def _only_named_switch(node: str, forwarding: set[str]) -> bool:
    """A switch is a dead end too, if the files show only one of its cables."""
    if node in forwarding:
        return _by_name(node) == "switch"
    return bool(_ONLY_A_SWITCH_NAME.fullmatch(node))


def _find_upper_switches(neighbours: Neighbours, kinds: dict[str, Kind], plain: set[str]) -> None:
    """A leaf with many hosts and no cable to a `plain` switch has spines among the undecided."""
    undecided = neighbours.keys() - kinds.keys()
    hosts = Counter(
        leaf for node, kind in kinds.items() if kind == "host" for leaf in neighbours[node]
    )
    above = set()
    for leaf, count in hosts.items():
        unknown = neighbours[leaf] & undecided
        if len(unknown) <= count and plain.isdisjoint(neighbours[leaf]):
            above |= {node for node in unknown if neighbours[node] - undecided <= hosts.keys()}
    while above:
        kinds |= dict.fromkeys(above, "switch")
        undecided -= above
        above = {other for node in above for other in neighbours[node]} & undecided
