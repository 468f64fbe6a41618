"""Weighing what was tried: the best placement, and the trade-offs beside it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_controller.errors import InputError, counted, some
from isn_tools.place.aims import Aim
from isn_tools.place.candidates import candidates
from isn_tools.place.jobs import Running
from isn_tools.place.layouts import LayoutJob
from isn_tools.place.pool import Pool
from isn_tools.place.prediction import Model, Prediction
from isn_tools.place.request import Request, eligible, unfit
from isn_tools.place.search import Hosts, Search
from isn_tools.profile.profile import Profile

#: Step times and energies that are this close count as equal, since the model is no finer.
_NEAR = 1.02
#: No trade-off is shown that is this many times the best in both step time and burden.
_BEARABLE = 2.0


class Option(NamedTuple):
    hosts: Hosts
    #: By rank of host: how many of its accelerators the job uses.
    gpus: list[int]
    prediction: Prediction
    #: In a step; infinite if some host's power is not stated.
    joules: float
    #: The accelerators that are still free afterwards, and those of them under unused leaves.
    free: int
    in_free_leaves: int
    #: The part of `free` that would be under unused leaves too, if the job were packed tightly.
    fragmentation: float
    #: The accelerators of its hosts that it does not use.
    unused: int
    #: Greater where the free accelerators are in larger blocks, at every level.
    roominess: int
    aim: Aim = Aim.BALANCE

    @property
    def scattered(self) -> float:
        """The part of the free accelerators under partly used leaves, whichever job uses them."""
        return (self.free - self.in_free_leaves) / max(self.free, 1)


_COSTS: dict[Aim, Callable[[Option], float]] = {
    Aim.BALANCE: lambda option: option.prediction.burden,
    Aim.TIME: lambda option: option.prediction.step_seconds,
    Aim.ENERGY: lambda option: option.joules,
    Aim.FRAGMENTATION: lambda option: option.unused + option.scattered,
}


class Advice(NamedTuple):
    #: The one that is advised comes first.
    options: list[Option]
    model: Model


def place(
    pool: Pool,
    request: Request,
    profile: Profile | LayoutJob,
    running: Sequence[Running],
    aim: Aim = Aim.BALANCE,
) -> Advice:
    search = Search(model := Model(pool, profile, running), aim is Aim.TIME)
    sets = eligible(pool, request, model.busy)
    search.start_from(candidates(pool, sets, request.gpus, model.crowding()))
    search.improve(sets, request.gpus)
    return _weigh(search, model, request.gpus, aim)


def order(
    pool: Pool,
    hosts: Sequence[int],
    request: Request,
    profile: Profile | LayoutJob,
    running: Sequence[Running],
) -> Advice:
    """Rank hosts that are already granted. A running job that is just these is the job itself."""
    for words, ruled_out in unfit(pool, request).items():
        if names := [pool.names[host] for host in hosts if ruled_out[host]]:
            raise InputError(f"--hosts gives accelerators {words}: {some(names)}")
    if names := [pool.names[host] for host in hosts if not pool.gpus[host]]:
        raise InputError(f"--hosts names some with no accelerator: {some(names)}")
    if (short := request.gpus - int(pool.gpus[list(hosts)].sum())) > 0:
        have = f"needs {request.gpus:,}, and --hosts gives {request.gpus - short:,}"
        raise InputError(f"{counted(short, 'accelerator')} short: the job {have}")
    if request.gpus < len(hosts):
        raise InputError(f"--gpus {request.gpus:,} would leave some of {len(hosts):,} hosts idle")
    running = [job for job in running if set(job.hosts) != set(hosts)]
    search = Search(model := Model(pool, profile, running), True)
    search.start_from([list(hosts)])
    search.improve([], request.gpus)
    options, _ = _weigh(search, model, request.gpus, Aim.TIME)
    return Advice(options[:1], model)


def _weigh(search: Search, model: Model, gpus: int, aim: Aim) -> Advice:
    fastest = min(found.step_seconds for _, found in search.tried.values())
    lightest = min(found.burden for _, found in search.tried.values())
    if fastest == math.inf:
        names = some([model.pool.names[host] for host in next(iter(search.tried.values()))[0]])
        raise InputError(
            f"enough accelerators are free, but no set of hosts was found, such as {names}, in "
            "which all that must talk have a live up-and-down path; see `isn topology check`"
        )
    options = [
        _option(model, hosts, found, gpus)
        for hosts, found in search.tried.values()
        if found.step_seconds <= _BEARABLE * fastest or found.burden <= _BEARABLE * lightest
    ]
    best = [_best(options, aim)]
    for other, cost in _COSTS.items():
        option = _best(options, other)
        if all(cost(option) * _NEAR < cost(shown) for shown in best):
            best.append(option)
    return Advice(best, model)


def _best(options: list[Option], aim: Aim) -> Option:
    """Keep those near the best in the aim, and then in each of the others in turn."""
    for cost in (_COSTS[aim], *_COSTS.values()):
        least = min(map(cost, options))
        options = [option for option in options if cost(option) <= _NEAR * least]
    return max(options, key=lambda o: (o.roominess, -o.prediction.step_seconds))._replace(aim=aim)


def _option(model: Model, hosts: Hosts, found: Prediction, gpus: int) -> Option:
    pool, chosen = model.pool, list(hosts)
    used = pool.gpus[chosen]
    for _ in range(int(used.sum()) - gpus):  # launchers like hosts to be as equal as they can be
        used[len(used) - 1 - used[::-1].argmax()] -= 1
    computing = model.compute_seconds[chosen]
    each = pool.watts[chosen] * computing + pool.idle_watts[chosen] * (
        found.step_seconds - computing
    )
    free = pool.gpus * ~model.busy * (pool.host_bps > 0)
    before = np.bincount(pool.group[0], free)
    free[chosen] = 0
    blocks = [np.bincount(level, free) for level in pool.group]
    sizes = np.bincount(pool.group[0], pool.gpus * (pool.host_bps > 0))
    return Option(
        hosts,
        used.tolist(),
        found,
        joules=float(each @ used) if pool.watts[chosen].all() else math.inf,
        free=int(free.sum()),
        in_free_leaves=int(sizes[blocks[0] == sizes].sum()),
        fragmentation=_opened_needlessly(sizes, before, blocks[0]) / max(int(free.sum()), 1),
        unused=int(pool.gpus[chosen].sum()) - gpus,
        roominess=int(sum(block @ block for block in blocks)),
    )


def _opened_needlessly(sizes: NDArray[Any], before: NDArray[Any], after: NDArray[Any]) -> float:
    """Return the accelerators of the unused leaves that a job enters, and could do without.

    The arrays are by leaf: all its accelerators, and those that are free before and after. The job
    could do without a leaf if its other leaves have room for what it runs there.
    """
    entered = after < before
    opened = np.cumsum(np.sort(sizes[entered & (before == sizes)]))
    return float(opened[opened <= after[entered].sum()].max(initial=0))
