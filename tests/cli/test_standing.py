"""`isn submit` and `isn withdraw`. tests/lab follows their packets."""

import json

import grpc
import pytest

from isn.v1.flow_pb2 import Intent
from isn_controller.topology.file import dump_topology
from isn_tools.client import Client
from tests.support.clients import session
from tests.support.fabrics import clos
from tests.support.hashing import routed
from tests.support.processes import daemon, eventually, free_port, run, run_json

NCCL_LOG = """\
h1:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 busId 1000 - Init COMPLETE
h5:8:8 [0] NCCL INFO comm 0x2 rank 1 nranks 2 cudaDev 0 busId 1000 - Init COMPLETE
h1:7:7 [0] NCCL INFO Channel 00 : 0[1000] -> 1[1000] [send] via NET/IB/0
h5:8:8 [0] NCCL INFO Channel 00 : 0[1000] -> 1[1000] [receive] via NET/IB/0
"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Without dpids, no flow waits for a switch."""
    topology = tmp_path_factory.mktemp("fabric") / "routed.yaml"
    topology.write_text(dump_topology(routed(clos(leaves=2, spines=4, hosts_per_leaf=4)).topology))
    with daemon(topology, "--lease", "0.5") as process:
        yield process.address


@pytest.fixture
def isn(address, monkeypatch, tmp_path):
    monkeypatch.setenv("ISN_CONTROLLER", address)
    monkeypatch.chdir(tmp_path)

    def isn(*arguments, flows=None):
        if flows is not None:
            (tmp_path / "flows.csv").write_text(flows)
        return run("isn", *arguments, *["--flows", "flows.csv"] * (flows is not None))

    return isn


def outlast_a_lease(address):
    """Have a flow admitted on a lease, and wait until the daemon has let it lapse."""
    with grpc.insecure_channel(address) as channel, session(channel, withdraw=False) as ask:
        assert not ask(intents=[Intent(id="1", job="leased", src="h4", dst="h8")]).rejections
    eventually(lambda: not Client(address).flows(["leased"]))


def test_intents_stand_without_a_lease_and_a_job_is_replaced_whole(isn, address):
    rows = "job,src,dst,protocol,dst_port\na,h1,h5,,\na,h2,h6,tcp,\na,h3,h7,,22\nb,h1,h2,udp,9"
    done = isn("submit", flows=rows)
    assert "a: holding 3 flows\n  3 left to ECMP: leaf1 chooses the path" in done.stdout
    assert "(1) are taken to be RoCE" in done.stderr
    outlast_a_lease(address)
    assert [
        (f["job"], f["agent"], f["protocol"], f["dst_port"]) for f in Client(address).flows()
    ] == [
        ("a", "", "udp", 4791),
        ("a", "", "tcp", None),
        ("a", "", "tcp", 22),
        ("b", "", "udp", 9),
    ]
    bad = isn("submit", flows="job,src,dst\na,h1,h5\na,h1,h55")
    assert bad.returncode == 2 and "flows.csv:3: unknown host 'h55'" in bad.stderr
    again = isn("submit", "--job", "a", flows="src,dst\nh4,h8")
    assert "in place of its earlier 3" in again.stdout and len(Client(address).flows()) == 2
    unknown = isn("withdraw", "c")
    assert unknown.returncode == 2 and "these have: a, b" in unknown.stderr
    assert isn("withdraw", "a").stdout == "a: withdrew 1 flow\n"
    assert json.loads(isn("withdraw", "b", "--json").stdout)["withdrawn"] == 1
    assert Client(address).flows() == []


def test_an_nccl_log_is_submitted_as_roce(isn, tmp_path):
    (tmp_path / "job.log").write_text(NCCL_LOG)
    (flow,) = run_json("isn", "submit", "--nccl-log", "job.log")["flows"]
    assert [flow[key] for key in ("job", "src", "dst", "protocol", "dst_port")] == [
        *("nccl", "h1:eth0", "h5:eth0", "udp", 4791)
    ]
    assert isn("withdraw", "nccl").returncode == 0


@pytest.mark.parametrize(
    ("first", "second"), [("rdma: mlx5_1", "rdma: mlx5_0"), ("role: frontend", "role: gpu")]
)
def test_a_logs_devices_are_matched_by_all_that_the_topology_says(tmp_path, first, second):
    lines = ["version: 1", "switches: [{name: leaf}]", "hosts:"]
    for n in (1, 5):
        nics = f"{{name: a, ip: 10.0.{n}.1, {first}}}, {{name: b, ip: 10.0.{n}.2, {second}}}"
        lines.append(f"- {{name: h{n}, nics: [{nics}]}}")
    lines.append("links:")
    for port, nic in enumerate(("h1:a", "h1:b", "h5:a", "h5:b"), 1):
        lines.append(f"- {{endpoints: ['{nic}', 'leaf:{port}'], rate: 1Gbps}}")
    (topology := tmp_path / "fabric.yaml").write_text("\n".join(lines))
    devices = "h{}:{}:{} [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/RoCE\n"
    (log := tmp_path / "job.log").write_text(
        devices.format(1, 7, 7) + devices.format(5, 8, 8) + NCCL_LOG
    )
    with daemon(topology) as process:
        answer = run_json("isn", "submit", "--nccl-log", log, "--controller", process.address)
    assert [(flow["src"], flow["dst"]) for flow in answer["flows"]] == [("h1:b", "h5:b")]


def test_with_no_controller_submit_says_where_it_looked(isn):
    done = isn(
        "submit", "--controller", place := f"127.0.0.1:{free_port()}", flows="src,dst\nh1,h5"
    )
    assert done.returncode == 1 and f"no answer from a controller at {place}" in done.stderr
