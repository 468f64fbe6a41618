"""Runs `isn-agent` with a model of the kernel's RDMA netlink, which $SYSFS_PATH/kernel.json drives.

The answers have the layout of Linux 6.1's for Soft-RoCE, and are read from a real socket.
"""

import json
import os
import socket
import time
from functools import lru_cache
from pathlib import Path
from struct import Struct, iter_unpack, pack
from types import SimpleNamespace

from isn_agent import cli
from isn_agent.rdma import netlink

_REPLY = Struct("=IHHII HHI HH8s HHI HHI HHI HHI HHI HHI HHI HHB3x HHB3x HHB3x")
_NO_SUCH = pack("=IHHIIi16x", 36, 2, 0, 0, 0, -2)


def reply(number, state=3, pps=0, received_pps=0, thread=1):
    now = time.monotonic()
    send_psn = (1000 + int(pps * now)) % (1 << 24)
    receive_psn = int(received_pps * now) % (1 << 24)
    return _REPLY.pack(
        *(_REPLY.size, 5 << 10 | 10, 0, 0, 0),
        *(8, 1, 0, 9, 2, b"dev0", 8, 3, 1, 8, 21, number, 8, 60, 1, 8, 28, thread),
        *(8, 22, number + 5000, 8, 23, receive_psn, 8, 24, send_psn),
        *(5, 25, 0, 5, 26, 2, 5, 27, state),
    )


@lru_cache(maxsize=1)
def _table(path, version):
    return json.loads(Path(path).read_text())


class Socket:
    def __init__(self, *kind):
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.recv = self._theirs.recv

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._ours.close()
        self._theirs.close()

    def send(self, requests):
        path = os.environ["SYSFS_PATH"] + "/kernel.json"
        status = os.stat(path)
        table = _table(path, (status.st_ino, status.st_mtime_ns))
        for (number,) in iter_unpack("=36xI", requests):
            entry = table.get(str(number), table.get("*"))
            self._ours.send(_NO_SUCH if entry is None else reply(number, **entry))


if __name__ == "__main__":
    netlink.socket = SimpleNamespace(**vars(socket) | {"socket": Socket})
    netlink.device_indexes = lambda: {"dev0": 0, "dev1": 1}
    cli.app()
