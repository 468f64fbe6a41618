"""Telling the hosts' processes apart in the guest's one network stack.

Each host has a cgroup, whose BPF program gives every new socket the host's mark. A routing rule for
that mark then picks the host's own NIC and source address, for programs that bind to none.
"""

import ctypes
import os
import struct
from pathlib import Path

_SYS_BPF, _PROG_LOAD, _PROG_ATTACH = 321, 5, 8
_PROG_TYPE_CGROUP_SOCK, _CGROUP_INET_SOCK_CREATE = 9, 2
_MOVE, _STORE_WORD, _EXIT = 0xB7, 0x63, 0x95
#: Of `mark` in `struct bpf_sock`.
_MARK_OFFSET = 16


def create_cgroup(mark: int) -> None:
    _cgroup(mark).mkdir()
    code = ctypes.create_string_buffer(
        _instruction(_MOVE, target=2, value=mark)
        + _instruction(_STORE_WORD, target=1, source=2, offset=_MARK_OFFSET)
        + _instruction(_MOVE, target=0, value=1)  # allow the socket
        + _instruction(_EXIT)
    )
    licence = ctypes.create_string_buffer(b"Apache-2.0")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    program = _bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_SOCK, 4, *addresses))
    folder = os.open(_cgroup(mark), os.O_RDONLY)
    _bpf(_PROG_ATTACH, struct.pack("III", folder, program, _CGROUP_INET_SOCK_CREATE))
    os.close(folder)
    os.close(program)


def join_cgroup(mark: int) -> None:
    (_cgroup(mark) / "cgroup.procs").write_text("0")


def _cgroup(mark: int) -> Path:
    return Path(f"/sys/fs/cgroup/host{mark}")


def _instruction(
    code: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0
) -> bytes:
    return struct.pack("BBhi", code, source << 4 | target, offset, value)


def _bpf(command: int, attributes: bytes) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    result: int = libc.syscall(_SYS_BPF, command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
