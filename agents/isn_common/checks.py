"""What `isn doctor` and `isn-agent doctor` find, and how they show it."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

WORKS = "works"
#: It works, with a limit that the user should know.
LIMITED = "limited"
FAILS = "fails"
UNKNOWN = "unknown"
#: This host or fabric has no need of it.
UNUSED = "unused"
#: Certificates, and the phases of a profile, are judged by hosts' clocks.
MOST_CLOCK_SECONDS = 2.0
SET_CLOCKS = "Run chrony or another NTP client on every host."


class Check(NamedTuple):
    name: str
    result: str
    text: str
    next_step: str = ""


def lines(title: str, checks: Sequence[Check]) -> list[str]:
    """Texts may come from other machines, so control characters are left out."""
    indent = " " * 28
    width = max(shutil.get_terminal_size().columns, 80)
    found = [title]
    for name, result, text, next_step in checks:
        for lead, words in (
            (f"  {result:<9}{name:<17}", text),
            (indent, next_step and f"Next: {next_step}"),
        ):
            printable = "".join(filter(str.isprintable, words))
            found += textwrap.wrap(
                printable,
                width,
                initial_indent=lead,
                subsequent_indent=indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
    return found
