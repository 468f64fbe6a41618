"""The options by which `isn plan` and `isn submit` are given flows."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from isn_controller.topology.fabric import Fabric
    from isn_tools.plan.traffic import Traffic

MoreLogsArgument = Annotated[
    list[Path] | None, typer.Argument(metavar="[LOG]...", help="Further NCCL logs.")
]
FlowsOption = Annotated[
    list[Path] | None, typer.Option("--flows", help="A CSV file, or an htsim matrix.")
]
NcclLogOption = Annotated[
    list[Path] | None, typer.Option(help="NCCL_DEBUG=INFO output of one job.")
]
MapOption = Annotated[
    list[str] | None, typer.Option("--map", help="A log's host or NIC: OLD=NEW, or a file of them.")
]
NcclUseOption = Annotated[str, typer.Option(help="The log's connections to plan.")]
ALL_USES = "rings,trees,p2p"


def read_traffic(
    fabric: "Fabric", flows: Path | None, logs: list[Path], maps: list[str] | None, uses: str
) -> "Traffic":
    """Return the flows of the file if there is one, and otherwise of the logs."""
    from isn_controller.textfile import read_text
    from isn_tools.plan import csv_flows, htsim
    from isn_tools.plan.nccl_flows import read_nccl

    if not flows:
        return read_nccl(logs, fabric, maps or [], uses.lower().replace(" ", "").split(","))
    read = htsim.read_matrix if htsim.is_matrix(text := read_text(flows)) else csv_flows.read_csv
    return read(flows, text, fabric)
