"""Warm connections, standbys through an endpoint, and POSTs on connections that were open already."""

import asyncio
from itertools import count

import pytest

from gateway.demo.fleet import ConnectionCap, FakeUpstream, Mode, reply
from tests.kit import server_tls, until
from tests.proxy.decrypted import Scraper, intercepting

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
_hosts = count()


async def crawl(gateway, site, pages=12, tls=True):
    """Each page is on a new host, so no standby can help. Returns the figures of attempts."""
    for _ in range(pages):
        await gateway.exit_for(site.url(host=f"{next(_hosts)}.site.test", tls=tls))
    await until(lambda: not gateway.gateway.dialer.ahead.opening)
    return (await gateway.api("/status")).json["attempts"]


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
async def test_a_busy_upstream_has_warm_connections_that_close_when_it_goes_quiet(world, scheme):
    site, secure = await world.site(), server_tls() if scheme == "https" else None
    upstream = await world.upstream(scheme=scheme, tls=secure, login=("al", "secret1"), round_trip=0.01)
    attempts = await crawl(await world.gateway([upstream]), site)
    assert (attempts["warm_connections_used"] > 6, attempts["total"]) == (True, 12)
    assert len(upstream.asked) == 12
    assert upstream.open
    await until(lambda: not upstream.open, 5)


async def test_a_warm_socks_connection_has_been_greeted_and_has_seen_no_login(world):
    heard = []

    async def socks(reader, writer):
        heard.append(greeting := [await reader.readexactly(4)])
        await asyncio.sleep(0.01)
        writer.write(b"\5\2")
        for answer in (b"\1\0", b"\5\0\0\1" + bytes(6), OK):
            greeting.append(await reader.readexactly(1) + await reader.read(1024))
            await asyncio.sleep(0.01)
            writer.write(answer)

    gateway = await world.gateway([f"socks5://al:secret1@127.0.0.1:{await world.script(socks)}"])
    for _ in range(6):
        assert (await gateway.get("http://site.test/")).body == b"ok"
    await until(lambda: [b"\5\2\0\2"] in heard)
    assert sorted(set(map(len, heard))) == [1, 4]


@pytest.mark.parametrize("last_words", [b"", reply("408 Request Timeout")])
async def test_a_warm_connection_that_was_closed_costs_no_attempt_and_no_blame(world, last_words):
    site, upstream = await world.site(), await world.upstream(round_trip=0.01)
    gateway = await world.gateway([upstream], budget={"attempts": 1})
    before = await crawl(gateway, site)
    upstream.next_replies.append(last_words)  # It ends the next request as if it had just timed out.
    after = await crawl(gateway, site, 1)
    assert after["warm_connections_used"] > before["warm_connections_used"]
    assert (await gateway.api("/status")).json["failures"] == {}


async def test_an_upstream_that_hangs_up_on_everything_is_asked_only_once_more(world):
    site, upstream = await world.site(), await world.upstream(round_trip=0.01)
    gateway = await world.gateway([upstream], budget={"attempts": 1})
    await crawl(gateway, site)
    await upstream.become(Mode.HANGING_UP)
    assert (await gateway.get(site.url(tls=True))).status == 502
    assert len(upstream.asked[12:]) == 2


async def test_warm_connections_leave_room_under_a_limit(world):
    site, upstream = await world.site(), await world.upstream(round_trip=0.01)
    gateway, most = await world.gateway([(upstream, {"max_connections": 6})]), []

    async def watch(request):
        most.append(len(upstream.open))

    site.handler = watch
    assert (await crawl(gateway, site))["warm_connections"]
    await asyncio.gather(*(crawl(gateway, site, 3) for _ in range(8)))
    assert max(most) == 6


async def test_what_is_opened_ahead_through_a_priced_upstream_is_counted_and_reaches_no_site(world):
    site, upstream = await world.site(), await world.upstream(round_trip=0.01)
    gateway = await world.gateway([upstream], pools={"default": {"price_per_gb": 1}})
    for _ in range(4):
        await asyncio.gather(*(gateway.exit_for(site.url(tls=True)) for _ in range(8)))
    attempts = (await gateway.api("/status")).json["attempts"]
    assert attempts["standbys_used"]
    assert attempts["priced_ahead"] == attempts["standbys"] + attempts["warm_connections"]
    assert len(site.hits) == 32


async def test_standbys_through_an_endpoint_have_an_exit_each_and_the_slow_ones_are_not_used(world):
    site, numbers, slow = await world.site(), count(1), set()

    def new_exit():
        exit = FakeUpstream(
            exit=f"127.3.{(number := next(numbers)) // 250}.{number % 250 + 1}", round_trip=0.02
        )
        if number > 60 and number % 5 == 0:
            slow.add(exit.exit)
            exit.round_trip = 0.13
        return exit

    gateway = await world.gateway([await world.upstream(new_exit=new_exit)])

    async def client():
        return [await gateway.exit_for(site.url(tls=True)) for _ in range(25)]

    exits = [exit for some in await asyncio.gather(*(client() for _ in range(6))) for exit in some]
    assert len(set(exits)) == 150
    assert gateway.engine.standby.used > 100
    assert len(slow & set(exits)) < len(slow) / 4


@pytest.mark.parametrize(("clients", "rest", "status"), [(2, 0.055, 200), (12, 0.055, 502), (12, 0.2, 200)])
async def test_plain_posts_take_only_connections_just_used_at_a_busy_upstream_and_are_sent_once(
    world, clients, rest, status
):
    heard = []

    async def upstream(reader, writer):
        for number in count():
            heard.append(await reader.readuntil(b"\r\n\r\n"))
            if number and b"/close" in heard[-1]:
                return
            await asyncio.sleep(0.05)
            writer.write(OK)

    async def post(path):
        return (await gateway.request("POST", f"http://site.test/{path}")).status

    ports = [await world.script(upstream) for _ in range(2)]
    gateway = await world.gateway(ports, strategy="round_robin", standby=False)
    assert set(await asyncio.gather(*(post("") for _ in range(clients)))) == {200}
    await asyncio.sleep(rest)
    assert (await post("close"), len(heard)) == (status, clients + 1)


async def test_posts_do_not_fail_on_an_upstream_that_closes_after_each_without_saying_so(world):
    async def upstream(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(0.01)
        writer.write(OK)
        await asyncio.sleep(0.02)

    gateway = await world.gateway([await world.script(upstream) for _ in range(2)], strategy="round_robin")

    async def client():
        return {(await gateway.request("POST", "http://site.test/")).status for _ in range(20)}

    assert await asyncio.gather(*(client() for _ in range(12))) == [{200}] * 12


async def test_a_post_takes_no_standby(world):
    site, upstream = await world.site(), await world.upstream(round_trip=0.01)
    gateway = await intercepting(world, [upstream])
    scraper, standby = Scraper(world, gateway), gateway.engine.standby
    await scraper.exits(site.url(tls=True), 12)
    await asyncio.sleep(0.1)
    before = standby.used
    assert (await scraper.request("POST", site.url(tls=True))).status == 200
    assert 0 < before == standby.used


async def test_plain_requests_have_nothing_opened_ahead(world):
    site, upstream = await world.site(), await world.upstream(round_trip=0.01)
    assert (await crawl(await world.gateway([upstream]), site, tls=False))["warm_connections"] == 0


async def test_a_408_on_a_kept_connection_is_not_the_sites_answer(world):
    site, upstreams = await world.site(), [await world.upstream() for _ in range(2)]
    gateway = await world.gateway(upstreams, strategy="round_robin")
    await crawl(gateway, site, 2, tls=False)
    for upstream in upstreams:
        upstream.next_replies.append(reply("408 Request Timeout"))
    assert (await gateway.get(site.url())).status == 200


async def test_no_request_fails_because_standbys_fill_a_cap_that_is_told_by_a_502(world):
    site, cap = await world.site(), ConnectionCap(14, reply("502 Bad Gateway"))
    upstreams = [await world.upstream(cap=cap, login=("al", "secret1"), round_trip=0.02) for _ in range(8)]
    gateway = await world.gateway(upstreams, strategy="random")

    async def client():
        return {(await gateway.get(site.url(tls=True))).status for _ in range(20)}

    assert await asyncio.gather(*(client() for _ in range(10))) == [{200}] * 10
    assert cap.refused


@pytest.mark.parametrize("status", ["429 Too Many Requests", "503 Service Unavailable"])
async def test_a_tunnel_tells_an_unmarked_cap_from_the_sites_answer_on_plain_http(world, status):
    site, cap = await world.site(), ConnectionCap(10, reply(status))
    upstreams = [await world.upstream(cap=cap, login=("al", "secret1")) for _ in range(8)]
    gateway = await world.gateway(upstreams, strategy="round_robin")
    await gateway.get(site.url())

    async def slowly(request):
        await asyncio.sleep(0.3)

    site.handler = slowly
    replies = await asyncio.gather(*(gateway.get(site.url()) for _ in range(16)))
    assert ({answer.status for answer in replies}, len(site.hits)) == ({200}, 17)
    assert (await gateway.view(upstreams[0]))["connection_cap"]
