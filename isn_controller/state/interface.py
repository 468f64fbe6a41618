"""What every store does. Its calls block, and records are compressed JSON under text keys."""

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from isn_controller.errors import InputError

#: Covers the layout of each store, and the records in `records`. Every earlier one is read too.
VERSION = 2
_JSON = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class StoreError(Exception):
    """The store cannot be read or written now."""


class Damaged(NamedTuple):
    """Stands for a record that cannot be decoded."""

    cause: str


class Role(NamedTuple):
    leads: bool
    #: The leader's. It is 0 where there is no election, or no leader.
    generation: int = 0
    leader: str = ""


class Store(Protocol):
    name: str

    def campaign(self, address: str, report: Callable[[Role | InputError], None]) -> None:
        """From now on, report each change of role, from any thread."""

    def resign(self, generation: int) -> None:
        """Give up this term as the leader, if it still runs. This does not block."""

    def load(self) -> dict[str, Any]:
        """Return every record, or `Damaged` in its place."""

    def write(self, records: Mapping[str, Any], durable: bool) -> None:
        """None removes a record. A durable write outlasts a power cut, and takes all of its
        orders or none."""

    def maintain(self) -> None:
        """Do what keeps the store usable, or raise StoreError. This is called every second."""

    def removal(self, key: str) -> str:
        """Return the command by which an operator deletes a record."""

    def close(self) -> None: ...


def is_order(key: str) -> bool:
    """An order cannot be worked out again if it is lost. Every other record can."""
    return key.startswith("orders/")


def check_version(store: str, version: object) -> None:
    if str(version) not in map(str, range(1, VERSION + 1)):
        raise InputError(
            f"{store} holds state of version {version!s:.20}, and this release reads up to "
            f"version {VERSION}; use a later release, or give another --state"
        )


def encode(record: Any) -> bytes:
    """A record may be given already encoded."""
    if isinstance(record, bytes):
        return record
    return zlib.compress(_JSON.encode(record).encode(), 1)


def encode_in_pieces(record: Any) -> bytes:
    """For a large record, where one call would keep the interpreter from the event loop for long.

    Each use leaves cycles of garbage, so thousands of small records would bring long collections.
    """
    packer = zlib.compressobj(1)
    pieces = [packer.compress(piece.encode()) for piece in _JSON.iterencode(record)]
    return b"".join([*pieces, packer.flush()])


def decode(value: bytes) -> Any:
    try:
        return json.loads(zlib.decompress(value))
    except (zlib.error, ValueError, RecursionError) as error:
        return Damaged(str(error))
