"""The limit on open files."""

import resource
from contextlib import suppress


def allow_more_descriptors() -> None:
    """Raise the soft limit, which is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
