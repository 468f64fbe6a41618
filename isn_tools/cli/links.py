"""`isn links`."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated

import typer
from rich.table import Table

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import rounded
from isn_controller.topology.units import format_rate
from isn_tools.cli.console import JsonOption, connect, print_json, warn
from isn_tools.cli.status import describe_links
from isn_tools.cli.terminal import out

_COUNTS = {"errors_per_second": "errors/s", "discards_per_second": "discards/s"}


def links(
    everything: Annotated[bool, typer.Option("--all", help="Also list healthy links.")] = False,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the links that are out of service, faulty or carry unmanaged traffic, and the drains."""
    document = connect(controller, tls).links()
    if as_json:
        print_json(document)
        return
    rows = document["links"]
    states = Counter(row["state"] for row in rows)
    out.print(describe_links(len(rows), states["up"], states["unknown"]))
    counted = [key for key in _COUNTS if any(rate is not None for r in rows for rate in r[key])]
    table = Table("link", "state", "carries, each way", "of which unmanaged", box=None)
    for key in counted:
        table.add_column(_COUNTS[key])
    for row in rows:
        is_amiss = any(row["unmanaged_bps"]) or any(any(row[key]) for key in counted)
        if everything or is_amiss or row["state"] not in ("up", "unknown"):
            cells = [_each_way(row[key], format_rate) for key in ("measured_bps", "unmanaged_bps")]
            cells += [_each_way(row[key], rounded) for key in counted]
            table.add_row(" - ".join(row["endpoints"]), row["state"], *cells)
    if table.rows:
        out.print(table)
    if drained := document["drained"]:
        out.print(f"drained: {', '.join(drained)}", soft_wrap=True)
    if disabled := ["all jobs"] * document["all_disabled"] or document["disabled_jobs"]:
        out.print(f"ISN is disabled for {', '.join(disabled)}", soft_wrap=True)
    for note in document["notes"]:
        warn(note)


def _each_way(rates: list[float | None], spell: Callable[[float], str]) -> str:
    return " / ".join("unknown" if rate is None else spell(rate) for rate in rates)
