"""Model routers that hash as switch silicon does, and ration their answers as SONiC does.

Each has a seed of its own, and its own order of next hops. tests/lab has real CRCs.
"""

import binascii
import random
import struct
import time
import zlib
from collections import Counter, defaultdict, deque
from dataclasses import replace
from functools import cache

from isn_common.rate_limit import RateLimit
from isn_controller.flows.agents import Report
from isn_controller.flows.intents import Intent
from isn_controller.topology import addressing
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol
from tests.support.queue_pairs import RoceBench

ANSWER_SECONDS = 0.002
SONIC_PER_SECOND = 600


def _seed(switch):
    return zlib.crc32(switch.encode())


def crc16(switch, packet):
    return binascii.crc_hqx(packet, _seed(switch) & 0xFFFF)


def crc32(switch, packet):
    return zlib.crc32(packet, _seed(switch))


def crc_by_tier(switch, packet):
    return (crc32 if switch.startswith("spine") else crc16)(switch, packet)


def unnumbered(fabric):
    """Return it with routers that have one address each, and none on their links."""
    switches = tuple(switch._replace(dpid=None) for switch in fabric.topology.switches)
    return Fabric(addressing.unnumbered(replace(fabric.topology, switches=switches)))


class SiliconBench(RoceBench):
    """With `counts_cpu`, the time that the controller computes passes on the bench's clock too."""

    def __init__(self, fabric, hash, policer=SONIC_PER_SECOND, counts_cpu=False, seed=0):
        self.counts_cpu, self.names_ports, self.hashes_number = counts_cpu, False, False
        #: By router: when it had to answer a probe.
        self.expired_at = defaultdict(list)
        self._policers = defaultdict(lambda: RateLimit(policer, policer))
        self._answers = deque()
        self.order = cache(
            lambda switch, links: random.Random(f"{seed} {switch}").sample(links, len(links))
        )
        self._qp_number = 0
        super().__init__(fabric, hash, seed=seed)

    def attach_agents(self):
        self.controller.agent_connected("agent", list(range(len(self.fabric.nics))), self.now)

    def choose(self, switch, header):
        links = self.routers.next_links(switch, header.dst)
        if len(links) == 1:
            return links[0]
        ends = (self.routers.address[nic] for nic in header[:2])
        packet = struct.pack("!IIBHH", *ends, *header[2:])
        if self.hashes_number and header.dst_port == ROCE_PORT:
            packet += self._qp_number.to_bytes(3, "big")
        value = self.hash(self.fabric.topology.switches[switch].name, packet)
        return self.order(switch, links)[value % len(links)]

    def answer(self, probe):
        self.probed.append((self.now, probe.key))
        self._qp_number = probe.qp_number
        link = self.hashed_path(probe.key.header)[probe.key.ttl - 1]
        router = self.fabric.topology.switches[self.fabric.graph.head[link]]
        self.expired_at[router.name].append(self.now)
        if router.name not in self.silent and self._policers[router.name].take(self.now):
            port = self.fabric.ports[link ^ 1].name if self.names_ports else ""
            address = self.fabric.far_address(link) or router.ip
            self._answers.append((self.now + ANSWER_SECONDS, probe.id, address, port))

    def decide(self):
        began = time.process_time()
        while self._answers and self._answers[0][0] <= self.now:
            self.controller.probe_answered(*self._answers.popleft()[1:], self.now)
        decided = super().decide()
        if self.counts_cpu:
            self.now += time.process_time() - began
        return decided

    def run_until(self, is_done, seconds):
        """Return how long it took, or else `seconds`."""
        began = self.now
        while not is_done() and self.now < began + seconds:
            self.step()
            self.renew(0.005 if self.controller.is_hurried or self.controller.has_work else 0.1)
        return min(self.now - began, seconds)

    def rest(self, seconds):
        self.run_until(lambda: False, seconds)

    def ring(self, nics, job="job", protocol=Protocol.UDP, port=ROCE_PORT):
        """Announce flows that can take any source port, from each NIC to the next."""
        intents = [
            Intent(f"{job}{src}", job, job, Header(src, dst, protocol, 0, port), can_reconnect=True)
            for src, dst in zip(nics, nics[1:] + nics[:1], strict=True)
        ]
        self.controller.report("agent", Report(intents=intents), self.now)
        return intents

    def withdraw_all(self):
        self.controller.report("agent", Report(keep=set()), self.now)
        self.rest(0.1)

    def wire_paths(self, intents):
        """Return the path of each flow that its host has been told a port for, or needs none."""
        paths = []
        for intent in intents:
            told = self.told.get("agent", {}).get(intent.id)
            if told and told.state.name == "CONFIRMED":
                (stripe,) = told.stripes
                paths.append(self.hashed_path(intent.header._replace(src_port=stripe.src_port)))
                assert paths[-1] == stripe.path, "a flow was given a port that leads elsewhere"
        return paths

    def busiest_second(self):
        """Return the most probes that one router had to answer in any second."""
        most = 0
        for times in self.expired_at.values():
            first = 0
            for last, at in enumerate(times):
                while times[first] <= at - 1:
                    first += 1
                most = max(most, last - first + 1)
        return most


def count_alone(paths):
    """Return how many of the paths share no link with another."""
    crossings = Counter(link for path in paths for link in path)
    return sum(all(crossings[link] == 1 for link in path) for path in paths)
