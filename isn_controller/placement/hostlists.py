"""Slurm's lists of hosts, like `gpu[01-04,09],login`."""

import re
from collections.abc import Iterable
from itertools import groupby, product
from math import prod

from isn_controller.errors import InputError

MAX_HOSTS = 1_000_000
_ITEM = re.compile(r"""(?:\[[^\[\]]*\]|[^\s,;|"'])+""")


def expand(text: str) -> list[str]:
    """Items may be parted by commas, spaces, semicolons or bars."""
    names: list[str] = []
    for item in _ITEM.findall(text):
        pieces = re.split(r"\[([^\[\]]*)\]", item)
        if any("[" in piece or "]" in piece for piece in pieces):
            raise InputError(f"{item!r:.80} has a bracket with no partner")
        choices = [_numbers(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        if len(names) + prod(map(len, choices)) > MAX_HOSTS:
            raise InputError(f"the list names more than {MAX_HOSTS:,} hosts")
        names += map("".join, product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"[{ranges:.80}] is not like [1-4,7]")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > MAX_HOSTS:
            raise InputError(f"the list names more than {MAX_HOSTS:,} hosts")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def compress(names: Iterable[str]) -> str:
    """Return a list that expands to these names in this order."""
    items, split = [], (re.fullmatch(r"(.*?)([0-9]{0,18})", name) for name in names)
    pairs = (match.groups() for match in split if match)
    for (stem, numbered), group in groupby(pairs, lambda pair: (pair[0], bool(pair[1]))):
        numbers = [number for _, number in group]
        if not numbered or len(numbers) == 1:
            items += [stem + number for number in numbers]
            continue
        runs: list[list[str]] = []
        for number in numbers:
            if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1] = number
            else:
                runs.append([number, number])
        items.append(f"{stem}[{','.join(a if a == b else f'{a}-{b}' for a, b in runs)}]")
    return ",".join(items)
