"""A session for each Playwright context, with its blocks reported."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary, WeakSet

from playwright import async_api, sync_api

from gateway.client.browsers import DISABLE_WEBRTC, chromium_args, is_challenge, proxy_settings
from gateway.client.sessions import Gateway, new_session_name

__all__ = ["AsyncSession", "Session", "chromium_args"]

Request = sync_api.Request | async_api.Request
Response = sync_api.Response | async_api.Response

CHALLENGE_TIMEOUT = 15.0
POLL_MS = 50
REDIRECTS = (301, 302, 303, 307, 308)


class _Block(NamedTuple):
    url: str
    status: int = 0  # It is 0 where only the page's content shows the block.
    headers: Mapping[str, str] = {}


@dataclass(slots=True, eq=False)
class _Challenge:
    url: str
    block: _Block
    passed_by: Request | None = None
    timer: asyncio.Task[None] | None = None

    def is_passed_by(self, served: Response) -> bool:
        """A redirect proves nothing, since it may lead back to the challenge."""
        return served.status not in REDIRECTS and (_is_page(served.request) or served.url == self.url)


class _Watcher(ABC):
    """Picks out the responses that show a block of the context's present address."""

    def __init__(
        self,
        gateway: Gateway | None = None,
        name: str | None = None,
        *,
        block_statuses: Container[int] = (),
        challenge_timeout: float = CHALLENGE_TIMEOUT,
    ) -> None:
        self.name = name or new_session_name()
        self.blocks = 0
        self._gateway, self._block_statuses = gateway or Gateway(), block_statuses
        self._challenge_ms = max(1.0, 1000 * challenge_timeout)  # Playwright takes 0 to mean no limit.
        self._challenges: list[_Challenge] = []  # At most one is under way for each site.
        self._current: WeakSet[Request] = WeakSet()  # These were sent since the last report.
        # These are block pages that have not finished loading.
        self._loading: WeakKeyDictionary[Request, _Block] = WeakKeyDictionary()

    @property
    def proxy(self) -> Any:
        return proxy_settings(self._gateway, self.name)

    def _watch(self, context: Any) -> None:
        context.on("request", self._on_request)
        context.on("response", lambda response: self._on_response(context, response))
        context.on("requestfinished", self._on_end)
        context.on("requestfailed", self._on_end)

    def _on_request(self, request: Request) -> None:
        self._current.add(request)

    def _on_response(self, context: Any, response: Response) -> None:
        request, headers = response.request, response.headers
        if request.service_worker:
            return
        challenge, block = self._challenge_at(request.url), _Block(request.url, response.status, headers)
        if not self._gateway.is_block(*block, self._block_statuses):
            if challenge and challenge.is_passed_by(response):
                challenge.passed_by = request
        elif not (_is_page(request) or _is_within(request.url, request.frame.page.url)):
            return
        elif is_challenge(headers):
            if request in self._current and (not challenge or challenge.passed_by):
                self._challenges = [other for other in self._challenges if other is not challenge]
                self._challenges.append(_Challenge(request.url, block))
                self._time_challenge(context, self._challenges[-1])
        elif _is_page(request):
            self._loading[request] = block  # A report closes the tunnel, so the page must arrive first.
        # Until a challenge is passed, the site may refuse whatever else the page asks for.
        elif not challenge:
            self._on_block(request, block)

    def _on_end(self, request: Request) -> None:
        self._challenges = [challenge for challenge in self._challenges if challenge.passed_by is not request]
        if block := self._loading.pop(request, None):
            self._on_block(request, block)

    def _on_block(self, request: Request, block: _Block) -> None:
        if request in self._current:
            self._report_soon(block)

    def _challenge_at(self, url: str) -> _Challenge | None:
        return next((c for c in self._challenges if _is_within(url, c.url) or _is_within(c.url, url)), None)

    def _end_challenge(self, context: Any, challenge: _Challenge) -> None:
        """A challenge whose page was closed, or has left the site, was abandoned and did not fail."""
        if challenge in self._challenges:
            self._challenges.remove(challenge)
            if not challenge.passed_by and any(_is_within(challenge.url, page.url) for page in context.pages):
                self._report_soon(challenge.block)

    @abstractmethod
    def _time_challenge(self, context: Any, challenge: _Challenge) -> None:
        """End the challenge when its time is up.

        A program that was busy meanwhile has events waiting, so one call to the browser comes first:
        its answer arrives after them.
        """

    @abstractmethod
    def _report_soon(self, block: _Block) -> None:
        """Send the report. Requests made before it arrives say nothing of the next address."""

    def _forget_address(self) -> None:
        self._current.clear()
        self._challenges = []

    def _send(self, block: _Block) -> bool:
        self.blocks += 1
        return self._gateway.move(self.name, *block)


class Session(_Watcher):
    """One address for one context, with Playwright's sync API. Give a `name` to keep it between runs."""

    def new_context(self, browser: sync_api.Browser, **options: Any) -> sync_api.BrowserContext:
        if self._gateway.rules_expired:
            self._gateway.read_rules()
        context = browser.new_context(proxy=self.proxy, **options)
        context.add_init_script(DISABLE_WEBRTC)
        self._watch(context)
        return context

    def wait_for_challenge(self, page: sync_api.Page) -> bool:
        """Wait while the page is at a challenge. False if that failed, and has been reported."""
        blocks = self.blocks
        while self._challenge_at(page.url):
            page.wait_for_timeout(POLL_MS)
        return self.blocks == blocks

    def report(self, url: str) -> None:
        """Report a block that only the page's content shows."""
        self._report_soon(_Block(url))

    def _time_challenge(self, context: sync_api.BrowserContext, challenge: _Challenge) -> None:
        # Playwright runs each event handler in a greenlet of its own, so the program does not wait here.
        with suppress(sync_api.Error):
            context.wait_for_event("close", timeout=self._challenge_ms)
        with suppress(sync_api.Error):
            context.cookies()
        self._end_challenge(context, challenge)

    def _report_soon(self, block: _Block) -> None:
        self._forget_address()
        self._send(block)


class AsyncSession(_Watcher):
    """One address for one context, with Playwright's async API."""

    _sending: asyncio.Task[bool] | None = None

    async def new_context(self, browser: async_api.Browser, **options: Any) -> async_api.BrowserContext:
        if self._gateway.rules_expired:
            await asyncio.to_thread(self._gateway.read_rules)
        context = await browser.new_context(proxy=self.proxy, **options)
        await context.add_init_script(DISABLE_WEBRTC)
        self._watch(context)
        return context

    async def wait_for_challenge(self, page: async_api.Page) -> bool:
        """Wait while the page is at a challenge. False if that failed, and has been reported."""
        blocks = self.blocks
        while self._challenge_at(page.url):
            await page.wait_for_timeout(POLL_MS)
        await self.reported()
        return self.blocks == blocks

    async def report(self, url: str) -> None:
        """Report a block that only the page's content shows."""
        self._report_soon(_Block(url))
        await self.reported()

    async def reported(self) -> None:
        """Wait for the report that is under way, if any, so that the next page loads from the new address."""
        if self._sending:
            await asyncio.shield(self._sending)

    def _time_challenge(self, context: async_api.BrowserContext, challenge: _Challenge) -> None:
        async def wait() -> None:
            with suppress(async_api.Error):
                await context.wait_for_event("close", timeout=self._challenge_ms)
            with suppress(async_api.Error):
                await context.cookies()
            self._end_challenge(context, challenge)

        challenge.timer = asyncio.create_task(wait())

    def _report_soon(self, block: _Block) -> None:
        if not self._sending:
            self._sending = asyncio.create_task(asyncio.to_thread(self._send, block))
            self._sending.add_done_callback(self._on_sent)

    def _on_sent(self, _: object) -> None:
        self._forget_address()
        self._sending = None


def _is_page(request: Request) -> bool:
    if not request.is_navigation_request():
        return False
    try:
        return request.frame.parent_frame is None
    except sync_api.Error:  # A popup's first request is made before it has a frame.
        return True


def _is_within(url: str, page_url: str) -> bool:
    """Whether the host is the page's own, or below it. `www.` does not count."""
    host, home = urlsplit(url).hostname or "", (urlsplit(page_url).hostname or "").removeprefix("www.")
    return bool(home) and f".{host}".endswith(f".{home}")
