"""The order in which a RoCE NIC sends.

Hardware serves its queue pairs in turn, and an ACK never waits behind data. Soft-RoCE hands over a
whole window at once, which at the lab's rates is half a second for each queue pair. So beneath the
NIC's shaper stands a round robin, made of HTB and u32 since nearly every kernel has those.
"""

#: RoCE packets are sorted by the last byte of their source port, which keeps a queue pair's order.
_QUEUES = 256
_ACKS, _NOT_ROCE = _QUEUES + 1, _QUEUES + 2
#: From the start of the IP header.
_PORTS_OFFSET, _OPCODE_OFFSET = 20, 28
_ACKNOWLEDGE = 0x11


def round_robin(device: str, parent: str, quantum_bytes: int) -> list[str]:
    """Return lines for `tc -batch`. Each queue holds the device's `txqueuelen` packets."""
    lines = [f"qdisc add dev {device} parent {parent} handle 2: htb default {_NOT_ROCE:x}"]
    for queue in range(1, _NOT_ROCE + 1):
        priority = 0 if queue == _ACKS else 1
        unlimited = f"rate 10gbit burst 10mb cburst 10mb quantum {quantum_bytes} prio {priority}"
        lines.append(f"class add dev {device} parent 2: classid 2:{queue:x} htb {unlimited}")
    add = f"filter add dev {device} parent 2: protocol ip prio 1"
    lines.append(f"{add} handle 3: u32 divisor {_QUEUES}")
    for key in range(_QUEUES):
        lines.append(f"{add} u32 ht 3:{key:x}: match u32 0 0 flowid 2:{key + 1:x}")
    roce = f"{add} u32 match ip protocol 17 0xff match ip dport 4791 0xffff"
    lines.append(f"{roce} match u8 {_ACKNOWLEDGE} 0xff at {_OPCODE_OFFSET} flowid 2:{_ACKS:x}")
    lines.append(f"{roce} hashkey mask 0x00ff0000 at {_PORTS_OFFSET} link 3:")
    return lines
