"""A learned pace is stored for the next start."""

import json
import signal

import pytest

from tests.kit import until
from tests.store.steps import learn_pace, pace_of, restarted, together


def stored_gap(state):
    rows = state.sql("SELECT body FROM facts WHERE kind = 'pace'")
    return rows and rows[0][0] and json.loads(rows[0][0])["gap"]


@pytest.mark.parametrize("sites", [{}, {"site.test": {}}], ids=["any site", "an entry"])
async def test_a_pace_survives_kill_9(world, state, sites):
    site = await world.site()
    gateway = await world.process([await world.upstream()], state=state.location, sites=sites)
    learned = await learn_pace(gateway, site)
    await until(lambda: stored_gap(state))
    await gateway.stop(signal.SIGKILL)
    gateway = await world.gateway(config=gateway.config)
    assert await pace_of(gateway) == pytest.approx(learned, rel=0.1)


async def test_a_stop_stores_what_pages_have_taken_off_a_pace(world, state):
    site, gateway = await world.site(), await world.gateway([await world.upstream()], state=state.location)
    await learn_pace(gateway, site)
    slowed = await until(lambda: stored_gap(state))
    await gateway.exit_for(site.url(), user="session-paced")
    await gateway.stop()
    assert stored_gap(state) == gateway.engine.sites.of("site.test").pace.gap < slowed


@pytest.mark.parametrize(("hours", "left"), [(0.5, 4), (-24, 8), (24, 0)])
async def test_a_stored_pace_shortens_with_its_age(world, state, hours, left):
    gateway = await world.gateway([await world.upstream()], state=state.location)
    await learn_pace(gateway, await world.site())
    await gateway.stop()
    [(body,)] = state.sql("SELECT body FROM facts WHERE kind = 'pace'")
    aged = {"gap": 8, "at": json.loads(body)["at"] - 3600 * hours}
    state.sql("UPDATE facts SET body = ? WHERE kind = 'pace'", json.dumps(aged))
    assert (await pace_of(await restarted(world, gateway)) or 0) == pytest.approx(left, rel=0.05)


async def test_a_pace_that_one_url_caused_is_not_kept(world, state):
    site = await world.site()
    gateway = await world.gateway(await world.upstreams(3), state=state.location, strategy="round_robin")
    for _ in range(3):
        await gateway.exit_for(site.url())
    await learn_pace(gateway, site)
    await until(lambda: stored_gap(state))
    for path in "/status/429", "/status/429", "/", "/", "/":
        await gateway.get(site.url(path))
    assert await pace_of(gateway) is None
    assert await pace_of(await restarted(world, gateway)) is None


async def test_a_running_gateway_keeps_its_own_pace(world, shared):
    upstreams, site = [await world.upstream()], await world.site()
    one, other = await together(world, shared, upstreams)
    own = await learn_pace(other, site)
    await other.gateway.store.flush()
    await learn_pace(one, site)
    one.engine.sites.of("site.test").pace.gap = 9.0
    await one.stop()
    await other.gateway.store.catch_up()
    assert (stored_gap(shared), await pace_of(other)) == (9.0, own)


async def test_a_gateway_that_never_used_a_pace_does_not_store_it_again(world, shared):
    upstreams = [await world.upstream()]
    busy = await world.gateway(upstreams, state=shared.location)
    await learn_pace(busy, await world.site())
    await until(lambda: stored_gap(shared))
    idle = await world.gateway(upstreams, state=shared.location)
    assert await pace_of(idle)
    busy.engine.sites.of("site.test").pace.gap = 9.0
    await busy.stop()
    await idle.stop()
    assert stored_gap(shared) == 9.0
