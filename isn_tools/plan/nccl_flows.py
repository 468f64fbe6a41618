"""The flows of an NCCL log, and an account of each connection that is left out or inferred."""

from collections import Counter
from itertools import cycle, islice
from pathlib import Path

from isn_controller.errors import InputError, counted, some
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT, Protocol
from isn_tools.plan.nccl_join import Connection
from isn_tools.plan.nccl_log import NcclLog, read_logs
from isn_tools.plan.nccl_nics import Devices, Matcher, read_maps
from isn_tools.plan.traffic import Demand, Traffic

USES = ("rings", "trees", "p2p")
_LEFT_OUT = {
    "earlier": "of earlier runs or ended communicators (the last run in the order of the files "
    "counts)",
    "lost": "whose other host the logs do not show (all ranks' logs would, from NCCL 2.16 on)",
    "use": "not chosen by --nccl-use",
    "infiniband": "on InfiniBand, which ISN cannot steer",
    "loop": "from a NIC to itself",
}
_INFERRED = {
    "one_sided": "Connections that only one end logged: {}. The other end's NIC is guessed: "
    "its own on that channel, or else the one of the same number.",
    "use": "Connections whose kind no line states: {}. It is inferred from the order of the "
    "rings and of the lines.",
    "borrowed": "Connections of processes whose device list is missing: {}. They are taken to "
    "have the devices that the other processes list.",
    "fused": "Connections on fused devices that no line names: {}. Each device is guessed to be "
    "two neighbouring ports; log with NCCL_DEBUG_SUBSYS=INIT,ENV,NET to be sure.",
    "place": "Connections on devices that the topology does not name: {}. NCCL's device n is "
    "taken to be a host's n-th GPU NIC; change that with --map.",
    "roce": "RDMA connections whose link layer no line states: {}. They are taken to be RoCE.",
    "inside": "Connections within one host: {}. If hosts share a name, map each by its address, "
    "or like --map NAME/PID=HOST.",
    "split": "Connections on merged or bonded NICs: {}. Each is split evenly, into a flow a port.",
}


def read_nccl(paths: list[Path], fabric: Fabric, maps: list[str], uses: list[str]) -> Traffic:
    if unknown := set(uses) - set(USES):
        raise InputError(f"--nccl-use takes {', '.join(USES)}, not {min(unknown)!r}")
    matcher = Matcher(fabric, read_maps(maps))
    log = read_logs(paths, is_host=matcher.is_host)
    devices = Devices(log.processes)
    alike = Counter(log.connections)
    ends = dict.fromkeys(end for connection in alike for end in connection[:2])
    ports = {end: devices.ports(end) for end in ends}
    layers = {end: {port.link_layer for port in ports[end]} for end in ends}
    left_out = Counter(earlier=log.earlier, lost=log.lost)
    chosen = {}
    for connection, count in alike.items():
        if connection.use not in uses:
            left_out["use"] += count
        elif "IB" in layers[connection.src] or "IB" in layers[connection.dst]:
            left_out["infiniband"] += count
        else:
            chosen[connection] = count
    nics = matcher.match({end: ports[end] for connection in chosen for end in connection[:2]})

    traffic = Traffic(closed_library=True)
    inferred: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    for connection, count in chosen.items():
        src, dst = connection[:2]
        if nics[src] == nics[dst]:
            left_out["loop"] += count
            continue
        roce = "RoCE" in layers[src] or "RoCE" in layers[dst]
        rdma = roce or "IB" in src.plugin or "RDMA" in src.plugin
        flows = _flows(connection, nics[src], nics[dst], rdma)
        for flow in flows * count:
            traffic.add(flow)
        kinds[connection.use] += count
        doubts = {
            "one_sided": connection.one_sided,
            "use": connection.use_inferred,
            "borrowed": src in devices.borrowed or dst in devices.borrowed,
            "fused": src in devices.fused or dst in devices.fused,
            "place": src in matcher.by_place or dst in matcher.by_place,
            "roce": rdma and not roce,
            "inside": fabric.nics[nics[src][0]].node == fabric.nics[nics[dst][0]].node,
            "split": len(flows) > 1,
        }
        for doubt, holds in doubts.items():
            if holds:
                inferred[doubt] += count
    if not traffic.flows:
        raise InputError(f"{some([str(path) for path in paths])}: {_why_none(log, left_out, uses)}")

    traffic.notes += _account(kinds, +left_out, uses)
    traffic.notes += [_INFERRED[doubt].format(f"{n:,}") for doubt, n in inferred.items()]
    traffic.notes += _gaps(log)
    if matcher.unused:
        unused = some(sorted(matcher.unused))
        traffic.notes.append(f"These --map entries match nothing in the log: {unused}.")
    stated = Counter(each.queue_pairs for each in log.processes if each.queue_pairs)
    if stated:
        traffic.queue_pairs = stated.most_common(1)[0][0]
    if len(stated) > 1:
        traffic.notes.append(
            "The processes state different numbers of queue pairs. The most common, "
            f"{traffic.queue_pairs}, is taken for all."
        )
    return traffic


def _flows(connection: Connection, srcs: list[int], dsts: list[int], rdma: bool) -> list[Demand]:
    """NCCL deals a connection's queue pairs out to the ports of both ends, in turn."""
    parts = max(len(srcs), len(dsts))
    protocol, port = (Protocol.UDP, ROCE_PORT) if rdma else (Protocol.TCP, 0)
    return [
        Demand(
            src,
            dst,
            "nccl",
            connection.use,
            weight=1 / parts,
            protocol=protocol,
            dst_port=port,
            protocol_stated=rdma or "Socket" in connection.src.plugin,
        )
        for src, dst in islice(zip(cycle(srcs), cycle(dsts)), parts)
        if src != dst
    ]


def _why_none(log: NcclLog, left_out: Counter[str], uses: list[str]) -> str:
    if left_out["infiniband"]:
        return (
            f"the job runs on InfiniBand ({counted(left_out['infiniband'], 'connection')}), not "
            "RoCE; its subnet manager chooses the paths, and ISN cannot steer them"
        )
    if left_out["loop"]:
        process = log.connections[0].src.process
        return (
            "every connection starts and ends at the same NIC; check --map. If hosts share a "
            f"name, map each by address or process, like --map {process.name}/{process.pid}=HOST"
        )
    if left_out["use"]:
        return f"no connection was made for {' or '.join(uses)}; change --nccl-use"
    if log.lost:
        return "no `[send]` line can be joined to its receiver; give all ranks' logs"
    if log.torn:
        return (
            "no `[send]` or `[receive]` line is whole; each must read like `host:pid:thread [0] "
            "NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0`"
        )
    return (
        "no `[send] via NET` lines in the last run; run the job on two or more hosts with "
        "NCCL_DEBUG=INFO, and keep INIT in any NCCL_DEBUG_SUBSYS"
    )


def _account(kinds: Counter[str], left_out: Counter[str], uses: list[str]) -> list[str]:
    notes = []
    if left_out:
        causes = "; ".join(f"{count:,} {_LEFT_OUT[cause]}" for cause, count in left_out.items())
        notes.append(
            f"Of the log's {kinds.total() + left_out.total():,} connections, the plan has "
            f"{kinds.total():,}. Left out: {causes}."
        )
    if set(uses) != set(USES):
        notes.append(
            "NCCL logs a connection once, so one that rings and trees share counts under the "
            "kind that came first."
        )
    return notes


def _gaps(log: NcclLog) -> list[str]:
    """Say where the logs may hide connections."""
    gaps = []
    if log.torn:
        gaps.append(f"{counted(log.torn, 'line')} of connections (torn, or of CollNet)")
    if log.repeats:
        gaps.append(f"{counted(log.repeats, 'line')} that Ray left out (set RAY_DEDUP_LOGS=0)")
    comms = (comm for process in log.processes for comm in process.comms)
    largest = max(comms, key=lambda comm: comm.size, default=None)
    if largest and (absent := largest.size - len(log.hosts[largest.identity])):
        gaps.append(f"the `Init` lines of {absent:,} of {largest.size:,} ranks")
    if not gaps:
        return []
    return [
        f"Missing from the logs: {'; '.join(gaps)}. A connection needs one end's line to count."
    ]
