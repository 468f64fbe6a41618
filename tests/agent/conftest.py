import ctypes
import os
import subprocess

import pytest

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


class Cables:
    """The test, and all that it starts, is on a host of its own. `far` is its cables' other end."""

    def __init__(self):
        self.far = self._new_namespace()
        self.host = self._new_namespace()
        self.ip("link set lo up")

    def _new_namespace(self):
        assert _libc.unshare(_CLONE_NEWNET) == 0
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    def ip(self, *commands):
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def add(self, number, address):
        """Give the host ethN, whose other end is farN."""
        far = f"/proc/{os.getpid()}/fd/{self.far}"
        self.ip(
            f"link add eth{number} up type veth peer name far{number} netns {far}",
            f"address add {address} dev eth{number}",
        )
        self.at_far_end(self.ip, f"link set far{number} up")

    def at_far_end(self, function, *arguments):
        assert _libc.setns(self.far, _CLONE_NEWNET) == 0
        try:
            return function(*arguments)
        finally:
            assert _libc.setns(self.host, _CLONE_NEWNET) == 0


@pytest.fixture
def cables():
    with open("/proc/thread-self/ns/net") as home:
        try:
            made = Cables()
            yield made
            os.close(made.far)
            os.close(made.host)
        finally:
            assert _libc.setns(home.fileno(), _CLONE_NEWNET) == 0
