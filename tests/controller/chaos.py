"""Random events against model switches that take their time, and what must hold all along."""

import random
from collections import Counter, defaultdict, deque
from graphlib import TopologicalSorter
from ipaddress import IPv4Address

import numpy as np

from isn_controller.errors import InputError
from isn_controller.flows.agents import Report
from isn_controller.flows.intents import ALL_JOBS, Activity, State
from isn_controller.southbound.openflow.rules import ARP, IPV4, Failover, Lookup, Output
from isn_controller.state import records
from isn_controller.state.restoring import obey
from isn_controller.topology.headers import Header, Protocol
from tests.support.tables import Bench, enforced

EVENTS = {
    "announce": 26,
    "withdraw": 16,
    "change_activity": 10,
    "cut": 9,
    "mend": 12,
    "silence": 2,
    "cut_switch": 1,
    "drain": 2,
    "undrain": 2,
    "disconnect": 3,
    "reconnect": 6,
    "reboot_switch": 1,
    "lose_rule": 2,
    "fill_table": 2,
    "disable": 1,
    "restart": 1,
    "wait": 4,
}


class Chaos(Bench):
    def __init__(self, fabric, seed, open_vswitch):
        self.rng, self.orders, self.happened = random.Random(seed), {}, Counter()
        #: By switch: the batches and polls that it has yet to get round to.
        self.inbox = defaultdict(deque)
        super().__init__(fabric, open_vswitch, lease_seconds=5, reconcile_seconds=2)
        self.uplinks = [fabric.port_names[link] for link in fabric.graph.uplinks]
        self.addresses = [int(IPv4Address(address)) for address in fabric.addresses]
        self._routes_seen = {}

    def happen(self):
        (event,) = self.rng.choices(list(EVENTS), list(EVENTS.values()))
        getattr(self, event)()
        self.happened[event] += 1
        self.now += self.rng.random() / 20
        if self.rng.random() < 0.5:
            self.step_slowly()

    def step_slowly(self):
        for act, work in zip((self.write, self.poll), self.decide(), strict=True):
            for dpid, item in work.items():
                self.inbox[dpid].append((act, item))
        for dpid in self.rng.sample(list(self.inbox), len(self.inbox)):
            while self.inbox[dpid] and self.rng.random() < 0.6:
                act, item = self.inbox[dpid].popleft()
                act(dpid, item)

    def write(self, dpid, batch):
        super().write(dpid, batch)
        if (batch.add_rules or batch.add_pins) and hasattr(self, "addresses"):
            self.check_no_loop()

    def _flow(self):
        flows = [
            (agent, each) for agent, own in self.controller.agents.rows.items() for each in own
        ]
        return flows and self.rng.choice(flows)

    def _switch(self):
        return self.rng.choice(list(self.driver.switches.values()))

    def _order(self, key, names):
        self.orders[key] = names
        obey(self.controller, self.orders)

    def announce(self):
        rng = self.rng
        src, dst = rng.sample(self.fabric.nic_names, 2)
        port = rng.choice([0, *range(1000, 1040, 4)])
        intent = self.intent(
            src,
            dst,
            port,
            id=str(rng.randrange(12)),
            job=rng.choice("ab"),
            protocol=rng.choice(list(Protocol)),
            weight=rng.choice([1, 1, 3]),
            stripe_ports=(port + 1, port + 2) if port and rng.random() < 0.3 else (),
            immovable=rng.random() < 0.1,
        )
        self.controller.report(rng.choice("xyz"), Report(intents=[intent]), self.now)

    def withdraw(self):
        if flow := self._flow():
            self.controller.report(flow[0], Report(withdrawn=[flow[1]]), self.now)

    def change_activity(self):
        if flow := self._flow():
            activity = {flow[1]: Activity(idle=self.rng.random() < 0.3)}
            self.controller.report(flow[0], Report(activity=activity), self.now)

    def cut(self):
        self.set_link(self.rng.choice(self.uplinks * 9 + self.fabric.nic_names), up=False)

    def mend(self):
        for port in self.rng.sample(broken := sorted(self.down | self.mute), min(2, len(broken))):
            self.mute -= {port, self.far[port]}
            self.set_link(port, up=True)

    def silence(self):
        self.mute |= {port := self.rng.choice(self.uplinks), self.far[port]}

    def cut_switch(self):
        self.disconnect(switch := self._switch())
        for number in self.switches[switch.name].ports:
            self.set_link(f"{switch.name}:{number}", up=False)

    def drain(self):
        target = self.rng.choice([*self.uplinks, *self.switches])
        try:
            self.controller.network.check_drain(target)
        except InputError:
            return
        self._order(records.DRAINED, [*self.orders.get(records.DRAINED, ()), target])

    def undrain(self):
        self._order(records.DRAINED, self.orders.get(records.DRAINED, [])[1:])

    def disconnect(self, switch=None):
        """What was sent may or may not have arrived."""
        switch = switch or self._switch()
        self.driver.disconnected(switch.dpid)
        for act, item in self.inbox.pop(switch.dpid, ()):
            if act == self.write and self.rng.random() < 0.5:
                act(switch.dpid, item)

    def reconnect(self):
        for switch in self.driver.switches.values():
            if not switch.sync:
                self.connect(switch.name)

    def reboot_switch(self):
        self.disconnect(switch := self._switch())
        self.switches[switch.name].rules.clear()
        self.switches[switch.name].groups.clear()

    def lose_rule(self):
        if rules := self.switches[self._switch().name].rules:
            del rules[self.rng.choice(list(rules))]

    def fill_table(self):
        for model in self.switches.values():
            model.pin_limit = self.rng.choice([None, None, None, 0, 2])

    def disable(self):
        self._order(records.DISABLED, self.rng.choice([[], [], [], ["a"], [ALL_JOBS]]))

    def restart(self):
        stored = self.stored() | self.orders if self.rng.random() < 0.8 else self.orders
        for switch in self.driver.switches.values():
            self.disconnect(switch)
        self.new_controller(stored, **self.settings)

    def wait(self):
        self.now += self.rng.choice([0.3, 0.3, 1, 3])

    def calm_down(self):
        """Give beacons, audits, holds and leases their time. Broken links stay broken."""
        self.reconnect()
        for dpid, inbox in self.inbox.items():
            while inbox:
                act, item = inbox.popleft()
                act(dpid, item)
        for seconds in (*[4] * 2, *[0.25] * 12, *[4] * 9):
            self.renew_leases()
            self.settle(seconds)

    def _ways_on(self, name, address):
        """Return (port in, ports out) for every rule that some packet to an address could match."""
        ways = set()
        for match in self.switches[name].rules:
            action = self.switches[name].action_of(match)
            fits = not match.eth_dst and not (match.dst ^ address) >> (32 - match.dst_bits)
            if fits and not isinstance(action, Lookup):
                if isinstance(action, Failover):
                    ways.add((match.in_port, (action.port, *action.ecmp.ports)))
                else:
                    ways.add(
                        (
                            match.in_port,
                            (action.port,) if isinstance(action, Output) else action.ports,
                        )
                    )
        return frozenset(ways)

    def check_no_loop(self):
        """Whatever its header, its hash and the ports' states, no packet can cross a link twice."""
        for address in self.addresses:
            ways = {name: self._ways_on(name, address) for name in self.switches}
            if self._routes_seen.get(address) != ways:
                self._routes_seen[address], after = ways, {}
                for port, far in self.far.items():
                    node, _, number = far.partition(":")
                    after[port] = [
                        f"{node}:{out}"
                        for in_port, outs in ways.get(node, ())
                        for out in outs
                        if in_port in (0, int(number)) and out != int(number)
                    ]
                TopologicalSorter(after).prepare()

    def _above(self, nic):
        """Return the switches that a NIC can climb to."""
        found, ports = set(), [self.fabric.nic_names[nic]]
        for port in ports:
            if self.carries(port):
                found.add(node := self.far[port].partition(":")[0])
                ports += [up for up in self.uplinks if up.startswith(f"{node}:")]
        return found

    def check_settled(self):
        names, nics = self.fabric.nic_names, range(len(self.fabric.nics))
        above, table = [self._above(nic) for nic in nics], self.controller.table
        headers = [
            Header(src, dst, Protocol.UDP, 7, 7) for src in nics for dst in nics if src != dst
        ]
        legs = list(map(table.header_of, np.flatnonzero(table.aggregates.live)))
        headers += [header for leg in legs for header in (leg, leg.reversed())]
        for header in headers:
            if above[header.src] & above[header.dst]:
                for way in self.trace(header, self.rng.choice([IPV4, IPV4, ARP])):
                    arrived = self.far[way[-1]] == names[header.dst]
                    assert arrived and all(map(self.carries, way)), f"a black hole: {way}"

        load, alone = Counter(), Counter(leg[:3] for leg in legs)
        columns, assignments = self.view().take(slice(None))
        for agent, flow_id, header, assignment in zip(
            columns["agent"], columns["id"], columns["header"].tolist(), assignments, strict=True
        ):
            assert assignment.state is not State.PLANNED
            assert enforced(self.told[agent][flow_id]) == enforced(assignment)
            for stripe in assignment.stripes:
                path = self.fabric.path_names(stripe.path)
                load.update(dict.fromkeys(path, stripe.rate_bps))
                assert all(map(self.carries, path))
                if path and alone[tuple(header[:3])] == 1:
                    assert self.trace(Header(*header)._replace(src_port=stripe.src_port)) == [path]
        assert max(load.values(), default=0) <= self.fabric.graph.capacity_bps.max()

        owners = {(*(self.addresses[nic] for nic in h[:2]), *h[2:]) for h in headers}
        for switch in self.driver.switches.values():
            model = self.switches[switch.name]
            for pin in model.pins:
                assert (pin.src, pin.dst, pin.protocol, pin.src_port, pin.dst_port) in owners
            tables = model.tables()
            assert (tables.rules, tables.pins) == (
                switch.sync.rules.desired,
                switch.sync.pins.desired,
            )
            assert model.groups.keys() == model.used_groups()
