"""System calls and commands that the testbed needs."""

import ctypes
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from isn_controller.errors import UnavailableError

#: A prefix for switches, controller and agents, which on hardware do not queue behind ranks for a
#: core. Where the priority is denied, `nice` runs the command all the same.
FAVOURED = ["nice", "-n", "-10"]

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG = 1


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def join_namespace(fd: int) -> None:
    _checked(_libc.setns(fd, 0))


def signal_on_parent_death(number: int) -> None:
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, number))


def favour_session(pid: int) -> None:
    """Where Linux shares the CPU between sessions first, `nice` counts only within each."""
    with suppress(OSError):
        Path(f"/proc/{pid}/autogroup").write_text(FAVOURED[-1])


def inside(pid: int, command: Sequence[str]) -> list[str]:
    """Return a command line that runs `command` in a process's network; 1 is the lab's own."""
    return [*command] if pid == 1 else ["mnexec", "-a", str(pid), *command]


def named(name: str, command: Sequence[str]) -> list[str]:
    """Return a command line that runs `command` with a host name of its own."""
    script = 'printf %.64s "$0" > /proc/sys/kernel/hostname && exec "$@"'
    return ["unshare", "--uts", "sh", "-c", script, name, *command]


def spawn_as(pid: int, name: str, command: Sequence[str], log: Path) -> None:
    """Start a daemon of a host or router, with a /var/tmp of its own. It ends with the lab."""
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /var/tmp && exec "$@"', "sh"]
    with log.open("wb") as file:
        line = inside(pid, [*FAVOURED, *private, *named(name, command)])
        subprocess.Popen(line, stdout=file, stderr=file)


def set_network_settings(pid: int, values: Mapping[str, int]) -> None:
    """Write files under /proc/sys/net, in a process's network."""
    script = [f"echo {value} > /proc/sys/net/{key}" for key, value in values.items()]
    run(inside(pid, ["sh", "-e"]), script)


def run(command: Sequence[str], lines: Sequence[str] = ()) -> str:
    """Return a command's output, given lines of input."""
    text = "".join(f"{line}\n" for line in lines)
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
