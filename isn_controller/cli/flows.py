"""`isn flows`."""

from typing import Annotated, Any

import typer
from rich.table import Table

from isn.v1 import flow_pb2, operator_pb2
from isn_controller.cli.console import JsonOption, out, print_json
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.fabric.units import format_rate


def flows(
    controller: Annotated[
        str, typer.Option(envvar="ISN_CONTROLLER", help="The controller's address.")
    ] = DEFAULT_CONTROLLER,
    as_json: JsonOption = False,
) -> None:
    """List the flows that a running controller holds."""
    from isn_controller.api.client import TIMEOUT_SECONDS, operator

    with operator(controller) as stub:
        reply = stub.ListFlows(operator_pb2.ListFlowsRequest(), timeout=TIMEOUT_SECONDS)
    rows = [_describe(flow) for flow in reply.flows]
    if as_json:
        print_json({"flows": rows})
        return
    if not rows:
        out.print("No flows.")
        return
    table = Table("job", "src", "dst", "state", "rate", "path", box=None)
    for row in rows:
        rate = format_rate(row["rate_bps"]) + (" paced" if row["paced"] else "")
        path = " ".join(row["path"][1:-1]) if row["path"] else row["reason"]
        state = row["state"].replace("_", " ")
        table.add_row(
            row["job"], row["src"], row["dst"], state, "idle" if row["idle"] else rate, path
        )
    out.print(table)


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
        "src_port": intent.src_port or None,
        "dst_port": intent.dst_port or None,
        "path": list(assignment.stripes[0].path) or None,
        "rate_bps": sum(stripe.rate_bps for stripe in assignment.stripes),
        "paced": assignment.paced,
        "idle": flow.activity.idle,
        "mechanism": _word(flow_pb2.Mechanism.Name(assignment.mechanism)),
        "state": _word(flow_pb2.State.Name(assignment.state)),
        "reason": assignment.reason or None,
    }
