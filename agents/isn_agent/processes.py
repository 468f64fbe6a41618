"""Other processes and their sockets, through /proc. The guard uses it too, so it stays light."""

import ctypes
import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_PIDFD_GETFD = 438
_PR_SET_CHILD_SUBREAPER = 36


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


def descendants(root: int) -> list[int]:
    children = defaultdict(list)
    for pid in all_pids():
        if fields := read(pid, "stat").rpartition(")")[2].split(maxsplit=2):
            children[int(fields[1])].append(pid)
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def adopt_orphans() -> None:
    """Keep this process the ancestor of its descendants, even of those whose parents end."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def sockets_of(pid: int) -> Iterator[Holder]:
    """Yield a process's sockets. Raises OSError if it has ended or is closed to us."""
    for name in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                yield Holder(int(target[8:-1]), pid, int(name))


def copy_descriptor(pidfd: int, fd: int) -> int:
    """Return a copy of another process's file descriptor."""
    if (copy := int(_libc.syscall(_PIDFD_GETFD, pidfd, fd, 0))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return copy


@contextmanager
def borrowed(holder: Holder) -> Iterator[socket.socket]:
    """Give a copy of the socket. It must be brief: the connection stays open while a copy is."""
    pidfd = os.pidfd_open(holder.pid)
    try:
        copy = copy_descriptor(pidfd, holder.fd)
    finally:
        os.close(pidfd)
    try:
        if os.readlink(f"/proc/self/fd/{copy}") != f"socket:[{holder.inode}]":
            raise FileNotFoundError("the descriptor now stands for something else")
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
