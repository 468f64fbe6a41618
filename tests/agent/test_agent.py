"""A real rank's sockets, agent and controller, on loopback addresses."""

import json
import math
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from isn_agent.client.session import Session
from isn_agent.tcp import sockets
from tests.support.loopback import write_topology
from tests.support.processes import agent, daemon, eventually, free_port, run, run_json, started


class Host:
    def __init__(self, folder, stack):
        self.stack, self.port, self.path = stack, free_port(), folder / "agent.sock"
        self.topology = write_topology(folder, "100Gbps")
        self.start_controller()
        self.agent = stack.enter_context(agent(self.controller.address, self.path))
        self.server = stack.enter_context(socket.create_server(("127.0.0.4", 0)))
        self.senders = []

    def start_controller(self):
        options = ("--lease", "1", "--headroom", "0")
        self.controller = self.stack.enter_context(daemon(self.topology, *options, port=self.port))

    def sender(self, source, weight):
        sock = self.stack.enter_context(socket.socket())
        sock.setsockopt(socket.SOL_TCP, socket.TCP_MAXSEG, 1460)
        sock.bind((source, 0))
        sock.connect(self.server.getsockname())
        sock.setblocking(False)
        self.stack.callback((client := Session(source, weight)).close)
        self.senders.append((client, sock))

    def rates(self, busy=(0, 1)):
        """Keep some senders busy, and return all their caps in Gbit/s."""
        for client, sock in (self.senders[i] for i in busy):
            client.begin("collective", 0, {sock: 1})
        return [
            (bps := sockets.pacing_bps(sock)) and round(bps / 1e9, 1) for _, sock in self.senders
        ]

    def flows(self):
        return run_json("isn", "flows", "--controller", self.controller.address)["flows"]


#: 75 and 25 Gbit/s on the wire, at 1448 bytes of payload in 1538.
PACED, UNPACED = [70.6, 23.5], [None, None]


@pytest.fixture
def host(tmp_path_factory, monkeypatch):
    # These sockets send nothing, and must not be found to limit themselves.
    monkeypatch.setattr("isn_agent.flows.activity._WINDOW_SECONDS", 1000)
    with ExitStack() as stack:
        host = Host(tmp_path_factory.mktemp("a"), stack)
        monkeypatch.setenv("ISN_AGENT", str(host.path))
        host.sender("127.0.0.2", 3)
        host.sender("127.0.0.3", 1)
        eventually(lambda: host.rates() == PACED)
        yield host


def test_rates_follow_activity_and_go_with_the_rank(host):
    eventually(lambda: host.rates(busy=[1]) == UNPACED)
    eventually(lambda: host.rates() == PACED)
    host.senders[0][0].close()
    eventually(lambda: host.rates(busy=[1]) == UNPACED)
    assert [flow["job"] for flow in host.flows()] == ["127.0.0.3"]


@pytest.mark.parametrize("victim", ["controller", "agent"])
@pytest.mark.slow
def test_rates_lapse_while_isn_is_frozen_and_return_after(host, victim):
    getattr(host, victim).send_signal(signal.SIGSTOP)
    eventually(lambda: host.rates() == UNPACED)
    time.sleep(0.3)  # past the lease, and short of the agent's giving up on its stream
    getattr(host, victim).send_signal(signal.SIGCONT)
    eventually(lambda: len(host.flows()) == 2)
    eventually(lambda: host.rates() == PACED)


def test_closing_withdraws_flows_that_a_forked_child_still_holds(host):
    client, _ = host.senders[0]
    with started(
        "python", "-c", "input()", pass_fds=[client._link.sock.fileno()], stdin=subprocess.PIPE
    ):
        client.close()
        eventually(lambda: len(host.flows()) == 1)


@pytest.mark.slow
def test_flows_are_planned_again_after_either_is_killed_and_restarted(host):
    host.controller.kill()
    eventually(lambda: host.rates() == UNPACED)
    host.start_controller()
    eventually(lambda: host.rates() == PACED)
    host.agent.kill()
    eventually(lambda: host.rates() == UNPACED)
    with agent(host.controller.address, host.path, "--weight", "2") as again:
        eventually(lambda: host.rates() == [47.1, 47.1])
        again.terminate()
        assert again.wait(60) == 0
    assert not host.path.exists() and host.flows() == []


def talk(path, key, *messages):
    """Send messages to the agent, and return the first value that comes back under `key`."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(10)
        sock.connect(str(path))
        with suppress(BrokenPipeError, ConnectionResetError):
            for message in messages:
                sock.sendall(
                    (message if isinstance(message, str) else json.dumps(message)).encode() + b"\n"
                )
        return next(reply[key] for reply in map(json.loads, sock.makefile()) if key in reply)


def test_a_rank_that_talks_nonsense_is_told_why_and_disturbs_no_other(host):
    hello = {"version": 1}
    for cause, fields in {
        "unknown host 'zz'": {"dst": "zz"},
        "size -5 is negative": {"size_bytes": -5},
        "size is NaN": {"size_bytes": math.nan},
        "size_bytes cannot be 'big'": {"size_bytes": "big"},
        "src_port cannot be -1": {"src_port": -1},
        "colour cannot be": {"colour": 1},
        "mss must be": {"mss": 0},
    }.items():
        intent = {"id": "x", "src": "a", "dst": "b", **fields}
        (rejection,) = talk(host.path, "rejections", hello, {"intents": [intent]})
        assert rejection["id"] == "x" and cause in rejection["reason"]
    assert "version 1, not 9" in talk(host.path, "error", {"version": 9})
    assert "JSON object" in talk(host.path, "error", hello, [1])
    assert "must be a list" in talk(host.path, "error", hello, {"intents": 3})
    assert "limit" in talk(host.path, "error", hello, "x" * (5 << 20))
    eventually(lambda: host.rates() == PACED)
    second = run("isn-agent", "serve", "--socket", host.path)
    assert second.returncode == 2 and "another agent is serving" in second.stderr
