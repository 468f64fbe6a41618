"""What the seat says of its orders and of its store."""

import asyncio
from contextlib import asynccontextmanager

from isn_controller.control.controller import Settings
from isn_controller.control.intents import Header, Intent
from isn_controller.fabric.clos import Clos
from isn_controller.fabric.fabric import Fabric
from isn_controller.fabric.file import dump_topology, load_topology
from isn_controller.orders import Orders
from isn_controller.seat import Seat
from isn_controller.store.sqlite import MEMORY, SqliteStore


def write_topology(path, leaves, spines):
    clos = Clos(leaves=leaves, spines=spines, hosts_per_leaf=1, rate="100Gbps")
    path.write_text(dump_topology(clos.build("fabric")))


@asynccontextmanager
async def leading(topology, state=MEMORY):
    fabric = Fabric(load_topology(str(topology)))
    seat = Seat(str(topology), fabric, Settings(), SqliteStore(str(state)))
    following = asyncio.create_task(seat.follow_election("here"))
    await asyncio.wait_for(seat.seated.wait(), 60)
    try:
        yield seat
    finally:
        following.cancel()
        await seat.keeper.close()


def test_notes_follow_the_orders_and_the_topology(tmp_path):
    path = tmp_path / "fabric.yaml"
    intents = [Intent(str(dst), "j", "c", Header(0, dst)) for dst in (1, 2, 3)]

    async def reload(seat, leaves, spines):
        write_topology(path, leaves, spines)
        assert await seat.reload() == seat.notes

    async def check():
        write_topology(path, 4, 3)
        async with leading(path) as seat:
            orders = Orders(seat)
            await orders.submit({"j": intents, "k": [Intent("1", "k", "c", Header(3, 0))]}, "")
            await orders.drain("spine3")
            assert seat.notes == []
            await reload(seat, 2, 2)
            drain, j, k = seat.notes
            assert "the drain of spine3 has no effect" in drain
            assert "of j have no effect (2 of 3)" in j and "h3" in j
            assert "of k have no effect (1 of 1)" in k
            await reload(seat, 4, 3)
            assert seat.notes == []
            await reload(seat, 2, 2)
            await orders.undrain("spine3")
            assert seat.notes == [j, k]
            await orders.withdraw("k", "")
            assert seat.notes == [j]
            await orders.submit({"j": intents[:1]}, "")
            assert seat.notes == []

    asyncio.run(check())


def test_a_replaced_file_shows_as_a_failure_with_no_order_given(tmp_path):
    async def until(condition):
        while not condition():
            await asyncio.sleep(0.05)

    async def check():
        async with leading("leaf-spine-8", state := tmp_path / "state.db") as seat:
            assert seat.keeper.failure == ""
            state.write_text("something else")
            await until(lambda: "replaced or changed" in seat.keeper.failure)
            state.unlink()
            await until(lambda: not seat.keeper.failure)
            assert state.exists()

    asyncio.run(asyncio.wait_for(check(), 60))
