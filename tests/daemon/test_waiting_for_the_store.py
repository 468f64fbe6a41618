"""An agent's real stream, with the test in the place of the stepper and the store."""

import asyncio
import time

import grpc
import numpy as np

from isn.v1 import agent_pb2, agent_pb2_grpc, flow_pb2
from isn_controller.addresses import Address
from isn_controller.api.server import ApiServer
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from tests.support.assembled import assembled


async def answer_between_overlapping_writes(api, controller, stream):
    async def move(sequence):
        """Take a step that covers a new request, and whose moves must be stored first."""
        intent = flow_pb2.Intent(id=f"flow{sequence}", job="job", src="h1", dst="h5")
        await stream.write(agent_pb2.SessionRequest(agent="a", sequence=sequence, intents=[intent]))
        while not controller.agents.is_behind("a"):
            await asyncio.sleep(0.01)
        changes = controller.step(time.monotonic())
        moved = np.array([controller.agents.rows["a"][intent.id]])
        return api.agents.take(controller, changes._replace(moved=moved), storing=True)

    first_write_ends = await move(1)
    await move(2)  # this write never ends
    first_write_ends()
    return await stream.read()


def test_a_stream_that_waits_for_one_write_does_not_wait_for_later_ones():
    async def scenario():
        state = assembled(Fabric(load_topology("leaf-spine-8")))
        api = ApiServer(state, Address("127.0.0.1", 0), None, lambda: None)
        await api.start()
        assert await state.loader.lead()
        state.leadership.loaded.set()
        try:
            async with grpc.aio.insecure_channel(str(api.address)) as channel:
                stream = agent_pb2_grpc.AgentServiceStub(channel).Session()
                controller = state.leadership.controller
                return await answer_between_overlapping_writes(api, controller, stream)
        finally:
            await api.stop()
            await state.store.close()

    # Had the stream not waited at all, its first answer would be to the first request.
    assert asyncio.run(asyncio.wait_for(scenario(), 60)).acknowledged == 2
