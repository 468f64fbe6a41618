"""State that a released daemon really stored opens whole, and nothing moves."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from aetcd import rpc

from isn_controller.state.interface import VERSION
from tests.support.clients import Operator
from tests.support.etcd import Etcd
from tests.support.processes import daemon, eventually, run
from tests.support.released_state import FLOWS, LEASE, TOPOLOGY, announced, cut_link, described

RELEASED = json.loads(Path(__file__).with_name("state-5dc058d.json").read_text())


class InFile:
    def __init__(self, folder):
        self.state = folder / "state.db"
        self.said = RELEASED["sqlite"]["said"]
        self._run("\n".join(RELEASED["sqlite"]["script"]))

    def set_version(self, version):
        self._run(f"PRAGMA user_version = {version}")

    def contents(self):
        with closing(sqlite3.connect(self.state)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            return version, {key.decode(): v for key, v in db.execute("SELECT * FROM records")}

    def _run(self, script):
        with closing(sqlite3.connect(self.state)) as db:
            db.executescript(script)


class InEtcd:
    def __init__(self, etcd):
        self.state = etcd.url
        self.said = RELEASED["etcd"]["said"]
        self._etcd = etcd
        for name, value in RELEASED["etcd"]["keys"].items():
            self._put(name, bytes.fromhex(value))

    def set_version(self, version):
        self._put("version", b"%d" % version)

    def contents(self):
        entries = self._etcd.call("Range", rpc.RangeRequest(key=b"\0", range_end=b"\0")).kvs
        held = {entry.key.decode(): entry.value for entry in entries}
        folder = "/isn/records/"
        records = {key.removeprefix(folder): held[key] for key in held if key.startswith(folder)}
        return int(held["/isn/version"]), records

    def _put(self, name, value):
        self._etcd.call("Put", rpc.PutRequest(key=f"/isn/{name}".encode(), value=value))


@pytest.fixture(params=["sqlite", "etcd"])
def stored(request, tmp_path):
    if request.param == "sqlite":
        yield InFile(tmp_path)
    else:
        with Etcd(tmp_path) as etcd:
            yield InEtcd(etcd)


def without(keys, value):
    if isinstance(value, dict):
        return {key: without(keys, each) for key, each in value.items() if key not in keys}
    return [without(keys, each) for each in value] if isinstance(value, list) else value


@pytest.mark.slow
def test_released_state_opens_whole_and_again_once_it_is_rewritten(stored, bridges):
    said = stored.said
    striped = {flow["mechanism"] for flow in said["flows"].values() if flow["stripes"]}
    assert striped == {"steer", "pin"} and set(said["out"].values()) == {"drained", "down"}
    assert stored.contents()[0] == 1
    cut_link(bridges)
    tables = []
    for _ in range(2):
        with daemon(TOPOLOGY, "--state", stored.state, *LEASE) as process:
            operator = Operator(process.address)
            assert f"which held {FLOWS} flows" in process.said()
            eventually(lambda: "has its first flows" in process.said())
            # No switch or agent has told it anything yet, and a note says so.
            waiting = {"rate_bps", "notes"}
            assert without(waiting, described(operator)) == without(waiting, said)

            bridges.connect(process.openflow)
            with announced(process.address):
                operator.settled(FLOWS)
                # Rates are not stored, and a standing flow now takes room only while it sends.
                assert without({"rate_bps"}, described(operator)) == without({"rate_bps"}, said)
            tables.append(bridges.tables())
            assert "damaged" not in process.said()
            process.terminate()
            assert process.wait(60) == 0
        version, records = stored.contents()
        assert version == VERSION
        assert {key.partition("/")[0] for key in records} == {"orders", "rows", "links"}
    assert tables[0] == tables[1]


def test_state_of_a_later_release_is_refused_and_left_as_it_is(stored):
    stored.set_version(VERSION + 1)
    before = stored.contents()
    edges = ["--listen", "127.0.0.1:0", "--openflow", "127.0.0.1:0"]
    done = run("isn", "controller", "--topology", TOPOLOGY, *edges, "--state", stored.state)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert f"{stored.state} holds state of version {VERSION + 1}" in done.stderr
    assert "use a later release" in done.stderr
    assert stored.contents() == before
