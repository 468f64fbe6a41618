"""What the daemon's work costs at scale. Needs an idle machine, Open vSwitch and etcd, and no root.

python -m benchmarks.core [PART...] [--baseline OTHER/bin/isn] [--shrink N]
"""

import argparse
import time
import traceback
from pathlib import Path

from benchmarks.core import capacity, changes, repairs, reports, rollout, waits
from benchmarks.core.comparison import Comparison
from isn_common.descriptors import allow_more_descriptors

PARTS = {
    "changes": changes.beside_standing_flows,
    "paced": changes.beside_paced_flows,
    "waits": waits.at_a_large_size,
    "waits-full": waits.at_the_limit,
    "repairs": repairs.after_a_cut,
    "reports": reports.from_many_agents,
    "busy": reports.beside_many_flows,
    "confirm": rollout.of_many_agents,
    "pins": rollout.of_one_job,
    "restart": capacity.restart,
    "takeover": capacity.takeover,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.core", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--baseline", type=Path, help="another release's `isn`, to compare with")
    parser.add_argument(
        "--shrink",
        type=int,
        default=1,
        choices=(1, 2, 4, 8, 16, 32, 64),
        help="divide sizes by this, for a trial run; the targets are for the full sizes",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if options.baseline and not options.baseline.is_file():
        parser.error(f"{options.baseline} is not a file; give the path of an `isn` command")

    allow_more_descriptors()
    comparison = Comparison(options.baseline, options.shrink)
    for name in options.parts or PARTS:
        print(f"\n== {name}", flush=True)
        began = time.monotonic()
        try:
            PARTS[name](comparison)
        except Exception:
            traceback.print_exc()
            comparison.check(f"failures of the part {name}", 1, "<=", 0)
        comparison.note(f"({name} took {time.monotonic() - began:.0f} s)")
    comparison.exit()


if __name__ == "__main__":
    main()
