"""Opening connections ahead of demand, into the pool of idle ones.

Each route has its own demand. What is opened for it is the caller's choice: a warm connection to an
upstream, a standby tunnel through one, or such a tunnel with our own TLS to the target.
"""

import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field

from gateway.policy.engine import Engine
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failed, Refused
from gateway.policy.model.job import Job
from gateway.tasks import Tasks
from gateway.upstream.demand import Demand
from gateway.upstream.idle import IdleLinks
from gateway.upstream.link import Link

MAX_ROUTES, MAX_OPENING = 2048, 1024

type Begin = Callable[[Job], Attempt | None]
type Open = Callable[[Job, Attempt], Awaitable[Link]]


@dataclass(slots=True)
class _Route:
    demand: Demand
    opening: dict[Attempt, float] = field(default_factory=dict)  # when each will be too late


class Ahead:
    def __init__(self, engine: Engine, idle: IdleLinks, most_opening: int) -> None:
        self._engine, self._idle, self._limit = engine, idle, min(MAX_OPENING, most_opening)
        self._routes: OrderedDict[Hashable, _Route] = OrderedDict()  # The least recently used is first.
        self._tasks = Tasks()

    @property
    def opening(self) -> int:
        return len(self._tasks)

    def note_demand(self, route: Hashable, min_rate: float) -> None:
        if route in self._routes:
            self._routes.move_to_end(route)
        else:
            self._routes[route] = _Route(Demand(min_rate))
            if len(self._routes) > MAX_ROUTES:
                self._routes.popitem(last=False)
        self._routes[route].demand.arrive(time.monotonic())

    def refill(self, route: Hashable, like: Job, opening_time: float, begin: Begin, open: Open) -> None:
        """Open as many as the route's demand calls for, as far as `begin` allows."""
        if not (known := self._routes.get(route)):
            return
        wanted, ready = known.demand.wanted(opening_time), self._idle.count(route)
        if wanted <= ready:
            return
        now = time.monotonic()
        coming = [late_at for late_at in known.opening.values() if late_at > now]
        room = min(2 * wanted - len(known.opening), self._limit - len(self._tasks))
        for _ in range(min(wanted - ready - len(coming), room)):
            job = self._engine.new_job("CONNECT", like.host, like.port, site=like.site)
            job.filter, job.server_name = like.filter, like.server_name
            if not (attempt := begin(job)):
                return
            known.opening[attempt] = self._engine.standby.late_at(attempt, opening_time)
            self._tasks.spawn(self._open(route, known, job, attempt, open))

    async def close(self) -> None:
        self._limit = 0
        await self._tasks.cancel()

    async def _open(self, route: Hashable, known: _Route, job: Job, attempt: Attempt, open: Open) -> None:
        engine = self._engine
        try:
            link = await open(job, attempt)
        except Failed as failed:
            engine.failed(job, attempt, failed.failure)
            engine.finish(job)
        except Refused:
            engine.dropped(job, attempt)
        else:
            is_in_time = time.monotonic() < known.opening[attempt]
            if is_in_time and not link.eof and engine.standby.may_hold(attempt.upstream):
                self._idle.put(route, attempt.upstream, link, is_ahead=True)
            else:
                link.close()
            engine.dropped(job, attempt)
        finally:
            del known.opening[attempt]
