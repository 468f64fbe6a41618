"""`isn topology import`."""

import gc
import re
from enum import Enum
from ipaddress import IPv4Network
from typing import TYPE_CHECKING, Annotated

import typer

from isn_controller.errors import InputError, some
from isn_controller.topology.units import parse_rate
from isn_tools.cli.console import warn
from isn_tools.cli.terminal import err

if TYPE_CHECKING:
    from isn_controller.topology.model import Topology
    from isn_tools.importers.cabling import Choices

SubnetOption = Annotated[str, typer.Option(help="Where missing addresses come from.")]
HostsOption = Annotated[str | None, typer.Option(metavar="REGEX", help="The nodes that are hosts.")]
IgnoreOption = Annotated[str | None, typer.Option(metavar="REGEX", help="The nodes to leave out.")]
_NO_HOSTS = (
    "the files show no host, and other commands need some; import the hosts' cables with these "
    "files, or name the hosts with --hosts"
)


class Format(str, Enum):
    TABLE = "table"
    CONFIG_DB = "config-db"
    SONIC_LLDP = "sonic-lldp"
    LLDPCTL = "lldpctl"
    IP = "ip"
    SLURM = "slurm"
    CONTAINERLAB = "containerlab"
    PTM = "ptm"
    NS3 = "ns3"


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
    dpids: bool | None,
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

    warnings = fabric_warnings(Fabric(topology)) if topology.hosts else [_NO_HOSTS]
    comments = "".join(f"# {label.title()}: {' '.join(note.split())}\n" for note in notes)
    print(comments + dump_topology(topology), end="")
    for note in notes:
        err.print(f"{label}: {note}", soft_wrap=True)
    for warning in warnings:
        warn(warning)


def import_topology(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="NODE=FILE says whose LLDP or addresses it holds."),
    ],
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
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="In each GPU host. Default: one for each GPU NIC."),
    ] = None,
    dpids: Annotated[
        bool | None,
        typer.Option(help="Number all switches or none. Default: those that are not routers."),
    ] = None,
) -> None:
    """Print one topology from cabling tables, LLDP, SONiC, Slurm, containerlab, PTM or ns-3."""
    gc.disable()  # it would only rescan the millions of values in a large topology
    from isn_tools.importers.assembly import assemble
    from isn_tools.importers.formats import read_files

    choices = read_choices(subnet, rate, uplink_rate, hosts, ignore, dpids)
    facts = read_files(files, kind.value if kind else None)
    print_topology(*assemble(some(files, 3), facts, choices, gpus), "assumed")
