"""HTTP/2 peers that break the rules: fields that could become another request, and floods."""

import asyncio

import pytest
from h2.errors import ErrorCodes
from hyperframe import frame

from gateway.upstream.http2.preface import MAGIC
from tests.kit import server_tls, until
from tests.proxy.decrypted import intercepting
from tests.proxy.http2 import http2_client, http2_site, offering_http2

GET = b"\x82\x87\x84\x01\x09site.test"  # https://site.test/


async def to_http1(world):
    """A client, and the bytes that reach a target which speaks HTTP/1.1."""
    heard = []

    async def target(reader, writer):
        while data := await reader.read(2**16):
            heard.append(data)
            writer.write(b"HTTP/1.1 204 OK\r\n\r\n" if data.startswith(b"GET /good") else b"")

    gateway = await intercepting(world, await world.upstreams(2))
    return await http2_client(world, gateway, await world.script(target, tls=server_tls())), heard


@pytest.mark.parametrize(
    "bad",
    [
        {"fields": [("x", "a\r\nhost: other.test")]},
        {"fields": [("x", "a\nb")]},
        {"fields": [("x", "a\rb")]},
        {"fields": [("x", "a\0b")]},
        {"fields": [("x\r\ny", "a")]},
        {"fields": [("x: y", "a")]},
        {"fields": [("Content-Length", "0")]},
        {"fields": [("transfer-encoding", "chunked")]},
        {"fields": [("connection", "close")]},
        {"fields": [("content-length", "+0")]},
        {"fields": [("content-length", "0"), ("content-length", "5")]},
        {"fields": [(":path", "/other")]},
        {"fields": [("host", "other.test")]},
        {"path": "/ HTTP/1.1\r\n\r\nGET /"},
        {"path": "/a b"},
        {"path": "http://other.test/"},
        {"method": "GET /other HTTP/1.1"},
        {"method": "CONNECT"},
        {"authority": "site.test\r\nx: y"},
        {"authority": "site.test x"},
        {"authority": ""},
    ],
    ids=str,
)
async def test_a_malformed_request_gets_a_400_and_reaches_no_target(world, bad):
    client, heard = await to_http1(world)
    assert (await client.get(**bad)).status == 400
    assert (await client.get("/good")).status == 204
    assert heard == [b"GET /good HTTP/1.1\r\nHost: site.test\r\n\r\n"]


@pytest.mark.parametrize("content", [None, b"short", b"longer than it says\r\n\r\nGET / HTTP/1.1\r\n\r\n"])
@pytest.mark.parametrize("trailers", [None, [("sum", "1")]])
async def test_a_false_length_reaches_no_target(world, content, trailers):
    client, heard = await to_http1(world)
    id = client.start(method="POST", fields=[("content-length", "10")], end=not (content or trailers))
    await asyncio.sleep(0.05)
    if content:
        client.h2.send_data(id, content, end_stream=not trailers)
    if trailers:
        client.h2.send_headers(id, trailers, end_stream=True)
    client.flush()
    assert (await client.get("/good")).status == 204
    assert (client.messages[id].reset, len(heard)) == (ErrorCodes.PROTOCOL_ERROR, 1)


async def test_what_goes_past_a_large_declared_length_reaches_no_target(world):
    client, heard = await to_http1(world)
    id = client.start(method="POST", fields=[("content-length", "100000")], end=False)
    await client.send(id, bytes(100_000), end=False)
    await until(lambda: sum(map(len, heard)) > 100_000)
    await client.send(id, b"GET /smuggled HTTP/1.1\r\n\r\n")
    assert (await client.whole(id)).reset == ErrorCodes.PROTOCOL_ERROR
    assert b"smuggled" not in b"".join(heard)


async def test_a_malformed_trailer_reaches_no_target(world):
    client, heard = await to_http1(world)
    id = client.start(method="POST", end=False)
    await until(lambda: heard)
    client.head(id, [("x", "1\r\n\r\nGET /smuggled HTTP/1.1")], end=True)
    assert (await client.whole(id)).reset == ErrorCodes.PROTOCOL_ERROR
    assert b"smuggled" not in b"".join(heard)


@pytest.mark.parametrize(
    "fields",
    [
        [(":status", "200"), ("x", "1\r\n\r\nHTTP/1.1 200 OK")],
        [(":status", "200"), ("transfer-encoding", "chunked")],
        [(":status", "200 OK\r\nx: 1")],
        [(":status", "200"), ("content-length", "5")],
        [("x", "1")],
    ],
    ids=str,
)
async def test_a_malformed_response_is_not_passed_on_whole(world, fields):
    site = await http2_site(world)

    async def handler(peer, id, request):
        peer.head(id, fields, end=True)

    site.handler = handler
    client = await http2_client(world, await intercepting(world, await world.upstreams(2)), site.port)
    reply = await client.get()
    assert reply.reset == ErrorCodes.INTERNAL_ERROR or reply.status == 502


async def test_a_response_that_goes_past_its_length_fails_only_its_own_stream(world):
    site = await http2_site(world)

    async def handler(peer, id, request):
        peer.head(id, [(":status", "200"), ("content-length", "4")])
        if request[":path"] == "/too-long":
            await peer.send(id, b"too long", end=False)

    site.handler = handler
    gateway = await intercepting(world, await world.upstreams(1))
    client = await http2_client(world, gateway, site.port, "session-a")
    other = client.start(method="POST")
    await until(lambda: site.requests)
    reply = await client.get("/too-long", method="POST")
    assert (reply.reset, reply.body) == (ErrorCodes.INTERNAL_ERROR, b"")
    await site.connections[0].send(1, b"fits")
    assert (await client.whole(other)).body == b"fits"
    assert site.requests[1].reset == ErrorCodes.PROTOCOL_ERROR


def headers(id, block=GET, flags=("END_HEADERS", "END_STREAM")):
    return frame.HeadersFrame(id, block, flags=flags).serialize()


def reset(id):
    return frame.RstStreamFrame(id, ErrorCodes.CANCEL).serialize()


FLOODS = {
    "resets": b"".join(headers(id) + reset(id) for id in range(1, 4000, 2)),
    "resets of one stream": headers(1) + reset(1) * 2000,
    "pings": frame.PingFrame().serialize() * 2000,
    "settings": frame.SettingsFrame().serialize() * 2000,
    "empty content": headers(1, flags=["END_HEADERS"]) + frame.DataFrame(1).serialize() * 2000,
    "continuations": headers(1, flags=[]) + frame.ContinuationFrame(1).serialize() * 100,
    "streams": b"".join(headers(id, flags=["END_HEADERS"]) for id in range(1, 600, 2)),
    "a frame that is too large": headers(1, flags=["END_HEADERS"])
    + frame.DataFrame(1, bytes(20_000)).serialize(),
    "content on no stream": bytes(9),
    "trailers that do not end their stream": headers(1, flags=["END_HEADERS"]) * 2,
    "fields that cannot be decoded": headers(1, b"\xff\x7f"),
    "a large table for us": frame.SettingsFrame(settings={1: 2**21}).serialize(),
    "a large table of its own": headers(1, b"\x3f\xe1\xff\x03" + GET),
    "a compression bomb": headers(1, GET + b"\x40\x01x\x7f\xa1\x1e" + b"a" * 4000 + b"\xbe" * 1000),
}


def goaway_in(data):
    while data:
        found, size = frame.Frame.parse_frame_header(memoryview(data[:9]))
        if isinstance(found, frame.GoAwayFrame):
            found.parse_body(memoryview(data[9 : 9 + size]))
            return found.error_code
        data = data[9 + size :]
    return None


@pytest.mark.parametrize("flood", FLOODS)
async def test_a_flood_ends_its_connection_and_no_other(world, flood):
    site, gateway = await http2_site(world), await intercepting(world, await world.upstreams(2))
    reader, writer = await offering_http2(gateway, site.port)
    writer.write(MAGIC + frame.SettingsFrame().serialize() + FLOODS[flood])
    assert goaway_in(await asyncio.wait_for(reader.read(), 5))
    assert (await (await http2_client(world, gateway, site.port)).get()).status == 200
    assert len(site.requests) == 1


async def test_a_malformed_request_that_is_cancelled_at_once_leaves_its_connection_open(world):
    site, gateway = await http2_site(world), await intercepting(world, await world.upstreams(1))
    client = await http2_client(world, gateway, site.port)
    client.h2.send_headers(1, [(":method", "GET")], end_stream=True)
    client.reset(1, ErrorCodes.CANCEL)
    assert (await client.get()).status == 200


async def test_a_flood_from_a_target_ends_its_connection(world):
    site = await http2_site(world)

    async def handler(peer, id, request):
        peer.writer.write(FLOODS["pings"])

    site.handler = handler
    client = await http2_client(world, await intercepting(world, await world.upstreams(1)), site.port)
    reply = await client.get()
    assert (reply.status, b"ENHANCE_YOUR_CALM" in reply.body) == (502, True)


async def test_a_busy_client_that_cancels_and_pings_is_no_flood(world):
    site, gateway = await http2_site(world), await intercepting(world, await world.upstreams(1))
    client = await http2_client(world, gateway, site.port, "session-a")
    for _ in range(12):
        for _ in range(50):
            client.h2.ping(bytes(8))
            client.reset(client.start(), ErrorCodes.CANCEL)
        assert {reply.status for reply in await asyncio.gather(*(client.get() for _ in range(50)))} == {200}


async def test_an_idle_client_is_told_to_go_away(world, monkeypatch):
    monkeypatch.setattr("gateway.proxy.http2_front.KEEP_ALIVE", 0.2)
    site, gateway = await http2_site(world), await intercepting(world, await world.upstreams(1))

    async def slow(peer, id, request):
        await asyncio.sleep(0.8)
        await peer.respond(id)

    site.handler = slow
    client = await http2_client(world, gateway, site.port)
    assert (await client.get()).status == 200
    await until(lambda: client.is_closed)
    assert client.goaway == ErrorCodes.NO_ERROR
