"""The guard: a small process that lifts the agent's caps if the agent dies or stalls.

The kernel never lifts a cap by itself. So before the agent sets one on another process's socket,
and a few times a second after that, it sends the guard the list of all that it has set.
"""

import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from struct import Struct

from isn_agent import tcp
from isn_agent.processes import Holder, borrowed, find_holders

#: A `Holder`, and the cap that the socket had of its own, or 0.
ENTRY = Struct("=QIId")
MAX_ENTRIES = 4096
PATIENCE_SECONDS = 1.0
#: Each list opens with HEARD and is answered by it. LIFTED says that the caps are gone.
HEARD, LIFTED = b"h", b"l"


def command(module: str, *arguments: object) -> list[str]:
    """Return a command line that runs a module's `main` with the standard library alone."""
    root = str(Path(__file__).parents[1])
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
            _lift(capped)
            answer, waiting = LIFTED, False
        else:
            if not message:
                _lift(capped)
                return
            capped = message[len(HEARD) :]
            answer, waiting = HEARD, bool(capped)
        channel.setblocking(False)
        with suppress(OSError):
            channel.send(answer, socket.MSG_NOSIGNAL)


def _lift(capped: bytes) -> None:
    own_bps = {Holder(*place): bps or None for *place, bps in ENTRY.iter_unpack(capped)}
    moved = {holder.inode: bps for holder, bps in own_bps.items() if not _restore(holder, bps)}
    for holder in find_holders(moved):
        _restore(holder, moved[holder.inode])


def _restore(holder: Holder, bps: float | None) -> bool:
    with suppress(OSError), borrowed(holder) as sock:
        tcp.pace(sock, bps)
        return True
    return False


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # it ends after the agent
        signal.signal(number, signal.SIG_IGN)
    watch(socket.socket(fileno=int(sys.argv[1])))
