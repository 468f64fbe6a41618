"""An agent in a process of its own, which renews and admits small jobs, and notes its waits."""

import multiprocessing
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection

import grpc

from benchmarks.core import workload
from benchmarks.core.agents import Agents, StreamEndedError
from benchmarks.core.daemon import PATIENCE_SECONDS
from isn.v1.flow_pb2 import Intent
from isn.v1.operator_pb2 import ListAgentsRequest
from isn.v1.operator_pb2_grpc import OperatorServiceStub

FLOWS = 4
_NAME = "bystander"
#: A stall can start this long before a request meets it, so a wait may be short by as much.
_PAUSE_SECONDS = 0.01
_ADMISSION_SECONDS = 0.1


@dataclass
class Waits:
    """The longest of each kind, in seconds."""

    renewal: float = 0.0
    admission: float = 0.0
    #: It heard nothing for longer than a lease, or the daemon dropped its flows.
    lapsed: bool = False


class Bystander(ExitStack):
    def __init__(self, port: int) -> None:
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        process = context.Process(target=_stand_by, args=(port, far_end), daemon=True)
        process.start()
        far_end.close()
        self.callback(process.join)
        self.callback(process.kill)

    def take_waits(self) -> Waits:
        """Return the waits since the last call, once the request under way has its answer."""
        self._pipe.send(None)
        waits: Waits = self._pipe.recv()
        return waits


class _Session:
    def __init__(self, port: int) -> None:
        self.waits = Waits()
        self._agents = Agents(port)
        self._agent = self._agents.admit({_NAME: workload.small_job(0, FLOWS)})[0]
        self._lease_seconds = self._agent.lease_seconds
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        self._operator = OperatorServiceStub(channel)

    def ask(self, intents: Sequence[Intent] = ()) -> float:
        """Renew, or put new flows in place of the old. Return the seconds until the answer."""
        began = time.monotonic()
        while True:
            try:
                self._agents.ask(self._agent, intents, snapshot=bool(intents))
                break
            except StreamEndedError:
                if time.monotonic() - began > PATIENCE_SECONDS:
                    raise
                self._reconnect()
        seconds = time.monotonic() - began
        self.waits.lapsed |= seconds > self._lease_seconds
        return seconds

    def _reconnect(self) -> None:
        """A stream ends when its lease does, but a reload may end it too and keep its flows."""
        try:
            listed = self._operator.ListAgents(ListAgentsRequest(), timeout=PATIENCE_SECONDS)
        except grpc.RpcError:
            time.sleep(_PAUSE_SECONDS)
            return
        self.waits.lapsed |= not any(each.name == _NAME and each.flows for each in listed.agents)
        self._agent = self._agents.add(_NAME)


def _stand_by(port: int, pipe: Connection) -> None:
    session = _Session(port)
    admit_at = 0.0
    jobs = 0
    while True:
        if pipe.poll(_PAUSE_SECONDS):
            pipe.recv()
            pipe.send(session.waits)
            session.waits = Waits()
        if time.monotonic() < admit_at:
            seconds = session.ask()
            session.waits.renewal = max(session.waits.renewal, seconds)
        else:
            jobs += 1
            seconds = session.ask(workload.small_job(jobs, FLOWS))
            session.waits.admission = max(session.waits.admission, seconds)
            # A daemon that is slow to admit must be left time for the work that is being watched.
            admit_at = time.monotonic() + max(_ADMISSION_SECONDS, min(3 * seconds, 3.0))
