"""One round of an acceptance test: checked, put on its paths, and run by the agents."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from isn.v1 import acceptance_pb2 as pb
from isn_controller.api.hop_probes import probe_hop
from isn_controller.controller import Controller
from isn_controller.defaults import MAX_TRANSFERS
from isn_controller.errors import InputError, check_range, some
from isn_controller.flows.held_paths import TestPath
from isn_controller.flows.intents import flow_label
from isn_controller.routing.forwarding import way_back
from isn_controller.routing.next_hops import Links
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT, Protocol

MAX_SECONDS, MAX_PACKETS = 60, 100_000
_MOST_PROBED = 16
_PLACING_SECONDS, _ANSWER_SECONDS = 60.0, 20.0


@dataclass(eq=False)
class Attendant:
    """An agent that takes part. None ends either queue."""

    host: str
    machine: pb.Machine
    orders: asyncio.Queue[pb.AttendResponse | None] = field(default_factory=asyncio.Queue)
    answers: asyncio.Queue[pb.AttendRequest | None] = field(default_factory=asyncio.Queue)


async def until(condition: Callable[[], bool], seconds: float) -> bool:
    clock = asyncio.get_running_loop().time
    end = (began := clock()) + seconds
    while not (holds := condition()) and clock() < end:
        await asyncio.sleep(min(0.01 + (clock() - began) / 10, 0.25))
    return holds


async def run_round(
    round_: pb.Round,
    controller: Controller,
    attendants: Mapping[int, Attendant],
    wake: Callable[[], None],
) -> list[pb.Measurement]:
    """`attendants` are by NIC."""
    _check(round_)
    fabric, clock = controller.fabric, asyncio.get_running_loop().time
    ways = _ways(round_.transfers, fabric, attendants)
    is_rdma = round_.traffic == pb.TRAFFIC_RDMA
    protocol = Protocol.UDP if is_rdma or round_.traffic == pb.TRAFFIC_DATAGRAMS else Protocol.TCP
    port = ROCE_PORT if is_rdma else round_.port
    holds: list[TestPath] = []
    probing: list[asyncio.Task[None]] = []

    def hold(ends: tuple[int, int], links: Links, protocol: Protocol, port: int) -> TestPath:
        holds.append(controller.test_paths.hold(ends, links, protocol, port, clock()))
        return holds[-1]

    try:
        if round_.HasField("traffic_class"):
            controller.learning.hops.tested_class = round_.traffic_class
        paths = [hold(*way, protocol, port) for way in ways]
        # A queue pair's ACKs have a port of their own.
        acks = [
            hold(ends[::-1], way_back(links), protocol, port) for ends, links in ways if is_rdma
        ]
        hops = [
            (place, links[:length], hold(ends, links, Protocol.UDP, round_.port))
            for place, (ends, links) in enumerate(ways if round_.probes_hops else ())
            for length in range(2, len(links))
        ]
        wake()
        await until(lambda: all(p.hold.is_held or p.hold.why_lost for p in holds), _PLACING_SECONDS)
        found = [pb.Measurement(token=secrets.token_bytes(16)) for _ in paths]
        parts: dict[Attendant, list[pb.Transfer]] = defaultdict(list)
        for place, (path, transfer) in enumerate(zip(paths, round_.transfers, strict=True)):
            if not path.hold.is_held:
                continue
            src, dst = path.header[:2]
            transfer.src = fabric.addresses[src]
            transfer.dst = fabric.addresses[dst]
            transfer.token = found[place].token
            transfer.src_port = path.src_port
            if is_rdma:
                transfer.flow_label = flow_label(path.src_port)
                if acks[place].hold.is_held:
                    transfer.ack_flow_label = flow_label(acks[place].src_port)
                transfer.traffic_class = controller.learning.hops.traffic(path.header)
                transfer.meeting_port = round_.port + len(parts[attendants[dst]])
                transfer.path_bps = fabric.graph.capacity_bps[list(ways[place][1])].min()
            for attendant in {attendants[src], attendants[dst]}:
                parts[attendant].append(transfer)
        for place, way, held in hops:
            if held.hold.is_held:
                counts = found[place].hops.add(port=fabric.port_names[way[-1]])
                probing.append(asyncio.create_task(probe_hop(controller, held, way, counts, wake)))
        probe_until = clock() + round_.seconds if probing else 0
        await _run(round_, parts, {each.token: each for each in found})
        await asyncio.sleep(probe_until - clock())
        for path, transfer, each in zip(paths, round_.transfers, found, strict=True):
            each.unplaced = _why_astray(path, transfer)
        return found
    finally:
        for task in probing:
            task.cancel()
        controller.test_paths.release()
        controller.learning.hops.tested_class = None
        wake()


def _why_astray(path: TestPath, transfer: pb.Transfer) -> str:
    """Return why a transfer may not have kept to its path from start to end."""
    if path.hold.is_held and path.src_port == transfer.src_port:
        return ""
    return path.hold.why_lost or (
        "its path changed" if transfer.token else "no switch confirmed it"
    )


def _check(round_: pb.Round) -> None:
    check_range("traffic", round_.traffic, pb.TRAFFIC_DATAGRAMS, pb.TRAFFIC_RDMA)
    check_range("seconds", round_.seconds, 0.1, MAX_SECONDS)
    check_range("port", round_.port, 1024, 65535)
    check_range("traffic_class", round_.traffic_class, 0, 255)
    check_range("packets", round_.packets, 1, MAX_PACKETS)
    check_range("the number of sizes", len(round_.sizes), 0, 16)
    most = _MOST_PROBED if round_.probes_hops else MAX_TRANSFERS
    check_range("the number of transfers", len(round_.transfers), 0, most)
    for size in round_.sizes:
        check_range("size", size, 68, 65535)
    for transfer in round_.transfers:
        least = 1000 if round_.traffic == pb.TRAFFIC_DATAGRAMS else 0
        check_range("payload_bps", transfer.payload_bps, least, 1e15)
        if round_.traffic == pb.TRAFFIC_RING:
            check_range("ranks", transfer.ranks, 2, 1024)
            check_range("rank", transfer.rank, 0, transfer.ranks - 1)
            check_range("ring_bytes", transfer.ring_bytes, 1, 1e15)
        transfer.token, transfer.src_port = b"", 0


def _ways(
    transfers: Iterable[pb.Transfer], fabric: Fabric, attendants: Mapping[int, Attendant]
) -> list[tuple[tuple[int, int], Links]]:
    """Return each transfer's NICs and links. Nothing else can be named as an end."""
    graph, link_at = fabric.graph, fabric.link_from
    nic_of, ways = {int(graph.nic_link[nic]): nic for nic in attendants}, []
    for transfer in transfers:
        path = tuple(link_at.get(name, -1) for name in transfer.path)
        joined = len(set(path) - {-1}) == len(path) > 1 and all(
            graph.head[a] == graph.head[b ^ 1] >= 0 for a, b in pairwise(path)
        )
        if not joined or path[0] not in nic_of or path[-1] ^ 1 not in nic_of:
            raise InputError(
                f"{' '.join(transfer.path)!r:.300} is not a path between two hosts with agents"
            )
        ways.append(((nic_of[path[0]], nic_of[path[-1] ^ 1]), path))
    return ways


async def _run(
    round_: pb.Round,
    parts: Mapping[Attendant, list[pb.Transfer]],
    found: Mapping[bytes, pb.Measurement],
) -> None:
    common = {key.name: value for key, value in round_.ListFields() if key.name != "transfers"}
    for attendant, transfers in parts.items():
        own = pb.Round(transfers=transfers, **common)
        attendant.orders.put_nowait(pb.AttendResponse(step=pb.STEP_LISTEN, round=own))
    await _answers(parts, _ANSWER_SECONDS)
    for step in (pb.STEP_SEND, pb.STEP_COLLECT):
        for attendant in parts:
            attendant.orders.put_nowait(pb.AttendResponse(step=step))
        # Datagrams leave one by one, and a timer is seldom quicker than a millisecond.
        answers = await _answers(parts, 4 * round_.seconds + round_.packets / 500 + _ANSWER_SECONDS)
    for answer in answers:
        for each in answer.measurements:
            if each.token in found:
                found[each.token].MergeFrom(each)


async def _answers(attendants: Iterable[Attendant], seconds: float) -> list[pb.AttendRequest]:
    await until(lambda: not any(each.answers.empty() for each in attendants), seconds)
    answers = {
        each: None if each.answers.empty() else each.answers.get_nowait() for each in attendants
    }
    if lost := [each.host for each, answer in answers.items() if answer is None]:
        raise InputError(f"the agents of these hosts stopped answering: {some(lost)}")
    for attendant, answer in answers.items():
        if answer and answer.error:
            cure = "; try another --port" if "cannot listen" in answer.error else ""
            raise InputError(f"{attendant.host} {answer.error:.200}{cure}")
    return [answer for answer in answers.values() if answer]
