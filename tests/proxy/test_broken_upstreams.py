"""Upstreams that answer quickly, and not with the page."""

import asyncio
import ssl
from collections import Counter
from random import Random

import aiohttp
import pytest
import trustme
from aiohttp import web

from gateway.demo.fleet import Mode, reply

ONE, SEVERAL = ["site.test"], [f"s{n}.site.test" for n in range(5)]
PLAIN_FAULTS = (Mode.OWN_PAGE, Mode.TRICKLING, Mode.BARE_502, Mode.BARE_403)
TLS_FAULTS = (Mode.OWN_CERTIFICATE, Mode.NOT_TLS, Mode.CUTTING, Mode.TRICKLING)
FAULTS = [(mode, False) for mode in PLAIN_FAULTS] + [(mode, True) for mode in TLS_FAULTS]


def page_of(host):
    return f"<p>{host}</p>".encode() * 200


async def serve_page(request):
    return web.Response(body=page_of(request.url.host))


def untrusted_certificate():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("site.test", "*.site.test").configure_cert(context)
    return context


async def count_wrong(gateway, site, hosts, tls, requests, clients=16, patience=2.5):
    numbers = iter(range(requests))

    async def is_right(number):
        host = hosts[number % len(hosts)]
        try:
            async with asyncio.timeout(patience):
                return (await gateway.get(site.url(f"/{number}", host, tls))).body == page_of(host)
        except aiohttp.ClientError, OSError:
            return False

    async def client():
        return sum([not await is_right(number) for number in numbers])

    return sum(await asyncio.gather(*(client() for _ in range(clients))))


async def pool_with(world, mode):
    site = await world.site()
    site.handler = serve_page
    upstreams = await world.upstreams(32, round_trip=0.02)
    upstreams += await world.upstreams(8, mode, round_trip=0.02, certificate=untrusted_certificate())
    Random(1).shuffle(upstreams)
    return await world.gateway(upstreams), site, upstreams


@pytest.mark.parametrize("hosts", [ONE, SEVERAL], ids=["one site", "several sites"])
@pytest.mark.parametrize(("mode", "tls"), FAULTS)
async def test_broken_upstreams_lose_their_traffic(world, mode, tls, hosts):
    gateway, site, _ = await pool_with(world, mode)
    at_first = await count_wrong(gateway, site, hosts, tls, 300)
    await asyncio.sleep(1)  # Questions are asked in the background.
    wrong = await count_wrong(gateway, site, hosts, tls, 100)
    assert wrong <= 5, f"{at_first} of the first 300 were wrong, and {wrong} of the next 100"


async def test_trickling_tunnels_are_found_though_clients_leave_before_they_are_judged(world):
    gateway, site, _ = await pool_with(world, Mode.TRICKLING)
    await count_wrong(gateway, site, SEVERAL, True, 300, patience=1.3)
    assert await count_wrong(gateway, site, SEVERAL, True, 200, patience=1.3) <= 10


async def test_an_own_page_of_the_usual_size_and_speed_is_found_by_its_headers(world):
    site, upstreams = await world.site(), await world.upstreams(40, round_trip=0.01)
    site.handler = serve_page
    for upstream in upstreams[::5]:
        upstream.next_replies += [reply("200 OK", body=b"%-3200d" % n) for n in range(100)]
    gateway = await world.gateway(upstreams)
    await count_wrong(gateway, site, ONE, False, 300)
    await asyncio.sleep(1)
    assert await count_wrong(gateway, site, ONE, False, 100) <= 5


@pytest.mark.parametrize("status", [403, 502])
async def test_a_site_that_errors_at_random_costs_no_upstream(world, status):
    site, random = await world.site(), Random(1)

    async def sometimes(request):
        return web.Response(status=status) if random.random() < 0.2 else await serve_page(request)

    site.handler = sometimes
    gateway = await world.gateway(await world.upstreams(20, round_trip=0.005))
    await count_wrong(gateway, site, ONE, False, 600)
    assert set(await gateway.states()) == {"eligible"}
    assert (await gateway.api("/status")).json["blocks"] == 0
    assert len(site.hits) <= 601  # An upstream whose first two answers are 403 may allow only CONNECT.


@pytest.mark.parametrize(("mode", "tls"), [(Mode.OWN_PAGE, False), (Mode.OWN_CERTIFICATE, True)])
async def test_no_check_sends_a_request_to_a_target(world, mode, tls):
    gateway, site, _ = await pool_with(world, mode)
    await count_wrong(gateway, site, ONE, tls, 200)
    await asyncio.sleep(1)
    paths = Counter(path for _, path in site.hits)
    assert set(paths) <= {f"/{number}" for number in range(200)}
    assert set(paths.values()) == {1}


async def test_a_burst_from_cold_is_spread_over_the_exits(world):
    site, upstreams = await world.site(), await world.upstreams(50, round_trip=0.02)
    upstreams[0].round_trip = 0
    gateway = await world.gateway(upstreams)
    exits = Counter(await asyncio.gather(*(gateway.exit_for(site.url(tls=True)) for _ in range(500))))
    assert max(exits.values()) <= 50, exits.most_common(5)


@pytest.mark.parametrize("seconds", [1.5, 10])
async def test_a_page_that_is_slow_everywhere_is_fetched_at_most_twice(world, seconds):
    site = await world.site()
    gateway = await world.gateway(await world.upstreams(8), budget={"response": "2s"})
    for _ in range(30):
        await gateway.exit_for(site.url())
    await gateway.get(site.url(f"/sleep/{seconds}"))
    assert len(site.hits) - 30 <= 2
