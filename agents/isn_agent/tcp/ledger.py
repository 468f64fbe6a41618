"""The caps that an agent has set, on file, for when it and its guard are killed together.

The file holds the same lists that the guard gets, one after another. Its agent keeps it locked, so
a file that can be locked is a dead agent's, and the next agent lifts the caps in it.
"""

import fcntl
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from isn_agent.tcp import guard

log = logging.getLogger(__name__)

_PREFIX = "isn-caps-"
_MAX_BYTES = 1 << 20


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: tuple[int, str] | None = None
        self._size = 0
        self._last = b""
        self._warned = False

    def record(self, entries: bytes) -> None:
        """Note the list of all caps, before any of them is set. An empty one removes the file."""
        if entries == self._last:
            return
        try:
            if entries and self._file and self._size < _MAX_BYTES:
                self._append(self._file[0], entries)
            else:
                self._start_anew(entries)
            self._last = entries
        except OSError as error:
            self._size = _MAX_BYTES  # nothing may follow a torn entry
            if not self._warned:
                self._warned = True
                log.warning("cannot note caps in %s: %s", self._folder, error.strerror)

    def _append(self, descriptor: int, entries: bytes) -> None:
        self._size += len(entries)
        with open(descriptor, "ab", closefd=False) as file:
            file.write(entries)

    def _start_anew(self, entries: bytes) -> None:
        """The old file goes only when the new one is whole."""
        old = self._file
        new = None
        if entries:
            new = tempfile.mkstemp(prefix=_PREFIX, dir=self._folder)
            try:
                fcntl.flock(new[0], fcntl.LOCK_EX)
                self._size = 0
                self._append(new[0], entries)
            except OSError:
                _discard(*new)
                raise
        self._file = new
        if old:
            _discard(*old)


def _discard(descriptor: int, path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
    os.close(descriptor)


def lift_abandoned(folder: Path) -> bool:
    """Lift the caps that this user's dead agents noted in a folder. Tell whether there were any."""
    found = False
    for path in folder.glob(f"{_PREFIX}*"):
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), open(os.open(path, flags), "rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                continue
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not (entries := file.read()):
                continue  # its agent is about to lock it
            torn = len(entries) % guard.ENTRY.size
            if guard.lift(entries[: len(entries) - torn]):
                log.info("lifted any caps that a killed agent left behind")
                path.unlink()
                found = True
            else:
                log.warning("cannot lift the caps noted in %s; that takes CAP_SYS_PTRACE", path)
    return found
