"""The parts of the daemon's state, joined. The API and the page are given this."""

from collections.abc import Callable

from isn_controller.controller import Controller, Settings
from isn_controller.state.admin import AdminState
from isn_controller.state.interface import Store
from isn_controller.state.leadership import Leadership
from isn_controller.state.loader import Loader
from isn_controller.state.write_behind import WriteBehindStore
from isn_controller.topology.fabric import Fabric


class DaemonState:
    def __init__(
        self,
        source: str,
        fabric: Fabric,
        settings: Settings,
        store: Store,
        make_controller: Callable[[Fabric], Controller],
        wake: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.store = WriteBehindStore(store, wake)
        self.leadership = Leadership(fabric, store, wake)
        self.admin = AdminState(self.leadership, self.store)
        self.loader = Loader(
            source, settings.strategy, make_controller, self.leadership, self.admin, self.store
        )

    async def follow_election(self, address: str) -> None:
        def follow_leader() -> None:
            if self.leadership.leader not in ("", address):
                self.store.abandon()

        self.leadership.on_change.append(follow_leader)
        self.store.start()
        await self.leadership.follow_election(address, self.loader.lead)
