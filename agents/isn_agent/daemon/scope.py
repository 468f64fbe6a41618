"""Which processes an agent looks after, and which of them owns a socket."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from isn_agent.linux import processes
from isn_agent.linux.cgroups import Cgroups
from isn_agent.linux.processes import Holder
from isn_agent.settings import job_name

#: Returns the processes in it now.
Scope = Callable[[], Iterable[int]]


class Owner(NamedTuple):
    job: str
    #: None if the process does not show its descriptors.
    holder: Holder | None


def own_descendants() -> list[int]:
    return processes.living(os.getpid())


def host_scope(uids: Collection[int], cgroups: Cgroups) -> Scope:
    """Return the processes of any of these users or cgroups, but not those of `isn-agent run`."""

    def members() -> list[int]:
        pids = processes.living()
        listed = cgroups.members(pids)
        return [pid for pid in pids if pid in listed or (uids and processes.uid(pid) in uids)]

    return members


def owners(scope: Scope, uid_of_socket: Mapping[int, int]) -> dict[int, Owner]:
    """Return, by inode, the owners of those of these sockets that are in the scope.

    If a process in it hides its descriptors, it is taken to own those of its user's sockets that
    no visible process has.
    """
    found: dict[int, Owner] = {}
    hidden = {}
    for pid in scope():
        try:
            held = [h for h in processes.sockets_of(pid) if h.inode in uid_of_socket]
        except PermissionError:
            hidden[processes.uid(pid)] = pid
        except OSError:
            continue
        else:
            job = _job(pid) if held else ""
            found |= {holder.inode: Owner(job, holder) for holder in held}
    unclaimed = {i for i, uid in uid_of_socket.items() if uid in hidden and i not in found}
    for inode in unclaimed - {holder.inode for holder in processes.find_holders(unclaimed)}:
        found[inode] = Owner(_job(hidden[uid_of_socket[inode]]), None)
    return found


def _job(pid: int) -> str:
    return job_name(processes.environment(pid), processes.read(pid, "comm"))
