"""A downloader middleware that spreads a crawl over sessions, reports blocks and retries blocked pages.

It belongs at 610: it must see a response before RedirectMiddleware (600) and RetryMiddleware (550)
do, and a request before HttpProxyMiddleware (750) takes a proxy from the environment.
"""

import logging
import time
from base64 import b64encode
from typing import NoReturn, Self
from weakref import WeakKeyDictionary

from scrapy import Request, signals
from scrapy.core.downloader.handlers.http11 import TunnelError
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.httpcompression import HttpCompressionMiddleware
from scrapy.exceptions import IgnoreRequest
from scrapy.http import Response
from scrapy.utils.asyncio import run_in_thread, sleep
from scrapy.utils.defer import ensure_awaitable
from scrapy.utils.httpobj import urlparse_cached

from gateway.client.browser_contexts import BrowserContexts, PageLoad
from gateway.client.browsers import is_challenge
from gateway.client.pacing import PacedSession, SessionPool
from gateway.client.sessions import DEFAULT_URL, Gateway

MAX_SESSIONS = 256  # By default there is one session for each upstream, up to this many.
SESSIONS = 64  # This many are used when the addresses cannot be counted.
RETRIES = 10
# Ten retries wait about five minutes for an upstream to become eligible.
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0

logger = logging.getLogger(__name__)


class RotagateMiddleware:
    def __init__(self, crawler: Crawler) -> None:
        settings, self._crawler = crawler.settings, crawler
        self._gateway = Gateway(
            settings.get("ROTAGATE_URL") or DEFAULT_URL,
            session_url=settings.get("ROTAGATE_SESSION_URL"),
            admin_url=settings.get("ROTAGATE_ADMIN_URL"),
            token=settings.get("ROTAGATE_TOKEN"),
        )
        self._block_statuses = {int(status) for status in settings.getlist("ROTAGATE_BLOCK_STATUSES")}
        self._retries = settings.getint("ROTAGATE_RETRIES", RETRIES)
        self._pool, self._pool_size = SessionPool(), settings.getint("ROTAGATE_SESSIONS")
        self._in_use: WeakKeyDictionary[Request, PacedSession | None] = WeakKeyDictionary()
        self._browser = BrowserContexts(self._gateway, settings)
        self._page_loads: WeakKeyDictionary[Request, PageLoad] = WeakKeyDictionary()
        self._reading_rules = False
        compressed = settings.getbool("COMPRESSION_ENABLED")
        self._decoder = HttpCompressionMiddleware.from_crawler(crawler) if compressed else None
        crawler.signals.connect(self._open_sessions, signals.spider_opened)
        crawler.signals.connect(self._close_sessions, signals.spider_closed)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        return cls(crawler)

    async def _open_sessions(self) -> None:
        await run_in_thread(self._gateway.read_rules)
        count: int | None = self._pool_size
        if not count:
            count = await run_in_thread(self._gateway.addresses, MAX_SESSIONS)
        self._pool.add(count or SESSIONS)

    async def _close_sessions(self) -> None:
        """An upstream that a session is pinned to cannot be leased."""
        await run_in_thread(self._gateway.end, self._pool.names + self._browser.sessions)

    async def process_request(self, request: Request) -> None:
        scheme = urlparse_cached(request).scheme
        if self._browser.handles(request):
            if reason := self._browser.refusal(request):
                _drop(request, reason)
            await self._refresh_rules()
            self._page_loads[request] = self._browser.route(request)
        elif scheme not in ("http", "https", "data", "file"):
            _drop(request, "only HTTP and HTTPS can go through Rotagate")
        # A proxy that the spider chose is left in place.
        elif scheme in ("http", "https") and not request.meta.get("proxy"):
            await self._refresh_rules()
            await self._attach(request)

    async def process_response(self, request: Request, response: Response) -> Request | Response:
        from_gateway = b"rotagate; error=" in (response.headers.get("Proxy-Status") or b"")
        if request in self._in_use:
            session = self._detach(request)
            try:
                if not from_gateway:
                    return await self._handle_response(request, response, session)
            finally:
                self._release(session)
        elif not (load := self._end_page_load(request)):
            return response
        elif not from_gateway:
            return await self._handle_page(request, response, load)
        return (response.status == 503 and await self._retry_later(request)) or response

    async def process_exception(self, request: Request, exception: Exception) -> Request | None:
        if load := self._end_page_load(request):
            # A move closes the context's connections under the pages that were still loading.
            cut_short = load.outdated and request.method in ("GET", "HEAD")
            return self._retry(request) if cut_short else None
        if request not in self._in_use:
            return None
        self._release(self._detach(request))
        # Scrapy keeps a refused CONNECT's status only in the message.
        if isinstance(exception, TunnelError) and "'status': 503" in str(exception):
            return await self._retry_later(request)
        return None

    async def _refresh_rules(self) -> None:
        """One request waits for the admin API, and the others go on with the rules that are known."""
        if self._gateway.rules_expired and not self._reading_rules:
            self._reading_rules = True
            try:
                await run_in_thread(self._gateway.read_rules)
            finally:
                self._reading_rules = False

    async def _attach(self, request: Request) -> None:
        gateway, url, session, wait = self._gateway, request.url, None, 0.0
        if not gateway.rotates_requests(url):
            site, min_interval = gateway.site(url), gateway.rule(url).min_interval
            session, wait = self._pool.acquire(site, time.monotonic(), min_interval)
        self._in_use[request] = session
        login = f"{gateway.username(session.name if session else None)}:{gateway.password}"
        request.meta["proxy"] = gateway.url
        request.headers["Proxy-Authorization"] = b"Basic " + b64encode(login.encode())
        if wait:
            await sleep(wait)

    def _detach(self, request: Request) -> PacedSession | None:
        """Retries and redirects are copies of the request. Each must come back here for its own session."""
        request.meta.pop("proxy", None)
        request.headers.pop("Proxy-Authorization", None)
        return self._in_use.pop(request)

    def _release(self, session: PacedSession | None) -> None:
        if session:
            self._pool.release(session)

    def _end_page_load(self, request: Request) -> PageLoad | None:
        """None unless a browser loaded the page through one of our sessions."""
        if not (load := self._page_loads.pop(request, None)):
            return None
        load.restore(request)
        return None if load.context.own_proxy else load

    def _blocked_by_rule(self, response: Response) -> bool:
        return self._gateway.is_block(response.url, response.status, _headers(response), self._block_statuses)

    async def _blocked_by_spider(self, request: Request, response: Response) -> bool:
        if not (hook := getattr(self._crawler.spider, "is_blocked", None)):
            return False
        readable: Request | Response = response
        if self._decoder:  # Scrapy decompresses a body only further along the chain.
            readable = await ensure_awaitable(self._decoder.process_response(request, response.copy()))
        return bool(await ensure_awaitable(hook(request, readable)))

    async def _handle_response(
        self, request: Request, response: Response, session: PacedSession | None
    ) -> Request | Response:
        site = self._gateway.site(request.url)
        if not (self._blocked_by_rule(response) or await self._blocked_by_spider(request, response)):
            if session:
                session.served(site)
            return response
        if "cached" in response.flags:
            return self._retry(request) or response
        if session is None:
            await self._move(None, response)
        else:
            if response.status == 429 and not self._gateway.has_judged(response.url, 429, _headers(response)):
                session.slow_down(site)
            await self._move(session.name, response)
            if self._gateway.strict:  # A report does not free a strict session, and it never expires.
                await run_in_thread(self._gateway.end, [session.name])
            session.rename()
        return self._retry(request) or response

    async def _handle_page(self, request: Request, response: Response, load: PageLoad) -> Request | Response:
        """A response keeps a challenge's status and headers though the browser has passed it since."""
        by_rule = self._blocked_by_rule(response) and not is_challenge(_headers(response))
        if not (by_rule or await self._blocked_by_spider(request, response)):
            return response
        if "cached" not in response.flags and not load.outdated:
            load.context.moves += 1
            await self._move(load.context.session, response)
            load.context.moves += 1  # Pages that began during the report may have used either address.
        return self._retry(request) or response

    async def _move(self, session: str | None, response: Response) -> None:
        self._count("blocks")
        block = response.url, response.status, _headers(response)
        if not await run_in_thread(self._gateway.move, session, *block):
            self._count("unreported")

    async def _retry_later(self, request: Request) -> Request | None:
        """No upstream is eligible just now. Scrapy's own retries would be spent within milliseconds."""
        if retry := self._retry(request):
            self._count("waits")
            await sleep(min(FIRST_WAIT * 2 ** min(_retries_of(request), 16), LONGEST_WAIT))
        return retry

    def _retry(self, request: Request) -> Request | None:
        if request.meta.get("dont_retry"):
            return None
        if (retries := _retries_of(request)) >= self._retries:
            self._count("gave_up")
            logger.warning("Gave up on %s after %d retries through Rotagate", request, retries)
            return None
        self._count("retries")
        # HttpCacheMiddleware has stored the block, and would answer the retry with it.
        meta = request.meta | {"rotagate_retries": retries + 1, "dont_cache": True}
        return request.replace(meta=meta, dont_filter=True)

    def _count(self, name: str) -> None:
        self._crawler.stats.inc_value(f"rotagate/{name}")


def _drop(request: Request, reason: str) -> NoReturn:
    logger.error("Dropped %s: %s", request, reason)
    raise IgnoreRequest(reason)


def _retries_of(request: Request) -> int:
    return int(request.meta.get("rotagate_retries", 0))


def _headers(response: Response) -> dict[str, str]:
    return {
        name.decode("latin-1").lower(): values[-1].decode("latin-1")
        for name, values in response.headers.items()
        if values
    }
