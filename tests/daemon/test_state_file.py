"""The state file as operators treat it: copied, deleted, replaced and damaged."""

import json
import re
import shutil
import sqlite3
import threading
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from isn_controller.errors import InputError, UnavailableError
from isn_controller.state.opening import default_path
from isn_controller.state.sqlite import SqliteStore
from isn_controller.topology.file import dump_topology, load_topology
from tests.support.clients import PAIRS, Operator
from tests.support.damage import DAMAGED_ORDERS, DAMAGED_PLANS, SOUND_COLUMNS, SOUND_ORDERS
from tests.support.processes import daemon, eventually, free_port, run

START = ["isn", "controller", "--topology", "leaf-spine-8", "--listen", ":0", "--openflow", ":0"]
VERSION_1 = Path(__file__).with_name("state-1.sql").read_text()


def in_a_copy(path):
    """Return the records of a plain copy of this one file."""
    copy = path.with_name("copy.db")
    shutil.copyfile(path, copy)
    with closing(sqlite3.connect(copy)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        rows = db.execute("SELECT key, value FROM records").fetchall()
    return {key.decode(): json.loads(zlib.decompress(value)) for key, value in rows}


def make_file(path, rows):
    SqliteStore(str(path)).close()
    with closing(sqlite3.connect(path)) as db, db:
        db.executemany("INSERT INTO records VALUES (?, ?)", [(k.encode(), v) for k, v in rows])


@pytest.mark.slow
def test_a_copy_from_a_running_daemon_holds_every_order(tmp_path):
    with daemon("leaf-spine-8", "--state", state := tmp_path / "state.db") as process:
        operator = Operator(process.address)
        operator.call("Submit", intents=PAIRS)
        operator.call("Drain", target="spine1")
        operator.call("Disable", job="other")
        shutil.copyfile(state, copy := tmp_path / "copy.db")
        modes = {file.stat().st_mode & 0o777 for file in tmp_path.glob("state.db*")}
    with daemon("leaf-spine-8", "--state", copy) as process:
        operator = Operator(process.address)
        links = operator.links()
        assert (links["drained"], links["disabled_jobs"]) == (["spine1"], ["other"])
        assert len(operator.flows()) == 4
    assert modes == {0o600}


def test_a_copy_is_whole_though_it_is_taken_during_writes(tmp_path):
    stop, acknowledged = threading.Event(), [0]

    def write():
        while not stop.is_set():
            count = acknowledged[0] + 1
            store.write({f"flows/{count % 9}": [hash(str(n)) for n in range(2000)]}, False)
            store.write({f"orders/job/{count}": count}, True)
            acknowledged[0] = count

    with closing(SqliteStore(str(state := tmp_path / "state.db"))) as store:
        (writer := threading.Thread(target=write)).start()
        try:
            while (count := acknowledged[0]) < 100 and writer.is_alive():
                assert {f"orders/job/{n + 1}" for n in range(count)} <= in_a_copy(state).keys()
        finally:
            stop.set()
            writer.join()
    assert count >= 100


@pytest.mark.slow
def test_a_deleted_file_is_written_again_and_a_replaced_one_takes_no_order(tmp_path):
    state = tmp_path / "folder/state.db"
    with daemon("leaf-spine-8", "--state", state) as process:
        operator = Operator(process.address)
        operator.call("Drain", target="spine1")
        backup = state.read_bytes()
        state.unlink()
        operator.call("Disable", job="a")
        orders = {"orders/drained": ["spine1"], "orders/disabled": ["a"]}
        assert in_a_copy(state) == orders
        state.parent.rename(tmp_path / "gone")
        eventually(state.exists)
        assert in_a_copy(state) == orders
        assert "another controller is using it" in run(*START, "--state", state).stderr

        state.write_bytes(backup)
        with pytest.raises(UnavailableError, match="replaced or changed while in use; restart"):
            operator.call("Drain", target="spine2")
        assert operator.links()["drained"] == ["spine1"]
        state.rename(tmp_path / "backup")
        operator.call("Drain", target="spine3")
        assert in_a_copy(state) == orders | {"orders/drained": ["spine1", "spine3"]}
        (tmp_path / "backup").rename(state)
        process.terminate()
        process.wait()
    assert state.read_bytes() == backup


def test_a_clean_stop_leaves_everything_in_the_one_file(tmp_path):
    records = {"orders/drained": ["spine1"], "flows/a": [1]}
    with closing(SqliteStore(str(state := tmp_path / "state.db"))) as store:
        store.write(records, False)
    assert in_a_copy(state) == records


@pytest.mark.slow
def test_a_released_file_opens_whole_with_its_log_and_is_then_private(tmp_path):
    with closing(sqlite3.connect(tmp_path / "live.db")) as db:
        db.executescript(f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; {VERSION_1}")
        keys = {key.decode() for (key,) in db.execute("SELECT key FROM records")}
        with pytest.raises(InputError, match="another controller is using it"):
            SqliteStore(str(tmp_path / "live.db"))
        for suffix in ("", "-wal"):
            shutil.copyfile(tmp_path / f"live.db{suffix}", tmp_path / f"state.db{suffix}")
    (state := tmp_path / "state.db").chmod(0o644)
    assert state.stat().st_size < (tmp_path / "state.db-wal").stat().st_size
    with daemon("leaf-spine-8", "--state", state) as process:
        assert "which held 3 flows" in process.said() and "damaged" not in process.said()
        assert in_a_copy(state).keys() == keys
        assert state.stat().st_mode & 0o777 == 0o640


@pytest.mark.slow
def test_the_columns_that_are_damaged_below_are_otherwise_sound(tmp_path):
    make_file(state := tmp_path / "state.db", SOUND_COLUMNS.items())
    with daemon("leaf-spine-8", "--state", state, "--lease", 300) as process:
        eventually(lambda: "has its first flows" in process.said())
        paths = {flow["id"]: flow["path"] for flow in Operator(process.address).flows()}
        assert paths.keys() == {"1", "2"} and paths["2"][1] == "leaf1:7"
        assert "damaged" not in process.said()


@pytest.mark.slow
def test_damaged_paths_and_links_are_planned_again(tmp_path):
    make_file(state := tmp_path / "state.db", [*SOUND_ORDERS.items(), *DAMAGED_PLANS.items()])
    for damaged in (len(DAMAGED_PLANS), 0):
        with daemon("leaf-spine-8", "--state", state) as process:
            operator = Operator(process.address)
            assert eventually(operator.flows)[0]["id"] == "1"
            assert operator.links()["drained"] == ["spine1"]
            assert process.said().count("planning it again") == damaged
            operator.call("Disable", job="other")
    (tmp_path / "state.db-plan-wal").unlink(missing_ok=True)
    (tmp_path / "state.db-plan").write_bytes(b"rubbish" * 1000)
    with daemon("leaf-spine-8", "--state", state) as process:
        assert eventually(Operator(process.address).flows)[0]["id"] == "1"


@pytest.mark.slow
def test_a_damaged_order_stops_the_daemon_until_its_cure_is_used(tmp_path):
    make_file(state := tmp_path / "state.db", DAMAGED_ORDERS.items())
    for key in sorted(DAMAGED_ORDERS):
        done = run(*START, "--state", state, timeout=60)
        assert done.returncode == 2 and f"the record {key!r} is damaged" in done.stderr
        with closing(sqlite3.connect(state)) as db:
            db.executescript(re.search(f'sqlite3 {state} "(.*)"', done.stderr)[1])
    assert in_a_copy(state) == {}


def test_only_a_plain_file_is_taken(tmp_path):
    with pytest.raises(InputError, match="not a plain file"):
        SqliteStore(str(tmp_path))


@pytest.mark.slow
def test_a_new_port_or_topology_name_does_not_lose_orders_unnoticed(tmp_path):
    renamed = tmp_path / "renamed.yaml"
    renamed.write_text(dump_topology(replace(load_topology("leaf-spine-8"), name="renamed")))
    with daemon("leaf-spine-8", port=(port := free_port())) as process:
        Operator(process.address).call("Drain", target="spine1")
        assert default_path("leaf-spine-8", 1).endswith("-1.db")  # a second, beside a running one
    for topology, listen in ((renamed, port), ("leaf-spine-8", free_port())):
        done = run(*START, "--topology", topology, "--listen", f":{listen}", timeout=60)
        assert done.returncode == 2 and f"leaf-spine-8-{port}.db to keep them" in done.stderr
    assert default_path("another", 1).endswith("another-1.db")
