"""Speaking to a real daemon as operators and agents do."""

import queue
from contextlib import contextmanager
from itertools import count

from isn.v1 import agent_pb2_grpc
from isn.v1.agent_pb2 import SessionRequest
from isn.v1.flow_pb2 import PROTOCOL_UDP, Intent, QueuePair
from isn_controller.errors import UnavailableError
from isn_tools.client import Client
from tests.support.processes import ROOT, eventually, run

#: Four RoCE pairs of leaf-spine-8, which take one uplink each.
PAIRS = [
    Intent(id=str(i), job="j", src=f"h{i}", dst=f"h{i + 4}", protocol=PROTOCOL_UDP, dst_port=4791)
    for i in (1, 2, 3, 4)
]


def connection(job, number, dst="h2", **fields):
    """Return the intents of the two queue pairs of a connection from h1."""

    def end(src, dst, own, peer):
        numbers = QueuePair(number=own, peer_number=peer, **fields)
        ports = {"protocol": PROTOCOL_UDP, "src_port": 50_000 + own, "dst_port": 4791}
        return Intent(id=str(own), job=job, src=src, dst=dst, queue_pair=numbers, **ports)

    return [end("h1", dst, number, number + 1), end(dst, "h1", number + 1, number)]


class Operator(Client):
    def ask(self, method):
        """Return the reply, or None while no controller leads."""
        try:
            return self.call(method)
        except UnavailableError:
            return None

    def forwarding(self):
        reply = self.ask("ListSwitches")
        return reply and all(switch.forwarding for switch in reply.switches)

    def settled(self, flows):
        """Wait until so many flows are past `planned`, and return them."""

        def found():
            rows = self.flows() if self.forwarding() else []
            return len(rows) == flows and all(r["state"] != "planned" for r in rows) and rows

        return eventually(found)

    def out_of_service(self):
        links = self.links()["links"]
        return {link["endpoints"][0]: link["state"] for link in links if link["state"] != "up"}


@contextmanager
def session(channel, withdraw=True, agent="a", timeout=60):
    """Give a function that sends a request as an agent, and returns the answer to it."""
    requests, sequences = queue.Queue(), count(1)
    stub = agent_pb2_grpc.AgentServiceStub(channel)
    responses = stub.Session(iter(requests.get, None), timeout=timeout)

    def ask(**fields):
        requests.put(request := SessionRequest(agent=agent, sequence=next(sequences), **fields))
        return next(r for r in responses if r.acknowledged == request.sequence)

    try:
        yield ask
        if withdraw:
            ask(snapshot=True)
    finally:
        requests.put(None)
    list(responses)


def certificate(folder, role, name, authority="ca"):
    made = folder / f"{authority}-{role}-{name}"
    done = run(ROOT / "deploy/make-certificate", folder / authority, made, role, name)
    assert done.returncode == 0, done.stderr
    return str(made)
