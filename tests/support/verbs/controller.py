"""A controller that records what an agent says, and offers whichever ports a test wants."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import grpc

from isn.v1 import agent_pb2, agent_pb2_grpc


class Controller(agent_pb2_grpc.AgentServiceServicer):
    """Its labels are 1, 2, 3 and so on, unless `on_request` is replaced."""

    def __init__(self):
        self.requests = []
        self.intents = {}
        self.idle = {}
        self.samples = {}
        self.last_evidence = None
        self.on_request = self.offer
        self._labels = count(1)
        self._responses = queue.Queue()
        self._server = grpc.server(ThreadPoolExecutor(8))
        agent_pb2_grpc.add_AgentServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def send(self, **fields):
        self._responses.put(agent_pb2.SessionResponse(lease_seconds=3, **fields))

    def offer(self, request, **fields):
        offers = []
        for index in range(request.count):
            label = next(self._labels)
            port = fields or {"flow_label": label, "src_port": 0xC000 | label, "turn": 7}
            offers.append(agent_pb2.PortOffer(request=request.id, index=index, **port))
        self.send(port_offers=offers)

    def by_number(self):
        return {intent.queue_pair.number: intent for intent in list(self.intents.values())}

    def Session(self, requests, context):
        self._responses = responses = queue.Queue()
        threading.Thread(target=self._read, args=(requests, responses), daemon=True).start()
        yield from iter(responses.get, None)

    def _read(self, requests, responses):
        with suppress(grpc.RpcError):
            for request in requests:
                self._take(request)
                self.send(acknowledged=request.sequence)
        responses.put(None)

    def _take(self, request):
        if request.snapshot:
            self.intents.clear()
        for flow_id in request.withdrawn:
            self.intents.pop(flow_id, None)
        self.idle.update({activity.id: activity.idle for activity in request.activity})
        self.intents.update({intent.id: intent for intent in request.intents})
        if request.HasField("evidence"):
            self.last_evidence = request.evidence
            self.samples = {sample.id: sample for sample in request.evidence.queue_pairs}
        for asked in request.port_requests:
            self.requests.append(asked)
            self.on_request(asked)
