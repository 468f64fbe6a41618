"""A model of switches' tables, and a controller wired to it. tests/lab checks the real thing."""

import json
from concurrent.futures import Executor, Future
from functools import partial
from ipaddress import IPv4Address

import numpy as np

from isn_controller.controller import Controller, Settings
from isn_controller.flows.agents import Report
from isn_controller.flows.intents import Activity, Intent
from isn_controller.flows.pages import PAGE_ROWS, copy_pages
from isn_controller.southbound.openflow.driver import OpenFlowDriver, OpenFlowSettings
from isn_controller.southbound.openflow.rules import (
    BEACON,
    IN_PORT,
    IPV4,
    Failover,
    Lookup,
    Output,
    Ports,
    Refusals,
    SwitchView,
    Tables,
    ToGroup,
    cookie,
    pin_match,
    probe_mark,
)
from isn_controller.state import checkpoint
from isn_controller.state.restoring import restore
from isn_controller.topology.headers import Header, Protocol


class AtOnce(Executor):
    """In place of threads."""

    def submit(self, function):
        future = Future()
        future.set_result(function())
        return future


def enforced(assignment):
    """Return what a host acts on."""
    if assignment.paced:
        return assignment
    return assignment._replace(stripes=[each._replace(rate_bps=0) for each in assignment.stripes])


class ModelSwitch:
    def __init__(self, ports):
        self.ports, self.rules, self.groups = ports, {}, {}
        self.pin_limit, self.route_limit, self.writes = None, None, 0
        #: These are only listed. tests/daemon has them forward.
        self.foreign_rules = []
        #: By port: the bytes sent and received. By pin: those matched.
        self.counters, self.pin_bytes = {}, {}
        #: By the match of a pin.
        self._keys = {}

    def apply(self, batch):
        self.writes += sum(map(len, batch))
        assert self.groups.keys().isdisjoint(dict(batch.add_groups)), "added a group that exists"
        self.groups.update(batch.add_groups + batch.mend_groups)
        for key in batch.delete_pins:
            self.rules.pop(pin_match(key), None)
        pins = [(pin_match(key), ToGroup(group)) for key, group in batch.add_pins.items()]
        self._keys.update(zip(map(pin_match, batch.add_pins), batch.add_pins, strict=True))
        refused = {}
        for match, action in batch.add_rules + pins:
            if isinstance(action, ToGroup) and action.id not in self.groups:
                refused[match] = "bad out group"
            elif match not in self.rules and self._is_full(match):
                refused[match] = "table full"
            else:
                self.rules[match] = action
        for match in batch.delete_rules:
            self.rules.pop(match, None)
        if batch.delete_groups:
            assert self.used_groups().isdisjoint(batch.delete_groups), "deleted a group in use"
        for number in batch.delete_groups:
            self.groups.pop(number, None)
        of_pins = {self._keys[match]: refused.pop(match) for match, _ in pins if match in refused}
        return Refusals({}, refused, of_pins)

    def _is_full(self, match):
        if match in self._keys:
            return self.pin_limit is not None and len(self.pins) >= self.pin_limit
        limited = match.table and self.route_limit is not None
        return limited and sum(rule.table for rule in self.rules) >= self.route_limit

    def used_groups(self):
        used = {action.id for action in self.rules.values() if isinstance(action, ToGroup)}
        return used | {self.groups[number].ecmp_id for number in used} - {0}

    def action_of(self, match):
        action = self.rules[match]
        return self.groups[action.id].group if isinstance(action, ToGroup) else action

    @property
    def pins(self):
        return [match for match in self.rules if match in self._keys]

    def tables(self):
        rules = {m: cookie(action) for m, action in self.rules.items() if m not in self._keys}
        pins = {self._keys[match]: self.rules[match].id for match in self.pins}
        matched = {self._keys[match]: self.pin_bytes.get(match, 0) for match in self.pins}
        foreign = tuple(self.foreign_rules)
        return Tables(pins, rules, dict(self.groups), foreign, frozenset(), matched)

    def returns(self, beacon):
        return any(
            (match.eth_type, match.eth_dst, action)
            == (BEACON, probe_mark(beacon.tier), Output(IN_PORT))
            for match, action in self.rules.items()
        )

    def out_ports(self, packet, dead=(), table=0):
        """Return every port by which the packet might leave."""
        hits = [
            match
            for match in self.rules
            if match.table == table
            and not match.eth_dst
            and not (match.dst ^ packet["dst"]) >> (32 - match.dst_bits)
            and not (match.src ^ packet["src"]) >> (32 - match.src_bits)
            and all(
                getattr(match, name) in (0, packet[name])
                for name in ("eth_type", "protocol", "src_port", "dst_port", "in_port")
            )
        ]
        if not hits:
            return []
        action = self.action_of(max(hits, key=lambda match: match.priority))
        if isinstance(action, Failover):
            action = action.backup if action.port in dead else Output(action.port)
        if isinstance(action, Lookup):
            return self.out_ports(packet, dead, action.table)
        ports = [action.port] if isinstance(action, Output) else action.ports
        return [port for port in ports if port not in dead]


class Bench:
    may_refuse = False

    def __init__(self, fabric, open_vswitch=True, **settings):
        self.fabric, self.now, self.open_vswitch = fabric, 0.0, open_vswitch
        self.switches = {switch.name: ModelSwitch({}) for switch in fabric.topology.switches}
        for node, name in fabric.ports:
            if node in self.switches and name.isdecimal():
                self.switches[node].ports[int(name)] = f"port{name}"
        self.dpid = {switch.name: switch.dpid for switch in fabric.topology.switches}
        names = fabric.port_names
        self.far = {port: names[link ^ 1] for link, port in enumerate(names)}
        #: Ports that are down, and those whose cables drop everything. Both ends are listed.
        self.down, self.mute = set(), set()
        self.start_controller(**settings)

    def new_controller(self, stored=None, **settings):
        def of(kind):
            return kind(
                **{key: each for key, each in settings.items() if key in kind.__annotations__}
            )

        assert settings.keys() <= {*Settings.__annotations__, *OpenFlowSettings.__annotations__}
        self.settings = settings
        make_driver = partial(OpenFlowDriver, of(OpenFlowSettings))
        self.controller = Controller(self.fabric, of(Settings), make_driver, AtOnce())
        self.driver = self.controller.driver
        #: By agent and id: the last that a host was told.
        self.told = {}
        #: By agent, request and place.
        self.offers = {}
        if stored:
            assert not restore(self.controller, dict(stored), self.now).damaged
            self.controller.start(self.now)

    def start_controller(self, stored=None, **settings):
        self.new_controller(stored, **settings)
        for switch in self.driver.switches.values():
            self.connect(switch.name)
        self.settle()

    def stored(self):
        """Return the controller's records, as they would come back from a store."""
        table = self.controller.table
        pages = copy_pages(table, np.arange(len(table.flows) // PAGE_ROWS + 1))
        made = {key: make() for key, make in checkpoint.of_pages(pages, self.fabric).items()}
        made |= checkpoint.of_links(self.controller)
        fits = checkpoint.of_fits(self.controller.take_fits(len(self.switches)), self.fabric)
        made |= {key: make() for key, make in fits.items()}
        return json.loads(json.dumps({key: record for key, record in made.items() if record}))

    def ports(self, name):
        numbers = self.switches[name].ports
        return Ports(numbers, {number for number in numbers if f"{name}:{number}" in self.down})

    def connect(self, name):
        view = SwitchView(self.ports(name), self.open_vswitch, self.switches[name].tables())
        self.driver.connected(self.dpid[name], view, self.now)

    def set_link(self, port, up):
        ends = {port, self.far[port]}
        self.down = self.down - ends if up else self.down | ends
        for name in sorted(end.partition(":")[0] for end in ends):
            if (switch := self.driver.switches.get(self.dpid.get(name))) and switch.sync:
                self.driver.ports_changed(switch.dpid, self.ports(name), self.now)

    def decide(self):
        """Run one step, and return the batches and the polls for the switches."""
        repairs = self.driver.batches(self.now) if self.controller.repair(self.now) else {}
        self.changes = self.controller.step(self.now)
        for agent, assignments in self.changes.assignments.items():
            self.told.setdefault(agent, {}).update(assignments)
        for agent, offers in self.changes.offers.items():
            self.offers |= {(agent, each.request, each.place): each for each in offers}
        assert not self.changes.refused or self.may_refuse, self.changes.refused
        return repairs | self.driver.batches(self.now), self.driver.polls(self.now)

    def step(self):
        """Run one step, let the switches answer, and return the names of those written to."""
        batches, polls = self.decide()
        for probe in self.changes.probes:
            self.answer(probe)
        for dpid, batch in batches.items():
            self.write(dpid, batch)
        for dpid, poll in polls.items():
            self.poll(dpid, poll)
        return [self.driver.switches[dpid].name for dpid in batches]

    def write(self, dpid, batch):
        model = self.switches[self.driver.switches[dpid].name]
        self.driver.answered(dpid, model.apply(batch), self.now)

    def poll(self, dpid, poll):
        switch, polling = self.driver.switches[dpid], self.driver.polling
        for beacon in poll.beacons:
            far = self.switches[self.far[port := f"{switch.name}:{beacon.port}"].partition(":")[0]]
            if self.carries(port) and far.returns(beacon):
                polling.beacon_caught(switch.index, beacon.port, beacon.number, self.now)
        polling.answered(switch.index, self.now)
        if poll.counters:
            polling.counted(switch.index, self.switches[switch.name].counters, self.now)
        if poll.tables:
            self.driver.read(dpid, self.switches[switch.name].tables())

    def carries(self, port):
        return port not in self.down and port not in self.mute

    def run(self, seconds):
        """Let time pass as it does in the daemon, with the agents alive."""
        for _ in range(round(seconds / 0.25)):
            self.renew_leases()
            self.settle(0.25)

    def renew_leases(self):
        for agent in list(self.controller.agents.lease_end):
            self.controller.renew(agent, self.now)

    def answer(self, probe):
        raise AssertionError("these switches do not hash; use HashingBench")

    def settle(self, seconds=0.0):
        self.now += seconds
        assert any(not (self.step() or self.controller.has_work) for _ in range(40)), (
            "the controller does not settle"
        )

    def intent(self, src, dst, port=1000, *, job="job", protocol=Protocol.TCP, **fields):
        header = Header(self.fabric.nic(src), self.fabric.nic(dst), protocol, port, 80)
        return Intent(fields.pop("id", f"{src}>{dst}:{port}"), job, job, header, **fields)

    def announce(self, *intents, agent="agent"):
        self.controller.report(agent, Report(intents=list(intents)), self.now)
        self.settle()

    def activity(self, intent, agent="agent", **fields):
        self.controller.report(agent, Report(activity={intent.id: Activity(**fields)}), self.now)
        self.settle()

    def assignment(self, intent, agent="agent"):
        """Return what the flow table holds, having checked that the host has been told it."""
        view = self.view()
        (place,) = np.flatnonzero((view["agent"] == agent) & (view["id"] == intent.id))
        (held,) = view.take([place])[1]
        if not (
            view["standing"][place] or self.controller.settings.observe or self.controller.has_work
        ):
            assert enforced(self.told[agent][intent.id]) == enforced(held)
        return held

    def view(self):
        return self.controller.view(list(self.controller.copy_flows()))

    def path(self, intent, agent="agent"):
        return self.fabric.path_names(self.assignment(intent, agent).stripes[0].path)

    def rate(self, intent, agent="agent"):
        return sum(stripe.rate_bps for stripe in self.assignment(intent, agent).stripes)

    def trace(self, header, eth_type=IPV4, dead=(), dst_address=None, src_address=None):
        """Return every way that a packet might go, as egress ports; a drop ends a way early."""
        fabric = self.fabric
        packet = header._asdict() | {"eth_type": eth_type}
        packet["src"] = int(IPv4Address(src_address or fabric.addresses[header.src]))
        packet["dst"] = int(IPv4Address(dst_address or fabric.addresses[header.dst]))
        done, ways, dead = [], [[str(fabric.nics[header.src])]], {*dead, *self.down}
        for way in ways:
            assert len(way) < 12, f"a loop: {way}"
            (node, _, in_port), ports = self.far[way[-1]].partition(":"), []
            if node in self.switches and self.carries(way[-1]):
                cut = [int(port.partition(":")[2]) for port in dead if port.startswith(f"{node}:")]
                ports = self.switches[node].out_ports(packet | {"in_port": int(in_port)}, cut)
            ways += [[*way, f"{node}:{port}"] for port in ports]
            done += [way] * (not ports)
        return sorted(done)

    @property
    def pins(self):
        return sum(len(switch.pins) for switch in self.switches.values())
