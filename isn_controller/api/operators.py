"""OperatorService: a view of the controller, and orders for it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterable
from typing import Any, TypeVar

from isn.v1 import cabling_pb2, diagnosis_pb2, operator_pb2_grpc
from isn.v1 import operator_pb2 as pb
from isn_controller.api.access import Caller, Gate, LimitError
from isn_controller.api.agents import AgentService
from isn_controller.api.cabling import write_neighbours
from isn_controller.api.convert import read_intent, write_links, write_nics, write_switch
from isn_controller.api.listing import list_flows
from isn_controller.defaults import DEFAULT_EXPLAIN_SECONDS, MAX_EXPLAIN_SECONDS
from isn_controller.diagnosis.checks import fabric_checks
from isn_controller.diagnosis.messages import why_not_drained
from isn_controller.diagnosis.service import Diagnosis
from isn_controller.errors import InputError, check_name, check_range, some
from isn_controller.flows.agents import MAX_FLOWS
from isn_controller.flows.intents import ALL_JOBS, Intent
from isn_controller.state.admin import DeniedError
from isn_controller.state.assembly import DaemonState
from isn_controller.state.leadership import LoadingError, StandbyError

_Item = TypeVar("_Item")
#: GetStatus waits so long for a controller that is loading, and then says that it is.
_STATUS_WAIT_SECONDS = 1.0


async def _in_turns(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """Let agents' leases be renewed during a long request."""
    for count, item in enumerate(items, 1):
        yield item
        if not count % 256:
            await asyncio.sleep(0)


def _now() -> float:
    return asyncio.get_running_loop().time()


class OperatorService(operator_pb2_grpc.OperatorServiceServicer):
    """Orders are shielded: a caller that hangs up must not leave one stored and not in force."""

    def __init__(
        self, state: DaemonState, gate: Gate, agents: AgentService, diagnosis: Diagnosis
    ) -> None:
        self._agents = agents
        self._state = state
        self._leadership = state.leadership
        self._orders = state.admin
        self._gate = gate
        self._diagnosis = diagnosis

    async def GetStatus(
        self, request: diagnosis_pb2.GetStatusRequest, context: Any
    ) -> diagnosis_pb2.GetStatusResponse:
        async with self._gate.entered(context, _STATUS_WAIT_SECONDS):
            try:
                return await asyncio.to_thread((await self._diagnosis.findings()).status)
            except StandbyError as error:
                role = "loading" if isinstance(error, LoadingError) else "standby"
                return diagnosis_pb2.GetStatusResponse(
                    role=role,
                    topology=self._leadership.fabric.topology.name,
                    attention=[diagnosis_pb2.Concern(kind=role, text=str(error))],
                )

    async def Explain(
        self, request: diagnosis_pb2.ExplainRequest, context: Any
    ) -> diagnosis_pb2.ExplainResponse:
        async with self._gate.entered(context):
            check_name("job", request.job)
            seconds = request.seconds or DEFAULT_EXPLAIN_SECONDS
            check_range("seconds", seconds, 2, MAX_EXPLAIN_SECONDS)
            return await self._diagnosis.explain(request.job, seconds)

    async def ListAgents(
        self, request: pb.ListAgentsRequest, context: Any
    ) -> pb.ListAgentsResponse:
        async with self._gate.entered(context):
            agents = self._leadership.leading().agents
        flows = {name: len(agents.rows.get(name, ())) for name in sorted(agents.lease_end)}
        return pb.ListAgentsResponse(agents=[pb.Agent(name=n, flows=f) for n, f in flows.items()])

    async def ListFlows(self, request: pb.ListFlowsRequest, context: Any) -> bytes:
        async with self._gate.entered(context):
            return await list_flows(self._leadership.leading(), request)

    async def ListSwitches(
        self, request: pb.ListSwitchesRequest, context: Any
    ) -> pb.ListSwitchesResponse:
        async with self._gate.entered(context):
            controller = self._leadership.leading()
        pins, statuses = controller.count_pins(), controller.driver.status(_now())
        return pb.ListSwitchesResponse(
            switches=[write_switch(status, controller.fabric, pins) for status in statuses],
            probes=controller.learning.probes.sent,
        )

    async def ListNics(self, request: pb.ListNicsRequest, context: Any) -> pb.ListNicsResponse:
        async with self._gate.entered(context):
            fabric = self._leadership.leading().fabric
        nics = await asyncio.to_thread(write_nics, fabric)
        return pb.ListNicsResponse(topology=fabric.topology.name, nics=nics)

    async def ListLinks(self, request: pb.ListLinksRequest, context: Any) -> pb.ListLinksResponse:
        async with self._gate.entered(context):
            controller = self._leadership.leading()
        network, drained, disabled = controller.network, self._orders.drained, self._orders.disabled
        note = why_not_drained(controller, some(drained))
        return pb.ListLinksResponse(
            links=[link async for link in _in_turns(write_links(network, _now()))],
            drained=drained,
            notes=[note] if drained and note else [],
            all_disabled=ALL_JOBS in disabled,
            disabled_jobs=[job for job in disabled if job != ALL_JOBS],
        )

    async def ListNeighbours(
        self, request: cabling_pb2.ListNeighboursRequest, context: Any
    ) -> cabling_pb2.ListNeighboursResponse:
        async with self._gate.entered(context):
            return write_neighbours(request, self._leadership.leading())

    async def ListHosts(
        self, request: cabling_pb2.ListHostsRequest, context: Any
    ) -> cabling_pb2.ListHostsResponse:
        async with self._gate.entered(context):
            self._leadership.leading()
            return cabling_pb2.ListHostsResponse(hosts=self._agents.hosts())

    async def ListChecks(
        self, request: diagnosis_pb2.ListChecksRequest, context: Any
    ) -> diagnosis_pb2.ListChecksResponse:
        async with self._gate.entered(context):
            checks = fabric_checks(self._leadership.leading(), self._agents.hosts(), _now())
            response = diagnosis_pb2.ListChecksResponse()
            for check in checks:
                response.checks.add(**check._asdict())
                await asyncio.sleep(0)
            response.unix_seconds = time.time()
            return response

    async def Submit(self, request: pb.SubmitRequest, context: Any) -> pb.SubmitResponse:
        async def submit(caller: Caller) -> dict[str, int]:
            return await self._orders.submit(await self._by_job(request, caller), caller.host)

        async with self._gate.entered(context) as caller:
            return pb.SubmitResponse(replaced=await self._carry_out(submit(caller)))

    async def Withdraw(self, request: pb.WithdrawRequest, context: Any) -> pb.WithdrawResponse:
        async with self._gate.entered(context) as caller:
            withdrawing = self._orders.withdraw(request.job, caller.host)
            return pb.WithdrawResponse(flows=await self._carry_out(withdrawing))

    async def Drain(self, request: pb.DrainRequest, context: Any) -> pb.DrainResponse:
        async with self._gate.entered(context):
            controller = self._leadership.leading()
            target = await self._carry_out(self._orders.drain(request.target))
            note = why_not_drained(controller, target)
            return pb.DrainResponse(target=target, note=note)

    async def Undrain(self, request: pb.UndrainRequest, context: Any) -> pb.UndrainResponse:
        async with self._gate.entered(context):
            target = await self._carry_out(self._orders.undrain(request.target))
            return pb.UndrainResponse(target=target)

    async def Disable(self, request: pb.DisableRequest, context: Any) -> pb.DisableResponse:
        async with self._gate.entered(context):
            if request.job != ALL_JOBS:
                check_name("job", request.job)
            self._orders.disable_now(request.job)
            await self._carry_out(self._orders.disable(request.job))
            return pb.DisableResponse(flows=self._count_flows(request.job))

    async def Enable(self, request: pb.EnableRequest, context: Any) -> pb.EnableResponse:
        async with self._gate.entered(context):
            await self._carry_out(self._orders.enable(request.job))
            return pb.EnableResponse(flows=self._count_flows(request.job))

    async def Release(self, request: pb.ReleaseRequest, context: Any) -> pb.ReleaseResponse:
        async with self._gate.entered(context):
            releasing = self._orders.release(request.switches, request.force)
            return pb.ReleaseResponse(switches=await self._carry_out(releasing))

    async def Reclaim(self, request: pb.ReclaimRequest, context: Any) -> pb.ReclaimResponse:
        async with self._gate.entered(context):
            reclaiming = self._orders.reclaim(request.switches)
            return pb.ReclaimResponse(switches=await self._carry_out(reclaiming))

    async def Reload(self, request: pb.ReloadRequest, context: Any) -> pb.ReloadResponse:
        async with self._gate.entered(context):
            notes = await self._state.loader.reload()
        return pb.ReloadResponse(topology=self._leadership.fabric.topology.name, notes=notes)

    async def _carry_out(self, order: Awaitable[_Item]) -> _Item:
        async def alone() -> _Item:
            async with self._orders.lock:
                return await order

        return await asyncio.shield(alone())

    def _count_flows(self, job: str) -> int:
        table = self._leadership.leading().table
        return table.count if job == ALL_JOBS else table.jobs.count(job)

    async def _by_job(self, request: pb.SubmitRequest, caller: Caller) -> dict[str, list[Intent]]:
        if len(request.intents) > MAX_FLOWS:
            raise LimitError(f"the controller may hold {MAX_FLOWS:,} flows")
        fabric = self._leadership.leading().fabric
        jobs: dict[str, dict[str, Intent]] = {}
        async for message in _in_turns(request.intents):
            try:
                intent = read_intent(message, fabric)
                if intent.id in jobs.setdefault(intent.job, {}):
                    raise InputError("its job has another with this id")
            except InputError as error:
                raise InputError(f"intent {message.id!r:.60}: {error}") from None
            if why := caller.why_not_from(intent.header.src, fabric):
                raise DeniedError(why)
            # No host is there to do these.
            intent.can_pace = intent.can_reconnect = False
            intent.stripe_ports = ()
            jobs[intent.job][intent.id] = intent
        return {job: list(intents.values()) for job, intents in jobs.items()}
