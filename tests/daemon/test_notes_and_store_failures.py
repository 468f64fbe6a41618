"""What the daemon's state says of its orders and of its store."""

import asyncio
import time
from contextlib import asynccontextmanager
from unittest.mock import patch

import pytest

from isn_controller.flows.intents import Intent
from isn_controller.state.interface import Role, StoreError
from isn_controller.state.sqlite import MEMORY
from isn_controller.topology.clos import Clos
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology
from isn_controller.topology.headers import Header
from tests.support.assembled import assembled


def write_topology(path, leaves, spines):
    clos = Clos(leaves=leaves, spines=spines, hosts_per_leaf=1, rate="100Gbps")
    path.write_text(dump_topology(clos.build("fabric")))


@asynccontextmanager
async def leading(topology, file=MEMORY):
    state = assembled(Fabric(load_topology(str(topology))), topology, file)

    async def step():
        while True:
            if controller := state.leadership.controller:
                controller.step(time.monotonic())
            await asyncio.sleep(0.01)

    following = asyncio.gather(state.follow_election("here"), step())
    await asyncio.wait_for(state.leadership.loaded.wait(), 60)
    try:
        yield state
    finally:
        following.cancel()
        await state.store.close()


def test_notes_follow_the_orders_and_the_topology(tmp_path):
    path = tmp_path / "fabric.yaml"
    intents = [Intent(str(dst), "j", "c", Header(0, dst)) for dst in (1, 2, 3)]

    async def reload(state, leaves, spines):
        write_topology(path, leaves, spines)
        assert await state.loader.reload() == state.admin.notes

    async def check():
        write_topology(path, 4, 3)
        async with leading(path) as state:
            orders = state.admin
            await orders.submit({"j": intents, "k": [Intent("1", "k", "c", Header(3, 0))]}, "")
            await orders.drain("spine3")
            assert state.admin.notes == []
            await reload(state, 2, 2)
            drain, j, k = state.admin.notes
            assert "the drain of spine3 has no effect" in drain
            assert "of j have no effect (2 of 3)" in j and "h3" in j
            assert "of k have no effect (1 of 1)" in k
            await reload(state, 4, 3)
            assert state.admin.notes == []
            await reload(state, 2, 2)
            await orders.undrain("spine3")
            assert state.admin.notes == [j, k]
            await orders.withdraw("k", "")
            assert state.admin.notes == [j]
            await orders.submit({"j": intents[:1]}, "")
            assert state.admin.notes == []

    asyncio.run(check())


def test_a_taken_port_that_is_no_port_does_not_damage_its_order(tmp_path):
    intent = Intent("1", "j", "c", Header(0, 1), taken_ports=frozenset({70_000}))
    old = {"id": "1", "job": "k", "collective": "c", "header": ["h1:eth0", "h3:eth0", 6, 0, 0]}

    async def check():
        async with leading("leaf-spine-8", file := tmp_path / "state.db") as state:
            await state.admin.submit({"j": [intent]}, "")
            version_1 = {"owner": "", "intents": [old | {"taken_ports": [70_000]}]}
            await state.store.commit({"orders/job/k": version_1})
        async with leading("leaf-spine-8", file) as state:
            flows = state.leadership.controller.table.flows
            assert flows.taken_ports[flows.live].tolist() == [{70_000}] * 2

    asyncio.run(check())


def test_what_a_deposed_leader_could_not_store_is_dropped_once_another_leads():
    async def check():
        async with leading("leaf-spine-8") as state:
            backend, roles = state.store.backend, []
            backend.campaign = lambda address, report: roles.append(report)
            following = asyncio.create_task(state.follow_election("here"))
            with patch.object(backend, "write", side_effect=StoreError("it is away")):
                with pytest.raises(StoreError):
                    await state.admin.disable("job")
                await state.store.flush()
                assert state.store.failure
                roles[0](Role(leads=False, generation=2, leader="there"))
                await asyncio.sleep(0.05)
                assert state.leadership.leader == "there" and not state.store.failure
            roles[0](Role(leads=True, generation=3))
            while not state.leadership.controller:
                await asyncio.sleep(0.01)
            assert state.admin.disabled == []
            following.cancel()

    asyncio.run(asyncio.wait_for(check(), 60))


def test_a_replaced_file_shows_as_a_failure_with_no_order_given(tmp_path):
    async def until(condition):
        while not condition():
            await asyncio.sleep(0.05)

    async def check():
        async with leading("leaf-spine-8", file := tmp_path / "state.db") as state:
            assert state.store.failure == ""
            file.write_text("something else")
            await until(lambda: "replaced or changed" in state.store.failure)
            file.unlink()
            await until(lambda: not state.store.failure)
            assert file.exists()

    asyncio.run(asyncio.wait_for(check(), 60))
