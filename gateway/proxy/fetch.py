"""A request's way from the client to the target, until there is an answer for `delivery.py` to send on.

Plain requests and decrypted ones both take it.
"""

import time
from contextlib import suppress
from math import inf

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Blame, Failed, Failure, Kind, Refused, Stage
from gateway.policy.model.job import Job
from gateway.proxy.answers import block_in_body, error_in
from gateway.proxy.attempts import Race, explained
from gateway.proxy.client import Client
from gateway.proxy.services import Services
from gateway.proxy.upload import Upload
from gateway.upstream.batches import Step
from gateway.upstream.exchange import Exchange
from gateway.upstream.heads import Head
from gateway.upstream.request import Request

BUFFER_SIZE = 256 * 1024
BUFFER_TIME = 8.0
MIN_RETRY_TIME = 2.0  # With less of the deadline left, a slow body is better than another attempt.
TOO_LARGE = "the target did nothing with the request, but its body was too large to keep and send again"


class Fetch:
    __slots__ = ("_engine", "_last_block", "_services", "client", "job", "request", "upload")

    def __init__(self, services: Services, job: Job, client: Client, request: Request) -> None:
        self._services, self._engine = services, services.engine
        self.job, self.client, self.request = job, client, request
        self.upload: Upload | None = None
        self._last_block: Exchange | None = None

    async def run(self) -> Exchange:
        """Raises `Refused` when budget or upstreams run out, and `ConnectionError` if the client left."""
        job, services = self.job, self._services
        try:
            while True:
                attempt = services.queue.pick(job) or await services.queue.wait(job)
                try:
                    await services.dialer.batches.join(Step.SEND)
                except BaseException:
                    self._engine.dropped(job, attempt)
                    raise
                exchange = self._exchange(attempt)
                if job.server_name and not exchange.is_open:
                    # This takes three round trips with nothing sent, so it can be hedged.
                    _, exchange = await Race(services, job, self._open).run(attempt)
                try:
                    return await self._ask(exchange)
                except Failed as failed:
                    # What has come is billed all the same.
                    self._engine.spending.carry(job, exchange.attempt, exchange.size)
                    self._engine.failed(job, exchange.attempt, exchange.charged_once(failed.failure))
                    if self.upload:
                        self.upload.cancel()
                        self.upload = None
                    if job.may_repeat and not self.request.is_kept:
                        raise Refused(502, TOO_LARGE) from None
                except BaseException:
                    end = self._engine.cancelled if self.request.is_http2 else self._engine.dropped
                    end(job, exchange.attempt)
                    raise
                if self.client.caller.eof:
                    await self.client.check_is_waiting()
                    job.half_closed = True
        except Refused as refused:
            if self._last_block:
                return self._last_block  # The site's own answer tells the client more than our error would.
            raise explained(job, refused) from None

    def attributed(self, attempt: Attempt, failed: Failed) -> Failed:
        """A failure is not the upstream's if the client caused it, or may no longer be waiting."""
        upload, failure = self.upload, failed.failure
        if upload and not upload.done:
            stalled = time.monotonic() >= upload.moved_at + self.job.budget.stall
            if stalled and not upload.blocked:
                upload.problem = Refused(408, "the client stopped sending the request's body")
            if upload.problem and attempt.stage is Stage.RESPONSE:
                raise upload.problem
        # A request that cannot be sent again is often a slow one, so its client's leaving shows little.
        left = self.client.caller.eof and failure.timed_out and not self.job.repeatable
        if (left and attempt.upstream.score.proven) or (upload and upload.problem):
            return Failed(Failure(Kind.CLIENT_GONE, failure.stage, failure.detail))
        return failed

    def _exchange(self, attempt: Attempt) -> Exchange:
        exchange = Exchange(self._services.dialer, self.job, attempt, self.request)
        exchange.take_idle()
        return exchange

    async def _open(self, attempt: Attempt) -> Exchange:
        exchange = self._exchange(attempt)
        if not exchange.is_open and (
            link := self._services.standby.take_secured(self.job, attempt, self.request.profile)
        ):
            exchange.use(link)
        if not exchange.is_open:
            await exchange.open()
        return exchange

    async def _ask(self, exchange: Exchange) -> Exchange:
        job, client, engine, attempt = self.job, self.client, self._engine, exchange.attempt
        if not exchange.is_open:
            await exchange.open()
        if client.gone:
            exchange.close()
            raise ConnectionResetError("the client has gone")
        exchange.send()
        if not self.request.is_whole:
            self.upload = Upload(client, exchange)
        try:
            await exchange.receive(self._pass_interim)
        except Failed as failed:
            raise self.attributed(attempt, failed) from None
        try:
            error = self._take_start(exchange)
            is_block = error is not None and error.blame is Blame.BLOCK
            is_searched = job.site.rule.block_body and not is_block and not exchange.is_live
            if not exchange.body.done:
                await self._hold_back(exchange, is_block=is_block, is_searched=bool(is_searched))
            if is_searched:
                error = block_in_body(job, exchange.head, exchange.content) or error
            await self._services.dialer.batches.join(Step.ANSWERED)
        except BaseException:
            exchange.link.abort()
            raise
        if not engine.answered(job, attempt, error) and error:
            self._last_block = exchange if exchange.body.done else self._last_block
            exchange.close()
            raise Failed(error)
        return exchange

    def _take_start(self, exchange: Exchange) -> Failure | None:
        """Take what came with the head. Returns the answer's error, if it is one."""
        error = error_in(self.job, exchange.head)
        if error and exchange.is_upstreams_own_error:
            detail = f"{error.status}, which it gives for any host"
            raise Failed(Failure(Kind.TUNNEL_REFUSED, Stage.RESPONSE, detail, error.status))
        exchange.attempt.enter(Stage.BODY, time.monotonic())
        if exchange.head.status != 101:
            exchange.content = exchange.take()
        return error

    async def _hold_back(self, exchange: Exchange, *, is_block: bool, is_searched: bool) -> None:
        """Read as much of the body as it takes to judge the answer, or to give it up for another."""
        job = self.job
        is_small = (exchange.body.length or inf) <= BUFFER_SIZE and not is_block
        if exchange.may_quote_password or (is_small and self._engine.search.may_retry(job)):
            await self._buffer_or_fail(exchange)
        elif is_searched or (is_block and job.site.rule.retry_blocked):
            # This may be a live stream, whose client must not be kept waiting for long.
            until = min(time.monotonic() + job.site.slow_after, job.deadline)
            exchange.link.wait_until(lambda: until)
            with suppress(TimeoutError):
                await self._buffer(exchange)

    async def _buffer_or_fail(self, exchange: Exchange) -> None:
        """Keep a small body back until it is whole, so that one that is cut or slow can be fetched again."""
        job, began = self.job, time.monotonic()
        too_late = min(job.deadline - min(MIN_RETRY_TIME, job.budget.deadline / 10), job.ends_at)
        length = exchange.body.length if job.site.usual_wait else None

        def due() -> float:
            """On a known site, it gives up as soon as the body is clearly not going to be whole in time."""
            size, moved_at = exchange.size, max(began, exchange.moved_at)
            allowed = max(job.site.slow_after, BUFFER_TIME * size / length) if length else BUFFER_TIME
            return min(began + min(allowed, BUFFER_TIME), too_late, moved_at + job.budget.stall)

        exchange.link.wait_until(due)
        try:
            await self._buffer(exchange)
        except TimeoutError:
            if time.monotonic() < too_late and self._engine.search.may_retry(job):
                detail = f"TimeoutError: the body was not whole after {time.monotonic() - began:.1f}s"
                slow = Failed(Failure(Kind.SLOW_BODY, Stage.BODY, detail, timed_out=True))
                raise self.attributed(exchange.attempt, slow) from None

    async def _buffer(self, exchange: Exchange) -> None:
        job, pieces = self.job, [exchange.content]
        late_at = time.monotonic() + job.site.late_after
        try:
            while not exchange.body.done and exchange.size < BUFFER_SIZE:
                pieces.append(await exchange.read())
                if exchange.moved_at > late_at:
                    self._engine.results.body_lagged(job, exchange.attempt, exchange.size)
        finally:
            exchange.content = b"".join(pieces)

    def _pass_interim(self, head: Head) -> None:
        if head.status == 100:
            if self.upload:
                self.upload.send_continue()
        else:
            with suppress(ConnectionError):
                self.client.send_interim(head)
