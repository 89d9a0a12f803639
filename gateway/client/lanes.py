"""Spreading a crawl over a bounded set of sessions, each at the pace that a site will bear.

A lane carries one request at a time. So a block costs one request, and the report that closes the
session's tunnels cuts nothing short and cannot be followed by a late one.

A rate limit is per address, and lanes may share an address unawares. So each lane finds its own
pace, as TCP connections on one link do: it backs off sharply when told to, then creeps up again.
"""

from dataclasses import dataclass, field
from math import inf

from gateway.client.sessions import new_session_name

FIRST_GAP = 0.2  # seconds between a lane's requests to a site, after its first 429
LONGEST_GAP = 60.0
SHORTEST_GAP = 0.01  # below this the lane is no longer paced
EASING = 0.97  # with each page: about one 429 in 25 requests, for three quarters of the allowed rate
MAX_PACED_SITES = 256


@dataclass(slots=True, eq=False)
class Lane:
    session: str = field(default_factory=new_session_name)
    used_at: float = -inf
    gaps: dict[str, float] = field(default_factory=dict)  # by site

    def ready_at(self, site: str) -> float:
        return self.used_at + self.gaps.get(site, 0.0)

    def served(self, site: str) -> None:
        if (gap := self.gaps.pop(site, 0.0) * EASING) > SHORTEST_GAP:
            self.gaps[site] = gap

    def slow_down(self, site: str) -> None:
        self.gaps[site] = min(2 * self.gaps.pop(site, 0.0) or FIRST_GAP, LONGEST_GAP)
        if len(self.gaps) > MAX_PACED_SITES:
            del self.gaps[next(iter(self.gaps))]

    def move(self) -> None:
        """A new name gets a new pick and new tunnels, even if the gateway never heard of the block."""
        self.session = new_session_name()


class Lanes:
    def __init__(self) -> None:
        self._idle: list[Lane] = []

    @property
    def sessions(self) -> list[str]:
        return [lane.session for lane in self._idle if lane.used_at > -inf]

    def add(self, count: int) -> None:
        self._idle += [Lane() for _ in range(count)]

    def take(self, site: str, now: float) -> tuple[Lane, float]:
        """The lane that is ready soonest, and how long to wait for it. There is one for every request."""
        if not self._idle:
            self.add(1)
        lane = min(self._idle, key=lambda lane: lane.ready_at(site))
        self._idle.remove(lane)
        lane.used_at = max(now, lane.ready_at(site))
        return lane, lane.used_at - now

    def give_back(self, lane: Lane) -> None:
        self._idle.append(lane)
