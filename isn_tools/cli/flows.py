"""`isn flows`."""

from enum import Enum
from typing import Annotated

import typer

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.topology.units import format_rate
from isn_tools.cli.console import JsonOption, connect
from isn_tools.cli.watching import Document, IntervalOption, WatchOption, columns, show


class State(str, Enum):
    planned = "planned"
    confirmed = "confirmed"
    fallen_back = "fallen_back"


def flows(
    job: Annotated[list[str] | None, typer.Option(help="Only this job's.")] = None,
    host: Annotated[
        list[str] | None, typer.Option(help="Only those from or to this host, NIC or address.")
    ] = None,
    through: Annotated[
        list[str] | None, typer.Option(help="Only those planned over this switch or switch:port.")
    ] = None,
    state: Annotated[list[State] | None, typer.Option(help="Only those in this state.")] = None,
    busy: Annotated[bool, typer.Option("--busy", help="Leave out those that are idle.")] = False,
    watch: WatchOption = False,
    interval: IntervalOption = 2,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the flows that a running controller holds. Filters may be repeated and combined."""
    client, states = connect(controller, tls), [f"STATE_{s.name.upper()}" for s in state or ()]
    empty = "No flows match." if job or host or through or state or busy else "No flows."

    def ask() -> Document:
        filters = {"hosts": host, "through": through, "states": states, "only_busy": busy}
        return {"flows": client.flows(job or (), **filters)}

    def draw(document: Document) -> list[str]:
        header = ("job", "src", "dst", "state", "planned", "sending", "path")
        return columns([header, *map(_cells, document["flows"])]) if document["flows"] else [empty]

    show(ask, draw, as_json, interval if watch else None)


def _cells(row: Document) -> tuple[str, ...]:
    planned = "idle" if row["idle"] else format_rate(row["rate_bps"]) + " paced" * row["paced"]
    sending = "-" if row["sent_bps"] is None else format_rate(round(row["sent_bps"]))
    path = " ".join(row["path"][1:-1]) if row["path"] else row["reason"] or ""
    if row["stripes"]:
        path = ", ".join(f"{' '.join(s['path'][1:-1])} ({s['share']:.0%})" for s in row["stripes"])
    if row["path"] and row["reason"]:
        path += f" ({row['reason']})"
    state = row["state"].replace("_", " ")
    if row["state"] == "confirmed":
        state = {"pin": "pinned", "steer": "steered"}.get(row["mechanism"], state)
    return row["job"], row["src"], row["dst"], state, planned, sending, path
