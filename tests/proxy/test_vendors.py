"""Vendors' unstated limits, and the ways in which they word their own errors."""

import asyncio
import ssl
import time
from collections import Counter

import aiohttp
import pytest
import trustme

from gateway.demo.fleet import ConnectionCap, Mode, reply
from tests.kit import until

THREADS_EXHAUSTED = reply("407 THREADS_EXHAUSTED")
LOGIN = ("alice", "a-long-password")
CAP_REFUSALS = {
    "429": reply("429 Too Many Requests"),
    "407": THREADS_EXHAUSTED,
    "403": reply("403 Forbidden"),
    "503": reply("503 Unavailable"),
    "hang-up": b"",
}
MARKED = {
    "Oxylabs 500": reply("500 Internal Server Error", "X-Error-Description: Something went wrong"),
    "Oxylabs 429": reply("429 Too Many Requests", "X-Error-Description: Too many requests"),
    "Zyte 520": reply("520 Website Ban", "Zyte-Error-Type: /download/temporary-error"),
    "Zyte 521": reply("521 Internal Error", "Zyte-Error-Type: /download/internal-error"),
    "Bright Data": reply("502 Bad Gateway", "x-brd-error: No peer is available"),
    "Webshare": reply("502 Bad Gateway", "X-Webshare-Error-Reason: target_connect_unknown_error"),
    "DataImpulse": THREADS_EXHAUSTED,
    "Apify": reply("597 Auth Failed"),
    "hyphens": reply("502 Bad Gateway", "Proxy-Status: vendor; error=destination-unavailable"),
}


async def status_of(gateway, url):
    try:
        return (await gateway.get(url)).status
    except aiohttp.ClientError, OSError:
        return None


async def load(gateway, url, clients, each):
    async def client():
        return [await status_of(gateway, url) for _ in range(each)]

    results = await asyncio.gather(*(client() for _ in range(clients)))
    return Counter(status for statuses in results for status in statuses)


@pytest.mark.parametrize("endpoints", [1, 10])
@pytest.mark.parametrize("refusal", CAP_REFUSALS)
async def test_a_hidden_cap_is_learned(world, endpoints, refusal):
    site, cap = await world.site(), ConnectionCap(32, CAP_REFUSALS[refusal])
    gateway = await world.gateway(await world.upstreams(endpoints, cap=cap, login=LOGIN, round_trip=0.02))
    statuses = await load(gateway, site.url(tls=True), 30, 20)
    assert statuses[200] >= 597, statuses
    assert cap.refused <= 30


async def test_threads_exhausted_is_a_cap_and_requests_wait(world):
    site, cap = await world.site(), ConnectionCap(8, THREADS_EXHAUSTED)
    gateway = await world.gateway([await world.upstream(cap=cap, login=LOGIN, round_trip=0.01)])
    assert await load(gateway, site.url(tls=True), 20, 4) == {200: 80}
    assert cap.refused
    assert "proxy_auth" not in (await gateway.api("/status")).json["failures"]
    assert await gateway.states() == ["eligible"]


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("status", ["407 Proxy Authentication Required", "402 Payment Required"])
async def test_one_stray_refusal_does_not_shut_a_lone_endpoint(world, status, tls):
    site, upstream = await world.site(), await world.upstream(login=LOGIN)
    gateway, url = await world.gateway([upstream], standby=False), site.url(tls=tls)
    await gateway.exit_for(url)
    upstream.next_replies.append(reply(status, "Connection: close"))
    began = time.monotonic()
    await gateway.get(url)
    assert not upstream.next_replies

    async def serves():
        return await status_of(gateway, url) == 200

    await until(serves, 5)
    assert time.monotonic() - began < 5


async def test_a_lone_endpoint_gets_a_new_connection_for_each_plain_request(world):
    site, upstream = await world.site(), await world.upstream()
    gateway, exits = await world.gateway([upstream]), []
    for number in range(1, 11):
        upstream.exit = f"127.2.0.{number}"  # A connection that is used again keeps its old exit.
        exits.append(await gateway.exit_for(site.url()))
    assert len(set(exits)) == 10


@pytest.mark.parametrize("vendor", MARKED)
async def test_a_marked_error_on_plain_http_fails_over(world, vendor):
    site, upstream = await world.site(), await world.upstream(next_replies=[MARKED[vendor]] * 100)
    gateway = await world.gateway([upstream, await world.upstream(round_trip=0.02)])
    assert await load(gateway, site.url(), 4, 3) == {200: 12}
    assert upstream.asked


async def test_apifys_597_is_not_a_bad_password(world):
    site, upstream = await world.site(), await world.upstream(login=LOGIN, next_replies=[MARKED["Apify"]])
    gateway = await world.gateway([upstream])
    await gateway.exit_for(site.url(tls=True))
    assert "proxy_auth" not in (await gateway.api("/status")).json["failures"]


async def test_vercels_denial_is_a_block(world):
    site, gateway = await world.site(), await world.gateway(await world.upstreams(2))
    assert (await gateway.get(site.url("/status/403?x-vercel-mitigated=deny"))).status == 403
    assert (await gateway.api("/status")).json["blocks"] == 1


@pytest.mark.parametrize("endpoints", [1, 3])
@pytest.mark.parametrize(
    ("status", "query"), [(407, ""), (503, "?Proxy-Status=cdn;%20error=connection_timeout")]
)
async def test_a_targets_own_proxy_error_is_its_answer(world, endpoints, status, query):
    site, gateway = await world.site(), await world.gateway(await world.upstreams(endpoints, login=LOGIN))
    for _ in range(8):
        answer = await gateway.get(site.url(f"/status/{status}{query}"))
        assert (answer.status, answer.body) == (status, b"")
    assert set(await gateway.states()) == {"eligible"}
    await gateway.exit_for(site.url())


@pytest.mark.parametrize("is_named", [True, False])
async def test_an_entrys_ca_is_trusted_through_it(world, is_named):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("site.test").configure_cert(context)
    authority.cert_pem.write_to_path(world.folder / "vendor.pem")
    upstream = await world.upstream(Mode.OWN_CERTIFICATE, certificate=context)
    gateway = await world.process([(upstream, {"ca": "vendor.pem"} if is_named else {})])
    answer = await gateway.raw(
        b"GET https://site.test/ HTTP/1.1\r\nHost: site.test\r\nConnection: close\r\n\r\n"
    )
    assert answer.startswith(b"HTTP/1.1 200 " if is_named else b"HTTP/1.1 502 "), answer
