"""`isn links`."""

from collections import Counter
from typing import Annotated

import typer
from rich.table import Table

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.topology.units import format_rate
from isn_tools.cli.console import JsonOption, connect, print_json, warn
from isn_tools.cli.status import describe_links
from isn_tools.cli.terminal import out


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
    states = Counter(row["state"] for row in rows)
    out.print(describe_links(len(rows), states["up"], states["unknown"]))
    table = Table("link", "state", "carries, each way", "of which unmanaged", box=None)
    for row in rows:
        if everything or row["state"] not in ("up", "unknown") or any(row["unmanaged_bps"]):
            loads = _each_way(row["measured_bps"]), _each_way(row["unmanaged_bps"])
            table.add_row(" - ".join(row["endpoints"]), row["state"], *loads)
    if table.rows:
        out.print(table)
    if drained := document["drained"]:
        out.print(f"drained: {', '.join(drained)}", soft_wrap=True)
    if disabled := ["all jobs"] * document["all_disabled"] or document["disabled_jobs"]:
        out.print(f"ISN is disabled for {', '.join(disabled)}", soft_wrap=True)
    for note in document["notes"]:
        warn(note)


def _each_way(rates_bps: list[float | None]) -> str:
    return " / ".join("unknown" if bps is None else format_rate(bps) for bps in rates_bps)
