"""Real packets through real Open vSwitch, judged by the switches' own counters."""

import sys
from contextlib import ExitStack

import pytest

from tests.lab.faults import set_link
from tests.lab.flows import (
    TRAFFIC,
    announced,
    check_steering,
    isn,
    lab_with_sink,
    taken,
    taken_by_roce,
)
from tests.support.processes import eventually

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module", params=["leaf-spine-8", "three-tiers"])
def lab(request, tmp_path_factory):
    if request.param == "leaf-spine-8":
        yield request.getfixturevalue("leaf_spine")
        return
    with lab_with_sink(tmp_path_factory.mktemp("lab"), request.param) as lab:
        yield lab


def ping_all(lab, source):
    others = " ".join(address for host, address in lab.addresses.items() if host != source)
    script = f"ip neigh flush all; for a in {others}; do ping -qc1 -W3 $a; done"
    assert lab.output(source, "sh", "-ec", script).count("1 received") == len(lab.addresses) - 1


def test_hosts_with_empty_arp_caches_reach_each_other(lab):
    for source in ("h1", lab.last):
        ping_all(lab, source)
    assert lab.pins() == 0


def test_ecmp_spreads_udp_ports_evenly_over_the_top_tier(lab):
    with lab.counting() as sent:
        lab.output("h1", *TRAFFIC, "spray", lab.addresses[lab.last], 1000)
    top = "core" if "core1:1" in sent else "spine"
    packets = [
        sum(n for p, n in sent.items() if p.startswith(f"{top}{i}:")) / 500 for i in (1, 2, 3, 4)
    ]
    assert all(190 < count < 310 for count in packets), packets


def test_packets_take_the_planned_links_and_do_not_without_the_pins(lab):
    ports = range(21_000, 21_008)
    with announced(lab, ports) as assignments:
        assert {a["state"] for a in assignments.values()} == {"confirmed"}
        planned = [set(assignments[str(port)]["stripes"][0]["path"][1:]) for port in ports]
        assert len({frozenset(path) for path in planned}) == 4
        assert [taken(lab, port) for port in ports] == planned
    eventually(lambda: lab.pins() == 0)
    assert any(taken(lab, port) != path for port, path in zip(ports, planned, strict=True))


def test_steered_flows_take_their_planned_links_with_no_rule(lab):
    check_steering(lab)


def test_a_submitted_pair_has_all_its_queue_pairs_pinned_until_it_is_withdrawn(lab, tmp_path):
    (flows := tmp_path / "flows.csv").write_text(f"job,src,dst\nroce,h1,{lab.last}")
    assert isn(lab, "submit", "--flows", flows).stdout == "roce: holding 1 flow\n  1 pinned\n"
    (flow,), ports = lab.flows(), range(50_000, 50_016)
    assert taken_by_roce(lab, ports) == set(flow["path"][1:])
    assert isn(lab, "withdraw", "roce").returncode == 0
    eventually(lambda: lab.pins() == 0)
    assert taken_by_roce(lab, ports) > set(flow["path"][1:])


def test_a_pinned_flow_leaves_a_dead_port_without_the_controllers_help(lab):
    with announced(lab, [22_000], protocol="udp", dst_port=0) as assignments:
        path = assignments["22000"]["stripes"][0]["path"]
        send = f"""import socket, time
s = socket.socket(type=socket.SOCK_DGRAM); s.bind(("", 22000))
for _ in range(50): s.sendto(bytes(1000), ("{lab.addresses[lab.last]}", 9)); time.sleep(0.005)"""
        lab.output("h1", "ping", "-qc1", lab.addresses[lab.last])
        lab.signal_controller("STOP")
        try:
            set_link(lab, path[1], "down")
            eventually(
                lambda: "LINK_DOWN" in lab.ofctl("leaf1", "dump-ports-desc").split("LOCAL")[0]
            )
            with lab.counting() as sent:
                lab.output("h1", sys.executable, "-c", send)
        finally:
            set_link(lab, path[1], "up")
            lab.signal_controller("CONT")
    carried = {port for port, count in sent.items() if count >= 50_000}
    assert path[1] not in carried and path[-1] in carried
    eventually(lambda: all(link["state"] == "up" for link in lab.links()))


def test_a_full_table_is_reported_and_the_flow_runs_on_ecmp(lab):
    eventually(lambda: lab.pins() == 0)
    room_for_one_pin = lab.ofctl("leaf1", "dump-flows", "table=0").count("cookie=") + 1
    limit = f"-- --id=@t create Flow_Table flow_limit={room_for_one_pin} overflow_policy=refuse"
    lab.output("leaf1", "ovs-vsctl", *f"{limit} -- set Bridge s0 flow_tables:0=@t".split())
    try:
        with announced(lab, [23_000, 23_001]) as assignments:
            (left,) = [a for a in assignments.values() if a["state"] == "fallen_back"]
            assert left["reason"] == "leaf1 refused the rule: table full"
            assert taken(lab, left["id"])
    finally:
        lab.output("leaf1", "ovs-vsctl", "clear", "Bridge", "s0", "flow_tables")


def test_forwarding_outlives_the_controller_and_standard_groups_work_too(lab):
    lab.ofctl("leaf1", "add-flow", "cookie=7,priority=999,udp,tp_dst=53,actions=drop")
    eventually(lambda: all(link["state"] == "up" for link in lab.links()))
    lab.kill_controller()
    ping_all(lab, "h2")
    with ExitStack() as stack:
        lab.start_controller("--standard-groups")
        if lab.topology == "leaf-spine-8":  # others will use it
            stack.callback(lab.start_controller)
            stack.callback(lab.kill_controller)
        eventually(lambda: "bundle" not in lab.ofctl("leaf1", "dump-flows"))
        # These groups choose alike at every switch, so on three tiers no port takes some paths.
        assignments = stack.enter_context(announced(lab, range(24_000, 24_004), can_reconnect=True))
        ping_all(lab, "h2")
        for assignment in assignments.values():
            (stripe,) = assignment["stripes"]
            assert taken(lab, stripe["src_port"]) == set(stripe["path"][1:])
            assert (assignment["mechanism"] == "pin") == ("is polarised" in assignment["reason"])
        pinned = sum(assignment["mechanism"] == "pin" for assignment in assignments.values())
        assert pinned == (0 if lab.topology == "leaf-spine-8" else 2)
        assert "cookie=0x7," in lab.ofctl("leaf1", "dump-flows")
        assert "resubmit" not in lab.ofctl("leaf1", "dump-groups")
