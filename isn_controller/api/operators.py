"""OperatorService: a view of the controller, and standing intents."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import grpc

from isn.v1 import operator_pb2, operator_pb2_grpc
from isn_controller.api.convert import read_intent, write_flow
from isn_controller.control.controller import Controller
from isn_controller.control.flows import STANDING
from isn_controller.control.intents import Intent
from isn_controller.errors import InputError, some, suggestion

_Item = TypeVar("_Item")


async def _in_turns(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """Let agents' leases be renewed during a long request."""
    for count, item in enumerate(items, 1):
        yield item
        if not count % 256:
            await asyncio.sleep(0)


class OperatorService(operator_pb2_grpc.OperatorServiceServicer):
    def __init__(self, controller: Controller, wake: Callable[[], None]) -> None:
        self._controller, self._wake = controller, wake

    async def ListAgents(
        self, request: operator_pb2.ListAgentsRequest, context: Any
    ) -> operator_pb2.ListAgentsResponse:
        by_agent = sorted(self._controller.flows.by_agent.items())
        return operator_pb2.ListAgentsResponse(
            agents=[
                operator_pb2.Agent(name=name, flows=len(flows))
                for name, flows in by_agent
                if not name.startswith(STANDING)
            ]
        )

    async def ListFlows(
        self, request: operator_pb2.ListFlowsRequest, context: Any
    ) -> operator_pb2.ListFlowsResponse:
        jobs = set(request.jobs)
        flows = sorted(
            (
                f
                for f in self._controller.flows
                if f.assignment and (not jobs or f.intent.job in jobs)
            ),
            key=lambda flow: (flow.intent.job, flow.intent.id, flow.agent),
        )
        fabric = self._controller.fabric
        return operator_pb2.ListFlowsResponse(
            flows=[write_flow(flow, fabric) async for flow in _in_turns(flows)]
        )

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
            ],
            probes=self._controller.steering.probes.sent,
        )

    async def ListNics(
        self, request: operator_pb2.ListNicsRequest, context: Any
    ) -> operator_pb2.ListNicsResponse:
        fabric = self._controller.fabric
        nics = [
            operator_pb2.Nic(host=nic.node, name=nic.name, ip=ip)
            for nic, ip in zip(fabric.nics, fabric.addresses, strict=True)
        ]
        return operator_pb2.ListNicsResponse(topology=fabric.topology.name, nics=nics)

    async def Submit(
        self, request: operator_pb2.SubmitRequest, context: Any
    ) -> operator_pb2.SubmitResponse:
        try:
            jobs, flows = await self._by_job(request), self._controller.flows
            replaced = {job: len(flows.by_agent.get(STANDING + job, ())) for job in jobs}
            flows.stand(jobs)
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        self._wake()
        return operator_pb2.SubmitResponse(replaced=replaced)

    async def Withdraw(
        self, request: operator_pb2.WithdrawRequest, context: Any
    ) -> operator_pb2.WithdrawResponse:
        flows = self._controller.flows
        if not (count := len(flows.by_agent.get(STANDING + request.job, ()))):
            jobs = sorted(name[1:] for name in flows.by_agent if name.startswith(STANDING))
            hint = suggestion(request.job, jobs) or f"; these have: {some(jobs)}" * bool(jobs)
            cause = f"job {request.job!r:.300} has no standing intents{hint}"
            await context.abort(grpc.StatusCode.NOT_FOUND, cause)
        flows.stand({request.job: []})
        self._wake()
        return operator_pb2.WithdrawResponse(flows=count)

    async def _by_job(self, request: operator_pb2.SubmitRequest) -> dict[str, list[Intent]]:
        jobs: dict[str, dict[str, Intent]] = {}
        async for message in _in_turns(request.intents):
            try:
                intent = read_intent(message, self._controller.fabric)
                if intent.id in jobs.setdefault(intent.job, {}):
                    raise InputError("its job has another with this id")
            except InputError as error:
                raise InputError(f"intent {message.id!r:.60}: {error}") from None
            hostless = replace(intent, can_pace=False, can_reconnect=False, stripe_ports=())
            jobs[intent.job][intent.id] = hostless
        return {job: list(intents.values()) for job, intents in jobs.items()}
