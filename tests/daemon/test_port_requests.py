"""Ports for queue pairs, from a real daemon whose real bridges answer its probes."""

import queue

import grpc
import pytest

from isn.v1 import agent_pb2_grpc
from isn.v1.agent_pb2 import PortRequest, SessionRequest
from isn.v1.flow_pb2 import PROTOCOL_UDP, Intent, QueuePair
from tests.support.clients import Operator, session
from tests.support.crowd import fabric
from tests.support.processes import eventually


@pytest.fixture(scope="module")
def controller():
    with fabric("leaves: 2, spines: 4, hosts_per_leaf: 4", "--lease", "60") as (_, process):
        yield process


def offers(controller, *requests, expected):
    outgoing, found = queue.Queue(), []
    outgoing.put(SessionRequest(agent="asker", port_requests=requests))
    with grpc.insecure_channel(controller.address) as channel:
        stub = agent_pb2_grpc.AgentServiceStub(channel)
        for response in stub.Session(iter(outgoing.get, None), timeout=30):
            found += response.port_offers
            if len(found) >= expected:
                outgoing.put(None)
    return sorted(found, key=lambda offer: (offer.request, offer.index))


def queue_pair(name, **fields):
    ends = {"src": "h1", "dst": "h5", "protocol": PROTOCOL_UDP, "dst_port": 4791}
    return Intent(id=name, job="j", **ends | fields)


def test_queue_pairs_that_take_their_offers_are_steered_over_all_uplinks(controller):
    made = offers(controller, PortRequest(id=1, job="j", src="h1", dst="h5", count=4), expected=4)
    for offer in made:
        label = offer.flow_label
        assert offer.src_port == 0xC000 | (label & 0x3FFF) ^ (label >> 14)
    intents = [
        queue_pair(str(n), src_port=each.src_port, queue_pair=QueuePair(number=n, turn=each.turn))
        for n, each in enumerate(made, 2)
    ]
    with grpc.insecure_channel(controller.address) as channel, session(channel) as ask:
        ask(intents=intents)
        flows = Operator(controller.address).settled(4)
        assert {(flow["mechanism"], flow["state"]) for flow in flows} == {("steer", "confirmed")}
        assert len({flow["path"][1] for flow in flows}) == 4
    eventually(lambda: not Operator(controller.address).flows())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dst": "192.0.2.1"}, "has the address 192.0.2.1"),
        ({"dst": "h1"}, "the same NIC"),
        ({"count": 0}, "count"),
        ({"job": "a\nb"}, "job"),
    ],
)
def test_a_bad_request_is_answered_with_the_cause(controller, fields, cause):
    request = PortRequest(**{"id": 7, "src": "h1", "dst": "h5", "count": 1} | fields)
    (offer,) = offers(controller, request, expected=1)
    assert (offer.request, offer.src_port) == (7, 0)
    assert cause in offer.reason


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dst_port": 80, "queue_pair": QueuePair(number=5)}, "UDP to port 4791"),
        ({"queue_pair": QueuePair()}, "queue pair number"),
        ({"queue_pair": QueuePair(number=5, turn=1 << 31)}, "turn"),
        ({"queue_pair": QueuePair(number=5, why_not_steered="\x1b[2J")}, "why_not_steered"),
    ],
)
def test_a_bad_queue_pair_is_refused_with_the_cause(controller, fields, cause):
    with grpc.insecure_channel(controller.address) as channel, session(channel) as ask:
        assert cause in ask(intents=[queue_pair("bad", **fields)]).rejections[0].reason
