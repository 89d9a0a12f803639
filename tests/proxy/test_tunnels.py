"""Hedging, ClientHello replay, standby tunnels and screening."""

import asyncio

import pytest

from gateway.demo.fleet import Mode
from tests.kit import authority, client_hello, free_port, require, until

IN_ORDER = {"strategy": "round_robin"}


async def record(gateway):
    return (await gateway.api("/requests")).json["requests"][0]


async def test_a_late_opening_is_hedged_and_still_judged(world):
    silent, good, site = await world.upstream(Mode.SILENT), await world.upstream(), await world.site()
    gateway = await world.gateway([silent, good], budget={"connect": "2s"}, **IN_ORDER)
    assert await gateway.exit_for(site.url(tls=True)) == good.exit
    assert [(a["failure"], a["hedge"]) for a in (await record(gateway))["attempts"]] == [
        (None, False),
        (None, True),
    ]
    await gateway.quiet()
    assert [block["reason"] for block in (await gateway.view(silent))["blocks"]] == ["handshake_timeout"]


async def test_an_abandoned_opening_is_still_judged(world):
    silent, good, site = await world.upstream(Mode.SILENT), await world.upstream(), await world.site()
    gateway = await world.gateway([silent, good], budget={"connect": "600ms", "attempts": 1}, **IN_ORDER)
    _, writer = await gateway.open(b"CONNECT site.test:443 HTTP/1.0\r\n\r\n")
    await until(lambda: silent.asked)
    writer.close()
    await gateway.exit_for(site.url(tls=True))
    await gateway.quiet()
    assert [block["reason"] for block in (await gateway.view(silent))["blocks"]] == ["handshake_timeout"]


@pytest.mark.parametrize("closes", [False, True])
async def test_a_hello_that_gets_no_answer_is_replayed_unseen(world, closes):
    empty = await world.replying(b"HTTP/1.1 200 OK\r\n\r\n", hold=not closes)
    good, site = await world.upstream(), await world.site()
    gateway = await world.gateway([empty, good], **IN_ORDER)
    assert await gateway.exit_for(site.url(tls=True)) == good.exit
    assert (await record(gateway))["upstream"] == (await gateway.view(good))["id"]


async def test_a_hello_in_several_packets_is_replayed_whole(world):
    heard, hello = [], client_hello()

    async def target(reader, writer):
        heard.append(await reader.readexactly(len(hello)))
        writer.write(b"\x16answer")

    gateway = await world.gateway(
        [await world.upstream(Mode.EMPTY_TUNNEL), await world.upstream()], **IN_ORDER
    )
    reader, writer = await gateway.tunnel(await world.script(target))
    for piece in (hello[:3], hello[3:100], hello[100:]):
        writer.write(piece)
        await asyncio.sleep(0.02)
    assert (await reader.read(), heard) == (b"\x16answer", [hello])


@pytest.mark.parametrize(
    "first_bytes",
    [b"POST /pay HTTP/1.1\r\n\r\n", client_hello() + b"\x17\x03\x03\0\1x"],
    ids=["http", "more"],
)
async def test_nothing_but_a_hello_is_replayed(world, first_bytes):
    good = await world.upstream()
    gateway = await world.gateway(
        [await world.upstream(Mode.EMPTY_TUNNEL), good], budget={"response": "1500ms"}, **IN_ORDER
    )
    reader, writer = await gateway.tunnel(443)
    writer.write(first_bytes)
    assert await reader.read() == b""
    assert good.asked == []
    assert (await record(gateway))["error"].startswith("tunnel_silent")


async def test_tls_early_data_works_and_is_not_replayed(world):
    openssl, port = require("openssl"), free_port()
    authority().issue_cert("site.test").private_key_and_cert_chain_pem.write_to_path(
        world.folder / "site.pem"
    )
    (world.folder / "early").write_text("early request\n")
    pipe = asyncio.subprocess.PIPE
    server = await asyncio.create_subprocess_exec(
        openssl, "s_server", "-accept", f"127.0.0.1:{port}", "-cert", world.folder / "site.pem",
        "-early_data", stdin=pipe, stdout=pipe, stderr=pipe,
    )  # fmt: skip
    world.push_async_callback(server.wait)
    world.callback(server.kill)
    await server.stdout.readuntil(b"ACCEPT")
    first, second = await world.upstreams(2)
    gateway = await world.gateway([first, second], budget={"response": "1s"}, **IN_ORDER)

    async def connect(options):
        proxy = gateway.proxy.removeprefix("http://")
        command = f"sleep 0.7 | {openssl} s_client -proxy {proxy} -connect site.test:{port} {options}"
        return (await world.run("sh", "-c", command))[1]

    await connect("-sess_out ticket")
    assert "Early data was accepted" in await connect("-sess_in ticket -early_data early")
    first.mode = Mode.EMPTY_TUNNEL
    assert "Early data was accepted" not in await connect("-sess_in ticket -early_data early")
    assert (len(first.asked), len(second.asked)) == (2, 1)


async def test_a_server_that_speaks_first_and_late_is_heard(world):
    async def mail(reader, writer):
        await asyncio.sleep(1.3)
        writer.write(b"220 ready\r\n")
        writer.write(await reader.readline())

    gateway = await world.gateway(await world.upstreams(2), budget={"deadline": "1s"})
    reader, writer = await gateway.tunnel(await world.script(mail))
    assert await reader.readline() == b"220 ready\r\n"
    writer.write(b"EHLO\r\n")
    assert await reader.read() == b"EHLO\r\n"


@pytest.mark.parametrize("at_once", [1, 20])
async def test_a_slow_target_does_not_get_more_load(world, at_once):
    fast, hellos = await world.site(), []

    async def slow(reader, writer):
        hellos.append(await reader.read(9999))
        await asyncio.sleep(0.4)
        writer.write(b"\x16answer")

    port, gateway = await world.script(slow), await world.gateway(await world.upstreams(8), standby=False)
    for _ in range(16):
        await gateway.exit_for(fast.url(tls=True))

    async def visit():
        reader, writer = await gateway.tunnel(port, "other.test")
        writer.write(client_hello())
        assert await reader.read() == b"\x16answer"
        writer.close()

    visits = 20 if at_once > 1 else 6
    for _ in range(visits // at_once):
        await asyncio.gather(*(visit() for _ in range(at_once)))
    await gateway.quiet()
    assert len(hellos) <= visits * 1.25
    assert (await gateway.api("/blocks")).json["total"] == 0


async def busy(gateway, url, **options):
    """Enough tunnels, quickly enough, to call for standbys. Returns how many were opened."""
    for _ in range(4):
        await asyncio.gather(*(gateway.exit_for(url, **options) for _ in range(8)))
    return (await gateway.api("/status")).json["attempts"]["standbys"]


async def test_standbys_serve_a_busy_target_and_close_when_it_goes_quiet(world):
    site, upstreams = await world.site(), await world.upstreams(4)
    gateway = await world.gateway(upstreams)
    assert await busy(gateway, site.url(tls=True))
    assert gateway.engine.standby.used
    await until(lambda: not any(upstream.open for upstream in upstreams), 5)
    await gateway.quiet()


async def test_a_stale_standby_costs_no_attempt_and_no_blame(world):
    site, upstreams = await world.site(), await world.upstreams(3)
    gateway = await world.gateway(upstreams, budget={"attempts": 1})
    await busy(gateway, site.url(tls=True))
    await until(lambda: not gateway.gateway.dialer.ahead.opening)
    reader, writer = await gateway.tunnel(site.tls_port)
    for upstream in upstreams:
        for connection in upstream.open:
            connection.transport.abort()
    writer.write(client_hello())
    assert await reader.readexactly(2) == b"\x16\x03"
    assert (await record(gateway))["attempts"][0]["failure"] == "stale_connection"
    assert [upstream["failures"] for upstream in await gateway.upstreams()] == [0] * 3


async def test_a_standby_through_a_disabled_upstream_is_not_used(world):
    site, (kept, *others) = await world.site(), await world.upstreams(3)
    gateway = await world.gateway([kept, *others])
    assert await busy(gateway, site.url(tls=True))
    for upstream in others:
        await gateway.api(f"/upstreams/{(await gateway.view(upstream))['id']}/disable", "POST")
    assert {await gateway.exit_for(site.url(tls=True)) for _ in range(6)} == {kept.exit}


@pytest.mark.parametrize(
    ("size", "entry", "settings", "user"),
    [
        (3, {}, {"standby": False}, None),
        (3, {}, {}, "session-a"),
        (3, {}, {"sites": {"site.test": {"max_connections": 50}}}, None),
        (3, {"max_connections": 1}, {}, None),
    ],
)
async def test_where_there_are_no_standbys(world, size, entry, settings, user):
    gateway = await world.gateway([(u, entry) for u in await world.upstreams(size)], **settings)
    assert await busy(gateway, (await world.site()).url(tls=True), user=user) == 0


@pytest.mark.parametrize("tls", [False, True])
async def test_screening_finds_the_few_that_work_in_a_dead_list(world, tls):
    dead = await world.upstreams(130, Mode.DOWN) + await world.upstreams(130, Mode.SILENT)
    site, gateway = await world.site(), await world.gateway([*dead, *await world.upstreams(10)])
    await until(
        lambda: all(upstream.score.screened is not None for upstream in gateway.pool.upstreams.values())
    )
    assert set(await gateway.states()) == {"eligible"}  # it only ranks
    for _ in range(10):
        assert (await gateway.get(site.url(tls=tls))).status == 200
