"""Whether this process leads, and if it does, the controller that it leads with.

A start, a takeover and a reload all take one road: a new controller is filled from records, and
then reads the switches and hears from the agents afresh.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from isn_controller.controller import Changes, Controller, Settings
from isn_controller.errors import InputError, counted
from isn_controller.state import records
from isn_controller.state.interface import Damaged, Role, Store, StoreError, is_order
from isn_controller.state.record_shapes import fault_in
from isn_controller.state.write_behind import WriteBehindStore
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_controller.topology.strategy import load_planner

log = logging.getLogger(__name__)

_MOST_JOBS_LOGGED = 20


class StandbyError(Exception):
    """The request is one for the leader."""


class Leadership:
    def __init__(self, source: str, fabric: Fabric, settings: Settings, store: Store) -> None:
        """`source` is where the topology is reloaded from."""
        self.controller: Controller | None = None
        self.store, self.settings = WriteBehindStore(store), settings
        #: The records of what operators have ordered, as they are in force.
        self.orders: dict[str, Any] = {}
        #: Held while the orders, the topology or the role change.
        self.lock = asyncio.Lock()
        #: The leader's generation, and a count of the changes of `controller`.
        self.generation = self.term = 0
        self.on_change: list[Callable[[], None]] = []
        self.woken, self.elected = asyncio.Event(), asyncio.Event()
        self.wake = self.woken.set
        #: The address of another controller that leads, if one does.
        self.leader = ""
        self._source, self._jobs = source, set[str]()
        self._take_fabric(fabric)

    @property
    def notes(self) -> list[str]:
        """The orders that the topology has no place for, as of now. A standby has none."""
        return records.notes_on(self.controller, self.orders) if self.controller else []

    def leading(self) -> Controller:
        if not self.controller:
            leader = f"the leader is at {self.leader}" if self.leader else "none leads yet"
            raise StandbyError(f"this controller is a standby; {leader}")
        return self.controller

    async def follow_election(self, address: str) -> None:
        loop, roles = asyncio.get_running_loop(), asyncio.Queue[Role | InputError]()

        def report(role: Role | InputError) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(roles.put_nowait, role)

        self.store.store.campaign(address, report)
        self.store.start()
        while not isinstance(role := await roles.get(), InputError):
            self.generation, self.leader = role.generation, "" if role.leads else role.leader
            self._install(None)
            if role.leads:
                await self._lead(role.generation)
            elif role.leader:
                log.info("standing by; the leader is at %s", role.leader)
            self.elected.set()
        raise role

    def depose(self, why: str) -> None:
        if self.generation and self.controller:
            log.warning("stepping down: %s", why)
            self.store.store.resign(self.generation)
            self.generation = 0
            self._install(None)

    def note(self, controller: Controller, changes: Changes) -> None:
        """Have what a step has changed stored, and log the jobs that came or went."""
        unsaved, controller.flows.unsaved = controller.flows.unsaved, set()
        self.store.note(records.of_agents(controller, unsaved))
        if changes.links_changed:
            self.store.note(records.of_links(controller))
        if changes.replanned:
            self._log_jobs({flow.intent.job for flow in controller.flows})

    async def reload(self) -> list[str]:
        """Read the topology again, and return notes. On InputError the old one stays in force."""
        async with self.lock:
            try:
                fabric = await asyncio.to_thread(self._read_fabric)
            except InputError as error:
                log.error("keeping the old topology: %s", error)
                raise
            if fabric.topology == self.fabric.topology and not self.settings.strategy:
                log.info("the topology has not changed")
                return []
            new, notes = None, list[str]()
            if old := self.controller:
                held = records.of_agents(old, [*old.flows.by_agent, *old.flows.unsaved])
                new, notes = self._restored(fabric, held | records.of_links(old) | self.orders)
            self._take_fabric(fabric)
            self._install(new)
            log.info("reloaded %s", self._source)
            return notes

    def _log_jobs(self, jobs: set[str]) -> None:
        began, ended, self._jobs = sorted(jobs - self._jobs), sorted(self._jobs - jobs), jobs
        if len(began) + len(ended) > _MOST_JOBS_LOGGED:
            log.info(
                "%d jobs have their first flows, and %d have none left", len(began), len(ended)
            )
            return
        for job in began:
            log.info("job %s has its first flows", job)
        for job in ended:
            log.info("job %s has no flows left", job)

    def _read_fabric(self) -> Fabric:
        fabric = Fabric(load_topology(self._source))
        load_planner(fabric, self.settings.strategy)
        return fabric

    def _take_fabric(self, fabric: Fabric) -> None:
        self.fabric, switches = fabric, fabric.topology.switches
        #: By dpid.
        self.switch_names = {s.dpid: s.name for s in switches if s.dpid is not None}

    async def _lead(self, generation: int) -> None:
        store = self.store.store
        async with self.lock:
            unstored = self.store.unwritten.get(records.DISABLED)
            try:
                stored = await self.store.load()
            except StoreError as error:
                log.warning("cannot take the lead: %s", error)
                store.resign(generation)
                return
            self._drop_damaged(stored)
            if unstored:  # a way out that was taken while the store was away must stay taken
                stored[records.DISABLED] = sorted({*unstored, *stored.get(records.DISABLED, ())})
                self.store.note({records.DISABLED: stored[records.DISABLED]})
            controller, _ = self._restored(self.fabric, stored)
            self.orders = {key: value for key, value in stored.items() if is_order(key)}
            self._install(controller)
        flows = counted(sum(map(len, controller.flows.by_agent.values())), "flow")
        leading = f"leading, as generation {generation}; " * bool(generation)
        log.info("%sstate is in %s, which held %s", leading, store.name, flows)
        for key, what in ((records.DRAINED, "drained"), (records.DISABLED, "disabled")):
            if names := self.orders.get(key):
                log.warning("%s: %s", what, ", ".join(name or "all jobs" for name in names))

    def _drop_damaged(self, stored: dict[str, Any]) -> None:
        """Remove what can be planned again. To go on without an order could do harm."""
        store = self.store.store
        for key, record in list(stored.items()):
            fault = record.cause if isinstance(record, Damaged) else fault_in(key, record)
            if not fault:
                continue
            problem = f"{store.name}: the record {key!r} is damaged ({fault})"
            if is_order(key):
                raise InputError(
                    f"{problem}; restore a backup, or delete the record and then give its order "
                    f"again: {store.removal(key)}"
                )
            log.warning("%s; planning it again", problem)
            del stored[key]
            self.store.note({key: None})

    def _restored(self, fabric: Fabric, held: Mapping[str, Any]) -> tuple[Controller, list[str]]:
        controller = Controller(fabric, self.settings)
        notes = records.restore(controller, held, time.monotonic())
        for note in notes:
            log.warning("%s", note)
        return controller, notes

    def _install(self, controller: Controller | None) -> None:
        self.controller, self.term = controller, self.term + 1
        for listener in self.on_change:
            listener()
        self.wake()
