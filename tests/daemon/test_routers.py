"""The real commands, against model routers that answer SNMP on loopback."""

import json
import time
from dataclasses import replace

import grpc
import pytest

from isn.v1.cabling_pb2 import HostNic, HostReport
from isn_controller.diagnosis.checks import fabric_checks
from isn_controller.southbound.snmp import client, mib
from isn_controller.topology import addressing
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology
from isn_lab.choices import Switching
from isn_lab.testbed.adapt import adapt
from isn_tools.cli.discovering_routers import read_routers
from isn_tools.cli.importing import read_choices
from isn_tools.importers.routers import RoutedFabric
from tests.support import snmp_routers
from tests.support.assembled import make_controller
from tests.support.clients import PAIRS, Operator, certificate, session
from tests.support.fabrics import clos, essence
from tests.support.http import get, samples
from tests.support.processes import agent, daemon, eventually, free_port, run

CHOICES = read_choices("10.0.0.0/8", None, None, None, None, dpids=False)


def bgp_fabric(**shape):
    plain = clos(**{"leaves": 2, "spines": 4, "hosts_per_leaf": 4} | shape).topology
    return Fabric(adapt(plain, 100e9, Switching.BGP)[0])


def reports(fabric):
    return [
        HostReport(
            name=host,
            has_shim=True,
            nics=[
                HostNic(
                    name=fabric.nics[nic].name,
                    mac=snmp_routers.mac_of(nic).hex(":"),
                    addresses=[fabric.addresses[nic]],
                    rdma_device=f"mlx5_{rail}",
                    has_ipv4_gid=True,
                )
                for rail, nic in enumerate(nics)
            ],
        )
        for host, nics in fabric.host_nics.items()
    ]


def addresses(fabric):
    return [",".join(switch.management for switch in fabric.topology.switches)]


@pytest.mark.parametrize(
    ("hosts_speak_lldp", "is_numbered", "is_sonic"),
    [(True, True, True), (True, False, False), (False, True, False), (False, False, True)],
)
def test_discovery_gives_the_true_topology(tmp_path, hosts_speak_lldp, is_numbered, is_sonic):
    fabric = bgp_fabric(parallel=2, rails=2)
    if is_numbered:
        fabric = Fabric(addressing.numbered(fabric.topology))
    with snmp_routers.serving(fabric) as (fabric, routers):
        for router in routers.values():
            router.hosts_speak_lldp = hosts_speak_lldp
            router.rebuild()
            if is_sonic:
                router.be_like_sonic()
        found, notes = read_routers(addresses(fabric), [], snmp_routers.write_credentials(tmp_path))
    topology, more = RoutedFabric(found, reports(fabric)).topology(CHOICES)
    assert essence(topology) == essence(fabric.topology) and notes + more == []
    assert [nic.rdma for nic in topology.hosts[0].nics] == ["mlx5_0", "mlx5_1"]
    (file := tmp_path / "found.yaml").write_text(dump_topology(topology))
    assert load_topology(str(file)) == replace(topology, name="found")


def test_with_no_agents_addresses_come_from_the_routers_and_that_is_said(tmp_path):
    with snmp_routers.serving(bgp_fabric()) as (fabric, _):
        found, _ = read_routers(addresses(fabric), [], snmp_routers.write_credentials(tmp_path))
    topology, notes = RoutedFabric(found, []).topology(CHOICES)
    assert sorted(nic.ip for host in topology.hosts for nic in host.nics) == fabric.addresses
    assert any("no agent answered for the hosts on these ports" in note for note in notes)


@pytest.mark.parametrize(
    ("allowed", "read"), [([], 1), (["127.16.0.0/30"], 3), (["127.16.0.0/24"], 6)]
)
def test_only_routers_that_were_given_or_allowed_are_asked(tmp_path, monkeypatch, allowed, read):
    monkeypatch.setattr(client, "SNMP_PORT", port := free_port())
    with snmp_routers.serving(bgp_fabric(), port) as (_, routers):
        found, _ = read_routers(["127.16.0.1"], allowed, snmp_routers.write_credentials(tmp_path))
    assert len(found) == sum(bool(router.requests) for router in routers.values()) == read


def test_a_silent_router_is_named_and_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.5)
    with snmp_routers.serving(bgp_fabric()) as (fabric, routers):
        routers["spine4"].is_silent = True
        found, notes = read_routers(addresses(fabric), [], snmp_routers.write_credentials(tmp_path))
    assert len(found) == 5 and f"{routers['spine4'].switch.management} does not answer" in notes[0]
    assert "seen only from outside" in " ".join(RoutedFabric(found, []).topology(CHOICES)[1])


@pytest.mark.parametrize("column", [mib.IF_TYPE, mib.IF_OPER_STATUS])
def test_an_error_in_answer_is_not_taken_for_an_empty_table(tmp_path, column):
    with snmp_routers.serving(bgp_fabric()) as (fabric, routers):
        routers["leaf1"].failing = (column,)
        found, notes = read_routers(addresses(fabric), [], snmp_routers.write_credentials(tmp_path))
    assert len(found) == 5 and "gave only part of its table" in notes[0]


@pytest.mark.slow
def test_discovery_hears_a_real_agent_with_no_controller(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    tls = certificate(tmp_path, "controller", "127.0.0.1"), certificate(tmp_path, "host", "h1")
    secrets = snmp_routers.write_credentials(tmp_path)
    with (
        snmp_routers.serving(bgp_fabric()) as (fabric, _),
        agent(address, tmp_path / "agent.sock", "--tls", tls[1], "--no-lldp"),
    ):
        options = "--routers", *addresses(fabric), "--snmp", secrets, "--seconds", 4
        done = run("isn", "topology", "discover", *options, "--listen", address, "--tls", tls[0])
    assert done.returncode == 0 and "heard 1 agent" in done.stderr, done.stderr
    assert snmp_routers.COMMUNITY not in done.stdout + done.stderr


@pytest.mark.slow
def test_what_routers_say_shows_in_every_command_the_page_and_the_metrics(tmp_path):
    secrets = snmp_routers.write_credentials(tmp_path)
    with snmp_routers.serving(bgp_fabric()) as (fabric, routers):
        (file := tmp_path / "fabric.yaml").write_text(dump_topology(fabric.topology))
        routers["leaf1"].set_rate(mib.IF_HC_OUT_OCTETS, "5", 40e9 / 8)
        routers["spine2"].set_rate(mib.IF_IN_ERRORS, "1", 50)
        routers["spine3"].is_silent = True
        routers["leaf2"].down.add("8")
        routers["leaf2"].hears = {"1": ("h6", "eth0"), "2": ("h5", "eth0")}
        routers["leaf2"].rebuild()
        options = "--snmp", secrets, "--snmp-interval", "0.3s", "--http", "127.0.0.1:0"
        with daemon(file, *options) as process, grpc.insecure_channel(process.address) as channel:
            operator = Operator(process.address)

            def isn(*words):
                return run("isn", *words, "--controller", process.address)

            def concerns():
                return {each["kind"]: each["text"] for each in operator.status()["attention"]}

            eventually(lambda: concerns().keys() >= {"link", "miswired", "errors", "unmanaged"})
            eventually(lambda: "spine3 does not answer" in concerns()["router"])
            assert "link leaf1:6 - spine2:1 damages packets" in concerns()["errors"]
            assert operator.out_of_service() == {"leaf2:8": "down"}
            assert "5 of 6 answer SNMP" in isn("status").stdout
            assert "errors/s" in isn("links").stdout
            assert "leaf2:1 leads to h6:eth0" in isn("topology", "check", "--cabling").stdout
            with session(channel) as ask:
                ask(intents=PAIRS[:1], host=reports(fabric)[0], addresses=[fabric.addresses[0]])
                notes = operator.explain("j")["notes"]
                assert any("spine2:1 damages packets: routers counted" in n["text"] for n in notes)
                doctor = isn("doctor", "--json")
                ask(host={"unix_seconds": time.time()})
                assert "all were within 2 s" in isn("doctor", "--json").stdout
            checks = {each["name"]: each for each in json.loads(doctor.stdout)["fabric"]}
            assert doctor.returncode == 1 and checks["cabling"]["result"] == "fails"
            assert "spine3 does not answer" in checks["SNMP"]["text"]
            assert checks["hosts' clocks"]["result"] == "limited"  # that report gave no time
            assert checks["hash"]["result"] == "unknown"
            metrics = samples(get(process.url + "metrics")[1])
            assert metrics["isn_router_answering", "spine3"] == 0
            page = get(process.url)[1]
            assert "routers answer SNMP" in page and "spine2:1 damages packets" in page
            assert concerns()["miswired"] in page and "of unmanaged traffic" in page
            assert snmp_routers.COMMUNITY not in process.said() + page


def test_the_doctor_names_a_host_that_has_lost_its_rdma_device():
    topology = bgp_fabric().topology
    hosts = [replace(h, nics=(h.nics[0]._replace(rdma="mlx5_0"),)) for h in topology.hosts]
    fabric = Fabric(replace(topology, hosts=tuple(hosts)))
    heard = reports(fabric)
    heard[2].nics[0].rdma_device = ""
    checks = {each.name: each for each in fabric_checks(make_controller(fabric), heard, 0)}
    assert checks["hosts' NICs"].result == "limited"
    assert "h3:eth0: the host lacks the RDMA device" in checks["hosts' NICs"].text
    checks = fabric_checks(make_controller(fabric), [*heard, *reports(fabric)], 0)
    assert {each.name: each.result for each in checks}["hosts' NICs"] == "works"
