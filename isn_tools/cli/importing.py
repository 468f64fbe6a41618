"""`isn topology import`."""

import re
from enum import Enum
from ipaddress import IPv4Network
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from isn_controller.errors import InputError
from isn_controller.textfile import read_text
from isn_controller.topology.units import parse_rate
from isn_tools.cli.console import warn
from isn_tools.cli.terminal import err

if TYPE_CHECKING:
    from isn_controller.topology.model import Topology
    from isn_tools.importers.cabling import Choices

SubnetOption = Annotated[str, typer.Option(help="Where missing addresses come from.")]
HostsOption = Annotated[str | None, typer.Option(metavar="REGEX", help="The nodes that are hosts.")]
IgnoreOption = Annotated[str | None, typer.Option(metavar="REGEX", help="The nodes to leave out.")]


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


def read_choices(
    subnet: str,
    rate: str | None,
    uplink_rate: str | None,
    hosts: str | None,
    ignore: str | None,
    dpids: bool,
) -> "Choices":
    from isn_tools.importers.cabling import Choices

    try:
        network = IPv4Network(subnet, strict=False)
    except ValueError:
        raise InputError(f"--subnet {subnet!r} must be like 10.0.0.0/8") from None
    rates = [parse_rate(text) if text else None for text in (rate, uplink_rate)]
    return Choices(
        network, rates[0], rates[1], _pattern("--hosts", hosts), _pattern("--ignore", ignore), dpids
    )


def print_topology(topology: "Topology", notes: list[str], label: str) -> None:
    """Print the file, with each note as a comment in it and on standard error."""
    from isn_controller.topology.fabric import Fabric
    from isn_controller.topology.file import dump_topology
    from isn_controller.topology.summary import fabric_warnings

    warnings = fabric_warnings(Fabric(topology))
    comments = "".join(f"# {label.title()}: {' '.join(note.split())}\n" for note in notes)
    print(comments + dump_topology(topology), end="")
    for note in notes:
        err.print(f"{label}: {note}", soft_wrap=True)
    for warning in warnings:
        warn(warning)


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
    subnet: SubnetOption = "10.0.0.0/8",
    hosts: HostsOption = None,
    ignore: IgnoreOption = None,
    dpids: Annotated[
        bool, typer.Option(help="Number the switches, so that ISN may program them.")
    ] = True,
) -> None:
    """Print the topology of a containerlab, Cumulus PTM or ns-3 (HPCC, SimAI, ASTRA-sim) file."""
    from isn_tools.importers import containerlab, ns3, ptm
    from isn_tools.importers.cabling import complete

    choices = read_choices(subnet, rate, uplink_rate, hosts, ignore, dpids)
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
    print_topology(*complete(file, read(file), choices), "assumed")
