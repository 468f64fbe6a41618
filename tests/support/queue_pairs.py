"""Ranks that connect queue pairs as NCCL does, on model switches."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

from isn_controller.flows.births import PortRequest
from isn_controller.flows.intents import IDLE_SHARE, Intent
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol
from tests.support.hashing import HashingBench

CONNECT, ACCEPT = 111, 222


class RoceBench(HashingBench):
    def __init__(self, *arguments, seed=0):
        self.numbers, self.ordinals, self.random = count(10), Counter(), random.Random(seed)
        super().__init__(*arguments)

    def ask(self, src, dst, size=1, job="job", site=CONNECT, **fields):
        ends = self.fabric.nic(src), self.fabric.nic(dst)
        ordinal = self.ordinals[job, src, site]
        self.ordinals[job, src, site] += 1
        request = PortRequest(
            "agent", next(self.numbers), job, *ends, size, site, ordinal, **fields
        )
        self.controller.ports_requested(request, self.now)
        return request

    def offers_for(self, request):
        return [self.offers["agent", request.id, place] for place in range(request.size)]

    def queue_pair(self, src, dst, port=0, job="job", **fields):
        """Return the intent of one that has connected, from the NIC's own port if none is given."""
        port = port or self.random.randrange(0xC000, 0x10000)
        ends = [self.fabric.nic(end) if isinstance(end, str) else end for end in (src, dst)]
        header, number = Header(*ends, Protocol.UDP, port, ROCE_PORT), next(self.numbers)
        fields = {"can_pace": False, "nic_share": IDLE_SHARE, "qp_number": number} | fields
        return Intent(f"qp{number}", job, job, header, **fields)

    def take_offers(self, request, **fields):
        self.settle()
        made = [
            self.queue_pair(
                request.src, request.dst, each.port, request.job, turn=each.turn, **fields
            )
            for each in self.offers_for(request)
        ]
        self.announce(*made)
        return made

    def connect_pair(self, src, dst, size=1, job="job", **fields):
        """Connect the receiver's queue pairs and then the sender's. Return the sender's."""
        sender, receiver = next(self.numbers), next(self.numbers)
        younger = {"number": receiver, "peer_number": sender, "age_seconds": 0.001}
        self.take_offers(self.ask(dst, src, size, job, ACCEPT, **younger), **fields)
        older = {"number": sender, "peer_number": receiver, "age_seconds": 0.1}
        return self.take_offers(self.ask(src, dst, size, job, CONNECT, **older), **fields)

    def send(self, queue_pairs, nic_share=1.0):
        self.announce(*(replace(each, nic_share=nic_share) for each in queue_pairs))

    def real_path(self, intent):
        """Return the links that its packets take: by a pin where there is one, else by the hash."""
        path = [int(self.fabric.graph.nic_link[intent.header.src])]
        if self.pins and len(ways := self.trace(intent.header)) == 1:
            return tuple(map(self.fabric.link_from.get, ways[0]))
        while (switch := self.fabric.graph.head[path[-1]]) >= 0:
            path.append(self.choose(switch, intent.header))
        return tuple(path)

    def most_on_a_link(self, queue_pairs):
        links = Counter(link for each in queue_pairs for link in self.real_path(each)[1:-1])
        return max(links.values())

    def knows_paths(self, queue_pairs):
        return all(
            self.assignment(each).stripes[0].path == self.real_path(each) for each in queue_pairs
        )
