"""Users' files: reading them within limits, and checking that one can be written."""

import os
from collections.abc import Iterable
from pathlib import Path

import webencodings

from isn_controller.errors import InputError

MAX_BYTES = 256 << 20


def read_bytes(path: Path, most_bytes: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise InputError(f"{path}: larger than the limit of {most_bytes >> 20} MiB")
    return data


def read_text(path: Path, most_bytes: int = MAX_BYTES) -> str:
    """Return a file in UTF-8, or in UTF-16 with a byte-order mark."""
    try:
        text: str = webencodings.decode(read_bytes(path, most_bytes), "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save it as UTF-8") from None
    return text


def check_writable(path: Path, inputs: Iterable[Path | str] = ()) -> None:
    """Fail now, rather than after the work that the report describes. Never write over an input.

    An input that names no file, such as a built-in topology, is passed over.
    """
    for source in inputs:
        if os.path.isfile(path) and os.path.isfile(source) and path.samefile(source):
            raise InputError(f"cannot write {path}: it is the input {source}; choose another name")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing or read-only")
