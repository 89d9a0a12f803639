"""Indexes that make a pick cost the same in a pool of any size."""

from collections.abc import Iterable, Iterator
from math import inf

from gateway.policy.upstreams import Shelf, Upstream


class Ring:
    """A set with a cursor. Adding, removing and stepping round it take constant time."""

    __slots__ = ("_places", "cursor", "items")

    def __init__(self) -> None:
        self.items: list[Upstream] = []
        self.cursor = 0
        self._places: dict[Upstream, int] = {}

    def add(self, upstream: Upstream) -> None:
        self._places[upstream] = len(self.items)
        self.items.append(upstream)

    def remove(self, upstream: Upstream) -> None:
        place, last = self._places.pop(upstream), self.items.pop()
        if last is not upstream:
            self.items[place], self._places[last] = last, place

    def step(self) -> Upstream:
        cursor = self.cursor if self.cursor < len(self.items) else 0
        self.cursor = cursor + 1
        return self.items[cursor]

    def walk(self, most: float = inf) -> Iterator[Upstream]:
        """At most once round, leaving the cursor wherever the caller stops."""
        for _ in range(int(min(most, len(self.items)))):
            yield self.step()

    def seek(self, upstream: Upstream) -> None:
        self.cursor = self._places[upstream]


class Tier:
    __slots__ = ("number", "ready", "rings", "throttled_until", "unproven")

    def __init__(self, number: int) -> None:
        self.number = number
        self.rings = [Ring() for _ in Shelf]
        self.ready = self.rings[Shelf.READY]
        self.unproven = self.rings[Shelf.RETURNING : Shelf.RESTING]
        self.throttled_until = -inf


class View:
    """The upstreams that one choice of pool and country may use, by tier and shelf."""

    __slots__ = ("country", "pool", "resort_at", "tiers")

    def __init__(self, pool: str | None, country: str | None, upstreams: Iterable[Upstream]) -> None:
        self.pool, self.country = pool, country
        self.tiers: list[Tier] = []
        self.resort_at = -inf  # when the last resort may next be used
        for upstream in upstreams:
            self.move(upstream, None, upstream.shelf)

    @property
    def first_tier(self) -> Tier:
        return self.tiers[0] if self.tiers else Tier(0)

    def tier(self, number: int) -> Tier:
        for tier in self.tiers:
            if tier.number == number:
                return tier
        new = Tier(number)
        self.tiers = sorted([*self.tiers, new], key=lambda tier: tier.number)
        return new

    def move(self, upstream: Upstream, old: Shelf | None, new: Shelf | None) -> None:
        if upstream.fits(self.pool, self.country):
            rings = self.tier(upstream.spec.tier).rings
            if old is not None:
                rings[old].remove(upstream)
            if new is not None:
                rings[new].add(upstream)
