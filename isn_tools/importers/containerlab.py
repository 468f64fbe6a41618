"""containerlab's `.clab.yml` files."""

import re
from typing import Any

from isn_controller.errors import InputError
from isn_controller.topology import located_yaml
from isn_tools.importers.cabling import Cable
from isn_tools.importers.facts import Facts, Source, listed, under

#: Containers of these kinds may be anything, so their wiring decides.
_GENERAL_KINDS = ("linux", "ext-container", "generic_vm", "k8s-kind", "host")
_ROUTER_IMAGE = re.compile(r"frr|bird|sonic|cumulus|vyos")
_LONGEST_IMAGE = 512
_OUTSIDE = ("host", "mgmt-net", "macvlan")


def read(source: Source, facts: Facts) -> None:
    topology = under(located_yaml.load(source.path, fold_keys=False), "topology")
    nodes = topology.get("nodes")
    links = topology.get("links")
    if not isinstance(nodes, located_yaml.Mapping) or not isinstance(links, located_yaml.Items):
        raise source.error(1, "a containerlab file needs topology.nodes and topology.links")
    for name in nodes.lines:
        own = under(nodes, name)
        layers = [own, under(topology, "groups", own.get("group")), under(topology, "defaults")]
        kind = _setting("kind", layers) or "linux"
        image = _setting("image", [*layers, under(topology, "kinds", kind)])
        if kind == "ovs-bridge" or "openvswitch" in image:
            facts.bridges.add(facts.node(name))
            facts.kinds[facts.node(name)] = "switch"
        elif kind not in _GENERAL_KINDS or _ROUTER_IMAGE.search(image):
            facts.kinds[facts.node(name)] = "switch"
    for link, line in zip(links, links.lines, strict=True):
        try:
            ends = _ends(under(link))
            for node, _, _ in ends:
                if node not in nodes.lines and node not in _OUTSIDE:
                    raise InputError(f"unknown node {node!r}")
            if not ends or any(node not in nodes.lines for node, _, _ in ends):
                facts.note("left out, as they lead out of the lab", f"line {line}")
                continue
            a, b = (facts.port(node, name) for node, name, _ in ends)
            facts.add(Cable(a, b, str(source.path), line))
            for port, (_, _, address) in zip((a, b), ends, strict=True):
                if address:
                    facts.set_address(port, str(address))
        except InputError as error:
            raise source.error(line, error) from None


def _setting(key: str, layers: list[dict[str, Any]]) -> str:
    """Return a node's kind or image from the first layer that gives it."""
    value = next((layer[key] for layer in layers if key in layer), "")
    return value[:_LONGEST_IMAGE].lower() if isinstance(value, str) else ""


def _ends(link: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """Return the node, port and address of a link's two ends, or none if it has one end only."""
    if "endpoint" in link:
        return []
    entries = link.get("endpoints")
    if not isinstance(entries, list) or len(entries) != 2:
        raise InputError("a link needs two endpoints")
    ends = []
    for entry, address in zip(entries, [*listed(link.get("ipv4")), None, None], strict=False):
        if isinstance(entry, dict):
            address = entry.get("ipv4")
            entry = f"{entry.get('node')!s:.300}:{entry.get('interface', '')!s:.300}"
        node, _, port = str(entry).partition(":")
        if not port.strip():
            raise InputError(f'endpoint {entry!r:.60} needs a port, like "leaf1:e1-1"')
        ends.append((node.strip(), port, address))
    return ends
