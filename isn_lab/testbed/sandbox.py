"""Running a function as process 1 of new network, mount and PID namespaces.

Everything that the lab makes lives in them: interfaces, Open vSwitch, its files on a private /run.
When process 1 exits the kernel takes it all away, and process 1 exits as soon as its connection to
the caller closes. So there is no clean-up code to be skipped, even by kill -9.
"""

import os
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from isn_controller.errors import InputError, UnavailableError
from isn_lab.testbed.requirements import UNSHARE, check_machine

RUN_DIR = Path("/run/isn-lab")

_Event = TypeVar("_Event")


@contextmanager
def sandboxed(
    function: Callable[..., Iterator[_Event]], *arguments: Any, leftover: Path | None = None
) -> Iterator[Iterator[_Event]]:
    """Run a generator in a sandbox, and give what it yields. `leftover` is deleted at its end."""
    check_machine()
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [*UNSHARE, sys.executable, "-m", __name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            start_new_session=True,
        )
    try:
        with Connection(ours.detach()) as connection:
            connection.send((function, arguments, leftover))
            yield _events(connection)
    finally:
        process.wait()


def _events(connection: Connection) -> Iterator[Any]:
    try:
        while (event := connection.recv()) is not None:
            if isinstance(event, Exception):
                raise event
            yield event
    except (EOFError, ConnectionError):
        raise UnavailableError("the lab was killed") from None


def outer_pid() -> int:
    """Return, inside a sandbox, the id that its first process has outside."""
    return int((RUN_DIR / "pid").read_text())


def _serve(connection: Connection) -> None:
    function, arguments, leftover = connection.recv()

    def end_with_caller() -> None:
        connection.poll(None)
        try:
            if leftover:
                leftover.unlink(missing_ok=True)
        finally:
            os._exit(0)

    watcher = threading.Thread(target=end_with_caller)
    watcher.start()
    last: Exception | None = None
    try:
        pid = os.readlink("/proc/self")
        for kind, folder in (("proc", "/proc"), ("sysfs", "/sys"), ("tmpfs", "/run")):
            subprocess.run(["mount", "--no-mtab", "-t", kind, kind, folder], check=True)
        RUN_DIR.mkdir()
        (RUN_DIR / "pid").write_text(pid)
        for event in function(*arguments):
            connection.send(event)
    except (InputError, UnavailableError) as error:
        last = error
    except Exception:
        last = UnavailableError(f"the lab failed:\n{traceback.format_exc()}")
    with suppress(OSError):
        connection.send(last)
    watcher.join()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
