"""The cabling table of a rail-optimised cluster, in the columns of a NetBox export."""

from collections import Counter

#: Of each host, in the order of its GPUs.
RAIL_NICS = tuple(f"enp{bus}s0np0" for bus in (24, 64, 79, 94, 154, 192, 206, 220))
FRONT_END_NIC = "enp41s0f0np0"
HOSTS_A_LEAF = 32
HOSTS_A_POD = 128
SPINES_A_POD = 32
CORES_A_PLANE = 8


def rail_cabling_csv(hosts):
    """Return a table for hosts gpu0001 onwards, each with 8 rails and a front-end NIC.

    No tier is oversubscribed. Past 128 hosts there are cores; 2,048 hosts take 51,328 rows.
    No name tells the front end from the rails.
    """
    rows = ["ID,Label,Device A,Termination A,Device B,Termination B,Status,Type,Speed"]
    used = Counter()

    def port(switch):
        used[switch] += 1
        return f"{switch},Ethernet{8 * (used[switch] - 1)}"

    def cable(a, b, rate="400G"):
        rows.append(f"{len(rows)},C{len(rows):06},{a},{b},Connected,Single-mode Fiber,{rate}")

    for host in range(hosts):
        unit = host // HOSTS_A_LEAF
        for rail, nic in enumerate(RAIL_NICS):
            cable(f"gpu{host + 1:04},{nic}", port(f"su{unit + 1}-leaf{rail + 1}"))
        cable(f"gpu{host + 1:04},{FRONT_END_NIC}", port(f"tor{unit + 1}"), "200G")
    for first in range(0, hosts, HOSTS_A_LEAF):
        unit = first // HOSTS_A_LEAF + 1
        pod = first // HOSTS_A_POD + 1
        for rail in range(len(RAIL_NICS)):
            for spine in range(SPINES_A_POD):
                cable(port(f"su{unit}-leaf{rail + 1}"), port(f"pod{pod}-spine{spine + 1}"))
        for upper in ("agg1", "agg2"):
            cable(port(f"tor{unit}"), port(upper))
    pods = -(-hosts // HOSTS_A_POD)
    for pod in range(1, pods + 1 if pods > 1 else 0):
        for spine in range(1, SPINES_A_POD + 1):
            for uplink in range(32):
                core = f"plane{spine}-core{uplink % CORES_A_PLANE + 1}"
                cable(port(f"pod{pod}-spine{spine}"), port(core))
    return "\n".join(rows) + "\n"
