"""Health checks: fetching an echo URL through each upstream. `rotagate check` runs the same code."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

from gateway.checks.rounds import Round, is_due
from gateway.policy.engine import Engine
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failed, Failure, Kind, Refused, Stage
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import Upstream
from gateway.proxy.requests import own_request
from gateway.upstream.diagnosis import diagnose
from gateway.upstream.dialer import Dialer
from gateway.upstream.exchange import Exchange
from gateway.upstream.request import Request

CHECK_TIME = 8.0  # This covers a whole check, from the connect to the last byte.
AT_ONCE = 1000
MAX_GAP = 0.02  # Scheduled checks start up to this far apart, so that they do not delay traffic.
MAX_ECHO = 64 * 1024
MAX_CANDIDATES = 500  # Parsing an address is slow, and a wrong URL may return a large page.
ROOM_WAIT = 30.0  # An upstream that traffic keeps at its connection limit is skipped after this.
ROOM_POLL = 0.1

_ADDRESS = re.compile(
    r"(?<![\w.])(?:[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[0-9a-f]{1,4}:[0-9a-f:]{2,40}+)(?!\.?\w)", re.I
)
_LABELLED = re.compile(
    r"""\b(?:ip|origin|query|ip_?addr(?:ess)?|client_?ip)["']?\s*[:=]\s*["']?([^"'\s,]+)""", re.I
)

OnResult = Callable[[Upstream, Failure | None], None]


def exit_ip_in(text: str) -> str | None:
    """From plain text or JSON: the address that is labelled as the caller's, or else the first."""
    for candidate in [*_LABELLED.findall(text), *_ADDRESS.findall(text)][:MAX_CANDIDATES]:
        with suppress(ValueError):
            if "%" not in candidate and not (address := ip_address(candidate)).is_unspecified:
                return str(address)
    return None


class Checker:
    def __init__(self, dialer: Dialer, descriptors: int) -> None:
        self._engine, self._dialer = dialer.engine, dialer
        self._at_once = max(1, min(AT_ONCE, descriptors // 2))
        self._requested = asyncio.Event()

    def request(self) -> None:
        if not self._engine.env.rules.health.url:
            raise Refused(409, "no health checks are set up: set health.url")
        self._requested.set()

    async def keep_schedule(self, is_our_turn: Callable[[], bool]) -> None:
        """A round is due at the start, after each interval, and when the URL changes."""
        engine, pool, last, last_url = self._engine, self._engine.pool, 0.0, None
        while True:
            health, on_request = engine.env.rules.health, self._requested.is_set()
            self._requested.clear()
            due = health.url != last_url or time.monotonic() >= last + health.interval
            if health.url and pool.upstreams and (on_request or (due and is_our_turn())):
                last, last_url, upstreams = time.monotonic(), health.url, list(pool.upstreams.values())
                gap = 0 if on_request else min(MAX_GAP, health.interval / 2 / len(upstreams))
                wanted = partial(is_due, engine, on_request=on_request)
                await self.check(health.url, upstreams, wanted, gap)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._requested.wait(), 0.25)

    async def check(
        self,
        url: str,
        upstreams: Sequence[Upstream],
        wanted: Callable[[Upstream], bool],
        gap: float = 0.0,
        on_result: OnResult | None = None,
        seconds: float = CHECK_TIME,
    ) -> None:
        """One round. `wanted` is asked again just before each check starts."""
        engine, (target, request) = self._engine, own_request(url)
        round, free = Round(engine), asyncio.Semaphore(self._at_once)
        # This job only asks about limits. Each check gets its own, so that waiting uses none of its time.
        limits_job = engine.own_job(*target, seconds)

        async def check_one(upstream: Upstream) -> None:
            try:
                if await _has_room(engine, limits_job, upstream, wanted):
                    job = engine.own_job(*target, seconds)
                    failure = await self._check(job, upstream, request, round)
                    if on_result:
                        on_result(upstream, failure)
            finally:
                free.release()

        async with asyncio.TaskGroup() as group:
            for count, upstream in enumerate(upstreams):
                if gap and self._requested.is_set():
                    break  # The round that was just requested covers the rest.
                if wanted(upstream):
                    await free.acquire()
                    group.create_task(check_one(upstream))
                    await asyncio.sleep(gap)
                elif count % 1000 == 0:
                    await asyncio.sleep(0)
        round.close()

    async def _check(self, job: Job, upstream: Upstream, request: Request, round: Round) -> Failure | None:
        attempt = self._engine.limits.begin(job, upstream)
        try:
            failure, exit_ip = await self._fetch(job, attempt, request)
        except BaseException:  # A cancelled round must release the upstream's connection slot.
            self._engine.dropped(job, attempt)
            raise
        round.record(job, attempt, failure, exit_ip)
        return failure

    async def _fetch(self, job: Job, attempt: Attempt, request: Request) -> tuple[Failure | None, str | None]:
        exchange = Exchange(self._dialer, job, attempt, request)
        try:
            await exchange.open()
            exchange.send()
            await exchange.receive()
            try:
                attempt.enter(Stage.BODY, time.monotonic())
                echo = exchange.take()
                while not exchange.body.done and len(echo) < MAX_ECHO:
                    echo += await exchange.read()
            except TimeoutError as error:
                raise Failed(diagnose(job, attempt, error)) from None
            finally:
                exchange.close()
        except Failed as failed:
            return failed.failure, None
        status = exchange.head.status
        self._engine.spending.carry(job, attempt, len(echo))
        if status >= 300:
            return Failure(Kind.TARGET_HTTP_ERROR, Stage.RESPONSE, f"status {status}", status), None
        return None, exit_ip_in(echo.decode("latin-1"))


async def _has_room(engine: Engine, job: Job, upstream: Upstream, wanted: Callable[[Upstream], bool]) -> bool:
    """Wait until the limits allow a check. An unconfirmed account allows few at once, so that may be long."""
    give_up = time.monotonic() + ROOM_WAIT
    while wanted(upstream):
        if engine.limits.has_room(job, upstream, now := time.monotonic()):
            return True
        if upstream.load.active and now > give_up:
            break
        await asyncio.sleep(ROOM_POLL)
    return False
