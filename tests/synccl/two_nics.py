"""A rank for test_nics.py. It prints what its NICs sent during some all-reduces, as JSON."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np

from synccl import Communicator


def sent_packets():
    rows = (line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return {row[0].rstrip(":"): int(row[10]) for row in rows}


with (
    warnings.catch_warnings(record=True) as warned,
    Communicator(timeout=float(sys.argv[1])) as comm,
):
    before = sent_packets()
    ports = set()
    for _ in range(int(sys.argv[2])):
        assert set(comm.all_reduce(np.ones(500_000))) == {comm.size}
        channels = comm._engine.steps.connections.channels.values()
        ports |= {out.sock.getsockname()[1] for channel in channels for out in channel}
    if comm.rank < 2:
        message = np.ones(500_000)
        comm.receive(message) if comm.rank else comm.send(message, 1)
    comm.barrier()
    sent = {name: count - before[name] for name, count in sent_packets().items()}
    planned = {flow.intent["src"] for flow in comm._engine.steps.connections.isn._flows.values()}
    comm.barrier()
sent["ports"] = len(ports)
print(json.dumps(sent | {"warned": [str(w.message) for w in warned], "planned": sorted(planned)}))
