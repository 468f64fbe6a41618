"""`isn drain`, `undrain`, `disable`, `enable` and `reload`."""

from typing import Annotated, Any

import typer

from isn_controller.cli.console import (
    ControllerOption,
    JsonOption,
    TlsOption,
    connect,
    print_json,
    warn,
)
from isn_controller.cli.terminal import out
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import InputError, counted

TargetArgument = Annotated[
    str, typer.Argument(help="A switch, or one of its links as switch:port.")
]
JobArgument = Annotated[str | None, typer.Argument(help="Default: all jobs.")]


def drain(
    target: TargetArgument,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Move all traffic off a switch or a link between switches, for maintenance."""
    reply = connect(controller, tls).call("Drain", target=target)
    text = f"draining {reply.target}; `isn links` shows when its traffic has gone"
    _tell(as_json, text, drained=reply.target)


def undrain(
    target: TargetArgument,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """End a drain."""
    reply = connect(controller, tls).call("Undrain", target=target)
    _tell(as_json, f"{reply.target} is no longer drained", undrained=reply.target)


def disable(
    job: JobArgument = None,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Take away every pin and rate, of one job or of all, and leave the traffic to ECMP."""
    flows = connect(controller, tls).call("Disable", job=_name(job)).flows
    text = f"disabled for {job or 'all jobs'}: {counted(flows, 'flow')} left to ECMP, unpaced"
    if job and not flows:
        warn(f"{job} has no flows now; `isn flows` lists the jobs that have")
    _tell(as_json, text, job=job, flows=flows)


def enable(
    job: JobArgument = None,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Bring back what `isn disable` took away."""
    flows = connect(controller, tls).call("Enable", job=_name(job)).flows
    _tell(
        as_json, f"enabled for {job or 'all jobs'}: {counted(flows, 'flow')}", job=job, flows=flows
    )


def reload(
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Have a controller read its topology again, as SIGHUP does. A bad file changes nothing."""
    replies = connect(controller, tls).call_each("Reload")
    notes = list(dict.fromkeys(note for reply in replies.values() for note in reply.notes))
    for note in notes:
        warn(note)
    text = "\n".join(f"{address} reloaded {reply.topology}" for address, reply in replies.items())
    _tell(as_json, text, reloaded=list(replies), notes=notes)


def _name(job: str | None) -> str:
    if job == "":  # an unset shell variable must not stand for all jobs
        raise InputError("the job's name is empty; leave it out to mean all jobs")
    return job or ""


def _tell(as_json: bool, text: str, **document: Any) -> None:
    if as_json:
        print_json(document)
    else:
        out.print(text, soft_wrap=True)
