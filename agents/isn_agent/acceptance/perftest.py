"""One round of RDMA on one host: an ib_write_bw for each end of each transfer.

Each runs with the verbs shim, which is given its flow label by a socket of its own.
"""

import math
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from isn.v1 import acceptance_pb2 as pb
from isn_agent.acceptance.limits import check_round
from isn_agent.linux.rdma_ports import RdmaPort, rdma_ports
from isn_agent.rdma import preload
from isn_agent.rdma.messages import FACT_WORDS
from isn_agent.rdma.ports import why_not_steerable

PROGRAM = "ib_write_bw"
_MOST_ENDS = 256
#: For a process to start and listen, and for its two ends to meet and to part.
_PATIENCE_SECONDS = 15.0
#: perftest leaves this much out at each end.
_MARGIN_SECONDS = 1
#: Only whole messages count, so on a slow path they are small.
_MESSAGES_PER_SECOND = 300
_LEAST_BYTES, _MOST_BYTES = 4096, 65_536
_LISTENING = "0A"
#: It spins while it waits, and would take the CPU from a NIC that is software.
_YIELDING = ["nice", "-n", "19"]
_WITH_AGENT = ["setpriv", "--pdeathsig=KILL"]


class RdmaDevice(NamedTuple):
    port: RdmaPort
    gid: int


def rdma_devices() -> dict[str, RdmaDevice]:
    """Return them by IPv4 address."""
    ports = rdma_ports()
    return {g.address: RdmaDevice(port, g.number) for port in ports for g in port.gids if g.address}


def why_not_usable(port: RdmaPort) -> str:
    if not shutil.which(PROGRAM):
        return f"its host lacks {PROGRAM}, of the package perftest"
    if not preload.LIBRARY.exists():
        return "its host lacks the verbs shim"
    return why_not_steerable(port.driver)


@cache
def _source_option() -> str:
    """Return this release's name for the option that makes the two ends meet by their NICs."""
    usage = subprocess.run([PROGRAM, "--help"], capture_output=True, check=False).stdout
    found = re.search(rb"--(bind_)?source_ip", usage)
    return found[0].decode() if found else ""


class _End:
    """One process, and the socket that its shim asks."""

    def __init__(self, command: list[str], label: int, path: Path) -> None:
        self.was_steered = False
        self._label = label
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        self._listener.settimeout(2 * _PATIENCE_SECONDS)
        self._answering = threading.Thread(target=self._answer, daemon=True)
        self._answering.start()
        variables = {"LD_PRELOAD": preload.added_to(""), "ISN_AGENT": str(path)}
        self.process = subprocess.Popen(
            [*_WITH_AGENT, *_YIELDING, *command],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def finish(self, deadline: float) -> str:
        """Return what it printed, or raise OSError."""
        try:
            said, _ = self.process.communicate(timeout=max(deadline - time.monotonic(), 0.1))
        except subprocess.TimeoutExpired:
            raise OSError(f"{PROGRAM} did not finish") from None
        if self.process.returncode:
            cause = next((line.strip() for line in said.splitlines() if line.strip()), "")
            raise OSError(f"{PROGRAM} failed: {cause[:160]}")
        self._answering.join(1)
        return said

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _answer(self) -> None:
        with suppress(OSError), self._listener.accept()[0] as shim, shim.makefile("rb") as lines:
            for line in lines:
                match line.decode(errors="replace").split(" "):
                    case ["ask", key, *_]:
                        shim.sendall(f"label {key} {self._label} 0 \n".encode())
                    case ["connected", _, *words]:
                        self.was_steered = words[FACT_WORDS : FACT_WORDS + 1] == [str(self._label)]


class RdmaBench:
    def __init__(self, round_: pb.Round) -> None:
        check_round(round_, _MOST_ENDS)
        self._round = round_
        self._devices = rdma_devices()
        self._folder = tempfile.TemporaryDirectory(prefix="isn-accept-")
        self._ends: list[_End] = []
        self._found: list[pb.Measurement] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def listen(self) -> None:
        """Start the receivers and wait until they listen, or raise OSError."""
        try:
            self._listen([each for each in self._round.transfers if each.dst in self._devices])
        except OSError:
            self.close()
            raise

    def send(self) -> None:
        own = [each for each in self._round.transfers if each.src in self._devices]
        with suppress(OSError):  # the test has ended
            ends = [self._start(each, each.src, each.flow_label, [each.dst]) for each in own]
            deadline = time.monotonic() + 2 * self._round.seconds + _PATIENCE_SECONDS
            self._found = [_measure(*pair, deadline) for pair in zip(own, ends, strict=True)]

    def collect(self) -> list[pb.Measurement]:
        self.close()
        return self._found

    def close(self) -> None:
        """End all traffic at once."""
        with self._lock:
            self._is_closed = True
        for end in self._ends:
            end.close()
        self._folder.cleanup()

    def _listen(self, transfers: list[pb.Transfer]) -> None:
        ports = {each.meeting_port for each in transfers}
        if taken := ports & _listening_ports():
            raise OSError(f"cannot listen on port {min(taken)}, which is in use")
        ends = [self._start(each, each.dst, each.ack_flow_label, []) for each in transfers]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not ports <= _listening_ports():
            for end in ends:
                if end.process.poll() is not None:
                    end.finish(deadline)
            if time.monotonic() > deadline:
                raise OSError(f"{PROGRAM} did not start to listen")
            time.sleep(0.1)

    def _start(self, transfer: pb.Transfer, address: str, label: int, peer: list[str]) -> _End:
        port, gid = self._devices[address]
        message_bytes = transfer.path_bps / 8 / _MESSAGES_PER_SECOND
        size = 1 << int(math.log2(min(max(message_bytes, _LEAST_BYTES), _MOST_BYTES)))
        command = [PROGRAM, f"--ib-dev={port.device}", f"--ib-port={port.number}"]
        command += [f"--gid-index={gid}", f"--port={transfer.meeting_port}", f"--size={size}"]
        command += [f"--duration={math.ceil(self._round.seconds) + 2 * _MARGIN_SECONDS}"]
        command += [f"--margin={_MARGIN_SECONDS}", "--cq-mod=1", "--CPU-freq", "--report_gbits"]
        command += ["--output=bandwidth", f"--tx-depth={128 if size == _MOST_BYTES else 32}"]
        command += ["--qp-timeout=18", f"--tclass={transfer.traffic_class & 0xFF}"]
        if option := _source_option():
            command += [f"{option}={address}"]
        if transfer.payload_bps:
            command += [f"--rate_limit={transfer.payload_bps / 1e9:.9f}", "--rate_limit_type=SW"]
            command += ["--burst_size=4"]
        addresses = [socket.inet_ntoa(socket.inet_aton(each)) for each in peer]
        with self._lock:
            if self._is_closed:
                raise OSError("the test has ended")
            path = Path(self._folder.name, str(len(self._ends)))
            self._ends.append(_End([*command, *addresses], label, path))
            return self._ends[-1]


def _measure(transfer: pb.Transfer, end: _End, deadline: float) -> pb.Measurement:
    found = pb.Measurement(token=transfer.token)
    try:
        gigabits = re.search(r"^\s*([0-9]+\.[0-9]+)\s*\Z", end.finish(deadline), re.MULTILINE)
        if not gigabits:
            raise OSError(f"{PROGRAM} printed no rate")
        if not end.was_steered:
            raise OSError("its queue pair did not take its flow label")
        found.payload_bps = 1e9 * float(gigabits[1])
    except OSError as error:
        found.error = str(error)
    return found


def _listening_ports() -> set[int]:
    ports = set()
    for table in Path("/proc/net").glob("tcp*"):
        rows = map(str.split, table.read_text().splitlines()[1:])
        ports |= {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}
    return ports
