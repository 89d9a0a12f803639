"""Waiting for a busy upstream, with clients that may not wait."""

import asyncio
from contextlib import suppress

import pytest

from tests.kit import client_tls, until


@pytest.mark.parametrize("tls", [False, True])
async def test_an_overloaded_paced_site_still_delivers(world, tls):
    site, upstreams = await world.site(), await world.upstreams(2, round_trip=0.02)
    gateway = await world.gateway(upstreams, sites={"site.test": {"min_interval": "200ms"}})

    async def is_delivered(after):
        await asyncio.sleep(after)
        with suppress(TimeoutError):
            async with asyncio.timeout(1.5):
                return (await gateway.get(site.url("/sleep/0.2", tls=tls))).status == 200
        return False

    # The site allows 10 a second, and is offered 30. The queue is full after two seconds.
    delivered = await asyncio.gather(*(is_delivered(number / 30) for number in range(150)))
    assert sum(delivered[60:]) > 0.6 * 30


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("leave", ["close", "abort"])
async def test_nothing_is_sent_for_a_client_that_has_left(world, method, leave):
    site, release = await world.site(), asyncio.Event()

    async def hold(request):
        await release.wait()

    site.handler = hold
    gateway = await world.gateway([(await world.upstream(), {"max_connections": 1})])
    first = asyncio.create_task(gateway.exit_for(site.url("/first")))
    await until(lambda: site.hits)
    body = "Content-Length: 2\r\n\r\nhi" if method == "POST" else "\r\n"
    _, writer = await gateway.open(f"{method} {site.url('/left')} HTTP/1.1\r\nHost: x\r\n{body}".encode())
    await asyncio.sleep(0.1)
    getattr(writer.transport, leave)()
    await asyncio.sleep(0.02)
    release.set()
    await first
    await gateway.exit_for(site.url("/last"))
    assert [path for _, path in site.hits] == ["/first", "/last"]


@pytest.mark.parametrize("after_handshake", [False, True])
async def test_unused_tunnels_give_way_to_work(world, after_handshake):
    site = await world.site()
    gateway = await world.gateway([(await world.upstream(), {"max_connections": 2})])
    for _, writer in [await gateway.tunnel(site.tls_port) for _ in range(2)]:
        if after_handshake:
            await writer.start_tls(client_tls(), server_hostname="site.test")
    async with asyncio.timeout(6):
        await gateway.exit_for(site.url(tls=True))


async def test_a_tunnel_that_gave_way_works_later(world):
    site = await world.site()
    gateway = await world.gateway([(await world.upstream(), {"max_connections": 1})])
    reader, writer = await gateway.tunnel(site.tls_port)
    async with asyncio.timeout(8):
        await gateway.exit_for(site.url(tls=True))
        await writer.start_tls(client_tls(), server_hostname="site.test")
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        assert b" 200 " in await reader.readline()


async def test_a_client_whose_tunnel_gave_way_does_not_wait_for_ever_for_a_greeting(world):
    site, upstream = await world.site(), await world.upstream()
    gateway = await world.gateway([(upstream, {"max_connections": 1})], budget={"stall": "300ms"})
    reader, _ = await gateway.tunnel(site.port)
    async with asyncio.timeout(8):
        await gateway.exit_for(site.url())
        assert await reader.read() == b""
