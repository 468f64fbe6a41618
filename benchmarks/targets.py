"""Printing figures beside their targets."""

import operator
import sys
from collections.abc import Iterable, Sequence

_COMPARE = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


class Targets:
    def __init__(self) -> None:
        self._missed = 0

    def check(self, what: str, value: float, relation: str, target: float) -> None:
        met = _COMPARE[relation](value, target)
        self._missed += not met
        print(f"{'met   ' if met else 'MISSED'} {what}: {value:.4g} (target {relation} {target:g})")
        sys.stdout.flush()

    def exit(self) -> None:
        sys.exit(1 if self._missed else 0)


def print_table(title: str, rows: Iterable[Sequence[object]]) -> None:
    """Print a header and its rows as Markdown."""
    header, *body = rows
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *body):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
