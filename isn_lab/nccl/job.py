"""A job in the guest: it forks a process for each rank, and gives them their turns.

Its argument is JSON: the libraries, the patterns, and for each communicator its ranks' devices and
delays. It prints a line once all are connected. Then each line of input, such as `ring 20`, moves
that many messages over each of a pattern's connections, and is answered with the seconds it took.
"""

import ctypes
import json
import os
import select
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

from isn_lab.nccl.bootstrap import Bootstrap
from isn_lab.nccl.exchange import Exchange, WrongDataError
from isn_lab.nccl.patterns import streams
from isn_lab.nccl.transport import Transport, TransportError


class _Libraries(NamedTuple):
    transport: Transport
    exchange: ctypes.CDLL


class _Child(NamedTuple):
    pid: int
    orders: int
    reports: int


def _open_quietly(transport: Transport) -> None:
    """Send NCCL's log to standard error, less its warning that Soft-RoCE has no PCI device."""
    with open(os.memfd_create("log")) as log:
        os.dup2(log.fileno(), 1)
        try:
            transport.open()
        finally:
            os.dup2(2, 1)
            log.seek(0)
            sys.stderr.writelines(line for line in log if line.strip() and "PciPath" not in line)


def _run_rank(
    libraries: _Libraries, bootstrap: Bootstrap, rank: int, orders: int, reports: int
) -> None:
    transport = libraries.transport
    _open_quietly(transport)
    exchanges = {}
    for pattern in bootstrap.patterns:
        connections = bootstrap.connect(transport, rank, pattern)
        exchanges[pattern] = Exchange(libraries.exchange, transport, rank, connections)
    os.write(reports, b".")
    while order := os.read(orders, 256).split():
        exchanges[order[0].decode()].take_turn(int(order[1]))
        os.write(reports, b".")


def _fork_rank(
    libraries: _Libraries, bootstrap: Bootstrap, number: int, device: str, delay: float
) -> _Child:
    their_orders, orders = os.pipe()
    reports, their_reports = os.pipe()
    if pid := os.fork():
        os.close(their_orders)
        os.close(their_reports)
        return _Child(pid, orders, reports)
    try:
        os.close(orders)
        os.environ["NCCL_IB_HCA"] = f"={device}"
        time.sleep(delay)
        _run_rank(libraries, bootstrap, number, their_orders, their_reports)
    except (TransportError, WrongDataError) as error:
        print(f"rank {number} on {device}: {error}", file=sys.stderr)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _wait_for(children: list[_Child]) -> None:
    waiting = {child.reports for child in children}
    while waiting:
        for ready in select.select([child.reports for child in children], [], [])[0]:
            if not os.read(ready, 1):
                _end(children, 1)
            waiting.remove(ready)


def _end(children: list[_Child], status: int) -> NoReturn:
    for child in children:
        os.kill(child.pid, signal.SIGKILL)
    for child in children:
        os.waitpid(child.pid, 0)
    sys.exit(status)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    orders = json.loads(sys.argv[1])
    libraries = _Libraries(Transport(Path(orders["nccl"])), ctypes.CDLL(orders["exchange"]))
    children = []
    for ranks in orders["communicators"]:
        bootstrap = Bootstrap([s for name in orders["patterns"] for s in streams(name, len(ranks))])
        for number, (device, delay) in enumerate(ranks):
            children.append(_fork_rank(libraries, bootstrap, number, device, delay))
    began = time.monotonic()
    _wait_for(children)
    print(time.monotonic() - began, flush=True)
    for line in sys.stdin.buffer:
        began = time.monotonic()
        for child in children:
            os.write(child.orders, line)
        _wait_for(children)
        print(time.monotonic() - began, flush=True)
    _end(children, 0)


if __name__ == "__main__":
    main()
