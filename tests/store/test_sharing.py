"""Several gateways on one PostgreSQL database act as one pool."""

import asyncio
import time
from datetime import datetime
from itertools import pairwise

import pytest

from gateway.demo.fleet import Mode
from gateway.store import presence, store
from tests.kit import until
from tests.store.steps import (
    LONG,
    becomes,
    call,
    cool,
    import_,
    lease,
    leases,
    pause,
    shows,
    status,
    switch,
    together,
)

SOON = 2  # A change reaches the other gateways within this many seconds.


async def test_cooldowns_and_recoveries_spread(world, shared):
    (bad, good), site = await world.upstreams(2), await world.site()
    one, other = await together(world, shared, [bad, good], cooldown=LONG, strategy="round_robin")
    await cool(one, bad, site)
    await becomes(lambda: other.state(bad), ("cooling", "connect_refused"), SOON)
    await switch(other, bad, "enable")
    await becomes(lambda: one.state(bad), ("eligible", None), SOON)


async def test_account_pauses_spread_and_lift(world, shared):
    upstreams, site = await world.upstreams(6, Mode.REJECTING, login=("alice", "x")), await world.site()
    one, other = await together(world, shared, upstreams)
    await pause(one, site)
    await shows(other, "paused_accounts", 1, SOON)
    for upstream in upstreams:
        await upstream.become(Mode.GOOD)

    async def answer():
        return (await other.get(site.url())).status

    await becomes(answer, 200, 20)
    await shows(one, "paused_accounts", 0, SOON)


async def test_blocks_spread(world, shared):
    site = await world.site()
    one, other = await together(world, shared, await world.upstreams(2))
    blocked = (await one.get(site.url("/status/429"))).upstream
    await shows(other, "blocks", 1, SOON)
    assert blocked not in {(await other.get(site.url())).upstream for _ in range(6)}


async def test_a_report_to_one_gateway_moves_the_session_on_another(world, shared):
    site = await world.site()
    one, other = await together(world, shared, await world.upstreams(3))
    before = await one.exit_for(site.url(), user="session-a")
    tunnel, _ = await one.tunnel(site.port, user="session-a")
    assert (await call(other, "/reports", json={"site": "site.test", "session": "a"}))["moved"]
    assert await asyncio.wait_for(tunnel.read(), SOON) == b""
    after = {await gateway.exit_for(site.url(), user="session-a") for gateway in (one, other)}
    assert len(after) == 1 and before not in after


async def test_a_report_closes_sessionless_tunnels_on_other_gateways(world, shared):
    site = await world.site()
    one, other = await together(world, shared, [await world.upstream()])
    (blocked, _), (spared, _) = await one.tunnel(site.port), await one.tunnel(site.port, "other.test")
    request = (await other.get(site.url())).headers["Rotagate-Request"]
    await call(other, "/reports", json={"request": request})
    assert await asyncio.wait_for(blocked.read(), SOON) == b""
    assert not spared.at_eof()


async def test_imports_disables_and_deletes_spread(world, shared):
    upstream = await world.upstream(login=("alice", "secret"))
    one, other = await together(world, shared, [])
    await import_(one, upstream)
    await becomes(other.states, ["eligible"], SOON)
    id = (await switch(other, upstream, "disable"))["id"]
    await becomes(one.states, ["disabled"], SOON)
    await call(other, f"/upstreams/{id}", "DELETE")
    await becomes(one.states, [], SOON)


async def test_the_daily_limit_is_shared(world, shared):
    site, upstreams = await world.site(), [(await world.upstream(), {"pool": "paid"})]
    gateways = await together(world, shared, upstreams, pools={"paid": {"daily_limit_gb": 1e-4}})
    for gateway in gateways:  # Neither reaches the limit alone.
        await gateway.request("POST", site.url("/echo"), data=bytes(30_000))
    await until(lambda: all(gateway.engine.spending.meter("paid").at_limit for gateway in gateways), SOON)
    assert [(await gateway.get(site.url())).status for gateway in gateways] == [503, 503]


async def test_one_gateway_runs_the_scheduled_checks_and_another_takes_over(world, shared, fast_sync):
    site, upstream = await world.site(), await world.upstream()
    health = {"url": site.url("/check"), "interval": "1h"}
    gateways = await together(world, shared, [upstream], 3, health=health)
    for checks, leader in enumerate(gateways[:2], 1):
        await until(lambda: leader.pool.upstreams[next(iter(leader.pool.upstreams))].score.checked_at > 0)  # noqa: B023
        await asyncio.sleep(1.2)  # This gives any other gateway time to start checks too.
        assert len(site.hits) == checks
        await leader.stop()


async def test_a_gateway_that_goes_silent_is_counted_out(world, shared, fast_sync, monkeypatch):
    monkeypatch.setattr(presence, "ABSENT_AFTER", 2.0)
    await (await world.gateway(state=shared.location)).stop()
    shared.sql("INSERT INTO gateways VALUES ('killed', 0, ?)", time.time() + 1)
    gateway = await world.gateway(state=shared.location)
    assert (gateway.engine.env.gateways, gateway.gateway.store.is_leader) == (2, False)
    await until(lambda: (gateway.engine.env.gateways, gateway.gateway.store.is_leader) == (1, True))


async def test_pacing_is_divided(world, shared, fast_sync):
    site, sites = await world.site(), {"site.test": {"min_interval": "100ms"}}
    one, _ = await together(world, shared, [await world.upstream()], sites=sites)
    await shows(one, "gateways", 2)
    await asyncio.gather(*(one.exit_for(site.url()) for _ in range(3)))
    starts = sorted(job.attempts[0].began for job in reversed(one.engine.stats.recent))
    assert [later - earlier > 0.199 for earlier, later in pairwise(starts)] == [True, True]


async def test_connection_limits_are_divided(world, shared, fast_sync):
    site, upstreams = await world.site(), [(await world.upstream(), {"max_connections": 4})]
    one, other = await together(world, shared, upstreams, standby=False)
    await shows(one, "gateways", 2)
    for _ in range(2):
        await one.tunnel(site.port)
    third = asyncio.create_task(one.tunnel(site.port))
    assert not (await asyncio.wait([third], timeout=0.3))[0]
    await other.stop()
    await asyncio.wait_for(third, 15)


# Leases and sessions


async def test_a_lease_works_at_once_on_another_gateway(world, shared, monkeypatch):
    monkeypatch.setattr(store, "SYNC_INTERVAL", 3600)  # Nothing may arrive in the background.
    site, upstream = await world.site(), await world.upstream()
    one, other = await together(world, shared, [upstream])
    id = (await lease(one))["id"]
    assert await other.exit_for(site.url(), user=f"lease-{id}") == upstream.exit
    await call(other, f"/leases/{id}/renew")
    await call(other, f"/leases/{id}", "DELETE")
    assert (await lease(one))["id"] != id


async def test_sessions_and_leases_keep_off_each_other_between_gateways(world, shared, monkeypatch):
    monkeypatch.setattr(store, "SYNC_INTERVAL", 3600)
    site = await world.site()
    one, other = await together(world, shared, await world.upstreams(4))
    leased = {(await lease(one))["upstream"] for _ in range(3)}
    assert (await other.get(site.url(), user="session-a")).upstream not in leased
    assert (await one.api("/leases", "POST")).status == 409


@pytest.mark.parametrize("days", [1, -1])
async def test_gateways_whose_clocks_disagree_agree_on_leases(world, shared, clock, days):
    upstreams = [await world.upstream()]
    clock.shift(days)
    skewed = await world.process(upstreams, state=shared.location, env=clock.env)
    true = await world.gateway(upstreams, state=shared.location)
    for holder, rival in ((skewed, true), (true, skewed)):
        id = (await lease(holder, ttl=100))["id"]
        assert (await rival.api("/leases", "POST")).status == 409
        for gateway in (holder, rival):
            ends = datetime.fromisoformat((await leases(gateway))[id]["expires_at"]).timestamp()
            assert 80 < ends - time.time() < 105
        await call(rival, f"/leases/{id}/renew", json={"ttl": "200ms"})
        for gateway in (holder, rival):
            await becomes(lambda gateway=gateway: leases(gateway), {})


async def test_first_requests_that_arrive_together_agree(world, shared):
    site = await world.site()
    gateways = await together(world, shared, await world.upstreams(8), 3)

    async def exits(name):
        urls = site.url(), site.url(host="other.test", tls=True)
        asks = (gateway.exit_for(url, user=f"session-{name}") for gateway in gateways for url in urls)
        return set(await asyncio.gather(*asks))

    assert [len(seen) for seen in await asyncio.gather(*map(exits, range(20)))] == [1] * 20


async def test_gateways_can_start_together_on_an_empty_database(world, shared):
    upstreams = [await world.upstream(login=("alice", "secret"))]
    gateways = await asyncio.gather(*(world.gateway(upstreams, state=shared.location) for _ in range(5)))
    assert len({(await gateway.upstreams())[0]["id"] for gateway in gateways}) == 1
    assert shared.count("rotagate") == 1
    assert [gateway.gateway.store.is_leader for gateway in gateways].count(True) == 1
    assert max([(await status(gateway))["gateways"] for gateway in gateways]) == 5


async def test_catching_up_does_not_read_every_session(world, shared, monkeypatch):
    monkeypatch.setattr("gateway.store.store.prune", lambda *_: asyncio.sleep(0))  # That does read them all.
    site, gateway = await world.site(), await world.gateway([await world.upstream()], state=shared.location)
    for name in range(30):
        await gateway.exit_for(site.url(), user=f"session-{name}")
    await gateway.stop()
    reads = "SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'pins' AND n_tup_ins = 30"
    assert await until(lambda: shared.sql(reads)) == [(0,)]
