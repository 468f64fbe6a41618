"""Cumulus PTM's `topology.dot`: a Graphviz graph whose edges join `node:port` pairs."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from isn_controller.errors import InputError
from isn_controller.textfile import read_text
from isn_controller.topology.lines import split_lines
from isn_controller.topology.model import Port
from isn_tools.importers.cabling import SWITCH_NAME, Cable, Cabling

_ID = r'(?:"(?:[^"\\\n]|\\.)*"|\w(?:[\w./]|-(?![->]))*)'
_NODE = rf"{_ID}(?:\s*:\s*{_ID})?"
_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*"?)|//.*|#.*|/\*(?s:.*?)(?:\*/|\Z)')
_SKIPPED = re.compile(
    rf"[\s;,{{}}]+|(?:strict\s+)?(?:di|sub)?graph\b\s*(?:{_ID}\s*)?\{{|{_ID}\s*=\s*{_ID}",
    re.IGNORECASE,
)
_STATEMENT = re.compile(rf'({_NODE}(?:\s*-[->]\s*{_NODE})*)(?:\s*\[((?:"[^"]*"|[^\]"])*)\])?')
_FUNCTION = re.compile(r'\bfunction\s*=\s*"?([\w-]+)')
_SWITCH_PORT = re.compile(r"swp|Ethernet")


def read(path: Path) -> Cabling:
    cabling, functions = Cabling(), {}
    for line, nodes, attributes in _statements(path):
        if len(nodes) == 1 and (function := _FUNCTION.search(attributes)):
            functions[nodes[0].node] = function[1]
        for a, b in pairwise(nodes):
            if not a.name or not b.name:
                raise InputError(
                    f'{path}:{line}: an edge needs ports, like "leaf1":"swp1" -- "h1":"eth1"'
                )
            try:
                cabling.add(Cable(a, b, line))
            except InputError as error:
                raise InputError(f"{path}:{line}: {error}") from None
    ports = [port for cable in cabling.cables for port in cable[:2]]
    switches = {p.node for p in ports if _SWITCH_PORT.match(p.name) or SWITCH_NAME.search(p.node)}
    for node in {port.node for port in ports}:
        role = functions.get(node, "switch" if node in switches else "host")
        if role.startswith(("oob", "fake", "internet")) or node.startswith("oob-"):
            cabling.ignored.add(node)
        elif role in ("host", "server"):
            cabling.hosts.add(node)
    return cabling


def _statements(path: Path) -> Iterator[tuple[int, list[Port], str]]:
    """Yield the line, the nodes and the attributes of each node or edge statement."""
    text = "\n".join(split_lines(path, read_text(path)))
    text = _COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n"), text)
    position, line = 0, 1
    while position < len(text):
        if not (match := _SKIPPED.match(text, position)):
            if not (match := _STATEMENT.match(text, position)):
                rest = text[position : position + 40].splitlines()[0]
                raise InputError(f"{path}:{line}: cannot read this as Graphviz: {rest!r}")
            names = (
                ":".join(i.strip('" ') for i in re.findall(_ID, n))
                for n in re.findall(_NODE, match[1])
            )
            yield (
                line,
                [Port(*map(str.strip, name.partition(":")[::2])) for name in names],
                match[2] or "",
            )
        position, line = match.end(), line + match[0].count("\n")
