"""What both kinds of state keep across a restart."""

import asyncio
import json
import signal
import time

import pytest

from gateway.demo.fleet import Mode
from gateway.store import pruning, store
from tests.kit import until
from tests.store.steps import (
    LONG,
    becomes,
    busy_state,
    call,
    cool,
    lease,
    leases,
    pause,
    restarted,
    status,
    switch,
)

DAY = 86400
TIMES = {"facts": "expires", "pins": "expires", "leases": "expires", "transitions": "at"}


async def test_a_cooldown_and_its_reason_survive_kill_9(world, state):
    (bad, good), site = await world.upstreams(2), await world.site()
    gateway = await world.process([bad, good], state=state.location, cooldown=LONG, strategy="round_robin")
    await cool(gateway, bad, site)
    before = await gateway.view(bad)
    await until(lambda: state.count("facts WHERE kind = 'health'"))
    await gateway.stop(signal.SIGKILL)

    gateway = await world.process(config=gateway.config)
    after = await gateway.view(bad)
    same = ("id", "state", "reason", "stage", "detail")
    assert [after[key] for key in same] == [before[key] for key in same]
    assert 200 < after["seconds_left"] <= before["seconds_left"]
    assert [(t["from"], t["to"], t["reason"]) for t in after["transitions"]] == [
        ("eligible", "cooling", "connect_refused")
    ]


async def test_stored_waits_are_clamped(world, state):
    upstreams, site = await world.upstreams(2), await world.site()
    gateway = await world.gateway(upstreams, state=state.location, cooldown=LONG, strategy="round_robin")
    await cool(gateway, upstreams[0], site)
    await gateway.get(site.url("/status/429?Retry-After=300"))
    held = await lease(gateway, ttl=60)
    await gateway.stop()
    state.sql("UPDATE leases SET expires = expires + ?", 365 * DAY)

    shorter = {"base": "1s", "max": "20s", "site_base": "1s", "site_max": "30s"}
    gateway = await world.gateway(upstreams, state=state.location, cooldown=shorter)
    assert 0 < (await gateway.view(upstreams[0]))["seconds_left"] <= 20
    assert 0 < (await gateway.view(upstreams[1]))["blocks"][0]["seconds_left"] <= 30
    assert 0 < gateway.engine.leases.by_id[held["id"]].until - time.monotonic() <= 60.1


async def test_a_disable_lasts_until_enable(world, state):
    upstream = await world.upstream()
    gateway = await world.gateway([upstream], state=state.location)
    await switch(gateway, upstream, "disable")
    gateway = await restarted(world, gateway)
    assert await gateway.state(upstream) == ("disabled", "operator")
    await switch(gateway, upstream, "enable")
    gateway = await restarted(world, gateway)
    assert await gateway.state(upstream) == ("eligible", None)
    assert [t["to"] for t in (await gateway.view(upstream))["transitions"]] == ["eligible", "disabled"]


@pytest.mark.parametrize("corrected", ["running", "stopped", "after a spell unlisted"])
async def test_a_disable_survives_a_corrected_password(world, state, corrected):
    upstream, other = await world.upstream(login=("alice", "old")), await world.upstream()
    gateway = await world.gateway([upstream], state=state.location)
    old_id = (await switch(gateway, upstream, "disable"))["id"]
    upstream.login = ("alice", "new")
    if corrected == "running":
        world.write_config([upstream], gateway.config, state=state.location)
        gateway.gateway.sources.reload()
        await until(lambda: old_id not in gateway.pool.upstreams)
    elif corrected != "stopped":
        gateway = await restarted(world, gateway, [other], state=state.location)
    for _ in range(2):
        gateway = await restarted(world, gateway, [upstream], state=state.location)
        assert await gateway.state(upstream) == ("disabled", "operator")
    await switch(gateway, upstream, "enable")
    upstream.login = ("alice", "newer")
    gateway = await restarted(world, gateway, [upstream], state=state.location)
    assert await gateway.state(upstream) == ("eligible", None)


async def test_an_upstream_that_left_the_list_keeps_its_record(world, state):
    (upstream, other), site = await world.upstreams(2), await world.site()
    gateway = await world.gateway([upstream], state=state.location, cooldown=LONG)
    await gateway.exit_for(site.url())
    await cool(gateway, upstream, site)
    gateway = await restarted(world, gateway, [other], state=state.location, cooldown=LONG)
    gateway = await restarted(world, gateway, [upstream], state=state.location, cooldown=LONG)
    view = await gateway.view(upstream)
    assert (view["state"], view["proven"], view["successes"]) == ("cooling", True, 1)


async def test_a_block_survives(world, state):
    upstreams, site = await world.upstreams(2), await world.site()
    gateway = await world.gateway(upstreams, state=state.location)
    blocked = (await gateway.get(site.url("/status/429"))).upstream
    gateway = await restarted(world, gateway)
    [block] = (await call(gateway, "/blocks", "GET"))["blocks"]
    assert (block["upstream"], block["site"], block["reason"]) == (blocked, "site.test", "target_blocked")
    assert blocked not in {(await gateway.get(site.url())).upstream for _ in range(6)}


async def test_an_account_pause_survives(world, state):
    upstreams, site = await world.upstreams(6, Mode.REJECTING, login=("alice", "wrong")), await world.site()
    gateway = await world.gateway(upstreams, state=state.location)
    await pause(gateway, site)
    gateway = await restarted(world, gateway)
    assert (await status(gateway))["paused_accounts"] == 1
    assert {(u["state"], u["reason"]) for u in await gateway.upstreams()} == {("cooling", "proxy_auth")}


async def test_sessions_keep_their_upstreams(world, state):
    upstreams, site = await world.upstreams(5), await world.site()

    async def exits(names):
        return {name: await gateway.exit_for(site.url(), user=f"session-{name}") for name in names}

    gateway, names = await world.gateway(upstreams, state=state.location), [*"abcdefghi", "o'clock"]
    before = await exits(names)
    gateway = await restarted(world, gateway)
    assert await exits(reversed(names)) == before


async def test_imports_survive_until_deleted(world, state):
    kept, deleted = await world.upstreams(2, login=("alice", "p@ss wörd"))
    site, gateway = await world.site(), await world.gateway(state=state.location)
    await call(gateway, "/upstreams/bulk?pool=dc&tier=2&country=de", data=f"{kept.url}\n{deleted.url}")
    await call(gateway, f"/upstreams/{(await gateway.view(deleted))['id']}", "DELETE")
    gateway = await restarted(world, gateway)
    [view] = await gateway.upstreams()
    assert (view["imported"], view["pool"], view["tier"], view["country"]) == (True, "dc", 2, "de")
    assert await gateway.exit_for(site.url()) == kept.exit


async def test_a_long_import_is_kept_whole(world, state):
    gateway, down = await world.gateway(state=state.location), await world.upstream(Mode.DOWN)
    lines = (f"http://user{n}:x@127.0.0.1:{down.port}" for n in range(4500))
    await call(gateway, "/upstreams/bulk", data="\n".join(lines))
    assert len((await restarted(world, gateway)).pool.upstreams) == 4500


async def test_the_daily_limit_survives(world, state):
    site, pools = await world.site(), {"paid": {"daily_limit_gb": 1e-4}}
    upstreams = [(await world.upstream(), {"pool": "paid"})]
    gateway = await world.gateway(upstreams, state=state.location, pools=pools)
    for _ in range(2):  # Neither run reaches the limit alone.
        assert not (await status(gateway))["pools"][0]["at_limit"]
        await gateway.request("POST", site.url("/echo"), data=bytes(30_000))
        await gateway.quiet()
        gateway = await restarted(world, gateway)
    assert 100_000 <= (await status(gateway))["pools"][0]["bytes_today"] < 130_000
    assert (await gateway.get(site.url())).status == 503


async def test_only_imported_passwords_are_stored(world, state):
    await busy_state(world, state)
    text = repr(state.tables())
    assert "imported-secret" in text
    assert "listed-secret" not in text


async def test_every_stored_time_is_utc(world, state):
    await busy_state(world, state)
    times = [row[0] for table, column in TIMES.items() for row in state.sql(f"SELECT {column} FROM {table}")]
    bodies = [json.loads(body) for (body,) in state.sql("SELECT body FROM facts WHERE body IS NOT NULL")]
    times += [body[key] for body in bodies for key in ("since", "until") if key in body]
    assert len(times) > 15
    assert all(-120 < at - time.time() <= 7 * DAY for at in times if at is not None)


async def test_what_is_learned_expires_and_what_an_operator_set_does_not(
    world, state, fast_sync, monkeypatch
):
    monkeypatch.setattr(store, "PRUNE_EVERY", 5)
    gateway = await busy_state(world, state)
    state.sql("INSERT INTO facts VALUES ('record', 'unlisted', '{}', ?, 'w', 1)", time.time())
    listed_records = state.count("facts WHERE kind = 'record'") - 1
    for table, column in TIMES.items():
        state.sql(f"UPDATE {table} SET {column} = {column} - ?", 40 * DAY)
    state.sql("UPDATE usage SET day = day - 40")

    gateway = await world.gateway(config=gateway.config)
    await until(lambda: not state.count("pins"), 30)
    assert [state.count(table) for table in ("leases", "transitions", "usage")] == [0, 0, 0]
    assert dict(state.sql("SELECT kind, COUNT(*) FROM facts GROUP BY kind")) == {
        "hold": 1, "import": 1, "health": 1, "record": listed_records,
    }  # fmt: skip


async def test_caps_drop_the_oldest(world, state, monkeypatch):
    for cap in ("MAX_TRANSITIONS", "MAX_SESSIONS", "MAX_BLOCKS", "MAX_UNLISTED"):
        monkeypatch.setattr(pruning, cap, 3)
    gateway, soon = await world.gateway(state=state.location), time.time() + 600
    for n in range(5):
        state.sql("INSERT INTO transitions VALUES (?, ?, 'a', 'b', NULL, NULL, NULL)", str(n), soon + n)
        state.sql("INSERT INTO pins VALUES (?, 'u', 'e', 1, NULL, 0, ?, 0, '')", str(n), soon + n)
        for kind in ("block", "record"):
            state.sql("INSERT INTO facts VALUES (?, ?, NULL, ?, 'w', 0)", kind, str(n), soon + n)
    await pruning.prune(gateway.gateway._database, gateway.engine)
    for rows in (
        "upstream FROM transitions",
        "name FROM pins",
        "key FROM facts WHERE kind = 'block'",
        "key FROM facts WHERE kind = 'record'",
    ):
        assert sorted(state.sql(f"SELECT {rows}")) == [("2",), ("3",), ("4",)]


# Leases


async def test_a_lease_survives_and_can_be_renewed_and_released(world, state):
    upstream, site = await world.upstream(), await world.site()
    gateway = await world.gateway([upstream], state=state.location)
    id = (await lease(gateway, holder="crawler", ttl=100))["id"]
    gateway = await restarted(world, gateway)
    assert await gateway.exit_for(site.url(), user=f"lease-{id}") == upstream.exit
    assert (await call(gateway, f"/leases/{id}/renew"))["ttl"] == 100
    await call(gateway, f"/leases/{id}/renew", json={"ttl": 200})
    gateway = await restarted(world, gateway)
    assert [(held["holder"], held["ttl"]) for held in (await leases(gateway)).values()] == [("crawler", 200)]
    await call(gateway, f"/leases/{id}", "DELETE")
    gateway = await restarted(world, gateway)
    assert (await gateway.api(f"/leases/{id}", "DELETE")).status == 404
    assert (await lease(gateway))["id"] != id


async def test_a_rush_for_leases_gets_each_upstream_once(world, state):
    upstreams = await world.upstreams(70)  # This is more than one batch of candidates.
    gateways = [await world.gateway(upstreams, state=state.location) for _ in range(1 + 2 * state.shared)]
    replies = await asyncio.gather(*(gateways[n % len(gateways)].api("/leases", "POST") for n in range(90)))
    granted = [reply.json["upstream"] for reply in replies if reply.status == 201]
    assert len(granted) == len(set(granted)) == 70
    assert {reply.status for reply in replies} == {201, 409}


async def test_no_upstream_is_leased_twice_across_a_crash(world, state):
    gateway = await world.process(await world.upstreams(30), state=state.location)
    granted = []

    async def take():
        while (reply := await gateway.api("/leases", "POST")).status == 201:
            granted.append(reply.json)

    takers = asyncio.gather(*(take() for _ in range(4)), return_exceptions=True)
    await until(lambda: len(granted) >= 5)
    await gateway.stop(signal.SIGKILL)
    await takers
    gateway = await world.process(config=gateway.config)
    await take()
    assert len({held["upstream"] for held in granted}) == len(granted)
    assert {held["id"] for held in granted} <= set(await leases(gateway))


async def test_a_stale_lease_is_reaped(world, state):
    site, gateway = await world.site(), await world.gateway([await world.upstream()], state=state.location)
    stale = await lease(gateway, ttl="300ms")
    await becomes(lambda: leases(gateway), {})
    assert (await gateway.api(f"/leases/{stale['id']}/renew", "POST")).status == 404
    assert (await gateway.get(site.url(), user=f"lease-{stale['id']}")).status == 400
    await until(lambda: not gateway.engine.leases.by_id)
    assert (await lease(gateway))["upstream"] == stale["upstream"]
