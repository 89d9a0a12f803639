"""A session moves when its upstream is at fault, and stays when the site is."""

import asyncio
import time
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from gateway.demo.fleet import Mode
from tests.kit import until


async def try_exit(gateway, url, user, method="GET", patience=5):
    with suppress(aiohttp.ClientError, OSError):
        async with asyncio.timeout(patience):
            answer = await gateway.request(method, url, user=user, data=b"x" if method == "POST" else None)
        return answer.json["ip"] if answer.status == 200 else None
    return None


@pytest.mark.parametrize("outage", ["refused", "refused with TLS", "503"])
async def test_a_site_that_is_down_for_a_while_moves_few_sessions(world, outage):
    site, upstreams = await world.site(), await world.upstreams(20)
    gateway, url = await world.gateway(upstreams), site.url(tls="TLS" in outage)
    users = [f"session-{number}" for number in range(100)]
    before = [await gateway.exit_for(url, user=user) for user in users]

    async def unavailable(request):
        return web.Response(status=503)

    def set_down(is_down):
        site.handler = unavailable if is_down else None
        for upstream in upstreams:
            upstream.refuses = {"site.test"} if is_down and outage != "503" else set()

    async def keep_asking(number):
        await asyncio.sleep(number / 200)
        while time.monotonic() < end:
            await try_exit(gateway, url, users[number])
            await asyncio.sleep(0.5)

    set_down(True)
    end = time.monotonic() + 4
    asyncio.get_running_loop().call_later(3, set_down, False)
    await asyncio.gather(*map(keep_asking, range(100)))
    after = [await gateway.exit_for(url, user=user) for user in users]
    assert sum(old != new for old, new in zip(before, after, strict=True)) <= 5


@pytest.mark.parametrize(
    ("mode", "method", "tls"),
    [
        (Mode.SILENT, "GET", False),
        (Mode.EMPTY_TUNNEL, "GET", True),
        (Mode.NO_EXIT, "POST", False),
        (Mode.HANGING_UP, "POST", False),
        (Mode.BARE_502, "POST", False),
        (Mode.BARE_403, "GET", False),
        (Mode.BARE_403, "GET", True),
        (Mode.CUTTING, "GET", True),
        (Mode.TRICKLING, "GET", True),
    ],
)
async def test_a_session_leaves_a_broken_upstream(world, mode, method, tls):
    site, upstreams = await world.site(), {upstream.exit: upstream for upstream in await world.upstreams(6)}
    gateway, url = await world.gateway(upstreams.values()), site.url(tls=tls)
    old = await gateway.exit_for(url, user="session-a")
    upstreams[old].mode = mode
    for _ in range(4 if mode in (Mode.SILENT, Mode.EMPTY_TUNNEL) else 10):
        if new := await try_exit(gateway, url, "session-a", method, patience=2.5):
            break
        await asyncio.sleep(0.5)
    assert new not in (None, old)


async def test_a_strict_session_is_not_failed_by_anothers_block(world):
    site, gateway = await world.site(), await world.gateway(await world.upstreams(2))
    exit = await gateway.exit_for(site.url(), user="session-a,strict")

    async def refuse_others(request):
        challenge = web.Response(status=403, headers={"cf-mitigated": "challenge"})
        return challenge if (request.remote, request.path) == (exit, "/other") else None

    async def is_blocked():
        return (await gateway.get(site.url("/other"))).status == 403

    site.handler = refuse_others
    await until(is_blocked)
    assert (await gateway.api("/status")).json["blocks"] == 1
    assert await gateway.exit_for(site.url(), user="session-a,strict") == exit


async def test_a_lease_is_given_on_an_upstream_known_to_be_alive(world):
    site, dead, alive = await world.site(), await world.upstreams(3, Mode.DOWN), await world.upstream()
    untried = await world.upstreams(10, Mode.DOWN)
    gateway = await world.gateway([*dead, alive])
    await gateway.exit_for(site.url())
    world.write_config([*dead, *untried, alive], gateway.config)

    async def has_reloaded():
        return len(await gateway.upstreams()) == 14

    await until(has_reloaded)
    for _ in range(5):
        lease = (await gateway.api("/leases", "POST")).json
        assert await gateway.exit_for(site.url(), user=f"lease-{lease['id']}") == alive.exit
        await gateway.api(f"/leases/{lease['id']}", "DELETE")


@pytest.mark.parametrize("is_the_sites", [False, True])
async def test_a_session_leaves_a_priced_upstream_only_if_its_403_is_its_own(world, is_the_sites):
    site, upstreams = await world.site(), {upstream.exit: upstream for upstream in await world.upstreams(3)}
    gateway = await world.gateway(upstreams.values(), pools={"default": {"price_per_gb": 1}})
    old = await gateway.exit_for(site.url(), user="session-a")
    upstreams[old].mode = Mode.GOOD if is_the_sites else Mode.BARE_403
    for _ in range(9):
        await gateway.get(site.url("/status/403" if is_the_sites else "/"), user="session-a")
        await asyncio.sleep(0.55)
    assert (await gateway.exit_for(site.url(), user="session-a") == old) == is_the_sites
    assert sum(address != old for address, path in site.hits if path != "/") <= 1
