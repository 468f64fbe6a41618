"""Unmodified programs under a real agent and controller, on loopback addresses."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from isn_controller.api.client import Client
from tests.support.loopback import write_topology
from tests.support.processes import BIN, ORDINARY_USER, agent, daemon, eventually, started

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
    if victim != "controller":
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: job.caps() == UNPACED)
        time.sleep(0.5)
        assert job.caps() == UNPACED
    if victim == "agent":
        assert "the job goes on unplanned" in job.finish()


def test_workers_in_sessions_of_their_own_are_freed_when_the_group_is_killed(host):
    command = [BIN / "isn-agent", "run", "--", "setsid", "--fork", "--wait", *SENDER, *host.two]
    job = host.start("/usr/bin/setsid", *command)
    eventually(lambda: job.caps() == PACED)
    os.killpg(job.process.pid, signal.SIGKILL)
    eventually(lambda: job.caps() == UNPACED)


def test_of_nested_sidecars_the_inner_one_has_the_job(host):
    inner = [BIN / "isn-agent", "run", "--job", "inner", "--", *SENDER, *host.two]
    job = host.start("isn-agent", "run", "--job", "outer", "--", *inner)
    eventually(lambda: job.caps() == PACED)
    assert [flow["job"] for flow in host.flows()] == ["inner"] * 2


def test_without_the_right_to_pace_flows_are_still_reported_and_it_says_so_once(host):
    job = host.run(*host.two, UNDUMPABLE="1")
    eventually(lambda: len(host.flows()) == 2)
    time.sleep(1.5)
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
    eventually(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()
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
