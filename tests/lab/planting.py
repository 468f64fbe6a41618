"""Faults planted at one port of a live lab, and taken away again. Tests and benchmarks share it."""

import json
from contextlib import contextmanager

from tests.support.processes import eventually

#: Short rounds, and limits that a busy machine meets too.
QUICK = ["--seconds=0.5", "--packets=300", "--max-latency=1s"]
QUICK += ["--min-bandwidth=45%", "--min-throughput=20%"]


def _device(lab, port):
    node, _, name = port.partition(":")
    bridge = lab.state["nodes"][node]["environment"].get("ISN_BRIDGE")
    return node, f"{bridge}-{name}" if bridge else name, bool(bridge)


@contextmanager
def _changed(lab, node, do, undo):
    lab.output(node, "sh", "-ec", do)
    try:
        yield
    finally:
        lab.output(node, "sh", "-ec", undo)


def slow(lab, port, share=0.7):
    node, device, _ = _device(lab, port)
    qdiscs = json.loads(lab.output(node, "tc", "-j", "-raw", "qdisc", "show", "dev", device))
    (qdisc,) = (each for each in qdiscs if each["kind"] == "tbf")
    rate, burst, limit = (qdisc["options"][key] for key in ("rate", "burst_raw", "limit"))
    burst = round(int(burst.strip("[]"), 16) * 64e-9 * rate)
    change = f"tc qdisc change dev {device} root tbf burst {burst} limit {limit} rate"
    return _changed(lab, node, f"{change} {round(rate * share)}bps", f"{change} {rate}bps")


def _filtered(lab, port, rule):
    node, device, _ = _device(lab, port)
    table = f"netdev planted_{device.replace('-', '_')}"
    chain = f'chain c {{ type filter hook egress device "{device}" priority 0; {rule}; }}'
    return _changed(lab, node, f"nft 'table {table} {{ {chain}; }}'", f"nft delete table {table}")


def lossy(lab, port, share=0.02):
    return _filtered(lab, port, f"numgen random mod 1000 < {round(share * 1000)} drop")


def dead(lab, port):
    """Drop all that a port sends while it keeps its carrier, so that no router goes round it."""
    return _filtered(lab, port, "drop")


def corrupting(lab, port):
    """Overwrite a byte of each large TCP segment, and mend its checksum."""
    return _filtered(lab, port, "meta l4proto tcp meta length > 1000 @ih,4096,16 set 0x5a5a")


def wrong_mtu(lab, port, mtu=1400):
    node, device, bridged = _device(lab, port)
    before = json.loads(lab.output(node, "ip", "-j", "link", "show", "dev", device))[0]["mtu"]
    change = f"ip link set dev {device} mtu "
    if bridged:
        change = f"ovs-vsctl set Interface {device} mtu_request="
    return _changed(lab, node, f"{change}{mtu}", f"{change}{before}")


def cut(lab, port):
    """A host or a router forgets the routes of a port that is set down, so they are put back."""
    node, device, _ = _device(lab, port)
    change = f"ip link set dev {device}"
    if "ISN_LAB_FRR" in lab.state["nodes"][node]["environment"]:  # BGP brings them back
        return _changed(lab, node, f"{change} down", f"{change} up")
    file = lab.folder / f"routes-{node}-{device}"
    save = f"ip route save table all > {file}"
    restore = f"ip route restore < {file} 2>/dev/null || true"
    return _changed(lab, node, f"{save}; {change} down", f"{change} up; {restore}")


def cable(lab, port):
    return next(link["endpoints"] for link in lab.links() if port in link["endpoints"])


def recovered(lab):
    eventually(lambda: not lab.flows() and all(link["state"] == "up" for link in lab.links()))
    eventually(lambda: set(lab.ask("cabling")) == {"confirmed"})
    return lab
