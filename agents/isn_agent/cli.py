"""The `isn-agent` command. gRPC is imported late, since `run` forks and its guard stays small."""

import asyncio
import json
import logging
import os
import pwd
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from isn_agent.daemon import scope
from isn_agent.linux.cgroups import Cgroups
from isn_agent.protocol import DEFAULT_SOCKET
from isn_agent.rdma import preload
from isn_agent.run import launch, launchers, supervisor
from isn_agent.settings import enforcement
from isn_agent.tcp import guard
from isn_agent.tcp.ledger import Ledger, lift_abandoned
from isn_agent.tcp.pacer import Pacer
from isn_common import checks
from isn_common.command_line import group_by_task, new_app
from isn_common.framing import ETHERNET_OVERHEAD_BYTES
from isn_common.options import ControllerOption, TlsOption
from isn_common.tls import Credentials

TASKS = {
    "Steer one job": {
        "run": "isn-agent run --controller 10.9.0.1:50051 -- torchrun train.py",
    },
    "Steer every job on this host": {
        "serve": "isn-agent serve --controller 10.9.0.1:50051 --tls /etc/isn/host",
        "shim": "LD_PRELOAD=$(isn-agent shim) torchrun train.py",
    },
    "Check this host": {"doctor": "isn-agent doctor --tls /etc/isn/host"},
}

app = new_app(
    "isn-agent",
    "ISN's host agent: it carries a job's flows to the controller, and paths and rates back.",
)


def _check_weight(weight: float | None) -> float | None:
    if weight is not None and not 1e-6 <= weight <= 1e6:
        raise typer.BadParameter("it must be from 1e-06 to 1e+06")
    return weight


def _check_job(job: str | None) -> str | None:
    if job is not None and not (0 < len(job) <= 256 and job.isprintable()):
        raise typer.BadParameter("it must be 1 to 256 printable characters")
    return job


DEFAULT_CONTROLLER = "127.0.0.1:50051"
WeightOption = Annotated[
    float | None, typer.Option(callback=_check_weight, help="Sets every flow's weight.")
]
_MAX_OVERHEAD = 1000
OverheadOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=_MAX_OVERHEAD,
        help="Wire bytes around each IP packet. Default: ISN_FRAME_OVERHEAD, or 38.",
    ),
]


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="After --: the job.")],
    job: Annotated[
        str | None,
        typer.Option(callback=_check_job, help="Its name. Default: the launcher's job id."),
    ] = None,
    weight: WeightOption = None,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    frame_overhead: OverheadOption = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Say which connections are left alone, and why.")
    ] = False,
) -> None:
    """Run a job as it is, and have its RoCE steered and its bulk TCP pinned and paced."""
    process = launch.Job(command)
    try:
        enforce = enforcement()
        has_roce = preload.host_has_roce()
        if not any(enforce) and not has_roce:
            process.become()
        if job:
            process.set_variable("ISN_JOB", job)
        overhead = _overhead(frame_overhead)
        credentials = Credentials.read(tls) if tls else None
    except ValueError as error:
        supervisor.say(f"{error}; running the job without an agent of its own")
        process.become()
    if has_roce:
        try:
            process.set_variable("LD_PRELOAD", preload.added_to(process.variable("LD_PRELOAD")))
        except preload.NoShimError as error:
            supervisor.say(f"RoCE will not be steered: {error}")
    if advice := launchers.advice(command):
        supervisor.say(advice)

    async def look_after(launched: launch.Launched) -> None:
        from isn_agent.daemon import service, sidecar

        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def reap() -> None:
            if launch.reap_orphans(launched.job):
                stop.set()

        loop.add_signal_handler(signal.SIGCHLD, reap)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        loop.call_soon(launched.release)
        loop.call_soon(_lift_after_killed_runs, launched.folder.parent)
        advising = None if advice else asyncio.create_task(launchers.watch_descendants())
        pacer = Pacer(launched.guard_channel, Ledger(launched.folder))
        options = (
            sidecar.Options(scope.own_descendants, pacer, enforce, job) if any(enforce) else None
        )
        settings = service.Settings(controller, credentials, weight, overhead, enforce)
        await service.serve(settings, [launched.listener], options, stop)
        if advising:
            advising.cancel()

    logging.basicConfig(format="isn-agent: %(message)s", level="INFO" if verbose else "WARNING")
    launch.launch(process, lambda launched: asyncio.run(look_after(launched)))


def _lift_after_killed_runs(temporary: Path) -> None:
    for folder in temporary.glob(f"{launch.FOLDER_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and lift_abandoned(folder):
                supervisor.remove_folder(str(folder))


@app.command()
def serve(
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    path: Annotated[
        Path, typer.Option("--socket", envvar="ISN_AGENT", help="Where ranks connect.")
    ] = Path(DEFAULT_SOCKET),
    shim_folder: Annotated[
        Path | None,
        typer.Option(
            help="Put the verbs shim here, with a socket of its own. Default: the socket's folder."
        ),
    ] = None,
    users: Annotated[
        list[str] | None, typer.Option("--user", help="Also find this user's connections.")
    ] = None,
    cgroups: Annotated[
        list[str] | None,
        typer.Option("--cgroup", help="Also find those of this cgroup and all below it; / is all."),
    ] = None,
    weight: WeightOption = None,
    frame_overhead: OverheadOption = None,
    lldp: Annotated[
        bool, typer.Option(envvar="ISN_LLDP", help="Answer the LLDP of ISN's switches.")
    ] = True,
    accept: Annotated[bool, typer.Option(help="Send test traffic for `isn accept`.")] = True,
) -> None:
    """Serve the ranks on this host until interrupted."""
    from isn_agent.daemon import service, sidecar

    uids = set(map(_uid, users or ()))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    try:
        enforce = enforcement()
        overhead = _overhead(frame_overhead)
        covered = scope.host_scope(uids, Cgroups(cgroups or ()))
        credentials = Credentials.read(tls) if tls else None
    except ValueError as error:
        _refuse(str(error))
    listeners = {path: _listen_or_refuse(path, "--socket")}
    if shim_folder and (second := shim_folder / preload.SOCKET_NAME).resolve() != path.resolve():
        listeners[second] = _listen_or_refuse(second, "--shim-folder")
    _offer_shim(shim_folder or path.parent)
    lift_abandoned(path.parent)

    async def until_interrupted() -> None:
        stop, options = asyncio.Event(), None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        if uids or cgroups:
            options = sidecar.Options(covered, _guarded(Ledger(path.parent)), enforce)
            if not any(options.scope()):
                logging.info("no process is in --user or --cgroup yet")
        settings = service.Settings(
            controller, credentials, weight, overhead, enforce, lldp, accept, reports_host=True
        )
        await service.serve(settings, list(listeners.values()), options, stop)

    try:
        asyncio.run(until_interrupted())
    finally:
        for bound in listeners:
            bound.unlink(missing_ok=True)


@app.command()
def shim() -> None:
    """Print the path of the library that steers a job's RoCE, for LD_PRELOAD."""
    try:
        print(preload.installed())
    except preload.NoShimError as error:
        _refuse(str(error))


@app.command()
def doctor(
    path: Annotated[
        str, typer.Option("--socket", envvar="ISN_AGENT", help="Where this host's agent serves.")
    ] = DEFAULT_SOCKET,
    tls: TlsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Check what ISN needs of this host. `isn doctor` checks the fabric too."""
    from isn_agent.doctor import host_checks

    found = list(host_checks(path, tls))
    if as_json:
        print(json.dumps({"version": 1, "host": [check._asdict() for check in found]}))
    else:
        print(*checks.lines("This host", found), sep="\n")
    raise typer.Exit(any(check.result == checks.FAILS for check in found))


group_by_task(app, TASKS)


def _offer_shim(folder: Path) -> None:
    """The copy outlives the agent, since jobs go on naming it."""
    level = logging.WARNING if preload.host_has_roce() else logging.DEBUG
    try:
        preload.copy_to(folder)
    except (preload.NoShimError, OSError) as error:
        logging.log(level, "jobs cannot preload the verbs shim from %s: %s", folder, error)


def _refuse(cause: str) -> NoReturn:
    print(cause, file=sys.stderr)
    raise typer.Exit(2)


def _overhead(option: int | None) -> int:
    """Read the variable here, since a bad value must not stop the job that `run` was given."""
    if option is not None:
        return option
    text = os.environ.get("ISN_FRAME_OVERHEAD", "").strip() or str(ETHERNET_OVERHEAD_BYTES)
    if not text.isdecimal() or int(text) > _MAX_OVERHEAD:
        raise ValueError(f"ISN_FRAME_OVERHEAD is {text!r}; use a number from 0 to {_MAX_OVERHEAD}")
    return int(text)


def _uid(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        _refuse(f"--user: this host has no user {user!r}; give a name or a number")


def _guarded(ledger: Ledger) -> Pacer:
    """Start a guard, which ends by itself after this process."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        subprocess.Popen(
            guard.command(guard.__name__, theirs.fileno()),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    return Pacer(ours, ledger)


def _listen_or_refuse(path: Path, option: str) -> socket.socket:
    try:
        return _listen(path)
    except OSError as error:
        _refuse(
            f"cannot listen at {path}: {error.strerror or error}; give another path with {option}"
        )


def _listen(path: Path) -> socket.socket:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise OSError("another agent is serving there")
        path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o666)  # ranks run as any user
    return listener
