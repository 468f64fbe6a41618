"""A process that stands in for a command in the guest: its streams, signals and exit status.

Usage: python -m isn_lab.guest.remote ADDRESS MARK COMMAND...
"""

import fcntl
import json
import os
import signal
import socket
import sys
import termios
import threading
import tty
from contextlib import ExitStack, suppress

from isn_lab.guest.commands import PORT

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)
_ANSWER_SECONDS = 60


def run(address: str, mark: int, command: list[str]) -> int:
    # With SIGTTIN blocked, reading the terminal from the background fails, and does not stop us.
    signal.pthread_sigmask(signal.SIG_BLOCK, [*_FORWARDED, signal.SIGTTIN])
    interactive = os.isatty(0) and os.isatty(1) and _in_foreground()
    with ExitStack() as stack:
        control = stack.enter_context(socket.create_connection((address, PORT), _ANSWER_SECONDS))
        control.settimeout(None)
        listener = stack.enter_context(socket.create_server((control.getsockname()[0], 0)))
        listener.settimeout(_ANSWER_SECONDS)
        request = {
            "command": command,
            "environment": dict(os.environ),
            "folder": os.getcwd(),
            "mark": mark,
            "port": listener.getsockname()[1],
            "terminal": interactive and fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8)).hex(),
        }
        control.sendall(json.dumps(request).encode() + b"\n")
        stdin, stdout, stderr = (listener.accept()[0] for _ in range(3))
        if interactive:
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
        threading.Thread(target=_send_input, args=(stdin,), daemon=True).start()
        threading.Thread(target=_send_signals, args=(control,), daemon=True).start()
        errors = threading.Thread(target=_show, args=(stderr, 2))
        errors.start()
        _show(stdout, 1)
        errors.join()
        if not (status := control.makefile().readline()):
            raise ConnectionError("it closed the connection")
        return int(status)


def _in_foreground() -> bool:
    """Find out by trying, since process groups outside the lab have no id inside it."""
    try:
        os.read(0, 0)
    except OSError:
        return False
    return True


def _send_input(stream: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(0, 1 << 16):
            stream.sendall(data)
    with suppress(OSError):
        stream.shutdown(socket.SHUT_WR)


def _send_signals(control: socket.socket) -> None:
    with suppress(OSError):
        while True:
            received = signal.sigwaitinfo(_FORWARDED)
            from_terminal = received.si_code > 0  # which signals a whole process group
            control.sendall(json.dumps([received.si_signo, from_terminal]).encode() + b"\n")


def _show(stream: socket.socket, descriptor: int) -> None:
    with suppress(OSError), stream, open(descriptor, "wb", closefd=False) as file:
        while data := stream.recv(1 << 16):
            file.write(data)
            file.flush()


if __name__ == "__main__":
    try:
        sys.exit(run(sys.argv[1], int(sys.argv[2]), sys.argv[3:]))
    except OSError as error:
        sys.exit(f"the lab's virtual machine does not answer ({error}); see guest.log")
