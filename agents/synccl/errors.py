from collections.abc import Iterable

_MAX_NAMED = 8


class CommunicationError(RuntimeError):
    """A rank is gone, silent, or doing something else. The communicator cannot be used again."""


def ranks_text(ranks: Iterable[int]) -> str:
    first, *others = sorted(ranks)
    if not others:
        return f"rank {first}"
    more = f" and {len(others) - _MAX_NAMED} more" * (len(others) > _MAX_NAMED)
    return f"ranks {', '.join(map(str, [first, *others[:_MAX_NAMED]]))}{more}"
