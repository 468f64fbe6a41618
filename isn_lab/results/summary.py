"""Runs condensed to a row a mode, for the terminal and the report."""

import platform
from collections.abc import Callable
from importlib.metadata import version
from statistics import median

from isn_lab.guest.downloads import guest_versions
from isn_lab.results.run import Run
from isn_lab.testbed.linux import run as run_command

Column = Callable[[list[Run]], str]


def by_mode(runs: list[Run]) -> dict[str, list[Run]]:
    modes: dict[str, list[Run]] = {}
    for run in runs:
        modes.setdefault(run.mode, []).append(run)
    return modes


def _median_of(value: Callable[[Run], float | None], form: str) -> Column:
    def column(runs: list[Run]) -> str:
        values = [v for run in runs if (v := value(run)) is not None]
        return format(median(values), form) if values else ""

    return column


def _spread(runs: list[Run]) -> str:
    rates = [run.busbw_bps / 1e6 for run in runs]
    return f"{min(rates):.1f}–{max(rates):.1f}" if len(rates) > 1 else ""


def _share_ratio(run: Run) -> float | None:
    return (
        run.shares_bps["heavy"] / run.shares_bps["light"] if run.shares_bps.get("light") else None
    )


def _alone(run: Run) -> float | None:
    return run.shares_bps["light_alone"] / 1e6 if run.shares_bps else None


def _part(name: str) -> Column:
    """Return the column of one phase or job."""
    return _median_of(lambda run: (run.phases_bps | run.jobs_bps)[name] / 1e6, ".2f")


_COLUMNS: dict[str, Column] = {
    "Mbit/s": _median_of(lambda run: run.busbw_bps / 1e6, ".2f"),
    "spread": _spread,
    "of ideal": _median_of(lambda run: run.efficiency, ".1%"),
    "of link": _median_of(lambda run: run.line_rate_share, ".1%"),
    "drops": _median_of(lambda run: run.drops, ".0f"),
    "busiest/mean": _median_of(lambda run: run.busiest_over_mean, ".2f"),
    "Jain": _median_of(lambda run: run.jain_index, ".2f"),
    "heavy:light": _median_of(_share_ratio, ".2f"),
    "light alone": _median_of(_alone, ".2f"),
}


def table(runs: list[Run]) -> list[list[str]]:
    """Return a header and a row of medians for each mode, without the columns that are empty."""
    modes = by_mode(runs)
    columns = [["mode", *modes]]
    parts = {name: _part(name) for run in runs for name in run.phases_bps | run.jobs_bps}
    for title, column in (_COLUMNS | parts).items():
        if any(cells := [column(group) for group in modes.values()]):
            columns.append([title, *(cell or "–" for cell in cells)])
    return [list(row) for row in zip(*columns, strict=True)]


def verdict(runs: list[Run]) -> str:
    """Return how ISN compares with the baselines that were run, in a sentence."""
    speed = {mode: median(run.busbw_bps for run in group) for mode, group in by_mode(runs).items()}
    baselines = [mode for mode in ("ecmp", "ecmp4", "ecmp16") if speed.get(mode) and "isn" in speed]
    ratios = [f"{speed['isn'] / speed[mode]:.2f}× the speed of {mode}" for mode in baselines]
    return f"ISN ran at {' and '.join(ratios)}." if ratios else ""


def cpu_warnings(runs: list[Run]) -> list[str]:
    return [
        f"the CPU, not the links, set the result of {mode} in {len(bound)} of {len(group)} runs "
        + f"(the machine was {bound[0].machine_cpu:.0%} busy"
        + f", and Open vSwitch took {bound[0].vswitchd_cpu:.0%} of a core"
        * bool(bound[0].vswitchd_cpu)
        + "); lower --link-rate, or stop other work"
        for mode, group in by_mode(runs).items()
        if (bound := [run for run in group if run.cpu_bound])
    ]


def versions(roce: bool = False) -> dict[str, str]:
    return {
        **(guest_versions() if roce else {}),
        **{name: version(name) for name in ("isn", "os-ken", "mininet", "grpcio", "numpy")},
        "openvswitch": run_command(["ovs-vswitchd", "--version"]).splitlines()[0].split()[-1],
        "python": platform.python_version(),
        "linux": platform.release(),
    }
