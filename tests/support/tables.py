"""A model of switches' tables, and a controller wired to it. tests/lab checks the real thing."""

from ipaddress import IPv4Address

from isn_controller.control.controller import Controller, Report, Settings
from isn_controller.control.intents import Activity, Header, Intent, Protocol
from isn_controller.control.rules import (
    IPV4,
    Failover,
    Lookup,
    Output,
    Refusals,
    SwitchView,
    cookie,
    group_id,
    groups_of,
)


class ModelSwitch:
    def __init__(self, ports):
        self.ports, self.rules, self.groups = ports, {}, set()
        self.pin_limit, self.writes = None, 0

    def apply(self, batch):
        self.writes += sum(map(len, batch))
        self.groups |= set(map(group_id, batch.add_groups))
        for match in batch.delete_rules:
            self.rules.pop(match, None)
        refused = {}
        for match, action in batch.add_rules:
            assert set(map(group_id, groups_of(action))) <= self.groups
            if match.is_pin and match not in self.rules and len(self.pins) == self.pin_limit:
                refused[match] = "table full"
            else:
                self.rules[match] = action
        self.groups -= set(batch.delete_groups)
        for action in self.rules.values():
            assert set(map(group_id, groups_of(action))) <= self.groups, "deleted a group in use"
        return Refusals({}, refused)

    @property
    def pins(self):
        return [match for match in self.rules if match.is_pin]

    def out_ports(self, packet, dead=(), table=0):
        """Return every port by which the packet might leave."""
        hits = [
            match
            for match in self.rules
            if match.table == table
            and not match.eth_dst
            and match.dst >> (32 - match.dst_bits) == packet["dst"] >> (32 - match.dst_bits)
            and all(
                getattr(match, name) in (0, packet[name])
                for name in ("eth_type", "src", "protocol", "src_port", "dst_port")
            )
        ]
        if not hits:
            return []
        action = self.rules[max(hits, key=lambda match: match.priority)]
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
                {int(p.name): f"port{p.name}" for p in fabric.ports if p.node == switch.name}
            )
            for switch in fabric.topology.switches
        }
        self.start_controller(**settings)

    def start_controller(self, **settings):
        self.controller = Controller(self.fabric, Settings(**settings))
        for switch in self.controller.switches.values():
            self.connect(switch.name)
        self.settle()

    def connect(self, name):
        model = self.switches[name]
        rules = {match: cookie(action) for match, action in model.rules.items()}
        view = SwitchView(model.ports, self.open_vswitch, rules, set(model.groups))
        dpid = self.fabric.topology.switches[self.fabric.switch_index[name]].dpid
        self.controller.switch_connected(dpid, view, self.now)

    def step(self):
        """Run one step, let the switches answer, and return the names of those written to."""
        names, changes = [], self.controller.step(self.now)
        for probe in changes.probes:
            self.answer(probe)
        for dpid, batch in changes.batches.items():
            names.append(self.controller.switches[dpid].name)
            self.controller.switch_answered(dpid, self.switches[names[-1]].apply(batch), self.now)
        return names

    def answer(self, probe):
        raise AssertionError("these switches do not hash; use HashingBench")

    def settle(self, seconds=0.0):
        self.now += seconds
        assert any(not self.step() for _ in range(20)), "the controller does not settle"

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

    def trace(self, header, eth_type=IPV4, dead=(), dst_address=None):
        """Return every way that a packet might go, as egress ports; a drop ends a way early."""
        fabric = self.fabric
        packet = header._asdict() | {"eth_type": eth_type}
        packet["src"] = int(IPv4Address(fabric.addresses[header.src]))
        packet["dst"] = int(IPv4Address(dst_address or fabric.addresses[header.dst]))
        far = {str(port): fabric.ports[link ^ 1].node for link, port in enumerate(fabric.ports)}
        done, ways = [], [[str(fabric.nics[header.src])]]
        for way in ways:
            assert len(way) < 12, f"a loop: {way}"
            node, ports = far[way[-1]], []
            if node in self.switches:
                cut = [int(port.partition(":")[2]) for port in dead if port.startswith(f"{node}:")]
                ports = self.switches[node].out_ports(packet, cut)
            ways += [[*way, f"{node}:{port}"] for port in ports]
            done += [way] * (not ports)
        return sorted(done)

    @property
    def pins(self):
        return sum(len(switch.pins) for switch in self.switches.values())
