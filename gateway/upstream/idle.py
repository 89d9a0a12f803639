"""The one pool of connections that no job is using: to an upstream, or through one to a target.

Each was kept after a request, or was opened ahead of demand by `ahead.py`.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable

from gateway.policy.model.upstream import Upstream
from gateway.upstream.alarms import never
from gateway.upstream.link import Link

LIFE = 15.0
LIFE_AHEAD = 3.0  # This is under the time that servers give a new connection to say something.
MAX_IDLE, PER_ROUTE = 4096, 64
TLS_WEIGHT = 4  # A connection with TLS takes far more memory, so it counts as this many.
CLOSES_AT_ONCE = 0.05  # A server that closes after each response, and does not say so, has by now.
SHORTEST_KEEP_ALIVE = 1.0


class IdleLinks:
    def __init__(self, limit: int) -> None:
        self._limit, self._room = limit, MAX_IDLE
        self._by_route: dict[Hashable, list[Link]] = {}  # Each has its oldest link first.
        self._oldest_first: OrderedDict[Link, tuple[Hashable, Upstream, int]] = OrderedDict()
        self.ahead: set[Link] = set()

    def __len__(self) -> int:
        return len(self._oldest_first)

    def count(self, route: Hashable) -> int:
        return len(self._by_route.get(route, ()))

    def take_oldest(self, route: Hashable) -> tuple[Upstream, Link] | None:
        """For those that were opened ahead, so that few reach the end of their life."""
        while links := self._by_route.get(route):
            upstream, link = self._oldest_first[links[0]][1], self._remove(links[0], links)
            if not link.eof and not link.buffer:
                return upstream, link
            link.abort()
        return None

    def take(self, route: Hashable) -> Link | None:
        """The newest. Its peer may be closing it just now, so it is for a request that can be sent again."""
        while links := self._by_route.get(route):
            link = self._remove(links[-1], links)
            if not link.eof and not link.buffer:
                return link
            link.abort()
        return None

    def take_safest(self, route: Hashable) -> Link | None:
        """One that its peer is not about to close: it is fresh, or a far older one is still open."""
        links, now = self._by_route.get(route, []), time.monotonic()
        for link in reversed(links):
            is_fresh = now < link.idle_since + SHORTEST_KEEP_ALIVE
            if _stays_open(link, now) and (is_fresh or _is_outlived(link, links)):
                return self._remove(link, links)
        return None

    def take_just_used(self, route: Hashable) -> Link | None:
        """Safer still, for where a new connection would cost little."""
        links, now = self._by_route.get(route, []), time.monotonic()
        for link in reversed(links):
            if now > link.idle_since + 2 * CLOSES_AT_ONCE:
                break
            if _stays_open(link, now):
                return self._remove(link, links)
        return None

    def put(self, route: Hashable, upstream: Upstream, link: Link, *, is_ahead: bool = False) -> None:
        links, weight = self._by_route.setdefault(route, []), 1 if link.transport is link.raw else TLS_WEIGHT
        link.wait_until(never)
        link.idle_since = time.monotonic()
        links.append(link)
        self._oldest_first[link] = route, upstream, weight
        self._room -= weight
        if is_ahead:
            self.ahead.add(link)
        else:
            link.times_kept += 1
        upstream.load.idle += 1
        upstream.vendor.idle += 1
        if len(links) > PER_ROUTE:
            self._close(links[0])
        while self._room < 0 or len(self._oldest_first) > self._limit:
            self._close(next(iter(self._oldest_first)))

    def close_oldest(self, is_wanted: Callable[[Upstream], bool]) -> None:
        for link, (_, upstream, _) in self._oldest_first.items():
            if is_wanted(upstream):
                return self._close(link)
        return None

    def expire(self, may_hold_ahead: Callable[[Upstream], bool]) -> None:
        now = time.monotonic()
        for link, (_, upstream, _) in list(self._oldest_first.items()):
            life = LIFE if link not in self.ahead else LIFE_AHEAD if may_hold_ahead(upstream) else 0
            if now >= link.idle_since + life or link.eof or link.buffer:
                self._close(link)

    def clear(self) -> None:
        for link in list(self._oldest_first):
            self._close(link)

    def _close(self, link: Link) -> None:
        self._remove(link, self._by_route[self._oldest_first[link][0]]).abort()

    def _remove(self, link: Link, links: list[Link]) -> Link:
        route, upstream, weight = self._oldest_first.pop(link)
        links.remove(link)
        if not links:
            del self._by_route[route]
        self._room += weight
        self.ahead.discard(link)
        upstream.load.idle -= 1
        upstream.vendor.idle -= 1
        return link


def _stays_open(link: Link, now: float) -> bool:
    """Whether its peer has shown that it does not close after each response."""
    return not (link.eof or link.buffer) and (link.times_kept > 1 or now > link.idle_since + CLOSES_AT_ONCE)


def _is_outlived(link: Link, links: list[Link]) -> bool:
    since = link.idle_since - SHORTEST_KEEP_ALIVE
    return any(other.idle_since < since and not other.eof and not other.buffer for other in links)
