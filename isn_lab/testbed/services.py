"""The real daemon and agents, as processes on the emulated network."""

import json
import os
import secrets
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isn_agent.protocol import DEFAULT_SOCKET
from isn_controller.errors import UnavailableError
from isn_controller.topology.file import dump_topology
from isn_lab.guest.machine import Guest
from isn_lab.testbed.linux import FAVOURED, favour_session, named
from isn_lab.testbed.monitoring import CREDENTIALS_FILE
from isn_lab.testbed.network import FRAME_OVERHEAD_BYTES, Network
from isn_lab.testbed.openvswitch import OPENFLOW_PORT
from isn_lab.testbed.sandbox import RUN_DIR
from isn_tools.client import Client

TOPOLOGY_FILE, STATE_FILE = RUN_DIR / "topology.yaml", RUN_DIR / "state.db"
#: On the loopback beside the bridges.
HTTP_PORT = 9180
#: In the guest, whose one agent serves the jobs of all hosts.
AGENT_PID_FILE = "/run/isn-agent.pid"
#: It holds the NICs, and the ranks too: so above other work, and below the switches.
_GUEST_PRIORITY = ["nice", "-n", "-7"]
_SERVE = [sys.executable, "-m", "isn_agent", "serve"]
_START_SECONDS = 300


class Census(NamedTuple):
    mechanisms: dict[str, int]
    pins: int
    probes: int


class Services:
    def __init__(
        self, network: Network, strategy: str | None, log_dir: Path = RUN_DIR, agents: bool = True
    ) -> None:
        self._has_agents = agents
        self._network, self._log_dir = network, log_dir
        self._strategy = [f"--strategy={strategy}"] if strategy else []
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self.address = f"{network.management_address}:50051"
        #: Given to ranks, so that they keep none in the user's home.
        self._secret = secrets.token_hex(16)
        self._client = Client(self.address)
        topology = network.as_built()
        TOPOLOGY_FILE.write_text(f"name: {json.dumps(topology.name)}\n{dump_topology(topology)}")

    @property
    def controller_pid(self) -> int:
        return self._processes["controller"].pid

    def environment(self, host: str) -> dict[str, str]:
        """Return what a process in this host needs in order to find ISN."""
        variables = {
            "ISN_CONTROLLER": self.address,
            "ISN_AGENT": self._socket(host),
            "ISN_FRAME_OVERHEAD": str(FRAME_OVERHEAD_BYTES),
            "SYNCCL_SECRET": self._secret,
        }
        if guest := self._network.guest:
            variables["ISN_AGENT"] = DEFAULT_SOCKET
            if nics := self._network.fabric.host_nics[host]:
                variables |= guest.environment(nics[0])
        return variables

    def start(self, seed: int, http: bool = False) -> None:
        """Start the daemon, in place of any earlier one, and wait until everything is connected."""
        if old := self._processes.pop("controller", None):
            old.terminate()
            old.wait()
            STATE_FILE.unlink()
        self._network.switches.seed(seed)
        options = [f"--topology={TOPOLOGY_FILE}", f"--listen={self.address}", f"--hash-seed={seed}"]
        options += [f"--openflow=127.0.0.1:{OPENFLOW_PORT}", *self._strategy]
        options += ["--insecure", f"--state={STATE_FILE}"]
        if http:
            options.append(f"--http=127.0.0.1:{HTTP_PORT}")
        if self._network.has_bgp:
            options.append(f"--snmp={CREDENTIALS_FILE}")
        self._spawn("controller", [sys.executable, "-m", "isn_tools", "controller", *options], {})
        if guest := self._network.guest:
            self._boot(guest)
            if self._has_agents:
                self._start_guest_agents(guest)
        else:
            self._start_host_agents()
        self._wait("switches to forward", lambda: all(s.forwarding for s in self._switches()))
        self._wait("agents to connect", self._all_agents_connected)
        if self._network.has_bgp:
            self._wait("routers to answer", lambda: not self._client.status()["links_unknown"])

    def census(self) -> Census:
        """Return what the controller holds now, and the probes that it has sent."""
        reply = self._client.call("ListSwitches")
        mechanisms = Counter(flow["mechanism"] for flow in self._client.flows())
        return Census(dict(mechanisms), sum(s.pins for s in reply.switches), reply.probes)

    def wait_until_unused(self) -> None:
        self._wait("the last run's flows to go", lambda: not any(a.flows for a in self._agents()))

    def _boot(self, guest: Guest) -> None:
        if "guest" not in self._processes:
            # Other work would stretch the guest's time past the shim's limits for waiting.
            favour_session(1)
            favour_session(self._network.switches.vswitchd_pid or 1)
            self._spawn("guest", guest.prepare_boot(), {}, guest.taps.values(), _GUEST_PRIORITY)
            self._wait("the virtual machine to boot", guest.is_up, "guest")

    def _start_guest_agents(self, guest: Guest) -> None:
        """Start the guest's agent, and one beside each host to send its probes and LLDP.

        The controller gives a NIC's probes to the agent with the fewest addresses.
        """
        if "agent" not in self._processes:
            noting_pid = ["sh", "-c", f'echo $$ > {AGENT_PID_FILE}; exec "$@"', "sh"]
            command = [*guest.entrance(None), *noting_pid, *FAVOURED, *_SERVE, "--no-lldp"]
            self._spawn("agent", command, self.environment(next(iter(self._network.host_pids))))
        self._start_host_agents("--no-accept")

    def _start_host_agents(self, *options: str) -> None:
        for host in self._network.host_pids:
            if f"agent-{host}" not in self._processes:
                command = self._network.beside_host(host, named(host, [*_SERVE, *options]))
                environment = self.environment(host) | {"ISN_AGENT": self._socket(host)}
                self._spawn(f"agent-{host}", command, environment)

    def _all_agents_connected(self) -> bool:
        return len(self._agents()) == sum(name.startswith("agent") for name in self._processes)

    def _socket(self, host: str) -> str:
        return f"{RUN_DIR}/agent-{self._network.host_pids[host]}.sock"

    def _spawn(
        self,
        name: str,
        command: list[str],
        environment: dict[str, str],
        descriptors: Collection[int] = (),
        priority: Sequence[str] = FAVOURED,
    ) -> None:
        with (self._log_dir / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [*priority, *command],
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                pass_fds=descriptors,
            )

    def _wait(self, what: str, condition: Callable[[], bool], log: str = "controller") -> None:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise UnavailableError(f"the {name} stopped:\n{self._tail(name)}")
            try:
                if condition():
                    return
                if not self._network.guest:  # the controller has finished compiling
                    deadline = min(deadline, time.monotonic() + 60)
            except UnavailableError:
                pass
            if time.monotonic() > deadline:
                raise UnavailableError(f"gave up waiting for {what}:\n{self._tail(log)}")
            time.sleep(0.1)

    def _tail(self, name: str) -> str:
        return (self._log_dir / f"{name}.log").read_text(errors="replace")[-3000:]

    def _switches(self) -> Any:
        return self._client.call("ListSwitches").switches

    def _agents(self) -> Any:
        return self._client.call("ListAgents").agents
