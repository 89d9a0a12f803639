"""How quickly a site may be asked, as learned from its 429s. Only `balancer/pacing.py` writes these."""

from dataclasses import dataclass
from math import inf


@dataclass(slots=True, eq=False)
class Pace:
    gap: float = 0.0  # between two requests from one exit. It is 0 while the site has refused none.
    slowed_at: float = -inf
    aged_at: float = -inf  # when time was last taken off the gap
    slowdowns: int = 0  # that have not been undone
    streak: int = 0  # slowdowns in quick succession
    rounds: float = 0.0  # pages for each exit since the last of them
    exits: int = 0  # in recent use
    next_at: float = -inf  # for any exit
    pages: int = 0


@dataclass(slots=True, eq=False)
class Slowdown:
    """It is undone if the 429 turns out to have been about one URL or one exit."""

    pace: Pace
    factor: float


@dataclass(slots=True, eq=False)
class Exit:
    """The recent requests from one address to one site."""

    pace: Pace
    since: float
    sent_at: float = -inf
    sent: int = 0
    served: int = 0  # since `since`
    has_served: bool = False
    was_held: bool = False  # Its last request waited for its turn.
    refusals: int = 0  # in a row
    refused_at: float = -inf
    pages_before: int = 0  # the site's count at the first of those refusals
    slowdown: Slowdown | None = None
