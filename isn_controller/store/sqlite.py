"""Records in a SQLite file, which one controller holds at a time."""

import sqlite3
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from isn_controller.errors import InputError, UnavailableError
from isn_controller.store.interface import VERSION, Role, StoreError, check_version, decode, encode

MEMORY = ":memory:"
_APPLICATION_ID = int.from_bytes(b"ISN1", "big")


class SqliteStore:
    def __init__(self, path: str) -> None:
        self.name = "memory" if path == MEMORY else path
        try:
            if path != MEMORY:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, timeout=2, check_same_thread=False)
            self._prepare()
        except (sqlite3.Error, OSError) as error:
            cause = "another controller is using it" if "locked" in str(error) else str(error)
            if any(word in cause for word in ("is full", "No space", "I/O")):
                raise UnavailableError(f"cannot keep state in {path}: {cause}") from None
            raise InputError(f"cannot keep state in {path}: {cause}; change --state") from None

    def _prepare(self) -> None:
        """A file that exists is only locked, so that it opens on a full disk."""
        db = self._db
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        if db.execute("SELECT 1 FROM sqlite_master").fetchone():
            if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise sqlite3.DatabaseError("it is some other program's database")
            check_version(self.name, db.execute("PRAGMA user_version").fetchone()[0])
            return
        db.executescript(f"""
            PRAGMA journal_mode = WAL;
            BEGIN;
            CREATE TABLE records (key BLOB PRIMARY KEY, value BLOB NOT NULL);
            PRAGMA application_id = {_APPLICATION_ID};
            PRAGMA user_version = {VERSION};
            COMMIT;
        """)

    def campaign(self, address: str, report: Callable[[Role | InputError], None]) -> None:
        report(Role(leads=True))

    def resign(self, generation: int) -> None:
        """Nobody else could lead."""

    def load(self) -> dict[str, Any]:
        try:
            rows = self._db.execute("SELECT key, value FROM records").fetchall()
        except sqlite3.Error as error:
            raise InputError(f"cannot read {self.name}: {error}") from None
        return {key.decode(): decode(self.name, key.decode(), value) for key, value in rows}

    def write(self, records: Mapping[str, Any], durable: bool) -> None:
        gone = [(key.encode(),) for key, record in records.items() if record is None]
        rows = [(k.encode(), encode(record)) for k, record in records.items() if record is not None]
        try:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with self._db:
                self._db.executemany("DELETE FROM records WHERE key = ?", gone)
                self._db.executemany("REPLACE INTO records VALUES (?, ?)", rows)
        except sqlite3.Error as error:
            raise StoreError(f"cannot write {self.name}: {error}") from None

    def close(self) -> None:
        self._db.close()
