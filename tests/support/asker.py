"""Runs inside a lab. For each line of input, it prints what the controller says, or null."""

import json
import os
import sys
from queue import SimpleQueue

from isn.v1.agent_pb2 import PortRequest, SessionRequest
from isn.v1.agent_pb2_grpc import AgentServiceStub
from isn_controller.errors import UnavailableError
from isn_tools.client import Client

client = Client(os.environ["ISN_CONTROLLER"])


def probes_for(src, dst, count):
    """Ask for ports as an agent would, and return how many probes it took to find them."""
    before = client.call("ListSwitches").probes
    request = PortRequest(id=1, job="asker", src=src, dst=dst, count=int(count))
    ports = []
    with client.channel_to_leader() as channel:
        first = SessionRequest(agent="asker", port_requests=[request])
        requests = SimpleQueue()
        requests.put(first)
        call = AgentServiceStub(channel).Session(iter(requests.get, None))
        while len(ports) < request.count:
            ports += [offer.src_port for offer in next(call).port_offers]
        requests.put(None)
    assert all(ports)
    return client.call("ListSwitches").probes - before


QUESTIONS = {
    "probes": probes_for,
    "flows": client.flows,
    "explain": lambda job, seconds: client.explain(job, float(seconds)),
    "links": lambda: client.links()["links"],
    "cabling": lambda: [cable.state for cable in client.call("ListNeighbours").cables],
    "forwarding": lambda: all(s.forwarding for s in client.call("ListSwitches").switches),
}
for line in sys.stdin:
    question, *arguments = line.split()
    try:
        print(json.dumps(QUESTIONS[question](*arguments)), flush=True)
    except UnavailableError:
        print("null", flush=True)
