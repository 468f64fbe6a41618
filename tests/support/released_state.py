"""State that a released daemon stored, and how it was made.

To record a release's: python -m tests.support.released_state ITS_ISN_COMMAND > FILE
"""

import json
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import grpc
from aetcd import rpc

from isn.v1.flow_pb2 import PROTOCOL_TCP, PROTOCOL_UDP, Intent
from isn_controller.state.cluster import Cluster
from tests.support.bridges import Bridges
from tests.support.clients import Operator, session
from tests.support.etcd import Etcd
from tests.support.processes import daemon, eventually

TOPOLOGY = "leaf-spine-8"
LEASE = ["--lease", 300]


def _intent(job, src, dst, **fields):
    fields = {"protocol": PROTOCOL_UDP, "dst_port": 4791} | fields
    return Intent(id=f"{job}-{src}", job=job, src=f"h{src}", dst=f"h{dst}", **fields)


STANDING = [
    _intent("standing", 4, 8, collective="ring"),
    _intent("standing", 8, 4, protocol=PROTOCOL_TCP, src_port=7, size_bytes=1e6, can_pace=False),
    _intent("disabled", 1, 2, weight=3, demand_bps=1e6),
]
#: With a spine drained and a link down, five flows each way share two spines. So some are striped.
_SPARE = {"src_port": 1000, "stripe_ports": [1001, 1002]}
AGENTS = {
    "steering": [
        _intent("steered", src, dst, can_reconnect=True, **_SPARE)
        for src, dst in ((1, 5), (2, 6), (3, 7))
    ],
    "pinning": [_intent("pinned", src, dst, **_SPARE) for src, dst in ((5, 1), (6, 2), (7, 3))],
    "connecting": [_intent("unconnected", 4, 7, can_reconnect=True, immovable=True)],
    "hôte/1": [_intent("données", 8, 3, src_port=9, taken_ports=[50_000])],
}
FLOWS = len(STANDING) + sum(map(len, AGENTS.values()))


def cut_link(bridges):
    bridges.vsctl("set", "Interface", "leaf1-6", "type=none")


@contextmanager
def announced(address):
    """The agents leave without withdrawing their flows."""
    with ExitStack() as stack:
        channel = stack.enter_context(grpc.insecure_channel(address))
        for name, intents in AGENTS.items():
            ask = stack.enter_context(session(channel, withdraw=False, agent=name))
            assert not ask(snapshot=True, intents=intents).rejections
        yield


def described(operator):
    """Return what the daemon says of all that it stores."""
    passing = ("state", "sent_bps", "usage", "queue_pair")  # the release has no queue pairs
    flows = {
        flow["id"]: {key: value for key, value in flow.items() if key not in passing}
        for flow in operator.flows()
    }
    links = operator.links()
    out = {link: why for link, why in operator.out_of_service().items() if why != "unknown"}
    orders = {key: links[key] for key in ("drained", "disabled_jobs", "notes")}
    return {"flows": flows, "out": out, **orders}


def _run(isn, folder, state):
    folder.mkdir()
    with (
        Bridges(folder, TOPOLOGY) as bridges,
        daemon(TOPOLOGY, "--state", state, *LEASE, isn=isn) as process,
    ):
        operator = Operator(process.address)
        bridges.connect(process.openflow)
        eventually(operator.forwarding)
        cut_link(bridges)
        eventually(operator.out_of_service)
        operator.call("Drain", target="spine1")
        operator.call("Submit", intents=STANDING)
        operator.call("Disable", job="disabled")
        with announced(process.address):
            operator.settled(FLOWS)
            time.sleep(2)  # for the last pass of planning, and the store
            operator.settled(FLOWS)
            said = described(operator)
        process.terminate()
        process.wait()
    return said


def _record(isn, folder):
    in_file = {"said": _run(isn, folder / "a", folder / "state.db")}
    with closing(sqlite3.connect(folder / "state.db")) as db:
        marks = [
            f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("application_id", "user_version")
        ]
        in_file["script"] = [*marks, *db.iterdump()]
    with (
        Etcd(folder, enable_grpc_gateway=True) as etcd,
        closing(Cluster(etcd.url, None)) as cluster,
    ):
        in_etcd = {"said": _run(isn, folder / "b", etcd.url)}
        entries = etcd.call("Range", rpc.RangeRequest(key=b"\0", range_end=b"\0")).kvs
        in_etcd["keys"] = {cluster.name(entry): entry.value.hex() for entry in entries}
    return {"sqlite": in_file, "etcd": in_etcd}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(_record(sys.argv[1], Path(scratch)), indent=1))
