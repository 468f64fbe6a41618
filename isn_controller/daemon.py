"""The controller as a process: one event loop, which owns the state and drives the edges."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from isn_common.descriptors import allow_more_descriptors
from isn_common.tls import Credentials
from isn_controller.addresses import Address
from isn_controller.api.server import ApiServer
from isn_controller.controller import Controller, Settings
from isn_controller.errors import InputError
from isn_controller.southbound.openflow.driver import OpenFlowDriver, OpenFlowSettings
from isn_controller.southbound.openflow.server import OpenFlowServer
from isn_controller.southbound.snmp.credentials import SnmpCredentials
from isn_controller.southbound.snmp.driver import SnmpDriver
from isn_controller.southbound.snmp.polling import Poller
from isn_controller.state import checkpoint
from isn_controller.state.assembly import DaemonState
from isn_controller.state.interface import Store
from isn_controller.stepper import Stepper
from isn_controller.topology.fabric import Fabric
from isn_controller.warmup import compile_allocator, share_freed_memory

log = logging.getLogger(__name__)

#: How long to wait for a role before serving as a standby, as when etcd is down.
_ELECTION_SECONDS = 3.0
#: After each system call the event loop waits this long for the interpreter, if a thread has it.
#: Python's own 5 ms add up to tenths of a second.
_SWITCH_SECONDS = 0.0003


class Setup(NamedTuple):
    #: Where the topology is reloaded from.
    source: str
    fabric: Fabric
    settings: Settings
    openflow: OpenFlowSettings
    store: Store
    #: With these, routers that have a management address are read.
    snmp: SnmpCredentials | None = None
    snmp_interval: float | None = None


class Edges(NamedTuple):
    listen: Address
    switch_listener: socket.socket
    tls: Credentials | None
    switch_timeout: float
    http_listener: socket.socket | None = None
    http_tls: Credentials | None = None


def run(setup: Setup, edges: Edges) -> None:
    """Serve until SIGINT or SIGTERM. The switches keep their rules."""
    allow_more_descriptors()
    sys.setswitchinterval(_SWITCH_SECONDS)
    share_freed_memory()
    asyncio.run(_serve(setup, edges))


async def _serve(setup: Setup, edges: Edges) -> None:
    stepper = Stepper()
    make_driver = partial(OpenFlowDriver, setup.openflow)

    make_reader = partial(SnmpDriver, setup.snmp_interval) if setup.snmp else None
    poller = Poller(setup.snmp, stepper.wake) if setup.snmp else None

    def make_controller(fabric: Fabric) -> Controller:
        return Controller(fabric, setup.settings, make_driver, stepper.threads, make_reader)

    state = DaemonState(
        setup.source, setup.fabric, setup.settings, setup.store, make_controller, stepper.wake
    )
    leadership = state.leadership
    api = ApiServer(state, edges.listen, edges.tls, stepper.wake_soon)
    switches = OpenFlowServer(edges.switch_timeout, stepper.wake, leadership.depose)

    def serve_switches() -> None:
        driver = leadership.controller and leadership.controller.driver
        assert driver is None or isinstance(driver, OpenFlowDriver)
        switches.serve(driver, leadership.fabric.topology, leadership.generation)
        reader = leadership.controller and leadership.controller.reader
        assert reader is None or isinstance(reader, SnmpDriver)
        if poller:
            poller.serve(reader)

    leadership.on_change.append(serve_switches)
    serve_switches()
    web = None
    if edges.http_listener:
        from isn_controller.web.server import WebServer  # takes a third of a second to load

        web = WebServer(state, api.diagnosis, edges.http_listener, edges.http_tls)
        await web.start()
    stop, hung_up, compiled = asyncio.Event(), asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    for number, event in ((signal.SIGINT, stop), (signal.SIGTERM, stop), (signal.SIGHUP, hung_up)):
        loop.add_signal_handler(number, event.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    await api.start()  # until there is a controller, it says that it is loading

    async def follow_election() -> None:
        log.info("preparing the allocator; the first start after installing takes half a minute")
        await asyncio.wrap_future(stepper.threads.submit(compile_allocator))
        gc.freeze()
        compiled.set()
        everywhere = api.address.host in ("0.0.0.0", "::")
        known_as = api.address._replace(host=socket.gethostname()) if everywhere else api.address
        await state.follow_election(str(known_as))

    async def serve() -> None:
        await compiled.wait()
        loop.call_later(_ELECTION_SECONDS, leadership.stand_by_if_undecided)
        await leadership.loaded.wait()
        switches.start(edges.switch_listener, edges.tls and edges.tls.context(server=True))
        openflow = Address(*edges.switch_listener.getsockname()[:2])
        doing = "observing" if setup.settings.observe else "serving"
        name = leadership.fabric.topology.name
        log.info("%s %s: gRPC on %s, OpenFlow on %s", doing, name, api.address, openflow)
        while await hung_up.wait():
            hung_up.clear()
            with suppress(InputError):  # it has been logged
                await state.loader.reload()

    stepping = stepper.run(state, switches, api.agents, web.metrics.stepped if web else None)
    tasks = list(map(asyncio.create_task, (follow_election(), serve(), stepping, stop.wait())))
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
        log.info("stopping; the switches keep forwarding")
    finally:
        for task in tasks:
            task.cancel()
        await api.stop()
        if leadership.controller:
            await checkpoint.finish(state.store, leadership.controller)
        await state.store.close()
        if web:
            await web.stop()
