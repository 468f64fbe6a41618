"""What all commands share: options, exit statuses, and plain output."""

import gc
import io
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from isn_controller.errors import InputError, UnavailableError, plain

if TYPE_CHECKING:
    from isn_tools.client import Client

JSON_VERSION = 1
_Value = TypeVar("_Value")

TopologyOption = Annotated[
    str, typer.Option("--topology", help="A topology file, or the name of a shipped fabric.")
]
HeadroomOption = Annotated[
    float, typer.Option(help="The fraction of each link's rate to hold back, up to 0.9.")
]
StrategyOption = Annotated[
    str | None, typer.Option(metavar="FILE.py", help="Your own path strategy, in place of ISN's.")
]
SnmpOption = Annotated[
    Path | None,
    typer.Option(
        envvar="ISN_SNMP",
        metavar="FILE",
        readable=False,
        help="Holds the SNMP community or user by which routers are read.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def connect(controller: str, tls: str | None) -> "Client":
    from isn_tools.client import Client

    return Client(controller, tls)


def only_one(option: str, values: list[_Value] | None) -> _Value | None:
    """An option that names an input is declared as a list, or a second would replace the first."""
    if values and len(values) > 1:
        raise InputError(f"{option} is given {len(values)} times, and takes one value")
    return values[0] if values else None


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps({"version": JSON_VERSION, **document}, allow_nan=False))


def _plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def warn(message: str) -> None:
    from isn_tools.cli.terminal import err

    err.print(f"warning: {_plain_lines(message)}", style="yellow", soft_wrap=True)


def run_app(app: typer.Typer) -> None:
    """Run a command. Bad input exits 2, and something missing or broken exits 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(100_000)  # by default, imports and bursts of intents spend a fifth there
    try:
        app()
    except (InputError, UnavailableError) as error:
        print(_plain_lines(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        gc.freeze()  # spares the exit a last collection
