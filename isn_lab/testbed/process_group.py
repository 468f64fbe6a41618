"""A job's processes on the emulated hosts, and a line to each for orders and reports."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from isn_controller.errors import UnavailableError
from isn_lab.choices import Interconnect
from isn_lab.guest.machine import interface
from isn_lab.testbed.adapt import MANAGEMENT_NIC
from isn_lab.testbed.network import MANAGEMENT_BRIDGE, Network
from isn_lab.testbed.sandbox import RUN_DIR
from isn_lab.testbed.services import Services

_ORDERS = RUN_DIR / "orders.sock"
_FAILED = "a rank of the workload failed; its error is above"
#: mpirun stays outside the hosts, and its ranks reach it over the management network.
_MPI_ENVIRONMENT = {
    "PMIX_MCA_ptl_tcp_remote_connections": "1",
    "PMIX_MCA_ptl_tcp_if_include": MANAGEMENT_BRIDGE,
    "OMPI_MCA_orte_tmpdir_base": str(RUN_DIR),
    "OMPI_MCA_btl_vader_backing_directory": str(RUN_DIR),
    "OMPI_MCA_pml": "ob1",
}


class Member(NamedTuple):
    nic: int
    environment: Mapping[str, str]
    #: "gloo" or "mpi", in a job of two islands.
    library: str = ""


def require_islands() -> None:
    if not find_spec("torch") or not find_spec("mpi4py"):
        raise UnavailableError("islands need PyTorch and mpi4py; run: pip install '.[torch,mpi]'")
    if not shutil.which("mpirun"):
        raise UnavailableError("islands need Open MPI; run: sudo apt-get install openmpi-bin")


class ProcessGroup(ExitStack):
    """Its processes end with it."""

    def __init__(
        self, network: Network, services: Services, interconnect: Interconnect | None
    ) -> None:
        super().__init__()
        self._network, self._services, self._interconnect = network, services, interconnect
        #: By the hosts that each runs on.
        self.processes: list[tuple[str, subprocess.Popen[bytes]]] = []

    def start(self, command: Sequence[str], members: Sequence[Member]) -> None:
        """Run a command as each member. One mpirun starts those whose library is MPI."""
        mpirun, mpi_hosts = [], []
        for nic, environment, library in members:
            host, name = self._network.fabric.nics[nic]
            variables = self._services.environment(host) | self._island(library, name)
            if guest := self._network.guest:
                variables |= guest.environment(nic) | {"GLOO_SOCKET_IFNAME": interface(nic)}
            settings = (f"{key}={value}" for key, value in (variables | dict(environment)).items())
            line = self._network.on_host(host, ["env", *settings, *command])
            if library == "mpi":
                mpirun += [":", "-n", "1", *line]
                mpi_hosts.append(host)
            else:
                self._spawn(host, line, {})
        if mpirun:
            options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            self._spawn(", ".join(mpi_hosts), ["mpirun", *options, *mpirun[1:]], _MPI_ENVIRONMENT)

    def enlist(self, module: str, teams: Sequence[Sequence[Member]]) -> list[Connection]:
        """Run a module that takes `Orders`, and return each member's line, in order."""
        _ORDERS.unlink(missing_ok=True)
        server = self.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(_ORDERS))
        server.listen(1024)
        server.settimeout(0.1)
        lines: dict[int, Connection] = {}
        count = 0
        for team in teams:
            numbered = [
                member._replace(
                    environment={
                        "ISN_LAB_ORDERS": f"{_ORDERS}:{number}",
                        "OMP_NUM_THREADS": "1",
                        **member.environment,
                    }
                )
                for number, member in enumerate(team, count)
            ]
            self.start([sys.executable, "-m", module], numbered)
            count += len(team)
        while len(lines) < count:
            try:
                line = Connection(server.accept()[0].detach())
            except TimeoutError:
                if any(process.poll() is not None for _, process in self.processes):
                    raise UnavailableError(_FAILED) from None
            else:
                self.callback(line.close)
                lines[line.recv()] = line
        return [lines[number] for number in range(count)]

    def _island(self, library: str, nic: str) -> dict[str, str]:
        private = self._interconnect is Interconnect.PRIVATE
        variables = {"GLOO_SOCKET_IFNAME": MANAGEMENT_NIC if private else nic}
        if library == "mpi":
            variables["OMPI_MCA_btl"] = "self,vader" if private else "self,tcp"
            variables["OMPI_MCA_btl_tcp_if_include"] = nic
        return variables | ({"SYNCCL_ISLAND": library} if library else {})

    def _spawn(self, hosts: str, command: list[str], environment: dict[str, str]) -> None:
        process = self.enter_context(subprocess.Popen(command, env=os.environ | environment))
        self.push(lambda failure, *_: process.kill() if failure else None)
        self.processes.append((hosts, process))


def tell_all(lines: Sequence[Connection], order: object) -> None:
    for line in lines:
        line.send(order)


def hear_all(lines: Sequence[Connection]) -> list[Any]:
    """Return each rank's next report, or fail as soon as one of them does."""
    heard: dict[object, Any] = {}
    while waiting := [line for line in lines if line not in heard]:
        ready = wait(waiting)
        try:
            heard |= {line: line.recv() for line in waiting if line in ready}
        except (EOFError, ConnectionError):
            raise UnavailableError(_FAILED) from None
    return [heard[line] for line in lines]
