"""`isn profile`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import InputError, plain
from isn_tools.cli.console import JsonOption, connect, print_json
from isn_tools.cli.durations import duration_option
from isn_tools.cli.sources import NcclLogOption
from isn_tools.cli.terminal import err

_LEAST_SECONDS, _USUAL_SECONDS, _MOST_SECONDS = 4, 15.0, 600


def profile(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[JOB]", help="A running job; or after --nccl-log, the further logs."
        ),
    ] = None,
    nccl_log: NcclLogOption = None,
    seconds: Annotated[
        float, duration_option("How long to watch a job: four steps or more.")
    ] = _USUAL_SECONDS,
    step: Annotated[
        float | None, duration_option("A step's length, like 800ms, if you know it.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="How many steps the logs hold.")
    ] = None,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a job's profile for `isn place`: its pattern, bytes a step and time communicating."""
    if step is not None and not 1e-6 <= step <= 86_400:
        raise InputError("--step must be from a microsecond to a day")
    if nccl_log:
        from isn_tools.profile.logged import draft_from_logs

        paths = [*nccl_log, *map(Path, names or ())]
        draft = draft_from_logs(list(dict.fromkeys(paths)), step, steps)
    elif not names or len(names) > 1:
        raise InputError("name one running job, as `isn status` lists it, or give --nccl-log")
    elif steps:
        raise InputError("--steps is for logs; give a running job's --step, like 800ms")
    elif not _LEAST_SECONDS <= seconds <= _MOST_SECONDS:
        raise InputError(f"--seconds must be from {_LEAST_SECONDS} to {_MOST_SECONDS}")
    else:
        from isn_tools.profile.observed import record

        if sys.stderr.isatty():
            err.print(f"Watching {plain(names[0])} for {seconds:g} s.")
        draft = record(connect(controller, tls), names[0], seconds).draft(step)
    if as_json:
        print_json(draft.document())
    else:
        print(draft.yaml(), end="")
