"""Cumulus PTM's `topology.dot`: a graph whose edges join `node:port` pairs. Graphviz parses it."""

import os
import re
from tempfile import TemporaryFile
from typing import Any

from isn_controller.errors import InputError
from isn_tools.importers.cabling import Cable
from isn_tools.importers.facts import Facts, Source

_HOSTS = ("host", "server")
#: Enough for 300,000 cables. Graphviz builds the whole graph before they can be counted.
_MOST_CHARACTERS = 16 << 20
#: Graphviz would keep only one of a strict graph's parallel cables.
_STRICT = re.compile(r"^[ \t]*strict\b", re.IGNORECASE | re.MULTILINE)
#: Such an edge stands for all pairs, which could be millions.
_FROM_GROUP = re.compile(r"\}\s*-[->]")


def read(source: Source, facts: Facts) -> None:
    graph = _parse(source)
    for node in graph.nodes_iter():
        function = (node.attr.get("function") or "").lower()
        if function.startswith(("oob", "fake", "internet")) or node.startswith("oob-"):
            facts.ignored.add(facts.node(str(node)))
        elif function:
            facts.kinds[facts.node(str(node))] = "host" if function in _HOSTS else "switch"
    for edge in graph.edges_iter():
        ports = []
        for end, key in zip(edge, ("tailport", "headport"), strict=True):
            node, _, port = str(end).partition(":")  # "leaf1:swp1" is one name to Graphviz
            if not (port := edge.attr.get(key) or port):
                cure = 'an edge needs ports, like "leaf1":"swp1" -- "h1":"eth1"'
                raise InputError(f"{source.path}: {edge[0]:.60} -- {edge[1]:.60}: {cure}")
            ports.append(facts.port(node, port))
        facts.add(Cable(ports[0], ports[1], str(source.path)))


def _parse(source: Source) -> Any:
    from pygraphviz import AGraph, DotError

    if len(source.text) > _MOST_CHARACTERS:
        raise source.error(1, f"larger than the limit of {_MOST_CHARACTERS >> 20} MiB for Graphviz")
    if found := _FROM_GROUP.search(source.text):
        line = source.text.count("\n", 0, found.start()) + 1
        raise source.error(line, "an edge starts at a group; write one for each cable")
    standard_error = os.dup(2)
    with TemporaryFile() as complaints:  # Graphviz tells its errors to standard error alone
        os.dup2(complaints.fileno(), 2)
        try:
            graph = AGraph().from_string(_STRICT.sub("", source.text, count=1))
        except DotError:
            graph = None
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        complaints.seek(0)
        cause = " ".join(complaints.readline(200).decode(errors="replace").split()[1:])
    if graph is None or cause or any(node.startswith("-") for node in graph.nodes_iter()):
        line = int(found[1]) if (found := re.search(r"line (\d+)", cause)) else 1
        cause = cause or "no graph, or a name with a hyphen"
        raise source.error(line, f'cannot read this as Graphviz: {cause}; quote names: "leaf-1"')
    return graph
