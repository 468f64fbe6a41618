"""`isn topology import`."""

import re
from enum import Enum
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated

import typer

from isn_controller.cli.console import err, warn
from isn_controller.errors import InputError
from isn_controller.fabric.units import parse_rate
from isn_controller.textfile import read_text


class Format(str, Enum):
    CONTAINERLAB = "containerlab"
    PTM = "ptm"
    NS3 = "ns3"


_SIGNS = {
    Format.CONTAINERLAB: r"^topology\s*:",
    Format.PTM: r"(?i:^[ \t]*(strict\s+)?(di)?graph\b)",
    Format.NS3: r"\A(\s*#.*\n)*\s*\d+[ \t]+\d+[ \t]+\d+",
}


def _pattern(flag: str, text: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(text) if text else None
    except re.error as error:
        raise InputError(f"{flag} {text!r} is not a regular expression: {error}") from None


def import_topology(
    file: Path,
    kind: Annotated[
        Format | None, typer.Option("--format", help="If the content does not show it.")
    ] = None,
    rate: Annotated[
        str | None, typer.Option(help="Of hosts' links. Default: the file's, or 100Gbps.")
    ] = None,
    uplink_rate: Annotated[
        str | None, typer.Option(help="Of links between switches. Default: the file's, or --rate.")
    ] = None,
    subnet: Annotated[str, typer.Option(help="Where missing addresses come from.")] = "10.0.0.0/8",
    hosts: Annotated[
        str | None, typer.Option(metavar="REGEX", help="The nodes that are hosts.")
    ] = None,
    ignore: Annotated[
        str | None, typer.Option(metavar="REGEX", help="The nodes to leave out.")
    ] = None,
    dpids: Annotated[
        bool, typer.Option(help="Number the switches, so that ISN may program them.")
    ] = True,
) -> None:
    """Print the topology of a containerlab, Cumulus PTM or ns-3 (HPCC, SimAI, ASTRA-sim) file."""
    from isn_controller.fabric.fabric import Fabric
    from isn_controller.fabric.file import dump_topology
    from isn_controller.fabric.importers import containerlab, ns3, ptm
    from isn_controller.fabric.importers.cabling import Choices, complete
    from isn_controller.fabric.summary import fabric_warnings

    try:
        network = IPv4Network(subnet, strict=False)
    except ValueError:
        raise InputError(f"--subnet {subnet!r} must be like 10.0.0.0/8") from None
    rates = [parse_rate(text) if text else None for text in (rate, uplink_rate)]
    choices = Choices(
        network, rates[0], rates[1], _pattern("--hosts", hosts), _pattern("--ignore", ignore), dpids
    )
    if kind is None:
        start = read_text(file)[:100_000]
        kind = next((k for k, sign in _SIGNS.items() if re.search(sign, start, re.MULTILINE)), None)
    if kind is None:
        raise InputError(
            f"{file}:1: not a containerlab, PTM or ns-3 topology; if it is one, give --format"
        )
    read = {Format.CONTAINERLAB: containerlab.read, Format.PTM: ptm.read, Format.NS3: ns3.read}[
        kind
    ]
    topology, notes = complete(file, read(file), choices)
    warnings = fabric_warnings(Fabric(topology))
    print(
        "".join(f"# Assumed: {' '.join(note.split())}\n" for note in notes)
        + dump_topology(topology),
        end="",
    )
    for note in notes:
        err.print(f"assumed: {note}", soft_wrap=True)
    for warning in warnings:
        warn(warning)
