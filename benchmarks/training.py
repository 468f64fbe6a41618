"""Training across two islands in the lab. Needs root, an idle machine and twenty minutes.

python -m benchmarks.training
"""

import json
import subprocess
from statistics import median

from benchmarks.live import LAB
from benchmarks.targets import Targets, print_table
from isn_lab.training.experiment import TrainingRun
from isn_lab.training.terminal import table


def main() -> None:
    document = json.loads(subprocess.check_output([*LAB, "train", "--json"]))
    runs, targets = [TrainingRun(**run) for run in document["runs"]], Targets()
    print_table("`isn-lab train` (emulated, with timed waits for compute)", table(runs))
    judged = [run for run in runs if (run.mode, run.speed, run.balanced) == ("isn", 0.5, True)]
    efficiency = median(run.training_efficiency for run in judged)
    targets.check("training efficiency, one island at half speed", efficiency, ">=", 0.941)
    unhidden = min(run.unhidden_share for run in judged)
    targets.check("communication's share of a step, were it not overlapped", unhidden, ">=", 0.25)
    print(f"       of what the waits alone allow: {median(r.compute_share for r in judged):.1%}")
    print(f"       the slowest seed: {min(run.training_efficiency for run in judged):.1%}")
    targets.exit()


if __name__ == "__main__":
    main()
