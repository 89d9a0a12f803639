"""The HTTP/2 connections that are in use, which more requests on the same route can join."""

import asyncio
from collections.abc import Awaitable, Hashable
from dataclasses import replace
from functools import partial

from gateway.policy.model.failures import Failed, Failure
from gateway.policy.model.upstream import Upstream
from gateway.upstream.http2.stream import Stream
from gateway.upstream.http2.target import TargetConnection
from gateway.upstream.idle import IdleLinks
from gateway.upstream.link import Link

MAX_TARGETS = 10_000


class SharedLinks:
    def __init__(self, idle: IdleLinks) -> None:
        self._idle = idle
        self._by_route: dict[Hashable, list[TargetConnection]] = {}
        self._opening: dict[Hashable, asyncio.Future[Failure | None]] = {}
        self._without_http2: set[Hashable] = set()

    def join(self, route: Hashable) -> Stream | None:
        for connection in self._by_route.get(route, ()):
            if connection.has_room:
                stream = connection.open_stream()
                stream.was_idle = True
                return stream
        return None

    def add(self, route: Hashable, upstream: Upstream, connection: TargetConnection) -> Stream:
        """Returns its first stream. With no route, that is the only one."""
        if route:
            self._by_route.setdefault(route, []).append(connection)
        connection.on_unused = partial(self._release, route, upstream)
        stream = connection.open_stream()
        stream.was_idle = connection.was_idle
        return stream

    async def wait_for_opening(self, route: Hashable) -> Stream | None:
        """A page's many requests must not each open a connection while the first is still opening."""
        while opening := self._opening.get(route):
            if failure := await asyncio.shield(opening):
                raise Failed(replace(failure, is_charged=False))
            if stream := self.join(route):
                return stream
        return None

    async def open(self, route: Hashable, target: Hashable, work: Awaitable[Link]) -> Link:
        """Others on the route wait for `work` and share its failure, unless the target has no HTTP/2."""
        opening, failure = asyncio.get_running_loop().create_future(), None
        if target not in self._without_http2:
            self._opening.setdefault(route, opening)
        try:
            link = await work
        except Failed as failed:
            failure = failed.failure
            raise
        finally:
            opening.set_result(failure)
            if self._opening.get(route) is opening:
                del self._opening[route]
        if len(self._without_http2) >= MAX_TARGETS:
            self._without_http2.clear()
        self._without_http2.discard(target)
        if not isinstance(link, TargetConnection):
            self._without_http2.add(target)
        return link

    def _release(self, route: Hashable, upstream: Upstream, connection: TargetConnection) -> None:
        if route:
            self._by_route[route].remove(connection)
            if not self._by_route[route]:
                del self._by_route[route]
        if route and not connection.eof and upstream.may_keep_idle:
            self._idle.put(route, upstream, connection)
        else:
            connection.flush()
            connection.abort()
