"""Generated recordings and power logs, whose phases and watts are known."""

import json
from datetime import datetime, timedelta, timezone

import numpy as np
from typer.testing import CliRunner

from isn_tools.cli.main import build_app

EPOCH, ZONE = 1_780_000_000.0, timezone(timedelta(hours=8))
WATTS = (90.0, 600.0, 150.0)


def energy(*arguments):
    """Return the JSON of `isn energy`, or raise what it raised."""
    done = CliRunner().invoke(
        build_app(), ["energy", *map(str, arguments), "--json"], catch_exceptions=False
    )
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def values(part, key="value"):
    return [figure[key] for figure in part.values()]


def by_phase(part, what):
    return [phase[what]["value"] for phase in part["phases"].values()]


def write_run(
    folder, ranks=2, steps=60, load=0.2, compute=0.6, rate=8e6, buckets=1, hosts=None, slow=0.0
):
    """Write a job that all-reduces 0.3 MB a step. Return the times at which its phases end.

    Rank 0 computes `slow` seconds longer than the others, before its first bucket.
    """
    folder.mkdir()
    size = 300_000 // buckets
    transfer = 2 * (ranks - 1) / ranks * size * 8 / rate
    for rank in range(ranks):
        host = hosts[rank] if hosts else "node1"
        device = [str(hosts[:rank].count(host) if hosts else rank)]
        header = {"version": 1, "rank": rank, "size": ranks, "host": host, "device": device}
        lines, now, edges = [header | {"epoch": EPOCH, "utc_offset": 8 * 3600}], 0.0, []
        for _ in range(steps):
            operations, ended = [], now
            for bucket in range(1, buckets + 1):
                last = now + load + slow + compute * bucket / buckets
                ready = last - slow * (rank > 0)
                began, ended = max(ready, ended), max(last, ended) + transfer
                operations.append(["all_reduce", size, ranks, ready, began, ended])
            step = {"end": ended, "preprocessing": [[now, now + load]], "operations": operations}
            lines.append(step | {"waits": [[ready, ready, ended]]})
            edges += [now + load, ready, now := ended]
        (folder / f"rank-{rank}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    return np.array(edges)


def readings(edges, watts=WATTS, interval=0.1, window=0.0, noise=10.0, seed=0):
    """Return a sensor's times and watts, from a trace of every millisecond."""
    rng, ticks = np.random.default_rng(seed), np.arange(0, edges[-1], 0.001)
    trace = np.array(watts)[np.searchsorted(edges, ticks) % 3]
    times = np.arange(0.01, edges[-1] - 0.02, interval)
    times += rng.uniform(0, 0.01, len(times))
    ends = (times * 1000).round().astype(int)
    means = [trace[max(0, end - round(window * 1000)) : end + 1].mean() for end in ends]
    return list(zip(times.tolist(), np.abs(rng.normal(means, noise)).tolist(), strict=True))


def stamp(seconds):
    return datetime.fromtimestamp(EPOCH + seconds, ZONE).strftime("%Y/%m/%d %H:%M:%S.%f")[:-3]


def smi(devices, names=("NVIDIA H100 80GB HBM3",) * 8):
    """Return each device's readings as nvidia-smi prints them."""
    rows = sorted((t, i, w) for i, device in enumerate(devices) for t, w in device)
    lines = [f"{stamp(t)}, {i}, {names[i]}, {w:.2f} W\n" for t, i, w in rows]
    return "timestamp, index, name, power.draw [W]\n" + "".join(lines)
