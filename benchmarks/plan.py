"""From a cabling table and one job's NCCL log to the report. Needs an idle machine."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.targets import Targets
from isn_controller.warmup import compile_allocator
from tests.support.cabling_tables import rail_cabling_csv
from tests.support.nccl_logs import write_job_log
from tests.support.processes import BIN

#: By GPUs.
MOST_SECONDS = {1024: 15, 16_384: 60}
MOST_GB = 2


def run(folder: Path, words: str, output: str) -> tuple[float, float]:
    """Return its time, and its peak memory in GB."""
    began = time.monotonic()
    with (folder / output).open("w") as file:
        process = subprocess.Popen([BIN / "isn", *words.split()], cwd=folder, stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    targets = Targets()
    compile_allocator()
    for gpus, most_seconds in MOST_SECONDS.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            hosts = [f"gpu{number:04}" for number in range(1, gpus // 8 + 1)]
            (folder / "cables.csv").write_text(rail_cabling_csv(len(hosts)))
            connections = write_job_log(folder / "job.log", hosts).total()
            importing = run(folder, "topology import cables.csv", "fabric.yaml")
            words = "plan --topology fabric.yaml --nccl-log job.log --report plan.html"
            planning = run(folder, words, "summary.txt")
        print(f"       {connections:,} connections: {importing[0]:.1f} s to import the table")
        seconds = importing[0] + planning[0]
        targets.check(f"{gpus:,} GPUs, both commands, s", seconds, "<=", most_seconds)
        targets.check("their peak memory, GB", max(importing[1], planning[1]), "<=", MOST_GB)
    targets.exit()


if __name__ == "__main__":
    main()
