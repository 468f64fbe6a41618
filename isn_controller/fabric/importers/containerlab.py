"""containerlab's `.clab.yml` files."""

import re
from pathlib import Path
from typing import Any

from isn_controller.errors import InputError
from isn_controller.fabric import located_yaml
from isn_controller.fabric.importers.cabling import SWITCH_NAME, Cable, Cabling
from isn_controller.fabric.schema import address
from isn_controller.fabric.topology import Port

_ROUTER_IMAGE = re.compile(r"frr|bird|sonic|cumulus|openvswitch|vyos", re.IGNORECASE)
_OUTSIDE = ("host", "mgmt-net", "macvlan")


def _under(value: Any, *keys: Any) -> dict[str, Any]:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) and isinstance(key, str) else None
    return value if isinstance(value, dict) else {}


def read(path: Path) -> Cabling:
    document = located_yaml.load(path, fold_keys=False)
    topology, cabling = _under(document, "topology"), Cabling()
    nodes, links = _under(topology, "nodes"), topology.get("links")
    if not isinstance(nodes, located_yaml.Mapping) or not isinstance(links, located_yaml.Items):
        raise InputError(f"{path}:1: a containerlab file needs topology.nodes and topology.links")
    for name in nodes.lines:
        own = _under(nodes, name)
        node = _under(topology, "defaults") | _under(topology, "groups", own.get("group")) | own
        image = (_under(topology, "kinds", node.get("kind")) | node).get("image")
        is_router = _ROUTER_IMAGE.search(str(image)) or SWITCH_NAME.search(name)
        if node.get("kind", "linux") in ("linux", "ext-container", "generic_vm") and not is_router:
            cabling.hosts.add(name)
    outside = 0
    for link, line in zip(links, links.lines, strict=True):
        try:
            ends = _ends(link, cabling)
            if unknown := [end.node for end in ends if end.node not in (*nodes.lines, *_OUTSIDE)]:
                raise InputError(f"unknown node {unknown[0]!r}")
        except InputError as error:
            raise InputError(f"{path}:{line}: {error}") from None
        if ends and all(end.node in nodes.lines for end in ends):
            cabling.cables.append(Cable(ends[0], ends[1], line))
        else:
            outside += 1
    if outside:
        cabling.notes.append(f"{outside} links that lead out of the lab were left out")
    return cabling


def _ends(link: Any, cabling: Cabling) -> list[Port]:
    """Return a link's two ports, or none if it has one end only, and note their addresses."""
    link = _under(link)
    if "endpoint" in link:
        return []
    entries, ends = link.get("endpoints"), []
    if not isinstance(entries, list) or len(entries) != 2:
        raise InputError("a link needs two endpoints")
    brief = link["ipv4"] if isinstance(link.get("ipv4"), list) else []
    for entry, stated in zip(entries, [*brief, None, None], strict=False):
        if isinstance(entry, dict):
            stated, entry = entry.get("ipv4"), f"{entry.get('node')}:{entry.get('interface', '')}"
        node, _, port = str(entry).partition(":")
        ends.append(Port(node.strip(), port.strip()))
        if stated:
            cabling.addresses[ends[-1]] = address(str(stated))
    return ends
