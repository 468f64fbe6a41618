"""A model of switches' tables, and a controller wired to it. tests/lab checks the real thing."""

import json
from ipaddress import IPv4Address

from isn_controller.controller import Controller, Report, Settings
from isn_controller.flows.intents import Activity, Header, Intent, Protocol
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
    probe_mark,
)
from isn_controller.state import records


class ModelSwitch:
    def __init__(self, ports):
        self.ports, self.rules, self.groups = ports, {}, {}
        self.pin_limit, self.route_limit, self.writes = None, None, 0
        #: These are only listed. tests/daemon has them forward.
        self.foreign_rules = []
        #: By port: the bytes sent and received. By pin: those matched.
        self.counters, self.pin_bytes = {}, {}

    def apply(self, batch):
        self.writes += sum(map(len, batch))
        assert self.groups.keys().isdisjoint(dict(batch.add_groups)), "added a group that exists"
        self.groups.update(batch.add_groups + batch.mend_groups)
        for match in batch.delete_pins:
            self.rules.pop(match, None)
        refused = {}
        for match, action in batch.add_rules:
            if isinstance(action, ToGroup) and action.id not in self.groups:
                refused[match] = "bad out group"
            elif match not in self.rules and self._is_full(match):
                refused[match] = "table full"
            else:
                self.rules[match] = action
        for match in batch.delete_routes:
            self.rules.pop(match, None)
        if batch.delete_groups:
            assert self.used_groups().isdisjoint(batch.delete_groups), "deleted a group in use"
        for number in batch.delete_groups:
            self.groups.pop(number, None)
        return Refusals({}, refused)

    def _is_full(self, match):
        if match.is_pin:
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
        return [match for match in self.rules if match.is_pin]

    def tables(self):
        rules = {match: cookie(action) for match, action in self.rules.items()}
        matched = {match: self.pin_bytes.get(match, 0) for match in self.pins}
        return Tables(rules, dict(self.groups), tuple(self.foreign_rules), frozenset(), matched)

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
    def __init__(self, fabric, open_vswitch=True, **settings):
        self.fabric, self.now, self.open_vswitch = fabric, 0.0, open_vswitch
        self.switches = {
            switch.name: ModelSwitch(
                {
                    int(p.name): f"port{p.name}"
                    for p in fabric.ports
                    if p.node == switch.name and p.name.isdecimal()
                }
            )
            for switch in fabric.topology.switches
        }
        self.dpid = {switch.name: switch.dpid for switch in fabric.topology.switches}
        names = fabric.port_names
        self.far = {port: names[link ^ 1] for link, port in enumerate(names)}
        #: Ports that are down, and those whose cables drop everything. Both ends are listed.
        self.down, self.mute = set(), set()
        self.start_controller(**settings)

    def start_controller(self, stored=None, **settings):
        self.controller = Controller(self.fabric, Settings(**settings))
        if stored:
            records.restore(self.controller, stored, self.now)
        for switch in self.controller.switches.values():
            self.connect(switch.name)
        self.settle()

    def stored(self):
        """Return the controller's records, as they would come back from a store."""
        flows = records.of_agents(self.controller, self.controller.flows.by_agent)
        return json.loads(json.dumps(flows | records.of_links(self.controller)))

    def ports(self, name):
        numbers = self.switches[name].ports
        return Ports(numbers, {number for number in numbers if f"{name}:{number}" in self.down})

    def connect(self, name):
        view = SwitchView(self.ports(name), self.open_vswitch, self.switches[name].tables())
        self.controller.switch_connected(self.dpid[name], view, self.now)

    def set_link(self, port, up):
        ends = {port, self.far[port]}
        self.down = self.down - ends if up else self.down | ends
        for name in sorted(end.partition(":")[0] for end in ends):
            if (switch := self.controller.switches.get(self.dpid.get(name))) and switch.sync:
                self.controller.switch_ports_changed(switch.dpid, self.ports(name), self.now)

    def step(self):
        """Run one step, let the switches answer, and return the names of those written to."""
        repairs, changes = self.controller.repair(self.now), self.controller.step(self.now)
        for probe in changes.probes:
            self.answer(probe)
        for dpid, batch in (batches := repairs | changes.batches).items():
            self.write(dpid, batch)
        for dpid, poll in changes.polls.items():
            self.poll(dpid, poll)
        return [self.controller.switches[dpid].name for dpid in batches]

    def write(self, dpid, batch):
        model = self.switches[self.controller.switches[dpid].name]
        self.controller.switch_answered(dpid, model.apply(batch), self.now)

    def poll(self, dpid, poll):
        switch, polling = self.controller.switches[dpid], self.controller.network.polling
        for beacon in poll.beacons:
            far = self.switches[self.far[port := f"{switch.name}:{beacon.port}"].partition(":")[0]]
            if self.carries(port) and far.returns(beacon):
                polling.beacon_caught(switch.index, beacon.port, beacon.number, self.now)
        polling.answered(switch.index, self.now)
        if poll.counters:
            polling.counted(switch.index, self.switches[switch.name].counters, self.now)
        if poll.tables:
            self.controller.switch_read(dpid, self.switches[switch.name].tables())

    def carries(self, port):
        return port not in self.down and port not in self.mute

    def run(self, seconds):
        """Let time pass as it does in the daemon, with the agents alive."""
        for _ in range(round(seconds / 0.25)):
            for agent in list(self.controller.flows.by_agent):
                self.controller.report(agent, Report(), self.now)
            self.settle(0.25)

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
        assert not self.controller.report(agent, Report(intents=list(intents)), self.now)
        self.settle()

    def activity(self, intent, agent="agent", **fields):
        self.controller.report(agent, Report(activity={intent.id: Activity(**fields)}), self.now)
        self.settle()

    def assignment(self, intent, agent="agent"):
        return self.controller.flows.by_agent[agent][intent.id].assignment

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
