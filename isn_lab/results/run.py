"""What one run measured."""

from dataclasses import dataclass, field

import numpy as np

from isn_controller.topology.fabric import Fabric
from isn_lab.testbed.counters import Counters


@dataclass
class Run:
    mode: str
    seed: int
    seconds: float
    busbw_bps: float
    #: busbw_bps over the raw rate of the links that it is counted on.
    line_rate_share: float
    drops: int
    warmup_drops: int
    #: Of the switch-to-switch links' loads; None where nothing crossed any.
    busiest_over_mean: float | None
    jain_index: float | None
    vswitchd_cpu: float
    machine_cpu: float
    cpu_bound: bool
    #: The median time from a rank's first use of a flow to its hearing that the path is confirmed.
    confirm_seconds: float | None
    controller_memory_bytes: int
    #: By egress port: bits sent, over what its rate allows in the time.
    link_load: dict[str, float]
    #: For two-jobs: each job's bandwidth while both ran, and the light one's while alone.
    shares_bps: dict[str, float] = field(default_factory=dict)
    #: busbw_bps for each pattern of nccl-mixed, and for each job of nccl-two-jobs.
    phases_bps: dict[str, float] = field(default_factory=dict)
    jobs_bps: dict[str, float] = field(default_factory=dict)
    #: From the ranks' meeting to the end of their warm-up, in which ISN finds the paths.
    warmup_seconds: float | None = None
    #: At the end of a shipped workload: its flows by mechanism, and the rules that they held.
    mechanisms: dict[str, int] = field(default_factory=dict)
    pins: int | None = None
    probes: int | None = None
    #: busbw_bps over that of `ideal` with the same seed, if that was run.
    efficiency: float | None = None


def link_loads(fabric: Fabric, spent: Counters) -> dict[str, float]:
    return {
        str(port): 8 * sent / (rate_bps * spent.seconds)
        for port, sent, rate_bps in zip(
            fabric.ports, spent.bytes, fabric.graph.capacity_bps.tolist(), strict=True
        )
        if rate_bps
    }


def balance(fabric: Fabric, loads: dict[str, float]) -> tuple[float | None, float | None]:
    """Return the busiest switch-to-switch link's load over their mean, and Jain's index."""
    between = (str(fabric.ports[link]) for link in np.flatnonzero(fabric.graph.cut >= 0))
    load = np.array([loads[port] for port in between if port in loads])
    if load.max(initial=0) < 0.001:
        return None, None
    return float(load.max() / load.mean()), float(load.mean() ** 2 / (load**2).mean())


def is_cpu_bound(vswitchd_cpu: float, machine_cpu: float, busiest_load: float) -> bool:
    """Tell whether the links were too empty for how busy a core was.

    CPU use alone does not show it: Open vSwitch polls, and takes most of a core well before it
    falls behind. So the busier the core, the fuller a link must be to count as the limit.
    """
    cpu = max(vswitchd_cpu, machine_cpu)
    return cpu > 0.7 and busiest_load < float(np.interp(cpu, (0.7, 0.95), (0.35, 0.9)))
