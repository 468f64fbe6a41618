"""Slurm's `topology.conf`, of switches or of blocks, and what `scontrol show topology` prints."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from isn_controller.allocator.graph import MAX_TIERS
from isn_controller.errors import InputError, some
from isn_controller.topology.lines import split_lines
from isn_controller.topology.model import Port
from isn_tools.hostlists import MAX_HOSTS, expand
from isn_tools.importers.cabling import Cable
from isn_tools.importers.facts import Facts, Source

_SETTING = re.compile(r'\b(\w{1,40})\s*=\s*("[^"]*"|\S*)')
_OVER_BLOCKS = "blocks"


def read(source: Source, facts: Facts) -> None:
    hosts: dict[str, list[str]] = {}
    children: dict[str, list[str]] = {}
    lines: dict[str, int] = {}
    left = MAX_HOSTS
    for line, settings in _entries(source):
        if not (written := settings.get("switchname") or settings.get("blockname")):
            if "nodes" in settings or "switches" in settings:
                raise source.error(line, "SwitchName is missing")
            continue
        name = facts.node(written)
        if name in lines:
            raise source.error(line, f"{name} repeats line {lines[name]}; keep one")
        lines[name] = line
        # `scontrol` lists all the nodes under an upper switch too.
        key = "switches" if settings.get("switches") else "nodes"
        try:
            names = expand(settings.get(key, ""), left)
        except InputError as error:
            raise source.error(line, error) from None
        left -= len(names)
        below = children if key == "switches" else hosts
        below[name] = list(dict.fromkeys(map(facts.node, names)))
        if "blockname" in settings:
            children.setdefault(_OVER_BLOCKS, []).append(name)
    for name, own in children.items():
        if unknown := [child for child in own if child not in lines]:
            raise source.error(lines[name], f"no line gives the switch {some(unknown)}")

    for own in hosts.values():
        facts.kinds |= dict.fromkeys(own, "host")
    if facts.cables or facts.heard:
        facts.note("other files give the cables, so Slurm's only says which nodes are hosts")
        return
    facts.note(
        "Slurm's file shows no cables, so each node has one link to each switch above it; "
        "that does for `isn place`, and `isn plan` needs the real ones"
    )
    _add_cables(source, hosts, children, facts)


def _entries(source: Source) -> Iterator[tuple[int, dict[str, str]]]:
    text = ""
    for number, line in enumerate(split_lines(source.path, source.text), 1):
        text += line.partition("#")[0].rstrip()
        if text.endswith("\\"):
            text = text[:-1]
            continue
        if text.lower().split()[:1] == ["include"]:
            raise source.error(number, "Include is not followed; import `scontrol show topology`")
        settings = {key.lower(): value.strip('"') for key, value in _SETTING.findall(text)}
        yield number, {key: value for key, value in settings.items() if value != "(null)"}
        text = ""


def _add_cables(
    source: Source, hosts: dict[str, list[str]], children: dict[str, list[str]], facts: Facts
) -> None:
    used = Counter[str]()
    addressed = defaultdict(list)
    for port in facts.addresses:
        addressed[port.node].append(port)

    def switch_port(name: str) -> Port:
        facts.kinds[name] = "switch"
        used[name] += 1
        return Port(name, str(used[name]))

    for leaf, own in hosts.items():
        for host in own:
            nic = Port(host, f"nic{used[host]}")
            if not used[host] and len(addressed[host]) == 1:
                nic = addressed[host][0]
            used[host] += 1
            facts.add(Cable(nic, switch_port(leaf), str(source.path)))
    tiers: dict[str, int] = {}
    try:
        upwards = list(TopologicalSorter(children).static_order())
    except CycleError as error:
        raise source.error(1, f"switches are under each other: {some(error.args[1])}") from None
    for name in upwards:
        tiers[name] = 1 + max((tiers[child] for child in children.get(name, [])), default=0)
        if tiers[name] > MAX_TIERS:
            raise source.error(1, f"{name} makes more than {MAX_TIERS} tiers, which is the limit")
        for child in children.get(name, []):
            lower = child
            for tier in range(tiers[child] + 1, tiers[name]):
                filler = f"{child}-{name}-{tier}"
                facts.note("switches were added where a link skips a tier", filler)
                facts.add(Cable(switch_port(lower), switch_port(filler), str(source.path)))
                lower = filler
            facts.add(Cable(switch_port(lower), switch_port(name), str(source.path)))
