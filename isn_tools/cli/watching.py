"""Showing the controller's answer once, or again and again."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from isn_controller.errors import InputError, UnavailableError, plain
from isn_tools.cli.console import print_json, warn
from isn_tools.cli.durations import duration_option

Document = dict[str, Any]
WatchOption = Annotated[
    bool, typer.Option("--watch", help="Repeat until Ctrl-C; with --json, a document a line.")
]
IntervalOption = Annotated[float, duration_option("The time between answers, with --watch.")]


def columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Align a table, a line a row. Rich's own tables take a second for a thousand rows."""
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]


def show(
    ask: Callable[[], Document],
    draw: Callable[[Document], list[str]],
    as_json: bool,
    interval: float | None,
) -> None:
    """With an interval, repeat. Once a controller has answered, its absence is waited out."""

    def put(document: Document) -> None:
        if as_json:
            print_json(document)
        else:
            print("\n".join(map(plain, draw(document))) + "\n" * bool(interval))
        sys.stdout.flush()

    if interval is None:
        put(ask())
        return
    from isn_tools.cli.terminal import out

    if not 0.1 <= interval <= 3600:
        raise InputError(f"--interval is {interval:g}; it must be from 0.1 to 3600")
    with suppress(KeyboardInterrupt):
        answer: Document | str = ask()
        while True:
            if out.is_terminal and not as_json:
                _fill_screen([answer] if isinstance(answer, str) else draw(answer), interval)
            elif isinstance(answer, str):
                warn(answer)
            else:
                put(answer)
            time.sleep(interval)
            try:
                answer = ask()
            except (UnavailableError, InputError) as error:
                answer = str(error)


def _fill_screen(lines: list[str], interval: float) -> None:
    from isn_tools.cli.terminal import out

    room = max(out.height - 4, 1)
    with out:  # one write, so that it does not flicker
        out.clear()
        out.print(f"{time.strftime('%X')}, every {interval:g} s; Ctrl-C stops\n", style="dim")
        for line in lines[:room]:
            out.print(plain(line), no_wrap=len(lines) > 1, overflow="ellipsis")
        if len(lines) > room:
            out.print(f"and {len(lines) - room:,} more lines", style="dim")
