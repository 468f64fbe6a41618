"""The NCCL workloads' plans and checks, which need no guest."""

import ctypes
import subprocess
import threading
from collections import Counter, deque
from itertools import count

import pytest

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_lab.choices import Nics, Ring, Switching, Workload
from isn_lab.nccl.catalogue import plan
from isn_lab.nccl.exchange import COMPILE, SOURCE, Exchange, WrongDataError
from isn_lab.nccl.patterns import Stream, streams
from isn_lab.testbed.adapt import adapt
from tests.support.processes import run


def test_the_trees_are_nccls():
    def parents(channel):
        upward = [s for s in streams("tree", 12) if s.channel == channel][::2]
        return {stream.sender: stream.receiver for stream in upward}

    assert parents(0) == {8: 0, 4: 8, 10: 8, 2: 4, 6: 4, 1: 2, 3: 2, 5: 6, 7: 6, 9: 10, 11: 10}
    assert parents(1) == {3: 11, 7: 3, 1: 3, 9: 7, 5: 7, 10: 9, 8: 9, 6: 5, 4: 5, 2: 1, 0: 1}


@pytest.mark.parametrize("pattern", ["ring", "tree", "alltoall"])
@pytest.mark.parametrize("ranks", [2, 3, 8, 13])
def test_every_rank_receives_as_much_as_it_sends(pattern, ranks):
    found = streams(pattern, ranks)
    sent = Counter(stream.sender for stream in found)
    assert sent == Counter(stream.receiver for stream in found)
    assert sent.keys() == set(range(ranks)) and len(set(found)) == len(found)


def test_two_jobs_share_leaves_and_cross_them_at_every_hop():
    jobs = plan(Fabric(load_topology("leaf-spine-8")), Workload.NCCL_TWO_JOBS, Ring.CROSSING).jobs
    assert jobs == {"first": [[0, 4, 2, 6]], "second": [[1, 5, 3, 7]]}


@pytest.mark.parametrize(("name", "rate_bps"), [("leaf-spine-8", 10e6), ("fat-tree-4", 5e6)])
def test_links_are_slowed_to_what_the_guest_can_fill(name, rate_bps):
    topology, _ = adapt(load_topology(name), None, Switching.OVS, Nics.ROCE)
    assert {link.rate_bps for link in topology.links} == {rate_bps}


class Wire:
    """A transport that delivers the first messages, and only claims to deliver the rest."""

    def __init__(self, delivered):
        self.delivered = delivered
        self.offered = deque()
        self.arrived = 0
        self.numbers = count(1)
        word, cell = ctypes.c_size_t, ctypes.POINTER(ctypes.c_size_t)
        self.calls = [
            ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 6, cell)(self.isend),
            ctypes.CFUNCTYPE(ctypes.c_int, word, word, *[cell] * 6)(self.irecv),
            ctypes.CFUNCTYPE(ctypes.c_int, word, ctypes.POINTER(ctypes.c_int), word)(self.test),
        ]
        addresses = (ctypes.cast(call, ctypes.c_void_p) for call in self.calls)
        self.data_path = (ctypes.c_void_p * 3)(*addresses)

    def register(self, connection, address, size):
        return 1

    def irecv(self, connection, buffers, data, sizes, tags, regions, profiles, request):
        self.offered.append(data[0])
        request[0] = next(self.numbers)
        return 0

    def isend(self, connection, data, size, tag, region, profile, request):
        if self.offered:
            target = self.offered.popleft()
            if self.arrived < self.delivered:
                ctypes.memmove(target, data, size)
            self.arrived += 1
            request[0] = self.arrived
        return 0

    def test(self, request, done, sizes):
        done[0] = request <= self.arrived
        return 0


@pytest.mark.parametrize("delivered", [0, 6])
def test_missing_and_stale_data_are_caught(delivered, tmp_path):
    subprocess.run([*COMPILE, "-Werror", SOURCE, "-o", tmp_path / "exchange.so"], check=True)
    library, wire = ctypes.CDLL(tmp_path / "exchange.so"), Wire(delivered)
    sender, receiver = (
        Exchange(library, wire, rank, {Stream("tree", 0, 0, 1): 1}) for rank in (0, 1)
    )
    sending = threading.Thread(target=sender.take_turn, args=[delivered + 1])
    sending.start()
    with pytest.raises(WrongDataError, match=f"message {delivered} from rank 0 to rank 1 is wrong"):
        receiver.take_turn(delivered + 1)
    sending.join()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --workload nccl-ring", "add --nics roce"),
        ("run --nics roce --workload allreduce", "choose from nccl-ring"),
        ("run --nics roce --modes ecmp,cc", "mode cc paces flows"),
        ("run --nics roce --islands private", "do not go with --nics roce"),
        ("run --nics roce --ring fabric", "choose crossing or leaf"),
        ("job --dir /nonexistent --mode ideal", "choose one of ecmp, ecmp4, ecmp16, isn"),
    ],
)
def test_what_cannot_run_is_refused(line, message):
    done = run("isn-lab", *line.split())
    assert done.returncode == 2 and message in done.stderr
