import socket

import pytest

from isn_agent import Client
from isn_agent.linux.interfaces import local_addresses
from isn_agent.tcp import connections, sockets
from isn_agent.tcp.discovery import NicShare, NicShares


def test_the_kernels_table_agrees_with_the_sockets_own_figures():
    with socket.create_server(("127.0.0.4", 0)) as server:
        sock = socket.create_connection(server.getsockname(), source_address=("127.0.0.2", 0))
        with sock, server.accept()[0] as peer:
            peer.sendall(bytes(77))
            sock.sendall(bytes(1234))
            assert len(peer.recv(9999)) == 1234 and len(sock.recv(99)) == 77
            ends = ("127.0.0.2", "127.0.0.4", sock.getsockname()[1], server.getsockname()[1])
            (ours,) = [r for r in connections.read().values() if connections.ends(r) == ends]
            for seen in (connections.progress(ours), sockets.progress(sock)):
                assert (seen.received_bytes, seen.unsent_bytes, seen.sent_bytes) == (77, 0, 1234)
            assert ours[connections.MSS] == sock.getsockopt(socket.SOL_TCP, socket.TCP_MAXSEG)
    assert "127.0.0.1" in local_addresses()


@pytest.mark.parametrize("slowed", [1, 10])
def test_a_rings_flow_outweighs_those_that_only_serve_an_all_to_all(slowed):
    flows, shares = [NicShare("nic", 0, 1 / 7) for _ in range(7)], NicShares()
    for turn in range(40):
        in_ring = turn % 4 >= 2
        for flow in flows[:1] if in_ring else flows:
            flow.sent_bytes += (700_000 if in_ring else 100_000) // slowed
        shares.update(flows, turn)
    assert flows[0].value >= 0.5 and [flow.value for flow in flows[1:]] == [0.125] * 6


def test_the_client_works_to_no_effect_without_an_agent(monkeypatch, tmp_path):
    monkeypatch.setenv("ISN_AGENT", str(tmp_path / "none"))
    with Client() as client, socket.socket() as unconnected:
        route = client.steer("10.0.1.1", "10.0.2.1", 4791)
        assert not route.wait(60) and route.src_port == 0 and "no agent at" in route.reason
        with pytest.raises(OSError, match="not connected"):
            client.announce(unconnected)
    route.close()
    assert not client.steer("10.0.1.1", "10.0.2.1", 4791).wait(60)
