"""The `isn-agent` command."""

import asyncio
import logging
import secrets
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from isn_agent.agent import Agent
from isn_agent.framing import ETHERNET_OVERHEAD_BYTES
from isn_agent.protocol import DEFAULT_SOCKET, MAX_LINE_BYTES

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _main() -> None:
    """ISN's host agent: it carries ranks' flows to the controller, and their rates back."""


@app.command()
def serve(
    controller: Annotated[
        str, typer.Option(envvar="ISN_CONTROLLER", help="The controller's address.")
    ] = "127.0.0.1:50051",
    path: Annotated[
        Path, typer.Option("--socket", envvar="ISN_AGENT", help="Where ranks connect.")
    ] = Path(DEFAULT_SOCKET),
    weight: Annotated[float | None, typer.Option(help="Sets every flow's weight.")] = None,
    frame_overhead: Annotated[
        int,
        typer.Option(
            envvar="ISN_FRAME_OVERHEAD", min=0, max=1000, help="Wire bytes around each IP packet."
        ),
    ] = ETHERNET_OVERHEAD_BYTES,
) -> None:
    """Serve the ranks on this host until interrupted."""
    if weight is not None and not 1e-6 <= weight <= 1e6:
        raise typer.BadParameter("it must be from 1e-06 to 1e+06", param_hint="--weight")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    try:
        listener = _listen(path)
    except OSError as error:
        cause = error.strerror or error
        print(f"cannot listen at {path}: {cause}; give another path with --socket", file=sys.stderr)
        raise typer.Exit(2) from None
    name = f"{socket.gethostname()}/{secrets.token_hex(4)}"
    try:
        asyncio.run(_serve(Agent(controller, name, weight, frame_overhead), listener))
    finally:
        path.unlink(missing_ok=True)


def _listen(path: Path) -> socket.socket:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise OSError("another agent is serving there")
        path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o666)  # ranks run as any user
    return listener


async def _serve(agent: Agent, listener: socket.socket) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    server = await asyncio.start_unix_server(agent.serve_rank, sock=listener, limit=MAX_LINE_BYTES)
    upstream = asyncio.create_task(agent.upstream.run())
    upstream.add_done_callback(lambda _: stop.set())
    await stop.wait()
    server.close()
    agent.upstream.close()
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(upstream, 1.0)
