import pytest

from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology
from isn_controller.topology.model import Host, Link, Nic, Port, Switch, Topology
from isn_tools.place.pool import Pool


def fabric(nics, joined="", others=(), changed=None, **inventory):
    """Three hosts with NICs like `name/leaf/gbps`. A spine joins the leaves in `joined`."""
    specs = {f"h{i}": nics for i in range(3)} | dict(others)
    hosts = []
    links = []
    for host, text in specs.items():
        own = []
        for spec in text.split():
            name, leaf, gbps, *_ = [*spec.split("/"), "400"]
            own.append(Nic(name, f"10.0.0.{len(links) + 1}"))
            links.append(Link(Port(host, name), Port(leaf, str(len(links))), float(gbps) * 1e9))
        hosts.append(Host(host, tuple(own), inventory))
    links += [Link(Port(leaf, "up"), Port("top", leaf), 400e9) for leaf in joined.split()]
    links[0] = links[0]._replace(**changed or {})
    switches = tuple(map(Switch, dict.fromkeys(link.b.node for link in links)))
    return Fabric(Topology("f", switches, tuple(hosts), tuple(links)))


def gpus(fabric, host="h0"):
    return " ".join("+".join(fabric.nics[n].name for n in nics) for nics in fabric.gpu_nics(host))


@pytest.mark.parametrize(
    ("nics", "joined", "expected"),
    [
        ("e0/a e1/b e2/c", "b c", "e1 e2"),
        ("e0/a/100 e1/b e2/c", "a b c", "e1 e2"),
        ("e0/a e1/a e2/b e3/c e4/d", "", "e2 e3 e4"),
        ("bond0/a e1/b e2/c", "a b c", "e1 e2"),
        ("e0/a rail0/b rail1/c", "a b c", "rail0 rail1"),
        ("e0/storage-leaf1 e1/b", "storage-leaf1 b", "e1"),
        ("e0/gpu-fe-leaf1 e1/b", "gpu-fe-leaf1 b", "e1"),
        ("eth0/a ens1/a ens2/a ens3/a ens4/a", "", "ens1 ens2 ens3 ens4"),
        ("rail0p0/a rail0p1/b rail1p0/a rail1p1/b", "", "rail0p0+rail0p1 rail1p0+rail1p1"),
    ],
)
def test_what_is_inferred_is_said(nics, joined, expected):
    found = fabric(nics, joined)
    assert gpus(found) == expected
    assert len(found.role_notes()) == 1


@pytest.mark.parametrize("changed", [None, {"rate_bps": 50e9}, {"down": True}])
@pytest.mark.parametrize("nics", ["e0/a e1/b e2/c", "bond0/a bond1/b", "e0/sw-3fe2 e1/b"])
def test_rails_are_all_gpus_even_if_apart_or_damaged(nics, changed):
    found = fabric(nics, changed=changed)
    assert len(found.gpu_nics("h0")) == len(nics.split())
    assert found.role_notes() == []


def test_hosts_on_the_front_end_alone_have_no_gpus():
    found = fabric("e0/a e1/b", others={"x": "e0/a"})
    assert (gpus(found), gpus(found, "x")) == ("e1", "")


def test_a_server_on_two_side_networks_makes_neither_the_gpus():
    found = fabric("e0/a/200 e1/b/100 e2/c e3/c", others={"x": "e0/a/200 e1/b/100"})
    assert (gpus(found), gpus(found, "x")) == ("e2 e3", "")


def test_a_host_between_two_clusters_takes_no_gpus_away():
    found = fabric("e0/a", others={"x": "e0/b/100", "y": "e0/a e1/b/100"})
    assert (gpus(found), gpus(found, "x")) == ("e0", "e0")


def test_a_small_host_among_hosts_of_eight_rails_has_no_gpus():
    found = fabric(" ".join(f"e{rail}/a" for rail in range(8)), others={"x": "e0/a"})
    assert (len(found.gpu_nics("h0")), gpus(found, "x")) == (8, "")


@pytest.mark.parametrize(
    ("count", "expected"), [(0, ""), (1, "e0+e1"), (2, "e0 e1"), (4, "e0 e0 e1 e1")]
)
def test_a_stated_number_of_gpus_shares_the_nics(count, expected):
    assert gpus(fabric("e0/a e1/a", gpus=count)) == expected


def test_a_stated_role_counts_before_any_rule(tmp_path):
    text = dump_topology(fabric("mgmt0/a e1/a").topology)
    assert "role" not in text
    text = text.replace("10.0.0.1}", "10.0.0.1, role: gpu}")
    path = tmp_path / "f.yaml"
    path.write_text(text.replace("10.0.0.2}", "10.0.0.2, role: Front-end}"))
    found = Fabric(load_topology(str(path)))
    assert (gpus(found), gpus(found, "h1")) == ("mgmt0", "e1")
    assert "10.0.0.2, role: frontend}" in dump_topology(found.topology)
    path.write_text(text.replace("gpu", "fast"))
    with pytest.raises(InputError, match=r"f\.yaml:5: role: should be 'gpu', 'frontend'"):
        load_topology(str(path))


def test_placement_counts_no_front_end_nic():
    pool = Pool(fabric("e0/a e1/b e2/c", "b c"))
    assert pool.gpus.tolist() == [2, 2, 2]
    assert pool.nics[0].tolist() == [1, 2]
    assert pool.host_bps[0] == 800e9


def test_a_host_that_lacks_a_cable_takes_no_plane_from_the_others():
    assert gpus(fabric("e0/a e1/b", others={"h7": "e0/a"})) == "e0 e1"


def test_names_alone_do_not_take_what_is_plainly_a_gpus():
    assert gpus(fabric("eno1/a ens1/a ens2/a ens3/a")) == "eno1 ens1 ens2 ens3"
    named = fabric("e0/a", "a nas-leaf", others={"gpu9": "e0/nas-leaf"})
    assert gpus(named, "gpu9") == "e0"
