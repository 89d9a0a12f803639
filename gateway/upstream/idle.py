"""Connections that are kept for the next request: to an upstream, or through one to a target."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gateway.policy.model.upstream import Upstream
from gateway.upstream.alarms import never
from gateway.upstream.link import Link

LIFE = 15.0
PER_ROUTE = 64
MAX_SECURED = 1024  # Each takes about 110 KB.
CLOSES_AT_ONCE = 0.05  # A server that closes after each response, and does not say so, has by now.
SHORTEST_KEEP_ALIVE = 1.0


@dataclass(slots=True)
class _Idle:
    route: Hashable
    upstream: Upstream
    since: float
    was_reused: bool


class IdleLinks:
    def __init__(self) -> None:
        self.limit = 0
        self._secured: OrderedDict[Link, None] = OrderedDict()  # those with TLS, the oldest first
        self._by_route: dict[Hashable, dict[Link, None]] = {}  # Each has its oldest link first.
        self._oldest_first: OrderedDict[Link, _Idle] = OrderedDict()

    def __len__(self) -> int:
        return len(self._oldest_first)

    def take(self, route: Hashable) -> Link | None:
        """The newest. Its peer may be closing it just now, so it is for a request that can be sent again."""
        while links := self._by_route.get(route):
            link = self._remove(next(reversed(links)))
            if not link.eof and not link.buffer:
                return link
            link.abort()
        return None

    def take_safest(self, route: Hashable) -> Link | None:
        """One that its peer is not about to close: it is fresh, or a far older one is still open."""
        links = [link for link in self._by_route.get(route, ()) if not link.eof and not link.buffer]
        now = time.monotonic()
        for link in reversed(links):
            idle = self._oldest_first[link]
            is_outlived = self._oldest_first[links[0]].since < idle.since - SHORTEST_KEEP_ALIVE
            stays_open = idle.was_reused or now > idle.since + CLOSES_AT_ONCE
            if stays_open and (is_outlived or now < idle.since + SHORTEST_KEEP_ALIVE):
                return self._remove(link)
        return None

    def put(self, route: Hashable, upstream: Upstream, link: Link, *, was_reused: bool) -> None:
        links = self._by_route.setdefault(route, {})
        link.wait_until(never)
        links[link] = None
        self._oldest_first[link] = _Idle(route, upstream, time.monotonic(), was_reused)
        upstream.load.idle += 1
        upstream.vendor.idle += 1
        if link.transport is not link.raw:
            self._secured[link] = None
        if len(self._secured) > MAX_SECURED:
            self._remove(next(iter(self._secured))).abort()
        elif len(links) > PER_ROUTE:
            self._remove(next(iter(links))).abort()
        elif len(self._oldest_first) > self.limit:
            self._remove(next(iter(self._oldest_first))).abort()

    def close_oldest(self, is_wanted: Callable[[Upstream], bool]) -> None:
        for link, idle in self._oldest_first.items():
            if is_wanted(idle.upstream):
                return self._remove(link).abort()
        return None

    def expire(self, life: float = LIFE) -> None:
        since = time.monotonic() - life
        for link, idle in list(self._oldest_first.items()):
            if idle.since <= since or link.eof or link.buffer:
                self._remove(link).abort()

    def _remove(self, link: Link) -> Link:
        idle = self._oldest_first.pop(link)
        links = self._by_route[idle.route]
        del links[link]
        self._secured.pop(link, None)
        if not links:
            del self._by_route[idle.route]
        idle.upstream.load.idle -= 1
        idle.upstream.vendor.idle -= 1
        return link
