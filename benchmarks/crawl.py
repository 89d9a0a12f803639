"""A Scrapy crawl of a site that rate-limits each address and has banned a fifth of them.

    python -m benchmarks.crawl

Rotagate runs beside scrapy-rotating-proxies, at the same concurrency, each once knowing the site's
limit and once not. It also runs with HTTPS opened, for a spider that has no middleware and is told
only the proxy's address. The site and the upstreams are simulated, on loopback. A wasted request is one
that the site refused.
"""

import argparse
import asyncio
import json
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from aiohttp import web

from tests.kit import World

SPIDER = Path(__file__).with_name("crawl_spider.py")
PAGE = "<p>A line of an ordinary page.</p>\n" * 500
TIME_LIMIT = 90.0  # then a crawl is stopped, with the pages that it has
MAX_PENALTY = 5.0  # seconds
MARGIN = 1.05  # whoever knows the limit stays this far inside it


@dataclass(frozen=True)
class Scenario:
    pages: int = 2000
    upstreams: int = 50
    concurrency: int = 32
    rate: float = 2.0  # requests a second that the site allows each address
    burst: int = 5
    round_trip: float = 0.03  # to an upstream
    retry_after: bool = True  # whether a 429 says how long to wait
    strict: bool = False  # whether a refused request counts against the limit, up to `MAX_PENALTY`


@dataclass
class Limiter:
    """The site's defences: 403 for a banned address, and a token bucket for each of the others."""

    scenario: Scenario
    banned: set[str]
    refused: int = 0
    _full_at: dict[str, float] = field(default_factory=dict)

    async def __call__(self, request: web.Request) -> web.Response:
        address, now, scenario = request.remote or "", time.monotonic(), self.scenario
        full_at = max(now, self._full_at.get(address, now)) + 1 / scenario.rate
        early = full_at - now - scenario.burst / scenario.rate
        if address not in self.banned and early <= 0:
            self._full_at[address] = full_at
            return web.Response(text=PAGE, content_type="text/html")
        self.refused += 1
        if address in self.banned:
            return web.Response(status=403, text="banned")
        if scenario.strict and early < MAX_PENALTY:
            self._full_at[address], early = full_at, early + 1 / scenario.rate
        headers = {"Retry-After": str(ceil(early))} if scenario.retry_after else {}
        return web.Response(status=429, text="slow down", headers=headers)


class Result(NamedTuple):
    pages: int
    seconds: float
    wasted: int


class Setup(NamedTuple):
    """What the spider is given."""

    settings: dict[str, Any]
    env: dict[str, str] | None = None


async def _opening(world: World, upstreams: list[Any]) -> Any:
    """The site bans with a bare 403, which every contender is told to take for a block."""
    rule = {"retry_blocked": True, "block_statuses": [403]}
    return await world.process(upstreams, intercept=True, target_ca=str(world.ca_file), sites={"*": rule})


async def intercepting(world: World, upstreams: list[Any], interval: float) -> Setup:
    gateway = await _opening(world, upstreams)
    return Setup({}, {"https_proxy": gateway.proxy, "no_proxy": ""})


async def middleware(world: World, upstreams: list[Any], interval: float, *, opened: bool = False) -> Setup:
    rule = {"sites": {"site.test": {"min_interval": interval}}} if interval else {}
    gateway = await (_opening(world, upstreams) if opened else world.process(upstreams, **rule))
    settings = {
        "DOWNLOADER_MIDDLEWARES": {"gateway.client.scrapy.RotagateMiddleware": 610},
        "ROTAGATE_URL": gateway.proxy,
        "ROTAGATE_ADMIN_URL": gateway.admin,
        "ROTAGATE_BLOCK_STATUSES": [403],
    } | ({"CONNECTION_KEEPALIVE_TIMEOUT": 0} if interval else {})  # the gateway paces tunnels
    return Setup(settings)


async def rotating_proxies(world: World, upstreams: list[Any], interval: float) -> Setup:
    """With retries enough to get every page. Its delay is per proxy host, so each upstream has its own."""
    settings = {
        "DOWNLOADER_MIDDLEWARES": {
            "rotating_proxies.middlewares.RotatingProxyMiddleware": 610,
            "rotating_proxies.middlewares.BanDetectionMiddleware": 620,
        },
        "ROTATING_PROXY_LIST": [upstream.url for upstream in upstreams],
        "ROTATING_PROXY_PAGE_RETRY_TIMES": 100,
        "DOWNLOAD_DELAY": interval,
        "DOWNLOAD_DELAY_JITTER": 0,
    }
    return Setup(settings)


RUNS = {
    "Rotagate with HTTPS opened and no middleware, limit unknown": (intercepting, False),
    "Rotagate with HTTPS opened and the middleware, limit unknown": (partial(middleware, opened=True), False),
    "Rotagate's middleware, limit unknown": (middleware, False),
    "scrapy-rotating-proxies, limit unknown": (rotating_proxies, False),
    "Rotagate's middleware, `min_interval` at the limit": (middleware, True),
    "scrapy-rotating-proxies, `DOWNLOAD_DELAY` at the limit": (rotating_proxies, True),
}


async def crawl(world: World, scenario: Scenario, run: str) -> Result:
    configure, paced = RUNS[run]
    upstreams = [
        await world.upstream(host=f"127.2.0.{number + 1}", round_trip=scenario.round_trip)
        for number in range(scenario.upstreams)
    ]
    site = await world.site()
    limiter = site.handler = Limiter(scenario, {upstream.exit for upstream in upstreams[2::5]})
    settings, env = await configure(world, upstreams, MARGIN / scenario.rate if paced else 0)
    settings |= dict.fromkeys(("CONCURRENT_REQUESTS", "CONCURRENT_REQUESTS_PER_DOMAIN"), scenario.concurrency)
    try:
        async with asyncio.timeout(TIME_LIMIT):
            code, output, errors = await world.run(
                sys.executable, SPIDER, site.url("", tls=True), scenario.pages, json.dumps(settings), env=env
            )
    except TimeoutError:
        return Result(len(site.hits) - limiter.refused, TIME_LIMIT, limiter.refused)
    if code:
        raise RuntimeError(f"the crawl failed:\n{errors}")
    return Result(**json.loads(output), wasted=limiter.refused)


async def main(scenario: Scenario, only: str) -> None:
    usable = scenario.upstreams - len(range(2, scenario.upstreams, 5))
    floor = max(0, scenario.pages / usable - scenario.burst) / scenario.rate
    print(
        f"{scenario.pages} HTTPS pages, {scenario.concurrency} at a time, through {scenario.upstreams}"
        f" upstreams of which {usable} are not banned. Each may make {scenario.rate:g} requests a second,"
        f" in bursts of {scenario.burst}, so no crawl can take under {floor:.1f} s.\n"
    )
    print("| Crawl | Pages | Seconds | Wasted requests |\n|---|--:|--:|--:|")
    for run in (run for run in RUNS if only in run):
        with TemporaryDirectory() as folder:
            async with World(Path(folder)) as world:
                pages, seconds, wasted = await crawl(world, scenario, run)
        print(f"| {run} | {pages} | {seconds:.1f} | {wasted} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pages", type=int, default=Scenario.pages)
    parser.add_argument("--concurrency", type=int, default=Scenario.concurrency)
    parser.add_argument("--strict", action="store_true", help="refused requests count against the limit too")
    parser.add_argument("--retry-after", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--only", default="", help="run the crawls whose name holds this text")
    args = parser.parse_args()
    asyncio.run(
        main(
            Scenario(
                args.pages, concurrency=args.concurrency, strict=args.strict, retry_after=args.retry_after
            ),
            args.only,
        )
    )
