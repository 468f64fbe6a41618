import pytest

from isn_controller.topology.file import load_topology
from tests.support.processes import run

CLAB = """\
name: lab
topology:
  defaults: {kind: linux}
  nodes:
    Edge1: {kind: nokia_srlinux}
    r2: {image: frrouting/frr}
    alpha:
    beta: {}
  links:
    - endpoints: ["Edge1:e1-1", "r2:eth1"]
    - {endpoints: ["alpha:eth1", "Edge1:e1-2"], ipv4: ["192.0.2.7/24", ""]}
    - {type: veth, endpoints: [{node: beta, interface: eth1}, {node: Edge1, interface: e1-3}]}
    - endpoints: ["beta:eth2", "host:uplink"]
"""
PTM = """\
graph "dc" {  // cabling
  graph [hostidtype="hostname", BFD="upMinTx=150"];
  "a" [function="leaf" os="x"]  "top" [function="spine"]
  "a":"swp51" -- "top":"swp1" [LLDP="match_type=ifname"];
  top:swp1 -- a:swp51
  /* hosts */ "srv1 ":"eth1" -- "a":"swp1"; srv2:eth1 -- a:swp2
  # management
  "oob-mgmt-switch":"swp2" -- "srv1":"eth0"
}
"""
HPCC = "4 2 3\n2 3\n0 2 25Gbps 1us 0\n1 2 25Gbps 1us 0\n2 3 400Gbps 1us 0\n\nFirst line: counts\n"
SIMAI = "7 2 2 1 8 H100\n4 5 6\n" + "".join(
    f"{g} {4 + g // 2} 2880Gbps 1us 0\n{g} 6 400Gbps 1us 0\n" for g in range(4)
)


@pytest.fixture
def convert(tmp_path):
    def convert(text, *options):
        (tmp_path / "in").write_text(text)
        done = run("isn", "topology", "import", tmp_path / "in", *options)
        if done.returncode:
            assert done.returncode == 2
            return None, done.stderr
        (tmp_path / "out.yaml").write_text(done.stdout)
        return load_topology(str(tmp_path / "out.yaml")), done.stderr

    return convert


def cables(topology):
    return [f"{link.a} {link.b} {link.rate_bps / 1e9:g}" for link in topology.links]


def test_containerlab(convert):
    topology, notes = convert(CLAB, "--uplink-rate", "400G", "--subnet", "10.9.0.0/16")
    assert cables(topology) == [
        "Edge1:e1-1 r2:eth1 400",
        "alpha:eth1 Edge1:e1-2 100",
        "beta:eth1 Edge1:e1-3 100",
    ]
    assert [(host.name, host.nics[0].ip) for host in topology.hosts] == [
        ("alpha", "192.0.2.7"),
        ("beta", "10.9.1.1"),
    ]
    assert "2 host links have no rate, and are taken as 100Gbps (--rate)" in notes
    assert "1 NICs have no address" in notes and "--uplink-rate" not in notes


def test_ptm(convert):
    topology, notes = convert(PTM, "--rate", "25G", "--no-dpids")
    assert cables(topology) == ["a:swp51 top:swp1 25", "srv1:eth1 a:swp1 25", "srv2:eth1 a:swp2 25"]
    assert [switch[:2] for switch in topology.switches] == [("a", None), ("top", None)]
    assert "oob-mgmt-switch" in notes
    assert [host.name for host in convert(PTM, "--hosts", "srv1", "--ignore", "srv2")[0].hosts] == [
        "srv1"
    ]


def test_a_strict_graph_keeps_its_parallel_cables(convert):
    text = 'strict graph { h:eth1 -- a:swp1; a:swp2 -- b:swp1; "a:swp3" -- "b:swp2" }'
    assert len(convert(text)[0].links) == 3


def test_only_switches_that_are_not_routers_get_a_dpid(convert):
    text = CLAB.replace("image: frrouting/frr", "kind: ovs-bridge")
    assert [switch.dpid for switch in convert(text)[0].switches] == [None, 2]
    assert [switch.dpid for switch in convert(text, "--dpids")[0].switches] == [1, 2]


def test_switches_alone_are_printed_with_a_warning(tmp_path):
    (tmp_path / "in").write_text("from,to\nleaf1:swp1,spine1:swp1\n")
    done = run("isn", "topology", "import", tmp_path / "in")
    assert done.returncode == 0
    assert '["leaf1:swp1", "spine1:swp1"]' in done.stdout
    assert "the files show no host" in done.stderr


def test_ns3(convert):
    assert cables(convert(HPCC)[0]) == ["h0:eth0 s2:1 25", "h1:eth0 s2:2 25", "s2:3 s3:1 400"]
    topology, _ = convert(SIMAI)
    assert cables(topology) == [
        "h0:eth0 s6:1 400",
        "h0:eth1 s6:2 400",
        "h1:eth0 s6:3 400",
        "h1:eth1 s6:4 400",
    ]
    assert topology.hosts[0].inventory == {"gpus": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLAB.replace("alpha:eth1", "gamma:eth1"), "in:11: unknown node 'gamma'"),
        (PTM.replace("a:swp2", "a:swp1"), "in: port a:swp1 is already used for srv1:eth1–a:swp1"),
        (PTM.replace("a:swp2", "a"), "in: srv2 -- a: an edge needs ports"),
        (PTM.replace("# management", "]"), "in:7: cannot read this as Graphviz"),
        (PTM.replace("srv2:", "srv-2:"), 'quote names: "leaf-1"'),
        ("graph { {a b} -- {c d} }", "in:1: an edge starts at a group"),
        (
            HPCC.replace("2 3 400Gbps 1us 0\n\nFirst line: counts\n", ""),
            "in:4: the header announces 3 links",
        ),
        (HPCC.replace("1 2 25", "9 2 25"), "in:4: node 9 is not among the 4"),
        ("hello", "in:1: not a format that can be imported"),
    ],
)
def test_a_bad_file_gets_line_and_cause(convert, text, message):
    assert message in convert(text)[1]
