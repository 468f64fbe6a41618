"""Connecting a communicator's ranks, as NCCL does: all of a pattern at once, never blocking."""

import mmap
import time
from collections.abc import Sequence

from isn_lab.nccl.exchange import address_of
from isn_lab.nccl.patterns import Stream
from isn_lab.nccl.transport import HANDLE_BYTES, Transport

#: A busy loop would take the CPU from the other ranks and the agent.
_POLL_SECONDS = 0.04


class Bootstrap:
    """Make it before the ranks fork. A receiver leaves its handle here, in shared memory."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.patterns = list(dict.fromkeys(stream.pattern for stream in streams))
        self._numbers = {stream: number for number, stream in enumerate(streams)}
        self._handles = mmap.mmap(-1, HANDLE_BYTES * len(streams))
        self._published = mmap.mmap(-1, len(streams))

    def connect(self, transport: Transport, rank: int, pattern: str) -> dict[Stream, int]:
        handles = {
            stream: address_of(self._handles) + HANDLE_BYTES * number
            for stream, number in self._numbers.items()
            if stream.pattern == pattern and rank in (stream.sender, stream.receiver)
        }
        listeners = {}
        for stream, handle in handles.items():
            if stream.receiver == rank:
                listeners[stream] = transport.listen(handle)
                self._published[self._numbers[stream]] = 1
        connections: dict[Stream, int] = {}
        while pending := [stream for stream in handles if stream not in connections]:
            time.sleep(_POLL_SECONDS)
            for stream in pending:
                connection = None
                if stream in listeners:
                    connection = transport.accept(listeners[stream])
                elif self._published[self._numbers[stream]]:
                    connection = transport.connect(handles[stream])
                if connection:
                    connections[stream] = connection
        return connections
