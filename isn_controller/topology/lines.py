"""The lines of a user's text file, within limits that keep its reader quick."""

from pathlib import Path

from isn_controller.errors import InputError

MAX_LINES = 4_000_000
MAX_LINE_CHARACTERS = 1_000_000


def split_lines(
    path: Path, text: str, most: int = MAX_LINES, longest: int = MAX_LINE_CHARACTERS
) -> list[str]:
    too_many = InputError(f"{path}: more than {most:,} lines, which is the limit")
    if max(text.count("\n"), text.count("\r")) > most:  # before they take any memory
        raise too_many
    lines = text.splitlines()
    if len(lines) > most:
        raise too_many
    if max(map(len, lines), default=0) > longest:
        number = next(number for number, line in enumerate(lines, 1) if len(line) > longest)
        raise InputError(f"{path}:{number}: longer than the limit of {longest:,} characters a line")
    return lines
