"""Each failure is told apart, has its own effect, and reaches the client with its evidence."""

import asyncio
import socket

import pytest

from gateway.demo.fleet import Mode
from gateway.policy.model.upstream import Standing
from gateway.proxy import fetch
from tests.kit import OK, free_port, server_tls, until

QUICK = {"connect": "300ms", "response": "300ms", "stall": "300ms"}
CONNECT = b"CONNECT site.test:443 HTTP/1.0\r\n\r\n"
GET = b"GET http://site.test/ HTTP/1.0\r\n\r\n"
CUT = b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nhalf"


def refusal(status, *fields):
    return "\r\n".join([f"HTTP/1.1 {status} No", *fields, "Content-Length: 0", "", ""]).encode()


async def only_attempt(gateway):
    [request] = (await gateway.api("/requests")).json["requests"]
    return request["attempts"][0]["failure"], request["attempts"][0]["stage"]


async def test_an_error_carries_every_attempt(world):
    upstreams = [await world.upstream(Mode.DOWN), await world.upstream(Mode.REJECTING, login=("a", "secret"))]
    gateway = await world.gateway(upstreams, strategy="round_robin")
    reply = await gateway.get("http://site.test/")
    id = reply.headers["Rotagate-Request"]
    assert (reply.status, reply.reason) == (502, f"Bad Gateway: connect_refused, proxy_auth (request {id})")
    assert reply.headers["Proxy-Status"] == "rotagate; error=proxy_configuration_error"
    assert reply.json["request"] == id
    first, second = reply.json["attempts"]
    assert (first["stage"], first["failure"]) == ("connect", "connect_refused")
    assert first["detail"].startswith("ConnectionRefusedError")
    assert (second["detail"], second["upstream"]) == ("407 Proxy Authentication Required", reply.upstream)
    assert second["elapsed_ms"] >= 0


@pytest.mark.parametrize(
    ("pieces", "sent", "failure", "stage", "state"),
    [
        ([b"SSH-2.0-OpenSSH\r\n"], CONNECT, "bad_reply", "handshake", "cooling"),
        ([b"HTTP/1.1 OK\r\n\r\n"], GET, "bad_reply", "response", "cooling"),
        ([b"HTTP/1.1 200 OK\r\n", *[b"X: y\r\n" * 9999] * 9], CONNECT, "bad_reply", "handshake", "cooling"),
        ([b"HTTP/1.1 100 Go\r\n\r\n" * 99], GET, "bad_reply", "response", "cooling"),
        ([b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n"], GET, "bad_reply", "response", "cooling"),
        ([], CONNECT, "handshake_timeout", "handshake", "eligible"),
        ([b"HTTP/1.1 200 OK\r\n", *[0.1, b"X: y\r\n"] * 20], GET, "response_timeout", "response", "eligible"),
        ([b"HTTP/1.1 200 OK\r\n\r\n"], CONNECT + b"hi", "tunnel_silent", "tunnel", "eligible"),
        ([refusal(403)], CONNECT, "tunnel_refused", "handshake", "eligible"),
        ([refusal(407)], CONNECT, "proxy_auth", "handshake", "cooling"),
        ([refusal(402)], CONNECT, "proxy_quota", "handshake", "cooling"),
        ([refusal(429)], CONNECT, "proxy_throttled", "handshake", "cooling"),
        ([refusal(503, "X-Squid-Error: ERR_CONNECT_FAIL")], GET, "tunnel_refused", "response", "eligible"),
        ([refusal(429)], GET, "target_blocked", "response", "eligible"),
        ([refusal(503)], GET, "target_http_error", "response", "eligible"),
        ([CUT], GET, "slow_body", "body", "eligible"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_failures_are_told_apart(world, pieces, sent, failure, stage, state):
    gateway = await world.gateway([await world.replying(*pieces, hold=True)], budget=QUICK | {"attempts": 1})
    assert not (await gateway.raw(sent)).startswith(b"HTTP/1.1 407")
    assert await only_attempt(gateway) == (failure, stage)
    assert await gateway.states() == [state]
    await gateway.quiet()


async def test_a_name_that_does_not_resolve_is_proxy_dns(world, monkeypatch):
    async def unknown(*args, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    gateway = await world.gateway(["http://gone.localhost:1"])
    monkeypatch.setattr("gateway.upstream.names._look_up", unknown)  # a real look-up would leave loopback
    assert (await gateway.get("http://site.test/")).failures == ["proxy_dns"]
    assert await gateway.states() == ["cooling"]


async def test_requests_share_one_lookup_of_an_upstreams_name(world, monkeypatch):
    asked = []

    async def slow(host):
        asked.append(host)
        await asyncio.sleep(0.05)
        return ["127.0.0.1"]

    monkeypatch.setattr("gateway.upstream.names._look_up", slow)
    upstream, site = await world.upstream(), await world.site()
    gateway = await world.gateway([f"http://vendor.localhost:{upstream.port}"])
    await asyncio.gather(*(gateway.exit_for(site.url()) for _ in range(20)))
    assert asked == ["vendor.localhost"]


async def test_an_upstream_with_a_name_is_reached(world):
    upstream, site = await world.upstream(), await world.site()
    gateway = await world.gateway([f"http://localhost:{upstream.port}"])
    assert await gateway.exit_for(site.url(tls=True)) == upstream.exit


async def test_a_full_backlog_is_a_connect_timeout(world):
    listener = world.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    world.enter_context(socket.create_connection(listener.getsockname()))
    gateway = await world.gateway([listener.getsockname()[1]], budget=QUICK)
    assert (await gateway.get("http://site.test/")).failures == ["connect_timeout"]
    assert await gateway.states() == ["cooling"]


@pytest.mark.parametrize("answers", [True, False])
async def test_https_written_for_a_plain_proxy_names_that_cause(world, answers):
    async def plain_proxy(reader, writer):
        await reader.read(1)
        writer.write(refusal(400) * answers)
        await reader.read()

    gateway = await world.gateway([f"https://127.0.0.1:{await world.script(plain_proxy)}"], budget=QUICK)
    [attempt] = (await gateway.get("http://site.test/")).json["attempts"]
    assert attempt["failure"] == "proxy_tls"
    assert "write http://" in attempt["detail"]


async def test_an_https_upstreams_certificate_is_verified(world):
    upstream = await world.upstream(scheme="https", host="127.0.0.2", tls=server_tls())
    [attempt] = (await (await world.gateway([upstream])).get("http://site.test/")).json["attempts"]
    assert (attempt["failure"], "CERTIFICATE_VERIFY_FAILED" in attempt["detail"]) == ("proxy_tls", True)


@pytest.mark.parametrize("scheme", ["socks5", "socks4a"])
async def test_socks_rejections_are_proxy_auth(world, scheme):
    upstream = await world.upstream(login=("alice", "right"))
    gateway = await world.gateway([f"{scheme}://bob:wrong@127.0.0.1:{upstream.port}"])
    assert (await gateway.get("http://site.test/")).failures == ["proxy_auth"]


async def test_the_gateway_as_its_own_upstream_is_a_clear_error(world):
    port = free_port()
    settings = {"listen": f"127.0.0.1:{port}", "session_listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0"}
    gateway = await world.gateway([f"localhost:{port}"], **settings)
    [attempt] = (await gateway.get("http://site.test/")).json["attempts"]
    assert attempt["detail"] == "this upstream is the gateway itself"


async def test_with_nothing_eligible_it_does_not_go_direct(world):
    site, gateway = await world.site(), await world.gateway([])
    reply = await gateway.get(site.url(host="127.0.0.1"))
    assert (reply.status, reply.headers["Retry-After"], reply.json["attempts"]) == (503, "1", [])
    assert site.hits == []


async def test_attempts_and_deadline_are_budgets(world):
    refusing = await world.gateway(await world.upstreams(5, Mode.NO_EXIT), budget={"attempts": 3})
    assert (await refusing.get("http://site.test/")).failures == ["tunnel_refused"] * 3
    silent = await world.gateway(await world.upstreams(5, Mode.SILENT), budget=QUICK | {"deadline": "450ms"})
    reply = await silent.get("http://site.test/")
    assert (reply.status, reply.failures) == (504, ["response_timeout", "deadline"])


async def test_a_single_endpoint_is_tried_again_after_a_5xx(world):
    replies = [b"HTTP/1.1 200 OK\r\n\r\nhello", refusal(502), refusal(502)]

    async def vendor(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(replies.pop())

    assert (await (await world.gateway([await world.script(vendor)])).raw(CONNECT)).endswith(b"hello")


@pytest.mark.parametrize(
    ("mode", "method", "body", "status"),
    [
        (Mode.DOWN, "POST", b"x", 200),
        (Mode.HANGING_UP, "GET", None, 200),
        (Mode.HANGING_UP, "HEAD", None, 200),
        (Mode.HANGING_UP, "OPTIONS", None, 200),
        (Mode.HANGING_UP, "GET", b"x", 502),
        (Mode.HANGING_UP, "DELETE", None, 502),
        (Mode.HANGING_UP, "POST", b"x", 502),
        (Mode.SILENT, "PUT", b"x", 502),
    ],
)
async def test_only_what_cannot_have_had_an_effect_is_sent_again(world, mode, method, body, status):
    site, upstreams = await world.site(), [await world.upstream(mode), await world.upstream()]
    gateway = await world.gateway(upstreams, strategy="round_robin", budget=QUICK)
    assert (await gateway.request(method, site.url(), data=body)).status == status
    assert len(site.hits) == (status == 200)


async def test_a_get_is_sent_again_only_after_the_first_attempt_is_closed(world):
    silent, site = await world.upstream(Mode.SILENT), await world.site()
    gateway = await world.gateway(
        [silent, await world.upstream(round_trip=0.05)], strategy="round_robin", budget=QUICK
    )
    still_open = []

    async def note(request):
        still_open.append(len(silent.open))

    site.handler = note
    assert (await gateway.get(site.url())).status == 200
    assert still_open == [0]


@pytest.mark.parametrize(
    ("pieces", "failure"),
    [([CUT], "body_cut"), ([CUT, 5], "slow_body"), ([CUT, *[0.1, b"x"] * 90], "slow_body")],
)
async def test_a_small_body_that_fails_is_fetched_again_unseen(world, monkeypatch, pieces, failure):
    monkeypatch.setattr(fetch, "BUFFER_TIME", 0.6)
    bad, good, site = await world.replying(*pieces), await world.upstream(), await world.site()
    gateway = await world.gateway([bad, good], strategy="round_robin", budget=QUICK)
    assert await gateway.exit_for(site.url()) == good.exit
    assert await only_attempt(gateway) == (failure, "body")
    assert await gateway.states() == ["eligible", "eligible"]


async def test_cut_bodies_cool_an_upstream_only_after_several_in_a_row(world):
    bad, site = await world.replying(CUT), await world.site()
    gateway = await world.gateway([bad, await world.upstream()], strategy="round_robin")
    for state in ("eligible", "eligible", "cooling"):
        assert (await gateway.get(site.url())).status == 200
        assert (await gateway.states())[0] == state
    assert (await gateway.upstreams())[0]["reason"] == "body_cut"


async def test_the_last_attempt_streams(world):
    gateway = await world.gateway([await world.replying(CUT, hold=True)])
    reader, _ = await gateway.open(GET)
    assert (await reader.readuntil(b"half")).startswith(b"HTTP/1.1 200 OK")


async def test_long_transfers_outlive_the_deadline_unless_total_is_set(world):
    pieces = [b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\n", *[0.1, b"x"] * 8]
    for total, whole in ((None, True), ("400ms", False)):
        budget = {"deadline": "300ms"} | ({"total": total} if total else {})
        gateway = await world.gateway([await world.replying(*pieces)], budget=budget)
        assert (await gateway.raw(GET)).endswith(b"x" * 8) == whole


async def test_an_event_stream_may_be_quiet_for_longer_than_stall(world):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
    gateway = await world.gateway([await world.replying(head, 0.6, b"data: late\n\n")], budget=QUICK)
    assert (await gateway.raw(GET)).endswith(b"data: late\n\n")


async def test_a_quiet_event_stream_ends_when_its_client_has_gone(world):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
    gateway = await world.gateway([await world.replying(head, hold=True)], budget=QUICK)
    reader, writer = await gateway.open(GET)
    await reader.readuntil(b"\r\n\r\n")
    writer.close()
    await gateway.quiet()


async def test_a_slow_upload_stops_the_deadlines_clock(world):
    async def drip():
        for _ in range(8):
            await asyncio.sleep(0.1)
            yield b"x"

    site = await world.site()
    gateway = await world.gateway([await world.upstream()], budget={"deadline": "500ms", "response": "500ms"})
    assert (await gateway.request("POST", site.url("/echo"), data=drip())).body == b"x" * 8


async def test_an_idle_tunnel_is_closed(world):
    gateway = await world.gateway(
        [await world.replying(b"HTTP/1.1 200 OK\r\n\r\nhi", hold=True)], budget={"idle": "200ms"}
    )
    assert (await gateway.raw(CONNECT)).endswith(b"hi")
    await gateway.quiet()


async def test_a_half_closed_tunnel_is_not_kept_for_long(world):
    gateway = await world.gateway([await world.replying(b"HTTP/1.1 200 OK\r\n\r\nbye")], budget=QUICK)
    assert (await gateway.raw(CONNECT)).endswith(b"bye")  # and this client never closes
    await gateway.quiet()


async def test_a_stale_kept_connection_costs_nothing(world):
    async def once_then_close(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK)
        await reader.readuntil(b"\r\n\r\n")

    gateway = await world.gateway([await world.script(once_then_close)], budget={"attempts": 1})
    for method in ("GET", "GET", "POST", "GET"):
        assert (await gateway.request(method, "http://site.test/")).status == 200
    assert (await gateway.upstreams())[0]["failures"] == 0


@pytest.mark.parametrize(
    ("options", "headers", "connections"),
    [({}, {}, 1), ({"rotating": True}, {}, 4), ({}, {"Authorization": "NTLM abc"}, 4)],
)
async def test_connections_are_reused_only_where_that_is_safe(world, options, headers, connections):
    upstream, site = await world.upstream(), await world.site()
    spare = await world.upstream()  # The only upstream of a pool would count as rotating.
    gateway = await world.gateway([(upstream, options), (spare, {"tier": 2})])
    for _ in range(4):
        await gateway.exit_for(site.url(), headers=headers)
    assert upstream.connections == connections


async def test_one_probe_at_a_time_brings_an_upstream_back(world):
    flaky, site = await world.upstream(Mode.DOWN, round_trip=0.2), await world.site()
    gateway = await world.gateway(
        [flaky, await world.upstream()], strategy="round_robin", cooldown={"base": "200ms"}
    )
    await gateway.exit_for(site.url())
    await flaky.become(Mode.GOOD)
    await until(lambda: any(u.standing is Standing.PROBE for u in gateway.pool.upstreams.values()))
    assert await gateway.state(flaky) == ("probe", "connect_refused")
    exits = await asyncio.gather(*(gateway.exit_for(site.url()) for _ in range(10)))
    assert exits.count(flaky.exit) == 1
    transitions = (await gateway.view(flaky))["transitions"]
    assert [t["to"] for t in transitions] == ["eligible", "probe", "cooling"]


@pytest.mark.parametrize("strategy", ["adaptive", "round_robin", "random", "least_connections"])
async def test_every_strategy_spreads_load_and_fails_over(world, strategy):
    good, site = await world.upstreams(3), await world.site()
    gateway = await world.gateway([await world.upstream(Mode.DOWN), *good], strategy=strategy)
    assert {await gateway.exit_for(site.url()) for _ in range(60)} == {upstream.exit for upstream in good}


async def test_least_connections_avoids_the_busy(world):
    upstreams, site = await world.upstreams(2), await world.site()
    gateway = await world.gateway(upstreams, strategy="least_connections")
    await gateway.tunnel(site.port)
    assert {await gateway.exit_for(site.url()) for _ in range(4)} == {upstreams[1].exit}
