"""Bare connects in the background: screening new upstreams, and sweeps for an outage of our own network."""

import asyncio
import time
from collections.abc import Iterator
from itertools import cycle, islice

from gateway.policy import blame, surveys, upkeep
from gateway.policy.failures import Failed, Failure, Kind, Stage
from gateway.policy.jobs import Attempt, Job
from gateway.policy.pool import Pool
from gateway.policy.upstreams import Upstream
from gateway.proxy.tasks import Tasks
from gateway.upstream.diagnosis import TROUBLES, diagnose
from gateway.upstream.dialer import Dialer

SCREEN_TIME = 2.0
PER_TICK = 200  # screenings, spread over the tick so that they hold up no request
TRIALS = 4  # each tick, during an outage

# What any working proxy answers by itself, with no target involved and no credentials.
_GREETINGS = {
    "http": b"OPTIONS * HTTP/1.1\r\nHost: localhost\r\nMax-Forwards: 0\r\nConnection: close\r\n\r\n",
    "socks5": b"\5\1\0",
    "socks5h": b"\5\1\0",
}


class Watch:
    def __init__(self, pool: Pool, dialer: Dialer, descriptors: int) -> None:
        self._pool, self._dialer = pool, dialer
        self._limit = min(768, descriptors // 16)
        self._screening: set[Upstream] = set()
        self._sweeping = False
        self._trials: Iterator[Upstream] = iter(())
        self.tasks = Tasks()

    def tick(self) -> None:
        pool = self._pool
        waiting = (u for u in surveys.to_screen(pool, 2 * self._limit) if u not in self._screening)
        for place, upstream in enumerate(islice(waiting, min(PER_TICK, self._limit - len(self._screening)))):
            self._screening.add(upstream)
            self.tasks.spawn(self._screen(upstream, after=upkeep.TICK * place / PER_TICK))
        if pool.network.outage:
            for upstream in islice(self._trials, TRIALS * (len(self.tasks) < self._limit)):
                self.tasks.spawn(self._trial(upstream))
        elif not self._sweeping and (sweep := surveys.Sweep(pool)).dialled:
            self._sweeping = True
            self.tasks.spawn(self._sweep(sweep))

    async def _screen(self, upstream: Upstream, after: float) -> None:
        greeting = _GREETINGS.get(upstream.spec.scheme) if surveys.must_speak(self._pool, upstream) else None
        try:
            await asyncio.sleep(after)
            failure = await self._knock(upstream, SCREEN_TIME, greeting)
        finally:
            self._screening.discard(upstream)
        if not failure or failure.kind is not Kind.LOCAL_RESOURCE:
            surveys.screened(self._pool, upstream, alive=failure is None)

    async def _sweep(self, sweep: surveys.Sweep) -> None:
        self._trials, chosen = cycle(sweep.dialled), list(sweep.dialled)[: max(8, self._limit)]
        try:
            sweep.conclude(dict(zip(chosen, await asyncio.gather(*map(self._reach, chosen)), strict=True)))
        finally:
            self._sweeping = False

    async def _trial(self, upstream: Upstream) -> None:
        if await self._reach(upstream) is None:
            blame.connected(self._pool, time.monotonic())

    async def _reach(self, upstream: Upstream) -> Failure | None:
        """Only the connect counts here: a failure after it shows that the network works."""
        failure = await self._knock(upstream, self._pool.rules.budget.connect, None)
        return failure if failure and failure.stage is Stage.CONNECT else None

    async def _knock(self, upstream: Upstream, seconds: float, greeting: bytes | None) -> Failure | None:
        job = Job.errand(self._pool, upstream.spec.host, upstream.spec.port, seconds)
        attempt = Attempt(upstream, job.began)
        try:
            link = await self._dialer.connect(job, attempt)
        except Failed as failed:
            return failed.failure
        try:
            if greeting:
                attempt.enter(Stage.HANDSHAKE, time.monotonic())
                link.write(greeting)
                await link.read()
        except TROUBLES as error:
            return diagnose(job, attempt, error)
        finally:
            link.close()
        return None
