"""Records in etcd, which only the elected controller can write."""

import logging
import shlex
import ssl
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from isn_controller.errors import InputError
from isn_controller.store.election import LEADER, Election
from isn_controller.store.gateway import Gateway, value_of
from isn_controller.store.interface import Role, StoreError, decode, encode

log = logging.getLogger(__name__)

#: A transaction's limits, just under etcd's defaults.
MAX_OPERATIONS, MAX_BYTES = 128, 1_500_000
_RECORDS, _PAGE, _TIMEOUT_SECONDS = "records/", 512, 3.0


class EtcdStore:
    def __init__(self, url: str, tls: ssl.SSLContext | None) -> None:
        self.name, self._etcd = url, Gateway(url, tls)
        self._election: Election | None = None
        #: Of the term that was loaded. What an earlier one left unwritten must not land in it.
        self._revision = "-1"

    def campaign(self, address: str, report: Callable[[Role | InputError], None]) -> None:
        self._election = Election(self._etcd, self.name, address, report)
        self._election.start()

    def resign(self, generation: int) -> None:
        if self._election:
            self._election.resigned = generation

    def load(self) -> dict[str, Any]:
        if not (term := self._election and self._election.term):
            raise StoreError("this controller no longer leads")
        etcd, records, start, self._revision = self._etcd, {}, _RECORDS, term.revision
        span = {"range_end": etcd.key(_RECORDS[:-1] + "0"), "limit": _PAGE}  # "0" follows "/"
        while True:
            page = etcd.call("kv/range", _TIMEOUT_SECONDS, key=etcd.key(start), **span)
            for entry in page.get("kvs", ()):
                key = etcd.name(entry).removeprefix(_RECORDS)
                records[key], start = decode(value_of(entry)), f"{_RECORDS}{key}\0"
            if not page.get("more"):
                return records

    def write(self, records: Mapping[str, Any], durable: bool) -> None:
        transactions = list(self._transactions(records, durable))
        if durable and len(transactions) > 1:
            raise StoreError(
                f"etcd takes {MAX_OPERATIONS} jobs and {MAX_BYTES / 1e6:g} MB of compressed "
                "intents at a time; submit fewer at once"
            )
        for operations in transactions:
            try:
                written = self._etcd.transact(LEADER, self._revision, operations, _TIMEOUT_SECONDS)
            except StoreError as error:
                raise StoreError(
                    f"{error}" + "; if etcd got it, it may yet take effect" * durable
                ) from None
            if not written:
                raise StoreError("this controller no longer leads")

    def maintain(self) -> None:
        if self._election and self._election.failure:
            raise StoreError(self._election.failure)

    def removal(self, key: str) -> str:
        return f"etcdctl del {shlex.quote(self._etcd.prefix.decode() + _RECORDS + key)}"

    def close(self) -> None:
        if self._election:
            self._election.end()

    def _transactions(self, records: Mapping[str, Any], durable: bool) -> Iterator[list[Any]]:
        operations: list[Any] = []
        total = 0
        for key, record in records.items():
            value = b"" if record is None else encode(record)
            if len(value) > MAX_BYTES:
                cause = f"{key!r} is larger than etcd's {MAX_BYTES / 1e6:g} MB"
                if durable:
                    raise StoreError(cause)
                log.warning("not storing assignments: %s", cause)
                value = b""
            size = len(value) + 2 * len(key)
            if operations and (len(operations) == MAX_OPERATIONS or total + size > MAX_BYTES):
                yield operations
                operations, total = [], 0
            delete = {"request_delete_range": {"key": self._etcd.key(_RECORDS + key)}}
            operations.append(self._etcd.put(_RECORDS + key, value) if value else delete)
            total += size
        yield operations
