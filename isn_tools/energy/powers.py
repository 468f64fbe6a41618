"""Each rank's watts in each phase: stated in the options, fitted, or from the inventory."""

import re
from dataclasses import dataclass

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.errors import InputError, some, suggestion
from isn_controller.topology.inventory import Inventory
from isn_controller.topology.units import parse_power
from isn_tools.energy.figures import PHASES, Basis, Figure
from isn_tools.energy.fitting import MIN_SAMPLES, SIGMAS, Fit, fit_powers, shift_option
from isn_tools.energy.meters import Meter
from isn_tools.energy.recording import Run

Stated = list[tuple[str, FloatArray]]


@dataclass
class Kind:
    """Ranks that have the same watts."""

    name: str
    #: Places in the run's list of ranks.
    members: list[int]
    watts: FloatArray
    fit: Fit | None

    def figure(self, phase: int) -> Figure:
        if self.fit and any(phase in group for group in self.fit.groups):
            error = SIGMAS * float(self.fit.covariance[phase, phase]) ** 0.5
            return Figure(float(self.watts[phase]), Basis.FITTED, error)
        return Figure(float(self.watts[phase]), Basis.STATED)


def joules(kinds: list[Kind], seconds: FloatArray, basis: Basis) -> Figure | None:
    """Return the energy of so many seconds by rank and phase, or None without watts."""
    if not kinds:
        return None
    total = 0.0
    by_fit: dict[str, tuple[Fit, FloatArray]] = {}
    for kind in kinds:
        own = seconds[kind.members].sum(axis=0)
        total += float(own @ kind.watts)
        if kind.fit:
            by_fit[kind.fit.kind] = kind.fit, own + by_fit.get(kind.fit.kind, (None, 0))[1]
    variance = sum(float(own @ fit.covariance @ own) for fit, own in by_fit.values())
    return Figure(total, basis, SIGMAS * max(variance, 0) ** 0.5 if variance else None)


def parse_stated(texts: list[str]) -> Stated:
    """Read `[KIND:]PHASE=WATTS,…`. Phases that are not named are NaN."""
    stated = []
    for text in texts:
        kind, _, rest = text.rpartition(":")
        watts = np.full(3, np.nan)
        for part in rest.split(","):
            name, equals, value = part.partition("=")
            name = name.strip().lower()
            name = {"compute": "computing", "communication": "communicating"}.get(name, name)
            phases = [i for i, phase in enumerate(PHASES) if phase.startswith(name)]
            if not equals or len(phases) != 1:
                raise InputError(
                    f"--watts {part!r:.60} names no phase; write it like preprocessing=90,"
                    f"computing=650,communicating=140{suggestion(name, PHASES)}"
                )
            watts[phases[0]] = parse_power(value)
        stated.append((kind.strip(), watts))
    return sorted(stated, key=lambda each: len(each[0]))


def _within(part: str, name: str) -> bool:
    """Whether `H100` is among the words of `NVIDIA H100 80GB`, as `A10` is not of `A100`."""
    return bool(re.search(rf"(?<![a-z\d]){re.escape(part)}(?![a-z\d])", name, re.I))


def _stated_for(name: str, stated: Stated) -> FloatArray:
    watts = np.full(3, np.nan)
    for kind, own in stated:
        if not kind or _within(kind, name):
            watts = np.where(np.isnan(own), watts, own)
    return watts


def _is_whole_but_sparse(meters: list[Meter]) -> bool:
    """Whether the sensors cover the run, with too few samples for a fit."""
    if sum(len(meter.times) for meter in meters) >= MIN_SAMPLES:
        return False
    return all(meter.logged()[1] > 0.9 * (meter.span[1] - meter.span[0]) for meter in meters)


def assign_powers(
    run: Run,
    meters: list[Meter],
    stated: Stated,
    inventories: list[Inventory],
    window: float | None,
    notes: list[str],
) -> list[Kind]:
    """Return the kinds, or none if nothing gives any watts."""
    names = {
        rank: rank.header.kind or inventory.model or inventory.vendor
        for rank, inventory in zip(run.ranks, inventories, strict=True)
    }
    by_kind: dict[str, list[Meter]] = {}
    for meter in meters:
        name = meter.kind or names[meter.ranks[0]]
        by_kind.setdefault(name, []).append(meter)
        names |= dict.fromkeys(meter.ranks, name)
    for rank, name in names.items():
        alike = [kind for kind in by_kind if not (name and kind) or _within(name, kind)]
        if name not in by_kind and len(alike) == 1:
            names[rank] = alike[0]
    for wanted, _ in stated:
        if wanted and not any(_within(wanted, name) for name in names.values()):
            known = some(sorted({name or "unnamed" for name in names.values()}))
            raise InputError(f"--watts names the kind {wanted!r:.60}, and the run's are {known}")
    step_seconds = float(run.seconds.sum(axis=1).mean()) / run.steps
    if by_kind and not stated and all(map(_is_whole_but_sparse, by_kind.values())):
        totals = some([f"{meter.name} used {meter.logged()[0]:,.0f} J" for meter in meters])
        notes.append(
            f"A fit needs {MIN_SAMPLES} samples within the run, so the log gives only totals "
            f"(measured): {totals}. For the phases, sample more often, or state --watts."
        )
        by_kind = {}
    fits = {
        name: fit_powers(name, own, fixed, window, step_seconds)
        for name, own in by_kind.items()
        if np.isnan(fixed := _stated_for(name, stated)).any()
    }
    kinds: dict[tuple[str, bytes], Kind] = {}
    for place, (name, inventory) in enumerate(zip(names.values(), inventories, strict=True)):
        watts = fits[name].watts if name in fits else _stated_for(name, stated)
        listed = np.array([inventory.idle_watts, inventory.watts, inventory.idle_watts])
        watts = np.where(np.isnan(watts) & (listed > 0), listed, watts)
        kind = kinds.setdefault((name, watts.tobytes()), Kind(name, [], watts, fits.get(name)))
        kind.members.append(place)
    if not stated and not by_kind and any(np.isnan(kind.watts).any() for kind in kinds.values()):
        if not meters:
            notes.append(
                "For joules, give --power LOG, --watts, or a --topology whose hosts have `power` "
                "and `idle_power`."
            )
        return []
    for kind in kinds.values():
        if lacking := [PHASES[phase] for phase in np.flatnonzero(np.isnan(kind.watts))]:
            raise InputError(
                f"nothing gives the watts of rank {run.ranks[kind.members[0]].header.rank} "
                f"({kind.name or 'of no named kind'}) while {' or '.join(lacking)}; add --watts "
                f"{lacking[0]}=…, its power log, or the topology's `power` and `idle_power`"
            )
    _describe(run, meters, list(fits.values()), list(kinds.values()), notes)
    return list(kinds.values())


def _describe(
    run: Run, meters: list[Meter], fits: list[Fit], kinds: list[Kind], notes: list[str]
) -> None:
    logged = {rank for meter in meters for rank in meter.ranks}
    fitted = (run.ranks[place] for kind in kinds if kind.fit for place in kind.members)
    if others := [str(rank.header.rank) for rank in fitted if rank not in logged]:
        notes.append(f"No log covers rank {some(others)}, which take their kind's fitted watts.")
    for fit in fits:
        device = fit.kind or "the devices"
        if fit.shift is not None:
            notes.append(
                f"The log of {device} fits better at other times, so its phases are not told "
                f"apart. Its clock seems off: try {shift_option(fit.shift)}."
            )
        for group in fit.groups:
            if len(group) > 1 and fit.shift is None:
                notes.append(
                    f"The log of {device} cannot tell {' from '.join(PHASES[p] for p in group)}, "
                    "so they share one power, with a wide ±. Log power.draw.instant, sample at "
                    "another interval, record for longer, give --averaging, or state some --watts."
                )
        if fit.shift is None and fit.residual_watts > 0.2 * fit.watts.max():
            notes.append(
                f"The phases explain the log of {device} poorly. Check that it is of this run, "
                "and that the clocks agree (--shift)."
            )
