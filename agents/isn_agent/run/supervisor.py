"""The first process of `isn-agent run`: it is the agent's guard, and stands in for the job."""

import os
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from isn_agent.linux import processes
from isn_agent.run.witness import Witness
from isn_agent.tcp import guard

_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT, signal.SIGSTOP}
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL}
#: What the supervisor takes in, and the agent is deaf to.
SIGNALS = signal.valid_signals() - _JOB_CONTROL - _FAULTS
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)
_AGENT_EXIT_SECONDS, _POLL_SECONDS = 2.0, 0.5


def main() -> None:
    to_agent, to_witness, agent, witness_pid, job = map(int, sys.argv[1:6])
    witness = Witness(socket.socket(fileno=to_witness), witness_pid)
    supervise(socket.socket(fileno=to_agent), witness, agent, job, sys.argv[6])


def supervise(
    channel: socket.socket, witness: Witness, agent: int, job: int, folder: str
) -> NoReturn:
    processes.set_name(processes.SUPERVISOR_NAME)
    guarding = threading.Thread(target=guard.watch, args=(channel,))
    try:
        guarding.start()
        threading.Thread(target=_end_stalled_agent, args=(agent, job), daemon=True).start()
    except RuntimeError:  # a limit on threads or memory; failing here would kill the job
        os.kill(agent, signal.SIGKILL)
    status = _wait(witness, agent, job)
    # An ending agent hands the job over a moment before it can be reaped itself.
    with suppress(ChildProcessError):
        os.waitpid(agent, 0)
    witness.end()
    if guarding.is_alive():
        guarding.join()
    remove_folder(folder)
    _end_like(status)


def say(text: str) -> None:
    """Write to standard error, which may be closed or broken."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"isn-agent: {text}\n"))


def remove_folder(folder: str) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)


def _wait(witness: Witness, agent: int, job: int) -> int:
    """Pass signals on until the job ends. It becomes our child when the agent, its parent, ends."""
    while True:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == job:
                return child[1]
            if child[0] == agent and (state := processes.status(job)) and not state.ended:
                say("the agent has ended; the job goes on unplanned")
        got = signal.sigwaitinfo(SIGNALS)
        with suppress(OSError):
            if _is_for_the_job(got, job, witness):
                os.kill(job, got.si_signo)


def _is_for_the_job(got: signal.struct_siginfo, job: int, witness: Witness) -> bool:
    from_kernel = got.si_code > 0
    if got.si_pid == os.getpid() or (got.si_signo == signal.SIGCHLD and from_kernel):
        return False
    if os.getpgid(job) != os.getpgrp():
        return True
    if got.si_signo in _FROM_TERMINAL and from_kernel:
        return False  # the terminal has told the whole group
    return not witness.also_got(got)


def _end_stalled_agent(agent: int, job: int) -> None:
    """The agent withdraws its flows and ends with the job. If it does not, it is made to."""
    waited = 0.0
    while (state := processes.status(job)) and state.parent == agent:
        if waited >= _AGENT_EXIT_SECONDS:
            os.kill(agent, signal.SIGKILL)
        waited += _POLL_SECONDS * state.ended
        time.sleep(_POLL_SECONDS)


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
