"""What a scraper gets from a site that limits, bans and challenges, with its HTTPS opened."""

import asyncio
import gzip
import time
import tracemalloc
from compression import zstd

import brotli
import pytest
from aiohttp import web

from gateway.demo.fleet import Mode
from tests.kit import until
from tests.policy.shop import Bucket
from tests.proxy.decrypted import Scraper, intercepting

RETRYING = {"*": {"retry_blocked": True}}
CHALLENGE = {"cf-mitigated": "challenge"}
COMPRESSORS = {"identity": bytes, "gzip": gzip.compress, "br": brotli.compress, "zstd": zstd.compress}


async def refusing(world, refuses, status=429, **answer):
    """A site that gives this answer when `refuses(request)`, and counts those in `refused`."""
    site = await world.site()
    site.refused = 0

    async def handler(request):
        if not refuses(request):
            return None
        site.refused += 1
        return web.Response(status=status, **answer)

    site.handler = handler
    return site


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "1"}])
async def test_clients_that_never_retry_get_every_page_from_a_site_that_limits_each_address(world, headers):
    limit = Bucket(rate=10, burst=5)
    site = await refusing(world, lambda r: not limit.allows(r.remote, time.monotonic()), headers=headers)
    gateway = await intercepting(world, await world.upstreams(6, round_trip=0.02), sites=RETRYING)

    async def crawl(number):
        scraper = Scraper(world, gateway)
        return [(await scraper.get(site.url(f"/{number}/{page}", tls=True))).status for page in range(50)]

    assert await asyncio.gather(*map(crawl, range(6))) == [[200] * 50] * 6
    assert 0 < site.refused < 45  # Without a pace, most requests would be.


async def test_a_session_gets_its_turns_on_a_paced_site_beside_other_clients(world):
    limit = Bucket(rate=10, burst=2)
    site = await refusing(world, lambda r: not limit.allows(r.remote, time.monotonic()))
    gateway = await intercepting(world, await world.upstreams(2), sites=RETRYING, budget={"deadline": 5})

    async def crawl():
        scraper = Scraper(world, gateway)
        for _ in range(1000):
            await scraper.get(site.url(tls=True))

    others = [asyncio.create_task(crawl()) for _ in range(4)]
    await until(lambda: len(site.hits) - site.refused > 30, 10)  # The pace is learned by then.
    session = Scraper(world, gateway, "session-a")
    statuses = [(await session.get(site.url(tls=True))).status for _ in range(12)]
    for task in others:
        task.cancel()
    assert set(statuses) <= {200, 429}
    assert statuses.count(200) > 6


@pytest.mark.parametrize("sites", [RETRYING, {}])
@pytest.mark.parametrize("is_cold", [True, False])
@pytest.mark.parametrize(
    ("status", "headers"), [(429, {}), (429, {"Retry-After": "60"}), (403, CHALLENGE), (403, {})]
)
async def test_one_url_that_is_always_refused_costs_nobody(world, sites, is_cold, status, headers):
    site = await refusing(world, lambda request: request.path == "/bad", status, headers=headers)
    gateway = await intercepting(world, await world.upstreams(8), sites=sites, strategy="round_robin")
    scraper = Scraper(world, gateway)
    await scraper.exits(site.url(tls=True), 0 if is_cold else 16)
    for _ in range(8):
        assert (await scraper.get(site.url("/bad", tls=True))).status == status
        await scraper.exits(site.url(tls=True), 8)
    assert site.refused <= 16
    assert gateway.engine.sites.of("site.test").pace.gap == 0
    assert len(set(await scraper.exits(site.url(tls=True), 8))) == 8


@pytest.mark.parametrize("options", [{}, {"rotating": True}])
async def test_an_endpoint_is_retried_and_is_not_paced_or_blocked_as_one_address(world, options):
    numbers = iter(range(1000))
    site = await refusing(world, lambda request: next(numbers) % 3 == 0, headers={"Retry-After": "60"})
    gateway = await intercepting(world, [(await world.upstream(), options)], sites=RETRYING)
    assert len(await Scraper(world, gateway).exits(site.url(tls=True), 20)) == 20
    assert gateway.engine.sites.of("site.test").pace.gap == 0
    assert (await gateway.api("/blocks")).json["blocks"] == []


async def test_the_client_gets_the_sites_last_answer_when_no_attempt_does_better(world):
    site = await refusing(world, lambda request: True, 403, headers=CHALLENGE, text="who are you")
    upstreams = [await world.upstream(), await world.upstream(Mode.DOWN)]
    gateway = await intercepting(world, upstreams, sites=RETRYING, strategy="round_robin")
    reply = await Scraper(world, gateway).get(site.url(tls=True))
    assert (reply.status, reply.body) == (403, b"who are you")
    record = (await gateway.api(f"/requests/{reply.headers['Rotagate-Request']}")).json
    assert [attempt["failure"] for attempt in record["attempts"]] == ["target_blocked", "connect_refused"]
    assert record["outcome"] == "blocked"


async def test_a_logins_block_is_passed_on_and_it_moves_only_if_it_was_never_served(world):
    banned = set()
    site = await refusing(world, lambda request: request.remote in banned or not site.refused)
    gateway = await intercepting(world, await world.upstreams(4), sites=RETRYING)
    scraper, url, token = Scraper(world, gateway), site.url(tls=True), {"Authorization": "Bearer a"}
    assert (await scraper.get(url, headers=token)).status == 429
    banned.update(await scraper.exits(url, 1, headers=token))
    assert [(await scraper.get(url, headers=token)).status for _ in range(2)] == [429, 429]
    first, *later = (address for address, _ in site.hits)
    assert later == [*banned] * 3
    assert first not in banned


async def test_a_sessions_challenge_is_delivered_and_is_a_block_when_it_comes_again(world):
    site = await refusing(world, lambda request: request.remote == site.hits[0][0], 403, headers=CHALLENGE)
    gateway = await intercepting(world, await world.upstreams(3), sites=RETRYING)
    scraper = Scraper(world, gateway, "session-a")
    assert (await scraper.get(site.url(tls=True))).status == 403
    assert (await gateway.api("/blocks")).json["blocks"] == []
    assert (await scraper.get(site.url(tls=True))).status == 200
    assert len((await gateway.api("/blocks")).json["blocks"]) == 1


@pytest.mark.parametrize("coding", COMPRESSORS)
@pytest.mark.parametrize("charset", ["utf-8", "cp1251"])
async def test_block_body_is_found_in_any_encoding_and_pages_arrive_as_sent(world, coding, charset):
    upstreams, site = await world.upstreams(2), await world.site()

    def body(text):
        return COMPRESSORS[coding](("<p>" * 10_000 + text + "<p>" * 100_000).encode(charset))

    async def handler(request):
        response = web.StreamResponse(headers={"Content-Encoding": coding})
        response.content_type, response.charset = "text/html", charset
        await response.prepare(request)
        await response.write(body("Вы Робот?" if request.remote == upstreams[0].exit else "товары"))
        return response

    site.handler = handler
    sites = {"site.test": {"block_body": ["captcha", "вы робот"], "retry_blocked": True}}
    gateway = await intercepting(world, upstreams, sites=sites, strategy="round_robin")
    assert (await Scraper(world, gateway).get(site.url(tls=True), auto_decompress=False)).body == body(
        "товары"
    )
    [block] = (await gateway.api("/blocks")).json["blocks"]
    assert "вы робот" in block["detail"]


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd", "gzip, gzip"])
async def test_a_compression_bomb_is_read_only_as_far_as_block_body_looks(world, coding):
    bomb = b" " * 50_000_000 + b"captcha"
    for name in coding.split(", "):
        bomb = brotli.compress(bomb, quality=4) if name == "br" else COMPRESSORS[name](bomb)
    site = await refusing(world, lambda request: True, 200, body=bomb, headers={"Content-Encoding": coding})
    gateway = await intercepting(world, await world.upstreams(2), sites={"*": {"block_body": "captcha"}})
    tracemalloc.start()
    reply = await Scraper(world, gateway).get(site.url(tls=True), auto_decompress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reply.body == bomb
    assert peak < 10_000_000
    assert (await gateway.api("/blocks")).json["blocks"] == []


@pytest.mark.parametrize("options", [{}, {"rotating": True}])
@pytest.mark.parametrize("client", [{"user": "session-a"}, {"token": "Bearer a"}])
async def test_retry_after_holds_for_the_session_that_was_given_it(world, options, client):
    site, times = await world.site(), []

    async def handler(request):
        times.append(time.monotonic())

    site.handler = handler
    gateway = await intercepting(world, [(upstream, options) for upstream in await world.upstreams(2)])
    scraper = Scraper(world, gateway, client.get("user"))
    paths = ["/", "/status/429?Retry-After=1", "/", "/status/429?Retry-After=60", "/"]
    headers = {"Authorization": client.get("token", "")}
    replies = [await scraper.get(site.url(path, tls=True), headers=headers) for path in paths]
    assert [reply.status for reply in replies] == [200, 429, 200, 429, 503]
    assert times[2] - times[1] >= 1
    assert replies[-1].headers["Retry-After"] == "60"


@pytest.mark.parametrize("size", [2, 3])
async def test_one_urls_retry_after_holds_for_that_url_and_does_not_stop_a_small_pool(world, size):
    site = await refusing(world, lambda request: request.path == "/bad", headers={"Retry-After": "60"})
    gateway = await intercepting(world, await world.upstreams(size), sites=RETRYING, strategy="round_robin")
    scraper = Scraper(world, gateway)
    await scraper.exits(site.url(tls=True), 6)
    assert [(await scraper.get(site.url("/bad", tls=True))).status for _ in range(2)] == [429, 503]
    assert site.refused == size
    assert len(set(await scraper.exits(site.url(tls=True), 6))) == size


@pytest.mark.parametrize("status", [429, 403])
async def test_many_urls_that_are_always_refused_block_nobody_and_are_soon_given_up_early(world, status):
    site = await refusing(world, lambda request: request.path == "/bad", status)
    sites = {"*": {"retry_blocked": True, "block_statuses": [403]}}
    gateway = await intercepting(world, await world.upstreams(12), sites=sites, strategy="round_robin")
    scraper = Scraper(world, gateway)
    for number in range(0, 10, 2):
        await scraper.exits(site.url(tls=True), 12)
        before = site.refused
        for bad in (number, number + 1):
            await scraper.get(site.url(f"/bad?{bad}", tls=True))
    assert site.refused - before == 6
    assert len(set(await scraper.exits(site.url(tls=True), 13))) == 12


async def test_another_status_may_mean_slower(world):
    limit = Bucket(rate=20, burst=2)
    site = await refusing(world, lambda request: not limit.allows(request.remote, time.monotonic()), 503)
    sites = {"*": {"retry_blocked": True, "pace_statuses": [503]}}
    gateway = await intercepting(world, await world.upstreams(2, round_trip=0.005), sites=sites)
    assert len(await Scraper(world, gateway).exits(site.url(tls=True), 60)) == 60
    assert (await gateway.api("/sites")).json["sites"][0]["pace"]


async def test_a_body_that_is_given_up_for_a_retry_counts_towards_spending(world):
    site = await refusing(
        world, lambda request: len(site.hits) < 3, 403, headers=CHALLENGE, text="x" * 100_000
    )
    gateway = await world.gateway(await world.upstreams(3), sites=RETRYING)
    assert (await gateway.get(site.url())).status == 200
    assert (await gateway.api("/sites")).json["sites"][0]["bytes"] > 200_000


@pytest.mark.parametrize(("size", "bad_urls"), [(1, 1), (3, 1), (5, 1), (20, 12)])
async def test_bad_urls_with_a_long_retry_after_do_not_shut_a_site_from_cold(world, size, bad_urls):
    site = await refusing(world, lambda request: request.path == "/bad", headers={"Retry-After": "3600"})
    scraper = Scraper(world, await intercepting(world, await world.upstreams(size), sites=RETRYING))
    for number in range(bad_urls):
        assert (await scraper.get(site.url(f"/bad?{number}", tls=True))).status == 429
    assert len(await scraper.exits(site.url(tls=True), 20)) == 20
