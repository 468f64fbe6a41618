"""System calls and commands that the testbed needs."""

import ctypes
import os
import subprocess
from collections.abc import Sequence

from isn_controller.errors import UnavailableError

#: A prefix for switches, controller and agents, which on hardware do not queue behind ranks for a
#: core. Where the priority is denied, `nice` runs the command all the same.
FAVOURED = ["nice", "-n", "-10"]

_libc = ctypes.CDLL(None, use_errno=True)
_PIDFD_GETFD = 438
_PR_SET_PDEATHSIG = 1


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def join_namespace(fd: int) -> None:
    _checked(_libc.setns(fd, 0))


def copy_descriptor(pidfd: int, fd: int) -> int:
    """Return a copy of another process's file descriptor."""
    return _checked(_libc.syscall(_PIDFD_GETFD, pidfd, fd, 0))


def signal_on_parent_death(number: int) -> None:
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, number))


def run(command: Sequence[str], lines: Sequence[str] = ()) -> str:
    """Return a command's output, given lines of input."""
    text = "".join(f"{line}\n" for line in lines)
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
