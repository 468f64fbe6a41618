"""Running a command in the guest, for a caller outside: the other end of `remote`.

The caller sends one line of JSON, and is called back once for each of stdin, stdout and stderr, so
that a full stream never holds up another. It then sends a line for each signal, and is sent the
exit status. When it goes away, the command's process group is killed.
"""

import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import termios
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from isn_lab.guest import marks

PORT = 7
#: As `isn-lab` exits on any bad input.
_CANNOT_RUN = 2
_CHUNK_BYTES = 1 << 16


def serve(control: socket.socket) -> None:
    lines = control.makefile()
    if not (line := lines.readline()):
        return
    request = json.loads(line)
    caller = control.getpeername()[0], request["port"]
    streams = [socket.create_connection(caller) for _ in range(3)]
    for stream in streams:
        stream.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
    try:
        process, inlet, outlets = _start(request)
    except OSError as error:
        streams[2].sendall(f"cannot run {request['command'][0]}: {error.strerror}\n".encode())
        control.sendall(b"%d\n" % _CANNOT_RUN)
        return
    threading.Thread(target=_feed, args=(streams[0], inlet), daemon=True).start()
    threading.Thread(target=_pass_signals, args=(lines, process.pid), daemon=True).start()
    ended = os.pidfd_open(process.pid)
    drains = [
        threading.Thread(target=_drain, args=(outlet, stream, ended))
        for outlet, stream in zip(outlets, streams[1:], strict=False)
    ]
    for drain in drains:
        drain.start()
    for drain in drains:
        drain.join()
    status = process.wait()
    with suppress(OSError):
        control.sendall(b"%d\n" % (status if status >= 0 else 128 - status))


def _start(request: dict[str, Any]) -> tuple[subprocess.Popen[bytes], int, list[int]]:
    """Return the process, and our ends of its input and its outputs."""
    if request["mark"]:
        marks.join_cgroup(request["mark"])
    with suppress(OSError):  # the guest has a /run of its own
        os.chdir(request["folder"])
    if size := request["terminal"]:
        ours, theirs = os.openpty()
        fcntl.ioctl(ours, termios.TIOCSWINSZ, bytes.fromhex(size))
        inlet, stdin = os.dup(ours), theirs
        outlets, stdout, stderr = [ours], theirs, theirs
    else:
        stdin, inlet = os.pipe()
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        outlets = [out, err]
    process = subprocess.Popen(
        request["command"],
        env=request["environment"],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
        preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if size else None,
    )
    for descriptor in {stdin, stdout, stderr}:
        os.close(descriptor)
    return process, inlet, outlets


def _feed(stream: socket.socket, inlet: int) -> None:
    with suppress(OSError), open(inlet, "wb") as file:
        while data := stream.recv(_CHUNK_BYTES):
            file.write(data)
            file.flush()


def _drain(outlet: int, stream: socket.socket, ended: int) -> None:
    """Pass output on until the command has ended, though a child of it may hold the pipe open."""
    with suppress(OSError):
        while outlet in select.select([outlet, ended], [], [])[0]:
            if not (data := os.read(outlet, _CHUNK_BYTES)):
                break
            stream.sendall(data)
    os.close(outlet)
    stream.close()


def _pass_signals(lines: Iterable[str], pid: int) -> None:
    with suppress(OSError):
        for line in lines:
            number, to_group = json.loads(line)
            os.kill(-pid if to_group else pid, number)
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
