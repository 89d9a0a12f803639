"""The one attempt loop. Plain requests, tunnel openings and ClientHello replays all go through it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from math import inf
from typing import NamedTuple, Protocol

from gateway.evidence import failure_names
from gateway.policy.engine import Engine
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failed, Refused
from gateway.policy.model.job import Job
from gateway.proxy.queue import Queue
from gateway.tasks import Tasks
from gateway.upstream.alarms import Alarm, Alarms


class Closable(Protocol):
    def close(self) -> None: ...


class Hedger(NamedTuple):
    tasks: Tasks
    alarms: Alarms


type Step[Result] = Callable[[Attempt], Awaitable[Result]]


class Attempts[Result: Closable]:
    """Runs `step` through one upstream after another until it returns. `step` raises `Failed` to go on.

    With a `hedger`, attempts run in the background, so that a late one can be hedged, and one that is
    overtaken or abandoned can finish and count towards its upstream's health.
    """

    __slots__ = (
        "_changed",
        "_engine",
        "_hedger",
        "_job",
        "_over",
        "_queue",
        "_refused",
        "_running",
        "_step",
        "_won",
    )

    def __init__(
        self,
        engine: Engine,
        job: Job,
        step: Step[Result],
        queue: Queue,
        hedger: Hedger | None = None,
    ) -> None:
        self._engine = engine
        self._job, self._step, self._queue, self._hedger = job, step, queue, hedger
        self._running: list[Attempt] = []
        self._won: tuple[Attempt, Result] | None = None
        self._over = False
        self._refused: Refused | None = None
        self._changed: asyncio.Future[None] | None = None

    async def run(self, first: Attempt | None = None) -> tuple[Attempt, Result]:
        """Raises `Refused` when budget or upstreams run out, and `ConnectionError` if the client left."""
        job, attempt = self._job, first
        try:
            while not self._won:
                if self._refused:
                    raise self._refused
                if self._running and self._hedger:
                    attempt = await self._hedge(self._hedger.alarms)
                elif attempt is None:
                    attempt = self._pick() or await self._queue.wait(job, self._check_client)
                if attempt:
                    self._running.append(attempt)
                    if self._hedger is None:
                        await self._try(attempt)
                    else:
                        self._hedger.tasks.spawn(self._try(attempt))
                    attempt = None
        except Refused as refused:
            raise _explained(job, refused) from None
        except BaseException:
            if self._won:
                self._discard(*self._won)
            raise
        finally:
            self._over = True
        if self._running or self._won[0].hedge:
            self._engine.hedging.won(job, self._won[0], self._running)
        return self._won

    def _pick(self) -> Attempt | None:
        if self._job.attempts:
            self._check_client()
        return self._queue.pick(self._job)

    async def _try(self, attempt: Attempt) -> None:
        try:
            result = await self._step(attempt)
        except Failed as failed:
            self._engine.failed(self._job, attempt, failed.failure)
        except Refused as refused:
            self._engine.dropped(self._job, attempt)
            self._refused = refused  # It is raised by `run`, since this may be a task that nobody awaits.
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

    async def _hedge(self, alarms: Alarms) -> Attempt | None:
        """A hedge if one is due. Otherwise waits until one may be, or until an attempt ends."""
        due = inf if self._has_left() else self._engine.hedging.consider(self._job, self._running)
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

    def _has_left(self) -> bool:
        return self._job.is_abandoned(time.monotonic())

    def _check_client(self) -> None:
        """Raise if the client has gone, unless a plain request's first failure still needs a witness.

        Clients often give up before the `response` timeout, so a silent upstream would never be charged.
        """
        job = self._job
        if self._has_left() and (self._hedger or not job.pending or len(job.attempts) > 1):
            raise ConnectionResetError("the client has gone")


def _explained(job: Job, refused: Refused) -> Refused:
    """Lead with the attempts' failures, which tell the client more than the reason for stopping does."""
    if not job.attempts or refused.status < 500:
        return refused
    last = job.attempts[-1].failure
    status = last.kind.status if last else 502
    if status == 502 and (refused.status == 504 or time.monotonic() >= min(job.deadline, job.ends_at)):
        status = 504
    count = f"{len(job.attempts)} attempts" if len(job.attempts) > 1 else "1 attempt"
    return Refused(status, f"{count} failed ({failure_names(job)}); {refused}")
