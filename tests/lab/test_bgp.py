"""FRR, snmpd and lldpd under Soft-RoCE, by the manual's page. benchmarks/bgp.py has the targets."""

import json

import pytest

from isn_controller.topology.file import load_topology
from isn_lab.testbed.monitoring import COMMUNITY_FILE, CREDENTIALS_FILE
from isn_lab.testbed.services import TOPOLOGY_FILE
from tests.lab import planting
from tests.lab.cabling import swapped_in_router
from tests.lab.test_roce import check_ring
from tests.support import manual
from tests.support.fabrics import essence
from tests.support.live_lab import live_lab
from tests.support.processes import BIN, eventually
from tests.support.roce_lab import follow_bgp_guide, nccl_job

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    options = "--nics", "roce", "--fabric", "bgp", "--hash", "crc"
    with live_lab(tmp_path_factory.mktemp("bgp"), "leaf-spine-8", *options) as lab:
        follow_bgp_guide(lab)
        yield lab


def isn(lab, *words):
    return lab.run("leaf1", BIN / "isn", *words)


def states(lab):
    return {link["endpoints"][0]: link["state"] for link in lab.links()}


def true_topology(lab):
    return load_topology(f"/proc/{lab.state['pid']}/root{TOPOLOGY_FILE}")


def test_discovery_writes_the_true_topology(lab):
    found = load_topology(str(lab.folder / "fabric.yaml"))
    assert essence(found) == essence(true_topology(lab))
    assert found.hosts == true_topology(lab).hosts and found.hosts[7].nics[0].rdma == "rxe7"
    assert "#" not in (lab.folder / "fabric.yaml").read_text()


def test_the_doctor_finds_that_all_works(lab):
    def results():
        found = json.loads(isn(lab, "doctor", "--json").stdout)["fabric"]
        return {each["name"]: each for each in found if each["result"] == "works"}

    (shown,) = (each for each in manual.blocks("docs/bgp.md", "text") if "The fabric" in each)
    eventually(lambda: len(results()) == shown.count("  works "))
    assert results()["hash"]["text"] == "linear: leaf1, leaf2"


def test_the_guide_can_be_tried_in_the_lab(lab):
    """The tutorial's test runs the guide's two jobs, and so does a later one here under ISN."""
    output = manual.in_lab(lab, manual.commands("docs/bgp.md", "isn-lab exec"))
    assert output.count("management") == 6 and output.count("rdma: rxe") == 8
    assert "6 of 6 routers answer" in output


def test_acceptance_fills_each_link_by_rdma(lab):
    """It comes before any cut, since BGP takes longer to bring a route back than a port does.

    benchmarks/bgp.py also plants faults, which takes minutes.
    """
    quick = "--seconds=1", "--packets=100", "--max-latency=2s", "--min-throughput=5%"
    options = "--hosts=h1,h2,h5,h6", "--min-bandwidth=60%", "--traffic-class=106"
    done = isn(lab, "accept", *options, *quick, "--json")
    result = json.loads(done.stdout)
    assert "RDMA writes" in result["scope"] and result["faults"] == [], done.stderr
    assert len({pair["path"][1] for pair in result["pairs"]}) == 8


def test_a_ring_has_an_uplink_for_each_connection_and_its_loads_are_seen(lab):
    with nccl_job(lab) as job:
        check_ring(lab)
        eventually(
            lambda: all((bps or 0) > 5e6 for each in lab.links() for bps in each["measured_bps"])
        )
        with planting.cut(lab, "leaf2:6"):  # leaf1 hears of it only by BGP
            eventually(lambda: states(lab)["leaf2:6"] == "down")
            job.await_turn()
            job.await_turn()
    planting.recovered(lab)


def test_v2c_works_too_and_a_wrong_password_is_said_and_not_shown(lab):
    routers = lab.state["nodes"]["leaf1"]["environment"]["ISN_LAB_ROUTERS"]
    first = routers.partition(",")[0]
    discover = "topology", "discover", "--routers", first, "--snmp"
    done = isn(lab, *discover, COMMUNITY_FILE, "--allow", f"{first}/24")
    assert done.returncode == 0 and done.stdout.count("management") == 6, done.stderr
    (wrong := lab.folder / "wrong.yaml").touch(0o600)
    right = lab.output("leaf1", "cat", CREDENTIALS_FILE)
    wrong.write_text(right.replace("auth_password: ", "auth_password: mistyped"))
    done = isn(lab, *discover, wrong)
    assert done.returncode == 1 and "password" in done.stderr and "mistyped" not in done.stderr


def test_swapped_cables_are_named(lab):
    """It comes last, so nothing waits for BGP to recover."""
    with swapped_in_router(lab, "leaf1:5", "leaf1:6"):
        eventually(lambda: lab.ask("cabling").count("miswired") == 2)
        done = isn(lab, "topology", "check", "--cabling")
    # Either end of the cable may be the first to hear its new neighbour.
    named = "leaf1:5 leads to spine2:1, not spine1:1", "spine2:1 leads to leaf1:5, not leaf1:6"
    assert done.returncode == 1 and any(words in done.stdout for words in named), done.stdout
