"""The acceptance test's all-reduce, between threads."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain

from isn.v1 import acceptance_pb2 as pb
from isn_agent.acceptance.ring import all_reduce


def ring(ring_bytes, seconds, ranks=3):
    def one(rank):
        found, transfer = (
            pb.Measurement(),
            pb.Transfer(rank=rank, ranks=ranks, ring_bytes=ring_bytes),
        )
        all_reduce(links[rank][0], links[rank - 1][1], transfer, seconds, found)
        return found

    links = [socket.socketpair() for _ in range(ranks)]
    with ExitStack() as stack, ThreadPoolExecutor(ranks) as pool:
        for sock in chain(*links):
            stack.enter_context(sock).settimeout(seconds + 2)
        return list(pool.map(one, range(ranks)))


def test_every_rank_checks_all_its_bytes():
    found = ring(64_000, 60)
    assert [(each.checked_bytes, each.corrupt) for each in found] == [(64_000, False)] * 3


def test_a_ring_that_runs_out_of_time_reports_its_rate_so_far():
    for found in ring(1 << 40, 0.2):
        assert 0 < found.checked_bytes < 1 << 40 and found.payload_bps and not found.corrupt
