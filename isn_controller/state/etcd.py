"""Records in etcd, which only the elected controller can write."""

import logging
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from aetcd import rpc

from isn_common.tls import Credentials
from isn_controller.errors import InputError
from isn_controller.state.cluster import Cluster
from isn_controller.state.election import LEADER, Election
from isn_controller.state.history import History
from isn_controller.state.interface import Role, StoreError, decode, encode

log = logging.getLogger(__name__)

#: A transaction's limits, just under etcd's defaults.
MAX_OPERATIONS, MAX_BYTES = 128, 1_500_000
_RECORDS, _PAGE, _TIMEOUT_SECONDS = "records/", 512, 3.0


class EtcdStore:
    def __init__(self, url: str, tls: Credentials | None) -> None:
        self.name, self._etcd = url, Cluster(url, tls)
        self._history = History(self._etcd)
        self._election: Election | None = None
        #: Of the term that was loaded. What an earlier one left unwritten must not land in it.
        self._revision = -1

    def campaign(self, address: str, report: Callable[[Role | InputError], None]) -> None:
        self._election = Election(self._etcd, self.name, address, report)
        self._election.start()

    def resign(self, generation: int) -> None:
        if self._election:
            self._election.resigned = generation

    def load(self) -> dict[str, Any]:
        if not (term := self._election and self._election.term):
            raise StoreError("this controller no longer leads")
        self._revision = term.revision
        etcd = self._etcd
        records = {}
        request = rpc.RangeRequest(
            key=etcd.key(_RECORDS), range_end=etcd.end_of(_RECORDS), limit=_PAGE
        )
        while True:
            page = etcd.call("Range", request, _TIMEOUT_SECONDS)
            for entry in page.kvs:
                records[etcd.name(entry).removeprefix(_RECORDS)] = decode(entry.value)
            if not page.more:
                return records
            request.key = page.kvs[-1].key + b"\0"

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
                if durable:
                    raise StoreError(f"{error}; if etcd got it, it may yet take effect") from None
                raise
            if not written:
                raise StoreError("this controller no longer leads")
            self._history.wrote(len(operations), sum(each.ByteSize() for each in operations))

    def maintain(self) -> None:
        self._history.rescue()
        if not self._election:
            return
        if failure := self._election.failure:
            raise StoreError(failure)
        if term := self._election.term:
            self._history.trim(term.revision)

    def removal(self, key: str) -> str:
        return f"etcdctl del {shlex.quote(self._etcd.prefix + _RECORDS + key)}"

    def close(self) -> None:
        if self._election:
            self._election.end()
        self._etcd.close()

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
            name = _RECORDS + key
            operations.append(self._etcd.put(name, value) if value else self._etcd.delete(name))
            total += size
        yield operations
