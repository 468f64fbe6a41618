"""Real etcds as sites run them: secured, shared, full, damaged, and with a member down."""

import os
import signal
from contextlib import ExitStack, closing, contextmanager

import pytest
from aetcd import rpc

from isn_controller.errors import InputError, UnavailableError
from isn_controller.state import history
from isn_controller.state.cluster import Cluster, CompactedError
from isn_controller.state.etcd import EtcdStore
from isn_controller.state.interface import StoreError
from tests.support.clients import Operator, certificate
from tests.support.damage import DAMAGED_PLANS, SOUND_ORDERS
from tests.support.etcd import Etcd
from tests.support.processes import daemon, eventually, free_port, run

START = ["isn", "controller", "--topology", "leaf-spine-8", "--listen", ":0", "--openflow", ":0"]
QUOTA = 8 << 20


@contextmanager
def leading(url):
    roles = []
    with closing(EtcdStore(url, None)) as store:
        store.campaign("here", roles.append)
        eventually(lambda: roles and roles[-1].leads)
        store.load()
        yield store


def churn(store, writes):
    """Write about 60 kB each time."""
    for _ in range(writes):
        store.write({"flows/a": os.urandom(50_000).hex()}, False)
        store.maintain()


def fill(etcd, key):
    with pytest.raises(StoreError, match="NOSPACE"):
        for _ in range(1000):
            etcd.call("Put", rpc.PutRequest(key=key, value=bytes(200_000)))


def drain(process, target="spine1"):
    operator = Operator(process.address)
    eventually(lambda: operator.ask("ListNics"))
    return operator.call("Drain", target=target).target == target


@pytest.mark.slow
def test_history_is_trimmed_across_leaders_and_others_keep_their_recent_past(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "STEP_BYTES", QUOTA // 8)
    with Etcd(tmp_path, quota_backend_bytes=QUOTA, backend_batch_limit=1) as etcd:
        first = etcd.call("Put", rpc.PutRequest(key=b"/other", value=b"1")).header.revision
        for _ in range(25):  # 15 MB in all, and no leader writes a whole step
            with leading(etcd.url) as store:
                recent = etcd.call("Put", rpc.PutRequest(key=b"/other", value=b"2")).header.revision
                churn(store, 10)
                assert etcd.call("Range", rpc.RangeRequest(key=b"/other", revision=recent)).kvs
        with pytest.raises(CompactedError):
            etcd.call("Range", rpc.RangeRequest(key=b"/other", revision=first))


@pytest.mark.slow
def test_a_full_etcd_of_isns_own_is_freed_and_its_quota_is_learnt(tmp_path):
    with Etcd(tmp_path, quota_backend_bytes=QUOTA, backend_batch_limit=1) as etcd:
        etcd.call(
            "Put",
            rpc.PutRequest(
                key=b"/isn/records/orders/drained", value=SOUND_ORDERS["orders/drained"]
            ),
        )
        fill(etcd, b"/isn/records/flows/a")
        with daemon("leaf-spine-8", "--state", etcd.url) as process:
            assert drain(process, "spine2")
            assert Operator(process.address).links()["drained"] == ["spine1", "spine2"]
        with leading(etcd.url) as store:
            with pytest.raises(StoreError, match="NOSPACE"):
                churn(store, 1000)
            store.maintain()
            churn(store, 300)


def test_a_full_etcd_that_others_use_is_left_alone_and_the_cure_is_named(tmp_path):
    with (
        Etcd(tmp_path, quota_backend_bytes=QUOTA) as etcd,
        leading(etcd.url) as store,
    ):
        fill(etcd, b"/other")
        for _ in range(2):
            with pytest.raises(StoreError, match=r"is full .* `etcdctl alarm disarm`"):
                store.write({"orders/drained": ["spine1"]}, True)
            store.maintain()
        assert etcd.call("Range", rpc.RangeRequest(key=b"/other", revision=5)).kvs


@pytest.mark.slow
def test_a_password_comes_from_the_environment_and_outlasts_a_restart(tmp_path, monkeypatch):
    with Etcd(tmp_path) as etcd:
        etcd.require_login("isn", "the-secret")
        done = run(*START, "--state", etcd.url, timeout=60)
        assert done.returncode == 2 and "ISN_ETCD_PASSWORD" in done.stderr
        monkeypatch.setenv("ISN_ETCD_USER", "isn")
        monkeypatch.setenv("ISN_ETCD_PASSWORD", "not-the-secret")
        with pytest.raises(StoreError, match="authentication failed") as refusal:
            etcd.call("Range", rpc.RangeRequest(key=b"/isn/leader"))
        assert "the-secret" not in str(refusal.value)
        monkeypatch.setenv("ISN_ETCD_PASSWORD", "the-secret")
        with daemon("leaf-spine-8", "--state", etcd.url) as process:
            assert drain(process)
            etcd.process.kill()  # which ends its tokens
            with pytest.raises(UnavailableError, match="etcd at"):
                drain(process, "spine2")
            etcd.start()
            eventually(lambda: "takes writes again" in process.said())
            assert drain(process, "spine2")
            assert "the-secret" not in process.said()


def test_a_password_in_the_url_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="ISN_ETCD_PASSWORD") as refusal:
        Cluster("etcd://isn:the-secret@127.0.0.1:1", None)
    assert "the-secret" not in str(refusal.value)


def test_a_certificates_common_name_is_the_user(tmp_path):
    client = certificate(tmp_path, "operator", "isn")
    with Etcd(tmp_path, certificate(tmp_path, "controller", "127.0.0.1")) as etcd:
        etcd.use_certificate(client)
        etcd.require_login("operator:isn", "unused")
        with closing(Cluster(etcd.url, None)) as plain, pytest.raises(StoreError, match="etcd-tls"):
            plain.get("leader", 5)
        etcd.use_certificate(certificate(tmp_path, "operator", "stranger"))
        with pytest.raises(StoreError, match="permission denied"):
            etcd.call("Range", rpc.RangeRequest(key=b"/isn/leader"))
        with daemon("leaf-spine-8", "--state", etcd.url, "--etcd-tls", client) as process:
            assert drain(process)


@pytest.mark.slow
def test_damaged_paths_are_planned_again_and_a_damaged_order_names_its_cure(tmp_path):
    with Etcd(tmp_path) as etcd:
        for key, value in (SOUND_ORDERS | DAMAGED_PLANS | {"orders/disabled": b"x"}).items():
            etcd.call("Put", rpc.PutRequest(key=f"/isn/records/{key}".encode(), value=value))
        done = run(*START, "--state", etcd.url, timeout=60)
        assert done.returncode == 2 and "etcdctl del /isn/records/orders/disabled" in done.stderr
        etcd.call("DeleteRange", rpc.DeleteRangeRequest(key=b"/isn/records/orders/disabled"))
        with daemon("leaf-spine-8", "--state", etcd.url) as process:
            assert drain(process, "spine2")
            assert eventually(Operator(process.address).flows)[0]["id"] == "1"
            gone = rpc.RangeRequest(key=b"/isn/records/flows/json")
            eventually(lambda: not etcd.call("Range", gone).kvs)


@pytest.mark.slow
def test_a_watch_sees_a_change_and_a_frozen_member_is_passed_over(tmp_path):
    peers = {name: f"http://127.0.0.1:{free_port()}" for name in "abc"}
    everyone = ",".join(f"{name}={peer}" for name, peer in peers.items())
    with ExitStack() as stack:
        members = []
        for name, peer in peers.items():
            (folder := tmp_path / name).mkdir()
            member = Etcd(folder, wait=False, name=name, peer=peer, initial_cluster=everyone)
            members.append(stack.enter_context(member))
        eventually(lambda: all(member.answers() for member in members))
        url = "etcd://" + ",".join(member.address for member in members)
        cluster = stack.enter_context(closing(Cluster(url, None)))
        revision = cluster.transact("key", 0, [cluster.put("key", b"1")], 10)
        assert cluster.wait_for_change("key", revision - 1, 30)
        assert not cluster.wait_for_change("key", revision, 0.2)
        members[0].process.send_signal(signal.SIGSTOP)
        with leading(url) as store:
            store.write({"orders/drained": ["spine1"]}, True)
            assert store.load() == {"orders/drained": ["spine1"]}
