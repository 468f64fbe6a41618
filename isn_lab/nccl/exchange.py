"""The Python side of exchange.c: a pattern's buffers, and its turns."""

import ctypes
import mmap
import random
import zlib
from collections.abc import Mapping
from ctypes import byref, c_int, c_int64, c_void_p
from pathlib import Path

from isn_lab.nccl.patterns import MESSAGE_BYTES, Stream
from isn_lab.nccl.transport import Transport, TransportError

#: How many buffers a receiver offers on each connection.
_SLOTS = 4
_WRONG_DATA = -1
_BLOCK = random.Random(0).randbytes(2 * MESSAGE_BYTES)

SOURCE = Path(__file__).with_suffix(".c")
COMPILE = ["gcc", "-O2", "-fno-tree-vectorize", "-Wall", "-Wextra", "-shared", "-fPIC"]
COMPILE += [f"-DMESSAGE_BYTES={MESSAGE_BYTES}", f"-DSLOTS={_SLOTS}"]


class WrongDataError(Exception):
    pass


class _End(ctypes.Structure):
    _fields_ = (
        ("connection", c_void_p),
        ("region", c_void_p),
        ("memory", c_void_p),
        ("receives", c_int64),
        ("salt", c_int64),
        ("started", c_int64),
        ("finished", c_int64),
        ("requests", c_void_p * _SLOTS),
    )


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Exchange:
    def __init__(
        self,
        library: ctypes.CDLL,
        transport: Transport,
        rank: int,
        connections: Mapping[Stream, int],
    ) -> None:
        """`connections` are all that this rank has for one pattern."""
        self._library = library
        self._transport = transport
        self._streams = sorted(connections, key=lambda stream: stream.receiver != rank)
        self._ends = (_End * len(connections))()
        self._goal = 0
        outgoing = mmap.mmap(-1, len(_BLOCK), flags=mmap.MAP_PRIVATE)
        outgoing[:] = _BLOCK
        self._buffers = [outgoing]
        for end, stream in zip(self._ends, self._streams, strict=True):
            memory = outgoing
            if stream.receiver == rank:
                end.receives = 1
                memory = mmap.mmap(-1, _SLOTS * MESSAGE_BYTES, flags=mmap.MAP_PRIVATE)
                self._buffers.append(memory)
            end.connection = connections[stream]
            end.memory = address_of(memory)
            end.region = transport.register(end.connection, end.memory, len(memory))
            end.salt = zlib.crc32(repr(stream).encode())

    def take_turn(self, messages: int) -> None:
        """Move this many more messages over each connection."""
        self._goal += messages
        pattern = self._streams[0].pattern
        failed = c_int()
        status = self._library.exchange(
            self._transport.data_path,
            self._ends,
            len(self._ends),
            c_int64(self._goal),
            pattern == "ring",
            _BLOCK,
            byref(failed),
        )
        if not status:
            return
        stream = self._streams[failed.value]
        what = f"{pattern} message {self._ends[failed.value].finished}"
        what += f" from rank {stream.sender} to rank {stream.receiver}"
        if status == _WRONG_DATA:
            raise WrongDataError(f"{what} is wrong")
        raise TransportError(f"{what} failed with NCCL's status {status}")
