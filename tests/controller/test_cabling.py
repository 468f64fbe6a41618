"""Reading, judging and pacing LLDP, on a model. tests/daemon and tests/lab use real switches."""

import random
from collections import Counter
from dataclasses import replace
from ipaddress import IPv4Network

import pytest
from os_ken.lib.packet import lldp as theirs

from isn_common import lldp
from isn_controller.southbound.neighbours import SeenPort, SeenSwitch, as_spelled, switch_advert
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology
from isn_tools.importers.cabling import Choices
from isn_tools.importers.discovery import discover
from tests.support.fabrics import clos
from tests.support.lldp import LOCAL, MAC, damaged, frame
from tests.support.tables import Bench

FILE = """version: 1
switches: [{name: leaf, dpid: 1}, {name: spine1.dc1, ip: 10.9.0.1}, {name: spine2}]
hosts:
  - {name: h1, nics: [{name: eth0, ip: 10.0.0.1}, {name: eth1, ip: 10.0.0.2}]}
  - {name: h2, nics: [{name: eth0, ip: 10.0.0.3}]}
links:
  - {endpoints: ["leaf:1", "h1:eth0"], rate: 1G}
  - {endpoints: ["leaf:2", "h1:eth1"], rate: 1G}
  - {endpoints: ["leaf:3", "h2:eth0"], rate: 1G}
  - {endpoints: ["leaf:4", "spine1.dc1:swp1"], rate: 1G}
  - {endpoints: ["leaf:5", "spine1.dc1:swp2"], rate: 1G}
  - {endpoints: ["leaf:6", "spine2:1"], rate: 1G}
  - {endpoints: ["leaf:7", "spine2:2"], rate: 1G}
"""
SOME_MAC = b"\2abcde"


def of_agent(address, name="h2"):
    fields = {"name": name, "description": lldp.AGENT, "addresses": (address,)}
    return lldp.encode(lldp.Advert(address, "ens1", 120, True, **fields), SOME_MAC)


def of_switch(dpid, name, port):
    return lldp.encode(switch_advert(dpid, name, port, "", 20), SOME_MAC)


@pytest.fixture
def bench(tmp_path):
    (file := tmp_path / "fabric.yaml").write_text(FILE)
    bench = Bench(Fabric(load_topology(str(file))))
    bench.cabling = bench.driver.cabling

    def hear(port, *frames):
        for each in frames:
            bench.cabling.hear(0, port, lldp.decode(each), bench.now)
        bench.settle(0.25)

    bench.hear = hear
    return bench


def test_another_implementation_reads_our_frames():
    ours = lldp.encode(switch_advert(101, "spine1", 7, "swp7", 20), SOME_MAC)
    chassis, port, ttl, described, name, *_ = theirs.lldp.parser(ours[14:])[0].tlvs
    assert (chassis.chassis_id, port.port_id, ttl.ttl) == (b"dpid:0000000000000065", b"7", 20)
    assert (described.port_description, name.system_name) == (b"swp7", b"spine1")
    assert theirs.lldp.parser(of_agent("10.0.0.1")[14:])[0].tlvs[-2].addr == bytes([10, 0, 0, 1])


@pytest.mark.parametrize(
    ("port", "heard", "verdict"),
    [
        (1, of_agent("10.0.0.1"), "confirmed"),
        (1, of_agent("10.0.0.2"), "h1:eth1"),
        (1, of_agent("192.0.2.1", "localhost"), "unmatched"),
        (1, frame("H1.example.org", SOME_MAC, subtype=MAC, described="eth0"), "confirmed"),
        # lldpd gives the same address on all of a host's NICs.
        (2, frame("renamed", "eth1", address="10.0.0.1"), "confirmed"),
        (2, frame("h1", "ens5f1", address="10.0.0.1"), "unmatched"),
        (2, frame("h2.example.org", "ens5"), "h2:ens5"),
        (4, frame("spine1", "SWP1"), "confirmed"),
        (4, frame("", "swp2", address="10.9.0.1"), "spine1.dc1:swp2"),
        (4, frame("spine1", "517", subtype=LOCAL, described="swp1"), "confirmed"),
        (4, frame("spine1", "Ethernet2", described="swp2"), "unmatched"),
        (6, frame("spine1.dc2", "swp1"), "unmatched"),
        (6, frame("spine2", "2", subtype=LOCAL), "unmatched"),
        (6, frame("spine2", "2"), "spine2:2"),
        (6, of_switch(1, "x", "7"), "leaf:7"),
        (6, of_switch(2, "leaf", "7"), "unmatched"),
        (1, of_switch(2, "h1", "eth0"), "confirmed"),
    ],
    ids=lambda value: "frame" if isinstance(value, bytes) else None,
)
def test_a_port_is_miswired_only_on_words_that_the_topology_knows(bench, port, heard, verdict):
    bench.hear(port, heard)
    cabling, link = bench.cabling, 2 * (port - 1)
    assert cabling.confirmed == ({port - 1} if verdict == "confirmed" else set())
    assert (link in cabling.unmatched) == (verdict == "unmatched")
    assert cabling.miswired.get(link) == (verdict if ":" in verdict else None)


def test_one_port_cannot_discredit_another_or_fill_the_log(bench, caplog):
    bench.hear(1, of_agent("10.0.0.1"), *(frame("x", "y", chassis=n) for n in range(99)))
    for _ in range(20):
        bench.hear(3, of_agent("10.0.0.3"))
        bench.hear(3, of_agent("10.0.0.1"))
    assert (bench.cabling.miswired, bench.cabling.confirmed) == ({4: "h1:eth0"}, {0})
    assert len(bench.cabling.seen()[0].ports[0].neighbours) == 4
    assert caplog.text.count("leaf:3 is miswired") == 4


def test_findings_go_with_their_time_their_port_or_their_switch(bench):
    bench.hear(3, frame("h1", "eth0", ttl=5))
    bench.run(4)
    assert bench.cabling.miswired == {4: "h1:eth0", 1: "leaf:3"}
    for end in (
        lambda: bench.run(2),
        lambda: bench.hear(3, frame("h1", "eth0", ttl=0)),
        lambda: bench.set_link("leaf:3", False) or bench.set_link("leaf:3", True),
        lambda: bench.driver.disconnected(1),
    ):
        assert bench.cabling.miswired
        end()
        bench.settle(0.25)
        assert not bench.cabling.miswired
        bench.hear(3, frame("h1", "eth0"))


def test_a_large_fabrics_ports_all_speak_within_the_rates():
    bench, sent = Bench(clos(leaves=16, spines=16, hosts_per_leaf=96)), []
    poll = bench.poll

    def count(dpid, asked):
        sent.extend((int(bench.now), dpid, advert.port) for advert in asked.adverts)
        poll(dpid, asked)

    bench.poll = count
    bench.run(31)
    assert max(Counter(second for second, *_ in sent).values()) <= 1000
    steady = [tuple(port) for second, *port in sent if second > 10]
    assert len(set(steady)) == 2048 and len(steady) <= 2 * 2048


def test_whatever_neighbours_say_discovery_gives_a_valid_file(tmp_path):
    seeded, file = random.Random(1), tmp_path / "found.yaml"
    good = [
        frame("<b>h\x1b[2J\n#: 'x", "eth 0", address="10.0.0.1"),
        frame("null", SOME_MAC, subtype=MAC, address="224.0.0.1", switch=True, chassis=1),
        of_switch(1, "a", 2),
        of_agent("10.0.0.1", "1.5"),
    ]
    for _ in range(20):
        frames = [*good, *(bad for each in good for bad in damaged(each, seeded, 25))]
        neighbours = [as_spelled(advert) for advert in map(lldp.decode, frames) if advert]
        assert len(neighbours) < len(frames) and all(str(n).isprintable() for n in neighbours)
        ports = [SeenPort(str(i), True, 1e9, 0, [n]) for i, n in enumerate(neighbours)]
        ports.append(SeenPort("999", True, 0, 0, [as_spelled(lldp.decode(of_agent("10.5.5.5")))]))
        switches = [SeenSwitch("br0", dpid, True, ports[dpid::2]) for dpid in (0, 1)]
        topology, _ = discover(switches, Choices(IPv4Network("10.0.0.0/8")))
        file.write_text(dump_topology(topology))
        assert load_topology(str(file)) == replace(topology, name="found")
