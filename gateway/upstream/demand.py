"""How many connections a route needs to have ready."""

from dataclasses import dataclass
from math import ceil, exp, inf, sqrt

RATE_WINDOW, SURGE_WINDOW = 1.0, 0.2  # These are in seconds.
SURGE_RATE = 10.0
MAX_WANTED = 128


@dataclass(slots=True)
class Demand:
    """The rate at which one route needs new connections."""

    min_rate: float
    _rate: float = 0.0
    _surge: float = 0.0
    _at: float = -inf

    def arrive(self, now: float) -> None:
        self._rate = self._rate * exp((self._at - now) / RATE_WINDOW) + 1 / RATE_WINDOW
        self._surge = self._surge * exp((self._at - now) / SURGE_WINDOW) + 1 / SURGE_WINDOW
        self._at = now

    def wanted(self, opening_time: float) -> int:
        """Enough for the arrivals during one opening, and for their usual variation."""
        if self._rate < self.min_rate:
            return 0
        # A sudden rise is followed at once, unless it may be no more than one page's tunnels.
        rate = max(self._rate, self._surge) if self._rate > SURGE_RATE else self._rate
        expected = rate * opening_time
        return min(MAX_WANTED, ceil(2 * rate), ceil(expected + 2.5 * sqrt(expected)) + 1)
