"""`isn flows`, `status` and `explain` for queue pairs, in the real daemon, with samples made up."""

import json
import math

import grpc
import pytest

from isn.v1.evidence_pb2 import Evidence, QueuePairSample
from isn.v1.flow_pb2 import Activity
from tests.daemon.test_diagnosis import isn
from tests.support.clients import Operator, connection, session
from tests.support.processes import daemon, eventually


@pytest.fixture(scope="module")
def address():
    with daemon("leaf-spine-8", "--lease", "600") as process:
        yield process.address


def sample(number, **fields):
    usual = {"path_mtu": 4096, "observed_seconds": 60, "seconds_since_sample": 0}
    return QueuePairSample(id=str(number), **usual | fields)


def test_the_table_has_the_senders_and_counts_the_idle(address):
    intents = [each for number in range(2, 42, 2) for each in connection("wide", number)]
    idle = [Activity(id=str(number), idle=True) for number in range(6, 42)]
    samples = [
        sample(2, sent_pps=640, received_pps=10),
        sample(3, sent_pps=10, received_pps=640),
        sample(4, sent_pps=math.nan),
        sample(6, sent_pps=0, received_pps=0),
    ]
    with grpc.insecure_channel(address) as channel, session(channel, agent="wide") as ask:
        ask(intents=intents, activity=idle, evidence=Evidence(queue_pairs=samples))
        eventually(lambda: all(flow["path"] for flow in Operator(address).flows(["wide"])))
        _, *lines, rest = isn(address, "flows", "--job", "wide").splitlines()
        assert [line.split()[3:8] for line in lines] == [
            ["2>3", "50002", "planned", "ecmp", "640"],
            ["4>5", "50004", "planned", "ecmp", "unknown"],
            ["5>4", "50005", "planned", "ecmp", "unknown"],
        ]
        assert rest.startswith("wide: 37 queue pairs not shown")
        assert len(isn(address, "flows", "--job", "wide", "--all").splitlines()) == 41
        flows = json.loads(isn(address, "flows", "--job", "wide", "--json"))["flows"]
        rates = {flow["id"]: flow["queue_pair"]["sent_pps"] for flow in flows}
        assert (len(rates), rates["2"], rates["4"], rates["6"]) == (40, 640, None, 0)
        assert Operator(address).explain("wide", 10)["verdict"] == "unknown"


def test_an_agents_last_words_explain_its_job_after_both_have_gone(address):
    stuck = {"ended": True, "seconds_since_sent": 0.2, "seconds_since_received": 0.2}
    last = [
        sample(100, send_psn=500, receive_psn=7, seconds_since_failed=0.1, **stuck),
        sample(101, send_psn=7, receive_psn=400, **stuck),
        sample(999, seconds_since_failed=0.1, **stuck),  # it never held this one
    ]
    with grpc.insecure_channel(address) as channel, session(channel, agent="dying") as ask:
        ask(intents=connection("died", 100), evidence=Evidence())
        eventually(lambda: all(flow["path"] for flow in Operator(address).flows(["died"])))
        ask(withdrawn=["100", "101"])
        ask(evidence=Evidence(queue_pairs=last, last=True))
    answer = json.loads(isn(address, "explain", "died", "--json"))
    (cause,) = answer["causes"]
    assert (cause["queue_pairs"], cause["links"]) == (["h1:eth0/100"], ["h1:eth0", "leaf1:2"])
    assert "The job ended" in isn(address, "explain", "died")
    assert "job died had 1 queue pair fail" in isn(address, "status")
