"""A crash at any point while state of version 1 is being rewritten loses no flow."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from isn_controller.state import version_1
from isn_controller.state.restoring import restore
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from tests.support.assembled import assembled, make_controller
from tests.support.released_state import FLOWS, TOPOLOGY


def test_new_pages_are_written_before_the_records_that_they_replace_are_deleted(tmp_path):
    released = json.loads(Path(__file__).with_name("state-5dc058d.json").read_text())
    file = tmp_path / "state.db"
    with closing(sqlite3.connect(file)) as db:
        db.executescript("\n".join(released["sqlite"]["script"]))
    fabric = Fabric(load_topology(TOPOLOGY))
    state = assembled(fabric, TOPOLOGY, file)
    backend = state.store.backend
    write = backend.write
    left_by_a_crash = []

    def write_singly(records, durable):
        """A large write to etcd is several transactions too, in the records' order."""
        for key, record in records.items():
            write({key: record}, durable)
            left_by_a_crash.append(backend.load())

    async def upgrade():
        assert await state.loader.lead()
        while state.store.unwritten:
            await asyncio.sleep(0.01)
        await state.store.close()

    backend.write = write_singly
    asyncio.run(asyncio.wait_for(upgrade(), 60))

    old_keys = [
        [key for key in each if key.startswith(version_1.FLOWS)] for each in left_by_a_crash
    ]
    assert old_keys[0] and not old_keys[-1]
    for stored in left_by_a_crash:
        controller = make_controller(fabric)
        assert not restore(controller, stored, time.monotonic()).damaged
        assert controller.table.count == FLOWS
