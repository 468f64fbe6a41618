"""`isn doctor` on hosts with NICs that sysfs only describes. tests/lab has Soft-RoCE's."""

import json
import os
import shutil

import pytest

from isn_agent.acceptance import machine
from isn_agent.doctor import host_checks
from isn_agent.linux.icmp import incoming_port
from isn_agent.rdma import preload
from tests.support.clients import certificate
from tests.support.processes import free_port, run


def add_nic(sysfs, name, driver, gid="::ffff:10.0.1.1", layer="Ethernet"):
    device = sysfs / "class/infiniband" / name
    files = {"link_layer": layer, "state": "4: ACTIVE", "gids/0": "fe80::1", "gids/1": gid}
    files |= {
        f"gid_attrs/{kind}/{i}": v
        for i in (0, 1)
        for kind, v in (("ndevs", "eth0"), ("types", "RoCE v2"))
    }
    for file, text in files.items():
        (path := device / "ports/1" / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    (device / "device").mkdir()
    (device / "device/driver").symlink_to(f"../drivers/{driver}")


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path))
    return lambda tls=None: {each.name: each for each in host_checks(str(tmp_path / "none"), tls)}


def test_a_good_host_passes(check, tmp_path):
    add_nic(tmp_path, "mlx5_0", "mlx5_core")
    results = {
        name: each.result for name, each in check(certificate(tmp_path, "host", "h1")).items()
    }
    assert results.pop("agent") == "limited" and set(results.values()) == {"works"}


@pytest.mark.parametrize(
    ("nic", "name", "result", "words"),
    [
        ({"driver": "bnxt_en"}, "NIC family", "fails", "bnxt_en"),
        ({"driver": "ice"}, "NIC family", "limited", "cannot tell a queue pair's rate"),
        ({"driver": "mlx5_core", "gid": "fd00::1"}, "GIDs", "fails", "no RoCEv2 GID"),
        ({"driver": "mlx5_core", "layer": "InfiniBand"}, "NIC family", "unused", "InfiniBand"),
    ],
)
def test_a_nic_that_isn_can_do_less_for_is_named(check, tmp_path, nic, name, result, words):
    add_nic(tmp_path, "dev0", **nic)
    found = check()[name]
    assert found.result == result and words in found.text
    assert bool(found.next_step) == (result != "unused")


def test_a_gid_index_that_is_not_ipv4s_fails(check, tmp_path, monkeypatch):
    add_nic(tmp_path, "mlx5_0", "mlx5_core")
    add_nic(tmp_path, "mlx5_1", "mlx5_core", gid="fd00::1")  # a spare port
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "0")
    assert check()["GIDs"][1::2] == ("fails", "Set it to 1, or unset it.")


@pytest.mark.parametrize(("content", "words"), [(None, "C compiler"), ("junk", "does not load")])
def test_a_shim_that_is_missing_or_broken_fails(check, tmp_path, monkeypatch, content, words):
    add_nic(tmp_path, "mlx5_0", "mlx5_core")
    monkeypatch.setattr(preload, "LIBRARY", tmp_path / preload.LIBRARY.name)
    if content:
        preload.LIBRARY.write_text(content)
    assert check()["shim"].result == "fails" and words in check()["shim"].text


def test_a_certificate_is_held_against_its_authority(check, tmp_path):
    own = certificate(tmp_path, "controller", "127.0.0.1")
    assert check(own)["certificates"].result == "works"
    shutil.copy(f"{certificate(tmp_path, 'host', 'h1', 'other')}/ca.pem", own)
    found = check(own)["certificates"]
    assert found.result == "fails" and "not valid by ca.pem" in found.text


def test_with_no_controller_the_host_is_checked_all_the_same(tmp_path):
    options = "--controller", f"127.0.0.1:{free_port()}"
    done = run("isn", "doctor", *options, "--json", env=os.environ | {"SYSFS_PATH": str(tmp_path)})
    found = json.loads(done.stdout)
    assert done.returncode == 1 and found["host"][1]["result"] == "works"
    assert [(each["name"], each["result"]) for each in found["fabric"]] == [("controller", "fails")]


@pytest.mark.parametrize(
    ("objects", "name"),
    [
        ("0014020b 00000007 08737770 35310000 000005dc", "swp51"),
        ("00080101 00010101 0018020e 00000007 00010000 0a000001 08737770 35310000", "swp51"),
        ("0010028a 00000007 08737770 35310000", ""),  # the port that it would have left by
        ("00000202", ""),
    ],
)
def test_the_port_that_a_router_names_is_read(objects, name):
    assert incoming_port(bytes.fromhex("20000000" + objects)) == name


def test_acceptance_sees_rdma_that_the_kernel_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path))
    monkeypatch.setattr(machine, "local_addresses", lambda: {"10.0.1.1": 1})
    add_nic(tmp_path, "mlx5_0", "mlx5_core")
    (folder := tmp_path / "class/infiniband/mlx5_0/ports/1/counters").mkdir()
    (counter := folder / "port_xmit_data").write_text("1000\n")
    monkeypatch.setattr(machine.time, "sleep", lambda _: counter.write_text("3750001000\n"))
    (interface,) = machine.describe(0).interfaces
    assert interface.sending_bps == pytest.approx(400e9)
