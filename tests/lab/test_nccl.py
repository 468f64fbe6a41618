"""The NCCL workloads' plans and checks, which need no guest."""

import ctypes
from collections import Counter

import pytest

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_lab.choices import Nics, Ring, Switching, Workload
from isn_lab.nccl.catalogue import plan
from isn_lab.nccl.patterns import Stream, streams
from isn_lab.nccl.rank import Receiver, Sender, WrongDataError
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
        self.offered = []

    def register(self, connection, address, size):
        return 1

    def receive(self, connection, region, address, size):
        self.offered.append(address)
        return 1

    def send(self, connection, region, address, size):
        target = self.offered.pop(0)
        if self.delivered:
            self.delivered -= 1
            ctypes.memmove(target, address, size)
        return 1

    def is_done(self, request):
        return True


@pytest.mark.parametrize("delivered", [0, 6])
def test_missing_and_stale_data_are_caught(delivered):
    wire, stream = Wire(delivered), Stream("ring", 0, 0, 1)
    sender, receiver = Sender(wire, stream, 1), Receiver(wire, stream, 1)
    with pytest.raises(WrongDataError, match=f"message {delivered} from rank 0"):
        for goal in range(1, 10):
            receiver.progress(goal)
            sender.progress(goal)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --workload nccl-ring", "add --nics roce"),
        ("run --nics roce --workload allreduce", "choose from nccl-ring"),
        ("run --nics roce --modes ecmp,cc", "mode cc paces flows"),
        ("run --nics roce --islands private", "do not go with --nics roce"),
        ("run --nics roce --ring fabric", "choose crossing or leaf"),
        ("job --dir /nonexistent --mode ideal", "choose one of ecmp, ecmp16, isn"),
    ],
)
def test_what_cannot_run_is_refused(line, message):
    done = run("isn-lab", *line.split())
    assert done.returncode == 2 and message in done.stderr
