"""What operators order: standing intents, drains, disabled jobs and released switches.

An order is checked, then stored, and only then put in force and acknowledged.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from isn_controller.controller import Controller
from isn_controller.errors import InputError, some, suggestion
from isn_controller.flows.intents import ALL_JOBS, STANDING, Intent, columns_of, joined
from isn_controller.state import records
from isn_controller.state.interface import StoreError, encode_in_pieces
from isn_controller.state.leadership import Leadership
from isn_controller.state.restoring import Restored, obey
from isn_controller.state.write_behind import WriteBehindStore

log = logging.getLogger(__name__)

MAX_DISABLED_JOBS = 10_000
_EVERY_JOB = "all jobs"
_INTENTS_A_TURN = 2048


class NotFoundError(InputError):
    pass


class DeniedError(Exception):
    pass


class AdminState:
    """Hold the lock round each call. An `owner` is a host's name, or empty for operators."""

    def __init__(self, leadership: Leadership, store: WriteBehindStore) -> None:
        self._leadership = leadership
        self._write_behind = store
        #: Held while the orders, the topology or the role change.
        self.lock = asyncio.Lock()
        #: The records of the orders, as they are in force.
        self.orders: dict[str, Any] = {}
        #: Why drains, and by job why standing intents, have no effect.
        self._idle_drains: list[str] = []
        self._dropped: dict[str, str] = {}

    @property
    def drained(self) -> list[str]:
        return list(self.orders.get(records.DRAINED, ()))

    @property
    def disabled(self) -> list[str]:
        return list(self.orders.get(records.DISABLED, ()))

    @property
    def released(self) -> list[str]:
        return list(self.orders.get(records.RELEASED, ()))

    @property
    def notes(self) -> list[str]:
        """The orders that the topology has no place for. A standby has none."""
        return [*self._idle_drains, *self._dropped.values()] if self._leadership.controller else []

    def take_over(self, controller: Controller, restored: Restored) -> None:
        self.orders = restored.orders
        self._dropped = restored.dropped
        self._obey(controller)

    async def submit(self, jobs: dict[str, list[Intent]], owner: str) -> dict[str, int]:
        """Return, by job, how many intents these replace."""
        controller = self._leadership.leading()
        replaced = {job: self._count_standing(job, owner) for job in jobs}
        controller.agents.check_room(jobs)
        changed = {}
        for job, intents in jobs.items():
            parts = []
            for start in range(0, len(intents), _INTENTS_A_TURN):
                parts.append(columns_of(intents[start : start + _INTENTS_A_TURN]))
                await asyncio.sleep(0)
            columns = await asyncio.to_thread(
                records.of_intents, joined(parts), controller.fabric.nic_names
            )
            changed[records.JOB + job] = {"owner": owner, "columns": columns}
        await self._commit(changed)
        await self._stand(controller, jobs)
        return replaced

    async def withdraw(self, job: str, owner: str) -> int:
        controller = self._leadership.leading()
        if not (count := self._count_standing(job, owner)):
            keys = (key for key in self.orders if key.startswith(records.JOB))
            jobs = sorted(key.removeprefix(records.JOB) for key in keys)
            raise NotFoundError(
                f"job {job!r:.300} has no standing intents{_hint(job, jobs, 'have')}"
            )
        await self._commit({records.JOB + job: None})
        await self._stand(controller, {job: []})
        return count

    async def drain(self, target: str) -> str:
        """Return the target's proper name."""
        controller = self._leadership.leading()
        name, _ = self._leadership.fabric.fabric_links_at(target)
        controller.network.check_drain(name)
        await self._commit({records.DRAINED: sorted({*self.drained, name})})
        log.info("an operator has drained %s", name)
        self._obey(controller)
        return name

    async def undrain(self, target: str) -> str:
        controller, drained = self._leadership.leading(), self.drained
        alike = [name for name in drained if name.casefold() == target.strip().casefold()]
        if not alike:
            raise NotFoundError(f"{target!r:.300} is not drained{_hint(target, drained, 'are')}")
        drained.remove(name := target if target in alike else alike[0])
        await self._commit({records.DRAINED: drained or None})
        log.info("an operator has undrained %s", name)
        self._obey(controller)
        return name

    async def release(self, names: Sequence[str], force: bool) -> list[str]:
        """With no names, release every switch that has a dpid. Return the proper names."""
        controller = self._leadership.leading()
        if controller.settings.observe:
            raise InputError("the controller only observes, and so deletes no rule")
        switches = {each.name: each for each in controller.driver.status(0)}
        chosen = [self._leadership.fabric.switch_named(name) for name in names] or list(switches)
        if lacking := [name for name in chosen if name not in switches]:
            raise InputError(f"{lacking[0]} has no dpid, so ISN has never written to it")
        stranded = [
            name
            for name in chosen
            if not (switches[name].left_alone or switches[name].others_forward)
        ]
        if stranded and not force:
            raise InputError(
                f"only ISN's routes forward through {some(stranded)}, so this would stop the "
                "traffic there; add your own rules first, or give --force"
            )
        await self._commit({records.RELEASED: sorted({*self.released, *chosen}) or None})
        log.warning("an operator has released %s", some(chosen))
        self._obey(controller)
        return chosen

    async def reclaim(self, names: Sequence[str]) -> list[str]:
        controller, released = self._leadership.leading(), self.released
        by_fold = {name.casefold(): name for name in released}
        chosen = [
            name if name in released else by_fold.get(name.casefold(), name) for name in names
        ]
        for name in set(chosen) - set(released):
            raise NotFoundError(f"{name!r:.300} is not released{_hint(name, released, 'are')}")
        chosen = chosen or released
        await self._commit({records.RELEASED: sorted(set(released) - set(chosen)) or None})
        log.info("an operator has reclaimed %s", some(chosen))
        self._obey(controller)
        return chosen

    def disable_now(self, job: str) -> None:
        """The way out must work on the worst day, so it waits for neither lock nor store."""
        controller = self._leadership.leading()
        jobs = sorted({*self.disabled, job})
        if len(jobs) > MAX_DISABLED_JOBS and job != ALL_JOBS:
            raise InputError(f"{MAX_DISABLED_JOBS:,} jobs are disabled, which is the limit")
        if job not in self.disabled:
            log.warning("an operator has disabled %s", job or _EVERY_JOB)
        self.orders[records.DISABLED] = jobs
        self._obey(controller)

    async def disable(self, job: str) -> None:
        self.disable_now(job)
        try:
            await self._store({records.DISABLED: self.disabled})
        except StoreError as error:
            raise StoreError(
                f"disabled, but a restart or takeover would undo it: {error}"
            ) from None

    async def enable(self, job: str) -> None:
        controller, jobs = self._leadership.leading(), self.disabled
        if job != ALL_JOBS and ALL_JOBS in jobs:
            raise InputError(
                "all jobs are disabled; enable all, and then disable those to leave out"
            )
        if job != ALL_JOBS and job not in jobs:
            raise NotFoundError(f"job {job!r:.300} is not disabled{_hint(job, jobs, 'are')}")
        rest = [other for other in jobs if job not in (ALL_JOBS, other)]
        await self._commit({records.DISABLED: rest or None})
        log.info("an operator has enabled %s", job or _EVERY_JOB)
        self._obey(controller)

    def _obey(self, controller: Controller) -> None:
        self._idle_drains = obey(controller, self.orders)
        self._leadership.wake()

    async def _stand(self, controller: Controller, jobs: dict[str, list[Intent]]) -> None:
        """Return once the flow table has these in place of the jobs' earlier intents."""
        for job, intents in jobs.items():
            self._dropped.pop(job, None)
            controller.stand(job, intents)
        self._leadership.wake()
        for job in jobs:
            while (
                controller.agents.is_behind(STANDING + job)
                and controller is self._leadership.controller
            ):
                await asyncio.sleep(0.002)

    def _count_standing(self, job: str, owner: str) -> int:
        if not (record := self.orders.get(records.JOB + job)):
            return 0
        if owner and record["owner"] != owner:
            raise DeniedError(f"only an operator may change {job!r}, which {owner} did not submit")
        return records.count_intents(record)

    async def _store(self, changed: Mapping[str, Any]) -> None:
        def encoded() -> dict[str, bytes | None]:
            return {
                key: None if record is None else encode_in_pieces(record)
                for key, record in changed.items()
            }

        try:
            await self._write_behind.commit(await asyncio.to_thread(encoded))
        except StoreError:  # it may have landed all the same, so what is in force is written back
            self._write_behind.note({key: self.orders.get(key) for key in changed})
            raise

    async def _commit(self, changed: Mapping[str, Any]) -> None:
        await self._store(changed)
        self.orders = {key: record for key, record in {**self.orders, **changed}.items() if record}


def _hint(name: str, names: list[str], verb: str) -> str:
    return suggestion(name, names) or f"; these {verb}: {some(names)}" * bool(names)
