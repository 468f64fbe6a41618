"""What ISN gains over ECMP on 1,024 GPUs, by `isn plan`. All is simulated."""

import tempfile
from pathlib import Path

from benchmarks.targets import print_table
from isn_tools.plan.headline import gain
from tests.support.processes import run_json

FABRIC = "version: 1\nclos: {leaves: 32, spines: 32, hosts_per_leaf: 32, rails: 8, rate: 400Gbps}"
DENSE = "tp=8,pp=4:0.5GB,dp=32:8GB"
HALF = "tp=8,pp=2:0.5GB,dp=32:8GB,hosts=random"
EXPERTS = "pp=2:0.5GB,dp=512:2GB,ep=64:16GB"
DOWN = ",".join(f"leaf{leaf}:{33 + leaf % 32}" for leaf in range(1, 33))
CASES = {
    "Dense, with each ring inside a leaf": ["--layout", "tp=8,pp=4:1MB,dp=32:8GB"],
    "Dense, packed": ["--layout", DENSE],
    "Dense, scattered": ["--layout", f"{DENSE},hosts=random"],
    "Experts, packed, with PXN": ["--layout", EXPERTS, "--pxn"],
    "Experts, scattered, with PXN": ["--layout", f"{EXPERTS},hosts=random", "--pxn"],
    "Experts, scattered, without PXN": ["--layout", f"{EXPERTS},hosts=random"],
    "Two dense jobs, scattered": ["--layout", HALF, "--layout", HALF],
    "Dense, scattered, one uplink of each leaf down": [
        *("--layout", f"{DENSE},hosts=random", "--down", DOWN)
    ],
}


def main() -> None:
    rows = [["Job", "1 queue pair", "4", "16"]]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "fabric.yaml")).write_text(FABRIC)
        for name, options in CASES.items():
            row = [name]
            for count in (1, 4, 16):
                plan = run_json("isn", "plan", "--topology", file, "--qps", count, *options)
                row.append(f"{min(map(gain, plan['jobs'])):.2f}")
            rows.append(row)
    print_table("ISN's speed over ECMP's, with as many queue pairs under both (simulated)", rows)


if __name__ == "__main__":
    main()
