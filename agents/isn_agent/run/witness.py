"""Telling a signal for the supervisor alone from one that the job has had too.

The kernel does not say whether a signal went to one process, to its group or to its whole cgroup.
So an idle process stands beside the job, with the same parent, group and cgroup. What reached it
has reached the job, and must not be passed on a second time. It runs as a script, without the
rest of the package, to stay small.
"""

import fcntl
import os
import signal
import socket
import sys
import time
from collections import deque
from contextlib import suppress

#: systemd and Slurm signal a cgroup's processes one by one. They get this long to reach the rest.
_SPREAD_SECONDS = 0.05
_ANSWER_SECONDS, _MEMORY_SECONDS = 2.0, 2.0
_YES, _NO = b"y", b"n"


class Witness:
    """The supervisor's side."""

    def __init__(self, channel: socket.socket, pid: int) -> None:
        channel.settimeout(_ANSWER_SECONDS)
        self._channel = channel
        self._pid = pid

    def also_got(self, got: signal.struct_siginfo) -> bool:
        """If the witness is dead or stalled, say no: a signal twice is better than none."""
        for pause in (0, _SPREAD_SECONDS):
            time.sleep(pause)
            try:
                self._channel.send(_name(got), socket.MSG_NOSIGNAL)
                if self._channel.recv(1) == _YES:
                    return True
            except OSError:
                self._channel.close()
                break
        return False

    def end(self) -> None:
        """Leave no orphan. Once the agent has ended, the witness is the supervisor's child."""
        with suppress(ChildProcessError):
            if self._pid and not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


def _name(got: signal.struct_siginfo) -> bytes:
    return b"%d from %d" % (got.si_signo, got.si_pid)


def main() -> None:
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("isn-witness")
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    channel = socket.socket(fileno=int(sys.argv[1]))
    # A question raises SIGIO, so that one call waits for both signals and questions.
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    heard: deque[tuple[bytes, float]] = deque(maxlen=256)
    while True:
        try:
            question = channel.recv(64)
        except BlockingIOError:
            heard.append((_name(signal.sigwaitinfo(blocked)), time.monotonic()))
            continue
        if not question:
            return
        while got := signal.sigtimedwait(blocked, 0):
            heard.append((_name(got), time.monotonic()))
        since = time.monotonic() - _MEMORY_SECONDS
        matches = [entry for entry in heard if entry[0] == question and entry[1] > since]
        if matches:
            heard.remove(matches[0])
        channel.send(_YES if matches else _NO)


if __name__ == "__main__":
    main()
