"""A response's way back to the client."""

import time
from math import inf
from zlib import crc32

from gateway.policy.engine import Engine
from gateway.policy.model.failures import Failed, Failure, Kind, Stage
from gateway.policy.model.results import Page
from gateway.proxy.fetch import Fetch
from gateway.upstream.batches import Batches, Step
from gateway.upstream.exchange import Exchange

DIGESTED = 1024  # Pages of one size are told apart by this many of their first bytes.


async def deliver(engine: Engine, batches: Batches, fetch: Fetch, exchange: Exchange) -> str | None:
    """Returns what went wrong, if the body did. The client then sees it cut."""
    job, client, upload = fetch.job, fetch.client, fetch.upload
    attempt, body = exchange.attempt, exchange.body
    try:
        await batches.join(Step.JUDGE)
        if upload:
            upload.cancel_continue()
        client.begin(job, attempt, fetch.request, exchange.head, body)
        last, waited = (exchange.content, 0.0) if body.done else await _stream(engine, fetch, exchange)
        # The last bytes go after this, or a client that closes on getting them would seem to have left.
        if not client.gone:
            engine.results.delivered(job, attempt, _page(exchange, waited))
        await batches.join(Step.DELIVER)
        exchange.sent += client.send(body, last)
        await batches.join(Step.FINISH)
    except Failed as failed:
        engine.failed(job, attempt, exchange.charged_once(fetch.attributed(attempt, failed).failure))
        client.cut()
        return str(failed.failure)
    finally:
        engine.spending.carry(job, attempt, exchange.sent)
        if job.status != 101 or client.gone:  # After an upgrade, the link goes on as a tunnel.
            exchange.close(reusable=not upload or upload.done)
    return None


async def _stream(engine: Engine, fetch: Fetch, exchange: Exchange) -> tuple[bytes, float]:
    """Sends all but the last of the body. Returns that, and how long it waited for the body."""
    job, client, upload, attempt = fetch.job, fetch.client, fetch.upload, exchange.attempt
    stall, late_after, slow_after = job.budget.stall, job.site.late_after, job.site.slow_after
    is_live, content, waited, read_at = exchange.is_live, exchange.content, 0.0, time.monotonic()

    def due() -> float:
        moved_at = max(read_at, upload.moved_at) if upload else read_at
        if is_live and not client.caller.eof:  # It wakes regularly to see if the client has gone.
            return min(moved_at + job.budget.idle, time.monotonic() + stall, job.ends_at)
        return min(moved_at + stall, job.ends_at)

    exchange.link.wait_until(due)
    while not exchange.body.done:
        if not engine.spending.carry(job, attempt, client.send(exchange.body, content)):
            raise Failed(Failure(Kind.DEADLINE, Stage.BODY, "its pool reached the daily limit"))
        if client.is_congested:
            await client.drain(job.budget.idle)
        read_at = time.monotonic()
        try:
            if read_at >= job.ends_at:
                raise TimeoutError
            content = await exchange.read()
        except TimeoutError:
            if time.monotonic() >= job.ends_at or is_live:
                raise Failed(Failure(Kind.DEADLINE, Stage.BODY, "its time was up")) from None
            detail = f"TimeoutError: the body made no progress for {stall:g}s"
            raise Failed(Failure(Kind.SLOW_BODY, Stage.BODY, detail, timed_out=True)) from None
        if not is_live:
            waited += exchange.moved_at - read_at
        if late_after < waited < slow_after:
            engine.results.body_lagged(job, attempt, exchange.size)
        elif waited > slow_after:
            late_after = slow_after = inf
            engine.results.trickled(job, attempt, _page(exchange, waited))
    return content, waited


def _page(exchange: Exchange, waited: float) -> Page:
    digest = 0 if exchange.request.server_name else crc32(exchange.content[:DIGESTED])
    return Page(
        exchange.head.status, exchange.size, digest, waited, exchange.job.url, len(exchange.head.lines)
    )
