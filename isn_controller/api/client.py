"""Asking a running controller."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import grpc

from isn.v1 import flow_pb2, operator_pb2, operator_pb2_grpc
from isn_controller.errors import InputError, UnavailableError
from isn_controller.fabric.topology import Host, Nic, Topology

TIMEOUT_SECONDS = 30.0
_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)


@contextmanager
def operator(address: str) -> Iterator[operator_pb2_grpc.OperatorServiceStub]:
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address, options) as channel:
        try:
            yield operator_pb2_grpc.OperatorServiceStub(channel)
        except grpc.RpcError as error:
            if error.code() in _REFUSALS:
                raise InputError(error.details()) from None
            raise UnavailableError(
                f"no answer from a controller at {address} ({error.code().name.lower()}); start "
                "`isn controller`, or give its address with --controller or ISN_CONTROLLER"
            ) from None


def list_flows(address: str, jobs: Iterable[str] = ()) -> list[dict[str, Any]]:
    """Return the controller's flows in the form of `isn flows --json`."""
    with operator(address) as stub:
        reply = stub.ListFlows(operator_pb2.ListFlowsRequest(jobs=jobs), timeout=TIMEOUT_SECONDS)
    return [_describe(flow) for flow in reply.flows]


def list_hosts(address: str) -> Topology:
    """Return the controller's topology without switches or links, which is enough to name NICs."""
    with operator(address) as stub:
        reply = stub.ListNics(operator_pb2.ListNicsRequest(), timeout=TIMEOUT_SECONDS)
    by_host = groupby(reply.nics, lambda nic: nic.host)
    hosts = (Host(host, tuple(Nic(nic.name, nic.ip) for nic in nics)) for host, nics in by_host)
    return Topology(reply.topology, (), tuple(hosts), ())


def submit(address: str, intents: list[flow_pb2.Intent]) -> dict[str, int]:
    """Return, by job, how many intents these replace."""
    with operator(address) as stub:
        reply = stub.Submit(operator_pb2.SubmitRequest(intents=intents), timeout=TIMEOUT_SECONDS)
    return dict(reply.replaced)


def withdraw(address: str, job: str) -> int:
    with operator(address) as stub:
        reply = stub.Withdraw(operator_pb2.WithdrawRequest(job=job), timeout=TIMEOUT_SECONDS)
    return int(reply.flows)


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
    }
