"""A request's body, streamed to the upstream while its response is awaited."""

import asyncio
import time
from contextlib import suppress

from gateway.policy.model.failures import Refused
from gateway.proxy.client import Client
from gateway.upstream.exchange import Exchange
from gateway.upstream.heads import parse_head

CONTINUE_AFTER = 0.5  # Many upstreams never pass on a 100, and some clients would wait for ever.
_CONTINUE = parse_head(b"HTTP/1.1 100 Continue")


class Upload:
    def __init__(self, client: Client, exchange: Exchange) -> None:
        self._client, self._exchange = client, exchange
        self.moved_at = time.monotonic()
        self.done = False
        self.problem: Refused | None = None  # It is set when the client is at fault.
        self._continue_timer: asyncio.TimerHandle | None = None
        if (client.header("expect") or "").lower() == "100-continue":
            self._continue_timer = asyncio.get_running_loop().call_later(CONTINUE_AFTER, self.send_continue)
        exchange.link.wait_until(self.due)
        self._task = asyncio.create_task(self._run())

    def send_continue(self) -> None:
        """Send the 100 that the client is waiting for, once."""
        if self._continue_timer:
            self.cancel_continue()
            with suppress(ConnectionError):
                self._client.send_interim(_CONTINUE)

    def cancel_continue(self) -> None:
        if self._continue_timer:
            self._continue_timer.cancel()
            self._continue_timer = None

    def due(self) -> float:
        job = self._exchange.job
        return self._exchange.due() if self.done else min(self.moved_at + job.budget.stall, job.ends_at)

    @property
    def blocked(self) -> bool:
        """Whether the upload waits for the upstream to read, rather than for the client to send."""
        return self._exchange.link.congested

    def cancel(self) -> None:
        self.cancel_continue()
        self._task.cancel()

    async def _run(self) -> None:
        request, link = self._exchange.request, self._exchange.link
        while not request.is_whole:
            try:
                content = await self._client.read_body(request)
            except Exception:  # aiohttp passes on whatever its parser or the connection raised.
                self.problem = Refused(400, "the request's body is malformed or cut short")
                link.break_off()
                return
            request.add(content)
            self._exchange.send_more(content)
            self._moved()
            await link.drain()
            if link.is_closed:
                return
        self._moved()
        self.done = True
        if link.alarm:
            link.wait_until(link.alarm.due)

    def _moved(self) -> None:
        """Time in which the upload progresses does not count against the deadline."""
        now, exchange = time.monotonic(), self._exchange
        exchange.job.stop_clock(now - self.moved_at)
        self.moved_at = exchange.attempt.stage_began = now
