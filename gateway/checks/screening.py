"""Connecting to new upstreams ahead of the traffic, so that the live ones of a long list are tried first."""

import asyncio
import time
from itertools import islice

from gateway.checks.connects import at_once, try_connect
from gateway.policy.engine import TICK
from gateway.policy.model.failures import Kind
from gateway.policy.model.options import Filter
from gateway.policy.model.upstream import LONG_LIST, Upstream
from gateway.tasks import Tasks
from gateway.upstream.dialer import Dialer
from gateway.upstream.protocols import protocol_of

SCREEN_TIME = 2.0
PER_TICK = 200  # They are spread over the tick, so that they delay no request.
LEASE_CANDIDATES = 32
JUST_NOW = 1.0


class Screener:
    def __init__(self, dialer: Dialer, tasks: Tasks, descriptors: int) -> None:
        self._engine, self._dialer, self._tasks = dialer.engine, dialer, tasks
        self._limit = at_once(descriptors)
        self._screening: set[Upstream] = set()

    def tick(self) -> None:
        # Long public lists are full of ports that accept and then say nothing, so a connect shows too little.
        is_long = len(self._engine.pool.upstreams) > LONG_LIST
        waiting = (u for u in self._engine.search.to_screen(2 * self._limit) if u not in self._screening)
        for place, upstream in enumerate(islice(waiting, min(PER_TICK, self._limit - len(self._screening)))):
            self._screening.add(upstream)
            self._tasks.spawn(self._screen(upstream, is_long, after=TICK * place / PER_TICK))

    async def screen_for_lease(self, filter: Filter) -> None:
        """Connect to the likeliest upstreams until one is known to be alive, unless one has just worked."""
        best = next(self._engine.leases.candidates(filter), [])[:LEASE_CANDIDATES]
        if best and best[0].score.worked_at < time.monotonic() - JUST_NOW:
            await self._screen(best[0], must_speak=True)
            if not best[0].score.screened:
                await asyncio.gather(*(self._screen(upstream, must_speak=True) for upstream in best[1:]))

    async def _screen(self, upstream: Upstream, must_speak: bool, after: float = 0.0) -> None:
        """A greeting has no login, so it is not sent where that could count as a rejection."""
        greeting = protocol_of(upstream.spec).screening if must_speak and upstream.account is None else None
        try:
            await asyncio.sleep(after)
            failure = await try_connect(self._dialer, upstream, SCREEN_TIME, greeting)
        finally:
            self._screening.discard(upstream)
        if not failure or failure.kind is not Kind.LOCAL_RESOURCE:
            self._engine.recovery.screened(upstream, alive=failure is None)
