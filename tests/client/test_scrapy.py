"""The Scrapy middleware, in real crawls."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from aiohttp import web

from benchmarks import crawl as benchmark
from tests.proxy.decrypted import intercepting
from tests.real.browsers import launch_options

ROOT = Path(__file__).parents[2]
BROWSER = "scrapy_playwright.handler.ScrapyPlaywrightDownloadHandler"


class Crawled(NamedTuple):
    outcomes: Counter
    stats: dict
    log: str


@pytest.fixture
async def upstreams(world):
    return await world.upstreams(4)


@pytest.fixture
async def gateway(world, upstreams):
    return await world.gateway(upstreams)


@pytest.fixture
async def site(world):
    site = await world.site()
    yield site
    assert "127.0.0.1" not in {address for address, _ in site.hits}, "a request went direct"


async def crawl(world, gateway, requests, env=None, **settings):
    defaults = {
        "DOWNLOADER_MIDDLEWARES": {"gateway.client.scrapy.RotagateMiddleware": 610},
        "ROTAGATE_URL": gateway.proxy,
        "ROTAGATE_SESSION_URL": gateway.session_proxy,
        "ROTAGATE_ADMIN_URL": gateway.admin,
        "CONCURRENT_REQUESTS": 4,
        "LOG_LEVEL": "WARNING",
    }
    requests = [{"url": request} if isinstance(request, str) else request for request in requests]
    code, output, log = await world.run(
        sys.executable, "-m", "tests.client.spider",
        env={"PYTHONPATH": str(ROOT)} | (env or {}),
        input=json.dumps([requests, defaults | settings]).encode(),
    )  # fmt: skip
    if code or "Traceback" in log:
        raise RuntimeError(log)
    assert not re.search(r"gateway/client/.*DeprecationWarning", log)
    outcomes, stats = json.loads(output)
    return Crawled(Counter(outcomes), stats, log)


def pages(site, count, tls=True):
    """On 127.0.0.1, which a request that went direct would reach."""
    return [site.url(f"/page/{number}", "127.0.0.1", tls) for number in range(count)]


def refusing(addresses, **response):
    async def handler(request):
        if request.remote not in addresses:
            return None
        refusal = web.Response(**{"text": "no"} | response)
        refusal.enable_compression()
        return refusal

    return handler


async def test_pages_are_spread_over_a_few_tunnels_that_are_kept(world, upstreams, gateway, site):
    crawled = await crawl(world, gateway, pages(site, 60))
    assert crawled.outcomes == {200: 60}
    assert {address for address, _ in site.hits} == {upstream.exit for upstream in upstreams}
    status = (await gateway.api("/status")).json
    assert status["sessions"] == status["requests"]["total"] == 4


@pytest.mark.parametrize(
    ("tls", "block"),
    [
        (True, {"status": 429}),
        (False, {"status": 429}),
        (True, {"status": 403, "headers": {"CF-Mitigated": "challenge"}}),
        (True, {"status": 302, "headers": {"Location": "/sorry"}}),  # It is in ROTAGATE_BLOCK_STATUSES.
        (True, {"text": "Solve this captcha. " * 50}),  # The spider's hook sees it decompressed.
    ],
)
async def test_a_block_costs_one_request(world, upstreams, gateway, site, tls, block):
    site.handler = refusing({upstreams[1].exit}, **block)
    crawled = await crawl(world, gateway, pages(site, 30, tls), ROTAGATE_BLOCK_STATUSES="302,418")
    assert crawled.outcomes == {200: 30}
    assert crawled.stats == {"blocks": 1, "retries": 1}
    assert len(site.hits) == 31
    assert [block["site"] for block in (await gateway.view(upstreams[1]))["blocks"]] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("block", "reports"),
    [
        ({"status": 429}, 0),
        ({"status": 418}, 0),  # It is in the gateway's `block_statuses`.
        ({"status": 403, "headers": {"CF-Mitigated": "challenge"}}, 1),  # The gateway lets the first by.
        ({"text": "Solve this captcha."}, 1),
    ],
)
async def test_only_blocks_that_the_gateway_let_by_are_reported(world, upstreams, site, block, reports):
    gateway = await intercepting(world, upstreams, sites={"*": {"block_statuses": [418]}})
    site.handler = refusing({upstreams[1].exit}, **block)
    crawled = await crawl(world, gateway, pages(site, 30))
    assert (crawled.outcomes, crawled.stats) == ({200: 30}, {"blocks": 1, "retries": 1})
    assert [block["site"] for block in (await gateway.view(upstreams[1]))["blocks"]] == ["127.0.0.1"]
    status = (await gateway.api("/status")).json
    assert status["failures"]["target_blocked"] == status["requests"]["blocked"] + reports


@pytest.mark.parametrize("way", ["plain", "opened", "browser"])
async def test_a_429_that_the_gateway_has_paced_bans_no_address(world, upstreams, site, way):
    async def refuse_once(request):
        asked = Counter(address for address, _ in site.hits)
        if asked[request.remote] > 2 and request.path.startswith("/page") and not refused:
            refused.append(request.remote)
            return web.Response(status=429, text="slow down")
        return None

    gateway, refused, site.handler = await intercepting(world, upstreams), [], refuse_once
    requests, settings = pages(site, 12, tls=way != "plain"), {}
    if way == "browser":
        requests = in_browser(requests, playwright_context_kwargs={"ignore_https_errors": True})
        settings = with_browser() | {"LOG_LEVEL": "ERROR"}
    crawled = await crawl(world, gateway, requests, **settings)
    assert (crawled.outcomes, crawled.stats["blocks"]) == ({200: 12}, 1)
    assert (await gateway.api("/status")).json["blocks"] == 0


@pytest.mark.parametrize("tls", [False, True])
async def test_where_the_gateway_rotates_requests_no_session_is_used(world, upstreams, site, tls):
    gateway = await intercepting(world, upstreams, sites={"*": {"retry_blocked": True}})
    site.handler = refusing({upstreams[1].exit}, text="Solve this captcha.")
    crawled = await crawl(world, gateway, pages(site, 30, tls), CONCURRENT_REQUESTS=1)
    assert (crawled.outcomes, set(crawled.stats)) == ({200: 30}, {"blocks", "retries"})
    assert [block["site"] for block in (await gateway.view(upstreams[1]))["blocks"]] == ["127.0.0.1"]
    assert not any(record["session"] for record in (await gateway.api("/requests")).json["requests"])


async def test_the_gateways_retries_and_the_middlewares_do_not_multiply(world, upstreams, site):
    gateway = await intercepting(world, upstreams, sites={"*": {"retry_blocked": True}})
    requests = [*pages(site, 12), site.url("/status/429", tls=True)]
    crawled = await crawl(world, gateway, requests, RETRY_ENABLED=False, CONCURRENT_REQUESTS=1)
    assert crawled.outcomes == {200: 12, 429: 1}
    assert len(site.hits) <= 12 + 11 + 5


async def test_ordinary_errors_are_not_blocks(world, gateway, site):
    crawled = await crawl(world, gateway, [site.url(f"/status/{s}", tls=True) for s in (403, 404, 503)])
    assert (crawled.outcomes, crawled.stats) == ({403: 1, 404: 1, 503: 1}, {})


async def test_a_page_that_is_always_blocked_is_given_up(world, gateway, site):
    url = site.url("/status/403", tls=True)
    requests = [url, {"url": f"{url}?once=1", "meta": {"dont_retry": True}}]
    crawled = await crawl(world, gateway, requests, ROTAGATE_BLOCK_STATUSES=[403], ROTAGATE_RETRIES=2)
    assert crawled.outcomes == {403: 2}
    assert crawled.stats == {"blocks": 4, "retries": 2, "gave_up": 1}


@pytest.mark.parametrize("tls", [False, True])
async def test_crawl_waits_out_a_pause_that_every_address_was_asked_for(world, upstreams, site, tls):
    gateway = await world.gateway(upstreams[:1])

    async def refuse_the_first(request):
        return web.Response(status=429, headers={"Retry-After": "3"}) if len(site.hits) == 1 else None

    site.handler = refuse_the_first
    crawled = await crawl(world, gateway, pages(site, 1, tls), RETRY_ENABLED=False)
    assert crawled.outcomes == {200: 1}
    assert crawled.stats["waits"]
    assert len(site.hits) == 2


async def test_blocks_are_left_behind_though_the_admin_api_is_down(world, upstreams, gateway, site):
    site.handler = refusing({upstreams[0].exit}, status=403)
    admin = f"http://127.0.0.1:{await world.replying()}"
    crawled = await crawl(
        world, gateway, pages(site, 30), ROTAGATE_ADMIN_URL=admin, ROTAGATE_BLOCK_STATUSES=[403]
    )
    assert crawled.outcomes == {200: 30}
    assert crawled.stats["unreported"] == crawled.stats["blocks"]
    assert crawled.log.count("could not be reported") == 1


async def test_nothing_goes_direct_when_the_gateway_is_down(world, gateway, site):
    down = f"http://127.0.0.1:{await world.replying()}"
    requests = [*pages(site, 1), *pages(site, 1, tls=False), f"ftp://127.0.0.1:{site.port}/"]
    crawled = await crawl(world, gateway, requests, ROTAGATE_URL=down)
    assert (crawled.outcomes.total(), crawled.outcomes["IgnoreRequest"]) == (3, 1)
    assert not site.hits


@pytest.mark.parametrize("proxy_middleware", [True, False])
async def test_redirects_and_robots_go_through_with_options_and_password(
    world, upstreams, site, proxy_middleware
):
    gateway = await world.gateway([*upstreams[1:], (upstreams[0], {"pool": "dc"})], password="p@ss:é")
    seen = set()

    async def note_headers(request):
        seen.update(name.lower() for name in request.headers)

    site.handler = note_headers
    requests = [
        site.url(f"/status/302?Location={pages(site, 1, not tls)[0]}", "127.0.0.1", tls)
        for tls in (False, True)
    ]
    crawled = await crawl(
        world, gateway, [*requests, {"url": pages(site, 1)[0], "meta": {"proxy": None}}],
        env={"no_proxy": "*", "https_proxy": f"http://127.0.0.1:{upstreams[1].port}"},
        ROTAGATE_URL=gateway.proxy.replace("//", "//pool-dc:p%40ss:%C3%A9@"),
        ROBOTSTXT_OBEY=True, HTTPPROXY_ENABLED=proxy_middleware,
    )  # fmt: skip
    assert crawled.outcomes == {200: 3}
    assert (upstreams[0].exit, "/robots.txt") in site.hits
    assert {address for address, _ in site.hits} == {upstreams[0].exit}
    assert "proxy-authorization" not in seen


async def test_a_request_keeps_a_proxy_of_its_own(world, gateway, site):
    meta = {"proxy": gateway.proxy.replace("//", "//session-mine:x@")}
    urls = [*pages(site, 4), site.url(f"/status/302?Location={pages(site, 1)[0]}", tls=True)]
    crawled = await crawl(world, gateway, [{"url": url, "meta": meta} for url in urls])
    assert crawled.outcomes == {200: 5}
    assert len({address for address, _ in site.hits}) == 1


async def test_a_cached_block_is_fetched_again_and_not_reported(world, upstreams, gateway, site):
    settings = {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(world.folder / "cache")}

    async def refuse_the_first(request):
        return web.Response(status=429) if len(site.hits) == 1 else None

    site.handler = refuse_the_first
    first, second = [await crawl(world, gateway, pages(site, 1), **settings) for _ in range(2)]
    assert first.outcomes == second.outcomes == {200: 1}
    assert (first.stats, second.stats) == ({"blocks": 1, "retries": 1}, {"retries": 1})


@pytest.mark.parametrize("run", [run for run in benchmark.RUNS if run.startswith("Rotagate")])
async def test_every_page_is_fetched_from_a_site_that_limits_and_bans(world, run):
    scenario = benchmark.Scenario(pages=100, upstreams=10, concurrency=8, rate=4, round_trip=0)
    result = await benchmark.crawl(world, scenario, run)
    assert result.pages == 100
    assert 2 <= result.wasted < 200


async def test_a_finished_crawl_leaves_its_upstreams_free_for_leases(world, gateway, site, upstreams):
    await crawl(world, gateway, [site.url(f"/{n}", tls=True) for n in range(8)])
    assert [(await gateway.api("/leases", "POST")).status for _ in upstreams] == [201] * 4


async def test_the_gateways_block_statuses_are_followed(world, upstreams, site):
    gateway = await world.gateway(upstreams, sites={"site.test": {"block_statuses": [403]}})
    site.handler = refusing({upstreams[1].exit}, status=403)
    crawled = await crawl(world, gateway, [site.url(f"/{n}", "www.site.test", True) for n in range(12)])
    assert (crawled.outcomes, crawled.stats) == ({200: 12}, {"blocks": 1, "retries": 1})
    crawled = await crawl(world, gateway, [site.url("/status/403", "other.test", True)])
    assert (crawled.outcomes, crawled.stats) == ({403: 1}, {})


async def test_a_crawl_leaves_no_strict_session_on_an_upstream(world, upstreams, gateway, site):
    site.handler = refusing({upstreams[1].exit}, status=429)
    crawled = await crawl(
        world, gateway, pages(site, 12), ROTAGATE_URL=gateway.proxy.replace("//", "//strict@")
    )
    assert crawled.stats["blocks"]
    assert not [
        session for session in (await gateway.api("/sessions")).json["sessions"] if session["upstream"]
    ]


def with_browser(schemes=("http", "https")):
    return {
        "DOWNLOAD_HANDLERS": dict.fromkeys(schemes, BROWSER),
        "PLAYWRIGHT_LAUNCH_OPTIONS": launch_options(),
    }


def in_browser(urls, **meta):
    return [{"url": url, "meta": {"playwright": True, **meta}} for url in urls]


async def test_a_blocked_browser_context_moves_once_and_loses_no_page(world, gateway, site):
    async def refuse_the_first(request):
        return web.Response(status=429, text="no") if request.remote == site.hits[0][0] else None

    site.handler = refuse_the_first
    crawled = await crawl(world, gateway, in_browser(pages(site, 6)), LOG_LEVEL="ERROR", **with_browser())
    assert (crawled.outcomes, crawled.stats["blocks"]) == ({200: 6}, 1)


async def test_a_challenge_in_a_browser_is_not_reported(world, upstreams, gateway, site):
    site.handler = refusing(
        {upstream.exit for upstream in upstreams}, status=403, headers={"cf-mitigated": "challenge"}
    )
    crawled = await crawl(world, gateway, in_browser(pages(site, 1)), **with_browser())
    assert (crawled.outcomes, crawled.stats) == ({403: 1}, {})


async def test_no_browser_request_goes_direct(world, upstreams, gateway, site):
    own = {"proxy": {"server": f"http://127.0.0.1:{upstreams[3].port}"}}
    requests = [
        *in_browser(pages(site, 1, tls=False)),  # No browser handles this scheme.
        *in_browser(pages(site, 1), proxy=gateway.proxy),
        *in_browser(pages(site, 1), playwright_context_kwargs={"locale": "de"}),
        *in_browser([site.url("/own", tls=True)], playwright_context="own", playwright_context_kwargs=own),
    ]
    crawled = await crawl(world, gateway, requests, **with_browser(["https"]))
    assert crawled.outcomes == {200: 3, "IgnoreRequest": 1}
    assert (upstreams[3].exit, "/own") in site.hits


async def test_a_crawl_whose_browser_context_would_go_direct_does_not_start(world, gateway, site):
    settings = with_browser() | {"PLAYWRIGHT_CONTEXTS": {"default": {"locale": "de"}}}
    with pytest.raises(RuntimeError, match="'default' in PLAYWRIGHT_CONTEXTS would bypass Rotagate"):
        await crawl(world, gateway, in_browser(pages(site, 1)), **settings)
    assert not site.hits


async def test_a_persistent_context_is_not_covered_by_the_browsers_proxy(world, gateway, site):
    settings = {
        **with_browser(),
        "PLAYWRIGHT_LAUNCH_OPTIONS": launch_options() | {"proxy": {"server": gateway.proxy}},
        "PLAYWRIGHT_CONTEXTS": {"default": launch_options() | {"user_data_dir": str(world.folder / "user")}},
    }
    with pytest.raises(RuntimeError, match="would bypass Rotagate"):
        await crawl(world, gateway, in_browser([site.url("/", "127.0.0.1", True)]), **settings)
    assert not site.hits


async def test_a_browser_behind_an_unknown_handler_gets_no_request(world, gateway, site):
    settings = with_browser() | {"DOWNLOAD_HANDLERS": {"https": "__main__.WrappedBrowser"}}
    crawled = await crawl(world, gateway, in_browser([site.url("/", "127.0.0.1", True)]), **settings)
    assert (site.hits, crawled.outcomes) == ([], {"IgnoreRequest": 1})
