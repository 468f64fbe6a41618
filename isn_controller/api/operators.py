"""OperatorService: a read-only view of the controller."""

from typing import Any

from isn.v1 import operator_pb2, operator_pb2_grpc
from isn_controller.api.convert import write_flow
from isn_controller.control.controller import Controller


class OperatorService(operator_pb2_grpc.OperatorServiceServicer):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    async def ListAgents(
        self, request: operator_pb2.ListAgentsRequest, context: Any
    ) -> operator_pb2.ListAgentsResponse:
        by_agent = sorted(self._controller.flows.by_agent.items())
        return operator_pb2.ListAgentsResponse(
            agents=[operator_pb2.Agent(name=name, flows=len(flows)) for name, flows in by_agent]
        )

    async def ListFlows(
        self, request: operator_pb2.ListFlowsRequest, context: Any
    ) -> operator_pb2.ListFlowsResponse:
        flows = sorted(
            (flow for flow in self._controller.flows if flow.assignment),
            key=lambda flow: (flow.intent.job, flow.intent.id, flow.agent),
        )
        fabric = self._controller.fabric
        return operator_pb2.ListFlowsResponse(flows=[write_flow(flow, fabric) for flow in flows])

    async def ListSwitches(
        self, request: operator_pb2.ListSwitchesRequest, context: Any
    ) -> operator_pb2.ListSwitchesResponse:
        return operator_pb2.ListSwitchesResponse(
            switches=[
                operator_pb2.Switch(
                    name=switch.name,
                    dpid=switch.dpid,
                    connected=switch.sync is not None,
                    forwarding=switch.forwarding,
                    pins=len(switch.pins),
                )
                for switch in self._controller.switches.values()
            ]
        )
