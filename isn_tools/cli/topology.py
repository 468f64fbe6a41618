"""`isn topology`."""

import gc
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from isn_common.command_line import group_by_task
from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import InputError
from isn_tools.cli import cabling
from isn_tools.cli.console import JsonOption, connect, print_json, warn
from isn_tools.cli.discovering import discover
from isn_tools.cli.importing import import_topology
from isn_tools.cli.terminal import out

if TYPE_CHECKING:
    from isn_controller.topology.summary import Summary

TASKS = {
    "Make a topology file": {
        "import": "isn topology import cables.csv > fabric.yaml",
        "discover": "isn topology discover --routers 10.9.0.11 --snmp snmp.yaml",
        "generate": "isn topology generate --leaves 8 --spines 4 --rate 400Gbps",
    },
    "Check one": {"check": "isn topology check fabric.yaml"},
}

app = typer.Typer(help="Check, make, import and discover topology files.", no_args_is_help=True)
app.command("import")(import_topology)
app.command()(discover)


@app.command()
def check(
    context: typer.Context,
    file: Annotated[str | None, typer.Argument(help="A file, or a shipped fabric's name.")] = None,
    topology: Annotated[str | None, typer.Option(help="The same, as an option.")] = None,
    live: Annotated[
        bool, typer.Option("--cabling", help="Compare the real cabling, as a controller sees it.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Like --cabling, but every link must be confirmed.")
    ] = False,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Validate a topology, and say what it holds. With --cabling, exit 1 if a port is miswired."""
    gc.disable()  # it would only rescan the millions of values in a large topology
    from isn_controller.topology.fabric import Fabric
    from isn_controller.topology.file import load_topology, shipped
    from isn_controller.topology.summary import summarise

    given = context.get_parameter_source("controller")
    live = live or strict or (given is not None and given.name == "COMMANDLINE")
    if not (source := file or topology) and not live:
        raise InputError(f"name a topology file, or one of {', '.join(shipped())}")
    loaded = load_topology(source) if source else None
    summary, verdict = loaded and summarise(Fabric(loaded)), None
    if source and summary and not as_json:
        _describe(source, summary)
    if live:
        verdict = cabling.compare(connect(controller, tls).call("ListNeighbours"), loaded, strict)
    if as_json:
        print_json((asdict(summary) if summary else {}) | ({"cabling": verdict} if live else {}))
    elif verdict:
        cabling.show(verdict)
    if verdict and not verdict["passed"]:
        raise typer.Exit(1)


def _describe(source: str, summary: "Summary") -> None:
    tiers, ratio = " + ".join(map(str, summary.switches_by_tier)), summary.oversubscription
    parts = [
        f"{summary.hosts} hosts, {summary.nics} NICs, {tiers} switches",
        f"{summary.links} links" + (f" ({summary.links_down} down)" if summary.links_down else ""),
        f"oversubscribed {ratio:.3g}:1" if ratio and ratio > 1 + 1e-9 else "not oversubscribed",
    ]
    out.print(f"{source} is valid: {', '.join(parts)}", soft_wrap=True)
    for note in summary.notes:
        out.print(note, soft_wrap=True)
    for warning in summary.warnings:
        warn(warning)


@app.command()
def generate(
    leaves: Annotated[int, typer.Option(help="Leaves in each pod.")] = 2,
    spines: Annotated[int, typer.Option(help="Spines in each pod.")] = 4,
    hosts_per_leaf: int = 4,
    rate: Annotated[str, typer.Option(help="The rate of the hosts' links.")] = "100Gbps",
    uplink_rate: Annotated[str | None, typer.Option(help="Leaf to spine, if not --rate.")] = None,
    core_rate: Annotated[str | None, typer.Option(help="Spine to core, if it differs.")] = None,
    pods: int = 1,
    cores: Annotated[int, typer.Option(help="Third-tier switches, which join the pods.")] = 0,
    rails: Annotated[int, typer.Option(help="NICs a host, each to a leaf of its own rail.")] = 1,
    parallel: Annotated[int, typer.Option(help="Links between each pair of switches.")] = 1,
    fat_tree: Annotated[
        int | None, typer.Option(metavar="K", help="Take the counts from a k-port fat tree.")
    ] = None,
) -> None:
    """Print the topology file of a regular Clos fabric."""
    gc.disable()  # it would only rescan the millions of values in a large topology
    from pydantic import ValidationError

    from isn_controller.topology import clos
    from isn_controller.topology.file import dump_topology
    from isn_controller.topology.schema import explain

    block: dict[str, Any] = {"leaves": leaves, "spines": spines, "hosts_per_leaf": hosts_per_leaf}
    block |= {"rate": rate, "uplink_rate": uplink_rate, "core_rate": core_rate}
    block |= {"pods": pods, "cores": cores, "rails": rails, "parallel": parallel}
    if fat_tree is not None:
        block |= clos.fat_tree(fat_tree)
    try:
        shape = clos.Clos.model_validate(block)
    except ValidationError as error:
        raise InputError("\n".join(map(explain, error.errors()))) from None
    print(dump_topology(shape.build("clos")), end="")


group_by_task(app, TASKS)
