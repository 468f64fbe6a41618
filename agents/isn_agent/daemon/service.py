"""The agent as a process: ranks, queue pairs, TCP connections and probes, on one stream."""

import asyncio
import logging
import secrets
import socket
from contextlib import suppress
from typing import NamedTuple

from isn.v1 import agent_pb2
from isn_agent.acceptance.responder import respond
from isn_agent.daemon import sidecar
from isn_agent.daemon.host_report import HostReporter
from isn_agent.daemon.prober import Prober
from isn_agent.daemon.ranks import Ranks
from isn_agent.daemon.upstream import Upstream
from isn_agent.daemon.verbs import Verbs
from isn_agent.lldp.announcer import Announcer
from isn_agent.protocol import MAX_LINE_BYTES
from isn_agent.rdma.messages import HELLO
from isn_agent.settings import Enforce
from isn_common.descriptors import allow_more_descriptors
from isn_common.tls import Credentials

log = logging.getLogger(__name__)


class Settings(NamedTuple):
    controller: str
    tls: Credentials | None
    weight: float | None
    frame_overhead: int
    enforce: Enforce
    lldp: bool = False
    responds_to_tests: bool = False
    reports_host: bool = False


def _announcer() -> Announcer | None:
    try:
        return Announcer()
    except OSError as error:
        log.info("not announcing NICs by LLDP, which takes CAP_NET_RAW: %s", error.strerror)
        return None


async def serve(
    settings: Settings,
    listeners: list[socket.socket],
    discovery: sidecar.Options | None,
    stop: asyncio.Event,
) -> None:
    """Run until `stop` is set; then lift all caps, and withdraw all flows."""

    def on_response(response: agent_pb2.SessionResponse) -> None:
        for probe in response.probes:
            prober.send(probe)
        if watcher:  # first, so that a rank never takes the sidecar's cap for its socket's own
            watcher.take(response)
        ranks.relay(response)
        verbs.take(response)
        if announcer and response.locations:
            announcer.take_fabric_addresses(nic.ip for nic in response.locations)
        if response.summoned and settings.responds_to_tests:
            while responding:
                responding.pop().cancel()
            responding.append(
                asyncio.create_task(respond(upstream.channel, settings.frame_overhead))
            )

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            hello = await reader.readline()
        except (OSError, ValueError, asyncio.CancelledError):
            writer.close()
            return
        if hello == HELLO:
            await verbs.serve(reader, writer)
        else:
            await ranks.serve(hello, reader, writer)

    async def watch() -> None:
        try:
            if watcher:
                await watcher.run()
        except Exception:
            stop.set()
            raise

    allow_more_descriptors()
    responding: list[asyncio.Task[None]] = []
    name = f"{socket.gethostname()}/{secrets.token_hex(4)}"
    upstream = Upstream(settings.controller, settings.tls, name, on_response)
    upstream.host_reporter = HostReporter() if settings.reports_host else None
    prober = Prober(upstream.report_probe)
    announcer = _announcer() if settings.lldp else None
    framing = settings.weight, settings.frame_overhead
    verbs = Verbs(upstream, settings.weight, settings.enforce)
    ranks = Ranks(upstream, *framing, verbs.ports_of_others)
    watcher = sidecar.Sidecar(upstream, discovery, ranks.ports, *framing) if discovery else None

    servers = [
        await asyncio.start_unix_server(greet, sock=listener, limit=MAX_LINE_BYTES)
        for listener in listeners
    ]
    sampling = asyncio.create_task(verbs.sampler.run())
    streaming = asyncio.create_task(upstream.run())
    streaming.add_done_callback(lambda _: stop.set())
    watching = asyncio.create_task(watch())
    announcing = asyncio.create_task(announcer.run()) if announcer else None
    await stop.wait()
    if announcing:
        announcing.cancel()
    for server in servers:
        server.close()
    watcher = None
    watching.cancel()
    sampling.cancel()
    upstream.close(last_telemetry=await verbs.finish())
    with suppress(asyncio.CancelledError):
        await watching
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(streaming, 1.0)
