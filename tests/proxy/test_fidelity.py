"""The gateway changes nothing that it carries. These are faults that other proxies have had in public."""

import asyncio
import gzip
import hashlib
import random
import re

import pytest

from tests.kit import OK, login, server_tls, until

SCHEMES = ["http", "https", "socks4", "socks4a", "socks5", "socks5h"]


def get(port, path="/", fields="", method="GET"):
    head = f"{method} http://site.test:{port}{path} HTTP/1.1\r\nHost: site.test\r\n{fields}"
    return (head + "Connection: close\r\n\r\n").encode("latin-1")


def unstamped(reply):
    return re.sub(rb"Rotagate-\w+: \w+\r\n|Connection: close\r\n", b"", reply)


@pytest.fixture
async def gateway(world):
    """Through SOCKS, so that the target sees exactly what the gateway sent."""
    return await world.gateway([await world.upstream(scheme="socks5")])


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
async def test_every_scheme_carries_plain_requests_and_tunnels(world, scheme, tls):
    login = ("alice", "" if scheme.startswith("socks4") else "secret")
    upstream = await world.upstream(
        scheme=scheme, login=login, tls=server_tls() if scheme == "https" else None
    )
    site, gateway = await world.site(), await world.gateway([upstream])
    assert await gateway.exit_for(site.url(host="localhost", tls=tls)) == upstream.exit
    assert upstream.asked[0].host == ("127.0.0.1" if scheme == "socks4" else "localhost")


@pytest.mark.parametrize("scheme", ["http", "socks5"])
@pytest.mark.parametrize(
    ("written", "sent"), [("p%40ss", "p@ss"), ("pw:x", "pw:x"), ("a6%6q", "a6%6q"), ("", "")]
)
async def test_passwords_go_on_the_wire_as_meant(world, scheme, written, sent):
    upstream, site = await world.upstream(login=("key", sent)), await world.site()
    gateway = await world.gateway([f"{scheme}://key:{written}@127.0.0.1:{upstream.port}"])
    assert (await gateway.get(site.url())).status == 200
    assert upstream.asked[0].login == ("key", sent)


async def test_credentials_are_built_anew_for_each_attempt_and_each_request(world):
    first = await world.upstream(login=("a", "first"), refuses={"site.test"})
    second, third = await world.upstream(), await world.upstream(login=("c", "third"))
    site, gateway = await world.site(), await world.gateway([first, second, third], strategy="round_robin")
    for _ in range(6):
        assert (await gateway.get(site.url(), user="client", password="mine")).status == 200
    assert {asked.login for asked in second.asked} == {None}
    assert [asked.login for asked in third.asked] == [("c", "third")] * 3
    assert third.connections == 1


async def test_request_arrives_as_sent_less_its_hop_by_hop_fields(world, gateway):
    heard, big = [], "x" * 12_000
    port = await world.replying(OK, heard=heard)
    kept = f"zZ-Last: 1\r\nx-latin: caf\xe9\r\nCookie: {big}\r\nzZ-Last: 2\r\n"
    dropped = (
        f"Proxy-Authorization: {login('u')}\r\nProxy-Connection: x\r\nProxy-Other: 1\r\nTE: trailers\r\n"
    )
    await gateway.raw(get(port, "/a%3Ab/../c?x=%2F&&", kept + dropped + "Connection: X-Hop\r\nX-Hop: 1\r\n"))
    assert heard == [f"GET /a%3Ab/../c?x=%2F&& HTTP/1.1\r\nHost: site.test\r\n{kept}\r\n".encode("latin-1")]


async def test_response_arrives_as_sent_less_its_hop_by_hop_fields(world, gateway):
    body = gzip.compress(b"hello" * 100)
    kept = (
        b"HTTP/1.1 200 Tr\xe8s bien\r\nset-cookie: a=1\r\nX-Big:  "
        + b"y" * 12_000
        + b"\r\nSet-Cookie: b=2\r\n"
    )
    kept += b"Content-Encoding: gzip\r\nContent-Length: %d\r\n" % len(body)
    dropped = b"Keep-Alive: timeout=5\r\nConnection: X-Hop\r\nX-Hop: 1\r\nRotagate-Upstream: forged\r\n"
    reply = await gateway.raw(get(await world.replying(kept + dropped + b"\r\n" + body)))
    assert unstamped(reply) == kept + b"\r\n" + body
    assert b"forged" not in reply
    assert b"Rotagate-Request: " in reply


async def test_gzipped_upload_is_not_unpacked(world, gateway):
    body, heard = gzip.compress(b"hello" * 100), []

    async def target(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        heard.append(await reader.readexactly(len(body)))
        writer.write(OK)

    fields = f"Content-Encoding: gzip\r\nContent-Length: {len(body)}\r\n"
    await gateway.raw(get(await world.script(target), fields=fields, method="POST") + body)
    assert heard == [body]


async def test_plain_http_goes_to_an_http_upstream_in_absolute_form(world):
    heard = []
    gateway = await world.gateway([await world.replying(OK, heard=heard)])
    await gateway.raw(b"GET http://under_score.test:81/a?b HTTP/1.0\r\n\r\n")
    assert heard == [b"GET http://under_score.test:81/a?b HTTP/1.1\r\nHost: under_score.test:81\r\n\r\n"]


async def test_trace_does_not_take_our_credentials_where_they_could_be_echoed(world):
    upstream, heard = await world.upstream(login=("a", "secret")), []
    gateway = await world.gateway([upstream])
    await gateway.raw(
        get(await world.replying(OK, heard=heard), fields="Max-Forwards: 0\r\n", method="TRACE")
    )
    assert [asked.method for asked in upstream.asked] == ["CONNECT"]
    assert b"Proxy-Authorization" not in heard[0]


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE", "PROPFIND", "GET"])
@pytest.mark.parametrize("chunked", [False, True])
async def test_bodies_go_both_ways(world, gateway, method, chunked):
    site, body = await world.site(), random.Random(1).randbytes(3_000_000)
    reply = await gateway.request(
        method, site.url("/echo"), data=aiter_of(body), headers=sized(body, chunked)
    )
    assert hashlib.sha256(reply.body).digest() == hashlib.sha256(body).digest()


async def test_an_empty_chunked_body_is_ended(world, gateway):
    request = get((await world.site()).port, "/echo", "Transfer-Encoding: chunked\r\n", "POST")
    assert (await gateway.raw(request + b"0\r\n\r\n")).startswith(b"HTTP/1.1 200 ")


async def aiter_of(body):
    for at in range(0, len(body), 100_000):
        yield body[at : at + 100_000]


def sized(body, chunked):
    return {} if chunked else {"Content-Length": str(len(body))}


async def test_each_request_on_one_connection_is_routed_and_rotated_by_itself(world):
    upstreams, sites = await world.upstreams(2), [await world.site(), await world.site()]
    gateway = await world.gateway(upstreams, strategy="round_robin")
    requests = [get(sites[n % 3 % 2].port).replace(b"close", b"keep-alive") for n in range(9)]
    replies = await gateway.raw(b"".join(requests) + get(sites[1].port))
    assert re.findall(r'"ip": "(.*?)"', replies.decode()) == [upstream.exit for upstream in upstreams] * 5
    assert [len(site.hits) for site in sites] == [6, 4]


@pytest.mark.parametrize(
    ("method", "status"), [("HEAD", b"200 OK"), ("GET", b"204 No Content"), ("GET", b"304 Not Modified")]
)
async def test_replies_without_a_body_end_at_the_blank_line(world, gateway, method, status):
    head = b"HTTP/1.1 %b\r\nContent-Length: 50\r\n\r\n" % status
    assert unstamped(await gateway.raw(get(await world.replying(head, hold=True), method=method))) == head


async def test_interim_replies_are_passed_on_and_are_not_final(world, gateway):
    hints = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n"
    assert unstamped(await gateway.raw(get(await world.replying(hints, 0.05, OK)))) == hints + OK


@pytest.mark.parametrize("target_says_100", [True, False])
async def test_expect_continue_does_not_stall(world, gateway, target_says_100):
    async def target(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 100 Continue\r\n\r\n" * target_says_100)
        writer.write(OK[:-2] + await reader.readexactly(2))

    fields = "Expect: 100-continue\r\nContent-Length: 2\r\n"
    reader, writer = await gateway.open(get(await world.script(target), fields=fields, method="PUT"))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"hi")
    assert unstamped(await reader.read()) == OK[:-2] + b"hi"


async def test_an_early_401_arrives_and_the_unsent_body_is_never_taken_for_a_request(world, gateway):
    site = await world.site()
    port = await world.replying(b"HTTP/1.1 401 Who\r\nContent-Length: 0\r\n\r\n", hold=True)
    smuggled = get(site.port)
    request = get(port, fields=f"Content-Length: {len(smuggled)}\r\n", method="POST")
    reader, writer = await gateway.open(request.replace(b"close", b"keep-alive"))
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 401 Who")
    writer.write(smuggled)
    assert await reader.read() == b""
    assert site.hits == []


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_upgrade_without_connect(world, scheme):
    site, gateway = await world.site(), await world.gateway([await world.upstream(scheme=scheme)])
    async with world.client.ws_connect(site.url("/ws"), proxy=gateway.proxy) as socket:
        await socket.send_str("ping")
        assert await socket.receive_str() == "ping"
    await gateway.quiet()


async def test_upgrade_through_an_upstream_that_allows_connect_only_to_443(world):
    async def upstream(reader, writer):
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"CONNECT"):
            return writer.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        writer.write(b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nfirst ")
        return writer.write(await reader.readexactly(5))

    gateway = await world.gateway([await world.script(upstream)])
    request = get(80, fields="Upgrade: websocket\r\n").replace(b"close", b"Upgrade")
    reply = await gateway.raw(request + b"early")
    assert (
        unstamped(reply) == b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nfirst early"
    )


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


async def test_chunked_body_keeps_its_trailers(world, gateway):
    body = b"5\r\nhello\r\n0\r\nX-Sum: 1\r\n\r\n"
    assert (
        unstamped(await gateway.raw(get(await world.replying(CHUNKED + body, hold=True)))) == CHUNKED + body
    )


async def test_chunked_body_is_unchunked_for_http_10(world, gateway):
    port = await world.replying(CHUNKED + b"2\r\nhe\r\n", 0.02, b"3\r\nllo\r\n0\r\n\r\n")
    reply = await gateway.raw(get(port).replace(b"HTTP/1.1", b"HTTP/1.0"))
    assert unstamped(reply) == b"HTTP/1.1 200 OK\r\n\r\nhello"


async def test_chunked_body_cut_short_is_seen_to_be_cut(world, gateway):
    reply = await gateway.raw(get(await world.replying(CHUNKED + b"5\r\nhello\r\n", 0.02)))
    assert unstamped(reply) == CHUNKED + b"5\r\nhello\r\n"


async def test_close_delimited_body_that_stalls_ends_in_a_reset(world):
    gateway = await world.gateway([await world.upstream()], budget={"stall": "200ms"})
    whole = await world.replying(b"HTTP/1.0 200 OK\r\n\r\nall of it")
    assert (await gateway.raw(get(whole))).endswith(b"\r\n\r\nall of it")
    with pytest.raises(ConnectionResetError):
        await gateway.raw(get(await world.replying(b"HTTP/1.0 200 OK\r\n\r\nsome", hold=True)))


async def test_bytes_after_a_response_reach_no_one(world):
    forged = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nforged"
    gateway = await world.gateway([await world.replying(OK + forged, hold=True)])
    for _ in range(2):
        assert unstamped(await gateway.raw(get(80))) == OK


async def test_https_in_absolute_form_is_fetched_through_a_tunnel_and_verified(world):
    upstream, site = await world.upstream(), await world.site()
    gateway = await world.gateway([upstream])
    request = "GET https://{0}:{1}/ HTTP/1.1\r\nHost: {0}\r\nConnection: close\r\n\r\n".format
    assert upstream.exit.encode() in await gateway.raw(request("site.test", site.tls_port).encode())
    assert upstream.asked[0].method == "CONNECT"
    reply = await gateway.raw(request("impostor.test", site.tls_port).encode())
    assert reply.startswith(b"HTTP/1.1 502 Bad Gateway: target_tls")
    assert await gateway.states() == ["eligible"]


async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()


async def test_bytes_in_the_same_packet_as_connect_are_delivered_once(world, gateway):
    reader, writer = await gateway.open(
        b"CONNECT site.test:%d HTTP/1.0\r\n\r\nearly" % await world.script(echo)
    )
    await reader.readuntil(b"\r\n\r\n")
    writer.write(b" late")
    writer.write_eof()
    assert await reader.read() == b"early late"


async def test_bytes_after_a_refused_connect_are_never_parsed(world):
    site = await world.site()
    gateway = await world.gateway([await world.upstream(refuses={"refused.test"})])
    reply = await gateway.raw(b"CONNECT refused.test:443 HTTP/1.0\r\n\r\n" + get(site.port))
    assert reply.count(b"HTTP/1.1 ") == 1
    assert site.hits == []


@pytest.mark.parametrize(
    "pieces",
    [
        [b"HTTP/1.1 200 OK\r\n\r\nbanner"],
        [b"HTTP/1.1 20", 0.02, b"0 OK\r\n\r", 0.02, b"\nban", 0.02, b"ner"],
        [b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nbanner"],
        [b"HTTP/1.0 200\nTransfer-Encoding: chunked\n\nbanner"],
    ],
)
async def test_the_upstreams_200_in_any_shape_loses_nothing(world, pieces):
    gateway = await world.gateway([await world.replying(*pieces)])
    reply = await gateway.raw(b"CONNECT mail.test:25 HTTP/1.0\r\n\r\n")
    assert unstamped(reply) == b"HTTP/1.1 200 Connection established\r\n\r\nbanner"


@pytest.mark.parametrize("target", ["h.test:443", "[::1]:443", "under_score.test:443", "xn--a.test:443"])
async def test_connect_always_goes_upstream_with_host_and_brackets(world, target):
    heard = []
    gateway = await world.gateway([await world.replying(b"HTTP/1.1 200 OK\r\n\r\nhi", heard=heard)])
    await gateway.raw(f"CONNECT {target} HTTP/1.0\r\n\r\n".encode())
    assert heard == [f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode()]


async def test_answer_arrives_after_the_client_half_closes_a_tunnel(world, gateway):
    async def target(reader, writer):
        question = await reader.read()
        await asyncio.sleep(0.1)
        writer.write(question.upper())

    reader, writer = await gateway.tunnel(await world.script(target))
    writer.write(b"question")
    writer.write_eof()
    assert await reader.read() == b"QUESTION"
    await gateway.quiet()


async def test_answer_arrives_after_the_client_half_closes_a_plain_request(world, gateway):
    reader, writer = await gateway.open(get(await world.replying(0.1, OK)).replace(b"close", b"keep-alive"))
    writer.write_eof()
    assert unstamped(await reader.read()) == OK


@pytest.mark.parametrize("tls", [False, True])
async def test_bulk_through_a_tunnel_is_intact_and_counted(world, tls):
    upstream = await world.upstream(scheme="https", tls=server_tls()) if tls else await world.upstream()
    gateway, data = await world.gateway([upstream]), random.Random(2).randbytes(40_000_000)
    reader, writer = await gateway.tunnel(await world.script(echo))
    writer.write(data)
    await asyncio.sleep(0.2)  # let every buffer on the way fill up
    assert hashlib.sha256(await reader.readexactly(len(data))).digest() == hashlib.sha256(data).digest()
    assert (await gateway.view(upstream))["bytes"] == 2 * len(data)


@pytest.mark.parametrize("tunnel", [False, True])
async def test_a_slow_reader_holds_back_the_target(world, gateway, tunnel):
    sent = []

    async def flood(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n")
        while len(sent) < 1000:
            writer.write(bytes(1_000_000))
            sent.append(1)
            await writer.drain()

    port = await world.script(flood)
    _, writer = await gateway.tunnel(port) if tunnel else await gateway.open()
    writer.write(get(port))
    await until(lambda: sent)
    await asyncio.sleep(0.7)
    assert len(sent) < 150  # megabytes: what the kernel's buffers on three hops may hold
