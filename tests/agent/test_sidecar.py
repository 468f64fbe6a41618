"""Unmodified programs under a real agent and controller, on loopback addresses."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from isn_agent.linux import processes
from isn_tools.client import Client
from tests.support.loopback import write_topology
from tests.support.processes import BIN, ORDINARY_USER, agent, daemon, eventually, run, started

SENDER = [sys.executable, Path(__file__).with_name("sender.py")]
#: Two flows into one 100 Mbit/s NIC, at 1448 bytes of payload in 1538.
PACED, UNPACED = [47, 47], [None, None]


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    topology = write_topology(tmp_path_factory.mktemp("fabric"), "100Mbps")
    with daemon(topology, "--lease", "1", "--headroom", "0") as process:
        yield process


class Job:
    def __init__(self, process):
        self.process = process

    def ask(self, line="caps"):
        print(line, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def caps(self):
        return self.ask()["caps"]

    def kill_agent(self, pid):
        """Return once the guard, a thread of the supervisor, has done all that it will."""
        threads = Path("/proc", str(self.process.pid), "task")
        assert len(os.listdir(threads)) > 1
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: len(os.listdir(threads)) == 1)

    def finish(self):
        """End the job, and return what was written to standard error."""
        errors = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == 0
        return errors


class Host:
    def __init__(self, stack, controller):
        self.stack, self.controller = stack, controller
        self.port = self.sink("127.0.0.4")
        self.two = [f"127.0.0.{i}>127.0.0.4:{self.port}" for i in (2, 3)]

    def sink(self, address):
        server = self.stack.enter_context(socket.create_server((address, 0)))

        def drain(sock):
            with sock, suppress(OSError):
                while sock.recv(1 << 20):
                    pass

        def accept():
            with suppress(OSError):
                while True:
                    threading.Thread(target=drain, args=(server.accept()[0],), daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return server.getsockname()[1]

    def start(self, *command, **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment |= {"ISN_CONTROLLER": self.controller.address}
        return Job(
            self.stack.enter_context(started(*command, env=os.environ | environment, **pipes))
        )

    def run(self, *specs, options=(), **environment):
        command = [*ORDINARY_USER, BIN / "isn-agent", "run", *options, "--", *SENDER, *specs]
        return self.start(*command, **environment)

    def flows(self):
        return Client(self.controller.address).flows()

    def agents(self):
        return Client(self.controller.address).status()["agents"]


@pytest.fixture
def host(controller):
    with ExitStack() as stack:
        host = Host(stack, controller)
        eventually(lambda: not host.flows())
        yield host


def test_bulk_is_found_and_paced_and_the_rest_is_left_alone(host):
    outside = f"127.0.0.2>127.0.0.9:{host.sink('127.0.0.9')}"
    bystander = host.start(*ORDINARY_USER, *SENDER, f"{host.two[0]},cap=1000000")
    specs = (f"{host.two[0]},mapped", host.two[1], f"{host.two[1]},chatter", outside)
    job = host.run(*specs, SLURM_JOB_ID="4711")
    eventually(lambda: job.caps() == [*PACED, None, None])
    assert [(f["job"], f["src"], f["dst"], f["dst_port"]) for f in host.flows()] == [
        ("4711", source, "c:lo", host.port) for source in ("a:lo", "b:lo")
    ]
    assert bystander.caps() == [8]
    assert job.finish() == "" and host.flows() == []


def test_weights_hold_between_jobs_and_a_connection_wakes_unpaced(host):
    heavy = host.run(host.two[0], options=("--job", "heavy", "--weight", 3))
    light = host.run(host.two[1], options=("--job", "light"))
    eventually(lambda: heavy.caps() + light.caps() == [71, 24])
    light.ask("pause")
    eventually(lambda: heavy.caps() + light.caps() == UNPACED)
    assert light.ask("resume")["caps"] == [None]
    eventually(lambda: heavy.caps() + light.caps() == [71, 24])


def test_a_programs_own_cap_is_kept_and_put_back(host):
    job = host.run(f"{host.two[0]},cap=2500000", f"{host.two[1]},cap=10000000")
    eventually(lambda: job.caps() == [20, 47])
    os.kill(job.ask()["parent"], signal.SIGKILL)
    eventually(lambda: job.caps() == [20, 80])


@pytest.mark.parametrize("victim", ["agent", "supervisor", "controller"])
@pytest.mark.slow
def test_no_socket_stays_throttled_when_a_part_stalls_or_dies(host, victim):
    job = host.run(*host.two)
    pids = {"agent": job.ask()["parent"], "supervisor": job.process.pid}
    pid = pids.get(victim, host.controller.pid)
    eventually(lambda: job.caps() == PACED)
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: job.caps() == UNPACED)
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: job.caps() == PACED)
    if victim == "agent":
        job.kill_agent(pid)
        assert job.caps() == UNPACED
        assert "the job goes on unplanned" in job.finish()


def test_workers_in_sessions_of_their_own_are_freed_when_the_group_is_killed(host):
    command = [BIN / "isn-agent", "run", "--", "setsid", "--fork", "--wait", *SENDER, *host.two]
    job = host.start("/usr/bin/setsid", *command)
    eventually(lambda: job.caps() == PACED)
    os.killpg(job.process.pid, signal.SIGKILL)
    eventually(lambda: job.caps() == UNPACED)


def kill_together(*pids):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)


def test_the_next_run_frees_workers_that_outlived_an_agent_and_its_guard(host, tmp_path):
    command = ["isn-agent", "run", "--", "sh", "-c", '"$@"; true', "sh", *SENDER, *host.two]
    job = host.start(*command, TMPDIR=str(tmp_path))
    eventually(lambda: job.caps() == PACED)
    kill_together(job.process.pid, processes.status(job.ask()["parent"]).parent)
    eventually(lambda: not host.flows())
    assert job.caps() == PACED
    later = host.start("isn-agent", "run", "--", "cat", TMPDIR=str(tmp_path))
    eventually(lambda: job.caps() == UNPACED, 20)
    later.finish()
    assert not os.listdir(tmp_path)


def test_the_guard_keeps_a_cap_that_the_program_set_after_the_agents(host):
    job = host.run(*host.two)
    eventually(lambda: job.caps() == PACED)
    job.kill_agent(job.ask("cap=1000000")["parent"])
    assert job.caps() == [8, None]


def test_a_socket_that_is_announced_while_paced_is_left_with_no_cap(host):
    job = host.run(*host.two)
    eventually(lambda: job.caps() == PACED)
    job.ask("announce")
    eventually(lambda: "announced" in [flow["job"] for flow in host.flows()])
    eventually(lambda: job.caps() == PACED)
    job.ask("pause")
    eventually(lambda: job.caps() == UNPACED, 20)
    job.ask("resume")
    eventually(lambda: job.caps() == PACED)
    job.ask("cap=1000000")
    assert job.ask("close")["caps"][0] == 8


def test_of_nested_sidecars_the_inner_one_has_the_job(host):
    inner = [BIN / "isn-agent", "run", "--job", "inner", "--", *SENDER, *host.two]
    job = host.start("isn-agent", "run", "--job", "outer", "--", *inner)
    eventually(lambda: job.caps() == PACED)
    assert [flow["job"] for flow in host.flows()] == ["inner"] * 2


def test_without_the_right_to_pace_flows_are_still_reported_and_it_says_so_once(host):
    job = host.run(*host.two, UNDUMPABLE="1")
    eventually(lambda: len(host.flows()) == 2)
    # The flows have been planned, and the agent goes on to look at them and report twice more.
    for order, idle in (("resume", False), ("pause", True), ("resume", False)):
        job.ask(order)
        eventually(lambda idle=idle: [flow["idle"] for flow in host.flows()] == [idle, idle])
    assert job.caps() == UNPACED and [flow["paced"] for flow in host.flows()] == [False, False]
    (warning,) = job.finish().splitlines()
    assert "only pinned" in warning and "CAP_SYS_PTRACE" in warning


def test_a_socket_that_is_announced_is_not_also_discovered(host):
    script = f"""
import isn_agent, socket, sys, threading
sock = socket.create_connection(("127.0.0.4", {host.port}), source_address=("127.0.0.2", 0))
def send():
    while True: sock.sendall(bytes(65536))
threading.Thread(target=send, daemon=True).start()
input()
isn_agent.Client("announced").announce(sock)
input()"""
    job = host.start("isn-agent", "run", "--job", "found", "--", sys.executable, "-c", script)
    eventually(lambda: [flow["job"] for flow in host.flows()] == ["found"])
    print(file=job.process.stdin, flush=True)
    eventually(lambda: [flow["job"] for flow in host.flows()] == ["announced"])


@pytest.fixture
def cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    root = Path(next(row[1] for row in mounts if row[2] == "cgroup2"))
    (folder := root / f"isn-test-{os.getpid()}" / "step").mkdir(parents=True)
    yield folder
    for child in filter(Path.is_dir, folder.parent.iterdir()):
        eventually(lambda child=child: not (child / "cgroup.procs").read_text())
        child.rmdir()
    folder.parent.rmdir()


@pytest.mark.root
@pytest.mark.parametrize("by", ["user", "cgroup"])
def test_serve_looks_after_a_user_or_a_cgroup_under_a_guard(cgroup, host, tmp_path, by):
    chosen = ["--user", ORDINARY_USER[1].partition("=")[2]]
    chosen = chosen if by == "user" else ["--cgroup", cgroup.parent]
    bystander = host.start(*SENDER, f"{host.two[0]},cap=1000000")
    job = host.start(*ORDINARY_USER, *SENDER, *host.two)
    (cgroup / "cgroup.procs").write_text(str(job.process.pid))
    with agent(host.controller.address, tmp_path / "agent.sock", *chosen) as serving:
        eventually(lambda: job.caps() == PACED)
        assert len(host.flows()) == 2 and bystander.caps() == [8]
        serving.kill()
        eventually(lambda: job.caps() == UNPACED)


@pytest.mark.root
def test_the_next_serve_lifts_the_caps_of_a_killed_one_and_no_others(cgroup, host, tmp_path):
    specs = (host.two[0], f"{host.two[0]},cap=10000000", host.two[1], host.two[1])
    job = host.start(*SENDER, *specs)
    (cgroup / "cgroup.procs").write_text(str(job.process.pid))
    path = tmp_path / "agent.sock"
    with agent(host.controller.address, path, "--cgroup", cgroup) as serving:
        eventually(lambda: job.caps() == [24] * 4)
        eventually(lambda: host.agents() == 1)
        with agent(host.controller.address, tmp_path / "neighbour.sock"):
            eventually(lambda: host.agents() == 2)  # it looks for abandoned caps before it connects
            assert job.caps() == [24] * 4
        kill_together(serving.pid, *processes.living(serving.pid))
    assert job.ask("cap=1000000")["caps"] == [8, 24, 24, 24]
    with agent(host.controller.address, path):
        eventually(lambda: job.caps() == [8, 80, None, None], 20)
        eventually(lambda: not list(tmp_path.glob("isn-caps-*")))


def in_a_pod(cgroup, *steps):
    """Return a prefix that enters a sibling cgroup, and makes it the root of a new namespace."""
    (pod := cgroup.parent / "pod").mkdir()
    script = " && ".join([*steps, 'exec "$@"'])
    enter = f'echo $$ >{pod}/cgroup.procs && exec unshare --cgroup --mount "$@"'
    return ["/bin/sh", "-c", enter, "sh", "sh", "-c", script, "sh", BIN / "isn-agent", "serve"]


@pytest.mark.root
def test_serve_finds_a_cgroup_by_the_hosts_name_from_inside_a_pod(cgroup, host, tmp_path):
    host.start(*SENDER, f"{host.two[0]},cap=1000000")
    job = host.start(*SENDER, *host.two)
    (cgroup / "cgroup.procs").write_text(str(job.process.pid))
    options = ["--socket", tmp_path / "agent.sock", "--cgroup", f"/{cgroup.parent.name}"]
    host.start(*in_a_pod(cgroup), *options, "--no-lldp")
    eventually(lambda: job.caps() == PACED, 30)
    assert len(host.flows()) == 2


@pytest.mark.root
def test_a_pod_without_the_hosts_cgroups_is_told_to_mount_them(cgroup, tmp_path):
    own_tree = ["umount -R -l /sys/fs/cgroup", "mount -t cgroup2 none /sys/fs/cgroup"]
    options = ["--socket", tmp_path / "agent.sock", "--cgroup", f"/{cgroup.parent.name}"]
    done = run(*in_a_pod(cgroup, *own_tree), *options, "--no-lldp", timeout=20)
    assert done.returncode == 2 and "mount the host's /sys/fs/cgroup" in done.stderr
