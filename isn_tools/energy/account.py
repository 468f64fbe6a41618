"""The parts of `isn energy`'s document. Every figure in them carries its basis."""

from typing import Any

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.errors import InputError
from isn_tools.energy.figures import PHASES, Basis, Figure
from isn_tools.energy.meters import Meter
from isn_tools.energy.powers import Kind, joules
from isn_tools.energy.recording import Run
from isn_tools.energy.replay import Replay, Scenario, sent_bytes

Part = dict[str, Any]


def _split(kinds: list[Kind], seconds: FloatArray, scale: float, timed: Basis) -> Part:
    """Return the mean rank's seconds, and the joules of all, by phase and in total."""
    basis = Basis.ESTIMATED if timed is Basis.MEASURED else timed

    def figures(mask: FloatArray) -> Part:
        return {
            "seconds": Figure(float((seconds @ mask).mean()), timed),
            "joules": joules(kinds, seconds * mask * scale, basis),
        }

    phases = {name: figures(mask) for name, mask in zip(PHASES, np.eye(3), strict=True)}
    return {"phases": phases, "total": figures(np.ones(3))}


def recorded(run: Run, kinds: list[Kind], meters: list[Meter], notes: list[str]) -> Part:
    overlapped = float(np.mean([rank.overlapped_seconds for rank in run.ranks]))
    kind_of = {place: kind for kind in kinds for place in kind.members}
    ranks = []
    for place, rank in enumerate(run.ranks):
        own = [Kind(k.name, [0], k.watts, k.fit) for k in [kind_of.get(place)] if k]
        ranks.append(
            {
                "rank": rank.header.rank,
                "host": rank.header.host,
                "kind": own[0].name if own else rank.header.kind,
                **_split(own, rank.seconds[None], 1, Basis.MEASURED),
            }
        )
    return {
        "run": run.name,
        "size": run.size,
        "steps": run.steps,
        **_split(kinds, run.seconds, run.scale, Basis.MEASURED),
        "overlapped_seconds": Figure(overlapped, Basis.MEASURED),
        "ranks": ranks,
        "kinds": [_kind(run, kind) for kind in kinds],
        "sensors": [_sensor(meter, notes) for meter in meters],
    }


def _kind(run: Run, kind: Kind) -> Part:
    fit = kind.fit and {
        "samples": kind.fit.samples,
        **kind.fit.sensor._asdict(),
        "residual_watts": Figure(kind.fit.residual_watts, Basis.FITTED),
        "inseparable": [[PHASES[p] for p in group] for group in kind.fit.groups if len(group) > 1],
    }
    return {
        "name": kind.name,
        "ranks": [run.ranks[place].header.rank for place in kind.members],
        "watts": {name: kind.figure(phase) for phase, name in enumerate(PHASES)},
        "fit": fit,
    }


def _sensor(meter: Meter, notes: list[str]) -> Part:
    (energy, seconds), (began, ended) = meter.logged(), meter.span
    if seconds < 0.95 * (ended - began):
        notes.append(
            "The log has gaps, or covers only part of the run. Measured joules leave that time "
            "out; estimated ones include it."
        )
    return {
        "name": meter.name,
        "ranks": [rank.header.rank for rank in meter.ranks],
        "joules": Figure(energy, Basis.MEASURED),
        "covered_share": Figure(seconds / (ended - began), Basis.MEASURED),
    }


def _same_samples(run: Run, scenario: Scenario) -> float:
    """Return the steps in which a scenario trains on as many samples as the run did."""
    return run.steps * run.size / (scenario.ranks * scenario.work)


def predicted(run: Run, kinds: list[Kind], replay: Replay, scenario: Scenario) -> Part:
    step, scale = replay.predict(scenario), scenario.ranks / len(run.ranks)
    steps, bandwidth = _same_samples(run, scenario), None
    if scenario.bandwidth_bps:
        bandwidth = Figure(scenario.bandwidth_bps, Basis.STATED)
    elif replay.bandwidth_bps:
        bandwidth = Figure(replay.bandwidth_bps, Basis.FITTED)
    return {
        "size": scenario.ranks,
        "steps": steps,
        "bandwidth_bps": bandwidth,
        "step_seconds": {
            name: Figure(float(seconds), Basis.PREDICTED)
            for name, seconds in zip(PHASES, step.mean(axis=0), strict=True)
        },
        **_split(kinds, step * steps, scale, Basis.PREDICTED),
    }


def _saving(
    kinds: list[Kind], ecmp: FloatArray, isn: FloatArray, scale: float, timed: Basis
) -> Part:
    sides = {"ecmp": ecmp, "isn": isn, "saved": (ecmp - isn).round(6) + 0.0}
    return {name: _split(kinds, own, scale, timed)["total"] for name, own in sides.items()}


def recorded_saving(run: Run, ecmp: Run, kinds: list[Kind], notes: list[str]) -> Part:
    """Compare with the same job's run under ECMP, step for step and at this run's watts."""
    if [(r.header.rank, r.header.size) for r in run.ranks] != [
        (r.header.rank, r.header.size) for r in ecmp.ranks
    ]:
        raise InputError(
            f"{ecmp.name} has {len(ecmp.ranks)} of {ecmp.size} ranks, and {run.name} "
            f"{len(run.ranks)} of {run.size}; compare runs of the same ranks"
        )
    ours, theirs = (
        sum(sent_bytes(op, op.ranks or 1) for op in each.ranks[0].operations) / each.steps
        for each in (run, ecmp)
    )
    if abs(ours - theirs) > 0.1 * max(ours, theirs):
        raise InputError(
            f"a rank of {ecmp.name} sends {theirs:,.0f} bytes a step, and one of {run.name} "
            f"{ours:,.0f}; compare runs of the same job"
        )
    baseline = ecmp.seconds * run.steps / ecmp.steps
    work = baseline[:, :2].sum() / max(run.seconds[:, :2].sum(), 1e-9) - 1
    if abs(work) > 0.05:
        notes.append(
            f"Preprocessing and computing took {work:+.0%} in {ecmp.name}. "
            "That part of the difference is not the network's."
        )
    saving = _saving(kinds, baseline, run.seconds, run.scale, Basis.MEASURED)
    if ecmp.steps != run.steps:
        notes.append(f"The {ecmp.steps:,} steps of {ecmp.name} are scaled to {run.steps:,}.")
        for side in (saving["ecmp"], saving["saved"]):
            side["seconds"] = Figure(side["seconds"].value, Basis.ESTIMATED)
    return {"source": "runs", **saving}


def predicted_saving(
    run: Run,
    kinds: list[Kind],
    replay: Replay,
    scenario: Scenario,
    ecmp_bps: FloatArray,
    bps: float,
) -> Part:
    """Replay the run at the ring's simulated rates: ISN's, and ECMP's under its median hash."""

    def seconds(rate_bps: float) -> FloatArray:
        step = replay.predict(scenario._replace(bandwidth_bps=rate_bps))
        return step * _same_samples(run, scenario)

    rates, scale = np.quantile(ecmp_bps, [0.5, 0.9, 0.1], method="nearest"), scenario.ranks
    isn = seconds(bps)
    median, lucky, unlucky = (
        _saving(kinds, seconds(rate), isn, scale / len(run.ranks), Basis.PREDICTED)
        for rate in rates.tolist()
    )
    median["ecmp"]["bandwidth_bps"] = Figure(float(rates[0]), Basis.PREDICTED)
    median["isn"]["bandwidth_bps"] = Figure(bps, Basis.PREDICTED)
    return {
        "source": "topology",
        **median,
        "saved_lucky_hash": lucky["saved"],
        "saved_unlucky_hash": unlucky["saved"],
    }
