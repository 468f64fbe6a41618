from dataclasses import replace

import pytest

from isn_controller.errors import InputError
from isn_controller.topology.clos import fat_tree
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology, shipped
from isn_controller.topology.summary import summarise
from tests.support.fabrics import clos

GOOD = """\
version: 1
switches:
  - {name: leaf1, dpid: 1}
  - {name: leaf2, dpid: 2}
  - {name: spine1}
hosts:
  - {name: h1, nics: [{name: eth0, ip: 10.0.1.1}], gpus: 8, vendor: acme}
  - {name: h2, nics: [{name: eth0, ip: 10.0.2.1}, {name: eth1, ip: 10.0.2.2}]}
links:
  - {endpoints: ["h1:eth0", "leaf1:1"], rate: 100Gbps}
  - {endpoints: ["h2:eth0", "leaf2:1"], rate: 100Gbps}
  - {endpoints: ["leaf2:2", "h2:eth1"], rate: 25Gbps}
  - {endpoints: ["leaf1:swp51", "spine1:e1-1"], rate: 400Gbps}
  - {endpoints: ["leaf1:swp52", "spine1:e1:2"], rate: 400Gbps, down: true}
  - {endpoints: ["leaf2:5", "spine1:3"], rate: 50Gbps}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "fabric.yaml").write_bytes(text.encode(encoding))
        return load_topology(str(tmp_path / "fabric.yaml"))

    return load


def test_a_file_is_read_whole_and_survives_writing(load):
    topology = load(GOOD)
    assert [switch.dpid for switch in topology.switches] == [1, 2, None]
    assert topology.hosts[0].inventory == {"gpus": 8, "vendor": "acme"}
    assert topology.links[4] == (("leaf1", "swp52"), ("spine1", "e1:2"), 400e9, True, None)
    assert load(dump_topology(topology)) == topology
    assert summarise(Fabric(topology)).oversubscription == 2.5


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("version: 1", "\ufeff# A title\n\n---\nversion: '1'"),
        ("switches:", "Switches:"),
        ("dpid: 2", "dpid: 0x2"),
        ("dpid: 2", "dpid: '00:00:00:00:00:00:00:02'"),
        ("100Gbps", "100 Gbit/s"),
        ("100Gbps", "100G"),
        ("100Gbps", "100000MBPS"),
        ("10.0.1.1", "10.0.1.1/24"),
        ('"leaf1:1"', "leaf1:01"),
        ("down: true", "down: Yes"),
        ("{name: spine1}", "{<<: {name: spine1}, dpid: null}"),
    ],
)
def test_other_spellings_mean_the_same(load, old, new):
    assert load(GOOD.replace(old, new)) == load(GOOD)


ROUTER = "{name: spine1, ip: 10.255.0.1, hash: {polynomial: 0x1021, seed: 0xFFFF}}"
ROUTED = GOOD.replace("{name: spine1}", ROUTER).replace(
    "50Gbps", "50Gbps, ips: [10.9.0.0/31, 10.9.0.1]"
)


def test_addresses_and_hashes_of_routers_are_read_and_survive_writing(load):
    topology = load(ROUTED)
    assert topology.switches[2].hash.of_bytes(b"123456789") == 0x29B1  # the catalogues' check value
    assert [Fabric(topology).far_address(link) for link in (10, 11)] == ["10.9.0.1", "10.9.0.0"]
    assert load(dump_topology(topology)) == topology
    fields = "fields: [SRC-IP, dst ip, protocol, src_port, dst_port]"
    assert (
        load(ROUTED.replace("0x1021, seed: 0xFFFF", f"0x11021, seed: 65535, {fields}")) == topology
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0x1021", "0x8408", ":5: polynomial 0x8408 is even"),
        ("0xFFFF", "0x1FFFF", ":5: seed 0x1ffff has more than 16 bits"),
        ("seed: 0xFFFF", "fields: [vlan]", ":5: cannot hash 'vlan'"),
        (", 10.9.0.1]", "]", ":15: a link has two ips, not 1"),
        ("10.9.0.1]", "10.255.0.1]", ":15: address 10.255.0.1 is already used on line 5"),
        ("25Gbps", "25Gbps, ips: [10.8.0.0, 10.8.0.1]", ":12: only links between switches"),
    ],
)
def test_mistakes_about_routers_are_named(load, old, new, message):
    with pytest.raises(InputError, match=message):
        load(ROUTED.replace(old, new))


def test_a_file_saved_as_utf16_is_read(load):
    assert load(GOOD, "utf-16") == load(GOOD)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("h1:eth0", "hh1:eth0", ":10: unknown host or switch 'hh1'; did you mean h1?"),
        ("h1:eth0", "h1:eth7", ":10: host h1 has no NIC eth7; it has eth0"),
        ("leaf2:5", "leaf2:1", ":15: port leaf2:1 is already used on line 11"),
        ("leaf2:5", "leaf2:001", ":15: port leaf2:1 is already used on line 11"),
        ("dpid: 2", "dpid: 0x1", ":4: dpid 1 is already used on line 3"),
        ("dpid: 2", "dpid: -2", ":4: dpid '-2' must be a 64-bit number"),
        ("dpid: 2", "dpdi: 2", ":4: unknown key 'dpdi'; did you mean dpid?"),
        ("10.0.2.2", "10.0.1.1", ":8: address 10.0.1.1 is already used on line 7"),
        ("10.0.2.2", "10.0.2", ":8: '10.0.2' is not an IPv4 address"),
        ("name: h2", "name: leaf1", ":8: name leaf1 is already used on line 3"),
        ("name: h2", "name: 'h2; reboot'", ":8: 'h2; reboot' is not a usable name"),
        ("50Gbps", "-50Gbps", ":15: rate -50Gbps is out of range"),
        ("50Gbps", ".nan", ":15: '.nan' is not a rate"),
        ("50Gbps", "50", ":15: rate 50 has no unit"),
        ("50Gbps", "50GB/s", ":15: rate 50GB/s counts bytes"),
        (", rate: 50Gbps", "", ":15: rate is missing"),
        ("rate: 50Gbps", "rate: 50Gbps, rate: 1G", ":15: rate repeats line 15"),
        ("spine1:3", "spine1", ":15: endpoint 'spine1' must be a node and a port"),
        ("spine1:3", "leaf2:6", ":15: link joins leaf2 to itself"),
        ("leaf2:2", "h1:eth0", ":12: link joins hosts h1 and h2"),
        ("version: 1", "version: 2", ":1: version is 2"),
        ("version: 1\n", "", ":1: version is missing"),
        ("hosts:", "hosts: [", ": not valid YAML"),
        ("links:", "---\nlinks:", ":10: a second document"),
        ("vendor: acme", "vendor: " + "[" * 99 + "]" * 99, ":7: nested more than 32 levels"),
        (GOOD, "", ":1: not a topology"),
        (
            GOOD,
            "version: 1\nclos: {leaves: 9999, spines: 999, hosts_per_leaf: 1, rate: 1G}",
            "limit",
        ),
    ],
)
def test_a_bad_file_gets_line_and_cause(load, old, new, message):
    with pytest.raises(InputError, match=r"fabric\.yaml:") as error:
        load(GOOD.replace(old, new))
    assert message in str(error.value)


def test_aliases_cannot_blow_a_file_up(load):
    levels = [f"k{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(12)]
    with pytest.raises(InputError, match="aliases expand"):
        load("\n".join(["k0: &a0 [x]", *levels]))


def test_the_shipped_fabrics_have_their_shapes():
    summaries = {name: summarise(Fabric(load_topology(name))) for name in shipped()}
    shapes = {
        n: (s.hosts, s.nics, s.switches_by_tier, s.oversubscription) for n, s in summaries.items()
    }
    assert shapes == {
        "fat-tree-4": (16, 16, [8, 8, 4], 1),
        "leaf-spine-8": (8, 8, [2, 4], 1),
        "oversubscribed-8": (8, 8, [2, 2], 2),
        "rail-4x2": (4, 8, [4, 2], 1),
    }
    assert not any(summary.warnings for summary in summaries.values())


def test_a_link_within_a_tier_is_pointed_out_and_a_stated_tier_cures_it(load):
    text = GOOD.replace('"leaf2:2", "h2:eth1"', '"spine1:9", "h2:eth1"')
    assert "carry nothing" in summarise(Fabric(load(text))).warnings[0]
    cured = text.replace("{name: spine1}", "{name: spine1, tier: 2}")
    assert summarise(Fabric(load(cured))).warnings == []


def test_flows_name_their_ends_in_three_ways(load):
    fabric = Fabric(load(GOOD))
    assert [fabric.nic(name) for name in ("h1", "H1", "h2:eth1", "10.0.2.1")] == [0, 0, 2, 1]
    with pytest.raises(InputError, match="name one of h2:eth0, h2:eth1"):
        fabric.nic("h2")


@pytest.mark.parametrize("shape", [{"leaves": 5, "spines": 2}, fat_tree(4)])
def test_leaves_without_hosts_do_not_distort_the_rest(shape):
    topology = clos(**{"hosts_per_leaf": 2, **shape}).topology
    gone = {host.name for host in topology.hosts[:4]}
    links = tuple(link for link in topology.links if link.a.node not in gone)
    assert (
        summarise(Fabric(replace(topology, hosts=topology.hosts[4:], links=links))).oversubscription
        == 1
    )
