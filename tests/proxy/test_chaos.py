"""Everything at once, at seeded random: whatever the order of events, nothing is mixed up or left held."""

import asyncio
import os
import time
from contextlib import suppress
from random import Random

import aiohttp
import pytest
from aiohttp import web

from gateway.demo.fleet import BROKEN_MODES, Mode
from tests.kit import until

SECONDS = float(os.environ.get("ROTAGATE_TEST_CHAOS", 3))


@pytest.mark.parametrize("seed", range(3))
async def test_chaos(world, seed):
    random, site, posted = Random(seed), await world.site(), []
    upstreams = [
        await world.upstream(scheme=random.choice(["http", "socks5"]), login=("al", "pw"), round_trip=0.003)
        for _ in range(10)
    ]
    options = [{}, {}, {}, {"rotating": True}, {"max_connections": 3}, {"tier": 2, "pool": "dear"}]
    gateway = await world.gateway(
        [(upstream, random.choice(options)) for upstream in upstreams],
        budget={"connect": "300ms", "response": "300ms", "stall": "300ms", "deadline": "1s"},
        cooldown={"base": "100ms", "max": "400ms", "site_base": "200ms"},
        health={"interval": "1s", "url": site.url("/0")},
        sites={"other.test": {"min_interval": "10ms", "retry_blocked": True}},
    )
    users, end = [None, None, None, "session-a", "session-b,strict"], time.monotonic() + SECONDS

    async def page(request):
        if request.method == "POST":
            posted.append(request.path)
        return web.Response(status=429 if random.random() < 0.02 else 200, text=request.path * 2000)

    async def client():
        served = 0
        while time.monotonic() < end:
            path, method = f"/{random.getrandbits(64)}", random.choice(["GET", "GET", "POST"])
            url = site.url(path, random.choice(["site.test", "other.test"]), tls=random.random() < 0.5)
            with suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(random.choice([0.005, 0.02, 0.1, 2, 2, 2])):
                    reply = await gateway.request(method, url, user=random.choice(users))
                assert reply.status in (200, 400, 429, 502, 503, 504)
                assert reply.status != 200 or reply.body == path.encode() * 2000
                served += reply.status == 200
        return served

    async def operator():
        while time.monotonic() < end:
            await random.choice(upstreams).become(
                random.choice([*(mode for mode in Mode if mode not in BROKEN_MODES), *[Mode.GOOD] * 10])
            )
            id, action = (
                random.choice(list(gateway.pool.upstreams)),
                random.choice(["disable", *["enable"] * 4]),
            )
            await gateway.api(f"/upstreams/{id}/{action}", "POST")
            await gateway.api(
                "/reports", "POST", json={"site": "site.test", "session": random.choice("abcd")}
            )
            if (
                random.random() < 0.1
                and (lease := await gateway.api("/leases", "POST", json={"ttl": 0.4})).status == 201
            ):
                users[5:] = [f"lease-{lease.json['id']}"]
            if random.random() < 0.1:
                await gateway.api("/sessions/a", "DELETE")
            await asyncio.sleep(0.05)

    site.handler = page
    _, *served = await asyncio.gather(operator(), *(client() for _ in range(12)))
    assert sum(served) > 10
    assert len(posted) == len(set(posted))
    await gateway.quiet(15)
    engine = gateway.engine
    assert [u.load.late for u in engine.pool.upstreams.values()] == [0] * 10
    assert not any(session.active for session in engine.sessions.by_name.values())
    assert gateway.gateway.dialer.ahead.opening == gateway.gateway.proxy.queue.waiting == 0
    await until(lambda: not any(block.probe for block in engine.blocks.oldest_first.values()))
    await until(lambda: not engine.limits._on_site)
    await gateway.stop()
    await until(lambda: not any(upstream.open for upstream in upstreams))
