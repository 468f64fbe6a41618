"""Slurm's lists of hosts, like `gpu[01-04,09],login`."""

import re
from collections.abc import Iterable
from itertools import groupby, product
from math import prod

from isn_controller.errors import InputError

MAX_HOSTS = 1_000_000
_LONGEST_NAME = 253
_ITEM = re.compile(r"""(?:\[[^\[\]]*\]|[^\s,;|"'])+""")


def expand(text: str, most: int = MAX_HOSTS) -> list[str]:
    """Return up to `most` names. Items may be parted by commas, spaces, semicolons or bars."""
    names: list[str] = []
    for item in _ITEM.findall(text):
        pieces = re.split(r"\[([^\[\]]*)\]", item)
        if any("[" in piece or "]" in piece for piece in pieces):
            raise InputError(f"{item!r:.80} has a bracket with no partner")
        brackets = list(map(_spans, pieces[1::2]))
        if brackets and sum(map(len, pieces[::2])) + len(brackets) > _LONGEST_NAME:
            raise InputError(f"{item!r:.80} makes names of more than {_LONGEST_NAME} characters")
        count = prod(sum(len(span) for span, _ in spans) for spans in brackets)
        if len(names) + count > most:
            raise InputError(f"more than {MAX_HOSTS:,} hosts are named, which is the limit")
        choices = [[piece] for piece in pieces]
        choices[1::2] = (
            [str(number).zfill(digits) for span, digits in spans for number in span]
            for spans in brackets
        )
        names += map("".join, product(*choices))
    return names


def _spans(ranges: str) -> list[tuple[range, int]]:
    """Return the numbers between two brackets, and the digits that each is padded to."""
    spans = []
    for part in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?", part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"[{ranges:.80}] is not like [1-4,7]")
        spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return spans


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
