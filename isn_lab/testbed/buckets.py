"""Runs in a router: keeps a routing table for each bucket of its hash, as its main table changes.

Bucket `b` takes next hop `b` modulo the number of those that are alive, in an order of the seed's.
"""

import json
import os
import random
import signal
import subprocess
import sys
from typing import Any

from isn_lab.testbed.linux import run, signal_on_parent_death

#: A bucket's mark and its table have one number.
FIRST = 0x100
COUNT = 64


def _next_hops(route: dict[str, Any], seed: str) -> list[str]:
    found = []
    for hop in route.get("nexthops", ()):
        if {"dead", "linkdown"}.isdisjoint(hop.get("flags", ())):
            via = hop.get("gateway") or "{family} {host}".format_map(hop["via"])
            found.append(f"via {via} dev {hop['dev']}")
    return random.Random(seed).sample(sorted(found), len(found))


def _lines(before: dict[str, list[str]], routes: dict[str, list[str]]) -> list[str]:
    """A prefix with no choice is left to the main table."""
    lines = []
    for bucket in range(COUNT):
        table = f"table {FIRST + bucket}"
        lines += [f"route delete {prefix} {table}" for prefix in before.keys() - routes.keys()]
        for prefix, hops in routes.items():
            way = f"{prefix} {hops[bucket % len(hops)]}" if hops else f"throw {prefix}"
            lines.append(f"route replace {way} {table}")
    return lines


def follow(seed: str) -> None:
    monitor = subprocess.Popen(
        ["ip", "monitor", "link", "route"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal_on_parent_death(signal.SIGKILL),
    )
    assert monitor.stdout
    if str(FIRST) not in run(["ip", "rule"]):
        marks = range(FIRST, FIRST + COUNT)
        run(["ip", "-batch", "-"], [f"rule add fwmark {mark} table {mark}" for mark in marks])
    routes: dict[str, list[str]] = {}
    while True:
        before = routes
        main_table = json.loads(run(["ip", "-json", "route"]))
        routes = {route["dst"]: _next_hops(route, seed) for route in main_table}
        if routes != before:  # a port may have gone since, and then another event follows
            lines = "\n".join(_lines(before, routes)).encode()
            subprocess.run(["ip", "-force", "-batch", "-"], input=lines, capture_output=True)
        if not before:
            print("ready", flush=True)
        os.read(monitor.stdout.fileno(), 1 << 20)


if __name__ == "__main__":
    follow(sys.argv[1])
