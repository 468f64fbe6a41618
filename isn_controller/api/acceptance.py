"""AcceptanceService: who may test the fabric and when, and which agents take part."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

from isn.v1 import acceptance_pb2 as pb
from isn.v1 import acceptance_pb2_grpc, operator_pb2
from isn_controller.api.access import Gate
from isn_controller.api.agents import AgentService
from isn_controller.api.rounds import Attendant, run_round, until
from isn_controller.controller import Controller
from isn_controller.errors import InputError, some
from isn_controller.flows.intents import ALL_JOBS
from isn_controller.routing.health import Cause
from isn_controller.state.assembly import DaemonState
from isn_controller.topology.file import dump_topology

log = logging.getLogger(__name__)

_SUMMONS_SECONDS, _IDLE_SECONDS = 10.0, 300.0
#: A NIC that sends more than this part of its rate is at work.
_BUSY = 0.05
_FORCE = "wait, or give --force"


class AcceptanceService(acceptance_pb2_grpc.AcceptanceServiceServicer):
    def __init__(self, state: DaemonState, gate: Gate, agents: AgentService) -> None:
        self._leadership = state.leadership
        self._admin = state.admin
        self._gate = gate
        self._agents = agents
        #: By NIC, while a test is open.
        self._attendants: dict[int, Attendant] | None = None

    async def Conduct(
        self, requests: AsyncIterator[pb.ConductRequest], context: Any
    ) -> AsyncIterator[pb.ConductResponse]:
        async with self._gate.entered(context) as caller:
            if (first := await _next(requests := aiter(requests))) is None:
                return
            if self._attendants is not None:
                raise InputError("another acceptance test is running; wait for it to end")
            controller = self._leadership.leading()
            attendants = self._attendants = dict[int, Attendant]()
            try:
                self._check_fabric(controller, first.force)
                opening = await self._open(controller, attendants, first.force)
                log.info("%s began an acceptance test", caller.name)
                yield opening
                while (request := await _next(requests)) is not None:
                    self._check_fabric(controller, first.force)
                    found = await run_round(
                        request.round, controller, attendants, self._leadership.wake
                    )
                    self._check_fabric(controller, first.force)
                    yield self._with_links(controller, pb.ConductResponse(measurements=found))
            finally:
                self._attendants = None
                for attendant in attendants.values():
                    attendant.orders.put_nowait(None)

    async def Attend(
        self, requests: AsyncIterator[pb.AttendRequest], context: Any
    ) -> AsyncIterator[pb.AttendResponse]:
        async with self._gate.entered(context) as caller:
            first = await _next(requests := aiter(requests))
            fabric, attendants = self._leadership.leading().fabric, self._attendants
        if first is None or attendants is None:
            return
        own = {
            nic: interface
            for interface in first.machine.interfaces
            if (nic := fabric.nic_at.get(interface.ip)) is not None
            if nic not in attendants and not caller.why_not_from(nic, fabric)
        }
        if not own:
            return
        machine = pb.Machine(interfaces=own.values(), frame_overhead=first.machine.frame_overhead)
        machine.software.update(first.machine.software)
        attendant = Attendant(fabric.nics[min(own)].node, machine)
        attendants |= dict.fromkeys(own, attendant)

        async def listen() -> None:
            async for answer in requests:
                if attendant.answers.empty():
                    attendant.answers.put_nowait(answer)

        listening = asyncio.create_task(listen())
        try:
            while order := await attendant.orders.get():
                yield order
        finally:
            listening.cancel()
            attendant.answers.put_nowait(None)

    def _check_fabric(self, controller: Controller, force: bool) -> None:
        if self._leadership.leading() is not controller:
            raise InputError("the topology was reloaded during the test; start it again")
        if controller.settings.observe:
            raise InputError("the controller only observes, so it cannot hold traffic to paths")
        if ALL_JOBS in self._admin.disabled:
            raise InputError("ISN is disabled for all jobs; `isn enable` ends that")
        if not force and (jobs := sorted(controller.table.jobs.codes)):
            raise InputError(f"the test would disturb these jobs: {some(jobs)}; {_FORCE}")

    async def _open(
        self, controller: Controller, attendants: dict[int, Attendant], force: bool
    ) -> pb.ConductResponse:
        fabric, network = controller.fabric, controller.network
        busy = _busy_nics(controller)
        # Counters take a moment to show that earlier traffic has ended.
        if not force and not await until(lambda: not busy(), 3 * controller.sample_seconds):
            raise InputError(f"the test would disturb traffic from {some(busy())}; {_FORCE}")
        summoned = {fabric.nic_at[ip] for ip in self._agents.summon()}
        await until(
            lambda: summoned <= attendants.keys() and Cause.HELD not in network.health.out.values(),
            _SUMMONS_SECONDS,
        )
        rates = fabric.graph.capacity_bps[fabric.graph.nic_link]
        sending = [
            fabric.nic_names[nic]
            for attendant in dict.fromkeys(attendants.values())
            for interface in attendant.machine.interfaces
            if interface.sending_bps > _BUSY * rates[nic := fabric.nic_at[interface.ip]] > 0
        ]
        if sending and not force:  # routers have no counters for us
            raise InputError(f"the test would disturb traffic from {some(sending)}; {_FORCE}")
        opening = pb.ConductResponse(
            topology=await asyncio.to_thread(dump_topology, fabric.topology),
            topology_name=fabric.topology.name,
            machines=[each.machine for each in dict.fromkeys(attendants.values())],
        )
        return self._with_links(controller, opening)

    def _with_links(
        self, controller: Controller, response: pb.ConductResponse
    ) -> pb.ConductResponse:
        """A drained link may be unplugged, and is no fault then."""
        network, names = controller.network, controller.fabric.port_names
        drained = dict.fromkeys(network.cables_of(self._admin.drained), Cause.DRAINED)
        response.out_of_service.extend(
            operator_pb2.Link(endpoints=names[2 * cable : 2 * cable + 2], state=cause.value)
            for cable, cause in (network.health.out | drained).items()
        )
        response.miswired.update(
            {names[link]: to for link, to in controller.cabling.miswired.items()}
        )
        response.confirmed_cables = len(controller.cabling.confirmed)
        return response


async def _next(requests: AsyncIterator[Any]) -> Any:
    try:
        return await asyncio.wait_for(anext(requests, None), _IDLE_SECONDS)
    except asyncio.TimeoutError:
        raise InputError(f"no request came for {_IDLE_SECONDS:g} s") from None


def _busy_nics(controller: Controller) -> Callable[[], list[str]]:
    fabric, measured_bps = controller.fabric, controller.network.unmanaged.measured_bps
    links, rates = fabric.graph.nic_link, fabric.graph.capacity_bps[fabric.graph.nic_link]
    return lambda: [
        fabric.nic_names[nic]
        for nic in ((links >= 0) & (rates > 0) & (measured_bps[links] > _BUSY * rates)).nonzero()[0]
    ]
