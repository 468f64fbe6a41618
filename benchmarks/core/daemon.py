"""A release's daemon as a process: its operators' API, its CPU time and its memory."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import grpc
from google.protobuf.message import Message

from benchmarks.core.comparison import Release
from benchmarks.core.workload import write_topology
from benchmarks.load import peak_mb
from isn.v1 import operator_pb2
from tests.support.processes import free_port

#: The longest that anything may take. Past it, the part fails.
PATIENCE_SECONDS = 180.0
SLICE_SECONDS = 0.25
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]
Wait = Callable[[float], None]


class Daemon(ExitStack):
    """It serves the benchmarks' fabric, and keeps its state on disk unless told otherwise."""

    def __init__(self, release: Release, *options: object, state: str = "") -> None:
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.topology = self._folder / "fabric.yaml"
        write_topology(self.topology)
        self.port = free_port()
        self.openflow_port = free_port()
        self._command = [
            *(release.command, "controller", "--topology", self.topology),
            *("--listen", f"127.0.0.1:{self.port}"),
            *("--openflow", f"127.0.0.1:{self.openflow_port}"),
            *("--state", state or self._folder / "state.db"),
            *options,
        ]
        self._channel = self.enter_context(
            grpc.insecure_channel(f"127.0.0.1:{self.port}", _CHANNEL_OPTIONS)
        )
        self.start()
        self.callback(self.kill)

    def start(self) -> None:
        environment = os.environ | {"XDG_STATE_HOME": str(self._folder)}
        with open(self._folder / "log", "a") as log:
            command = list(map(str, self._command))
            self._process = subprocess.Popen(command, stderr=log, env=environment)
        self._clock = cpu_clock(self._process.pid)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def call(self, method: str, request: Message | bytes = b"") -> bytes:
        """Call until it is available. The reply stays encoded, so that decoding is not timed."""
        encoded = request if isinstance(request, bytes) else request.SerializeToString()
        function = self._channel.unary_unary(f"/isn.v1.OperatorService/{method}")
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return bytes(function(encoded, timeout=PATIENCE_SECONDS))
            except grpc.RpcError as error:
                if error.code() is not grpc.StatusCode.UNAVAILABLE or time.monotonic() > deadline:
                    raise
            if self._process.poll() is not None:
                raise RuntimeError(f"the daemon ended:\n{(self._folder / 'log').read_text()}")
            time.sleep(0.02)

    def fill(self, submissions: Iterable[bytes]) -> None:
        """Wait until it leads, submit jobs, and wait until it has done with them."""
        self.call("ListSwitches")
        for submission in submissions:
            self.call("Submit", submission)
        self.rest()

    def count_flows(self, job: str) -> int:
        reply = self.call("ListFlows", operator_pb2.ListFlowsRequest(jobs=[job]))
        return len(operator_pb2.ListFlowsResponse.FromString(reply).flows)

    def cpu_seconds(self) -> float:
        """Of all its threads, to the nanosecond."""
        return time.clock_gettime(self._clock)

    def peak_mb(self) -> float:
        return peak_mb(self._process)

    def busy_share(self, wait: Wait = time.sleep) -> float:
        """Return how much of a core it uses in the next slice of time."""
        began = time.monotonic()
        used = self.cpu_seconds()
        wait(SLICE_SECONDS)
        return (self.cpu_seconds() - used) / (time.monotonic() - began)

    def rest(self, share: float = 0.1, wait: Wait = time.sleep) -> None:
        """Wait until it has used less than a share of a core for a second."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        quiet_seconds = 0.0
        while quiet_seconds < 1:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the daemon never used less than {share:.0%} of a core")
            is_quiet = self.busy_share(wait) < share
            quiet_seconds = quiet_seconds + SLICE_SECONDS if is_quiet else 0.0


def cpu_clock(pid: int) -> int:
    clock = ctypes.c_int()
    if code := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(code, os.strerror(code))
    return clock.value
