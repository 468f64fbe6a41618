"""One rank of a job: its connections, and the messages that it sends and checks.

A message is a window into a block of random bytes that all ranks have. Where the window starts
depends on the connection and on the message's number, so stale or misplaced data shows.
"""

import ctypes
import mmap
import random
import time
from collections import deque
from collections.abc import Sequence

from isn_lab.nccl.patterns import MESSAGE_BYTES, Stream
from isn_lab.nccl.transport import HANDLE_BYTES, Transport

#: On a connection: messages under way, and buffers that the receiver has offered.
_IN_FLIGHT, _SLOTS = 2, 4
#: How many messages a rank of a ring may send ahead of those that it has received.
_RING_LEAD = 4
#: A message lasts 0.2 s or more, and a busy loop would take the CPU from the NICs.
_POLL_SECONDS = 0.02
_BLOCK = random.Random(0).randbytes(2 * MESSAGE_BYTES)


class WrongDataError(Exception):
    pass


def _address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Handles:
    """Stands in for NCCL's bootstrap: memory where a receiver leaves its handle for the sender."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.streams = streams
        self._numbers = {stream: number for number, stream in enumerate(streams)}
        self._handles = mmap.mmap(-1, HANDLE_BYTES * len(streams))
        self._published = mmap.mmap(-1, len(streams))

    def address(self, stream: Stream) -> int:
        return _address(self._handles) + HANDLE_BYTES * self._numbers[stream]

    def publish(self, stream: Stream) -> None:
        self._published[self._numbers[stream]] = 1

    def is_published(self, stream: Stream) -> bool:
        return bool(self._published[self._numbers[stream]])


class _End:
    """Our end of a connection."""

    def __init__(self, transport: Transport, stream: Stream, connection: int, size: int) -> None:
        self.stream = stream
        self.started = 0
        self.finished = 0
        self._transport = transport
        self._connection = connection
        self._requests: deque[int] = deque()
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self._base = _address(self._memory)
        self._region = transport.register(connection, self._base, size)
        self._salt = random.Random(repr(stream)).randrange(MESSAGE_BYTES)

    def _window(self, message: int) -> int:
        return (self._salt + 4099 * message) % MESSAGE_BYTES

    def _finish_one(self) -> bool:
        if not self._requests or not self._transport.is_done(self._requests[0]):
            return False
        self._requests.popleft()
        self.finished += 1
        return True

    def _note_started(self, request: int) -> None:
        self._requests.append(request)
        self.started += 1


class Sender(_End):
    def __init__(self, transport: Transport, stream: Stream, connection: int) -> None:
        super().__init__(transport, stream, connection, len(_BLOCK))
        self._memory[:] = _BLOCK

    def progress(self, goal: int) -> None:
        while self._finish_one():
            pass
        while self.started < min(goal, self.finished + _IN_FLIGHT):
            address = self._base + self._window(self.started)
            request = self._transport.send(self._connection, self._region, address, MESSAGE_BYTES)
            if request is None:  # the receiver has not offered a buffer yet
                return
            self._note_started(request)


class Receiver(_End):
    def __init__(self, transport: Transport, stream: Stream, connection: int) -> None:
        super().__init__(transport, stream, connection, _SLOTS * MESSAGE_BYTES)

    def progress(self, goal: int) -> None:
        while self._finish_one():
            self._check(self.finished - 1)
        while self.started < min(goal, self.finished + _SLOTS):
            address = self._base + self._slot(self.started)
            request = self._transport.receive(
                self._connection, self._region, address, MESSAGE_BYTES
            )
            if request is None:
                return
            self._note_started(request)

    def _slot(self, message: int) -> int:
        return message % _SLOTS * MESSAGE_BYTES

    def _check(self, message: int) -> None:
        slot = self._slot(message)
        if not _BLOCK.startswith(self._memory[slot : slot + MESSAGE_BYTES], self._window(message)):
            raise WrongDataError(
                f"{self.stream.pattern} message {message} from rank {self.stream.sender} is wrong"
            )


class Rank:
    def __init__(self, transport: Transport, handles: Handles, number: int) -> None:
        self._transport = transport
        self._handles = handles
        self._number = number
        self._senders: dict[str, list[Sender]] = {}
        self._receivers: dict[str, list[Receiver]] = {}

    def connect(self, pattern: str) -> None:
        """Make all of a pattern's connections at once, advancing each in turn."""
        transport, handles = self._transport, self._handles
        senders = self._senders[pattern] = []
        receivers = self._receivers[pattern] = []
        streams = [stream for stream in handles.streams if stream.pattern == pattern]
        pending = [stream for stream in streams if self._number in (stream.sender, stream.receiver)]
        listeners = {}
        for stream in pending:
            if stream.receiver == self._number:
                listeners[stream] = transport.listen(handles.address(stream))
                handles.publish(stream)
        while pending:
            for stream in list(pending):
                connection = None
                if stream in listeners:
                    if connection := transport.accept(listeners[stream]):
                        receivers.append(Receiver(transport, stream, connection))
                elif handles.is_published(stream) and (
                    connection := transport.connect(handles.address(stream))
                ):
                    senders.append(Sender(transport, stream, connection))
                if connection:
                    pending.remove(stream)
            time.sleep(_POLL_SECONDS)

    def exchange(self, pattern: str, messages: int) -> None:
        """Move this many more messages over each of a pattern's connections."""
        senders, receivers = self._senders[pattern], self._receivers[pattern]
        ends = [*senders, *receivers]
        goal = ends[0].finished + messages
        while True:
            for receiver in receivers:
                receiver.progress(goal)
            sendable = goal
            if pattern == "ring":  # it passes on what it receives, so one slow hop slows all
                sendable = min(goal, receivers[0].finished + _RING_LEAD)
            for sender in senders:
                sender.progress(sendable)
            if all(end.finished == goal for end in ends):
                return
            time.sleep(_POLL_SECONDS)
