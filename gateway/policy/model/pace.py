"""How quickly a site may be asked, as learned from its 429s. Only `balancer/pacing.py` writes these."""

from dataclasses import dataclass
from math import inf


@dataclass(slots=True, eq=False)
class Pace:
    gap: float = 0.0  # between two requests from one exit. It is 0 while the site has refused none.
    pause: float = 0.0  # between two requests from any exits, while many are being refused
    next_at: float = -inf  # for any exit
    exits: int = 0  # in recent use
    pages: int = 0
    bad_urls: int = 0  # that are refused at any pace. `refusals.py` counts these.
    served_at: float = -inf
    refused_at: float = -inf
    slowed_at: float = -inf
    slowdowns: int = 0  # that have not been undone
    step: float = 1.0  # the factor of the last of them
    pages_before: int = 0  # the count at that one
    refusals: int = 0  # since then
    unrefused_for: float = 0.0  # how long requests have been held to the gap since then
    probe_scale: float = 1.0  # That time passes this many times more slowly on a site with a long window.


@dataclass(slots=True, eq=False)
class Slowdown:
    """It is undone if the 429 turns out to have been about one URL or one exit."""

    factor: float


@dataclass(slots=True, eq=False)
class ExitPace:
    """The recent requests from one address to one site."""

    pace: Pace
    since: float
    served: int = 0  # since then
    sent: int = 0
    sent_at: float = -inf
    was_held: bool = False  # Its last request waited for its turn.
    has_served: bool = False
    refusals: int = 0  # in a row, apart from those that came while no other exit was served either
    refused_at: float = -inf
    pages_before: int = 0  # the site's count at the first of those refusals
    slowdown: Slowdown | None = None  # the one that it caused
