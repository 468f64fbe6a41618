"""Announced and discovered flows on real sockets, with the test in the controller's place."""

import asyncio
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from isn.v1 import agent_pb2, flow_pb2
from isn_agent import Client
from isn_agent.daemon.sidecar import Options, Sidecar
from isn_agent.settings import Enforce
from isn_agent.tcp import connections, guard, sockets
from isn_agent.tcp.ledger import Ledger
from isn_agent.tcp.pacer import Pacer
from isn_common import netlink
from synccl import Communicator
from tests.support.processes import free_port


@pytest.fixture
def pair():
    with socket.create_server(("127.0.0.4", 0)) as server:
        near = socket.create_connection(server.getsockname(), source_address=("127.0.0.2", 0))
        with near, server.accept()[0] as far:
            yield near, far


class Reports:
    def __init__(self):
        self.telemetry_sources = []
        self.intents = []
        self.idle = False

    def put(self, intent):
        self.intents.append(intent)

    def set_activity(self, activity):
        self.idle = activity.idle


def test_a_discovered_flow_keeps_its_rate_over_a_pause_that_the_controller_missed(pair, tmp_path):
    near, far = pair
    reports = Reports()

    async def until(condition, sending):
        for _ in range(2000):
            if condition():
                return
            with suppress(BlockingIOError):
                while far.recv(1 << 20, socket.MSG_DONTWAIT):
                    pass
            with suppress(BlockingIOError):
                near.send(bytes(1 << 17 if sending else 0), socket.MSG_DONTWAIT)
            await asyncio.sleep(0.01)
        pytest.fail("it never happened")

    async def scenario(pacer):
        options = Options(lambda: [os.getpid()], pacer, Enforce(True, True))
        sidecar = Sidecar(reports, options, set, None, 38)
        running = asyncio.create_task(sidecar.run())
        await until(lambda: reports.intents, sending=True)
        stripe = flow_pb2.Stripe(src_port=near.getsockname()[1], share=1, rate_bps=400e6)
        assignment = flow_pb2.Assignment(
            id=reports.intents[0].id, state=flow_pb2.STATE_CONFIRMED, paced=True, stripes=[stripe]
        )
        sidecar.take(agent_pb2.SessionResponse(lease_seconds=600, assignments=[assignment]))
        await until(lambda: sockets.pacing_bps(near), sending=True)
        rate = sockets.pacing_bps(near)
        await until(lambda: reports.idle and not sockets.pacing_bps(near), sending=False)
        await until(lambda: not reports.idle, sending=True)
        assert sockets.pacing_bps(near) == rate
        running.cancel()

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    guarding = threading.Thread(target=guard.watch, args=[theirs])
    guarding.start()
    with theirs, ExitStack() as stack:
        stack.callback(guarding.join)
        stack.enter_context(ours)
        asyncio.run(scenario(Pacer(ours, Ledger(tmp_path))))


@pytest.fixture(params=[104, 192], ids=["Linux 3.10", "Linux 4.14"])
def short_tcp_info(request, monkeypatch, tmp_path):
    real = socket.socket.getsockopt

    def getsockopt(sock, level, option, *size):
        value = real(sock, level, option, *size)
        is_info = (level, option) == (socket.SOL_TCP, socket.TCP_INFO)
        return value[: request.param] if is_info else value

    monkeypatch.setattr(socket.socket, "getsockopt", getsockopt)
    monkeypatch.setenv("ISN_AGENT", str(tmp_path / "none"))


def test_with_a_short_tcp_info_a_client_runs_unplanned_and_says_so_once(
    pair, short_tcp_info, caplog
):
    with Client() as client:
        client.announce(pair[0])
        client.announce(pair[0])
    (warning,) = caplog.messages
    assert "unplanned" in warning and "TCP_INFO" in warning


def test_with_a_short_tcp_info_collectives_work_and_count_their_bytes(short_tcp_info):
    meeting = f"127.0.0.1:{free_port()}"
    data = np.ones(100_000)

    def rank(number):
        with Communicator(number, 2, meeting, address=f"127.0.0.{2 + number}", timeout=30) as comm:
            assert set(comm.all_reduce(data.copy())) == {2}
            assert comm.statistics().received_bytes >= data.nbytes

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, range(2)))


def test_a_short_tcp_info_in_the_kernels_table_is_not_read_past_its_end(monkeypatch):
    info = netlink.pack_attribute(2, bytes(192))
    message = bytes(88) + info + netlink.pack_attribute(4, b"\xff" * 64)
    monkeypatch.setattr(connections, "dump", lambda *_: [(message, 0, len(message))])
    with pytest.raises(OSError, match="TCP_INFO"):
        connections.read()
