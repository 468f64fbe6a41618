import re
from collections.abc import Iterable, Sequence

_MAX_NAMED = 8


class CommunicationError(RuntimeError):
    """A rank is gone, silent, or doing something else. The communicator cannot be used again."""


def ranks_text(ranks: Iterable[int]) -> str:
    first, *others = sorted(ranks)
    if not others:
        return f"rank {first}"
    more = f" and {len(others) - _MAX_NAMED} more" * (len(others) > _MAX_NAMED)
    return f"ranks {', '.join(map(str, [first, *others[:_MAX_NAMED]]))}{more}"


def job_error(cause: str, job_ranks: Sequence[int]) -> CommunicationError:
    """Return the error for a cause that numbers ranks within a group, in the job's numbers."""

    def renumbered(named: re.Match[str]) -> str:
        ranks = map(int, named[2].split(", "))
        return named[1] + ", ".join(str(job_ranks[r] if r < len(job_ranks) else r) for r in ranks)

    return CommunicationError(re.sub(r"\b(ranks? )(\d+(?:, \d+)*)", renumbered, cause))


def placed(cause: str, rank: int, operation: object) -> str:
    """Say where a rank was. A cause that another rank passed on already says where that one was."""
    return cause if ", while rank" in cause else f"{cause}, while rank {rank} was in {operation}"


def timed_out(fault: str, seconds: float) -> str:
    return f"{fault} within {seconds:g} s, the timeout of this call"
