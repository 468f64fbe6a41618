"""What `isn status` says of queue pairs. It reads few samples, and sends no probe."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from isn.v1.diagnosis_pb2 import Concern
from isn_controller.diagnosis.explain import LEAST_COST
from isn_controller.diagnosis.messages import duration
from isn_controller.diagnosis.roce import collisions
from isn_controller.diagnosis.roce.loads import Loads
from isn_controller.diagnosis.roce.pairs import Pairs
from isn_controller.errors import counted, some
from isn_controller.flows.intents import OBSERVING, WHY_DISABLED, Mechanism
from isn_controller.flows.offers import WHY_RECEIVES

#: A failure needs attention for so long.
NEWS_SECONDS = 600.0
_MOST_CUTS, _MOST_READ = 8, 2048
#: A receiver's credits are less than this part of its NIC's packets.
_LEAST_SHARE = 1 / 32


def failures(failed: Iterable[tuple[str, float]], now: float) -> Iterator[Concern]:
    """`failed` has a job and a time for each queue pair, oldest first."""
    by_job = defaultdict(list)
    for job, at in failed:
        if now - at < NEWS_SECONDS:
            by_job[job].append(at)
    for job, times in reversed(by_job.items()):
        text = (
            f"job {job} had {counted(len(times), 'queue pair')} fail, {duration(now - times[-1])} "
            "ago; `isn explain` says why"
        )
        yield Concern(kind="queue_pairs_failed", subject=job, text=text)


def concerns(pairs: Pairs) -> list[Concern]:
    return [*_collisions(pairs), *_not_steered(pairs)] if pairs.is_busy.any() else []


def _collisions(pairs: Pairs) -> Iterator[Concern]:
    cuts = collisions.likeliest_cuts(pairs, _MOST_CUTS)
    rows = collisions.neighbours(pairs, cuts)
    while len(rows) > _MOST_READ and len(cuts) > 1:
        cuts = cuts[: len(cuts) // 2]
        rows = collisions.neighbours(pairs, cuts)
    if not cuts:
        return
    for found in collisions.contentions(pairs, Loads(pairs, pairs.with_peers(rows))):
        links = [link for link in found.links if pairs.graph.cut[link] in cuts]
        if links and found.roomy and found.cost >= LEAST_COST:
            jobs = some(sorted({pair.job for pair in found.pairs}))
            text = f"job {jobs}: {collisions.describe(pairs, found)}"
            subject = pairs.fabric.port_names[found.links[0]]
            yield Concern(kind="collision", subject=subject, text=text, links=[subject])


def _not_steered(pairs: Pairs) -> Iterator[Concern]:
    flows, graph = pairs.flows, pairs.graph
    leaf = graph.head[graph.nic_link]
    matters = pairs.is_busy & (leaf[flows.src] != leaf[flows.dst])
    is_hashed = (flows["mechanism"] == Mechanism.ECMP) & (flows["nic_share"] >= _LEAST_SHARE)
    rows = np.flatnonzero(matters & is_hashed)
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    for job, why, turn in zip(
        *(flows[name][rows].tolist() for name in ("job", "why_not_steered", "turn")), strict=True
    ):
        if turn and not why:
            why = "the switches hash their ports differently now"
        if why not in ("", OBSERVING, WHY_DISABLED, WHY_RECEIVES):
            reasons[job][why] += 1
    for job, counts in sorted(reasons.items()):
        text = f"job {job} has {counted(counts.total(), 'busy queue pair')} not steered: "
        text += counts.most_common(1)[0][0]
        if len(counts) > 1:
            text += f", and {counted(len(counts) - 1, 'other reason')}"
        yield Concern(kind="not_steered", subject=job, text=text)
