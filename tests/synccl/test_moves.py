"""Ranks on loopback, whose agent sends them to other ports all the time."""

import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from synccl import Communicator
from synccl.net import native
from tests.support.processes import free_port


class RestlessAgent:
    def __init__(self, path):
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(str(path))
        self.server.listen()
        self.taken, self.squatter = set(), socket.create_server(("127.0.0.2", 0))
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self.serve, args=self.server.accept()[:1], daemon=True
                ).start()

    def serve(self, sock):
        rng, intents, unread = random.Random(0), {}, b""
        sock.settimeout(0.01)
        with sock, suppress(OSError):
            sock.sendall(b'{"version": 1}\n')
            while True:
                with suppress(TimeoutError):
                    *lines, unread = (unread + sock.recv(1 << 16)).split(b"\n")
                    for intent in (
                        i for line in lines for i in json.loads(line).get("intents", ())
                    ):
                        intents[intent["id"]] = intent
                        self.taken.update(intent.get("taken_ports", ()))
                time.sleep(0.02)
                news = [self.assignment(rng, intent) for intent in intents.values()]
                sock.sendall(json.dumps({"lease_seconds": 3, "assignments": news}).encode() + b"\n")

    def assignment(self, rng, intent):
        choices = [
            intent["src_port"],
            *intent["stripe_ports"],
            *rng.sample(range(61_000, 65_000), 6),
        ]
        ports = rng.sample(choices, rng.randint(1, 3))
        if not self.taken and intent["src"] == "127.0.0.2":
            ports = [self.squatter.getsockname()[1]]
        stripes = [{"src_port": p, "share": 1 / len(ports), "payload_bps": None} for p in ports]
        return {"id": intent["id"], "state": "confirmed", "reason": "", "stripes": stripes}


@pytest.mark.parametrize("connections", [1, 2])
@pytest.mark.parametrize("in_c", [True, False])
def test_results_are_right_however_often_connections_move(tmp_path, monkeypatch, in_c, connections):
    monkeypatch.setattr(native, "is_built", lambda: in_c)
    agent, meeting = RestlessAgent(tmp_path / "a"), f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("ISN_AGENT", str(tmp_path / "a"))
    pattern = np.arange(600_000)

    def rank(number):
        options = {"address": f"127.0.0.{2 + number}", "connections": connections, "timeout": 30}
        with Communicator(number, 3, meeting, **options) as comm:
            ports, turn = set(), 0
            while comm.all_reduce(np.array([len(ports) < 30]).astype(int))[0]:
                assert (comm.all_reduce(pattern + number + turn) == 3 * (pattern + turn + 1)).all()
                parts = comm.all_to_all(pattern + number).reshape(3, -1)
                assert (parts == pattern.reshape(3, -1)[number] + np.arange(3)[:, None]).all()
                channels = comm._engine.steps.connections.channels.values()
                ports |= {out.sock.getsockname()[1] for channel in channels for out in channel}
                assert (turn := turn + 1) < 2000
            assert comm.statistics().received_bytes > turn * pattern.nbytes
            # The others leave while the root still has moves waiting.
            gathered = comm.gather(pattern + number)
            assert number or (gathered == pattern + np.arange(3)[:, None]).all()

    with agent.server, agent.squatter, ThreadPoolExecutor(3) as pool:
        list(pool.map(rank, range(3)))
        assert agent.squatter.getsockname()[1] in agent.taken
