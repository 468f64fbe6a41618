"""What the findings come to, job by job, after whatever could make that mislead."""

from collections.abc import Iterator
from typing import Any

from isn_controller.errors import counted
from isn_tools.plan.comparison import CURES

_MOST_JOBS = 5
#: Less than the first is no gain. What is within the second of ISN's time does nearly as well.
_GAIN = 1.02
_NEARLY = 1.1


def headline(found: dict[str, Any], are_queue_pairs_assumed: bool) -> dict[str, list[str]]:
    jobs = sorted(found["jobs"], key=lambda job: -gain(job))
    lines = [f"{job['job']}: {' '.join(_verdict(job, found))}" for job in jobs[:_MOST_JOBS]]
    if rest := jobs[_MOST_JOBS:]:
        lines.append(f"{counted(len(rest), 'other job')}: {gain(rest[0]):.2f}× at most.")
    return {"caveats": list(_caveats(found, are_queue_pairs_assumed)), "headline": lines}


def gain(times: dict[str, Any], over: str = "ecmp", of: str = "isn", compute: float = 0.0) -> float:
    """Return how many times as fast it is, or 0 if it has no flow with a way through."""
    after = compute + times[f"{of}_seconds"]["median"]
    return float((compute + times[f"{over}_seconds"]["median"]) / after) if after else 0.0


def _caveats(found: dict[str, Any], are_queue_pairs_assumed: bool) -> Iterator[str]:
    counts = found["counts"]
    if lost := counts["unreachable"]:
        yield (
            f"Unreachable: {lost:,} of {counted(counts['flows'], 'flow')}. A job with such a flow "
            "would not run, and the times leave them out."
        )
    if down := counts["links_down"]:
        yield f"Down: {counted(down, 'link')}."
    if counts["unsized"]:
        yield f"Sizes are assumed for {counts['unsized']:,} of {counted(counts['flows'], 'flow')}."
    if are_queue_pairs_assumed and any(job["queue_pairs"] for job in found["jobs"]):
        yield (
            "One queue pair a connection is assumed, which is NCCL's default. If you set "
            "NCCL_IB_QPS_PER_CONNECTION, give it as --qps."
        )


def _verdict(job: dict[str, Any], found: dict[str, Any]) -> Iterator[str]:
    whole = gain(job)
    if not whole:
        yield "no flow has a way through the fabric."
        return
    if lost := job["unreachable"]:
        yield f"it would not run, with {counted(lost, 'flow')} unreachable."
        yield f"With ISN the others are {whole:.2f}× as fast as under ECMP."
        return
    baseline = "ECMP"
    if job["queue_pairs"]:
        baseline += f" with {counted(job['queue_pairs'], 'queue pair')}"
    if whole >= _GAIN:
        yield f"with ISN its traffic is {whole:.2f}× as fast as under {baseline}."
    elif whole > 1 / _GAIN:
        yield f"ISN would gain nothing over {baseline}."
    else:
        yield f"with ISN its traffic is slower: {whole:.2f}× the speed of {baseline}."
    if compute := job["compute_seconds"]:
        yield f"A step is {gain(job, compute=compute):.2f}× as fast."
    if (crossing := gain(job, "ecmp_crossing", "isn_crossing")) > _NEARLY * whole:
        yield f"Part of it stays inside leaves; the flows that leave theirs gain {crossing:.2f}×."
    gains = sorted(filter(None, map(gain, job["patterns"])))
    if found["counts"]["unsized"] and gains and gains[-1] > _NEARLY * gains[0]:
        yield f"That rests on assumed sizes: its patterns gain {gains[0]:.2f}× to {gains[-1]:.2f}×."
    yield from _alternatives(job)


def _alternatives(job: dict[str, Any]) -> Iterator[str]:
    unit = "queue pairs a connection" if job["queue_pairs"] else "connections a flow"
    own = job["queue_pairs"] or 1
    cures = {key: f"{count} {unit}" for key, count in CURES.items() if count > own}
    if job["ordered_seconds"]:
        cures["ordered"] = "ranks in the order of their leaves (see `isn place --hosts`)"
    best = max(cures, key=lambda key: gain(job, "isn", key), default="isn")
    if (lead := gain(job, "isn", best)) > _NEARLY:
        yield f"Without ISN, {cures[best]} would be {lead:.2f}× as fast as ISN."
    elif gain(job) >= _GAIN:
        near = [key for key in cures if gain(job, key) < min(_NEARLY, gain(job) / _GAIN)]
        if "ecmp4" in near and "ecmp16" in near:
            near.remove("ecmp16")
        if near:
            either = ", or ".join(cures[key] for key in near)
            yield f"Without ISN, {either} would do nearly as well."
        elif "ecmp16" in cures:
            yield f"Over 16 {unit} it gains {gain(job, 'ecmp16'):.2f}×."
