"""What the leadership says of its orders and of its store."""

import asyncio
from contextlib import asynccontextmanager

from isn_controller.controller import Settings
from isn_controller.flows.intents import Intent
from isn_controller.state.admin import AdminState
from isn_controller.state.leadership import Leadership
from isn_controller.state.sqlite import MEMORY, SqliteStore
from isn_controller.topology.clos import Clos
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology
from isn_controller.topology.headers import Header


def write_topology(path, leaves, spines):
    clos = Clos(leaves=leaves, spines=spines, hosts_per_leaf=1, rate="100Gbps")
    path.write_text(dump_topology(clos.build("fabric")))


@asynccontextmanager
async def leading(topology, state=MEMORY):
    fabric = Fabric(load_topology(str(topology)))
    leadership = Leadership(str(topology), fabric, Settings(), SqliteStore(str(state)))
    following = asyncio.create_task(leadership.follow_election("here"))
    await asyncio.wait_for(leadership.elected.wait(), 60)
    try:
        yield leadership
    finally:
        following.cancel()
        await leadership.store.close()


def test_notes_follow_the_orders_and_the_topology(tmp_path):
    path = tmp_path / "fabric.yaml"
    intents = [Intent(str(dst), "j", "c", Header(0, dst)) for dst in (1, 2, 3)]

    async def reload(leadership, leaves, spines):
        write_topology(path, leaves, spines)
        assert await leadership.reload() == leadership.notes

    async def check():
        write_topology(path, 4, 3)
        async with leading(path) as leadership:
            orders = AdminState(leadership)
            await orders.submit({"j": intents, "k": [Intent("1", "k", "c", Header(3, 0))]}, "")
            await orders.drain("spine3")
            assert leadership.notes == []
            await reload(leadership, 2, 2)
            drain, j, k = leadership.notes
            assert "the drain of spine3 has no effect" in drain
            assert "of j have no effect (2 of 3)" in j and "h3" in j
            assert "of k have no effect (1 of 1)" in k
            await reload(leadership, 4, 3)
            assert leadership.notes == []
            await reload(leadership, 2, 2)
            await orders.undrain("spine3")
            assert leadership.notes == [j, k]
            await orders.withdraw("k", "")
            assert leadership.notes == [j]
            await orders.submit({"j": intents[:1]}, "")
            assert leadership.notes == []

    asyncio.run(check())


def test_a_replaced_file_shows_as_a_failure_with_no_order_given(tmp_path):
    async def until(condition):
        while not condition():
            await asyncio.sleep(0.05)

    async def check():
        async with leading("leaf-spine-8", state := tmp_path / "state.db") as leadership:
            assert leadership.store.failure == ""
            state.write_text("something else")
            await until(lambda: "replaced or changed" in leadership.store.failure)
            state.unlink()
            await until(lambda: not leadership.store.failure)
            assert state.exists()

    asyncio.run(asyncio.wait_for(check(), 60))
