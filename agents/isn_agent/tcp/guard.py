"""The guard: a small process that lifts the agent's caps if the agent dies or stalls.

The kernel never lifts a cap by itself. So before the agent sets one on another process's socket,
and a few times a second after that, it sends the guard the list of all that it has set.
A cap that is not in the list is the program's own, and is never touched.
"""

import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from struct import Struct

from isn_agent.linux.processes import Holder, borrowed, find_holders, is_gone
from isn_agent.tcp import sockets

#: A `Holder`, and three caps, each 0 for none: the socket's own, the one that the agent has set,
#: and the one that it is about to set.
ENTRY = Struct("=QIIddd")
MAX_ENTRIES = 4096
PATIENCE_SECONDS = 1.0
#: Each list opens with HEARD and is answered by it. LIFTED says that the caps are gone.
HEARD, LIFTED = b"h", b"l"


def command(module: str, *arguments: object) -> list[str]:
    """Return a command line that runs a module's `main` with the standard library alone."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", code, *map(str, arguments)]


def watch(channel: socket.socket) -> None:
    """Return, with every cap lifted, once the agent is gone."""
    capped, waiting = b"", False
    while True:
        channel.settimeout(PATIENCE_SECONDS if waiting else None)
        try:
            message = channel.recv(len(HEARD) + MAX_ENTRIES * ENTRY.size)
        except ConnectionResetError:  # it left an answer unread; its last list may still follow
            continue
        except TimeoutError:
            lift(capped)
            answer, waiting = LIFTED, False
        else:
            if not message:
                lift(capped)
                return
            capped = message[len(HEARD) :]
            answer, waiting = HEARD, bool(capped)
        channel.setblocking(False)
        with suppress(OSError):
            channel.send(answer, socket.MSG_NOSIGNAL)


def lift(capped: bytes) -> bool:
    """Put back the sockets' own caps. Return False if the right to do so was lacking."""
    # A socket's last entry counts.
    entries = {entry[0]: entry for entry in ENTRY.iter_unpack(capped)}
    allowed = True
    moved = set()
    for inode, pid, fd, *caps in entries.values():
        try:
            _restore(Holder(inode, pid, fd), *caps)
        except OSError as error:
            allowed = allowed and is_gone(error)
            moved.add(inode)
    for holder in find_holders(moved):
        with suppress(OSError):
            _restore(holder, *entries[holder.inode][3:])
    return allowed


def _restore(holder: Holder, own_bps: float, *agents_bps: float) -> None:
    with borrowed(holder) as sock:
        if sockets.pacing_bps(sock) in agents_bps:
            sockets.pace(sock, own_bps or None)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # it ends after the agent
        signal.signal(number, signal.SIG_IGN)
    watch(socket.socket(fileno=int(sys.argv[1])))
