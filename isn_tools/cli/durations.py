"""Options that take a length of time."""

from typing import Any

import typer

from isn_controller.errors import InputError
from isn_controller.topology.units import parse_duration


def duration_option(help_text: str, panel: str | None = None) -> Any:
    """Return an option whose value is in seconds, and is written like `2`, `500ms` or `1h`."""
    return typer.Option(help=help_text, metavar="TIME", parser=_seconds, rich_help_panel=panel)


def _seconds(value: str | float) -> float:
    try:
        return parse_duration(str(value), bare=True)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
