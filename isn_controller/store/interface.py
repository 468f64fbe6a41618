"""What every store does. Its calls block, and records are compressed JSON under text keys."""

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from isn_controller.errors import InputError

#: Covers the layout of each store, and the records in `control.records`.
VERSION = 1
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class StoreError(Exception):
    """The store cannot be read or written now."""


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

    def load(self) -> dict[str, Any]: ...

    def write(self, records: Mapping[str, Any], durable: bool) -> None:
        """None removes a record. A durable write is all or nothing, and outlasts a power cut."""

    def close(self) -> None: ...


def check_version(store: str, version: object) -> None:
    if str(version) != str(VERSION):
        raise InputError(
            f"{store} holds state of version {version!s:.20}, and this release reads version "
            f"{VERSION}; use a later release, or give another --state"
        )


def encode(record: Any) -> bytes:
    return zlib.compress(_to_json(record).encode(), 1)


def decode(store: str, key: str, value: bytes) -> Any:
    try:
        return json.loads(zlib.decompress(value))
    except (zlib.error, ValueError, TypeError) as error:
        raise InputError(f"{store}: the record {key!r} is damaged ({error})") from None
