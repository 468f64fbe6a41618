"""One list of cables from files that repeat, abbreviate and contradict one another."""

import re
from collections import defaultdict

from isn_controller.topology.model import Port
from isn_tools.importers.cabling import Cable, natural
from isn_tools.importers.facts import Facts
from isn_tools.importers.kinds import SWITCH_PORT

POINT_TO_POINT_BITS = (30, 31)
_NO_DATA_PORT = re.compile(
    r"(?i)(mgmt|management|ma|me|fxp|bmc|ipmi|i?drac|ilo|console|con|tty[a-z]*|psu?|pwr|power"
    r"|outlet)([-_/]?(port|eth))?[-_/\d]*"
)


def merged_cables(facts: Facts) -> list[Cable]:
    """What a node heard counts before what a table plans, and an earlier file before a later."""
    stated = [_resolved(cable, facts) for cable in facts.cables]
    heard = [_resolved(cable, facts) for cable in facts.heard]
    stated_at = {port: cable for cable in stated for port in cable[:2]}
    heard = [_as_stated(cable, stated_at) for cable in _paired(heard, facts)]

    cables = []
    used: dict[Port, Cable] = {}
    for i, cable in enumerate([*heard, *stated]):
        other = used.get(cable.a) or used.get(cable.b)
        if other and {other.a, other.b} == {cable.a, cable.b}:
            continue
        # A table that contradicts itself is refused later, with both lines.
        if other and (i < len(heard) or other.source != cable.source):
            example = f"{cable.a}–{cable.b} ({other.source} has {other.a}–{other.b})"
            facts.note("left out, since another cable is on their ports", example)
            continue
        used[cable.a] = used[cable.b] = cable
        cables.append(cable)
    if cables and all(cable.planned for cable in cables):
        facts.note("all cables are only planned, and were taken to be up")
    else:
        cables = [cable._replace(down=True) if cable.planned else cable for cable in cables]
    cables += _by_subnet(facts, set(used))
    return [_with_state(cable, facts) for cable in _for_data(cables, facts)]


def _resolved(cable: Cable, facts: Facts) -> Cable:
    if cable.a not in facts.aliases and cable.b not in facts.aliases:
        return cable
    a, b = (facts.aliases.get(port, port) for port in cable[:2])
    return cable._replace(a=a, b=b)


def _paired(heard: list[Cable], facts: Facts) -> list[Cable]:
    """Two nodes that know each other's ports by other names would count each cable twice."""
    own_ports = {cable.a for cable in heard}
    named_ports = {cable.b for cable in heard}
    unmatched: dict[tuple[str, str], dict[Port, Cable]] = defaultdict(dict)
    for cable in heard:
        if cable.b not in own_ports and cable.a not in named_ports:
            unmatched[cable.a.node, cable.b.node].setdefault(cable.a, cable)
    far_end = {}
    for (a, b), cables in unmatched.items():
        if a < b and (b, a) in unmatched:
            forth = sorted(cables, key=lambda port: natural(port.name))
            back = sorted(unmatched[b, a].values(), key=lambda cable: natural(cable.b.name))
            for port, cable in zip(forth, back, strict=False):
                far_end[port] = cable.a
                far_end[cable.a] = port
            facts.note("ports known by two names were paired in order, between", f"{a} and {b}")
    # Where only one of the two has the other's name right, that one counts.
    for cable in heard:
        if cable.b in own_ports:
            far_end.setdefault(cable.b, cable.a)
    renamed = []
    for cable in heard:
        far = far_end.get(cable.a, cable.b)
        same_node = far.node == cable.b.node and cable.b not in own_ports
        renamed.append(cable._replace(b=far) if same_node else cable)
    return renamed


def _as_stated(heard: Cable, stated_at: dict[Port, Cable]) -> Cable:
    """Return a table's cable, if it is this one. It may have a rate, and a better port name."""
    cable = stated_at.get(heard.a) or stated_at.get(heard.b)
    if not cable:
        return heard
    if heard.a in stated_at:
        far = cable.b if cable.a == heard.a else cable.a
        if far == heard.b or (far.node == heard.b.node and heard.b not in stated_at):
            return cable._replace(planned=False)
    return heard._replace(rate_bps=cable.rate_bps)


def _by_subnet(facts: Facts, used: set[Port]) -> list[Cable]:
    """Return cables between the free ports that have the two addresses of one small subnet."""
    subnets = defaultdict(list)
    for port, address in facts.addresses.items():
        if address.network.prefixlen in POINT_TO_POINT_BITS:
            subnets[address.network].append(port)
    in_bonds = {port for ports in facts.members.values() for port in ports}
    cables = []
    for ports in subnets.values():
        ends = [port for port in ports if port not in in_bonds]
        if len(ends) != 2 or facts.addresses[ends[0]] == facts.addresses[ends[1]]:
            continue
        near, far = (facts.members.get(end, [end]) for end in ends)
        if used.isdisjoint([*near, *far]):
            for a, b in zip(near, far, strict=False):
                cables.append(Cable(a, b, "addresses"))
                facts.note("taken as cabled, since they share a /30 or /31", f"{a}–{b}")
    return cables


def _for_data(cables: list[Cable], facts: Facts) -> list[Cable]:
    """SONiC and Cumulus Linux are managed by eth0, and give their other ports other names."""
    switches = {port.node for c in cables for port in c[:2] if SWITCH_PORT.match(port.name)}

    def is_for_data(port: Port) -> bool:
        if port.name == "eth0":
            return port.node not in switches
        return not _NO_DATA_PORT.fullmatch(port.name)

    kept = []
    for cable in cables:
        ignored = cable.a.node in facts.ignored or cable.b.node in facts.ignored
        if ignored or (is_for_data(cable.a) and is_for_data(cable.b)):
            kept.append(cable)
        else:
            facts.note("left out, as management, console or power cables", f"{cable.a}–{cable.b}")
    return kept


def _with_state(cable: Cable, facts: Facts) -> Cable:
    if facts.rates_bps:
        rates = [facts.rates_bps[port] for port in cable[:2] if port in facts.rates_bps]
        cable = cable._replace(rate_bps=min(rates, default=cable.rate_bps))
    if cable.a in facts.down or cable.b in facts.down:
        return cable._replace(down=True)
    return cable
