"""`isn flows`."""

from collections import Counter
from enum import Enum
from typing import Annotated

import typer

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import counted, plain, rounded
from isn_controller.topology.units import format_rate
from isn_tools.cli.console import JsonOption, connect
from isn_tools.cli.watching import Document, IntervalOption, WatchOption, columns, show

_SCREENFUL = 24
#: A queue pair that receives so many times what it sends is taken to send only credits.
_RECEIVER_RATIO = 4


class State(str, Enum):
    planned = "planned"
    confirmed = "confirmed"
    fallen_back = "fallen_back"


class Mechanism(str, Enum):
    pin = "pin"
    steer = "steer"
    ecmp = "ecmp"


def flows(
    job: Annotated[list[str] | None, typer.Option(help="Only this job's.")] = None,
    host: Annotated[
        list[str] | None, typer.Option(help="Only those from or to this host, NIC or address.")
    ] = None,
    through: Annotated[
        list[str] | None, typer.Option(help="Only those planned over this switch or switch:port.")
    ] = None,
    state: Annotated[list[State] | None, typer.Option(help="Only those in this state.")] = None,
    mechanism: Annotated[
        list[Mechanism] | None, typer.Option(help="Only those that get their path this way.")
    ] = None,
    busy: Annotated[bool, typer.Option("--busy", help="Leave out those that are idle.")] = False,
    every: Annotated[
        bool, typer.Option("--all", help="Give a line to each idle queue pair, however many.")
    ] = False,
    watch: WatchOption = False,
    interval: IntervalOption = 2,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the flows that a running controller holds. Filters may be repeated and combined."""
    client = connect(controller, tls)
    filters = {
        "hosts": host,
        "through": through,
        "states": [f"STATE_{each.name.upper()}" for each in state or ()],
        "mechanisms": [f"MECHANISM_{each.name.upper()}" for each in mechanism or ()],
        "only_busy": busy,
    }
    empty = "No flows match." if job or any(filters.values()) else "No flows."

    def ask() -> Document:
        return {"flows": client.flows(job or (), **filters)}

    def draw(document: Document) -> list[str]:
        others = [row for row in document["flows"] if not row["queue_pair"]]
        queue_pairs = [row for row in document["flows"] if row["queue_pair"]]
        header = ("job", "src", "dst", "state", "mechanism", "planned", "sending", "path")
        lines = columns([header, *map(_cells, others)]) if others else []
        if others and queue_pairs:
            lines.append("")
        if queue_pairs:
            lines += _queue_pair_lines(queue_pairs, every)
        return lines or [empty]

    show(ask, draw, as_json, interval if watch else None)


def _cells(row: Document) -> tuple[str, ...]:
    planned = "idle" if row["idle"] else format_rate(row["rate_bps"]) + " paced" * row["paced"]
    sending = "unknown" if row["sent_bps"] is None else format_rate(round(row["sent_bps"]))
    ends = row["job"], row["src"], row["dst"]
    return *ends, row["state"], row["mechanism"], planned, sending, _path(row)


def _queue_pair_lines(rows: list[Document], every: bool) -> list[str]:
    """Most of NCCL's queue pairs are idle, or only return credits. Those come last, if at all."""
    shown = [row for row in rows if not _is_quiet(row)]
    quiet = [row for row in rows if _is_quiet(row)]
    if every or len(rows) <= _SCREENFUL:
        shown += quiet
        quiet = []
    header = ("job", "src", "dst", "queue pair", "port", "state", "mechanism", "packets/s", "path")
    lines = columns([header, *map(_queue_pair_cells, shown)]) if shown else []
    for job, count in Counter(row["job"] for row in quiet).items():
        idle = counted(count, "queue pair")
        lines.append(plain(f"{job}: {idle} not shown, idle or only receiving; --all lists them"))
    return lines


def _is_quiet(row: Document) -> bool:
    pair = row["queue_pair"]
    if pair["failed"]:
        return False
    if pair["sent_pps"] is None or pair["received_pps"] is None:
        return bool(row["idle"])
    return bool(row["idle"] or pair["received_pps"] > _RECEIVER_RATIO * pair["sent_pps"])


def _queue_pair_cells(row: Document) -> tuple[str, ...]:
    pair = row["queue_pair"]
    numbers = f"{pair['number']}>{pair['peer_number']}"
    packets = "unknown" if pair["sent_pps"] is None else rounded(pair["sent_pps"])
    if pair["failed"]:
        packets = "FAILED"
    if row["path"] and row["reason"] == "the controller only observes":
        row = row | {"reason": None}  # it would end every line
    port = str(row["src_port"] or "unknown")
    ends = row["job"], row["src"], row["dst"]
    return *ends, numbers, port, row["state"], row["mechanism"], packets, _path(row)


def _path(row: Document) -> str:
    path = " ".join(row["path"][1:-1]) if row["path"] else row["reason"] or ""
    if row["stripes"]:
        path = ", ".join(f"{' '.join(s['path'][1:-1])} ({s['share']:.0%})" for s in row["stripes"])
    if row["path"] and row["reason"]:
        path += f" ({row['reason']})"
    return path
