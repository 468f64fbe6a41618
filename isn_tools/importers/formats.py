"""Telling files' formats from their content, and reading them in an order that suits them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from isn_controller.errors import InputError
from isn_controller.textfile import read_text
from isn_tools.importers import (
    cable_table,
    config_db,
    containerlab,
    ip_address,
    lldp,
    ns3,
    ptm,
    slurm,
)
from isn_tools.importers.facts import Facts, Source

#: In the order of reading. Names are spelt as in the first, and LLDP needs hosts' MAC addresses.
READERS: dict[str, Callable[[Source, Facts], None]] = {
    "table": cable_table.read,
    "containerlab": containerlab.read,
    "ptm": ptm.read,
    "ns3": ns3.read,
    "ip": ip_address.read,
    "lldpctl": lldp.read_lldpctl,
    "sonic-lldp": lldp.read_sonic_table,
    "config-db": config_db.read,
    "slurm": slurm.read,
}
_SIGNS = {
    "lldpctl": r'\A\s*\{\s*"lldp"\s*:',
    "ip": r'\A\s*\[[\s{},]*"(ifindex|ifname|addr_info)"',
    "config-db": r'\A\s*\{(?s:.*)"(DEVICE_METADATA|DEVICE_NEIGHBOR|PORT)"\s*:',
    "containerlab": r"^topology[ \t]*:",
    "ptm": r"(?i)^[ \t]*(strict[ \t]+)?(di)?graph\b[^\n,;]{0,200}(\{|$)",
    "sonic-lldp": r"(?i)^[ \t]*LocalPort[ \t]+RemoteDevice\s",
    "slurm": r"(?i)^[ \t]*(Switch|Block)Name[ \t]*=",
    "ns3": r"\A([ \t]*(#.*)?\n)*[ \t]*\d+[ \t]+\d+[ \t]+\d+",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
#: How pdsh and clush start each line.
_LABEL = re.compile(r"([\w.-]{1,253}):(?: |$)")


def read_files(arguments: list[str], stated_format: str | None = None) -> Facts:
    """An argument is a file, or NODE=FILE."""
    by_format = defaultdict(list)
    for argument in arguments:
        for source in _sources(argument):
            by_format[stated_format or _format_of(source)].append(source)
    facts = Facts()
    for name, read in READERS.items():
        for source in by_format[name]:
            read(source, facts)
            facts.next_file()
    return facts


def _sources(argument: str) -> Iterator[Source]:
    node, _, file = argument.partition("=")
    if not file or "/" in node or Path(argument).exists():
        node, file = "", argument
    path = Path(file)
    text = _COLOUR.sub("", read_text(path)).replace("\xa0", " ")
    text = re.sub(r"\r\n?", "\n", text)
    by_node: dict[str, list[str]] = defaultdict(list)
    for line in filter(str.strip, text.splitlines() if _LABEL.match(text) else []):
        if not (label := _LABEL.match(line)):
            by_node.clear()
            break
        by_node[label[1]].append(line[label.end() :])
    if not by_node or "topology" in by_node:
        yield Source(path, text, node)
        return
    for node, lines in by_node.items():
        yield Source(path, "\n".join(lines), node)


def _format_of(source: Source) -> str:
    for name, sign in _SIGNS.items():
        if re.search(sign, source.text, re.MULTILINE):
            return name
    if cable_table.find(source):
        return "table"
    raise InputError(
        f"{source.path}:1: not a format that can be imported. A cabling table needs columns like "
        f"device_a, port_a, device_b and port_b; or give --format: {', '.join(READERS)}"
    )
