"""The controller as a process: one event loop, which owns the state and drives the edges."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from isn_common.descriptors import allow_more_descriptors
from isn_common.tls import Credentials
from isn_controller.addresses import Address
from isn_controller.api.agents import AgentService
from isn_controller.api.server import ApiServer
from isn_controller.errors import InputError
from isn_controller.flows import burst
from isn_controller.southbound.openflow.polling import ROUND_SECONDS
from isn_controller.southbound.openflow.server import OpenFlowServer
from isn_controller.state.leadership import Leadership
from isn_controller.warmup import compile_allocator

log = logging.getLogger(__name__)

_TICK_SECONDS, _PROBING_TICK_SECONDS, _LONG_STEP_SECONDS = ROUND_SECONDS, 0.02, 0.005
_HEAD_START_SECONDS = 0.001
#: How long to wait for a role before serving as a standby, as when etcd is down.
_ELECTION_SECONDS = 3.0


class Edges(NamedTuple):
    listen: Address
    switch_listener: socket.socket
    tls: Credentials | None
    switch_timeout: float
    http_listener: socket.socket | None = None
    http_tls: Credentials | None = None


def run(leadership: Leadership, edges: Edges) -> None:
    """Serve until SIGINT or SIGTERM. The switches keep their rules."""
    allow_more_descriptors()
    log.info("preparing the allocator; the first start after installing takes half a minute")
    compile_allocator()
    gc.freeze()
    asyncio.run(_serve(leadership, edges))


async def _serve(leadership: Leadership, edges: Edges) -> None:
    loop, api = asyncio.get_running_loop(), ApiServer(leadership, edges.listen, edges.tls)
    switches, web = OpenFlowServer(leadership, edges.switch_timeout), None
    if edges.http_listener:
        from isn_controller.web.server import WebServer  # takes a third of a second to load

        await (web := WebServer(leadership, edges.http_listener, edges.http_tls)).start()
    stop, hung_up, stepped = asyncio.Event(), asyncio.Event(), asyncio.Event()
    for number, event in ((signal.SIGINT, stop), (signal.SIGTERM, stop), (signal.SIGHUP, hung_up)):
        loop.add_signal_handler(number, event.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    async def listen() -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(leadership.elected.wait(), _ELECTION_SECONDS)
        switches.start(edges.switch_listener, edges.tls and edges.tls.context(server=True))
        await api.start()
        openflow = Address(*edges.switch_listener.getsockname()[:2])
        doing = "observing" if leadership.settings.observe else "serving"
        name = leadership.fabric.topology.name
        log.info("%s %s: gRPC on %s, OpenFlow on %s", doing, name, api.address, openflow)
        await stop.wait()
        log.info("stopping; the switches keep forwarding")

    everywhere = api.address.host in ("0.0.0.0", "::")
    known_as = api.address._replace(host=socket.gethostname()) if everywhere else api.address
    duties = [leadership.follow_election(str(known_as)), listen(), _reload(leadership, hung_up)]
    duties.append(
        _decide(leadership, switches, api.agents, stepped, web.metrics.stepped if web else None)
    )
    duties.append(_publish(leadership, api.agents, stepped))
    tasks = list(map(asyncio.create_task, duties))
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await api.stop()
        await leadership.store.close()
        if web:
            await web.stop()


async def _decide(
    leadership: Leadership,
    switches: OpenFlowServer,
    agents: AgentService,
    stepped: asyncio.Event,
    timed: Callable[[float, bool], None] | None,
) -> None:
    loop = asyncio.get_running_loop()
    began, arrivals = loop.time(), burst.Burst()
    while True:
        probing = leadership.controller and leadership.controller.steering.busy
        tick = loop.call_later(_PROBING_TICK_SECONDS if probing else _TICK_SECONDS, leadership.wake)
        await leadership.woken.wait()
        leadership.woken.clear()
        tick.cancel()
        last, began = began, loop.time()
        if not (controller := leadership.controller):
            continue
        if began - last > 2 * _TICK_SECONDS:  # agents are not to blame for renewals that lay unread
            controller.flows.prolong(began - last)
        if repairs := controller.repair(began):
            switches.write(controller, repairs)
            time.sleep(_HEAD_START_SECONDS)  # lets the sending threads have the interpreter
        if arrivals.goes_on(0 if repairs else controller.flows.unplanned, began):
            leadership.wake()
            await asyncio.sleep(burst.LOOK_SECONDS)
            continue
        changes = controller.step(began)
        switches.send(controller, changes)
        agents.take(controller, changes)
        leadership.note(controller, changes)
        stepped.set()
        if timed:
            timed(loop.time() - began, changes.replanned)
        if controller.has_work:
            leadership.wake()
        # After a long plan, gather events for as long again: one more then serves them all.
        spent = (loop.time() - began) * changes.replanned
        await asyncio.sleep(min(spent, _TICK_SECONDS) if spent > _LONG_STEP_SECONDS else 0)
        if spent > _TICK_SECONDS:  # hosts hear of a large one before its pins take the core
            await leadership.store.flush()


async def _publish(leadership: Leadership, agents: AgentService, stepped: asyncio.Event) -> None:
    """Tell hosts of their assignments once those are stored. Repairs do not wait for this."""
    while await stepped.wait():
        stepped.clear()
        news = agents.take_news()
        await leadership.store.flush()
        agents.publish(news)


async def _reload(leadership: Leadership, hung_up: asyncio.Event) -> None:
    while await hung_up.wait():
        hung_up.clear()
        with suppress(InputError):  # it has been logged
            await leadership.reload()
