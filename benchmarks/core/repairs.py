"""How soon after a cut the repairs reach the switches, which are simulated."""

from statistics import median

from benchmarks.core import workload
from benchmarks.core.comparison import Comparison, Release
from benchmarks.core.daemon import Daemon
from benchmarks.core.switches import Switches
from isn.v1.operator_pb2 import ListSwitchesResponse
from tests.support.processes import eventually

CUTS = 5
FEW_FLOWS = 8
#: "As quickly", with room for the spread between two runs of the same size.
_SAME = 1.25
#: Beacons and counters keep a daemon with switches from ever being idle.
_POLLING_SHARE = 0.4


def after_a_cut(comparison: Comparison) -> None:
    few = _routes_seconds(comparison, comparison.current, FEW_FLOWS)
    many = _routes_seconds(comparison, comparison.current, comparison.large)
    comparison.check(
        f"routes after a cut: time at {comparison.large:,} flows over that at {FEW_FLOWS}",
        many / few,
        "<=",
        _SAME,
    )
    if comparison.baseline:
        _routes_seconds(comparison, comparison.baseline, FEW_FLOWS)
        _routes_seconds(comparison, comparison.baseline, comparison.large)


def _routes_seconds(comparison: Comparison, release: Release, flows: int) -> float:
    """Return the median time until each leaf has a new route, which avoids the link."""
    jobs = workload.standing_jobs(flows)
    routes = []
    pins = []
    with Daemon(release) as daemon:
        daemon.call("ListSwitches")
        with Switches(daemon.openflow_port) as switches:
            eventually(lambda: _all_forward(daemon))
            for job in jobs:
                daemon.call("Submit", job)
            daemon.rest(_POLLING_SHARE)
            held = sum(len(switch.pins_written) for switch in switches.all)
            for number in range(CUTS):
                cut_at = switches.cut(number, number)
                eventually(lambda: all(leaf.routes_written for leaf in switches.leaves))
                routes.append(max(leaf.routes_written[0] for leaf in switches.leaves) - cut_at)
                daemon.rest(_POLLING_SHARE)
                if moved := [s.pins_written[-1] for s in switches.all if s.pins_written]:
                    pins.append(max(moved) - cut_at)
    last_pin = f"the last pin in {1e3 * median(pins):,.0f} ms" if pins else "no pin moves"
    comparison.note(
        f"{release.name}, {flows:,} flows with {held:,} pins (simulated switches): every leaf has "
        f"a new route in {1e3 * median(routes):.0f} ms ({1e3 * min(routes):.0f} to "
        f"{1e3 * max(routes):.0f}); {last_pin}"
    )
    return median(routes)


def _all_forward(daemon: Daemon) -> bool:
    reply = ListSwitchesResponse.FromString(daemon.call("ListSwitches"))
    return all(switch.forwarding for switch in reply.switches)
