"""NCCL's IB transport, called through its table of functions, as NCCL's proxy thread calls it.

The table is an `ncclNet_v12_t`. No call blocks: one that cannot finish yet gives None.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

HANDLE_BYTES = 128
_HOST_MEMORY = 1
_NO_TRAFFIC_CLASS = -1
_P = c_void_p
#: By NCCL's name: the place in the table, and the arguments.
_FUNCTIONS: dict[str, tuple[int, tuple[type, ...]]] = {
    "init": (1, (_P, c_uint64, _P, _P, _P)),
    "devices": (2, (_P,)),
    "listen": (4, (_P, c_int, _P, _P)),
    "connect": (5, (_P, c_int, _P, _P, _P)),
    "accept": (6, (_P, _P, _P)),
    "regMr": (7, (_P, _P, c_size_t, c_int, _P)),
    "closeListen": (16, (_P,)),
}
#: The places of isend, irecv and test.
_DATA_PATH = (10, 11, 13)


class TransportError(Exception):
    pass


class Transport:
    def __init__(self, folder: Path) -> None:
        """Load the library. It starts no thread before `open`, so the process may still fork."""
        library = ctypes.CDLL(str(folder / "libnccl.so.2"))
        landmark = ctypes.cast(library.ncclGetVersion, c_void_p).value or 0
        table = (c_void_p * 17).from_address(landmark + int((folder / "distance").read_text()))
        self._functions = {
            name: ctypes.CFUNCTYPE(c_int, *arguments)(table[place] or 0)
            for name, (place, arguments) in _FUNCTIONS.items()
        }
        self.data_path = (c_void_p * 3)(*(table[place] for place in _DATA_PATH))
        self._context = c_void_p()

    def open(self) -> None:
        """Open the one device that NCCL_IB_HCA names."""
        self._call("init", byref(self._context), 0, byref(c_int(_NO_TRAFFIC_CLASS)), None, None)
        count = c_int()
        self._call("devices", byref(count))
        if count.value != 1:
            raise TransportError(f"NCCL found {count.value} RDMA devices, and not one")

    def listen(self, handle: int) -> int:
        """Write a handle for the sender at this address, and return the listener."""
        listener = c_void_p()
        self._call("listen", self._context, 0, handle, byref(listener))
        return listener.value or 0

    def connect(self, handle: int) -> int | None:
        """NCCL keeps its progress in the handle, so give the same one each time."""
        connection = c_void_p()
        self._call("connect", self._context, 0, handle, byref(connection), byref(c_void_p()))
        return connection.value

    def accept(self, listener: int) -> int | None:
        connection = c_void_p()
        self._call("accept", listener, byref(connection), byref(c_void_p()))
        if connection:
            self._call("closeListen", listener)
        return connection.value

    def register(self, connection: int, address: int, size: int) -> int:
        region = c_void_p()
        self._call("regMr", connection, address, size, _HOST_MEMORY, byref(region))
        return region.value or 0

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            raise TransportError(f"NCCL's {name} failed with status {status}")
