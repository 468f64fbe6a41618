"""The `isn` command. A run loads only its own subcommand, and that its heavy parts late."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module

import typer

from isn_common.command_line import group_by_task, new_app
from isn_tools.cli.console import run_app

TASKS = {
    "Plan, with no controller": {
        "plan": "isn plan --topology fabric.yaml --nccl-log job.log",
        "place": "isn place --topology leaf-spine-8 --gpus 6",
        "topology": "isn topology import cables.csv > fabric.yaml",
    },
    "Set up a fabric": {
        "controller": "isn controller --topology fabric.yaml --observe",
        "doctor": "isn doctor --controller 10.9.0.1:50051",
        "accept": "isn accept --hosts h1,h5 --report acceptance.html",
        "reload": "isn reload --controller 10.9.0.1:50051",
    },
    "Find why a job is slow": {
        "explain": "isn explain train",
        "status": "isn status --controller 10.9.0.1:50051",
        "flows": "isn flows --job train --through spine1",
        "links": "isn links --all",
    },
    "Take a link out, or turn ISN off": {
        "drain": "isn drain leaf1:5",
        "undrain": "isn undrain leaf1:5",
        "disable": "isn disable train",
        "enable": "isn enable train",
        "release": "isn release leaf1 leaf2",
        "reclaim": "isn reclaim leaf1 leaf2",
    },
    "Pin a job that has no agent": {
        "submit": "isn submit --nccl-log job.log --job train",
        "withdraw": "isn withdraw train",
    },
    "Measure a job": {
        "profile": "isn profile train > train.yaml",
        "energy": "isn energy recording --power power.csv",
    },
}
_COMMANDS = [name for examples in TASKS.values() for name in examples]
#: Every other subcommand has a module of its own name.
_MODULES = {
    **dict.fromkeys(("submit", "withdraw"), "standing"),
    **dict.fromkeys(("drain", "undrain", "disable", "enable"), "admin"),
    **dict.fromkeys(("release", "reclaim", "reload"), "admin"),
}


def build_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = new_app("isn", "ISN gives the flows of AI training conflict-free paths and pacing rates.")
    for name in names:
        module = import_module(f"isn_tools.cli.{_MODULES.get(name, name)}")
        if name == "topology":
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, name))
    group_by_task(app, TASKS)
    return app


def _needed_commands() -> list[str]:
    words = sys.argv
    if os.environ.get("_ISN_COMPLETE") == "complete_bash":
        words = os.environ.get("COMP_WORDS", "").split()
    first = words[1] if len(words) > 1 else ""
    if first in ("--version", "--show-completion"):
        return []
    return [first] if first in _COMMANDS else _COMMANDS


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads would only slow the start
    run_app(build_app(_needed_commands()))
