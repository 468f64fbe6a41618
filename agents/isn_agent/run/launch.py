"""`isn-agent run`: the supervisor starts the agent, and the agent starts the job.

Both are thus the job's ancestors, which is what lets an ordinary user pace it under Yama, and
either can lift the caps when the other fails. The job does not depend on the agent. The supervisor
has the process id that the user knows, so what is done to it is done to the job.
"""

import ctypes
import errno
import fcntl
import os
import select
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from isn_agent.linux.processes import SIDECAR_NAME, adopt_orphans, set_name
from isn_agent.run import supervisor, witness
from isn_agent.tcp import guard

#: Each run has a folder of this name in the temporary directory.
FOLDER_PREFIX = "isn-agent-"
#: The job waits this long at most for the agent to load. It never waits for the controller.
_LOAD_SECONDS = 10.0


class Job:
    """A command, and the state that it would have inherited from `env`."""

    def __init__(self, command: list[str]) -> None:
        self.command = command
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        self._ignored = {
            number
            for number in (signal.SIGINT, signal.SIGCHLD)
            if signal.getsignal(number) is signal.SIG_IGN
        }
        self._environment = [b"=".join(item) for item in os.environb.items()]
        with suppress(OSError):  # Python adds LC_CTYPE to its own copy
            self._environment = Path("/proc/self/environ").read_bytes().split(b"\0")[:-1]
        # Fill closed standard descriptors, so that no socket gets their numbers. Exec closes them.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass
        os.close(spare)

    def variable(self, name: str) -> str:
        start = os.fsencode(f"{name}=")
        values = [entry[len(start) :] for entry in self._environment if entry.startswith(start)]
        return os.fsdecode(values[-1]) if values else ""

    def set_variable(self, name: str, value: str) -> None:
        start = os.fsencode(f"{name}=")
        self._environment = [entry for entry in self._environment if not entry.startswith(start)]
        self._environment.append(start + os.fsencode(value))

    def become(self) -> NoReturn:
        """Turn into the job. The C library's exec, unlike Python's, runs scripts with no `#!`."""
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        words = [os.fsencode(word) for word in self.command]
        libc = ctypes.CDLL(None, use_errno=True)
        libc.execvpe(words[0], _c_array(words), _c_array(self._environment))
        cause = ctypes.get_errno()
        supervisor.say(f"cannot run {self.command[0]}: {os.strerror(cause)}")
        os._exit(127 if cause == errno.ENOENT else 126)


def _c_array(texts: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(texts) + 1))(*texts, None)


class Launched(NamedTuple):
    """What the agent's process starts with."""

    job: int
    folder: Path
    listener: socket.socket
    guard_channel: socket.socket
    #: Lets the job start.
    release: Callable[[], None]


def launch(job: Job, agent_main: Callable[[Launched], None]) -> NoReturn:
    """Run the job, once. If the agent cannot be started, the job runs without it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    folder = ""
    try:
        inherited = _inherited_descriptors()
        folder = tempfile.mkdtemp(prefix=FOLDER_PREFIX)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(os.path.join(folder, "agent.sock"))
        listener.listen()
        # The supervisor's and the other end of a channel to each of the three other processes.
        to_agent, at_agent = socket.socketpair(type=socket.SOCK_SEQPACKET)
        to_job, at_job = socket.socketpair(type=socket.SOCK_SEQPACKET)
        to_witness, at_witness = socket.socketpair(type=socket.SOCK_SEQPACKET)
        adopt_orphans()
        if not (agent := os.fork()):
            try:
                for sock in (to_agent, to_job, to_witness):
                    sock.close()
                adopt_orphans()
                set_name(SIDECAR_NAME)  # the job may send before the supervisor has its name
                job.set_variable("ISN_AGENT", listener.getsockname())
                pid, release = _start_job(job, at_job, [at_agent, at_witness])
                _let_go(inherited)
                _start_witness(at_witness)
                # Whatever stops or kills the job's group, such as Ctrl-Z, leaves the agent to lift
                # the caps of those of its processes that run on.
                os.setsid()
                agent_main(Launched(pid, Path(folder), listener, at_agent, release))
            except BaseException:
                traceback.print_exc()
            finally:
                supervisor.remove_folder(folder)
                os._exit(0)
        for sock in (at_agent, at_job, at_witness, listener):
            sock.close()
        if not (pid := int(to_job.recv(32) or 0)):
            raise OSError("the agent's process failed")
        witness_pid = int(to_witness.recv(32) or 0)
        _kill_when_we_end(pid)
    except OSError as error:
        supervisor.say(f"cannot start ({error}); running the job unplanned")
        supervisor.remove_folder(folder)
        adopt_orphans(False)
        job.become()
    with to_job, suppress(OSError):
        to_job.send(b"go")
    with suppress(OSError):  # a fresh interpreter is a third of this one's size
        _let_go(inherited)
        to_agent.set_inheritable(True)
        to_witness.set_inheritable(True)
        channels = to_agent.fileno(), to_witness.fileno()
        arguments = guard.command(supervisor.__name__, *channels, agent, witness_pid, pid, folder)
        os.execv(arguments[0], arguments)
    supervisor.supervise(to_agent, witness.Witness(to_witness, witness_pid), agent, pid, folder)


def _start_job(
    job: Job, channel: socket.socket, others: list[socket.socket]
) -> tuple[int, Callable[[], None]]:
    """Return the job's process id, and a function that lets it start."""
    gate, opener = os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(opener)
            for sock in others:
                sock.close()
            channel.send(b"%d" % os.getpid())
            if channel.recv(2):  # otherwise the supervisor is dead, or runs the job itself
                waiting = select.poll()
                waiting.register(gate)
                waiting.poll(1000 * _LOAD_SECONDS)
                job.become()
        finally:
            os._exit(1)
    channel.close()
    return pid, lambda: os.close(opener)


def _start_witness(channel: socket.socket) -> None:
    with channel:
        if not os.fork():
            try:
                channel.send(b"%d" % os.getpid())
                channel.set_inheritable(True)
                os.dup2(1, 2)
                arguments = [sys.executable, "-I", "-S", witness.__file__, str(channel.fileno())]
                os.execv(arguments[0], arguments)
            finally:
                os._exit(1)


def _kill_when_we_end(pid: int) -> None:
    """Have the kernel kill a process when this one ends, even by SIGKILL and with the agent dead.

    We hold both ends of a pipe. Whichever closes first, the other signals its owner. The parent-
    death signal would not serve: the job's parent is the agent, which the job must outlive.
    """
    for end in os.pipe():
        fcntl.fcntl(end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        os.set_inheritable(end, True)


def reap_orphans(job: int) -> bool:
    """Tell whether the job has ended. Its status is left for the supervisor to collect."""
    while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if child.si_pid == job:
            return True
        os.waitpid(child.si_pid, 0)
    return False


def _inherited_descriptors() -> list[int]:
    """Return those beyond standard error that this process was given."""
    found = []
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own
            if number > 2 and os.get_inheritable(number):
                found.append(number)
    return found


def _let_go(inherited: list[int]) -> None:
    """Leave all but standard error to the job, so that the other ends see it close them."""
    for number in inherited:
        os.close(number)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.set_inheritable(2, True)  # a filler for a closed one must now survive exec
