"""Moving cables in a live lab."""

import json
import sys
from contextlib import contextmanager

#: Open vSwitch reopens a renumbered port, with a socket of the default size.
_WIDEN = """import sys
from isn_lab.testbed.openvswitch import OVS_DIR, _widen_packet_sockets
_widen_packet_sockets(int((OVS_DIR / "ovs-vswitchd.pid").read_text()), sys.argv[1])"""


@contextmanager
def swapped(lab, first, second):
    """Swap the cables in two numbered ports of one switch, and put them back afterwards.

    Each cable keeps its shaper and its MTU, and its interface keeps the name of its first port.
    """
    (switch, a), (other, b) = first.split(":"), second.split(":")
    assert switch == other and a != b, "give two ports of one switch"
    names = [f"{lab.bridge(switch)}-{number}" for number in (a, b)]

    def run(command):
        return lab.output(switch, *command.split())

    def state(name):
        (link,) = json.loads(run(f"ip -json link show dev {name}"))
        shaper = json.loads(run(f"tc -json -raw qdisc show dev {name}"))[0]["options"]
        return link["mtu"], shaper["rate"], shaper["burst"], shaper["limit"]

    def plug(*numbers):
        before, ports = list(map(state, names)), dict(zip(names, numbers, strict=True))
        run(
            "ovs-vsctl" + "".join(f" -- set Interface {n} ofport_request={ports[n]}" for n in names)
        )
        for name, (mtu, rate, burst, limit) in zip(names, before, strict=True):
            run(f"tc qdisc replace dev {name} root tbf rate {rate}bps burst {burst} limit {limit}")
            assert run(f"ovs-vsctl get Interface {name} ofport").strip() == ports[name]
            assert state(name)[:2] == (mtu, rate)
        lab.output(switch, sys.executable, "-c", _WIDEN, lab.bridge(switch))

    plug(b, a)
    try:
        yield
    finally:
        plug(a, b)


@contextmanager
def swapped_in_router(lab, first, second):
    """Swap the cables in two ports of one router, by swapping its interfaces' names."""
    (router, a), (_, b) = first.split(":"), second.split(":")
    steps = [f"{a} down", f"{b} down", f"{a} name spare", f"{b} name {a}", f"spare name {b}"]
    script = "; ".join(f"ip link set dev {step}" for step in (*steps, f"{a} up", f"{b} up"))
    lab.output(router, "sh", "-ec", script)
    try:
        yield
    finally:
        lab.output(router, "sh", "-ec", script)
