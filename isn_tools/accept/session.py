"""An open acceptance test, as its runner sees it: the fabric, its hosts, and a way to send."""

import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from isn.v1 import acceptance_pb2 as pb
from isn.v1 import acceptance_pb2_grpc
from isn_controller.errors import InputError, UnavailableError
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_tools.client import Client

_PATIENCE_SECONDS = 20.0
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED)


class Session:
    def __init__(self, requests: "SimpleQueue[pb.ConductRequest | None]", call: Any) -> None:
        self._requests, self._call = requests, call
        #: By cable: the worst that the controller has said of it. By link: where it really leads.
        self.out_of_service: dict[int, str] = {}
        self.miswired: dict[int, str] = {}
        self.rounds = self.confirmed_cables = 0
        opening = self._receive()
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "topology.yaml")).write_text(opening.topology, encoding="utf-8")
            self.fabric = Fabric(replace(load_topology(str(file)), name=opening.topology_name))
        self._link_at = self.fabric.link_from
        #: By NIC, for those that have an agent.
        self.nics: dict[int, tuple[pb.Machine, pb.Interface]] = {
            self.fabric.nic_at[interface.ip]: (machine, interface)
            for machine in opening.machines
            for interface in machine.interfaces
        }
        self._note_links(opening)

    def run(self, round_: pb.Round) -> list[pb.Measurement]:
        self._requests.put(pb.ConductRequest(round=round_))
        self._note_links(response := self._receive())
        self.rounds += 1
        return list(response.measurements)

    def _receive(self) -> Any:
        try:
            return next(self._call)
        except grpc.RpcError as error:
            if error.code() in _REFUSALS:
                raise InputError(error.details()) from None
            raise UnavailableError("the controller stopped answering, or stepped down") from None

    def _note_links(self, response: pb.ConductResponse) -> None:
        for link in response.out_of_service:
            cable = self._link_at[link.endpoints[0]] // 2
            if self.out_of_service.get(cable) in (None, "held") or link.state == "down":
                self.out_of_service[cable] = link.state
        self.miswired |= {self._link_at[port]: end for port, end in response.miswired.items()}
        self.confirmed_cables = response.confirmed_cables


@contextmanager
def opened(client: Client, force: bool) -> Iterator[Session]:
    requests = SimpleQueue[pb.ConductRequest | None]()
    requests.put(pb.ConductRequest(force=force))
    with client.channel_to_leader() as channel:
        call = acceptance_pb2_grpc.AcceptanceServiceStub(channel).Conduct(iter(requests.get, None))
        threading.Thread(target=_watch, args=(channel, call), daemon=True).start()
        try:
            yield Session(requests, call)
        finally:
            requests.put(None)
        call.code()  # waits until the controller is ready for the next test


def _watch(channel: Any, call: Any) -> None:
    """A round may take minutes, so a frozen controller is found by asking it something else."""
    try:
        while not call.done():
            HealthStub(channel).Check(HealthCheckRequest(), timeout=_PATIENCE_SECONDS)
            time.sleep(1)
    except (grpc.RpcError, ValueError):  # the latter once the channel is closed
        call.cancel()
