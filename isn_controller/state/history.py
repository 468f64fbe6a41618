"""Keeping etcd from filling up with old revisions, which by default it keeps for ever.

Compaction drops the history of every program that uses the cluster. So it is paced by what ISN
itself has written, and lags one step behind: the others lose only revisions that are older than
ISN's last 256 MiB. Under a cluster's own auto-compaction, those have usually gone already.
"""

import json
import logging
import math
import time
from contextlib import suppress

from aetcd import rpc

from isn_controller.state.cluster import AccessError, Cluster, CompactedError
from isn_controller.state.election import LEADER
from isn_controller.state.interface import StoreError

log = logging.getLogger(__name__)

#: Two steps are kept at most, and etcd's pages may be half empty. So a step is an eighth of its
#: quota, which is 2 GiB by default.
_STEPS_IN_QUOTA = 8
STEP_BYTES = (2 << 30) // _STEPS_IN_QUOTA
#: What etcd adds to each revision of a key, with room to spare.
_OVERHEAD_BYTES = 128
#: The count is kept in etcd, so that it goes on under the next leader.
_LEDGER = "history"
_SAVES_IN_STEP = 256
_TIMEOUT_SECONDS = 3.0
_RESCUE_SECONDS = 60.0


class History:
    def __init__(self, etcd: Cluster) -> None:
        self._etcd = etcd
        self._step_bytes = STEP_BYTES
        self._uncounted_bytes = 0
        self._rescued_at = -math.inf

    def wrote(self, operations: int, size_bytes: int) -> None:
        self._uncounted_bytes += size_bytes + operations * _OVERHEAD_BYTES

    def trim(self, term_revision: int) -> None:
        """As the leader, count what was written, and compact when that makes a step."""
        if self._uncounted_bytes < self._step_bytes / _SAVES_IN_STEP:
            return
        etcd = self._etcd
        reply = etcd.call("Range", rpc.RangeRequest(key=etcd.key(_LEDGER)), _TIMEOUT_SECONDS)
        mark = reply.header.revision
        written = self._uncounted_bytes
        with suppress(LookupError, ValueError, TypeError):  # the count then begins here
            mark, earlier, step_bytes = map(int, json.loads(reply.kvs[0].value))
            written += earlier
            self._step_bytes = min(self._step_bytes, step_bytes)
        if written >= self._step_bytes:
            self._compact(mark)
            mark = reply.header.revision
            written = 0
        ledger = etcd.put(_LEDGER, json.dumps([mark, written, self._step_bytes]).encode())
        etcd.transact(LEADER, term_revision, [ledger], _TIMEOUT_SECONDS)
        self._uncounted_bytes = 0

    def rescue(self) -> None:
        """Free a full etcd. That stalls it and drops all history, so it must be ISN's alone."""
        etcd = self._etcd
        if not etcd.found_full or time.monotonic() < self._rescued_at + _RESCUE_SECONDS:
            return
        etcd.found_full = False
        self._rescued_at = time.monotonic()
        try:
            if revision := self._revision_if_alone():
                self._free(revision)
                log.warning("etcd was full; it has been compacted and defragmented")
        except StoreError as error:
            log.warning("cannot free etcd: %s", error)

    def _compact(self, revision: int) -> None:
        etcd = self._etcd
        try:
            # A user without the right to compact can still see that etcd has done so itself.
            old = rpc.RangeRequest(key=etcd.key(_LEDGER), revision=revision)
            etcd.call("Range", old, _TIMEOUT_SECONDS)
            etcd.call("Compact", rpc.CompactionRequest(revision=revision), _TIMEOUT_SECONDS)
        except CompactedError:
            pass
        except AccessError:
            log.warning(
                "etcd will fill up, since ISN's user may not compact it; give that user the root "
                "role, or run etcd with --auto-compaction-retention=1h"
            )

    def _revision_if_alone(self) -> int:
        etcd = self._etcd
        every = rpc.RangeRequest(key=b"\0", range_end=b"\0", count_only=True)
        found = etcd.call("Range", every, _TIMEOUT_SECONDS)
        revision = int(found.header.revision)
        own = rpc.RangeRequest(
            key=etcd.key(""), range_end=etcd.end_of(""), count_only=True, revision=revision
        )
        return revision if etcd.call("Range", own, _TIMEOUT_SECONDS).count == found.count else 0

    def _free(self, revision: int) -> None:
        etcd = self._etcd
        # etcd does not tell its quota, but now it is about the size of its file.
        quota_bytes = etcd.call("Status", rpc.StatusRequest(), _TIMEOUT_SECONDS).dbSize
        alarms = etcd.call("Alarm", rpc.AlarmRequest(action="GET"), _TIMEOUT_SECONDS).alarms
        full = [alarm.memberID for alarm in alarms if alarm.alarm == rpc.NOSPACE]
        if not full:  # another controller was quicker
            return
        self._step_bytes = min(self._step_bytes, quota_bytes // _STEPS_IN_QUOTA)
        with suppress(CompactedError):
            compaction = rpc.CompactionRequest(revision=revision, physical=True)
            etcd.call("Compact", compaction, _RESCUE_SECONDS)
        for member in etcd.members:
            try:
                etcd.call_member(member, "Defragment", rpc.DefragmentRequest(), _RESCUE_SECONDS)
            except AccessError:
                raise
            except StoreError as error:  # the others can serve without it
                log.warning("cannot defragment %s", error)
        for member_id in full:
            disarm = rpc.AlarmRequest(action="DEACTIVATE", memberID=member_id, alarm=rpc.NOSPACE)
            etcd.call("Alarm", disarm, _TIMEOUT_SECONDS)
