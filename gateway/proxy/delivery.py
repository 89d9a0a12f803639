"""A response's way back to the client."""

import time
from math import inf
from zlib import crc32

from gateway.policy.engine import Engine
from gateway.policy.model.failures import Failed, Failure, Kind, Stage
from gateway.policy.model.results import Page
from gateway.proxy.fetch import Fetch
from gateway.proxy.replies import id_headers
from gateway.proxy.upload import chunk
from gateway.upstream.batches import Batches, Step
from gateway.upstream.exchange import Exchange

DIGESTED = 1024  # Pages of one size are told apart by this many of their first bytes.


async def deliver(engine: Engine, batches: Batches, fetch: Fetch, exchange: Exchange) -> str | None:
    """Returns what went wrong, if the body did. The client then sees it cut."""
    job, client, upload, request = fetch.job, fetch.client, fetch.upload, fetch.request
    attempt, body = exchange.attempt, exchange.body
    chunked = body.chunked and client.speaks_http11
    try:
        await batches.join(Step.DELIVER)
        if upload:
            upload.cancel_continue()
        start = _head(fetch, exchange, chunked) + _framed(exchange, exchange.content, chunked)
        client.write(start, is_whole=body.done)
        engine.spending.carry(job, attempt, len(start) + len(request.fields) + len(request.body))
        waited = 0.0 if body.done else await _stream(engine, fetch, exchange, chunked)
        engine.results.delivered(job, attempt, _page(exchange, waited))
        await batches.join(Step.FINISH)
    except Failed as failed:
        engine.failed(job, attempt, fetch.attributed(attempt, failed).failure)
        client.cut(declared=chunked or body.length is not None)
        return str(failed.failure)
    finally:
        if upload:
            engine.spending.carry(job, attempt, upload.size)
        if job.status != 101 or client.gone:  # After an upgrade, the link goes on as a tunnel.
            exchange.close(reusable=not upload or upload.done)
    return None


async def _stream(engine: Engine, fetch: Fetch, exchange: Exchange, chunked: bool) -> float:
    """Returns how long it waited for the body."""
    job, client, upload, attempt = fetch.job, fetch.client, fetch.upload, exchange.attempt
    stall, late_after, slow_after = job.budget.stall, job.site.late_after, job.site.slow_after
    events, waited = exchange.is_event_stream, 0.0

    def due() -> float:
        moved_at = max(read_at, upload.moved_at) if upload else read_at
        if events and not client.connection.eof:  # It wakes regularly to see if the client has gone.
            return min(moved_at + job.budget.idle, time.monotonic() + stall, job.ends_at)
        return min(moved_at + stall, job.ends_at)

    exchange.link.wait_until(due)
    while not exchange.body.done:
        read_at = time.monotonic()
        try:
            if read_at >= job.ends_at:
                raise TimeoutError
            content = _framed(exchange, await exchange.read(), chunked)
        except TimeoutError:
            if time.monotonic() >= job.ends_at or events:
                raise Failed(Failure(Kind.DEADLINE, Stage.BODY, "its time was up")) from None
            detail = f"TimeoutError: the body made no progress for {stall:g}s"
            raise Failed(Failure(Kind.SLOW_BODY, Stage.BODY, detail, timed_out=True)) from None
        if not events:
            waited += exchange.moved_at - read_at
        if late_after < waited < slow_after:
            engine.results.body_lagged(job, attempt, exchange.size)
        elif waited > slow_after:
            late_after = slow_after = inf
            engine.results.trickled(job, attempt, _page(exchange, waited))
        client.write(content)
        if not engine.spending.carry(job, attempt, len(content)) and not exchange.body.done:
            raise Failed(Failure(Kind.DEADLINE, Stage.BODY, "its pool reached the daily limit"))
        if client.connection.writing_paused:
            await client.drain(job.budget.idle)
    return waited


def _head(fetch: Fetch, exchange: Exchange, chunked: bool) -> bytes:
    client, head, body, upload = fetch.client, exchange.head, exchange.body, fetch.upload
    if body.chunked and not chunked:
        head.drop("transfer-encoding", "trailer")
    unread = upload and not upload.done and (body.done or head.status >= 400)
    if (body.length is None and not chunked) or unread or fetch.request.upgrade:
        client.keep_alive = False
    if head.status == 101 or (client.keep_alive and client.speaks_http11):
        end = b"\r\n"
    else:
        end = b"Connection: keep-alive\r\n\r\n" if client.keep_alive else b"Connection: close\r\n\r\n"
    head.lines.append(id_headers(fetch.job, exchange.attempt) + end)
    return b"\r\n".join(head.lines)


def _framed(exchange: Exchange, content: bytes, chunked: bool) -> bytes:
    if not chunked:
        return content
    last = b"0\r\n%b\r\n" % exchange.body.trailers if exchange.body.done else b""
    return chunk(content) + last


def _page(exchange: Exchange, waited: float) -> Page:
    digest = 0 if exchange.request.server_name else crc32(exchange.content[:DIGESTED])
    return Page(
        exchange.head.status, exchange.size, digest, waited, exchange.job.url, len(exchange.head.lines)
    )
