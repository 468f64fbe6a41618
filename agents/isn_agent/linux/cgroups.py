"""Which processes are in a cgroup, also when the agent has a cgroup namespace of its own.

There /proc names cgroups from the namespace's root, as `/../../other`, and the host's names are
lost. The host's tree, if it is mounted, still has them, and lists each cgroup's processes.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from isn_agent.linux import processes

_OUTSIDE = "/.."


class Cgroups:
    """Some cgroups, and all below them."""

    def __init__(self, names_or_folders: Iterable[str]) -> None:
        """Raise ValueError for one that could never match a process."""
        roots = _mounts()
        names = [_name(text, roots) for text in names_or_folders]
        self._prefixes = tuple(f"{name}/" for name in names)
        host_trees = [mount for mount, root in roots.items() if root.startswith(_OUTSIDE)]
        self._folders = [mount + name for mount in host_trees for name in names if name]
        for name in filter(None, names):
            reachable = host_trees or any(os.path.isdir(mount + name) for mount in roots)
            if not reachable and _sees_other_namespaces():
                raise ValueError(
                    f"--cgroup {name}: this container has its own cgroup namespace, which hides "
                    "the host's names; mount the host's /sys/fs/cgroup in it, read-only"
                )

    def members(self, pids: Iterable[int]) -> set[int]:
        """Return those of these processes that are in the cgroups now."""
        if not self._prefixes:
            return set()
        listed: set[int] = set()
        for top in self._folders:
            for folder, _, _ in os.walk(top):
                with suppress(OSError):  # it has just gone
                    listed.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
        return {pid for pid in pids if pid in listed or self._is_named(pid)}

    def _is_named(self, pid: int) -> bool:
        return any(f"{name}/".startswith(self._prefixes) for name in _cgroups_of(pid))


def _cgroups_of(pid: int) -> list[str]:
    return [line.split(":", 2)[-1] for line in processes.read(pid, "cgroup").splitlines()]


def _sees_other_namespaces() -> bool:
    names = (name for pid in processes.all_pids() for name in _cgroups_of(pid))
    return any(name.startswith(_OUTSIDE) for name in names)


def _mounts() -> dict[str, str]:
    """Return where cgroup trees are mounted, each with the cgroup at its top."""
    found = {}
    for line in processes.read(os.getpid(), "mountinfo").splitlines():
        place, _, filesystem = line.partition(" - ")
        if filesystem.startswith("cgroup"):
            root, mount = place.split()[3:5]
            found[mount] = root
    return found


def _name(text: str, mounts: Iterable[str]) -> str:
    """Return a cgroup's name, given that or its folder. The root's is empty."""
    path = os.path.normpath("/" + text.lstrip("/"))
    for mount in (*sorted(mounts, key=len, reverse=True), "/sys/fs/cgroup"):
        if f"{path}/".startswith(f"{mount}/"):
            return path.removeprefix(mount)
    return path.rstrip("/")
