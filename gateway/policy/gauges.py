"""Two small instruments: a running median, and a ration."""

from math import inf

_SETTLED_STEP = 0.03


class Usual:
    """Follows the median of a stream of positive numbers, in constant space."""

    __slots__ = ("count", "quick_at", "value")

    def __init__(self) -> None:
        self.value = 0.0
        self.count = 0
        self.quick_at = -inf  # when a time last came in that was not far over the median

    def add(self, sample: float) -> None:
        self.count += 1
        step = 1 + (1 / self.count if self.count < 32 else _SETTLED_STEP)
        if not self.value:
            self.value = sample
        elif sample > self.value * step:
            self.value *= step
        elif sample < self.value / step:
            self.value /= step
        else:
            self.value = sample


class Ration:
    """A token bucket that fills with time and with traffic, so it suits both a trickle and a flood."""

    __slots__ = ("_burst", "_jobs", "_per_job", "_per_second", "_time", "_tokens")

    def __init__(self, burst: float, per_job: float, per_second: float) -> None:
        self._burst = self._tokens = burst
        self._per_job, self._per_second = per_job, per_second
        self._jobs, self._time = 0, -inf

    def allows(self, jobs: int, now: float) -> bool:
        """`jobs` is a running count of the traffic that earns tokens."""
        earned = (jobs - self._jobs) * self._per_job + (now - self._time) * self._per_second
        self._jobs, self._time = jobs, now
        self._tokens = min(self._burst, self._tokens + earned)
        return self._tokens >= 1

    def spend(self) -> None:
        self._tokens -= 1

    def refund(self) -> None:
        self._tokens += 1
