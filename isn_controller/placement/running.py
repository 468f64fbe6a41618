"""The jobs that are already running, from a controller or a file."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from isn_controller.errors import InputError, some
from isn_controller.placement.hostlists import expand
from isn_controller.placement.jobs import NO_FLOWS, Flows, Running, flows_of
from isn_controller.placement.pool import Pool
from isn_controller.planning.csv_flows import read_csv
from isn_controller.profiles.profile import Pattern
from isn_controller.textfile import read_text

_PATTERNS: dict[str, Pattern | None] = {p.value.replace("-", ""): p for p in Pattern}
_PATTERNS |= {"allreduce": Pattern.RING, "idle": None}
_HEADER = {"nodelist", "nodelist(reason)", "hosts", "host", "nodes"}


def job_on(pool: Pool, name: str, hosts: list[int], pattern: Pattern | None) -> Running:
    return Running(name, hosts, flows_of(pool, hosts, pattern, 0) if pattern else NO_FLOWS)


def from_controller(pool: Pool, flows: Iterable[dict[str, Any]]) -> list[Running]:
    """`flows` are those of `isn flows --json`."""
    try:
        rows = [
            (f["job"], pool.fabric.nic(f["src"]), pool.fabric.nic(f["dst"]), _sent_bytes(f))
            for f in flows
        ]
    except InputError as error:
        raise InputError(f"the controller has another topology: {error}") from None
    return _from_flows(pool, rows)


def _sent_bytes(flow: dict[str, Any]) -> float:
    return float(flow["usage"]["sent_bytes"]) if flow["usage"] else 0.0


def from_file(pool: Pool, path: Path, notes: list[str]) -> list[Running]:
    """Read a flows file; or a job a line, as its name, its hosts and perhaps its pattern."""
    text = read_text(path)
    if re.search(r"(?im)^(?=.*\b(src|source)\b)(?=.*\b(dst|dest|destination)\b)", text[:100_000]):
        flows = read_csv(path, text, pool.fabric).flows
        return _from_flows(pool, [(f.job, f.src, f.dst, f.size_bytes) for f in flows])
    jobs, strangers = list[Running](), list[str]()
    for number, line in enumerate(text.splitlines(), 1):
        try:
            words = expand(line.partition("#")[0])
        except InputError as error:
            raise InputError(f"{path}:{number}: {error}") from None
        if not jobs and _HEADER.intersection(map(str.lower, words)):
            strangers.clear()  # they were a title
            continue
        name, hosts, pattern = f"line {number}", list[int](), _PATTERNS["ring"]
        for at, word in enumerate(words):
            if (host := pool.find(word)) is not None:
                hosts.append(host)
            elif (plain := re.sub("[-_]", "", word.lower())) in _PATTERNS and at:
                pattern = _PATTERNS[plain]
            elif at == 0 and (len(words) > 1 or word[0].isdecimal()):
                name = word
            elif word[0] != "(":  # Slurm's reason for a job's waiting
                strangers.append(word)
        if hosts := list(dict.fromkeys(hosts)):
            jobs.append(job_on(pool, name, hosts, pattern))
    if strangers and not jobs:
        raise InputError(
            f"{path} names no host of the topology, only {some(strangers):.300}; "
            "write a job a line, like: 4711 h[1-4] ring"
        )
    if strangers:
        notes.append(f"{path} names what the topology lacks, which was left out: {some(strangers)}")
    return jobs


def _from_flows(pool: Pool, rows: Iterable[tuple[str, int, int, float]]) -> list[Running]:
    by_job = defaultdict(list)
    for job, *rest in rows:
        by_job[job].append(rest)
    jobs = []
    for name, flows in by_job.items():
        src, dst, size = np.array(flows).T
        ends = np.array([src, dst], np.int32)
        part = np.where(size > 0, size / max(size.max(), 1), 1.0)
        hosts = np.unique(pool.host_of[ends]).tolist()
        jobs.append(Running(name, hosts, Flows(ends[0], ends[1], part, part)))
    return jobs
