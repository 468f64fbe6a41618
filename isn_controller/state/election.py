"""The election: whoever makes the key `leader`, under a lease, leads until that key goes.

A leader that cannot reach etcd goes on. If another is elected meanwhile, the switches turn the old
one away by its lower generation, and etcd refuses its writes.
"""

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aetcd import rpc

from isn_controller.errors import InputError
from isn_controller.state.cluster import AccessError, Cluster
from isn_controller.state.interface import VERSION, Role, StoreError, check_version

log = logging.getLogger(__name__)

LEADER = "leader"
#: The least that etcd grants with its default timing.
LEASE_SECONDS = 2
_TURN_SECONDS, _TIMEOUT_SECONDS, _ABSTAIN_SECONDS = 0.2, 0.7, 1.0
#: A standby reads the key again after watching it this long, which shows that etcd still answers.
_WATCH_SECONDS = 1.0


class Term(NamedTuple):
    generation: int
    lease: int
    #: That of the leader's key. Every write is conditional on it.
    revision: int


class Election(threading.Thread):
    """A thread of its own, so that a long plan does not cost the lead."""

    def __init__(
        self, etcd: Cluster, store: str, address: str, report: Callable[[Role | InputError], None]
    ) -> None:
        super().__init__(daemon=True)
        self.term: Term | None = None
        #: The generation that is to be given up.
        self.resigned = 0
        #: Why etcd cannot be used, while that is so.
        self.failure = ""
        self._etcd, self._store, self._address, self._report = etcd, store, address, report
        self._ending = threading.Event()
        #: The revision at which another was last seen to lead.
        self._seen = 0

    def run(self) -> None:
        role, pause = None, 0.0
        while not self._ending.wait(pause):
            pause = _TURN_SECONDS
            try:
                if self.term and self.term.generation == self.resigned:
                    self._revoke()
                    new, pause = Role(leads=False), _ABSTAIN_SECONDS
                else:
                    new = self._renew(self.term) if self.term else self._stand()
            except StoreError as error:
                if isinstance(error, AccessError) and not role:  # it was never set up rightly
                    self._report(InputError(str(error)))
                    return
                if not self.failure:
                    doing = "leading on" if self.term else "waiting for it"
                    log.warning("cannot use %s; %s", error, doing)
                self.failure = str(error)
                continue
            except InputError as error:
                self._report(error)
                return
            if self.failure:
                log.info("etcd answers again")
            self.failure = ""
            if new != role:
                self._report(role := new)
            if new.leader and not new.leads and self._watch_leader():
                pause = 0.0
        self._revoke()

    def end(self) -> None:
        """Hand over at once."""
        self._ending.set()
        self.join(3 * _TIMEOUT_SECONDS)

    def _watch_leader(self) -> bool:
        """Wait for the leader's key to change. Tell whether it is time to read it again."""
        deadline = time.monotonic() + _WATCH_SECONDS
        changed = self._etcd.wait_for_change(LEADER, self._seen, _WATCH_SECONDS)
        return changed or time.monotonic() >= deadline

    def _revoke(self) -> None:
        term, self.term = self.term, None
        if term:
            request = rpc.LeaseRevokeRequest(ID=term.lease)
            with suppress(StoreError):  # it will lapse
                self._etcd.call("LeaseRevoke", request, _TIMEOUT_SECONDS)

    def _renew(self, term: Term) -> Role:
        etcd = self._etcd
        request = rpc.LeaseKeepAliveRequest(ID=term.lease)
        if etcd.call("LeaseKeepAlive", request, _TIMEOUT_SECONDS).TTL > 0:
            entry = etcd.get(LEADER, _TIMEOUT_SECONDS)
            if entry and entry.mod_revision == term.revision:
                return Role(True, term.generation, self._address)
        self._revoke()
        return Role(leads=False)

    def _stand(self) -> Role:
        etcd = self._etcd
        if entry := etcd.get("version", _TIMEOUT_SECONDS):
            check_version(self._store, entry.value.decode(errors="replace"))
        reply = etcd.call("Range", rpc.RangeRequest(key=etcd.key(LEADER)), _TIMEOUT_SECONDS)
        self._seen = reply.header.revision
        try:
            if reply.kvs:
                leader = json.loads(reply.kvs[0].value)
                return Role(False, int(leader["generation"]), str(leader["address"]))
            entry = etcd.get("generation", _TIMEOUT_SECONDS)
            last = int(entry.value or 0) if entry else 0
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{self._store} holds keys that are not ISN's; add a prefix") from None
        # Switches remember the last generation, so the clock keeps it rising if etcd is rebuilt.
        generation = max(last + 1, time.time_ns() // 1_000_000)
        request = rpc.LeaseGrantRequest(TTL=LEASE_SECONDS)
        lease = etcd.call("LeaseGrant", request, _TIMEOUT_SECONDS).ID
        claim = json.dumps({"generation": generation, "address": self._address}).encode()
        writes = [
            etcd.put(LEADER, claim, lease),
            etcd.put("generation", b"%d" % generation),
            etcd.put("version", b"%d" % VERSION),
        ]
        if not (revision := etcd.transact(LEADER, 0, writes, _TIMEOUT_SECONDS)):
            return Role(leads=False)
        self.term = Term(generation, lease, revision)
        return Role(True, generation, self._address)
