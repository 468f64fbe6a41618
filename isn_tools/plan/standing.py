"""Flows from a user's file as standing intents."""

from isn.v1 import flow_pb2
from isn_controller.defaults import MAX_FLOWS_PER_AGENT
from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_tools.plan.traffic import Traffic


def intents(traffic: Traffic, fabric: Fabric, job: str | None) -> list[flow_pb2.Intent]:
    """Return an intent for each flow. Ids count from 1, and sort in the file's order."""
    if (count := len(traffic.flows)) > MAX_FLOWS_PER_AGENT:
        raise InputError(f"{count:,} flows; submit up to {MAX_FLOWS_PER_AGENT:,} at a time")
    return [
        flow_pb2.Intent(
            id=str(number).zfill(len(str(count))),
            job=job or flow.job,
            collective=f"{flow.job}/{flow.collective}"[:256] if job else flow.collective,
            src=fabric.addresses[flow.src],
            dst=fabric.addresses[flow.dst],
            protocol=f"PROTOCOL_{flow.protocol.name}",
            src_port=flow.src_port,
            dst_port=flow.dst_port,
            size_bytes=flow.size_bytes,
            weight=flow.weight,
            demand_bps=flow.demand_bps,
        )
        for number, flow in enumerate(traffic.flows, 1)
    ]
