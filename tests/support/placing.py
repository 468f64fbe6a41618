"""Small placement problems, and their best answers by exhaustive search."""

from dataclasses import replace

import numpy as np

from isn_controller.topology.fabric import Fabric
from isn_tools.place.advice import place
from isn_tools.place.aims import Aim
from isn_tools.place.pool import Pool
from isn_tools.place.prediction import Model
from isn_tools.place.request import Request
from isn_tools.place.running import job_on
from isn_tools.profile.profile import Part, Pattern, Profile
from tests.support.fabrics import altered, clos


def stocked(fabric, inventory):
    """`inventory` takes a host's index."""
    hosts = (replace(h, inventory=inventory(i)) for i, h in enumerate(fabric.topology.hosts))
    return Fabric(replace(fabric.topology, hosts=tuple(hosts)))


def small_case(rng, most_hosts=4):
    """Return a pool, a number of accelerators, a profile and running jobs."""
    shape = {"leaves": rng.choice([3, 4, 5]), "spines": rng.choice([1, 2, 3]), "hosts_per_leaf": 3}
    if rng.random() < 0.4:
        shape = {
            "pods": 3,
            "leaves": 2,
            "spines": 2,
            "cores": 2,
            "hosts_per_leaf": rng.choice([2, 3]),
        }
    fabric = clos(**shape, uplink_rate=rng.choice(["25G", "50G", "100G"]))
    if rng.random() < 0.5:
        fabric = altered(
            fabric, lambda link: link._replace(rate_bps=link.rate_bps / rng.choice([1, 1, 1, 4]))
        )
    speeds, sizes = rng.choice([[1], [1], [1, 1, 0.7]]), rng.choice([[8], [8], [8], [8, 4]])
    pool = Pool(stocked(fabric, lambda _: {"gpus": rng.choice(sizes), "speed": rng.choice(speeds)}))
    hosts, running = rng.sample(range(len(pool.names)), len(pool.names)), []
    free = rng.randint(6, 9)
    while len(hosts) > free:
        taken = [hosts.pop() for _ in range(min(rng.randint(1, 4), len(hosts) - free))]
        running.append(job_on(pool, f"job {len(running)}", taken, rng.choice(list(Pattern))))
    patterns = rng.sample(list(Pattern), rng.choice([1, 1, 2]))
    profile = Profile(
        tuple(Part(pattern, 1e9) for pattern in patterns), rng.choice([0.001, 0.1, 0.3])
    )
    gpus = int(np.sort(pool.gpus[hosts])[: rng.randint(3, most_hosts)].sum())
    return pool, gpus, profile, running


def least_costs(pool, gpus, profile, running):
    """Try every order of every set of free hosts that has enough accelerators and no idle host.

    Return the least step time, and the least burden.
    """
    model, each = Model(pool, profile, running), pool.gpus.tolist()
    free = set(range(len(pool.names))).difference(*(job.hosts for job in running))

    def least(chosen, left):
        if (spare := sum(each[host] for host in chosen) - gpus) >= 0:
            needed = spare < min(each[host] for host in chosen)
            found = model.predict(chosen) if needed else None
            return (found.step_seconds, found.burden) if found else (np.inf, np.inf)
        unlike = {(pool.group[0, host], pool.inventory[host]): host for host in left}
        return np.min([least([*chosen, host], left - {host}) for host in unlike.values()], axis=0)

    return least([], free)


def over_exhaustive(pool, gpus, profile, running):
    """Return the step time of the advice for time, and the burden of the usual, over the least."""
    fast, usual = (
        place(pool, Request(gpus), profile, running, aim).options[0].prediction
        for aim in (Aim.TIME, Aim.BALANCE)
    )
    return [fast.step_seconds, usual.burden] / least_costs(pool, gpus, profile, running)
