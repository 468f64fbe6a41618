"""Making the controller: from the store on taking the lead, and from the old one on a reload.

Either way a new controller is filled from records, in another thread. It then reads the switches
and hears from the agents afresh.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Callable

import numpy as np

from isn_controller.controller import Controller
from isn_controller.errors import InputError, counted
from isn_controller.flows.pages import PAGE_ROWS, copy_pages
from isn_controller.state import checkpoint, records
from isn_controller.state.admin import AdminState
from isn_controller.state.interface import StoreError, is_order
from isn_controller.state.leadership import Leadership
from isn_controller.state.records import Records
from isn_controller.state.restoring import Restored, restore
from isn_controller.state.write_behind import WriteBehindStore
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_controller.topology.strategy import load_planner

log = logging.getLogger(__name__)

_TURN_SECONDS = 0.0005
_REST_SECONDS = 0.00002


class Loader:
    def __init__(
        self,
        source: str,
        strategy: str | None,
        make_controller: Callable[[Fabric], Controller],
        leadership: Leadership,
        admin: AdminState,
        store: WriteBehindStore,
    ) -> None:
        """`source` is where the topology is reloaded from."""
        self._source = source
        self._strategy = strategy
        self._make_controller = make_controller
        self._leadership = leadership
        self._admin = admin
        self._store = store

    async def lead(self) -> bool:
        store, generation = self._store, self._leadership.generation
        async with self._admin.lock:
            unstored = store.unwritten.get(records.DISABLED)
            try:
                stored = await store.load()
            except StoreError as error:
                log.warning("cannot take the lead: %s", error)
                return False
            fabric = self._leadership.fabric
            controller, restored = await asyncio.to_thread(self._build, fabric, stored)
            self._check_damage(restored)
            if restored.obsolete:  # what replaces them is written first, or a crash would lose it
                store.note(rewritten := await asyncio.to_thread(_unsaved_records, controller))
                restored.obsolete = [key for key in restored.obsolete if key not in rewritten]
            if unstored:  # a way out that was taken while the store was away must stay taken
                jobs = sorted({*unstored, *restored.orders.get(records.DISABLED, ())})
                restored.orders[records.DISABLED] = jobs
                store.note({records.DISABLED: jobs})
            self._install(fabric, controller, restored)
        leading = f"leading, as generation {generation}; " if generation else ""
        flows = counted(controller.table.count, "flow")
        log.info("%sstate is in %s, which held %s", leading, store.backend.name, flows)
        admin = self._admin
        for what in ("drained", "disabled", "released"):
            if names := getattr(admin, what):
                log.warning("%s: %s", what, ", ".join(name or "all jobs" for name in names))
        return True

    async def reload(self) -> list[str]:
        """Read the topology again, and return notes. On InputError the old one stays in force."""
        leadership = self._leadership
        async with self._admin.lock:
            try:
                fabric = await asyncio.to_thread(self._read_fabric)
            except InputError as error:
                log.error("keeping the old topology: %s", error)
                raise
            if fabric.topology == leadership.fabric.topology and not self._strategy:
                log.info("the topology has not changed")
                return []
            if old := leadership.controller:
                held = await _records_of(old) | self._admin.orders
                controller, restored = await asyncio.to_thread(self._build_beside, fabric, held)
                self._check_damage(restored)
            if old and leadership.controller is old:
                # The old one went on meanwhile, so any page that it stored may now be wrong.
                pages = np.arange(len(old.table.flows) // PAGE_ROWS + 1)
                controller.mark_unsaved(pages)
                beyond = pages[pages * PAGE_ROWS >= len(controller.table.flows)].tolist()
                restored.obsolete = [f"{records.PAGE}{number}" for number in beyond]
                restored.orders = self._admin.orders
                self._install(fabric, controller, restored)
            else:
                leadership.install(fabric, None)
            log.info("reloaded %s", self._source)
            return self._admin.notes

    def _read_fabric(self) -> Fabric:
        fabric = Fabric(load_topology(self._source))
        load_planner(fabric, self._strategy)
        return fabric

    def _build(self, fabric: Fabric, held: Records) -> tuple[Controller, Restored]:
        for key, record in list(held.items()):
            if callable(record) and (made := held.pop(key)()):
                held[key] = made
        controller = self._make_controller(fabric)
        return controller, restore(controller, held, time.monotonic())

    def _build_beside(self, fabric: Fabric, held: Records) -> tuple[Controller, Restored]:
        """Build, and pause during the old controller's steps. A step gives up the interpreter in
        each of its many NumPy calls, and would wait each time for one of this thread's.

        It also rests often. Python never makes a thread give way that keeps dropping the
        interpreter and taking it straight back, as this one does in short NumPy calls.
        """
        stepping = self._leadership.stepping
        rest_at = 0.0

        def give_way(*_: object) -> None:
            nonlocal rest_at
            if stepping.locked():
                with stepping:
                    pass
            elif time.monotonic() > rest_at:
                time.sleep(_REST_SECONDS)
                rest_at = time.monotonic() + _TURN_SECONDS

        sys.setprofile(give_way)
        try:
            return self._build(fabric, held)
        finally:
            sys.setprofile(None)

    def _check_damage(self, restored: Restored) -> None:
        """What can be planned again is removed. To go on without an order could do harm."""
        backend = self._store.backend
        for key, fault in sorted(restored.damaged.items()):
            problem = f"{backend.name}: the record {key!r} is damaged ({fault})"
            if is_order(key):
                raise InputError(
                    f"{problem}; restore a backup, or delete the record and then give its order "
                    f"again: {backend.removal(key)}"
                )
            log.warning("%s; planning it again", problem)
            restored.obsolete.append(key)

    def _install(self, fabric: Fabric, controller: Controller, restored: Restored) -> None:
        self._store.note(dict.fromkeys(restored.obsolete))
        controller.start(time.monotonic())
        if old := self._leadership.controller:
            controller.learning.take_over(old.learning, time.monotonic())
        self._admin.take_over(controller, restored)
        self._leadership.install(fabric, controller)
        for note in self._admin.notes:
            log.warning("%s", note)


async def _records_of(controller: Controller) -> Records:
    held = checkpoint.of_links(controller)
    fits = {switch: own.stored_fits() for switch, own in controller.learning.hashes.items()}
    held |= checkpoint.of_fits(fits, controller.fabric)
    pages = len(controller.table.flows) // PAGE_ROWS + 1
    for first in range(0, pages, checkpoint.PAGES_AT_A_TIME):
        numbers = np.arange(first, min(first + checkpoint.PAGES_AT_A_TIME, pages))
        held |= checkpoint.of_pages(copy_pages(controller.table, numbers), controller.fabric)
        await asyncio.sleep(0)
    return held


def _unsaved_records(controller: Controller) -> Records:
    numbers = np.unique(np.flatnonzero(controller.table.flows.unsaved) // PAGE_ROWS)
    if not len(numbers):
        return {}
    return checkpoint.of_pages(controller.take_pages(numbers), controller.fabric)
