"""A failure costs only whoever caused it, and a passing fault loses nothing."""

import asyncio
import re
import socket
import struct
from contextlib import suppress

import pytest
from aiohttp import web

from gateway.demo.fleet import Mode
from tests.kit import client_hello, server_tls, until

QUICK = {"connect": "400ms", "response": "400ms"}
LOGIN = ("alice", "secret")


async def succeeds(gateway, url):
    return (await gateway.get(url)).status == 200


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("fault", ["dead", "silent"])
async def test_a_failing_site_cools_no_upstream_during_its_outage_or_after(world, fault, tls):
    healthy, upstreams = await world.site(), await world.upstreams(6)
    gateway = await world.gateway(upstreams, budget=QUICK | {"attempts": 3}, cooldown={"base": "50ms"})
    down = True

    async def sick(reader, writer):
        if down:
            return await reader.read()
        far_reader, far_writer = await asyncio.open_connection(
            "127.0.0.1", healthy.tls_port if tls else healthy.port
        )
        world.callback(far_writer.close)

        async def pipe(source, sink):
            while data := await source.read(65536):
                sink.write(data)
            sink.close()

        return await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    url = f"http{'s' * tls}://other.test:{await world.script(sick)}/"

    async def visitor(results):
        while len(results) < 400 and results[-5:] != [True] * 5:
            try:
                results.append(await succeeds(gateway, url))
            except OSError:
                results.append(False)
            await gateway.exit_for(healthy.url(tls=tls))

    for upstream in upstreams:
        upstream.refuses = {"other.test"} if fault == "dead" else set()
    results = [[] for _ in range(8)]
    visitors = asyncio.gather(*map(visitor, results))
    await until(lambda: sum(map(len, results)) >= 16, 30)
    down = False
    for upstream in upstreams:
        upstream.refuses = set()
    await visitors
    assert all(result[-1] and not result[0] for result in results)
    assert (await gateway.api("/transitions")).json["transitions"] == []


async def test_one_slow_page_on_a_quick_site_costs_no_upstream(world):
    site, budget = await world.site(), {"connect": "400ms", "response": "400ms", "deadline": "500ms"}
    gateway = await world.gateway(await world.upstreams(3), budget=budget)
    slow = asyncio.ensure_future(gateway.get(site.url("/sleep/5")))
    while not slow.done():
        await gateway.exit_for(site.url())
    assert slow.result().failures == ["response_timeout", "deadline"]
    assert (await gateway.api("/blocks")).json["total"] == 0


async def with_a_silent_upstream(world):
    """The next request is on its way to the silent one."""
    site, (silent, other) = await world.site(), await world.upstreams(2)
    gateway = await world.gateway([silent, other], strategy="round_robin", budget={"response": "1200ms"})
    for _ in range(2):
        await gateway.exit_for(site.url())
    silent.mode = Mode.SILENT
    streams = await gateway.open(f"GET {site.url('/waits')} HTTP/1.0\r\n\r\n".encode())
    await until(lambda: len(silent.asked) == 2)
    return gateway, site, silent, streams


async def test_a_silent_upstream_is_found_out_though_clients_give_up_first(world):
    gateway, site, silent, (_, writer) = await with_a_silent_upstream(world)
    writer.close()
    await gateway.exit_for(site.url("/waits"))
    await gateway.quiet()
    assert [block["reason"] for block in (await gateway.view(silent))["blocks"]] == ["response_timeout"]
    assert [path for _, path in site.hits].count("/waits") == 1


async def test_so_is_one_whose_clients_never_ask_for_the_same_page(world):
    gateway, site, silent, (_, writer) = await with_a_silent_upstream(world)
    writer.close()
    for number in range(16):
        with suppress(TimeoutError):
            await asyncio.wait_for(gateway.get(site.url(f"/{number}")), 0.3)
    await gateway.quiet()
    assert [block["reason"] for block in (await gateway.view(silent))["blocks"]] == ["response_timeout"]
    assert len(site.hits) + len(silent.asked) == 2 + 1 + 1 + 16  # Only the first of its requests got through.


async def test_a_client_that_half_closes_and_waits_gets_its_retry(world):
    _, site, _, (reader, writer) = await with_a_silent_upstream(world)
    writer.write_eof()
    assert re.match(rb"HTTP/1.. 200 OK\r\n", await reader.read())
    assert [path for _, path in site.hits].count("/waits") == 1


@pytest.mark.parametrize("attempts", [2, 9])
async def test_a_client_that_half_closes_gets_a_whole_error_too(world, attempts):
    site, upstreams = await world.site(), await world.upstreams(9, Mode.NO_EXIT, round_trip=0.02)
    gateway = await world.gateway(upstreams, budget={"attempts": attempts})
    reader, writer = await gateway.open(f"GET {site.url()} HTTP/1.0\r\n\r\n".encode())
    writer.write_eof()
    assert (await reader.read()).startswith(b"HTTP/1.1 502 Bad Gateway: tunnel_refused")


async def test_a_witness_cools_the_pair_and_then_the_upstream(world):
    bad, site = await world.upstream(Mode.NO_EXIT), await world.site()
    gateway = await world.gateway([bad, await world.upstream()], strategy="round_robin")
    for host, state in (("site.test", "eligible"), ("other.test", "eligible"), ("a.site.test", "cooling")):
        for _ in range(3):
            await gateway.exit_for(site.url(host=host, tls=True))
        assert (await gateway.view(bad))["state"] == state
    assert [asked.host for asked in bad.asked] == ["site.test", "other.test", "a.site.test"]


async def test_a_429_on_one_site_leaves_the_upstream_in_use_for_the_others(world):
    blocked, other = await world.upstreams(2)
    site, gateway = await world.site(), await world.gateway([blocked, other], strategy="round_robin")
    assert (await gateway.get(site.url("/status/429"))).status == 429
    assert {await gateway.exit_for(site.url()) for _ in range(4)} == {other.exit}
    assert {await gateway.exit_for(site.url(host="other.test")) for _ in range(4)} == {
        blocked.exit,
        other.exit,
    }
    view = await gateway.view(blocked)
    assert (view["state"], [block["site"] for block in view["blocks"]]) == ("eligible", ["site.test"])


@pytest.mark.parametrize("status", [403, 404, 500, 502, 503])
async def test_other_errors_from_the_target_change_nothing(world, status):
    site, gateway = await world.site(), await world.gateway(await world.upstreams(2))
    replies = [await gateway.get(site.url(f"/status/{status}")) for _ in range(10)]
    assert [reply.status for reply in replies] == [status] * 10
    assert (len(site.hits), len({reply.upstream for reply in replies})) == (10, 2)
    assert await gateway.states() == ["eligible"] * 2
    assert (await gateway.api("/blocks")).json["total"] == 0


async def test_retry_after_is_obeyed_even_by_the_last_resort(world):
    site, gateway = await world.site(), await world.gateway([await world.upstream()])
    await gateway.get(site.url("/status/429", host="other.test"))
    assert await succeeds(gateway, site.url(host="other.test"))
    await gateway.get(site.url("/status/429?Retry-After=1"))
    reply = await gateway.get(site.url())
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    await until(lambda: succeeds(gateway, site.url()), 3)


async def test_a_site_rule_names_blocks_and_retries_them(world):
    banned, fine = await world.upstreams(2)
    site, rule = await world.site(), {"block_statuses": [403], "retry_blocked": True}
    gateway = await world.gateway([banned, fine], strategy="round_robin", sites={"site.test": rule})

    async def ban(request):
        return web.Response(status=403) if request.remote == banned.exit else None

    site.handler = ban
    assert await gateway.exit_for(site.url(host="www.site.test")) == fine.exit
    assert {await gateway.exit_for(site.url()) for _ in range(3)} == {fine.exit}
    assert [asked.method for asked in banned.asked] == ["GET", "CONNECT"]  # The 403 might have been its own.


@pytest.mark.parametrize("scheme", ["http", "socks5"])
@pytest.mark.parametrize("path", ["/status/407", "/status/402?X-Webshare-Reason=bandwidthlimit"])
async def test_a_target_cannot_cool_upstreams_by_speaking_as_a_vendor(world, scheme, path):
    site, upstreams = await world.site(), await world.upstreams(6, login=LOGIN, scheme=scheme)
    gateway = await world.gateway(upstreams, strategy="round_robin")
    await gateway.exit_for(site.url())
    for _ in range(4):
        status = (await gateway.get(site.url(path, host="other.test"))).status
        assert status == (502 if scheme == "http" and "402" in path else int(path[8:11]))
    assert await gateway.states() == ["eligible"] * 6


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("at_once", [1, 100])
@pytest.mark.parametrize("worked_before", [False, True])
async def test_one_wrong_password_is_not_tried_on_every_endpoint(world, tls, at_once, worked_before):
    site, upstreams = await world.site(), await world.upstreams(60, login=LOGIN)
    gateway = await world.gateway(upstreams, standby=False)
    if worked_before:
        await gateway.exit_for(site.url(tls=tls))
        at_once = 1  # requests that are already under way cannot be recalled
    for upstream in upstreams:
        upstream.mode, upstream.asked = Mode.REJECTING, []
    for _ in range(100 // at_once):
        replies = await asyncio.gather(*(gateway.get(site.url(tls=tls)) for _ in range(at_once)))
        assert {reply.status for reply in replies} <= {502, 503}
    assert sum(len(upstream.asked) for upstream in upstreams) <= 8
    assert await gateway.states() == ["cooling"] * 60

    for upstream in upstreams:
        upstream.mode = Mode.GOOD
    await until(lambda: succeeds(gateway, site.url(tls=tls)))
    assert "cooling" not in await gateway.states()


@pytest.mark.parametrize("strategy", ["adaptive", "round_robin"])
async def test_four_revoked_endpoints_do_not_pause_a_working_account(world, strategy):
    upstreams = await world.upstreams(4, Mode.REJECTING, login=LOGIN) + await world.upstreams(8, login=LOGIN)
    site, gateway = await world.site(), await world.gateway(upstreams, strategy=strategy)
    for _ in range(60):
        assert await succeeds(gateway, site.url())
    assert await gateway.states() == ["cooling"] * 4 + ["eligible"] * 8


async def test_throttled_requests_wait_rather_than_change_tier(world):
    replies = [b"HTTP/1.1 200 OK\r\n\r\nhello", b"HTTP/1.1 429 Slow down\r\n\r\n"]

    async def vendor(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(replies.pop())

    dear = await world.upstream()
    gateway = await world.gateway([await world.script(vendor), (dear, {"tier": 2})])
    assert (await gateway.raw(b"CONNECT site.test:443 HTTP/1.0\r\n\r\n")).endswith(b"hello")
    assert dear.asked == []


@pytest.mark.parametrize("down_at_start", [False, True])
async def test_after_a_local_outage_the_whole_pool_is_back_within_two_seconds(world, caplog, down_at_start):
    mode = Mode.DOWN if down_at_start else Mode.GOOD
    upstreams = [await world.upstream(mode, host=f"127.0.{n}.1") for n in range(20)]
    site, gateway = await world.site(), await world.gateway(upstreams)
    for _ in range(0 if down_at_start else 30):
        await gateway.exit_for(site.url())
    for upstream in upstreams:
        await upstream.become(Mode.DOWN)

    async def fails_fast():
        return "our own network is down" in (await gateway.get(site.url())).json["error"]

    await until(fails_fast)
    await asyncio.sleep(0.6)
    for upstream in upstreams:
        await upstream.become(Mode.GOOD)

    async def all_back():
        return set(await gateway.states()) == {"eligible"}

    await until(all_back, 2)
    assert await succeeds(gateway, site.url())
    assert sum(record.getMessage().startswith("local outage") for record in caplog.records) == 1


async def test_an_outage_too_short_to_be_noticed_costs_nothing_either(world):
    upstreams, site = await world.upstreams(20), await world.site()
    gateway = await world.gateway(upstreams, strategy="round_robin")
    for mode in (Mode.DOWN, Mode.GOOD):
        for upstream in upstreams:
            await upstream.become(mode)
        await gateway.get(site.url())
    await until(lambda: all(u.health.state == "eligible" for u in gateway.pool.upstreams.values()), 2)


async def test_one_vendor_going_down_is_not_a_local_outage(world, caplog):
    vendor = [await world.upstream(host=f"127.0.{n}.1") for n in range(12)]
    site, fallback = await world.site(), await world.upstream(host="127.0.99.1")
    gateway = await world.gateway([*vendor, (fallback, {"tier": 2})], strategy="round_robin")
    for _ in vendor:
        await gateway.exit_for(site.url())
    for upstream in vendor:
        await upstream.become(Mode.DOWN)
    await until(lambda: succeeds(gateway, site.url()), 2)
    await asyncio.sleep(0.6)
    assert await gateway.exit_for(site.url()) == fallback.exit
    assert await gateway.states() == ["cooling"] * 12 + ["eligible"]
    assert "outage" not in caplog.text


async def test_with_a_single_host_both_causes_are_named(world, caplog):
    gateway = await world.gateway(await world.upstreams(3, Mode.DOWN))
    await gateway.get("http://site.test/")
    await until(lambda: "either 127.0.0.1 or our own network is down" in caplog.text)


async def test_a_pool_of_one_is_back_within_two_seconds_of_its_upstream(world):
    upstream, site = await world.upstream(Mode.DOWN), await world.site()
    gateway = await world.gateway([upstream])
    statuses = [(await gateway.get(site.url())).status for _ in range(20)]
    assert statuses.count(503) >= 16
    await upstream.become(Mode.GOOD)
    await until(lambda: succeeds(gateway, site.url()), 2)
    assert [t["to"] for t in (await gateway.view(upstream))["transitions"]] == ["eligible", "cooling"]


async def test_the_last_resort_leaves_a_disabled_upstream_alone(world):
    upstream, site = await world.upstream(), await world.site()
    gateway = await world.gateway([upstream])
    await gateway.api(f"/upstreams/{(await gateway.view(upstream))['id']}/disable", "POST")
    assert (await gateway.get(site.url())).status == 503
    assert upstream.connections == 0


@pytest.mark.parametrize("reset", [False, True])
async def test_clients_that_hang_up_at_any_stage_cost_nothing_and_leak_nothing(world, reset):
    site, upstreams = await world.site(), await world.upstreams(3, round_trip=0.03)
    gateway = await world.gateway(upstreams, budget=QUICK | {"stall": "400ms"}, standby=False)
    for _ in upstreams:
        await gateway.exit_for(site.url(tls=True))
    connect = b"CONNECT site.test:%d HTTP/1.0\r\n\r\n" % site.tls_port
    request = f"%b {site.url('%b')} HTTP/1.1\r\nHost: x\r\n%b\r\n".encode()
    openings = [
        b"",
        b"GET http://si",
        b"\5\1",
        b"\5\1\0\5\1\0\1\x7f\0\0\1" + site.tls_port.to_bytes(2),
        connect,
        connect + client_hello()[:40],
        connect + client_hello(),
        request % (b"GET", b"/", b""),
        request % (b"GET", b"/sleep/5", b""),
        request % (b"POST", b"/echo", b"Content-Length: 99\r\n") + b"some",
    ]

    async def hang_up(opening, after):
        _, writer = await gateway.open(opening)
        await asyncio.sleep(after)
        if reset:
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
        writer.transport.abort()

    await asyncio.gather(*(hang_up(opening, n * 0.02) for opening in openings for n in range(8)))
    await gateway.exit_for(site.url())
    await gateway.quiet()
    gateway.gateway.dialer.idle.clear()
    await until(lambda: not any(upstream.open for upstream in upstreams))
    assert [(u["state"], u["failures"]) for u in await gateway.upstreams()] == [("eligible", 0)] * 3
    assert (await gateway.api("/blocks")).json["total"] == 0


async def test_a_client_that_says_nothing_gives_the_probe_slot_back(world):
    flaky, site = await world.upstream(Mode.DOWN, scheme="https", tls=server_tls()), await world.site()
    gateway = await world.gateway(
        [flaky, await world.upstream()], strategy="round_robin", cooldown={"base": "100ms"}
    )
    await gateway.exit_for(site.url())
    await flaky.become(Mode.GOOD)
    await asyncio.sleep(0.15)
    await gateway.tunnel(site.tls_port)
    assert (len(flaky.asked), (await gateway.view(flaky))["state"]) == (1, "probe")

    async def probed():
        return await gateway.exit_for(site.url()) == flaky.exit

    await until(probed, 3)
