"""Other processes and their sockets, through /proc. The guard uses it too, so it stays light."""

import ctypes
import errno
import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
#: What the processes of `isn-agent run` are called. Other agents leave all below them alone.
SUPERVISOR_NAME, SIDECAR_NAME = "isn-supervisor", "isn-sidecar"


class Status(NamedTuple):
    name: str
    parent: int
    ended: bool


class Holder(NamedTuple):
    """Where a socket was last seen."""

    inode: int
    pid: int
    fd: int


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def read(pid: int, name: str) -> str:
    """Return one of a process's files, or nothing if it has ended or is closed to us."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as file:
        return file.read()
    return ""


def environment(pid: int) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in read(pid, "environ").split("\0"))


def uid(pid: int) -> int | None:
    """Return the effective user of a process or thread."""
    ids = read(pid, "status").partition("\nUid:")[2].split(maxsplit=2)
    return int(ids[1]) if ids else None


def status(pid: int) -> Status | None:
    name, _, rest = read(pid, "stat").partition("(")[2].rpartition(")")
    fields = rest.split(maxsplit=19)
    # A process whose first thread has ended looks like a zombie, but for its count of threads.
    return Status(name, int(fields[1]), fields[0] == "Z" and fields[17] == "1") if fields else None


def living(under: int | None = None) -> list[int]:
    """Return a process's descendants, or all processes; but not the jobs of other sidecars."""
    found = {pid: state for pid in all_pids() if (state := status(pid))}
    children = defaultdict(list)
    for pid, state in found.items():
        children[state.parent].append(pid)
    if under is None:
        queue = [pid for pid, state in found.items() if state.parent not in found]
    else:
        queue = children.pop(under, [])
    for pid in queue:
        if found[pid].name not in (SUPERVISOR_NAME, SIDECAR_NAME):
            queue += children.pop(pid, [])
    return [pid for pid in queue if not found[pid].ended]


def set_name(name: str) -> None:
    _libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def adopt_orphans(adopt: bool = True) -> None:
    """Keep this process the ancestor of its descendants, even of those whose parents end."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def sockets_of(pid: int) -> Iterator[Holder]:
    """Yield a process's sockets. Raises OSError if it has ended or is closed to us."""
    for name in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                yield Holder(int(target[8:-1]), pid, int(name))


def copy_descriptor(pid: int, fd: int) -> int:
    """Return a copy of another process's descriptor. Some builds of Python lack `pidfd_open`."""
    pidfd = _call(_PIDFD_OPEN, pid, 0)
    try:
        return _call(_PIDFD_GETFD, pidfd, fd, 0)
    finally:
        os.close(pidfd)


def _call(number: int, *arguments: int) -> int:
    if (result := int(_libc.syscall(number, *arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def is_gone(error: OSError) -> bool:
    """Tell whether `borrowed` failed because the holder no longer has the socket."""
    return error.errno in (errno.ENOENT, errno.ESRCH, errno.EBADF, errno.EINVAL)


@contextmanager
def borrowed(holder: Holder) -> Iterator[socket.socket]:
    """Give a copy of the socket. It must be brief: the connection stays open while a copy is."""
    copy = copy_descriptor(holder.pid, holder.fd)
    try:
        if os.readlink(f"/proc/self/fd/{copy}") != f"socket:[{holder.inode}]":
            raise OSError(errno.EBADF, "the descriptor now stands for something else")
        sock = socket.socket(fileno=copy)
    except BaseException:
        os.close(copy)
        raise
    with sock:
        yield sock


def find_holders(inodes: Iterable[int]) -> list[Holder]:
    """Return who holds these sockets now, for those that are still open."""
    wanted, found = set(inodes), {}
    for pid in all_pids() if wanted else ():
        with suppress(OSError):
            found.update({h.inode: h for h in sockets_of(pid) if h.inode in wanted})
    return list(found.values())
