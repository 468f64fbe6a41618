"""Records in SQLite files, which one controller holds at a time.

Orders are rare and must never be lost. So the state file is never changed in place: each order
writes a new one and renames it. A plain copy, taken at any moment, is then whole.

Other records change often and can be planned again. They go to FILE-plan, through a write-ahead
log, and damage there costs no order. A clean stop folds them into the state file.
"""

import fcntl
import hashlib
import logging
import os
import shlex
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from isn_controller.errors import InputError, UnavailableError
from isn_controller.state import sqlite_file
from isn_controller.state.interface import Role, StoreError, decode, encode, is_order
from isn_controller.state.sqlite_file import Rows, beside

log = logging.getLogger(__name__)

MEMORY = ":memory:"
#: None removes a row.
_Changes = dict[bytes, bytes | None]


class SqliteStore:
    def __init__(self, path: str) -> None:
        self.name = "memory" if path == MEMORY else path
        self._in_memory = path == MEMORY
        self._path = Path(os.path.realpath(path))
        self._plan_path = beside(self._path, "plan")
        #: All that the files hold, so that they can be written again if they are deleted.
        self._orders: Rows = {}
        self._plan: Rows = {}
        self._plan_db: sqlite3.Connection | None = None
        self._lock: BinaryIO | None = None
        #: Of the state file, as this store last left it.
        self._digest = b""
        self._stamp: tuple[int, ...] = ()
        if self._in_memory:
            return
        try:
            self._open()
        except (sqlite3.Error, OSError) as error:
            cause = "another controller is using it" if "locked" in str(error) else str(error)
            if any(word in cause for word in ("is full", "No space", "I/O")):
                raise UnavailableError(f"cannot keep state in {path}: {cause}") from None
            cure = "put a copy in its place, or " if "malformed" in cause else ""
            raise InputError(
                f"cannot keep state in {path}: {cause}; {cure}change --state"
            ) from None
        finally:
            if self._lock and not self._digest:
                self._lock.close()

    def campaign(self, address: str, report: Callable[[Role | InputError], None]) -> None:
        report(Role(leads=True))

    def resign(self, generation: int) -> None:
        """Nobody else could lead."""

    def load(self) -> dict[str, Any]:
        return {_name(key): decode(value) for key, value in (self._orders | self._plan).items()}

    def write(self, records: Mapping[str, Any], durable: bool) -> None:
        orders: _Changes = {}
        plan: _Changes = {}
        for name, record in records.items():
            changes = orders if is_order(name) else plan
            changes[_key(name)] = None if record is None else encode(record)
        with self._writing():
            if plan:
                self._write_plan(plan, durable)
            if orders:
                rows = dict(self._orders)
                _apply(orders, rows)
                self._save(rows)
                self._orders = rows

    def maintain(self) -> None:
        """Write again any file that has been deleted."""
        if self._in_memory:
            return
        with self._writing():
            if not self._path.exists():
                self._save(self._orders)
                log.warning("%s was deleted, and has been written again", self.name)
            elif _stamp(self._path) != self._stamp:
                self._check_unchanged()
            if self._plan and not (self._plan_db and self._plan_path.exists()):
                self._write_plan({}, durable=False)

    def removal(self, key: str) -> str:
        statement = f"DELETE FROM records WHERE hex(key) = '{_key(key).hex().upper()}'"
        return f'sqlite3 {shlex.quote(self.name)} "{statement}"'

    def close(self) -> None:
        self._close_plan()
        if self._lock and not self._lock.closed:
            with suppress(StoreError), self._writing():  # both files then stay as they are
                self._save(self._orders | self._plan)
                sqlite_file.remove(self._plan_path)
            self._lock.close()

    def _open(self) -> None:
        if self._path.exists() and not self._path.is_file():
            raise OSError("it is not a plain file")
        self._hold_lock()
        if not self._path.exists():
            sqlite_file.remove(self._plan_path)
            self._save({})
            return
        for key, value in sqlite_file.read(self._path).items():
            rows = self._orders if is_order(_name(key)) else self._plan
            rows[key] = value
        if self._plan_path.exists():
            try:
                self._plan = sqlite_file.read(self._plan_path)
            except (sqlite3.Error, InputError) as error:
                log.warning("%s is damaged (%s); planning again", self._plan_path, error)
        self._remember()
        with suppress(sqlite3.Error, OSError):  # a full disk must not prevent a start
            self._save(self._orders | self._plan)

    def _hold_lock(self) -> None:
        """Take the lock, or take it again if its file has been deleted."""
        path = beside(self._path, "lock")
        with suppress(FileNotFoundError):
            if self._lock and os.path.samestat(os.fstat(self._lock.fileno()), path.stat()):
                return
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.fdopen(sqlite_file.open_private(path, self._path), "rb")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise OSError("another controller is using it") from None
        if self._lock:
            self._lock.close()
        self._lock = lock

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            if not self._in_memory:
                self._hold_lock()
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot write {self.name}: {error}") from None

    def _save(self, rows: Rows) -> None:
        if self._in_memory:
            return
        with suppress(FileNotFoundError):
            self._check_unchanged()
        sqlite_file.replace(self._path, rows, like=self._path)
        self._remember()
        sqlite_file.sync_folder(self._path.parent)

    def _remember(self) -> None:
        self._stamp = _stamp(self._path)
        self._digest = _digest(self._path)

    def _check_unchanged(self) -> None:
        """Somebody may have put a backup here, which must not be written over."""
        stamp = _stamp(self._path)
        if self._path.stat().st_size == 0:
            self._path.unlink()
        elif _digest(self._path) != self._digest:
            raise OSError(
                "it was replaced or changed while in use; restart the controller to use what it "
                "now holds, or move it away to keep the orders that are in force"
            )
        self._stamp = stamp

    def _write_plan(self, changes: _Changes, durable: bool) -> None:
        _apply(changes, self._plan)
        if self._in_memory:
            return
        try:
            if self._plan_db and self._plan_path.exists():
                _update(self._plan_db, changes, durable)
                return
            self._close_plan()
            sqlite_file.replace(self._plan_path, self._plan, like=self._path)
            self._plan_db = sqlite3.connect(self._plan_path, check_same_thread=False)
            self._plan_db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL"
            )
        except sqlite3.Error:
            self._close_plan()  # the next write makes it anew
            raise

    def _close_plan(self) -> None:
        if self._plan_db:
            self._plan_db.close()
            self._plan_db = None


def holds_unused_orders(path: Path) -> bool:
    """Tell whether a file has orders, and no controller is running on it."""
    try:
        with suppress(FileNotFoundError), beside(path, "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return any(is_order(_name(key)) for key in sqlite_file.read(path))
    except (sqlite3.Error, OSError, InputError):
        return False


def _update(db: sqlite3.Connection, changes: _Changes, durable: bool) -> None:
    gone = [(key,) for key, value in changes.items() if value is None]
    rows = [(key, value) for key, value in changes.items() if value is not None]
    db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
    with db:
        db.executemany("DELETE FROM records WHERE key = ?", gone)
        db.executemany("REPLACE INTO records VALUES (?, ?)", rows)


def _apply(changes: _Changes, rows: Rows) -> None:
    for key, value in changes.items():
        if value is None:
            rows.pop(key, None)
        else:
            rows[key] = value


def _key(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _name(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
