"""What the controller lets an acceptance test do. Its traffic is in tests/lab/test_accept.py."""

import asyncio
import queue
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest

from isn.v1 import acceptance_pb2 as pb
from isn.v1.acceptance_pb2_grpc import AcceptanceServiceStub
from isn_common.channels import open_channel
from isn_common.tls import Credentials
from isn_controller.api.rounds import run_round
from isn_controller.errors import UnavailableError
from isn_controller.topology.headers import Header
from isn_tools.accept import session
from isn_tools.client import Client
from tests.support.assembled import make_controller
from tests.support.clients import certificate
from tests.support.fabrics import clos
from tests.support.processes import daemon, run


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    with daemon("leaf-spine-8", "--tls", certificate(folder, "controller", "127.0.0.1")) as process:
        names = {"noc": "operator", "h1": "host", "h2": "host"}
        process.tls = {name: certificate(folder, role, name) for name, role in names.items()}
        yield process


@contextmanager
def stream(secured, name, method, first):
    requests = queue.Queue()
    requests.put(first)
    with open_channel(grpc, secured.address, Credentials.read(secured.tls[name]), False) as channel:
        call = getattr(AcceptanceServiceStub(channel), method)(iter(requests.get, None), timeout=60)
        try:
            yield requests.put, call
        finally:
            requests.put(None)


def accept(secured, name, *options):
    done = run(
        "isn", "accept", "--controller", secured.address, "--tls", secured.tls[name], *options
    )
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr


def test_only_an_operator_may_start_it_and_it_says_which_agents_are_missing(secured):
    assert "only an operator may do this" in accept(secured, "h1")
    assert "no agent has the address of h1:eth0, h2:eth0" in accept(secured, "noc")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"transfers": [{"path": ["h1:eth0", "leaf1:2"]}]}, "between two hosts with agents"),
        ({"transfers": [{"path": ["192.0.2.1"], "dst": "192.0.2.1"}]}, "is not a path"),
        ({"seconds": 61}, "seconds 61 is out of range"),
        ({"port": 22}, "port 22 is out of range"),
    ],
)
def test_a_round_is_refused_unless_it_is_between_agents_and_within_limits(secured, fields, cause):
    usual = {"traffic": pb.TRAFFIC_BULK, "seconds": 1, "port": 19515, "packets": 1}
    with stream(secured, "noc", "Conduct", pb.ConductRequest()) as (send, call):
        next(call)
        send(pb.ConductRequest(round=usual | fields))
        with pytest.raises(grpc.RpcError, match=cause):
            next(call)


def test_a_host_cannot_stand_in_for_another(secured):
    claim = pb.AttendRequest(machine={"interfaces": [{"ip": "10.0.1.1"}]})
    with stream(secured, "noc", "Conduct", pb.ConductRequest()) as (_, call):
        next(call)
        with stream(secured, "h2", "Attend", claim) as (_, attending):
            assert list(attending) == []  # one that was admitted would stay open


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--min-bandwidth=0.9", "write it like 90%"),
        ("--max-latency=5", "5 has no unit"),
        ("--report=/no/such/folder/r.html", "cannot write"),
    ],
)
def test_bad_options_are_refused_before_anything_is_sent(secured, option, cause):
    assert cause in accept(secured, "noc", option)


@pytest.mark.slow
def test_a_controller_that_freezes_ends_the_test(monkeypatch):
    with (
        daemon("leaf-spine-8") as process,
        session.opened(Client(process.address), force=True) as opened,
    ):
        monkeypatch.setattr(session, "_PATIENCE_SECONDS", 0.5)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(UnavailableError, match="stopped answering"):
            opened.run(pb.Round(traffic=pb.TRAFFIC_BULK, seconds=1, port=19515, packets=1))


def test_an_rdma_round_goes_on_where_only_the_acks_cannot_be_steered():
    fabric = clos(leaves=2, spines=2, hosts_per_leaf=1)
    controller = make_controller(fabric)

    def hold(ends, links, protocol, port, now):
        is_data = ends == (0, 1)
        state = SimpleNamespace(is_held=is_data, why_lost="" if is_data else "no port")
        return SimpleNamespace(hold=state, header=Header(*ends, protocol, 0, port), src_port=50_000)

    class Attendant:
        def __getattr__(self, name):
            raise InterruptedError  # the round has been laid out

    controller.test_paths = SimpleNamespace(hold=hold, release=lambda: None)
    round_ = pb.Round(traffic=pb.TRAFFIC_RDMA, seconds=1, port=5000, packets=1)
    transfer = round_.transfers.add(path=["h1:eth0", "leaf1:2", "spine1:2", "leaf2:1"])
    attendants = {0: Attendant(), 1: Attendant()}
    with pytest.raises(InterruptedError):
        asyncio.run(run_round(round_, controller, attendants, lambda: None))
    assert transfer.flow_label and not transfer.ack_flow_label
