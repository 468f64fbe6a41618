"""One SQLite file of records: reading all of it, and writing all of it."""

import os
import sqlite3
import stat
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from isn_controller.state.interface import VERSION, check_version

#: Encoded records, by encoded key.
Rows = dict[bytes, bytes]
_APPLICATION_ID = int.from_bytes(b"ISN1", "big")


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}-{suffix}")


def read(path: Path) -> Rows:
    """Return the rows, with those that a killed writer left in the write-ahead log."""
    with closing(sqlite3.connect(path, timeout=2)) as db:
        # An exclusive reader needs no shared-memory file, so it works on a full disk.
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            return {}
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is some other program's database")
        check_version(str(path), db.execute("PRAGMA user_version").fetchone()[0])
        columns = "CAST(ifnull(key, '') AS BLOB), CAST(ifnull(value, '') AS BLOB)"
        return dict(db.execute(f"SELECT {columns} FROM records"))


def replace(path: Path, rows: Mapping[bytes, bytes], like: Path) -> None:
    """Put a new file at `path` in one step. Whoever is reading the old one still gets it whole."""
    new = beside(path, "new")
    try:
        new.unlink(missing_ok=True)
        os.close(open_private(new, like))
        with closing(sqlite3.connect(new)) as db:
            db.executescript(f"""
                PRAGMA journal_mode = OFF;
                PRAGMA synchronous = FULL;
                BEGIN;
                CREATE TABLE records (key BLOB PRIMARY KEY, value BLOB NOT NULL);
                PRAGMA application_id = {_APPLICATION_ID};
                PRAGMA user_version = {VERSION};
            """)
            db.executemany("INSERT INTO records VALUES (?, ?)", rows.items())
            db.commit()
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
    # SQLite would apply the old file's log to the new one.
    beside(path, "wal").unlink(missing_ok=True)


def remove(path: Path) -> None:
    beside(path, "wal").unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_private(path: Path, like: Path) -> int:
    """Open a file, with the owner and rights of `like` if that exists, and none for others."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with suppress(FileNotFoundError, PermissionError):
        model = like.stat()
        os.fchown(descriptor, model.st_uid, model.st_gid)
        os.fchmod(descriptor, model.st_mode & stat.S_IRWXG | 0o600)
    return descriptor
