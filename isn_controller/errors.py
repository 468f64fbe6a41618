"""Errors that users can cure, and that commands print without a traceback."""

import math
import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher, get_close_matches
from heapq import nlargest
from itertools import islice

_LONGEST_GUESSED = 64
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")
MAX_NAME = 256


class InputError(ValueError):
    """Bad input. The message names the place, the cause and, where there is one, the cure."""


class UnavailableError(RuntimeError):
    """Something that the command needs is missing, or stopped working."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return "; did you mean …?" for the closest choice, or nothing."""
    if len(word) > _LONGEST_GUESSED:
        return ""
    word = word.casefold()
    short = (choice for choice in islice(choices, 5000) if len(choice) <= 2 * _LONGEST_GUESSED)
    by_fold = {choice.casefold(): choice for choice in short}
    # A full comparison is slow, so only the choices that share the most letters get one.
    likely = nlargest(200, by_fold, lambda fold: SequenceMatcher(None, fold, word).quick_ratio())
    close = get_close_matches(word, likely, n=1, cutoff=0.7)
    return f"; did you mean {by_fold[close[0]]}?" if close else ""


def some(names: Sequence[str], most: int = 5) -> str:
    """Return a list for a message, cut short if it is long."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def shortened(cause: object, most: int = 400) -> str:
    """Return a message without the middle of any very long text that it quotes."""
    text = str(cause)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def plain(text: str) -> str:
    """Return text for one line of a terminal or of XML, with control characters spelt out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def rounded(value: float) -> str:
    """Return three digits, or all the whole ones."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def check_name(field: str, value: str) -> None:
    if 0 < len(value) <= MAX_NAME and value.isprintable():
        return
    if not value:
        raise InputError(f"{field} is empty")
    if len(value) > MAX_NAME:
        raise InputError(f"{field} has {len(value)} characters; the limit is {MAX_NAME}")
    if plain(value) != value:
        raise InputError(f"{field} {value!r} holds a control character")


def check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        if math.isnan(value):
            raise InputError(f"{field} is NaN; it must be a number")
        cause = "is negative" if value < 0 else "is out of range"
        raise InputError(f"{field} {value:g} {cause}; it must be from {low:g} to {high:g}")
