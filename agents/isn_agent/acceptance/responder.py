"""The responder: a summoned agent's stream of test steps. Its end stops all test traffic."""

import asyncio
import logging
from typing import Any

import grpc

from isn.v1 import acceptance_pb2 as pb
from isn.v1 import acceptance_pb2_grpc
from isn_agent.acceptance.bench import Bench
from isn_agent.acceptance.machine import describe
from isn_agent.acceptance.perftest import RdmaBench

log = logging.getLogger(__name__)


async def respond(channel: Any, frame_overhead: int) -> None:
    machine = await asyncio.to_thread(describe, frame_overhead)
    devices = {interface.ip: interface.name for interface in machine.interfaces}
    call = acceptance_pb2_grpc.AcceptanceServiceStub(channel).Attend()
    bench: Bench | RdmaBench | None = None

    async def take_step(response: pb.AttendResponse) -> None:
        nonlocal bench
        answer = pb.AttendRequest()
        if response.step == pb.STEP_LISTEN:
            try:
                if response.round.traffic == pb.TRAFFIC_RDMA:
                    bench = RdmaBench(response.round)
                    await asyncio.to_thread(bench.listen)
                else:
                    bench = Bench(response.round, devices)
            except OSError as error:
                answer.error = str(error)
        elif bench and response.step == pb.STEP_SEND:
            await asyncio.to_thread(bench.send)
        elif bench:
            answer.measurements.extend(await asyncio.to_thread(bench.collect))
        await call.write(answer)

    log.info("taking part in an acceptance test")
    step = asyncio.create_task(call.write(pb.AttendRequest(machine=machine)))
    try:
        while (response := await call.read()) is not grpc.aio.EOF:
            await step
            step = asyncio.create_task(take_step(response))
    except grpc.aio.AioRpcError as error:
        log.warning("the acceptance test ended: %s", error.details())
    finally:
        step.cancel()
        call.cancel()
        if bench:
            bench.close()
        await asyncio.gather(step, return_exceptions=True)
