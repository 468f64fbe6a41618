"""Traffic to watch while leaf-spine-8 is broken. Tests and benchmarks share it."""

import json
import os
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from tests.lab.flows import TRAFFIC
from tests.lab.traffic import RING_BYTES
from tests.support.processes import eventually

RING = ("h1", "h5", "h2", "h6", "h3", "h7", "h4", "h8")


class AllReduce(ExitStack):
    """A SynCCL ring in which every hop crosses leaves. Every rank checks every sum."""

    def __init__(self, lab, *settings):
        super().__init__()
        self._lines = []
        self.ranks = [
            self.enter_context(
                lab.spawn(host, "env", *settings, *TRAFFIC, "ring", rank, stdout=subprocess.PIPE)
            )
            for rank, host in enumerate(RING)
        ]
        for rank in self.ranks:
            threading.Thread(target=self._read, args=[rank.stdout.fileno()], daemon=True).start()

    def _read(self, descriptor):
        with open(os.dup(descriptor)) as lines:
            for line in lines:
                self._lines.append(line)

    def ends(self):
        """Return when each round ended."""
        assert "wrong sum\n" not in self._lines and all(r.poll() is None for r in self.ranks)
        return list(map(float, self._lines))

    def rounds(self, count):
        """Wait for this many whole rounds, and return their bus bandwidth in bits a second."""
        first = len(self.ends())
        eventually(lambda: len(self.ends()) > first + count, 120)
        ends = self.ends()
        return count * RING_BYTES * 8 * 14 / 8 / (ends[first + count] - ends[first])


def _ends(port):
    """Return the host, leaf, addresses and ports of each end of a probe from a port of h1."""
    return [
        ("h1", "leaf1", "10.0.1.1", "10.0.2.1", port, 7001),
        ("h5", "leaf2", "10.0.2.1", "10.0.1.1", 7001, port),
    ]


def port_hashed_onto(lab, uplink):
    """Return a port whose probe takes this uplink from both leaves."""

    def taken(_, leaf, *header):
        flow = "in_port=1,udp,nw_src={},nw_dst={},udp_src={},udp_dst={}".format(*header)
        trace = lab.output(leaf, "ovs-appctl", "ofproto/trace", lab.bridge(leaf), flow)
        return f"{lab.bridge(leaf)}-{uplink} {uplink}/{trace.split()[-1]}:" in datapath

    datapath = lab.output("leaf1", "ovs-appctl", "dpif/show")
    return next(p for p in range(30_000, 30_400) if all(taken(*end) for end in _ends(p)))


class Heard:
    """What one end heard of the other's packets, which left a millisecond apart."""

    def __init__(self, arrivals):
        self.times, numbers = zip(*arrivals, strict=True)
        self.lost = max(numbers) - min(numbers) + 1 - len(numbers)

    def longest_gap(self, start, end):
        times = [start, *(at for at in self.times if start < at < end), end]
        return max(b - a for a, b in pairwise(times))


@contextmanager
def probing(lab, port):
    """Give a list that ends up holding what h1 and h5 heard."""
    pipes, heard = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, []
    with ExitStack() as stack:
        ends = [
            stack.enter_context(lab.spawn(host, *TRAFFIC, "tick", *to, **pipes))
            for host, _, _, *to in _ends(port)
        ]
        assert [end.stdout.readline() for end in ends] == ["flowing\n"] * 2
        yield heard
        for end in ends:
            end.stdin.close()
        heard += [Heard(json.loads(end.stdout.read())) for end in ends]


def set_link(lab, port, state):
    """Return the time just before."""
    switch, _, number = port.partition(":")
    before = time.monotonic()
    lab.output(switch, "ip", "link", "set", f"{lab.bridge(switch)}-{number}", state)
    return before
