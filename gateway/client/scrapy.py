"""A downloader middleware that spreads a crawl over sessions, reports blocks and retries blocked pages.

It belongs at 610: it must see a response before RedirectMiddleware (600) and RetryMiddleware (550)
do, and a request before HttpProxyMiddleware (750) takes a proxy from the environment.
"""

import logging
import time
from base64 import b64encode
from typing import Self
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

from gateway.client.lanes import Lane, Lanes
from gateway.client.sessions import DEFAULT_URL, Gateway
from gateway.policy.signs import block_sign

MAX_SESSIONS = 256  # by default there is one for each upstream, up to this many
SESSIONS = 64  # when the addresses cannot be counted
RETRIES = 10
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0  # for an upstream to become eligible: five minutes over ten retries

logger = logging.getLogger(__name__)


class RotagateMiddleware:
    def __init__(self, crawler: Crawler) -> None:
        settings, self._crawler = crawler.settings, crawler
        self._gateway = Gateway(
            settings.get("ROTAGATE_URL") or DEFAULT_URL,
            admin_url=settings.get("ROTAGATE_ADMIN_URL"),
            token=settings.get("ROTAGATE_TOKEN"),
        )
        self._block_statuses = {int(status) for status in settings.getlist("ROTAGATE_BLOCK_STATUSES")}
        self._retries = settings.getint("ROTAGATE_RETRIES", RETRIES)
        self._lanes = Lanes()
        self._sessions = settings.getint("ROTAGATE_SESSIONS")
        self._taken: WeakKeyDictionary[Request, Lane] = WeakKeyDictionary()
        compressed = settings.getbool("COMPRESSION_ENABLED")
        self._decoder = HttpCompressionMiddleware.from_crawler(crawler) if compressed else None
        crawler.signals.connect(self._open_lanes, signals.spider_opened)
        crawler.signals.connect(self._close_lanes, signals.spider_closed)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        return cls(crawler)

    async def _open_lanes(self) -> None:
        count: int | None = self._sessions
        if not count:
            count = await run_in_thread(self._gateway.addresses, MAX_SESSIONS)
        self._lanes.add(count or SESSIONS)

    async def _close_lanes(self) -> None:
        """No lease can be had on an upstream that a session keeps."""
        await run_in_thread(self._gateway.end, self._lanes.sessions)

    async def process_request(self, request: Request) -> None:
        scheme = urlparse_cached(request).scheme
        if scheme in ("data", "file"):
            return
        if scheme not in ("http", "https"):
            logger.error("Dropped %s: only HTTP and HTTPS can go through Rotagate", request)
            raise IgnoreRequest(f"{scheme}: would bypass Rotagate")
        if request.meta.get("proxy"):
            return  # the spider's own choice, such as a lease
        lane, wait = self._lanes.take(_site(request), time.monotonic())
        self._taken[request] = lane
        login = f"{self._gateway.username(lane.session)}:{self._gateway.password}"
        request.meta["proxy"] = self._gateway.url
        request.headers["Proxy-Authorization"] = b"Basic " + b64encode(login.encode())
        if wait:
            await sleep(wait)

    async def process_response(self, request: Request, response: Response) -> Request | Response:
        if not (lane := self._detach(request)):
            return response
        try:
            if b"rotagate; error=" not in (response.headers.get("Proxy-Status") or b""):
                return await self._judge(request, response, lane)
        finally:
            self._lanes.give_back(lane)
        return (response.status == 503 and await self._retry_later(request)) or response

    async def process_exception(self, request: Request, exception: Exception) -> Request | None:
        if not (lane := self._detach(request)):
            return None
        self._lanes.give_back(lane)
        # Scrapy keeps a refused CONNECT's status only in the message.
        if isinstance(exception, TunnelError) and "'status': 503" in str(exception):
            return await self._retry_later(request)
        return None

    def _detach(self, request: Request) -> Lane | None:
        """Retries and redirects are copies of the request. Each must come back here for a lane of its own."""
        if lane := self._taken.pop(request, None):
            request.meta.pop("proxy", None)
            request.headers.pop("Proxy-Authorization", None)
        return lane

    async def _is_blocked(self, request: Request, response: Response) -> bool:
        """The shared rule, then the spider's own `is_blocked`, if it has one."""
        if block_sign(response.status, _headers(response), self._block_statuses):
            return True
        if not (hook := getattr(self._crawler.spider, "is_blocked", None)):
            return False
        readable: Request | Response = response
        if self._decoder:  # Scrapy decompresses a body only further along the chain
            readable = await ensure_awaitable(self._decoder.process_response(request, response.copy()))
        return bool(await ensure_awaitable(hook(request, readable)))

    async def _judge(self, request: Request, response: Response, lane: Lane) -> Request | Response:
        if not await self._is_blocked(request, response):
            lane.served(_site(request))
            return response
        if "cached" not in response.flags:
            self._count("blocks")
            if response.status == 429:
                lane.slow_down(_site(request))
            if not await run_in_thread(self._gateway.report, lane.session, request.url, _headers(response)):
                self._count("unreported")
            lane.move()
        return self._retry(request) or response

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


def _site(request: Request) -> str:
    return urlparse_cached(request).hostname or ""


def _retries_of(request: Request) -> int:
    return int(request.meta.get("rotagate_retries", 0))


def _headers(response: Response) -> dict[str, str]:
    return {
        name.decode("latin-1").lower(): values[-1].decode("latin-1")
        for name, values in response.headers.items()
        if values
    }
