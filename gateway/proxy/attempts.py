"""Getting a job its attempts, and racing those that have sent nothing yet. The engine decides each one."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from math import inf
from typing import Protocol

from gateway.evidence import failure_names
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failed, Kind, Refused
from gateway.policy.model.job import Job
from gateway.proxy.services import Services
from gateway.upstream.alarms import Alarm


class Closable(Protocol):
    def close(self) -> None: ...


type Work[Result] = Callable[[Attempt], Awaitable[Result]]


class Race[Result: Closable]:
    """Runs `work` through one upstream after another until it returns. `work` raises `Failed` to go on.

    Attempts run in the background, so that a late one can be hedged, and one that is overtaken or abandoned
    can finish and count towards its upstream's health.
    """

    __slots__ = ("_changed", "_engine", "_job", "_over", "_refused", "_running", "_services", "_work", "_won")

    def __init__(self, services: Services, job: Job, work: Work[Result]) -> None:
        self._services, self._engine, self._job, self._work = services, services.engine, job, work
        self._running: list[Attempt] = []
        self._won: tuple[Attempt, Result] | None = None
        self._over = False
        self._refused: Refused | None = None
        self._changed: asyncio.Future[None] | None = None

    async def run(self, first: Attempt | None = None) -> tuple[Attempt, Result]:
        """Raises `Refused` when budget or upstreams run out, and `ConnectionError` if the client left."""
        job, queue, attempt = self._job, self._services.queue, first
        try:
            while not self._won:
                if self._refused:
                    raise self._refused
                if self._running:
                    attempt = await self._hedge()
                elif attempt is None:
                    attempt = queue.pick(job) or await queue.wait(job)
                if attempt:
                    self._running.append(attempt)
                    self._services.tasks.spawn(self._try(attempt))
                    attempt = None
        except BaseException:
            if self._won:
                self._discard(*self._won)
            raise
        finally:
            self._over = True
        if self._running or self._won[0].hedge:
            self._engine.hedging.won(job, self._won[0], self._running)
        return self._won

    async def _try(self, attempt: Attempt) -> None:
        try:
            result = await self._work(attempt)
        except Failed as failed:
            self._engine.failed(self._job, attempt, failed.failure)
        except Refused as refused:
            self._engine.dropped(self._job, attempt)
            self._refused = refused  # It is raised by `run`, since nobody awaits this task.
        except BaseException:
            self._engine.dropped(self._job, attempt)
            raise
        else:
            if self._won or self._over:
                self._discard(attempt, result)
            else:
                self._won = attempt, result
        finally:
            self._running.remove(attempt)
            self._notify()

    async def _hedge(self) -> Attempt | None:
        """A hedge if one is due. Otherwise waits until one may be, or until an attempt ends."""
        job, alarms = self._job, self._services.dialer.alarms
        has_left = job.is_abandoned(time.monotonic())
        due = inf if has_left else self._engine.hedging.consider(job, self._running)
        if isinstance(due, Attempt):
            return due
        self._changed, alarm = alarms.loop.create_future(), Alarm(alarms, lambda: due, self._notify)
        alarm.set()
        try:
            await self._changed
        finally:
            alarm.cancel()
        return None

    def _notify(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    def _discard(self, attempt: Attempt, result: Result) -> None:
        result.close()
        self._engine.dropped(self._job, attempt)


def explained(job: Job, refused: Refused) -> Refused:
    """Lead with the attempts' failures, which tell the client more than the reason for stopping does."""
    if not job.attempts or refused.status < 500:
        return refused
    last = job.attempts[-1].failure
    status = last.kind.status if last else 502
    if status == 502 and (refused.status == 504 or time.monotonic() >= min(job.deadline, job.ends_at)):
        status = 504
    count = f"{len(job.attempts)} attempts" if len(job.attempts) > 1 else "1 attempt"
    why = last.detail if last and last.kind is Kind.TARGET_TLS else refused
    return Refused(status, f"{count} failed ({failure_names(job)}); {why}")
