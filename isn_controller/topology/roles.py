"""Which NICs belong to GPUs, where a topology does not say.

Each rule looks at the NICs of one host that the rules before it left, and takes some of them away
from its GPUs. Rules judge by what most hosts have, so that one slow or missing cable changes no
role. Links that are down count as cables.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from statistics import median_low, mode
from typing import NamedTuple

from isn_controller.allocator.graph import Graph
from isn_controller.errors import counted, some
from isn_controller.topology.model import Host, Role, Topology

#: With more ports than this, a host is taken to have two for each GPU, if their names agree.
_USUAL_GPUS = 8
#: Of all the GPUs of a host.
_USUAL_PORTS = (4, 8, 16)


def _words(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)


#: As a word, and not as two hexadecimal digits.
_FE = r"(?<![\d:])fe(?!:|\d+[a-f])"
_ROLE_WORDS: dict[Role, re.Pattern[str]] = {
    "management": _words("mgmt|mgt|management|oob|bmc|ipmi|idrac|ilo"),
    "storage": _words("(storage|stor)(leaf|sw|tor)?|nas|nfs|lustre|weka|ceph"),
    "frontend": _words(f"(front|frontend|{_FE})(leaf|sw|tor)?|inband|login|bastion|headnode"),
}
_GPU_WORD = _words("rail|gpu|backend")
_BOND = re.compile(r"(bond|team)\d")
_BOND_OR_ONBOARD = re.compile(r"(bond|team|eno)\d")
_NUMBER = re.compile(r"\d+")
_PORT_OF_CARD = re.compile(r"(?<=\d)(f\d(np\d)?|np\d|[-_./]?(p|port|plane)\d|[-_]?[ab])$", re.I)


class Roles(NamedTuple):
    #: By NIC.
    roles: list[Role]
    #: By host: the NICs of each of its GPUs.
    gpu_nics: dict[str, list[tuple[int, ...]]]
    notes: list[str]


class _Nic(NamedTuple):
    number: int
    name: str
    stated: Role | None
    #: The rest are of its cable, if it has one.
    rate_bps: float = 0.0
    switch: str = ""
    tier: int = 0
    #: A label that joined switches share.
    network: int = -1


#: NICs that are no GPU's, their role, and the reason.
_Finding = tuple[list[_Nic], Role, str]


@lru_cache(4096)
def role_in_name(name: str) -> Role | None:
    """Return the role that the name of a NIC, switch or host speaks of, if not that of GPUs."""
    if _GPU_WORD.search(name) and not _ROLE_WORDS["frontend"].search(name):
        return None
    return next((role for role, words in _ROLE_WORDS.items() if words.search(name)), None)


def infer_roles(topology: Topology, graph: Graph) -> Roles:
    by_host = _nics_by_host(topology, graph)
    rules = _Rules(by_host)
    roles: list[Role] = [nic.stated or "gpu" for nics in by_host.values() for nic in nics]
    found: dict[tuple[Role, str], list[str]] = defaultdict(list)
    for host in topology.hosts:
        if all(nic.role for nic in host.nics):
            continue
        for nics, role, reason in rules.apply(host, by_host[host.name]):
            for nic in nics:
                if not nic.stated:
                    roles[nic.number] = role
                    found[role, reason].append(f"{host.name}:{nic.name}")
    if "gpu" not in roles:  # then the names meant something else
        roles = [nic.stated or "gpu" for nics in by_host.values() for nic in nics]
        found.clear()
    notes = [
        f"Taken as {role} and not as a GPU's, {reason}: {some(names, 3)}. "
        "If that is wrong, state the NIC's `role`."
        for (role, reason), names in found.items()
    ]

    gpu_nics = {}
    paired = []
    for host in topology.hosts:
        own = [nic for nic in by_host[host.name] if roles[nic.number] == "gpu"]
        gpu_nics[host.name] = _share_out(own, host.inventory.get("gpus"))
        if "gpus" not in host.inventory and len(gpu_nics[host.name]) < len(own):
            paired.append(host.name)
    if paired:
        notes.append(
            f"Ports with names of one card are taken as one GPU's, on "
            f"{counted(len(paired), 'host')}: {some(paired, 3)}. If that is wrong, state `gpus`."
        )
    return Roles(roles, gpu_nics, notes)


def _nics_by_host(topology: Topology, graph: Graph) -> dict[str, list[_Nic]]:
    heads = graph.head.tolist()
    tiers = graph.tier.tolist()
    networks = graph.pod[-1].tolist()
    links = enumerate(graph.nic_link.tolist())
    by_host: dict[str, list[_Nic]] = {}
    for host in topology.hosts:
        own = by_host[host.name] = []
        for nic, (number, link) in zip(host.nics, links, strict=False):
            if link < 0 or heads[link] < 0:
                own.append(_Nic(number, nic.name, nic.role))
                continue
            head = heads[link]
            rate_bps = topology.links[link // 2].rate_bps
            switch = topology.switches[head].name
            own.append(
                _Nic(number, nic.name, nic.role, rate_bps, switch, tiers[head], networks[head])
            )
    return by_host


class _Rules:
    def __init__(self, by_host: dict[str, list[_Nic]]) -> None:
        hosts = list(by_host.values())
        rates = defaultdict(list)
        shapes = defaultdict(list)
        lowest_tiers = Counter[int]()
        self._with_own_hosts = _with_own_hosts(by_host)
        for nics in hosts:
            cabled = [nic for nic in nics if nic.switch]
            ports = Counter(nic.network for nic in cabled)
            lowest_tiers[min((nic.tier for nic in cabled), default=1)] += 1
            for nic in cabled:
                rates[nic.name, len(nics)].append(nic.rate_bps)
                if len(ports) > 1:
                    shapes[nic.network].append((ports[nic.network], nic.rate_bps))
        self._usual_nics = median_low([len(nics) for nics in hosts] or [0])
        self._cabled_names = {name for name, _ in rates}
        #: By a NIC's name, and the number of NICs in its host.
        self._usual_bps = {key: mode(found) for key, found in rates.items()}
        #: By network: the usual number and rate of a host's ports on it.
        self._shape = {network: mode(found) for network, found in shapes.items()}
        self._most_on_leaves = 2 * lowest_tiers[1] > len(hosts)
        self._side_networks = self._find_side_networks(hosts)

    def _find_side_networks(self, hosts: list[list[_Nic]]) -> set[int]:
        """Return the networks that hosts have beside their GPUs'. Rails may be networks too."""
        votes_bps = dict.fromkeys(self._shape, 0.0)
        networks = [{nic.network for nic in nics if nic.switch} for nics in hosts]
        for nics, own in zip(hosts, networks, strict=True):
            if len(own) > 1:
                best = self._likeliest(nics)
                chosen = {nic.network for nic in best}
                weight_bps = sum(nic.rate_bps for nic in best)
                for network in own:
                    votes_bps[network] += weight_bps if network in chosen else -weight_bps
        main = {network for network, vote in votes_bps.items() if vote > 0}
        # One host between two clusters makes neither a front end.
        on_several = [len(own) > 1 for own in networks if own & main]
        return votes_bps.keys() - main if 2 * sum(on_several) >= len(on_several) else set()

    def _likeliest(self, nics: list[_Nic]) -> list[_Nic]:
        """Return the NICs on the networks where a host has the most bandwidth."""
        alike = defaultdict(list)
        for nic in nics:
            if nic.switch and (nic.stated or _named_role(nic) or "gpu") == "gpu":
                alike[self._shape[nic.network]].append(nic)
        best = max(alike.values(), key=_strength, default=[])
        closed = [nic for nic in best if nic.network not in self._with_own_hosts]
        return closed if closed and len(best) not in _USUAL_PORTS else best

    def apply(self, host: Host, nics: list[_Nic]) -> Iterator[_Finding]:
        gpus = host.inventory.get("gpus")
        if gpus == 0:
            return
        left = [nic for nic in nics if nic.stated in (None, "gpu")]
        has_gpus = gpus is not None or any(nic.stated == "gpu" for nic in nics)
        if not has_gpus and (role := role_in_name(host.name)) and len(nics) < 4:
            yield left, role, "by the host's name"
            return
        has_gpus |= bool(_GPU_WORD.search(host.name))
        for finding in self._findings(left, len(nics)):
            taken = [nic for nic in finding[0] if not nic.stated]
            if taken and not (has_gpus and len(taken) == len(left)):
                yield finding
                numbers = {nic.number for nic in taken}
                left[:] = [nic for nic in left if nic.number not in numbers]

    def _findings(self, left: list[_Nic], count: int) -> Iterator[_Finding]:
        """The caller takes each finding's NICs out of `left` before it asks for the next."""
        for role in _ROLE_WORDS:
            named = [nic for nic in left if _named_role(nic) == role]
            yield named, role, "by the name of the NIC or its switch"
        aside = [nic for nic in left if nic.network in self._side_networks]
        yield aside, "frontend", "being on another network than the GPUs"
        if self._most_on_leaves:
            yield [nic for nic in left if nic.tier > 1], "frontend", "being cabled above the leaves"
        if self._usual_nics >= _USUAL_GPUS and count <= 2:
            yield list(left), "frontend", "being in a host with far fewer NICs than most"
        if len(left) < 2:
            return
        if any(nic.switch for nic in left):
            loose = [nic for nic in left if nic.name not in self._cabled_names]
            yield loose, "frontend", "having no cable on any host"
        yield self._slower(left, count), "frontend", "being slower than the host's other NICs"
        odd = _odd_names(tuple(nic.name for nic in left))
        unlike = [nic for nic in left if nic.name in odd]
        yield unlike, "frontend", "being named unlike the host's other NICs"

    def _slower(self, nics: list[_Nic], count: int) -> list[_Nic]:
        rates = {nic: self._usual_bps[nic.name, count] for nic in nics if nic.switch}
        fastest = max(rates.values(), default=0.0)
        slower = [nic for nic, rate in rates.items() if 2 * rate <= fastest]
        if 2 * len(slower) < len(nics):
            return slower
        return [nic for nic in slower if 4 * rates[nic] <= fastest]


def _with_own_hosts(by_host: dict[str, list[_Nic]]) -> set[int]:
    """Return the networks that have a host which is on no other, and not for lack of a cable.

    A host that is named like those on several networks, but for its number, is one of them.
    """
    networks = {host: {nic.network for nic in nics if nic.switch} for host, nics in by_host.items()}
    on_several = {_NUMBER.sub("", host) for host, own in networks.items() if len(own) > 1}
    return {
        network
        for host, own in networks.items()
        if _NUMBER.sub("", host) not in on_several
        for network in own
    }


@lru_cache(256)
def _odd_names(names: tuple[str, ...]) -> set[str]:
    """Return the few names that stand out among a host's NICs."""
    odd = {name for name in names if not _GPU_WORD.search(name)}
    if len(odd) == len(names):
        unusual = _BOND if len(names) in _USUAL_PORTS else _BOND_OR_ONBOARD
        odd = set(filter(unusual.match, names))
    if not 0 < len(odd) < len(names) and len(names) not in _USUAL_PORTS:
        patterns = [_NUMBER.sub("", name) for name in names]
        usual = mode(patterns)
        if patterns.count(usual) in _USUAL_PORTS:
            odd = {name for name, pattern in zip(names, patterns, strict=True) if pattern != usual}
    return odd if 2 * len(odd) <= len(names) else set()


def _named_role(nic: _Nic) -> Role | None:
    if _GPU_WORD.search(nic.name):
        return role_in_name(nic.name)
    return role_in_name(nic.name) or role_in_name(nic.switch)


def _strength(nics: list[_Nic]) -> tuple[bool, float, float]:
    """Of NICs on like networks: how likely they are to be the GPUs'."""
    named = any(_GPU_WORD.search(f"{nic.name} {nic.switch}") for nic in nics)
    return named, sum(nic.rate_bps for nic in nics), nics[0].rate_bps


def _share_out(nics: list[_Nic], gpus: int | None) -> list[tuple[int, ...]]:
    """Give each GPU its NICs: the ports of a card where names show cards, and else in order."""
    if not nics:
        return []
    cards = defaultdict(list)
    for nic in nics:
        cards[_PORT_OF_CARD.sub("", nic.name)].append(nic.number)
    if gpus is None:
        by_card = len(nics) > _USUAL_GPUS or all(map(_GPU_WORD.search, cards))
        gpus = len(cards) if by_card else len(nics)
    if gpus == len(cards):
        return [tuple(ports) for ports in cards.values()]
    numbers = [nic.number for nic in nics]
    starts = [gpu * len(nics) // gpus for gpu in range(gpus)]
    ends = [*starts[1:], len(nics)]
    return [tuple(numbers[a : max(b, a + 1)]) for a, b in zip(starts, ends, strict=False)]
