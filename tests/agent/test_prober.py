import asyncio
import socket

import pytest

from isn.v1 import agent_pb2, flow_pb2
from isn_agent.daemon import prober


def test_a_burst_waits_its_turn_and_a_flood_never_passes_800_in_half_a_second(monkeypatch):
    """The loop's clock is the test's, and moves a millisecond at a time."""
    now, sent_at, results = 100.0, [], []
    launch = prober._launch
    monkeypatch.setattr(prober, "_launch", lambda *given: sent_at.append(now) or launch(*given))
    ends = {"src": "127.0.0.2", "dst": "127.0.0.3", "dst_port": 9}
    probe = agent_pb2.Probe(ttl=1, protocol=flow_pb2.PROTOCOL_UDP, **ends)

    async def offer(sender, each_millisecond):
        nonlocal now
        for count in each_millisecond:
            for _ in range(count):
                sender.send(probe)
            now += 0.001
            await asyncio.sleep(0)

    async def scenario():
        asyncio.get_running_loop().time = lambda: now
        sender = prober.Prober(results.append)
        await offer(sender, [700] + [0] * 450)
        assert len(sent_at) == 700 and not results
        await offer(sender, [0] * 500 + [300] + [10] * 700 + [0] * 1000)

    asyncio.run(scenario())
    assert all(later - at > 0.499 for at, later in zip(sent_at, sent_at[800:], strict=False))
    assert len(sent_at) + len(results) == 8000
    assert results and all("beyond the agent's limits" in result.error for result in results)


def test_a_roce_probe_has_a_transport_header_and_its_traffic_class():
    async def send(probe):
        prober.Prober(pytest.fail).send(probe)

    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.3", 0))
        sock.setsockopt(socket.SOL_IP, socket.IP_RECVTOS, 1)
        sock.settimeout(5)
        ends = {"src": "127.0.0.2", "dst": "127.0.0.3", "dst_port": sock.getsockname()[1]}
        fields = {"qp_number": 0x123456, "traffic_class": 106}
        asyncio.run(send(agent_pb2.Probe(ttl=1, protocol=flow_pb2.PROTOCOL_UDP, **ends, **fields)))
        packet, ((_, _, tos),), _, _ = sock.recvmsg(100, 100)
    assert packet == bytes.fromhex("0a00ffff 00123456 00000000") + bytes(20) and tos == b"\x6a"
