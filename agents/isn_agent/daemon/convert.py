"""Between the controller's messages, with wire rates, and hosts' flows, with payload rates."""

from contextlib import suppress
from typing import Any

from isn.v1 import flow_pb2
from isn_agent.protocol import Message
from isn_common.framing import Framing


def build(kind: type, fields: Message) -> Any:
    """Return a protobuf message, or raise an error that names the field at fault."""
    with suppress(TypeError, ValueError, OverflowError):
        return kind(**fields)
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{name} cannot be {value!r:.60}: {error}") from None
    return message


def write_activity(flow_id: str, fields: Message, framing: Framing) -> flow_pb2.Activity:
    activity: flow_pb2.Activity = build(flow_pb2.Activity, fields)
    activity.id = flow_id
    activity.app_limited_bps /= framing.payload_share
    return activity


def read_assignment(flow_id: str, assignment: flow_pb2.Assignment, framing: Framing) -> Message:
    paced = assignment.paced
    return {
        "id": flow_id,
        "state": flow_pb2.State.Name(assignment.state).removeprefix("STATE_").lower(),
        "mechanism": flow_pb2.Mechanism.Name(assignment.mechanism).partition("_")[2].lower(),
        "reason": assignment.reason,
        "stripes": [
            {
                "path": list(stripe.path),
                "src_port": stripe.src_port,
                "flow_label": stripe.flow_label,
                "share": stripe.share,
                "payload_bps": stripe.rate_bps * framing.payload_share if paced else None,
            }
            for stripe in assignment.stripes
        ],
    }
