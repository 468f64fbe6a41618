import socket
import time

import pytest

from isn_agent.flows.usage import Meter, clock_of
from isn_agent.linux import nics
from isn_agent.tcp import connections, sockets
from tests.support.processes import eventually


@pytest.fixture
def pair():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
        server.accept()[0] as far,
    ):
        yield near, far


def metered(sock):
    meter = Meter(time.monotonic(), sockets.progress(sock))

    def totals(idle=False):
        meter.observe(time.monotonic(), sockets.progress(sock), idle)
        return meter.totals()

    return totals


def test_a_flow_counts_its_bytes_and_bursts_and_a_prompt_that_it_leaves_unanswered(pair):
    (near, far), totals = pair, metered(pair[0])
    for _ in range(3):
        near.sendall(bytes(5000))
        far.recv(5000, socket.MSG_WAITALL)
        totals()
        time.sleep(0.06)
        last = totals(idle=True)
    assert (last["sent_bytes"], last["bursts"], last["prompted_seconds"]) == (15_000, 3, 0)
    far.sendall(b"ready")
    eventually(lambda: totals(idle=True)["prompted_seconds"] > 0.05)
    far.sendall(bytes(5000))
    eventually(lambda: len(near.recv(1 << 16, socket.MSG_PEEK)) == 5005)
    assert totals()["prompted_seconds"] == totals()["prompted_seconds"], "data is no prompt"


def test_a_receiver_that_does_not_read_is_not_taken_for_the_network(pair):
    (near, _), totals = pair, metered(pair[0])
    near.send(bytes(64 << 20), socket.MSG_DONTWAIT)
    eventually(lambda: (t := totals())["receiver_limited_seconds"] > 0.1 + t["backlogged_seconds"])
    port = near.getsockname()[1]
    readings = connections.read().values()
    (reading,) = (
        r for r in readings if (ends := connections.ends(r)) and ends[::2] == ("127.0.0.1", port)
    )
    seen, own = connections.progress(reading), sockets.progress(near)
    assert 0 < seen.receiver_limited_us <= seen.busy_us <= own.busy_us
    assert seen.sent_bytes + seen.unsent_bytes == pytest.approx(
        own.sent_bytes + own.unsent_bytes, 0.1
    )


def test_a_ranks_groups_share_a_clock_on_which_overlapping_operations_count_once():
    clock, same = clock_of("job", 3), clock_of("job", 3)
    clock.enter()
    same.enter()
    time.sleep(0.02)
    clock.leave()
    same.leave()
    inside = clock.totals()["communicating_seconds"]
    time.sleep(0.01)
    assert (
        0.02 <= inside == same.totals()["communicating_seconds"] < same.totals()["observed_seconds"]
    )


@pytest.mark.parametrize(
    "found",
    [
        {
            "rx_pause_ctrl_phy": 7,
            "rx_prio3_pause": 7,
            "rx_prio3_pause_duration": 99,
            "tx_prio0_pause": 2,
        },
        {
            "rx_pause_frames": 0,
            "rx_pfc_ena_frames_pri3": 3,
            "rx_pfc_ena_frames_pri5": 4,
            "tx_pause_frames": 2,
        },
        {"link_xoff_rx.nic": 7, "link_xon_rx.nic": 99, "tx_priority_3_xoff.nic": 2},
    ],
    ids=["mlx5", "bnxt_en", "ice"],
)
def test_pause_frames_by_each_drivers_names(found):
    assert nics.pauses(found) == {"pauses_received": 7, "pauses_sent": 2}


def test_roce_counters_are_those_of_the_interfaces_own_port(tmp_path):
    for port, interface, name in ((1, "eth0", "rp_cnp_handled"), (2, "eth1", "RxECNMrkd")):
        folder = tmp_path / f"rdma0/ports/{port}"
        for file, text in (("gid_attrs/ndevs/0", interface), (f"hw_counters/{name}", 5)):
            (folder / file).parent.mkdir(parents=True)
            (folder / file).write_text(f"{text}\n")
    assert nics.roce_files("eth1", tmp_path) == {"ecn_marked": folder / "hw_counters/RxECNMrkd"}
    assert nics.roce_files("eth2", tmp_path) == {}
