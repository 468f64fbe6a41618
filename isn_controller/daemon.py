"""The controller as a process: one event loop, which owns the state and drives both edges."""

import asyncio
import logging
import signal
import socket
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from isn.v1 import agent_pb2_grpc, operator_pb2_grpc
from isn_controller.api.agents import AgentService
from isn_controller.api.operators import OperatorService
from isn_controller.control.controller import Controller
from isn_controller.control.warmup import compile_allocator
from isn_controller.errors import InputError
from isn_controller.openflow.server import OpenFlowServer

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 16 << 20
_TICK_SECONDS, _PROBING_TICK_SECONDS = 0.25, 0.02
_SERVICES = ("isn.v1.AgentService", "isn.v1.OperatorService")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise InputError(f"{text!r} is not an address; write it like 127.0.0.1:6653")
        return cls(host.strip("[]") or "127.0.0.1", int(port))


def _listen(address: Address, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}; change {flag}") from None


def run(controller: Controller, listen: Address, openflow: Address) -> None:
    """Serve until SIGINT or SIGTERM. The switches keep their rules."""
    _listen(listen, "--listen").close()  # fails now, not after compiling
    switch_listener = _listen(openflow, "--openflow")
    log.info("preparing the allocator; the first start after installing takes half a minute")
    compile_allocator()
    asyncio.run(_serve(controller, listen, switch_listener))


async def _serve(controller: Controller, listen: Address, switch_listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    agents = AgentService(controller, woken.set)
    switches = OpenFlowServer(controller, woken.set)

    options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES), ("grpc.so_reuseport", 0)]
    server = grpc.aio.server(options=options)
    agent_pb2_grpc.add_AgentServiceServicer_to_server(agents, server)
    operator_pb2_grpc.add_OperatorServiceServicer_to_server(
        OperatorService(controller, woken.set), server
    )
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for service in _SERVICES:
        await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    listed = (*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(listed, server)
    try:
        listen = listen._replace(port=server.add_insecure_port(str(listen)))
    except RuntimeError:
        raise InputError(f"cannot listen on {listen}; change --listen") from None

    async def decide() -> None:
        while True:
            probing = controller.steering.busy
            tick = loop.call_later(_PROBING_TICK_SECONDS if probing else _TICK_SECONDS, woken.set)
            await woken.wait()
            woken.clear()
            tick.cancel()
            began = loop.time()
            changes = controller.step(began)
            for dpid, batch in changes.batches.items():
                switches.send(dpid, batch)
            agents.publish(changes.flows)
            switches.send_probes(probe for probe in changes.probes if not probe.question.ttl)
            agents.send_probes(probe for probe in changes.probes if probe.question.ttl)
            # After a long step, gather events for as long again: one re-plan then serves them all.
            spent = loop.time() - began
            await asyncio.sleep(min(spent, _TICK_SECONDS) if spent > 0.005 else 0)

    deciding = asyncio.create_task(decide())
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, deciding.cancel)
    switches.start(switch_listener)
    await server.start()
    openflow = Address(*switch_listener.getsockname()[:2])
    log.info(
        "serving %s: gRPC on %s, OpenFlow on %s", controller.fabric.topology.name, listen, openflow
    )
    try:
        await deciding
    except asyncio.CancelledError:
        log.info("stopping; the switches keep forwarding")
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(None)
