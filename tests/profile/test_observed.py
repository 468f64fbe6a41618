"""Steps and shares from modelled sockets, through real meters. tests/lab has real jobs."""

import random

import pytest

from isn.v1.evidence_pb2 import Usage
from isn.v1.flow_pb2 import Intent
from isn.v1.operator_pb2 import Flow
from isn_agent.flows.progress import Progress
from isn_agent.flows.usage import Meter
from isn_controller.errors import InputError
from isn_tools.profile.file import load_profile
from isn_tools.profile.observed import Recording
from isn_tools.profile.profile import Pattern

RATE = 1e6
RING = [(f"h{i}:eth0", f"h{(i + 1) % 4}:eth0") for i in range(4)]
INCAST = [(f"h{i}:eth1", "h0:eth1") for i in (1, 2, 3)]


def progress(sends, now):
    begun = [(start, min(end, now)) for start, end in sends if start < now]
    busy, ago = sum(end - start for start, end in begun), now - begun[-1][1] if begun else now
    return Progress(round(ago * 1e3), busy_us=round(busy * 1e6), sent_bytes=round(busy * RATE))


def recorded(flows, tick=0.1, every=2.0, job="job"):
    """`flows` has each connection's times of sending. Every host's clock is set differently."""
    recording, meters = Recording(job), {}
    for turn in range(round(22 / tick)):
        now, listing = turn * tick, []
        for (src, dst), sends in flows.items():
            clock, sample = now + 1000 * int(src[1]) + 1, progress(sends, now)
            (meter := meters.setdefault((src, dst), Meter(clock, sample))).observe(clock, sample, 0)
            if now > 1 and not turn % round(every / tick):
                intent = Intent(id=f"{src}{dst}", src=src, dst=dst, collective="all_to_all")
                listing.append(Flow(agent=src, intent=intent, usage=Usage(**meter.totals())))
        recording.add(listing)
    return recording


def repeated(step, *sends):
    return [(i * step + a, i * step + b) for i in range(int(24 / step)) for a, b in sends]


@pytest.mark.parametrize(
    ("sends", "tick"),
    [
        ([(0.9, 1.3)], 0.03),
        ([(0.9, 1.3)], 0.5),
        ([(0.6, 0.7), (0.8, 0.9), (1.0, 1.1), (1.2, 1.3)], 0.1),
        ([(0.4, 0.7), (1.2, 1.3)], 0.1),
    ],
    ids=["one burst", "rare samples", "buckets", "two long pauses"],
)
def test_a_step_is_found_however_it_falls_among_samples_and_reports(sends, tick):
    draft = recorded(dict.fromkeys(RING, repeated(1.3, *sends)), tick).draft()
    assert draft.parts == {Pattern.RING: pytest.approx(0.4 * RATE, 0.03)}
    assert draft.step_seconds == pytest.approx(1.3, 0.02)
    assert draft.communication_share == pytest.approx(0.4 / 1.3, abs=0.02)


def test_a_mixed_jobs_step_holds_all_its_parts_and_their_overlap_counts_once(tmp_path):
    flows = dict.fromkeys(RING, repeated(1, (0, 0.3))) | dict.fromkeys(
        INCAST, repeated(2, (0.2, 0.6))
    )
    (file := tmp_path / "job.yaml").write_text(
        recorded(flows, job="a\nhosts: 9\x1b").draft().yaml()
    )
    profile = load_profile(file)
    assert dict(profile.parts) == pytest.approx({Pattern.RING: 6e5, Pattern.INCAST: 4e5}, 0.02)
    assert (profile.compute_seconds, profile.hosts) == (pytest.approx(1.1, 0.02), 4)


def test_chatter_on_a_connection_does_not_prolong_its_burst():
    meter = Meter(0.0, Progress())
    for turn in range(1, 100):
        sent = 50_000 * min(turn, 10) + 100 * turn
        meter.observe(turn * 0.03, Progress(busy_us=30_000 * turn, sent_bytes=sent), False)
    assert [spell["seconds"] for spell in meter.totals()["spells"]] == [pytest.approx(0.33)]


def test_a_checkpoint_does_not_change_the_bytes():
    sends = [send for send in repeated(1, (0.5, 0.8)) if not 9 < send[0] < 12]
    assert recorded(dict.fromkeys(RING, sends)).draft().parts[Pattern.RING] == pytest.approx(3e5)


def test_uneven_steps_are_known_by_their_bytes():
    for seed in range(5):
        rng = random.Random(seed)
        sends = [(start := i + rng.uniform(0, 0.4), start + 0.2) for i in range(24)]
        draft = recorded(dict.fromkeys(RING, sends)).draft()
        assert draft.parts == {Pattern.RING: pytest.approx(2e5, 0.01)}


def test_a_job_that_never_pauses_has_no_step_until_it_is_given():
    recording = recorded({pair: [(0, 99)] for pair in RING})
    draft = recording.draft()
    assert (draft.parts, draft.step_seconds) == ({Pattern.RING: None}, None)
    assert draft.communication_share == pytest.approx(1) and "Give --step" in draft.yaml()
    assert recording.draft(0.5).parts == {Pattern.RING: pytest.approx(RATE / 2)}


def test_no_step_is_made_up_from_irregular_bursts_or_missed_reports():
    rng = random.Random(1)
    starts = [0.0]
    while starts[-1] < 24:
        starts.append(starts[-1] + rng.uniform(0.3, 2))
    assert (
        not recorded({pair: [(s, s + s % 0.2) for s in starts] for pair in RING})
        .draft()
        .step_seconds
    )
    draft = recorded(dict.fromkeys(RING, repeated(1, (0, 0.5))), every=10).draft(1)
    assert draft.communication_share is None and draft.parts[Pattern.RING] == pytest.approx(5e5)


def test_flows_that_nobody_measures_give_what_they_declare():
    for size in (0, 5e6):
        recording = Recording("roce")
        recording.add(Flow(intent=Intent(src=a, dst=b, size_bytes=size)) for a, b in INCAST)
        assert recording.draft().parts == {Pattern.INCAST: size or None}


def test_a_silent_job_is_refused():
    with pytest.raises(InputError, match="sent nothing in 18 s"):
        recorded({pair: [] for pair in RING}).draft()
