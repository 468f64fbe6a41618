"""A placement as a document, with its reasons in words."""

import math
from typing import Any

from isn_controller.errors import counted, some
from isn_controller.topology.units import format_rate
from isn_tools.hostlists import compress
from isn_tools.place.advice import Option
from isn_tools.place.prediction import Model


def describe(option: Option, model: Model, beside: Option | None) -> dict[str, Any]:
    """`beside` is the advised one, if this is not."""
    names, found = [model.pool.names[host] for host in option.hosts], option.prediction
    return {
        "aim": option.aim.value,
        "hosts": names,
        "gpus": option.gpus,
        "nodelist": compress(names),
        "step_seconds": found.step_seconds,
        "compute_seconds": found.compute_seconds,
        "network_seconds": found.network_seconds,
        "step_joules": option.joules if option.joules < math.inf else None,
        "fragmentation": option.fragmentation,
        "harm": found.harm,
        "slowed_jobs": found.slowed,
        "reasons": [*_comparison(option, beside), *_reasons(option, model)],
    }


def _comparison(option: Option, beside: Option | None) -> list[str]:
    if not beside:
        return []
    figures = {
        "step time": (option.prediction.step_seconds, beside.prediction.step_seconds),
        "energy": (option.joules, beside.joules),
    }
    changes = [
        f"{abs(new / old - 1):.0%} {'more' if new > old else 'less'} {name}"
        for name, (new, old) in figures.items()
        if 0 < old < math.inf and 0.005 <= abs(new / old - 1) < math.inf
    ]
    if round(option.fragmentation, 2) != round(beside.fragmentation, 2):
        changes.append(f"fragmentation {option.fragmentation:.0%}, not {beside.fragmentation:.0%}")
    if option.in_free_leaves != beside.in_free_leaves:
        left = counted(option.in_free_leaves, "accelerator")
        changes.append(f"{left} left under unused leaves, not {beside.in_free_leaves:,}")
    return [f"Beside the advised one: {', '.join(changes)}."] * bool(changes)


def _reasons(option: Option, model: Model) -> list[str]:
    pool, found, hosts = model.pool, option.prediction, list(option.hosts)
    fabric, spans = pool.fabric, [len(set(level.tolist())) for level in pool.group[:, hosts]]
    leaves = len(set(pool.leaf[pool.nics[hosts]].ravel().tolist()))
    where = "one leaf" if leaves == 1 else f"{leaves:,} leaves"
    if len(spans) > 2:
        where += f" in {counted(spans[1], 'pod')}"
    if sites := sorted(set(pool.site[hosts].tolist()) - {""}):
        where += f", at {some(sites)}"
    reasons = [f"{counted(len(hosts), 'host')} under {where}."]

    ideal = model.least_network_seconds(len(hosts), pool.host_bps[hosts].min())
    if found.bottleneck >= 0 and found.network_seconds > 1.01 * ideal:
        ends = [fabric.ports[found.bottleneck ^ way] for way in (0, 1)]
        link = next((end.node for end in ends if " " in end.node), f"{ends[0]} -> {ends[1]}")
        rate = format_rate(fabric.graph.capacity_bps[found.bottleneck])
        reasons.append(
            f"Communication takes {found.network_seconds / ideal:.2f} times as long as the hosts' "
            f"own links allow, since {link} ({rate}) is full."
        )
    elif len(hosts) > 1:
        reasons.append("No link between switches holds it back.")
    if slowed := sorted(found.slowed.items(), key=lambda item: -item[1]):
        harm = some([f"{job} by {part:.0%}" for job, part in slowed], 3)
        reasons.append(f"It lengthens the communication of {harm}.")
    elif found.harm >= 0.2:
        reasons.append("It loads uplinks that later jobs would share.")
    if len(vendors := sorted(set(pool.vendor[hosts].tolist()))) > 1:
        mix = some([vendor or "unstated" for vendor in vendors])
        reasons.append(f"It mixes vendors ({mix}), which takes SynCCL.")
    if (quickest := model.compute_seconds[hosts].min()) < found.compute_seconds:
        ratio = quickest / found.compute_seconds
        reasons.append(f"Its slowest accelerators have {ratio:.0%} of the speed of its fastest.")
    if unused := option.unused:
        reasons.append(f"It leaves {counted(unused, 'accelerator')} of its hosts unused.")
    return reasons
