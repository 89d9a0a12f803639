"""What `rotagate run` remembers, and how it shares a state file."""

import asyncio
import re
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from aiohttp import web

from tests.kit import require, until
from tests.store.databases import State


@pytest.fixture
async def big_site(world):
    async def page(request):
        return web.Response(body=bytes(100_000))

    site = await world.site()
    site.handler = page
    return site


async def status_in_a_run(world, config, url):
    curl = require("curl"), "-so/dev/null", "-w%{http_code}", url
    return (await world.cli("run", "--config", config, "--", *curl))[1]


async def test_a_block_is_retried_elsewhere_and_lasts_to_the_next_run(world):
    upstreams, site = await world.upstreams(2), await world.site()
    (world.folder / "proxies.txt").write_text("\n".join(upstream.url for upstream in upstreams))

    async def block_the_first(request):
        if request.remote == site.hits[0][0]:
            return web.Response(status=403, headers={"cf-mitigated": "challenge"})
        return None

    site.handler = block_the_first
    run = "run", "proxies.txt", "--", require("curl"), "-s", site.url("/[1-10]")
    assert (await world.cli(*run))[2] == "rotagate: 10 pages, 1 block, 0 failed\n"
    assert (await world.cli(*run))[2] == "rotagate: 10 pages, 0 blocks, 0 failed\n"
    assert list(Counter(address for address, _ in site.hits).values()) == [1, 20]


async def test_a_session_keeps_its_exit_from_run_to_run(world):
    site, config = await world.site(), world.write_config(await world.upstreams(4))
    for name in "a", "b", "a":
        await world.cli("run", "-c", config, "--session", name, "--", require("curl"), site.url("/[1-5]"))
    exits = [address for address, _ in site.hits]
    assert exits == [exits[0]] * 5 + [exits[5]] * 5 + [exits[0]] * 5
    assert exits[0] != exits[5]


async def test_runs_that_start_at_once_all_count_towards_the_daily_limit(world, big_site):
    config = world.write_config([await world.upstream()], pools={"default": {"daily_limit_gb": 0.00035}})
    # Each waits for the others, so that all three gateways run together.
    script = f"touch up-$$; until [ $(ls up-* | wc -l) = 3 ]; do sleep .05; done; curl -sf {big_site.url()}"
    runs = [world.cli("run", "-c", config, "--", "timeout", "30", "sh", "-c", script) for _ in range(3)]
    assert [(code, len(page)) for code, page, _ in await asyncio.gather(*runs)] == [(0, 100_000)] * 3
    _, _, errors = await world.cli("run", "-c", config, "--", require("curl"), "-s", big_site.url())
    assert "pool 'default' has reached its daily limit" in errors
    assert await status_in_a_run(world, config, big_site.url()) == "503"


async def test_a_serve_and_a_run_count_each_others_spending(world, big_site):
    gateway = await world.gateway([await world.upstream()], pools={"default": {"daily_limit_gb": 0.00025}})
    assert (await gateway.get(big_site.url())).status == 200
    await gateway.gateway.store.flush()
    curl = require("curl"), "-s", big_site.url("/[1-2]")
    assert "has reached its daily limit" in (await world.cli("run", "-c", gateway.config, "--", *curl))[2]
    await until(lambda: gateway.engine.spending.meter("default").at_limit)
    assert (await gateway.get(big_site.url())).status == 503


async def test_a_run_with_a_list_alone_leaves_the_state_of_a_serve_alone(world):
    listed, imported, site = await world.upstream(), await world.upstream(), await world.site()
    gateway = await world.gateway(state="rotagate/state.db")
    await gateway.api("/upstreams/bulk", "POST", data=imported.url)
    (world.folder / "proxies.txt").write_text(listed.url)
    await world.cli("run", "proxies.txt", "--", require("curl"), site.url("/[1-10]"))
    assert [address for address, _ in site.hits] == [listed.exit] * 10


async def test_a_run_deletes_no_saved_list_of_a_serve(world):
    upstream = await world.upstream()
    vendor = await world.replying(b"HTTP/1.0 200 OK\r\n\r\n" + upstream.url.encode())
    await world.gateway([{"list_url": f"http://127.0.0.1:{vendor}/"}], state="state.db")
    [saved] = (world.folder / "state.db.lists").iterdir()
    code, _, _ = await world.cli("run", "-c", world.write_config([upstream], state="state.db"), "--", "true")
    assert (code, saved.exists()) == (0, True)


async def test_a_run_refuses_another_programs_database(world):
    with closing(sqlite3.connect(world.folder / "other.db")) as other:
        other.execute("CREATE TABLE notes (text TEXT)")
    config = world.write_config([await world.upstream()], state="other.db")
    code, _, errors = await world.cli("run", "-c", config, "--", "true")
    assert (code, "some other program's database" in errors) == (1, True)


async def test_a_pace_is_in_the_summary_and_holds_in_the_next_run(world):
    site, config = await world.site(), world.write_config(await world.upstreams(2), strategy="round_robin")

    async def refuse_the_third(request):
        return web.Response(status=429) if len(site.hits) == 3 else None

    site.handler = refuse_the_third
    for path in "/sleep/0.2?[1-3]", "/":
        _, _, errors = await world.cli("run", "-c", config, "--", require("curl"), "-s", site.url(path))
        said = re.search(
            r"rotagate: learned pace for site.test: (.+) s between one exit's requests\n", errors
        )
        assert said and float(said[1]) > 0.05, errors


async def test_a_short_run_prunes_the_state(world):
    config = world.write_config([await world.upstream()], state="state.db")
    await world.cli("run", "-c", config, "--", "true")
    state = State(world.folder / "state.db")
    state.sql("INSERT INTO usage VALUES (1, 'default', 'long ago', 1)")
    await world.cli("run", "-c", config, "--", "sleep", "2")
    assert not state.count("usage")
