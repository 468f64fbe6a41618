"""`isn drain`, `undrain`, `disable`, `enable`, `release`, `reclaim` and `reload`."""

import time
from typing import Annotated, Any

import typer

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import InputError, UnavailableError, counted, some
from isn_tools.cli.console import JsonOption, connect, print_json, warn
from isn_tools.cli.terminal import out

_RELEASE_SECONDS = 30.0

TargetArgument = Annotated[
    str, typer.Argument(help="A switch, or one of its links as switch:port.")
]
SwitchesArgument = Annotated[list[str] | None, typer.Argument(help="Default: all switches.")]
JobArgument = Annotated[str | None, typer.Argument(help="Default: all jobs.")]


def drain(
    target: TargetArgument,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Move traffic off a switch or a link between switches, and say what cannot be moved."""
    reply = connect(controller, tls).call("Drain", target=target)
    text = f"draining {reply.target}"
    if reply.note:
        warn(reply.note)
    else:
        text += "; `isn links` shows when its traffic has gone"
    _tell(as_json, text, drained=reply.target, note=reply.note or None)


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


def release(
    switches: SwitchesArgument = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if no other rules would forward the traffic.")
    ] = False,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove all of ISN's rules and groups from switches, and keep them out."""
    client = connect(controller, tls)
    names = list(client.call("Release", switches=switches, force=force).switches)
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        listed = [each for each in client.call("ListSwitches").switches if each.name in names]
        if not any(each.rules or each.groups for each in listed) or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    if rest := [each.name for each in listed if each.rules or each.groups or not each.connected]:
        raise UnavailableError(
            f"released, but not yet confirmed by {some(rest)}; keep the controller running until "
            "they connect, and run this again"
        )
    text = f"{some(names)}: none of ISN's rules and groups are left; `isn reclaim` undoes this"
    _tell(
        as_json,
        text if names else "no switch has a dpid, so ISN has written nothing",
        released=names,
    )


def reclaim(
    switches: SwitchesArgument = None,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let ISN program again the switches that `isn release` took from it."""
    names = list(connect(controller, tls).call("Reclaim", switches=switches).switches)
    _tell(
        as_json, f"reclaimed {some(names)}" if names else "no switch is released", reclaimed=names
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
