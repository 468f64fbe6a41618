"""The ranks that announce their own flows, on a local socket.

A flow's id is private to its rank's connection, so no rank can touch another's flows, and they all
go when that connection does. Nor may another user's connections be named in an intent.
"""

import asyncio
import json
import logging
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from isn.v1 import agent_pb2, evidence_pb2, flow_pb2
from isn_agent.daemon.convert import build, read_assignment, write_activity
from isn_agent.daemon.owners import Owners, Peer, RocePorts, is_trusted
from isn_agent.daemon.upstream import Upstream
from isn_agent.flows.usage import MAX_BURSTS
from isn_agent.protocol import MAX_LINE_BYTES, VERSION, Message, encode
from isn_common.framing import USUAL_MSS, Framing

log = logging.getLogger(__name__)

MAX_FLOWS_PER_RANK = 16_384
MAX_INTENT_BYTES = 2048
MAX_ID = 200
_KEPT_PORTS, _MAX_RANK_TIMES = 32, 1024


class _Flow(NamedTuple):
    framing: Framing
    dst_port: int
    #: Its own, and the latest that it was steered to, whose data may still be leaving.
    src_ports: list[int]


@dataclass(eq=False)
class _Rank:
    prefix: str
    uid: int
    writer: asyncio.StreamWriter
    flows: dict[str, _Flow] = field(default_factory=dict)
    usage: dict[str, evidence_pb2.Usage] = field(default_factory=dict)
    time: evidence_pb2.RankTime | None = None

    def send(self, message: Message) -> None:
        if self.writer.transport.get_write_buffer_size() > MAX_LINE_BYTES:
            self.writer.transport.abort()  # it has stopped reading
        elif not self.writer.is_closing():
            self.writer.write(encode(message))


class Ranks:
    def __init__(
        self, upstream: Upstream, weight: float | None, overhead: int, roce_ports: RocePorts
    ) -> None:
        self._roce_ports = roce_ports
        self._upstream = upstream
        self._weight = weight
        self._overhead = overhead
        self._ranks: dict[str, _Rank] = {}
        self._numbers = count(1)
        self._nics: list[Message] = []
        self._ports: set[tuple[int, int]] | None = None
        upstream.telemetry_sources.append(self._add_telemetry)

    def ports(self) -> set[tuple[int, int]]:
        """Return the source and destination ports of the ranks' connections."""
        if self._ports is None:
            flows = (flow for rank in self._ranks.values() for flow in rank.flows.values())
            self._ports = {(port, flow.dst_port) for flow in flows for port in flow.src_ports}
        return self._ports

    async def serve(
        self, hello: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        pid, uid = Peer.of(writer)
        rank = _Rank(f"{pid}.{next(self._numbers)}", uid, writer)
        self._ranks[rank.prefix] = rank
        try:
            if hello:
                if (version := _parse(hello).get("version")) != VERSION:
                    raise ValueError(f"this agent speaks version {VERSION}, not {version!r:.20}")
                rank.send({"version": VERSION, "nics": self._nics})
            while line := await reader.readline():
                self._take(rank, _parse(line))
        except (ValueError, RecursionError) as error:
            log.warning("dropping process %d of user %d: %s", pid, uid, error)
            rank.send({"error": str(error)})
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            for flow_id in self._ranks.pop(rank.prefix).flows:
                self._upstream.withdraw(f"{rank.prefix}/{flow_id}")
            self._ports = None
            writer.close()

    def _take(self, rank: _Rank, message: Message) -> None:
        for flow_id in _entries(message, "withdrawn", str):
            if rank.flows.pop(flow_id, None):
                rank.usage.pop(flow_id, None)
                self._ports = None
                self._upstream.withdraw(f"{rank.prefix}/{flow_id}")
        rejections = []
        owners = None if is_trusted(rank.uid) else Owners(rank.uid, self._roce_ports)
        put = partial(self._put, owners)
        for fields in _entries(message, "ranks", dict):
            if (time := build(evidence_pb2.RankTime, fields)).ByteSize() > MAX_INTENT_BYTES:
                raise ValueError(f"an entry of ranks is larger than {MAX_INTENT_BYTES} bytes")
            rank.time = time
        for key, apply in (
            ("intents", put),
            ("activity", self._set_activity),
            ("usage", _set_usage),
        ):
            for fields in _entries(message, key, dict):
                flow_id = fields.pop("id", None)
                try:
                    if not isinstance(flow_id, str) or not 0 < len(flow_id) <= MAX_ID:
                        raise ValueError(f"id must be text of 1 to {MAX_ID} characters")
                    apply(rank, flow_id, fields)
                except (TypeError, ValueError, OverflowError) as error:
                    rejections.append({"id": flow_id, "reason": str(error)[:500]})
        if rejections:
            rank.send({"rejections": rejections})

    def _put(self, owners: Owners | None, rank: _Rank, flow_id: str, fields: Message) -> None:
        if flow_id not in rank.flows and len(rank.flows) >= MAX_FLOWS_PER_RANK:
            raise ValueError(f"a rank may hold {MAX_FLOWS_PER_RANK:,} flows, and this one does")
        mss = fields.pop("mss", USUAL_MSS)
        if not isinstance(mss, int) or not 0 < mss <= 65535:
            raise ValueError(f"mss must be from 1 to 65535, not {mss!r}")
        framing = Framing(mss, self._overhead)
        if "protocol" in fields:
            fields["protocol"] = f"PROTOCOL_{fields['protocol']}".upper()
        intent = build(flow_pb2.Intent, fields)
        intent.id = f"{rank.prefix}/{flow_id}"
        if intent.ByteSize() > MAX_INTENT_BYTES:
            raise ValueError(f"the intent is larger than {MAX_INTENT_BYTES} bytes")
        if owners:
            owners.check(intent)
        if intent.protocol != flow_pb2.PROTOCOL_UDP and not intent.HasField("ack_ratio"):
            intent.ack_ratio = framing.ack_ratio
        if self._weight is not None:
            intent.weight = self._weight
        ports = [intent.src_port, *intent.stripe_ports]
        if (old := rank.flows.get(flow_id)) and old.src_ports[0] == intent.src_port:
            ports = list(dict.fromkeys(ports + old.src_ports))
        rank.flows[flow_id] = _Flow(framing, intent.dst_port, ports)
        self._ports = None
        self._upstream.put(intent)

    def _set_activity(self, rank: _Rank, flow_id: str, fields: Message) -> None:
        if flow := rank.flows.get(flow_id):
            activity = write_activity(f"{rank.prefix}/{flow_id}", fields, flow.framing)
            self._upstream.set_activity(activity)

    def _add_telemetry(self, telemetry: evidence_pb2.Evidence) -> None:
        for rank in self._ranks.values():
            telemetry.flows.extend(rank.usage.values())
            if rank.time and len(telemetry.ranks) < _MAX_RANK_TIMES:
                telemetry.ranks.append(rank.time)

    def relay(self, response: agent_pb2.SessionResponse) -> None:
        """Pass a response on. Every rank hears of it, because it renews their rates."""
        if response.locations:
            self._nics = [
                {"ip": nic.ip, "rail": nic.rail, "place": list(nic.place)}
                for nic in response.locations
            ]
        news: dict[str, Message] = defaultdict(lambda: defaultdict(list))
        for assignment in response.assignments:
            prefix, _, flow_id = assignment.id.partition("/")
            if (rank := self._ranks.get(prefix)) and (flow := rank.flows.get(flow_id)):
                told = read_assignment(flow_id, assignment, flow.framing)
                news[prefix]["assignments"].append(told)
                if new := {s.src_port for s in assignment.stripes}.difference(flow.src_ports):
                    flow.src_ports.extend(new)
                    del flow.src_ports[_KEPT_PORTS:-_KEPT_PORTS]
                    self._ports = None
        for rejection in response.rejections:
            prefix, _, flow_id = rejection.id.partition("/")
            news[prefix]["rejections"].append({"id": flow_id, "reason": rejection.reason})
        for prefix, rank in self._ranks.items():
            if rank.flows:
                rank.send({"lease_seconds": response.lease_seconds, **news[prefix]})


def _set_usage(rank: _Rank, flow_id: str, fields: Message) -> None:
    if flow_id in rank.flows:
        rank.usage[flow_id] = usage = build(evidence_pb2.Usage, fields)
        usage.id = f"{rank.prefix}/{flow_id}"
        if len(usage.spells) > MAX_BURSTS:
            del rank.usage[flow_id]
            raise ValueError(f"a flow may report {MAX_BURSTS} spells")


def _parse(line: bytes) -> Message:
    message = json.loads(line)
    if not isinstance(message, dict):
        raise ValueError("a message must be a JSON object")
    return message


def _entries(message: Message, key: str, kind: type) -> list[Any]:
    entries = message.get(key, [])
    if not isinstance(entries, list) or not all(isinstance(entry, kind) for entry in entries):
        raise ValueError(f"{key} must be a list of {'ids' if kind is str else 'objects'}")
    return entries
