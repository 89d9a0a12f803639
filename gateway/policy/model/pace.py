"""How quickly a site may be asked, as learned from its 429s. Only `balancer/pacing.py` writes these."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple


class Quota(NamedTuple):
    """What a site seemed to allow, when it served again after refusing everything for a while."""

    gap: float
    wait: float
    ended_at: float


@dataclass(slots=True, eq=False)
class Pace:
    gap: float = 0.0  # between two requests from one exit. It is 0 while the site has refused none.
    next_at: float = -inf  # for any exit
    exits: dict[Hashable, ExitPace] = field(default_factory=dict)  # in recent use
    quickest: ExitPace | None = None  # It is let go a little quicker than the rest.
    pages: int = 0
    bad_urls: int = 0  # that are refused at any pace. `refusals.py` counts these.
    served_at: float = -inf
    refused_at: float = -inf  # of the last 429, whatever it meant. `refusals.py` writes it,
    in_a_row: int = 0  # and counts those with no page between.
    slowed_at: float = -inf
    refused_since: float | None = None  # with no page since
    first_gap: float = 0.0  # what the first of those refusals made of the gap
    refusals: float = 0.0  # lately. Each page wears a little off.
    slowdowns: int = 0  # that have not been undone
    progress: float = 0.0  # of the probing since the last of them
    probe_slowness: float = 1.0  # That is this many times slower on a site with a quota.
    quota: Quota | None = None  # until it is confirmed
    lone: Lone | None = None  # once a lone upstream has been refused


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


@dataclass(slots=True, eq=False)
class Lone:
    """Whether a pool's only upstream is one address to this site. Only `balancer/lone.py` writes it."""

    since: float = 0.0  # when its 429s began to outweigh the pages
    pages_before: int = 0  # the site's count then, or when it was taken for one address
    weight: int = 0  # of those 429s
    mistakes: int = 0
    gap: float = 0.0  # between pages, when it was taken for one address. It is 0 while it is not.
