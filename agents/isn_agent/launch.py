"""`isn-agent run`: the supervisor starts the agent, and the agent starts the job.

Both are thus the job's ancestors, which is what lets an ordinary user pace it under Yama, and
either can lift the caps when the other fails. The job depends on neither.
"""

import os
import select
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from isn_agent import guard, supervisor
from isn_agent.processes import SIDECAR_NAME, adopt_orphans, set_name

#: The job waits this long at most for the agent to load. It never waits for the controller.
_LOAD_SECONDS = 10.0


class Launched(NamedTuple):
    """What the agent's process starts with."""

    job: int
    listener: socket.socket
    guard_channel: socket.socket
    #: Lets the job start.
    release: Callable[[], None]


def launch(command: list[str], agent_main: Callable[[Launched], None]) -> NoReturn:
    """Run the job, once. If the agent cannot be started, the job runs without it."""
    mask, path = signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.SIGNALS), ""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        path = os.path.join(tempfile.mkdtemp(prefix="isn-agent-"), "agent.sock")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        listener.listen()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        adopt_orphans()
        if not (agent := os.fork()):
            try:
                ours.close()
                os.environ["ISN_AGENT"] = path
                agent_main(_start_job(command, mask, listener, theirs))
            except BaseException:
                traceback.print_exc()
            finally:
                supervisor.remove_socket(path)
                os._exit(0)
        theirs.close()
        listener.close()
        if not (job := ours.recv(32)):
            raise OSError("the agent's process failed")
    except OSError as error:
        print(f"isn-agent: cannot start ({error}); running the job unplanned", file=sys.stderr)
        supervisor.remove_socket(path)
        become(command, mask)
    with suppress(OSError):  # a fresh interpreter is a third of this one's size
        _let_go_of_pipes()
        ours.set_inheritable(True)
        arguments = guard.command(supervisor.__name__, ours.fileno(), agent, int(job), path)
        os.execv(arguments[0], arguments)
    supervisor.supervise(ours, agent, int(job), path)


def _start_job(
    command: list[str], mask: Iterable[int], listener: socket.socket, channel: socket.socket
) -> Launched:
    adopt_orphans()
    set_name(SIDECAR_NAME)  # the job may send before the supervisor has its name
    gate, opener = os.pipe()
    if not (job := os.fork()):
        os.close(opener)
        channel.send(b"%d" % os.getpid())
        channel.close()
        waiting = select.poll()
        waiting.register(gate)
        waiting.poll(1000 * _LOAD_SECONDS)
        become(command, mask)
    # Whatever stops or kills the job's group, such as Ctrl-Z, leaves the agent to lift the caps
    # of those of its processes that run on.
    os.setsid()
    _let_go_of_pipes()
    return Launched(job, listener, channel, lambda: os.close(opener))


def become(command: list[str], mask: Iterable[int] | None = None) -> NoReturn:
    """Turn into the job, with the signals as they were before Python."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        print(f"isn-agent: cannot run {command[0]}: {cause}", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def reap_orphans(job: int) -> bool:
    """Tell whether the job has ended. Its status is left for the supervisor to collect."""
    while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if child.si_pid == job:
            return True
        os.waitpid(child.si_pid, 0)
    return False


def _let_go_of_pipes() -> None:
    """Leave standard input and output to the job, so that their other ends see it close them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
