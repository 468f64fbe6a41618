"""The first process of `isn-agent run`: it is the agent's guard, and stands in for the job."""

import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from isn_agent import guard

_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT, signal.SIGSTOP}
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL}
#: What the supervisor takes in, and the agent is deaf to. All three stop and continue together.
SIGNALS = signal.valid_signals() - _JOB_CONTROL - _FAULTS
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)
_AGENT_EXIT_SECONDS = 2.0


def main() -> None:
    channel, agent, job = map(int, sys.argv[1:4])
    guarding = threading.Thread(target=guard.watch, args=(socket.socket(fileno=channel),))
    guarding.start()
    status = _wait(agent, job)
    guarding.join()
    remove_socket(sys.argv[4])
    _end_like(status)


def remove_socket(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
    with suppress(OSError):
        os.rmdir(os.path.dirname(path))


def _wait(agent: int, job: int) -> int:
    """Pass signals on until the job ends. It becomes our child when the agent, its parent, ends."""
    ended = select.poll()
    ended.register(os.pidfd_open(job), select.POLLIN)
    kill_agent_at = None
    while True:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == job:
                return child[1]
            if child[0] == agent:
                agent = 0
                if not ended.poll(0):
                    with suppress(OSError):
                        os.write(2, b"isn-agent: the agent has ended; the job goes on unplanned\n")
        if agent and ended.poll(0):
            kill_agent_at = kill_agent_at or time.monotonic() + _AGENT_EXIT_SECONDS
            if time.monotonic() > kill_agent_at:
                os.kill(agent, signal.SIGKILL)
        got = signal.sigtimedwait(SIGNALS, 0.5)
        if got and _is_for_the_job(got):
            with suppress(OSError):
                os.kill(job, got.si_signo)


def _is_for_the_job(got: signal.struct_siginfo) -> bool:
    # The terminal signals the whole group, and so has told the job already.
    from_terminal = got.si_signo in _FROM_TERMINAL and got.si_code > 0
    return not from_terminal and got.si_signo != signal.SIGCHLD and got.si_pid != os.getpid()


def _end_like(status: int) -> NoReturn:
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.raise_signal(number)
        os._exit(128 + number)
    os._exit(os.WEXITSTATUS(status))
