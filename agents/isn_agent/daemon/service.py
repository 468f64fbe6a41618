"""The agent as a process: ranks, discovered connections and probes, on one stream."""

import asyncio
import logging
import secrets
import socket
from contextlib import suppress
from typing import NamedTuple

from isn.v1 import agent_pb2
from isn_agent.acceptance.responder import respond
from isn_agent.daemon import sidecar
from isn_agent.daemon.prober import Prober
from isn_agent.daemon.ranks import Ranks
from isn_agent.daemon.upstream import Upstream
from isn_agent.lldp.announcer import Announcer
from isn_agent.protocol import MAX_LINE_BYTES
from isn_common.descriptors import allow_more_descriptors
from isn_common.tls import Credentials

log = logging.getLogger(__name__)


class Settings(NamedTuple):
    controller: str
    tls: Credentials | None
    weight: float | None
    frame_overhead: int
    lldp: bool = False
    responds_to_tests: bool = False


def _announcer() -> Announcer | None:
    try:
        return Announcer()
    except OSError as error:
        log.info("not announcing NICs by LLDP, which takes CAP_NET_RAW: %s", error.strerror)
        return None


async def serve(
    settings: Settings,
    listener: socket.socket,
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
        if announcer and response.locations:
            announcer.take_fabric_addresses(nic.ip for nic in response.locations)
        if response.summoned and settings.responds_to_tests:
            while responding:
                responding.pop().cancel()
            responding.append(
                asyncio.create_task(respond(upstream.channel, settings.frame_overhead))
            )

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
    prober = Prober(upstream.report_probe)
    announcer = _announcer() if settings.lldp else None
    framing = settings.weight, settings.frame_overhead
    ranks = Ranks(upstream, *framing)
    watcher = sidecar.Sidecar(upstream, discovery, ranks.ports, *framing) if discovery else None

    server = await asyncio.start_unix_server(ranks.serve, sock=listener, limit=MAX_LINE_BYTES)
    streaming = asyncio.create_task(upstream.run())
    streaming.add_done_callback(lambda _: stop.set())
    watching = asyncio.create_task(watch())
    announcing = asyncio.create_task(announcer.run()) if announcer else None
    await stop.wait()
    if announcing:
        announcing.cancel()
    server.close()
    watcher = None
    watching.cancel()
    upstream.close()
    with suppress(asyncio.CancelledError):
        await watching
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(streaming, 1.0)
