"""Probing each router on a test's path, to tell apart links that every path crosses together."""

import asyncio
from collections.abc import Callable

from isn.v1.acceptance_pb2 import HopProbes
from isn_controller.controller import Controller
from isn_controller.flows.held_paths import TestPath
from isn_controller.routing.next_hops import Links
from isn_controller.steering.probes import NO_ANSWER

_QUEUED_SECONDS = 0.03
#: Of what a router may be asked.
_RATE_SHARE = 0.8


async def probe_hop(
    controller: Controller,
    held: TestPath,
    way: Links,
    found: HopProbes,
    wake: Callable[[], None],
) -> None:
    """Count what befalls probes over the last link of `way`, until cancelled."""
    loop = asyncio.get_running_loop()
    key = controller.tracer.hop(held.header, way[:-1]).key(held.header, held.src_port)
    router = controller.learning.hops.head(way[-1])
    answers: asyncio.Queue[tuple[int | None, str]] = asyncio.Queue()
    sent_at = 0.0

    def sending() -> bool:
        nonlocal sent_at
        sent_at = loop.time()
        return True

    while key.ttl:
        began = loop.time()
        controller.tracer.test_link(
            key, router, sending, lambda *answer: answers.put_nowait(answer)
        )
        wake()
        link, error = await answers.get()
        if link is not None or error == NO_ANSWER:
            found.sent += 1
            found.lost += link is None
        if link is not None and loop.time() - sent_at > _QUEUED_SECONDS:
            found.queued_seconds += loop.time() - sent_at
        await asyncio.sleep(
            began + 1 / (_RATE_SHARE * controller.settings.probe_rate) - loop.time()
        )
