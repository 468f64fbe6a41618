"""containerlab's `.clab.yml` files."""

import re
from pathlib import Path
from typing import Any

from isn_controller.errors import InputError, shortened
from isn_controller.topology import located_yaml
from isn_controller.topology.model import Port
from isn_controller.topology.schema import address
from isn_tools.importers.cabling import SWITCH_NAME, Cable, Cabling

_ROUTER_IMAGE = re.compile(r"frr|bird|sonic|cumulus|openvswitch|vyos", re.IGNORECASE)
_LONGEST_IMAGE = 512
_OUTSIDE = ("host", "mgmt-net", "macvlan")


def _under(value: Any, *keys: Any) -> dict[str, Any]:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) and isinstance(key, str) else None
    return value if isinstance(value, dict) else {}


def _setting(key: str, layers: tuple[dict[str, Any], ...]) -> str:
    """Return a node's kind or image from the first layer that gives it."""
    value = next((layer[key] for layer in layers if key in layer), "")
    return value[:_LONGEST_IMAGE] if isinstance(value, str) else ""


def read(path: Path) -> Cabling:
    document = located_yaml.load(path, fold_keys=False)
    topology, cabling = _under(document, "topology"), Cabling()
    nodes, links = _under(topology, "nodes"), topology.get("links")
    if not isinstance(nodes, located_yaml.Mapping) or not isinstance(links, located_yaml.Items):
        raise InputError(f"{path}:1: a containerlab file needs topology.nodes and topology.links")
    for name in nodes.lines:
        own = _under(nodes, name)
        layers = (own, _under(topology, "groups", own.get("group")), _under(topology, "defaults"))
        kind = _setting("kind", layers) or "linux"
        image = _setting("image", (*layers, _under(topology, "kinds", kind)))
        is_router = _ROUTER_IMAGE.search(image) or SWITCH_NAME.search(name)
        if kind.lower() in ("linux", "ext-container", "generic_vm") and not is_router:
            cabling.hosts.add(name)
    known = {*nodes.lines, *_OUTSIDE}
    outside = 0
    for link, line in zip(links, links.lines, strict=True):
        try:
            ends = _ends(link, cabling)
            if unknown := [end.node for end in ends if end.node not in known]:
                raise InputError(f"unknown node {unknown[0]!r}")
            if ends and all(end.node in nodes.lines for end in ends):
                cabling.add(Cable(ends[0], ends[1], line))
            else:
                outside += 1
        except InputError as error:
            raise InputError(f"{path}:{line}: {shortened(error)}") from None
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
