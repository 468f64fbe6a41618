"""Copying the flows for a reader, without holding up the event loop."""

import asyncio

from isn_controller.controller import Controller
from isn_controller.flows.view import FlowView


async def read_flows(controller: Controller) -> FlowView:
    slices = []
    for each in controller.copy_flows():
        slices.append(each)
        await asyncio.sleep(0)
    if len(slices) == 1:
        return controller.view(slices)
    return await asyncio.to_thread(controller.view, slices)
