"""`isn links`."""

from typing import Annotated

import typer
from rich.table import Table

from isn_controller.cli.console import ControllerOption, JsonOption, TlsOption, connect, print_json
from isn_controller.cli.terminal import out
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import counted
from isn_controller.fabric.units import format_rate


def links(
    everything: Annotated[bool, typer.Option("--all", help="Also list healthy links.")] = False,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the links that are out of service or carry unmanaged traffic, and the drains."""
    document = connect(controller, tls).links()
    if as_json:
        print_json(document)
        return
    rows = document["links"]
    up = sum(row["state"] == "up" for row in rows)
    out.print(f"{up:,} of {counted(len(rows), 'link')} in service")
    table = Table("link", "state", "carries, each way", "of which unmanaged", box=None)
    for row in rows:
        if everything or row["state"] != "up" or any(row["unmanaged_bps"]):
            loads = (
                " / ".join(map(format_rate, row[k])) for k in ("measured_bps", "unmanaged_bps")
            )
            table.add_row(" - ".join(row["endpoints"]), row["state"], *loads)
    if table.rows:
        out.print(table)
    if drained := document["drained"]:
        out.print(f"drained: {', '.join(drained)}", soft_wrap=True)
    if disabled := ["all jobs"] * document["all_disabled"] or document["disabled_jobs"]:
        out.print(f"ISN is disabled for {', '.join(disabled)}", soft_wrap=True)
