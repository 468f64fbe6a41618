"""A token bucket. The caller supplies the time, and decides whether to wait or to refuse."""


class RateLimit:
    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second = per_second
        self._burst = burst
        self._tokens = burst
        self._counted_at = 0.0

    def delay(self, now: float) -> float:
        """Return how long it is until there is a token; 0 if there is one now."""
        earned = max(now - self._counted_at, 0) * self._per_second
        self._tokens = min(self._burst, self._tokens + earned)
        self._counted_at = now
        return max(1 - self._tokens, 0) / self._per_second

    def take(self, now: float) -> bool:
        """Take a token, if there is one."""
        if self.delay(now):
            return False
        self.spend(1)
        return True

    def spend(self, tokens: float) -> None:
        """Take tokens that may not be there yet. What comes next then waits longer."""
        self._tokens -= tokens
