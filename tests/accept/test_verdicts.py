"""What passes and fails, with made-up measurements. tests/lab/test_accept.py has real ones."""

import random
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

from isn.v1 import acceptance_pb2 as pb
from isn_controller.errors import InputError
from isn_tools.accept import reporting
from isn_tools.accept.criteria import Criteria
from isn_tools.accept.runner import Acceptance
from tests.support.fabrics import clos, with_down
from tests.support.hashing import routed

CRITERIA = Criteria(2, 1000, 19515, 0, 0, 0.001, 0.02, 0.9, 0.8)
SMALL = {"leaves": 3, "spines": 2, "hosts_per_leaf": 2}


class Session:
    """Every transfer does perfectly, until `spoil` changes its measurement."""

    def __init__(self, fabric, spoil):
        self.fabric, self._spoil, self.sent = fabric, spoil, []
        self.out_of_service, self.miswired, self.rounds, self.confirmed_cables = {}, {}, 0, 0
        self.nics = {
            nic: (pb.Machine(software={"kernel": "6"}), pb.Interface(ip=ip, mtu=9000))
            for nic, ip in enumerate(fabric.addresses)
        }

    def run(self, round_):
        self.rounds += 1
        self.sent.append(round_)
        perfect = {"received": 1000, "largest": 9000, "payload_bps": 1e11, "checked_bytes": 1}
        found = [pb.Measurement(round_trip_seconds=[1e-5], **perfect) for _ in round_.transfers]
        for transfer, measurement in zip(round_.transfers, found, strict=True):
            self._spoil(round_.traffic, list(transfer.path), measurement)
        return found


def judged(spoil=lambda *_: None, fabric=None, **criteria):
    session = Session(fabric or clos(**SMALL), spoil)
    result = Acceptance(session, replace(CRITERIA, **criteria), []).run(lambda _: None)
    result.sent = session.sent
    return result


def test_a_perfect_fabric_passes():
    assert judged().passed


def test_data_that_changes_once_is_a_fault():
    chances = [True]

    def spoil(traffic, _, found):
        found.corrupt = traffic == pb.TRAFFIC_BULK and bool(chances and chances.pop())

    assert [fault.check for fault in judged(spoil).faults] == ["data accuracy"]


def test_a_path_that_never_works_is_a_fault_though_its_links_pass_on_others():
    def spoil(_, path, found):
        if path[:2] == ["h1:eth0", "leaf1:3"]:
            found.received = 0

    (fault,) = judged(spoil).faults
    assert fault.check == "connectivity" and "h1:eth0 leaf1:3" in fault.symptom


def test_repeating_does_not_let_rare_loss_pass():
    rng = random.Random(0)

    def spoil(traffic, path, found):
        if traffic == pb.TRAFFIC_DATAGRAMS and "leaf1:3" in path:
            found.received -= sum(rng.random() < 0.005 for _ in range(1000))

    assert sum(judged(spoil).passed for _ in range(20)) <= 2


def test_a_fabric_in_two_parts_fails():
    (fault,) = judged(fabric=with_down(clos(**SMALL), "leaf1:3", "leaf1:4")).faults
    assert "no path joins h1:eth0" in fault.symptom
    alone = clos(leaves=2, spines=1, hosts_per_leaf=1)
    assert not judged(fabric=with_down(alone, "leaf1:2")).passed


def test_slow_hosts_blame_no_link():
    def spoil(_, __, found):
        found.payload_bps = 1e9

    faults = judged(spoil).faults
    assert "every path failed" in faults[0].symptom and not any(fault.links for fault in faults)


def test_a_failed_check_never_shows_only_the_figures_of_what_worked():
    assert judged().checks["coverage"].measured == "tested 12 of 12 links"
    parted = judged(fabric=with_down(clos(**SMALL), "leaf1:3", "leaf1:4")).checks
    assert parted["connectivity"].measured.startswith("1 fault; ")
    assert parted["coverage"].measured == "tested 10 of 12 links"


def test_coverage_counts_no_link_that_traffic_could_not_be_held_to():
    def spoil(_, path, found):
        if {"leaf1:3", "spine1:1"} & set(path):
            found.unplaced = "the switch has no room for a rule"

    coverage = judged(spoil).checks["coverage"]
    assert coverage.status == "failed"
    assert coverage.measured == "1 fault; no verdict on 1 of 12 links"
    assert coverage.figures == {"links": 11}


def test_streams_keep_within_the_switches_room_for_rules():
    for round_ in judged(fabric=clos(**SMALL, max_rules=30)).sent:
        visits = Counter(port.split(":")[0] for each in round_.transfers for port in each.path[1:])
        assert 2 * max(visits.values()) <= 30


def test_a_test_that_is_stopped_fails_and_hosts_words_stay_text_in_its_reports(tmp_path):
    def spoil(traffic, *_):
        if traffic == pb.TRAFFIC_BULK:
            raise InputError("it would disturb <script>\x1b")

    result = judged(spoil)
    assert not result.passed and result.checks["latency"].status == "passed"
    assert result.checks["coverage"].measured.endswith("no verdict on 12 of 12 links")
    reporting.write_html(page := tmp_path / "page.html", result, clos(**SMALL))
    reporting.write_junit(junit := tmp_path / "junit.xml", result)
    assert "&lt;script&gt;" in page.read_text() and "<script" not in page.read_text()
    assert ElementTree.parse(junit).find(".//failure").get("message").endswith(r"<script>\x1b")


def test_a_cut_that_a_router_reports_after_the_start_is_named_alone():
    def spoil(_, path, found):
        session.out_of_service[session.fabric.link_from["leaf1:3"] // 2] = "down"
        if {"leaf1:3", "leaf2:3"} & set(path):  # BGP leaves a spine that leads nowhere
            found.unplaced = "no port leads there"

    session = Session(routed(clos(leaves=2, spines=2, hosts_per_leaf=2)), spoil)
    faults = Acceptance(session, CRITERIA, []).run(lambda _: None).faults
    named = [(fault.check, fault.links) for fault in faults if fault.links]
    assert named == [("link state", [["leaf1:3", "spine1:1"]])]
