"""Causes and their look-alikes, on modelled switches. tests/lab/test_explain.py has real jobs."""

from itertools import pairwise

import numpy as np
import pytest

from isn.v1.evidence_pb2 import Evidence, NicCounters, RankTime, Usage
from isn_controller.diagnosis.explain import explain
from isn_controller.diagnosis.reading import Reading
from isn_controller.diagnosis.roce.pairs import Pairs
from isn_controller.diagnosis.snapshot import JobSnapshot
from isn_controller.diagnosis.status import summarise
from isn_controller.flows.telemetry import Loads, Telemetry
from isn_controller.state.assembly import DaemonState
from isn_controller.state.sqlite import MEMORY, SqliteStore
from tests.support.fabrics import clos
from tests.support.tables import Bench

LINE_BPS = 100e9
RING = ["h1", "h5", "h2", "h6", "h3", "h7", "h4", "h8"]


class Ring(Bench):
    def __init__(self, spines=4, observe=False, **fields):
        super().__init__(clos(leaves=2, spines=spines, hosts_per_leaf=4), observe=observe)
        pairs = zip(RING, RING[1:] + RING[:1], strict=True)
        self.intents = [self.intent(*pair, id=pair[0], **fields) for pair in pairs]
        self.announce(*self.intents)

    def concerns(self):
        state = DaemonState(
            "", self.fabric, self.controller.settings, SqliteStore(MEMORY), None, list
        )
        state.leadership.install(self.fabric, self.controller)
        reading = Reading.of(state, self.controller, self.view(), self.now)
        return summarise(reading, Pairs(self.controller, reading.flows, 10, self.now)).attention

    def explained(self, usual=(1, 1), loads=None, ranks=(), counters=None, settle=14, **odd):
        """A flow is given as its part of the line rate, its part of the time, and other totals."""

        def usage(host, seconds):
            speed, part, *more = odd.get(host, usual)
            totals = {"busy_seconds": part, "backlogged_seconds": part, "observed_seconds": 1}
            totals |= {"sent_bytes": round(speed * part * LINE_BPS / 8), **dict(more)}
            return Usage(id=host, **{name: each * seconds for name, each in totals.items()})

        self.run(settle)
        controller, names = self.controller, self.fabric.port_names
        controller.telemetry["agent"] = telemetry = Telemetry([0])
        for seconds in (20, 30):
            report = Evidence(flows=[usage(host, seconds) for host in RING if usual])
            for rank, part in enumerate(ranks):
                times = {"observed_seconds": seconds, "communicating_seconds": part * seconds}
                report.ranks.append(RankTime(job="job", rank=rank, **times))
            rising = {name: rate * seconds for name, rate in (counters or {}).items()}
            report.nics.append(NicCounters(ip=self.fabric.addresses[0], **rising))
            telemetry.add(report.SerializeToString(), self.now - 30 + seconds)
        controller.traffic.loads = Loads()
        controller.traffic.loads.add(
            np.array([(loads or {}).get(n, 0) * LINE_BPS for n in names]), 0
        )
        return explain(JobSnapshot(controller, self.view(), "job", 10, self.now))


def test_a_job_that_fills_its_own_links_or_hardly_sends_is_not_the_networks_fault():
    ring = Ring()
    assert "as fast as its hosts' own links allow" in ring.explained().summary
    assert "no flow waits for it more than 2%" in ring.explained((0.3, 0.02)).summary
    assert "sent almost nothing" in ring.explained((0, 0)).summary


def test_a_link_that_is_down_is_only_a_note_while_there_is_room_without_it():
    ring = Ring(spines=5)
    ring.set_link("leaf1:5", False)
    answer = ring.explained()
    assert answer.verdict == "none" and answer.notes[0].links == ["leaf1:5"]


def test_one_failed_link_is_not_blamed_for_all_of_an_oversubscription():
    ring = Ring(spines=2)
    assert ring.explained((0.5, 1)).causes[0].text.endswith("2 flows of this job at 100Gbps.")
    wide = Ring(spines=4)
    wide.set_link("leaf1:5", False)
    wide.settle()
    slowed = {i.id: (0.5, 1) for i in wide.intents if wide.rate(i) < 0.6 * LINE_BPS}
    assert wide.explained(**slowed).verdict == "failed_link"
    wide.announce(*(wide.intent(a, b, p, job="x") for a, b in pairwise(RING) for p in (1, 2, 3)))
    causes = wide.explained((0.2, 1), {f"leaf1:{port}": 1 for port in (6, 7, 8)}).causes
    assert causes[0].kind == "bottleneck" and causes[-1].kind == "failed_link"


def test_a_host_that_is_cut_off_is_a_failed_link_with_no_other_evidence():
    ring = Ring()
    ring.set_link("leaf2:1", False)
    cause = ring.explained(None).causes[0]
    assert cause.kind == "failed_link" and "the link of h5:eth0 is down" in cause.text
    assert cause.links == ["h5:eth0"]


def test_a_slow_path_is_degraded_unless_all_are_slow_or_it_is_new():
    ring = Ring()
    assert "have just moved" in ring.explained((1, 0.3), h1=(0.3, 1), settle=1).summary
    (cause,) = ring.explained((1, 0.3), h1=(0.3, 1)).causes
    assert cause.kind == "degraded_link" and cause.links == ring.path(ring.intents[0])
    assert "no link is seen to be full" in ring.explained((0.3, 1)).summary


def test_a_job_that_claims_to_be_busy_is_named_for_the_room_that_it_keeps():
    ring = Ring()
    ring.announce(ring.intent("h8", "h5", job="old", can_pace=False), agent="other")
    (cause,) = ring.explained((1, 0.5), h1=(0.49, 1)).causes
    assert (cause.jobs, cause.links) == (["old"], ["leaf2:1"]) and "ISN paces" in cause.text


@pytest.mark.parametrize(
    ("options", "reason"), [({"can_pin": False}, "allow pinning"), ({"observe": True}, "observes")]
)
def test_ecmp_is_a_cause_only_where_it_slows_flows(options, reason):
    ring = Ring(**options)
    answer = ring.explained()
    assert answer.verdict == "none" and reason in answer.notes[0].text
    (cause,) = ring.explained((1, 0.5), {"leaf1:5": 1}, h1=(0.5, 1), h2=(0.5, 1)).causes
    assert cause.kind == "ecmp" and reason in cause.text and cause.cost == pytest.approx(0.5)


def test_nics_counters_are_a_cause_only_where_flows_are_not_measured():
    ring, counters = Ring(), {"notifications_received": 5000, "pauses_sent": 3}
    (cause,) = ring.explained(None, counters=counters).causes
    assert "5,000 congestion notifications received a second at h1:eth0." in cause.text
    answer = ring.explained(counters=counters)
    assert answer.verdict == "none" and answer.notes[0].kind == "congestion"
    assert "Pause counters: none came from h2:eth0" in " ".join(answer.unseen)


def test_unmeasured_flows_are_found_behind_a_full_link_by_the_switches_counters():
    ring = Ring(spines=2)
    ends = dict.fromkeys([*(f"{host}:eth0" for host in RING), *(f"leaf2:{p}" for p in "1234")], 0.5)
    assert ring.explained(None, ends).verdict == "unknown"
    assert ring.explained(None, ends | {"leaf1:5": 1}).causes[0].links == ["leaf1:5"]


def test_slow_ranks_are_told_from_ranks_that_all_compute_and_from_those_that_wait_in_turn():
    ring, light = Ring(), (1, 0.2)
    assert ring.explained(light, ranks=[0.2, 0.25, 0.2, 0.3]).verdict == "none"
    assert ring.explained(light, ranks=[0.8, 0.2, 0.8, 0.3]).causes[0].ranks == [1, 3]
    prompted = (*light, ("prompted_seconds", 0.6))
    assert ring.explained(light, h5=prompted, h2=prompted).causes[0].hosts == ["h5"]
    assert ring.explained(prompted).verdict == "none"
    unread = (1, 0.2, ("busy_seconds", 0.8), ("receiver_limited_seconds", 0.6))
    assert ring.explained(light, h1=unread, h8=unread).causes[0].hosts == ["h5"]
    behind_a_slow_link = ring.explained(light, h1=(0.2, 1), h5=prompted)
    assert [cause.kind for cause in behind_a_slow_link.causes] == ["degraded_link"]


def test_a_miswired_port_is_in_the_status_and_in_the_notes():
    ring = Ring()
    ring.driver.cabling.miswired[ring.fabric.port_names.index("leaf1:5")] = "spine2:1"
    (concern,) = ring.concerns()
    assert concern.text == "leaf1:5 is miswired: it leads to spine2:1, not spine1:1"
    assert concern.text in ring.explained().notes[0].text


def test_a_switchs_links_are_one_concern_if_they_are_many_or_all_and_out_for_one_cause():
    def concerns():
        ring.settle()
        return {each.subject: list(each.links) for each in ring.concerns() if each.kind == "link"}

    ring = Ring(spines=8)
    ports = [f"leaf1:{port}" for port in range(5, 10)]
    for port in ports[:4]:
        ring.set_link(port, False)
    assert concerns() == {port: [port] for port in ports[:4]}
    ring.set_link(ports[4], False)
    ring.controller.set_drained(ring.controller.network.cables_of(["spine8", "leaf2:11"]))
    assert concerns() == {
        "leaf1": ports,
        "spine8": ["leaf1:12", "leaf2:12"],
        "leaf2:11": ["leaf2:11"],
    }
    answer = ring.explained()
    said = " ".join(each.text for each in (*answer.causes, *answer.notes))
    assert said.count("5 links of leaf1 are down") == 1


def test_flows_that_may_not_be_pinned_have_no_way_through_a_dead_link_either():
    ring = Ring(can_pin=False)
    ring.set_link("leaf2:1", False)
    ring.settle()
    texts = {each.kind: each.text for each in ring.concerns()}
    assert texts["no_way"] == "job job has 2 flows with no way through: the link of h5:eth0 is down"
    assert texts["ecmp"].startswith("job job has 6 flows with no planned path")


def test_an_agents_reports_cover_a_minute_in_few_copies_and_go_stale():
    telemetry = Telemetry([])
    for now in range(0, 600, 2):
        telemetry.add(b"", now)
    spans = {598 - telemetry.span(seconds, 598)[0].at for seconds in range(2, 100)}
    assert {2, 10} < spans and len(spans) < 14 and 60 <= max(spans) <= 70
    assert telemetry.span(10, 620) is None


def test_a_flow_near_its_line_rate_that_resends_much_is_on_a_degraded_link():
    resending = (0.78, 1, ("retransmitted_bytes", round(0.15 * LINE_BPS / 8)))
    assert Ring().explained((1, 0.78), h1=resending).verdict == "degraded_link"


def test_slow_ranks_are_named_even_if_they_are_the_majority():
    (cause,) = Ring().explained((1, 0.2), ranks=[0.2, 0.2, 0.2, 0.8]).causes
    assert cause.ranks == [0, 1, 2]
