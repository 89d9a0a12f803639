"""A session for each Playwright context, with its blocks reported."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary, WeakSet

from playwright import async_api, sync_api

from gateway.client.sessions import Gateway, new_session_name
from gateway.policy.signs import block_sign

Request = sync_api.Request | async_api.Request
Response = sync_api.Response | async_api.Response


class _Watcher(ABC):
    """Picks out the responses that show a block of the context's present address."""

    def __init__(
        self, gateway: Gateway | None = None, name: str | None = None, *, block_statuses: Container[int] = ()
    ) -> None:
        self.name = name or new_session_name()
        self.blocks = 0
        self._gateway, self._block_statuses = gateway or Gateway(), block_statuses
        self._current: WeakSet[Request] = WeakSet()  # sent since the last report
        self._loading: WeakKeyDictionary[Request, Mapping[str, str]] = WeakKeyDictionary()  # block pages

    @property
    def proxy(self) -> sync_api.ProxySettings:
        gateway = self._gateway
        username = gateway.username(self.name)
        return {"server": gateway.session_url, "username": username, "password": gateway.password}

    def _watch(self, context: Any) -> None:
        context.on("request", self._on_request)
        context.on("response", self._on_response)
        context.on("requestfinished", self._on_end)
        context.on("requestfailed", self._on_end)

    def _on_request(self, request: Request) -> None:
        self._current.add(request)

    def _on_response(self, response: Response) -> None:
        request, headers = response.request, response.headers
        if not block_sign(response.status, headers, self._block_statuses) or request.service_worker:
            return
        if _is_page(request):
            self._loading[request] = headers  # a report closes the tunnel, so let the page arrive first
        elif _is_within(request.url, request.frame.page.url):
            self._on_block(request, headers)

    def _on_end(self, request: Request) -> None:
        if (headers := self._loading.pop(request, None)) is not None:
            self._on_block(request, headers)

    def _on_block(self, request: Request, headers: Mapping[str, str]) -> None:
        if request in self._current:
            self._report_soon(request.url, headers)

    @abstractmethod
    def _report_soon(self, url: str, headers: Mapping[str, str]) -> None:
        """Send the report. Requests made before it has landed say nothing of the next address."""

    def _send(self, url: str, headers: Mapping[str, str]) -> bool:
        self.blocks += 1
        return self._gateway.report(self.name, url, headers)


class Session(_Watcher):
    """One address for one context, with Playwright's sync API. Give a `name` to keep it between runs."""

    def new_context(self, browser: sync_api.Browser, **options: Any) -> sync_api.BrowserContext:
        context = browser.new_context(proxy=self.proxy, **options)
        self._watch(context)
        return context

    def report(self, url: str) -> None:
        """Report a block that only the page's content shows."""
        self._report_soon(url, {})

    def _report_soon(self, url: str, headers: Mapping[str, str]) -> None:
        self._current.clear()
        self._send(url, headers)


class AsyncSession(_Watcher):
    """One address for one context, with Playwright's async API."""

    _sending: asyncio.Task[bool] | None = None

    async def new_context(self, browser: async_api.Browser, **options: Any) -> async_api.BrowserContext:
        context = await browser.new_context(proxy=self.proxy, **options)
        self._watch(context)
        return context

    async def report(self, url: str) -> None:
        """Report a block that only the page's content shows."""
        self._report_soon(url, {})
        await self.reported()

    async def reported(self) -> None:
        """Wait for the report that is under way, if any, so that the next page loads from the new address."""
        if self._sending:
            await asyncio.shield(self._sending)

    def _report_soon(self, url: str, headers: Mapping[str, str]) -> None:
        if not self._sending:
            self._sending = asyncio.create_task(asyncio.to_thread(self._send, url, headers))
            self._sending.add_done_callback(self._on_sent)

    def _on_sent(self, _: object) -> None:
        self._current.clear()
        self._sending = None


def _is_page(request: Request) -> bool:
    if not request.is_navigation_request():
        return False
    try:
        return request.frame.parent_frame is None
    except sync_api.Error:  # a popup's first request is made before it has a frame
        return True


def _is_within(url: str, page_url: str) -> bool:
    """Whether the host is the page's own, or below it. `www.` does not count."""
    host, home = urlsplit(url).hostname or "", (urlsplit(page_url).hostname or "").removeprefix("www.")
    return bool(home) and f".{host}".endswith(f".{home}")
