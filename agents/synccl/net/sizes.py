"""The size that ISN is told for a flow: its mean bytes in an operation, changed only seldom.

A new size costs an intent, and the controller weighs a collective's flows by their sizes. So a job
that alternates between buckets must keep one size. Operations are counted, not seconds, so that
ranks which send alike change their sizes at the same operation, and still weigh the same.
"""

_FIRST_WINDOW, _LONGEST_WINDOW = 16, 1024
#: About 1.26. No round sizes have this ratio, so a byte more or less never divides the ranks.
_TOLERANCE = 2 ** (1 / 3)


class SmoothedSize:
    def __init__(self) -> None:
        self._size = 0
        self._rose: bool | None = None
        self._window = _FIRST_WINDOW
        self._operations = 0
        self._bytes = 0
        self._previous_mean = 0

    def add(self, size_bytes: int) -> int:
        """Count an operation, and return the size to announce."""
        if not self._size:
            self._size = size_bytes
            self._previous_mean = size_bytes
        self._operations += 1
        self._bytes += size_bytes
        if self._operations == self._window:
            self._end_window(self._bytes // self._operations)
        return self._size

    def _end_window(self, mean: int) -> None:
        rises = min(mean, self._previous_mean) > self._size * _TOLERANCE
        falls = max(mean, self._previous_mean) < self._size / _TOLERANCE
        if rises or falls:
            if self._rose == falls:  # it turns back, so the job's cycle is longer than a window
                self._window = min(2 * self._window, _LONGEST_WINDOW)
            self._size = mean
            self._rose = rises
        self._previous_mean = mean
        self._operations = 0
        self._bytes = 0
