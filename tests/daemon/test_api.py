"""The real daemon over gRPC. No switch connects, so pinned flows stay `planned`."""

import math
from concurrent.futures import ThreadPoolExecutor, wait

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from isn.v1 import agent_pb2_grpc, operator_pb2, operator_pb2_grpc
from isn.v1.agent_pb2 import SessionRequest
from isn.v1.flow_pb2 import STATE_PLANNED, Intent
from tests.support.clients import session
from tests.support.processes import daemon, eventually, run, run_json


@pytest.fixture(scope="module")
def controller():
    with daemon("leaf-spine-8", "--lease", "2", "--headroom", "0") as process:
        yield process


@pytest.fixture
def channel(controller):
    with grpc.insecure_channel(controller.address) as channel:
        yield channel


def flows(channel):
    stub = operator_pb2_grpc.OperatorServiceStub(channel)
    return list(stub.ListFlows(operator_pb2.ListFlowsRequest()).flows)


GOOD = Intent(id="good", job="j", src="h1", dst="10.0.2.1", src_port=1, dst_port=2)


def test_an_intent_gets_a_path_and_a_rate_and_repeating_it_changes_nothing(controller, channel):
    with session(channel) as ask:
        response = ask(intents=[GOOD])
        (assignment,) = response.assignments
        (stripe,) = assignment.stripes
        assert (assignment.state, stripe.rate_bps, response.lease_seconds) == (
            STATE_PLANNED,
            25e6,
            2,
        )
        assert (stripe.path[0], stripe.path[-1]) == ("h1:eth0", "leaf2:1")
        assert not ask(intents=[GOOD]).assignments
        with ThreadPoolExecutor() as pool:
            listing = pool.submit(run_json, "isn", "flows", "--controller", controller.address)
            while not wait([listing], 0.2).done:
                ask()  # renews the lease
        (listed,) = listing.result()["flows"]
        assert (listed["dst"], listed["path"], listed["rate_bps"]) == ("h5:eth0", stripe.path, 25e6)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dst": "h55"}, "unknown host 'h55'; did you mean h5?"),
        ({"dst": "10.9.9.9"}, "no NIC in leaf-spine-8 has the address 10.9.9.9"),
        ({"dst": "leaf1"}, "leaf1 is a switch"),
        ({"dst": "h2"}, "src and dst are the same NIC"),
        ({"size_bytes": -1}, "size -1 is negative"),
        ({"size_bytes": math.nan}, "size is NaN"),
        ({"size_bytes": math.inf}, "size inf is out of range"),
        ({"weight": 0}, "weight 0 is out of range"),
        ({"demand_bps": math.nan}, "demand is NaN"),
        ({"src_port": 70000}, "src_port 70000 is out of range"),
        ({"protocol": 9}, "protocol 9 is neither TCP nor UDP"),
        ({"job": "x" * 300}, "job has 300 characters"),
        ({"job": "\x1b[2J"}, "holds a control character"),
    ],
)
def test_a_bad_intent_is_refused_with_its_cause_and_disturbs_no_other(channel, fields, cause):
    with session(channel) as ask:
        ask(intents=[GOOD])
        before = flows(channel)
        bad = Intent(**{"id": "bad", "src": "h2", "dst": "h5", **fields})
        response = ask(intents=[bad, Intent(id="other", job="k", src="h3", dst="h7")])
        (rejection,) = response.rejections
        assert rejection.id == "bad" and cause in rejection.reason
        assert [assignment.id for assignment in response.assignments] == ["other"]
        assert flows(channel)[:-1] == before


def test_intents_outlive_their_stream_for_one_lease(channel):
    with session(channel, withdraw=False) as ask:
        (first,) = ask(intents=[GOOD]).assignments
    with session(channel, withdraw=False) as ask:
        assert list(ask(snapshot=True, intents=[GOOD]).assignments) == [first]
    assert flows(channel)
    eventually(lambda: not flows(channel))


def test_a_stream_must_name_its_agent(channel):
    with pytest.raises(grpc.RpcError, match="agent is empty"):
        list(agent_pb2_grpc.AgentServiceStub(channel).Session(iter([SessionRequest()])))


def test_health_and_reflection(channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    for service in ("", "isn.v1.AgentService"):
        status = check(health_pb2.HealthCheckRequest(service=service)).status
        assert status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "isn.v1.AgentService" in database.get_services()
    assert database.FindFileContainingSymbol("isn.v1.Intent").package == "isn.v1"


def test_a_port_in_use_is_a_plain_error(controller):
    done = run("isn", "controller", "--topology", "leaf-spine-8", "--listen", controller.address)
    assert done.returncode == 2 and "change --listen" in done.stderr


def test_sigterm_is_a_clean_stop():
    with daemon("fat-tree-4") as process:
        process.terminate()
        assert process.wait(60) == 0
        assert "stopping" in process.said()
