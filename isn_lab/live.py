"""A lab that stays up, and commands run inside it."""

import fcntl
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from isn_controller.errors import InputError, UnavailableError, suggestion
from isn_controller.topology.model import Topology
from isn_lab.testbed.linux import join_namespace, signal_on_parent_death
from isn_lab.testbed.requirements import require_root

STATE_VERSION = 1
STATE_FILE = "lab.json"
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def _started(pid: int) -> str | None:
    """Return when a process started, which tells it from a later one with the same id."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    except OSError:
        return None


def up(
    topology: Topology,
    links: Any,
    seed: int,
    strategy: str | None,
    folder: Path,
    http_port: int,
    ready: Callable[[str], None],
) -> None:
    """Run a lab until interrupted. `folder` holds its logs and, while it runs, its state.

    `ready` is given the address of the controller's page.
    """
    from isn_controller.addresses import Address
    from isn_lab.testbed.relay import relay
    from isn_lab.testbed.sandbox import sandboxed
    from isn_lab.testbed.services import HTTP_PORT

    try:
        folder.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"a lab is already up in {folder}; give another --dir") from None
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    folder = folder.resolve()
    if folder.is_relative_to("/run"):
        raise InputError("the lab has a /run of its own; give a --dir elsewhere")
    listener = Address("127.0.0.1", http_port).listen("--http-port", may_be_remote=False)
    page = f"http://{Address(*listener.getsockname())}/"
    with sandboxed(
        _host, topology, links, seed, strategy, folder, leftover=folder / STATE_FILE
    ) as events:
        for state in events:
            state |= {"started": _started(state["pid"]), "page": page}
            relay(listener, state["pid"], HTTP_PORT)
            (folder / STATE_FILE).write_text(json.dumps(state, indent=1))
            ready(page)


def _host(
    topology: Topology, links: Any, seed: int, strategy: str | None, folder: Path
) -> Iterator[dict[str, Any]]:
    from isn_controller.topology.fabric import Fabric
    from isn_lab.testbed.network import Network
    from isn_lab.testbed.sandbox import outer_pid
    from isn_lab.testbed.services import Services

    network = Network(Fabric(topology), links)
    services = Services(network, strategy, folder)
    services.start(seed, http=True)
    nodes: dict[str, dict[str, Any]] = {
        host: {"pid": pid, "environment": services.environment(host)}
        for host, pid in network.host_pids.items()
    }
    if network.guest:
        for host, node in nodes.items():
            node["entrance"] = network.guest.entrance(host)
    for switch, pid in network.switches.pids.items():
        environment = network.switches.environment(switch) | {"ISN_CONTROLLER": services.address}
        nodes[switch] = {"pid": pid, "environment": environment}
    yield {
        "version": STATE_VERSION,
        "pid": outer_pid(),
        "controller_pid": services.controller_pid,
        "nodes": nodes,
    }
    while True:  # process 1 inherits every orphan
        try:
            os.wait()
        except ChildProcessError:
            time.sleep(1)


def read_state(folder: Path) -> dict[str, Any]:
    require_root()
    try:
        state: dict[str, Any] = json.loads((folder / STATE_FILE).read_text())
    except (OSError, ValueError):
        state = {}
    if state.get("version", STATE_VERSION) != STATE_VERSION:
        raise UnavailableError(
            f"the lab in {folder} was started by another release; start it again"
        )
    if not state or _started(state["pid"]) != state["started"]:
        raise InputError(f"no lab is up in {folder}; start one with `isn-lab up --dir {folder}`")
    return state


def execute(folder: Path, name: str, command: list[str]) -> int:
    """Run a command in a host, in a router or beside the bridges, and return its exit status."""
    state = read_state(folder)
    if (node := state["nodes"].get(name)) is None:
        raise InputError(
            f"the lab has no host or switch {name!r}{suggestion(name, state['nodes'])}"
        )

    here = os.open(".", os.O_PATH)
    path = os.getcwd()
    inside = f"/proc/{state['pid']}/root/proc/{node['pid']}/ns"
    for fd in [os.open(f"{inside}/{kind}", os.O_RDONLY) for kind in ("net", "pid", "mnt")]:
        join_namespace(fd)
    os.chdir(path if os.path.isdir(path) else here)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*_FORWARDED, signal.SIGCHLD))

    def prepare() -> None:
        signal_on_parent_death(signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        environment = os.environ | node["environment"]
        entrance = node.get("entrance", [])  # into the guest, where the hosts have RoCE NICs
        process = subprocess.Popen([*entrance, *command], env=environment, preexec_fn=prepare)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None

    # The terminal signals the command itself; whatever else is sent here is passed on.
    while process.poll() is None:
        received = signal.sigwaitinfo((*_FORWARDED, signal.SIGCHLD))
        if received.si_signo != signal.SIGCHLD and received.si_code <= 0:
            process.send_signal(received.si_signo)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode
