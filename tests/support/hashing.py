"""Model switches that hash, and answer probes. tests/lab checks the real thing."""

import binascii
import struct
from dataclasses import replace
from hashlib import blake2b
from ipaddress import IPv4Address

from isn_controller.routing.forwarding import Forwarding
from isn_controller.steering.probes import Probe, ProbeKey
from isn_controller.topology.addressing import numbered
from isn_controller.topology.fabric import Fabric
from tests.support.tables import Bench


def routed(fabric):
    switches = tuple(switch._replace(dpid=None) for switch in fabric.topology.switches)
    return Fabric(numbered(replace(fabric.topology, switches=switches)))


def good_hash(switch, packet):
    return int.from_bytes(blake2b(switch.encode() + packet, digest_size=4).digest(), "big")


def crc16(switch, packet):
    return binascii.crc_hqx(packet, 0)


class HashingBench(Bench):
    """`hash` takes a switch's name and the packed 5-tuple. `silent` switches answer no probe."""

    def __init__(self, fabric, hash=good_hash):
        self.hash, self.silent, self.probed = hash, set(), []
        self.routers = Forwarding(fabric)
        super().__init__(fabric)

    def choose(self, switch, header):
        ends = (int(IPv4Address(self.fabric.addresses[nic])) for nic in header[:2])
        value = self.hash(
            self.fabric.topology.switches[switch].name, struct.pack("!IIBHH", *ends, *header[2:])
        )
        links = self.routers.next_links(switch, header.dst)
        return links[value % len(links)]

    def hashed_path(self, header):
        path = [int(self.fabric.graph.nic_link[header.src])]
        while (switch := self.fabric.graph.head[path[-1]]) >= 0:
            path.append(self.choose(switch, header))
        return tuple(path)

    def new_controller(self, stored=None, **settings):
        super().new_controller(stored, **settings)
        self._from_switches = []
        self.driver.probe = lambda *probe: self._from_switches.append(probe)

    def step(self):
        written = super().step()
        while self._from_switches:
            probe_id, ingress, header = self._from_switches.pop(0)
            switch = int(self.fabric.graph.head[ingress])
            self.answer(Probe(probe_id, ProbeKey(switch, ingress, header, 0)))
        return written

    def answer(self, probe):
        self.probed.append((self.now, probe.key))
        switch, _, header, ttl, _ = probe.key
        link = self.hashed_path(header)[ttl - 1] if ttl else self.choose(switch, header)
        arrival = self.fabric.ports[link ^ 1]
        assert arrival.node in self.switches, "a probe reached a host"
        if arrival.node in self.silent:
            return
        if ttl:
            self.controller.probe_answered(probe.id, self.fabric.far_address(link), "", self.now)
        else:
            dpid = self.fabric.topology.switches[self.fabric.switch_index[arrival.node]].dpid
            self.driver.probe_caught(dpid, int(arrival.name), probe.id)

    def settle(self, seconds=0.0):
        self.now += seconds
        quiet = 0
        for _ in range(2000):
            probed = len(self.probed)
            active = (
                self.step()
                or self.controller.has_work
                or self.controller.is_hurried
                or len(self.probed) > probed
            )
            quiet = 0 if active else quiet + 1
            if quiet == 2:
                return
            self.renew(0.005)
        raise AssertionError("the controller does not settle")

    def renew(self, seconds):
        self.now += seconds
        for agent in list(self.controller.agents.lease_end):
            self.controller.agents.renew(agent, self.now + 1000)

    def on_the_wire(self, intent):
        """Return each stripe's header."""
        return [
            intent.header._replace(src_port=s.src_port) for s in self.assignment(intent).stripes
        ]

    def follows_plan(self, intent):
        planned = [stripe.path for stripe in self.assignment(intent).stripes]
        return list(map(self.hashed_path, self.on_the_wire(intent))) == planned
