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

from isn_controller.errors import InputError
from isn_controller.store.gateway import Gateway, value_of
from isn_controller.store.interface import VERSION, Role, StoreError, check_version

log = logging.getLogger(__name__)

LEADER = "leader"
#: The least that etcd grants with its default timing.
LEASE_SECONDS = 2
_TURN_SECONDS, _TIMEOUT_SECONDS, _ABSTAIN_SECONDS = 0.2, 0.7, 1.0


class Term(NamedTuple):
    generation: int
    lease: str
    #: That of the leader's key. Every write is conditional on it.
    revision: str


class Election(threading.Thread):
    """A thread of its own, so that a long plan does not cost the lead."""

    def __init__(
        self, etcd: Gateway, store: str, address: str, report: Callable[[Role | InputError], None]
    ) -> None:
        super().__init__(daemon=True)
        self.term: Term | None = None
        #: The generation that is to be given up.
        self.resigned = 0
        #: Why etcd cannot be used, while that is so.
        self.failure = ""
        self._etcd, self._store, self._address, self._report = etcd, store, address, report
        self._ending = threading.Event()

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
        self._revoke()

    def end(self) -> None:
        """Hand over at once."""
        self._ending.set()
        self.join(3 * _TIMEOUT_SECONDS)

    def _revoke(self) -> None:
        term, self.term = self.term, None
        if term:
            with suppress(StoreError):  # it will lapse
                self._etcd.call("lease/revoke", _TIMEOUT_SECONDS, ID=term.lease)

    def _renew(self, term: Term) -> Role:
        etcd = self._etcd
        alive = etcd.call("lease/keepalive", _TIMEOUT_SECONDS, ID=term.lease).get("result", {})
        if (
            "TTL" in alive
            and etcd.get(LEADER, _TIMEOUT_SECONDS).get("mod_revision") == term.revision
        ):
            return Role(True, term.generation, self._address)
        self._revoke()
        return Role(leads=False)

    def _stand(self) -> Role:
        etcd = self._etcd
        if entry := etcd.get("version", _TIMEOUT_SECONDS):
            check_version(self._store, value_of(entry).decode(errors="replace"))
        try:
            if entry := etcd.get(LEADER, _TIMEOUT_SECONDS):
                leader = json.loads(value_of(entry))
                return Role(False, int(leader["generation"]), str(leader["address"]))
            last = int(value_of(etcd.get("generation", _TIMEOUT_SECONDS)) or 0)
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{self._store} holds keys that are not ISN's; add a prefix") from None
        # Switches remember the last generation, so the clock keeps it rising if etcd is rebuilt.
        generation = max(last + 1, time.time_ns() // 1_000_000)
        lease = etcd.call("lease/grant", _TIMEOUT_SECONDS, TTL=LEASE_SECONDS)["ID"]
        claim = json.dumps({"generation": generation, "address": self._address}).encode()
        writes = [
            etcd.put(LEADER, claim, lease=lease),
            etcd.put("generation", b"%d" % generation),
            etcd.put("version", b"%d" % VERSION),
        ]
        if not (reply := etcd.transact(LEADER, 0, writes, _TIMEOUT_SECONDS)):
            return Role(leads=False)
        self.term = Term(generation, lease, reply["header"]["revision"])
        return Role(True, generation, self._address)
