"""Asking a running controller."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from isn.v1 import evidence_pb2, flow_pb2, operator_pb2, operator_pb2_grpc
from isn_common.channels import cause_of, open_channel, split_addresses
from isn_common.tls import Credentials
from isn_controller.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from isn_controller.topology.model import Topology

TIMEOUT_SECONDS = 30.0
#: These take longer the more flows there are.
_LONG_CALLS = ("Explain", "ListFlows", "Submit", "Reload")
_LONG_TIMEOUT_SECONDS = 300.0
_CONNECT_MS = 4000
_USAGE = [
    field.name
    for field in evidence_pb2.Usage.DESCRIPTOR.fields
    if field.name not in ("id", "clock", "spells")
]
_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)


class _NoAnswerError(Exception):
    pass


class _BusyError(_NoAnswerError):
    """A controller is there, and is loading or slow."""


def read_credentials(folder: str | None) -> Credentials | None:
    try:
        return Credentials.read(folder) if folder else None
    except ValueError as error:
        raise InputError(str(error)) from None


class Client:
    def __init__(self, addresses: str, tls: str | None = None) -> None:
        """`addresses` may list several controllers, of which the leader answers."""
        self._addresses, self._tls = split_addresses(addresses), read_credentials(tls)

    def call(self, method: str, **fields: object) -> Any:
        causes = []
        for address in self._addresses:
            try:
                reply = self._call(address, method, fields)
            except _NoAnswerError as error:
                causes.append(error)
            else:
                self._addresses.sort(key=address.__ne__)
                return reply
        raise _unavailable(causes)

    def channel_to_leader(self) -> Any:
        self.call("ListSwitches")
        return open_channel(grpc, self._addresses[0], self._tls, False)

    def call_each(self, method: str) -> dict[str, Any]:
        """Call standbys too. All are tried, even if one fails."""
        replies, causes, refusals = {}, [], []
        for address in self._addresses:
            try:
                replies[address] = self._call(address, method, {})
            except _NoAnswerError as error:
                causes.append(error)
            except InputError as error:
                refusals.append(f"{address} refused: {error}")
        done = f"done at {', '.join(replies)}, but " * bool(replies)
        if refusals:
            raise InputError(done + "\n".join([*refusals, *(f"no answer at {c}" for c in causes)]))
        if causes:
            raise _unavailable(causes, done)
        return replies

    def status(self) -> dict[str, Any]:
        """Return the document of `isn status --json`: the leader's, or failing that a standby's."""
        causes, found = [], []
        for address in self._addresses:
            try:
                found.append({"address": address, **_fields(self._call(address, "GetStatus", {}))})
            except _NoAnswerError as error:
                causes.append(error)
            else:
                if found[-1]["role"] not in ("standby", "loading"):
                    return found[-1]
        if not found:
            raise _unavailable(causes)
        return found[0]

    def explain(self, job: str, seconds: float = 0) -> dict[str, Any]:
        """Return the document of `isn explain --json`."""
        return _fields(self.call("Explain", job=job, seconds=seconds))

    def flows(self, jobs: Iterable[str] = (), **filters: object) -> list[dict[str, Any]]:
        """Return the controller's flows in the form of `isn flows --json`."""
        return [_describe(flow) for flow in self.call("ListFlows", jobs=jobs, **filters).flows]

    def links(self) -> dict[str, Any]:
        """Return the document of `isn links --json`."""
        reply = self.call("ListLinks")
        return {
            "links": [
                {
                    "endpoints": list(link.endpoints),
                    "state": link.state,
                    "rate_bps": link.rate_bps,
                    "measured_bps": list(map(_known, link.measured_bps)),
                    "unmanaged_bps": list(map(_known, link.unmanaged_bps)),
                    "errors_per_second": list(map(_known, link.errors_per_second)),
                    "discards_per_second": list(map(_known, link.discards_per_second)),
                }
                for link in reply.links
            ],
            "drained": list(reply.drained),
            "all_disabled": reply.all_disabled,
            "disabled_jobs": list(reply.disabled_jobs),
            "notes": list(reply.notes),
        }

    def hosts(self) -> "Topology":
        """Return the topology without switches or links, which is enough to name NICs."""
        from isn_controller.topology.model import Host, Nic, Topology  # NumPy is slow to load

        reply = self.call("ListNics")
        hosts = []
        for (name, gpus), own in groupby(reply.nics, lambda nic: (nic.host, nic.host_gpus)):
            nics = tuple(Nic(nic.name, nic.ip, nic.rdma or None, nic.role or None) for nic in own)
            hosts.append(Host(name, nics, {"gpus": gpus} if gpus else {}))
        return Topology(reply.topology, (), tuple(hosts), ())

    def _call(self, address: str, method: str, fields: dict[str, object]) -> Any:
        service = operator_pb2.DESCRIPTOR.services_by_name["OperatorService"]
        try:
            request = GetMessageClass(service.methods_by_name[method].input_type)(**fields)
        except UnicodeError:
            raise InputError("a name holds bytes that are not UTF-8") from None
        timeout = _LONG_TIMEOUT_SECONDS if method in _LONG_CALLS else TIMEOUT_SECONDS
        with open_channel(
            grpc, address, self._tls, len(self._addresses) > 1, _CONNECT_MS
        ) as channel:
            try:
                stub = operator_pb2_grpc.OperatorServiceStub(channel)
                return getattr(stub, method)(request, timeout=timeout)
            except grpc.RpcError as error:
                if error.code() in _REFUSALS:
                    raise InputError(error.details()) from None
                if error.code() is grpc.StatusCode.ABORTED:
                    raise UnavailableError(error.details()) from None
                # A connection that cannot be made fails sooner, and with another code.
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise _BusyError(
                        f"the controller at {address} has not answered in {timeout:g} s; it may be "
                        "busy, and may yet carry out an order"
                    ) from None
                if "is loading" in (error.details() or ""):
                    raise _BusyError(
                        f"the controller at {address} is loading its state; try again in a moment"
                    ) from None
                raise _NoAnswerError(f"{address} ({cause_of(error)})") from None


def _unavailable(causes: list[_NoAnswerError], lead: str = "") -> UnavailableError:
    if busy := [str(cause) for cause in causes if isinstance(cause, _BusyError)]:
        return UnavailableError(lead + "\n".join(busy))
    places = " or ".join(map(str, causes))
    return UnavailableError(
        f"{lead}no answer from a controller at {places}; start `isn controller`, or "
        "give its address with --controller or ISN_CONTROLLER"
    )


def _fields(message: Any) -> dict[str, Any]:
    """Return a message for JSON, with every field there and every number a number."""
    found: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        elif not isinstance(value, str | int | float):
            value = [_fields(each) if field.message_type else each for each in value]
        found[field.name] = value
    return found


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _word(enum_name: str) -> str:
    return enum_name.partition("_")[2].lower()


def _describe(flow: operator_pb2.Flow) -> dict[str, Any]:
    intent, assignment = flow.intent, flow.assignment
    return {
        "job": intent.job,
        "id": intent.id,
        "agent": flow.agent,
        "collective": intent.collective,
        "src": intent.src,
        "dst": intent.dst,
        "protocol": _word(flow_pb2.Protocol.Name(intent.protocol)),
        "src_port": assignment.stripes[0].src_port or None,
        "flow_label": assignment.stripes[0].flow_label or None,
        "dst_port": intent.dst_port or None,
        "path": list(assignment.stripes[0].path) or None,
        "rate_bps": sum(stripe.rate_bps for stripe in assignment.stripes),
        "stripes": [
            {"path": list(s.path), "src_port": s.src_port, "share": s.share, "rate_bps": s.rate_bps}
            for s in assignment.stripes
            if len(assignment.stripes) > 1
        ],
        "paced": assignment.paced,
        "idle": flow.activity.idle,
        "mechanism": _word(flow_pb2.Mechanism.Name(assignment.mechanism)),
        "state": _word(flow_pb2.State.Name(assignment.state)),
        "reason": assignment.reason or None,
        "sent_bps": flow.sent_bps if flow.HasField("sent_bps") else None,
        "usage": {key: getattr(flow.usage, key) for key in _USAGE}
        if flow.HasField("usage")
        else None,
        "queue_pair": _describe_queue_pair(flow) if intent.HasField("queue_pair") else None,
    }


def _describe_queue_pair(flow: operator_pb2.Flow) -> dict[str, Any]:
    sample = flow.sample

    def rate(name: str) -> float | None:
        value = getattr(sample, name)
        return value if sample.HasField(name) and 0 <= value < math.inf else None

    is_sampled = sample.HasField("seconds_since_sample")
    return {
        "number": flow.intent.queue_pair.number,
        "peer_number": flow.intent.queue_pair.peer_number,
        "path_mtu": sample.path_mtu or None,
        "sent_pps": rate("sent_pps"),
        "received_pps": rate("received_pps"),
        "failed": sample.HasField("seconds_since_failed") if is_sampled else None,
    }
