"""What survives a kill, and who leads: real daemons, Open vSwitch, SQLite and etcd."""

import os
import select
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import pytest
from aetcd import rpc

from isn.v1.flow_pb2 import Intent
from isn_agent.client.link import AgentLink
from isn_controller.errors import InputError, UnavailableError
from isn_controller.state.cluster import Cluster
from isn_controller.state.etcd import EtcdStore
from isn_controller.state.interface import StoreError
from isn_controller.state.sqlite import SqliteStore
from tests.support.bridges import STRAY_ADDRESS, stray_pin
from tests.support.clients import PAIRS, Operator, session
from tests.support.etcd import Etcd
from tests.support.processes import agent, daemon, eventually, free_port, run


def hold(path, *ports):
    """Announce flows to a real agent, which holds them until the link is closed."""
    link = AgentLink(str(path))
    intents = [
        {"id": str(p), "src": "h5", "dst": "h1", "src_port": p, "dst_port": 9} for p in ports
    ]
    link.send({"intents": intents})
    return closing(link.sock)


@pytest.mark.slow
def test_orders_and_assignments_survive_a_kill_with_no_rule_rewritten(bridges, tmp_path):
    ports = {"port": free_port(), "openflow": free_port()}
    operator = Operator(address := f"127.0.0.1:{ports['port']}")
    with agent(address, tmp_path / "agent"), hold(tmp_path / "agent", *range(1, 7)):
        with daemon("leaf-spine-8", "--lease", 2, **ports) as first:
            bridges.connect(first.openflow)
            operator.call("Submit", intents=PAIRS[:3])
            operator.settled(9)
            operator.call("Drain", target="spine1")
            operator.call("Disable", job="other")
            eventually(lambda: "spine1" not in str(operator.flows()))
            before = operator.settled(9), operator.links()["drained"], bridges.tables()
            second = run("isn", "controller", "--topology", "leaf-spine-8", "--listen", ":0",
                         "--openflow", ":0", "--state", state_of(ports["port"]))  # fmt: skip
            assert second.returncode == 2 and "another controller is using it" in second.stderr
        killed_at = time.monotonic()
        for leaf in ("leaf1", "leaf2"):
            stray = stray_pin(bridges.ofctl("dump-flows", leaf, "--no-stats"))
            bridges.ofctl("add-flow", leaf, stray)
        with daemon("leaf-spine-8", "--lease", 2, **ports):
            operator.settled(9)
            # Once the strays have gone, so has every other pin that nobody claimed.
            eventually(lambda: STRAY_ADDRESS not in str(bridges.tables()))
            assert (operator.flows(), operator.links()["drained"], bridges.tables()) == before
            assert time.monotonic() - killed_at < bridges.youngest()
            assert operator.links()["disabled_jobs"] == ["other"]


def state_of(port):
    return Path(os.environ["XDG_STATE_HOME"], "isn", f"leaf-spine-8-{port}.db")


@pytest.mark.root
@pytest.mark.slow
def test_a_full_disk_refuses_orders_and_hosts_are_still_served(tmp_path):
    mount = f'mount -t tmpfs -o size=512k none {tmp_path} && exec "$@"'
    within = ["/usr/bin/unshare", "--mount", "sh", "-c", mount, "sh"]
    with daemon("leaf-spine-8", "--state", tmp_path / "state.db", within=within) as process:
        operator, filler = Operator(process.address), Path(f"/proc/{process.pid}/root{tmp_path}/x")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(1 << 20))
        for method, fields in (("Submit", {"intents": PAIRS}), ("Drain", {"target": "spine1"})):
            with pytest.raises(UnavailableError, match="disk is full"):
                operator.call(method, **fields)
        done = run("isn", "disable", "j", "--controller", process.address)
        assert (
            done.returncode == 1
            and "disabled, but a restart or takeover would undo it" in done.stderr
        )
        links = operator.links()
        assert (operator.flows(), links["drained"], links["disabled_jobs"]) == ([], [], ["j"])
        with grpc.insecure_channel(process.address) as channel, session(channel) as ask:
            assert ask(intents=[Intent(id="1", src="h1", dst="h5")]).assignments
        filler.unlink()
        operator.call("Submit", intents=PAIRS)
        eventually(lambda: "takes writes again" in process.said())


def test_a_file_of_version_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "state.db")) as db:
        db.executescript(Path(__file__).with_name("state-1.sql").read_text())
    with daemon("leaf-spine-8", "--state", path, "--lease", 300) as process:
        operator = Operator(process.address)
        eventually(lambda: "has its first flows" in process.said())
        flows = operator.call("ListFlows").flows
        assert {
            f.intent.id: (f.intent.weight, f.assignment.stripes[0].path[1:2]) for f in flows
        } == {
            "roce": (1, ["leaf1:8"]),
            "tcp": (3, ["leaf2:7"]),
            "off": (1, []),
        }
        assert set(operator.out_of_service().values()) - {"unknown"} == {"drained", "silent"}
        assert "no effect" not in str(operator.links()["notes"]) and "damaged" not in process.said()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("PRAGMA user_version = 3", "version 3, and this release reads up to version 2"),
        ("PRAGMA application_id = 5", "some other program's database"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(tmp_path, script, cause):
    SqliteStore(path := str(tmp_path / "state.db")).close()
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    with pytest.raises(InputError, match=cause):
        SqliteStore(path).load()


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


def test_etcd_takes_many_records_and_none_from_a_leader_that_has_been_replaced(etcd):
    roles, url = [], f"etcd://127.0.0.1:{free_port()},{etcd.address}/records"
    with closing(EtcdStore(url, None)) as old, closing(EtcdStore(url, None)) as new:
        old.campaign("old", roles.append)
        eventually(lambda: roles)
        old.load()
        old.write(many := {f"flows/{n}/é": [n] for n in range(1100)}, durable=False)
        with pytest.raises(StoreError, match="submit fewer at once"):
            old.write(dict.fromkeys(many), durable=True)
        new.campaign("new", roles.append)
        old.resign(roles[0].generation)
        eventually(lambda: any(role.leads and role.leader == "new" for role in roles))
        with pytest.raises(StoreError, match="no longer leads"):
            old.write({"late": 1}, durable=True)
        assert new.load() == many


@pytest.mark.slow
def test_disable_needs_no_etcd_and_outlasts_a_new_election(etcd):
    url = f"{etcd.url}/alone"
    with daemon("leaf-spine-8", "--state", url) as process, ThreadPoolExecutor() as pool:
        operator, cluster = Operator(process.address), Cluster(url, None)
        etcd.process.send_signal(signal.SIGSTOP)
        stuck = pool.submit(operator.call, "Submit", intents=PAIRS)
        time.sleep(0.2)
        disabling = pool.submit(operator.call, "Disable")
        eventually(lambda: operator.links()["all_disabled"])
        assert not stuck.done()
        etcd.process.kill()
        assert "would undo it" in str(disabling.exception())
        assert "etcd at" in str(stuck.exception())  # it had reached the store, and waited there
        process.send_signal(signal.SIGSTOP)
        etcd.start()
        cluster.call("DeleteRange", rpc.DeleteRangeRequest(key=cluster.key("leader")), 5)
        process.send_signal(signal.SIGCONT)
        eventually(lambda: process.said().count("leading, as") == 2)
        assert operator.links()["all_disabled"]
        eventually(lambda: cluster.get("records/orders/disabled", 5))


@pytest.mark.slow
def test_a_standby_takes_over_from_a_frozen_leader_and_from_a_dead_one(bridges, etcd, tmp_path):
    with ExitStack() as stack:
        a, b = (stack.enter_context(daemon("leaf-spine-8", "--state", etcd.url)) for _ in "ab")
        bridges.connect(a.openflow, b.openflow)
        both = Operator(addresses := f"{b.address},{a.address}")
        stack.enter_context(agent(addresses, tmp_path / "agent"))
        rank = stack.enter_context(hold(tmp_path / "agent", *range(1, 7)))
        both.call("Submit", intents=PAIRS)
        before = both.settled(10), bridges.tables()
        assert Operator(b.address).status()["role"] == "standby"
        assert Operator(f"{b.address},{a.address}").status()["address"] == a.address
        with pytest.raises(UnavailableError, match=f"a standby; the leader is at {a.address}"):
            Operator(b.address).flows()

        def is_served_by(leader):
            assert (Operator(leader.address).settled(10), bridges.tables()) == before
            while select.select([rank], [], [], 0)[0]:
                rank.recv(1 << 16)
            assert select.select([rank], [], [], 15)[0] and b"lease_seconds" in rank.recv(1 << 16)

        a.send_signal(signal.SIGSTOP)
        is_served_by(b)
        # With etcd down, only the switches can tell the old leader, which finds a link to repair.
        etcd.process.kill()
        bridges.vsctl("set", "Interface", "leaf1-5", "type=none")
        eventually(lambda: Operator(b.address).out_of_service() == {"leaf1:5": "down"})
        Operator(b.address).settled(10)
        eventually(lambda: bridges.youngest() > 0.5)
        resumed_at = time.monotonic()
        a.send_signal(signal.SIGCONT)
        eventually(lambda: "stepping down" in a.said())
        assert time.monotonic() - resumed_at < bridges.youngest()
        assert all(bridges.way(pair.src, pair.dst) for pair in PAIRS)
        with pytest.raises(UnavailableError, match="etcd at"):
            both.call("Drain", target="spine2")

        etcd.start()
        bridges.vsctl("set", "Interface", "leaf1-5", "type=patch")
        eventually(lambda: not both.out_of_service() and "takes writes again" in b.said())
        before = both.settled(10), bridges.tables()
        b.kill()
        is_served_by(a)
        assert both.links()["drained"] == []
