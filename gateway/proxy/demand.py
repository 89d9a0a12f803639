"""How many standby tunnels a target needs."""

from dataclasses import dataclass
from math import ceil, exp, inf, sqrt

MIN_RATE = 5.0  # A target gets standbys from this many new tunnels a second.
MIN_SECURED_RATE = 1.3  # One client that waits three round trips for each connection is no quicker.
RATE_WINDOW, SURGE_WINDOW = 1.0, 0.2  # These are in seconds.
MAX_PER_TARGET = 64


@dataclass(slots=True)
class Demand:
    """The rate of new TLS tunnels to one target."""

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
        rate = max(self._rate, self._surge) if self._rate > 2 * MIN_RATE else self._rate
        expected = rate * opening_time
        return min(MAX_PER_TARGET, ceil(2 * rate), ceil(expected + 2.5 * sqrt(expected)) + 1)
