"""`isn energy` in a terminal."""

from collections.abc import Iterable
from typing import Any

from rich.padding import Padding
from rich.table import Table

from isn_controller.errors import counted, plain
from isn_controller.topology.units import format_rate
from isn_tools.cli.terminal import out
from isn_tools.energy.figures import PHASES, Figure

_MOST_ROWS = 16
_Cell = Figure | str | None


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def _text(cell: _Cell, labelled: bool) -> str:
    if not isinstance(cell, Figure):
        return plain(cell or "")
    error = f" ±{cell.error:,.{0 if cell.error >= 10 else 1}f}" if cell.error else ""
    return _number(cell.value) + error + f" {cell.basis.value}" * labelled


def _remark(text: str) -> None:
    out.print(Padding(plain(text), (0, 1), expand=False))


def _table(title: str, header: list[str], rows: Iterable[list[_Cell]]) -> None:
    """A column's basis stands in its heading; or in each cell, where they differ."""
    table, body = Table(box=None, header_style="dim"), list(rows)
    columns = []
    for name, cells in zip(header, zip(*body[:_MOST_ROWS], strict=True), strict=True):
        bases = {cell.basis.value for cell in cells if isinstance(cell, Figure)}
        if any(cells):
            heading = f"{name}\n{min(bases)}" if len(bases) == 1 else name
            table.add_column(heading, justify="right" if bases else "left", overflow="fold")
            columns.append([_text(cell, len(bases) > 1) for cell in cells])
    for row in zip(*columns, strict=True):
        table.add_row(*row)
    out.print(f"\n{plain(title)}", style="bold")
    out.print(table)
    if len(body) > _MOST_ROWS:
        _remark(f"and {len(body) - _MOST_ROWS:,} more, which --json lists")


def _phases(title: str, part: dict[str, Any]) -> None:
    whole = part["total"]["seconds"]
    rows: list[list[_Cell]] = []
    for name, own in (*part["phases"].items(), ("total", part["total"])):
        seconds = own["seconds"]
        step = Figure(seconds.value / part["steps"] * 1e3, seconds.basis)
        share = Figure(100 * seconds.value / (whole.value or 1), seconds.basis)
        rows.append([name, seconds, step, share, own["joules"]])
    _table(title, ["", "seconds", "ms a step", "% of time", "joules, all ranks"], rows)


def show(document: dict[str, Any]) -> None:
    ranks, steps = counted(document["size"], "rank"), counted(document["steps"], "step")
    _phases(f"{document['run']}: {ranks}, {steps}", document)
    if (hidden := document["overlapped_seconds"].value) > 0:
        _remark(f"{_number(hidden)} s more of communication (measured) ran behind other phases.")
    unit, key = ("J", "joules") if document["kinds"] else ("s", "seconds")
    _table(
        "By rank",
        ["rank", "host", *(f"{name}, {unit}" for name in PHASES)],
        (
            [str(rank["rank"]), rank["host"], *(own[key] for own in rank["phases"].values())]
            for rank in document["ranks"]
        ),
    )
    if document["kinds"]:
        _powers(document)
    if prediction := document["prediction"]:
        title = f"The same samples on {counted(prediction['size'], 'rank')}"
        if rate := prediction["bandwidth_bps"]:
            title += f" at {format_rate(rate.value, 3)} ({rate.basis.value})"
        _phases(f"{title}, in {prediction['steps']:,.6g} steps", prediction)
    if document["saving"]:
        _saving(document["saving"])
    if document["notes"]:
        out.print("\nNotes", style="bold")
    for note in document["notes"]:
        _remark(note)


def _powers(document: dict[str, Any]) -> None:
    _table(
        "Watts of one rank",
        ["kind", *PHASES],
        ([kind["name"] or "unnamed", *kind["watts"].values()] for kind in document["kinds"]),
    )
    for kind in document["kinds"]:
        if fit := kind["fit"]:
            _remark(
                f"{kind['name'] or 'unnamed'}: {fit['samples']:,} samples, taken as means "
                f"of {fit['window_seconds']:.2g} s that are {fit['lag_seconds']:.2g} s late, lie "
                f"{_number(fit['residual_watts'].value)} W from the fit; ± is its 95% interval."
            )
    if document["sensors"]:
        _table(
            "Under the log's own samples",
            ["sensor", "joules", "% of the run"],
            (
                [each["name"], each["joules"], Figure(100 * share.value, share.basis)]
                for each in document["sensors"]
                for share in [each["covered_share"]]
            ),
        )


def _saving(saving: dict[str, Any]) -> None:
    names = {"ecmp": "ECMP", "isn": "ISN", "saved": "saved"}
    if saving["source"] == "topology":
        names |= {"ecmp": "ECMP, median hash", "saved_lucky_hash": "saved, luckiest tenth"}
        names |= {"saved_unlucky_hash": "saved, unluckiest tenth"}
    rows: list[list[_Cell]] = []
    for key, name in names.items():
        own, rate = saving[key], saving[key].get("bandwidth_bps")
        part, whole = (side["joules"] or side["seconds"] for side in (own, saving["ecmp"]))
        share = Figure(100 * part.value / (whole.value or 1), part.basis)
        mbps = rate and Figure(rate.value / 1e6, rate.basis)
        rows.append([name, mbps, own["seconds"], own["joules"], None if "hash" in key else share])
    _table("ISN against ECMP", ["", "Mbit/s", "seconds", "joules", "% of ECMP"], rows)
