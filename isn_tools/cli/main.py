"""The `isn` command. A run loads only its own subcommand, and that its heavy parts late."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module

import typer

from isn_tools.cli.console import new_app, run_app

#: Each subcommand's module.
_COMMANDS = {
    **{name: name for name in ("controller", "plan", "place")},
    **dict.fromkeys(("submit", "withdraw"), "standing"),
    **{name: name for name in ("doctor", "status", "explain", "profile", "flows", "links")},
    **dict.fromkeys(("drain", "undrain", "disable", "enable"), "admin"),
    **dict.fromkeys(("release", "reclaim", "reload"), "admin"),
    **{name: name for name in ("accept", "energy", "topology")},
}


def build_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = new_app("ISN gives the flows of AI training conflict-free paths and pacing rates.")
    app.callback()(lambda: None)  # or a lone subcommand would become the command
    for name in names:
        module = import_module(f"isn_tools.cli.{_COMMANDS[name]}")
        if name == "topology":
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, name))
    return app


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads would only slow the start
    run_app(build_app(_COMMANDS.keys() & sys.argv[1:2] or _COMMANDS))
