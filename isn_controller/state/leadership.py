"""Whether this process leads, and if it does, the controller that it leads with."""

import asyncio
import gc
import logging
import threading
from collections.abc import Awaitable, Callable

from isn_controller.controller import Controller
from isn_controller.errors import InputError
from isn_controller.state.interface import Role, Store
from isn_controller.topology.fabric import Fabric

log = logging.getLogger(__name__)

#: The calls that were using a replaced controller have ended by then.
_DISUSE_SECONDS = 5.0


class StandbyError(Exception):
    """The request is one for the leader."""


class LoadingError(StandbyError):
    """This controller is about to answer it."""


class Leadership:
    def __init__(self, fabric: Fabric, store: Store, wake: Callable[[], None]) -> None:
        """`wake` asks for a step."""
        self.fabric = fabric
        self.controller: Controller | None = None
        self.generation = 0
        #: The address of another controller that leads, if one does.
        self.leader = ""
        #: Clear while the process starts, and while a new leader reads its state.
        self.loaded = asyncio.Event()
        self.on_change: list[Callable[[], None]] = []
        self.wake = wake
        #: Held while the controller takes a step.
        self.stepping = threading.Lock()
        self._store = store
        self._has_role = False

    def leading(self) -> Controller:
        if self.controller:
            return self.controller
        if not self.loaded.is_set():
            raise LoadingError("this controller is loading its state; try again in a moment")
        leader = f"the leader is at {self.leader}" if self.leader else "none leads yet"
        raise StandbyError(f"this controller is a standby; {leader}")

    async def follow_election(self, address: str, lead: Callable[[], Awaitable[bool]]) -> None:
        """`lead` installs a controller, and tells whether it could."""
        loop, roles = asyncio.get_running_loop(), asyncio.Queue[Role | InputError]()

        def report(role: Role | InputError) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(roles.put_nowait, role)

        self._store.campaign(address, report)
        while not isinstance(role := await roles.get(), InputError):
            self._has_role = True
            self.generation = role.generation
            self.leader = "" if role.leads else role.leader
            self.install(self.fabric, None)
            if role.leads:
                self.loaded.clear()
                if not await lead():
                    self._store.resign(role.generation)
            elif role.leader:
                log.info("standing by; the leader is at %s", role.leader)
            self.loaded.set()
        raise role

    def stand_by_if_undecided(self) -> None:
        """No election may end for a long time, as when etcd is down."""
        if not self._has_role:
            self.loaded.set()

    def depose(self, why: str) -> None:
        if self.generation and self.controller:
            log.warning("stepping down: %s", why)
            self._store.resign(self.generation)
            self.generation = 0
            self.install(self.fabric, None)

    def install(self, fabric: Fabric, controller: Controller | None) -> None:
        if self.controller:  # it is large, and has cycles, and collections are rare
            asyncio.get_running_loop().call_later(_DISUSE_SECONDS, gc.collect)
        self.fabric = fabric
        self.controller = controller
        for listener in self.on_change:
            listener()
        self.wake()
