"""A way in from this machine's loopback to one port on the lab's."""

import asyncio
import os
import socket
import threading
from contextlib import closing, suppress

from isn_lab.testbed.linux import join_namespace


def relay(listener: socket.socket, pid: int, port: int) -> None:
    """Pass connections on to a port in a process's network, for as long as this process lasts."""

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(inner_writer):
                await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))

    async def serve() -> None:
        # A network belongs to a thread, and a socket stays in the one that it was made in.
        join_namespace(namespace)
        await (await asyncio.start_server(join, sock=listener)).serve_forever()

    namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
