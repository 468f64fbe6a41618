"""Train a day-ahead forecaster of electric load, and compare it with seasonal-naive forecasts.

    python examples/forecast/train.py [CSV]
    torchrun --nproc-per-node 2 examples/forecast/train.py [CSV]

Any number of ranks gives the same forecaster: a network changes the time to accuracy alone.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from model import Features
from report import Report, as_document, as_text, evaluate
from scoring import split_by_time
from series import generate, read_series
from training import fit

from isn_controller.errors import InputError
from isn_controller.textfile import check_writable
from isn_tools.cells import DATE_ORDERS, DECIMALS

MAX_STEPS = 20_000


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    option = parser.add_argument
    option("csv", nargs="?", type=Path, help="times and loads; without it, a generated series")
    option(
        "--time",
        action="append",
        default=[],
        metavar="COLUMN",
        help="the times; twice for a date and a time of day",
    )
    option(
        "--load",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a name, or a pattern such as 'zone*'; repeat it to sum more",
    )
    option(
        "--dates", choices=DATE_ORDERS, help="how to read 01/02/2024, where the file leaves it open"
    )
    option("--decimal", choices=DECIMALS, help="how to read 1,234, where the file leaves it open")
    option("--steps", type=int, default=400, help="optimiser steps (default: %(default)s)")
    option("--backend", default="synccl", help="of torch.distributed (default: %(default)s)")
    option(
        "--plot",
        type=Path,
        default="forecast.png",
        metavar="FILE",
        help="a .png, .svg or .pdf (default: %(default)s)",
    )
    option("--json", action="store_true", help="print one JSON document in place of the table")
    options = parser.parse_args()
    if not 1 <= options.steps <= MAX_STEPS:
        parser.error(f"--steps must be from 1 to {MAX_STEPS}")
    if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error("--plot must end in .png, .svg or .pdf")
    if not options.csv and (options.time or options.load or options.dates or options.decimal):
        parser.error("--time, --load, --dates and --decimal describe a CSV file; give one")
    return options


def join_group(backend: str) -> None:
    """Join the launcher's ranks. Alone, make a group of one, so that training is the same code."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    elif dist.is_backend_available(backend):
        dist.init_process_group(backend)
    else:
        raise InputError(f"PyTorch has no backend {backend!r}; install it, or give --backend gloo")


def save_plot(report: Report, path: Path) -> None:
    from plot import draw  # Only rank 0 pays for importing Matplotlib.

    try:
        draw(report, path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give --plot a file to write") from None


def main(options: argparse.Namespace) -> None:
    if options.csv:
        series = read_series(
            options.csv, options.time, options.load, options.dates, options.decimal
        )
    else:
        series = generate()
    split = split_by_time(series)
    features = Features(series, split.training)

    torch.set_num_threads(1)
    join_group(options.backend)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if rank == 0:
        check_writable(options.plot, [options.csv] if options.csv else [])
        for note in series.notes:
            print(f"{series.name}: {note}", file=sys.stderr)
    checkpoints = fit(series, features, split.training, options.steps)
    dist.barrier()
    dist.destroy_process_group()

    if rank == 0:
        report = evaluate(series, split, features, checkpoints, ranks)
        print(json.dumps(as_document(report)) if options.json else as_text(report), flush=True)
        save_plot(report, options.plot)


if __name__ == "__main__":
    try:
        main(parse_options())
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
