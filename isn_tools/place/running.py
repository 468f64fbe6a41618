"""The jobs that are already running, from a controller or a file."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from isn_controller.errors import InputError, some
from isn_controller.textfile import read_text
from isn_controller.topology.lines import split_lines
from isn_tools.hostlists import MAX_HOSTS, expand
from isn_tools.place.jobs import NO_FLOWS, Flows, Running, flows_of
from isn_tools.place.pool import Pool
from isn_tools.plan.csv_flows import has_header, read_csv
from isn_tools.profile.profile import Pattern
from isn_tools.profile.quantities import pattern_named

MAX_LINES = 200_000
_HEADER = {"nodelist", "hosts", "host", "nodes"}
#: Slurm's, with those of arrays and heterogeneous jobs.
_JOB_ID = re.compile(r"""[\s"]*([0-9]+(?:[_+](?:[0-9]+|\[[^]]*]?))?)"?(?=[\s,;|]|$)""")


def job_on(pool: Pool, name: str, hosts: list[int], pattern: Pattern | None) -> Running:
    live = [host for host in hosts if pool.host_bps[host]]
    return Running(name, hosts, flows_of(pool, live, pattern, 0) if pattern else NO_FLOWS)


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
    if has_header(text):
        flows = read_csv(path, text, pool.fabric).flows
        return _from_flows(pool, [(f.job, f.src, f.dst, f.size_bytes) for f in flows])
    jobs, strangers, is_known, is_wide = list[Running](), list[str](), False, False
    room = MAX_HOSTS
    for number, line in enumerate(split_lines(path, text, MAX_LINES), 1):
        line, name = line.partition("#")[0], f"line {number}"
        if (job_id := _JOB_ID.match(line)) and pool.find(job_id[1]) is None:
            name, line, is_known = job_id[1], line[job_id.end() :], True
        if is_wide:  # squeue's usual columns, of which only the last has hosts
            line = "".join(re.sub(r"\(.*", "()", line).split()[-1:])
        try:
            words = expand(line.partition("(")[0], room)  # less Slurm's reason for a job's waiting
        except InputError as error:
            raise InputError(f"{path}:{number}: {error}") from None
        room -= len(words)
        hosts = [host for host in map(pool.find, words) if host is not None]
        if not hosts and not jobs and _HEADER.intersection(map(str.lower, words)):
            is_known, is_wide = True, words[-1].lower() == "nodelist" and len(words) > 2
            strangers.clear()  # they were a title
            continue
        pattern: Pattern | None = Pattern.RING
        for at, word in enumerate(words):
            if pool.find(word) is not None:
                continue
            if at and (pattern_named(word) or word.lower() == "idle"):
                pattern = pattern_named(word)
            elif at == 0 and len(words) > 1 and name.startswith("line "):
                name = word
            else:
                strangers.append(word)
        if hosts:
            jobs.append(job_on(pool, name, list(dict.fromkeys(hosts)), pattern))
    if strangers and not jobs and not is_known:
        raise InputError(
            f"{path} names no host of the topology, only {some(strangers):.300}; "
            "write a job a line, like: 4711 h[1-4] ring"
        )
    if strangers:
        notes.append(
            f"{path} names what the topology lacks, which was left out: {some(strangers):.300}"
        )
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
