"""HTTP/2 in opened HTTPS: what is carried, and how streams go through the attempt loop."""

import asyncio
import json
import os
from itertools import count

import grpc
import pytest
from aiohttp import web
from h2.connection import AllowedStreamIDs
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hpack import NeverIndexedHeaderTuple
from hyperframe.frame import GoAwayFrame

from gateway.demo.fleet import FakeUpstream, Mode
from tests.kit import authority, server_tls, until
from tests.proxy.decrypted import intercepting
from tests.proxy.http2 import http2_client, http2_site, offering_http2, settled

MB = 2**20
RETRYING = {"*": {"retry_blocked": True}}


async def both_sides(world, upstreams=1, user="session-a", site_settings=None, settings=None, **config):
    site, upstreams = await http2_site(world, site_settings), await world.upstreams(upstreams)
    gateway = await intercepting(world, upstreams, **config)
    return site, gateway, await http2_client(world, gateway, site.port, user, settings)


async def nobody_is_charged(gateway):
    await gateway.quiet()
    upstreams = gateway.pool.upstreams.values()
    is_well = [
        u.health.state == "eligible" and not (u.score.failures or u.score.error_rate) for u in upstreams
    ]
    return all(is_well) and not gateway.engine.blocks.by_site


async def test_fields_arrive_as_they_were_sent_each_way(world):
    site, _, client = await both_sides(world)
    answer = [(":status", "200"), ("z", "1"), ("set-cookie", "a=1"), ("a", ""), ("set-cookie", "b=2")]

    async def handler(peer, id, request):
        peer.head(id, [(":status", "103"), ("link", "</a.css>")])
        peer.head(id, answer, end=True)

    site.handler = handler
    pseudo = [(":path", "/a%2Fb?"), (":scheme", "https"), (":method", "GET"), (":authority", "site.test")]
    fields = [("z", "1"), ("cookie", "a=1"), ("te", "trailers"), ("cookie", "b=2")]
    client.head(
        1, [*pseudo, *fields, ("proxy-authorization", "x")], True, priority_weight=42, priority_exclusive=True
    )
    reply = await client.whole(1)
    assert site.requests[0].fields == pseudo + fields
    assert (site.requests[0].priority.weight, site.requests[0].priority.exclusive) == (42, True)
    assert [field for field in reply.fields if not field[0].startswith("rotagate-")] == answer
    assert reply.interim == [{":status": "103", "link": "</a.css>"}]


async def test_a_head_that_needs_several_frames_passes_each_way_with_its_priority(world):
    site, _, client = await both_sides(world)
    large = os.urandom(25_000).hex()
    site.handler = lambda peer, id, request: peer.respond(id, fields=[("large", large)])
    # h2 leaves no room in its first frame for the priority, so the head is split before that is added.
    client.h2.max_outbound_frame_size = 16_000
    client.h2._begin_new_stream(1, AllowedStreamIDs.ODD)
    client.h2.max_outbound_frame_size = 16_384
    pseudo = [(":method", "GET"), (":authority", "site.test"), (":scheme", "https"), (":path", "/")]
    client.head(1, [*pseudo, ("large", large)], end=True, priority_weight=256)
    reply = await client.whole(1)
    assert (site.requests[0]["large"], site.requests[0].priority.weight) == (large, 256)
    assert (reply["large"], reply.body) == (large, b"page")


async def test_a_field_that_must_not_be_compressed_is_not_on_either_side(world):
    site, _, client = await both_sides(world)
    fields = [NeverIndexedHeaderTuple("secret", "1"), ("plain", "2")]
    site.handler = lambda peer, id, request: peer.respond(id, fields=fields)
    reply = await client.get(fields=fields)
    assert site.requests[0].never_indexed == reply.never_indexed == ["secret"]


async def test_a_target_cannot_send_our_own_fields(world):
    site, _, client = await both_sides(world)
    site.handler = lambda peer, id, request: peer.respond(id, fields=[("rotagate-upstream", "forged")])
    assert ("rotagate-upstream", "forged") not in (await client.get()).fields


async def test_frames_may_be_padded_and_may_come_a_byte_at_a_time(world):
    _, _, client = await both_sides(world)
    await client.get()  # The client then has no settings left to acknowledge in the middle of a frame.
    id = client.start(method="POST", end=False)
    client.h2.send_data(id, b"plain ")
    client.h2.send_data(id, b"padded ", pad_length=7)
    client.h2.send_data(id, b"last", end_stream=True)
    for byte in client.h2.data_to_send():
        client.writer.write(bytes([byte]))
        await asyncio.sleep(0.002)
    assert (await client.whole(id)).body == b"plain padded last"


async def test_a_connection_opens_as_the_clients_did_and_is_shared_only_with_its_like(world):
    site, gateway = await http2_site(world), await intercepting(world, await world.upstreams(1))
    openings = []
    for update in (1000, 2000, 1000):
        client = await http2_client(world, gateway, site.port, "session-a", {4: 131072, 1: 65536, 0x9: 1})
        client.h2.increment_flow_control_window(update)
        client.h2.prioritize(3, weight=201)
        client.h2.highest_outbound_stream_id = 3
        assert (await client.get(priority_depends_on=3)).status == 200
        openings.append(update)
    assert [request.priority.depends_on for request in site.requests] == [3, 3, 3]
    assert len(site.connections) == 2
    for connection, update in zip(site.connections, openings, strict=False):
        settings, window, priority = connection.events[:3]
        assert [(id, s.new_value) for id, s in settings.changed_settings.items()] == list(
            client.h2.local_settings.items()
        )
        assert (window.delta, priority.stream_id, priority.weight) == (update, 3, 201)


async def test_each_stream_gets_its_own_pick(world):
    _, _, client = await both_sides(world, upstreams=4, user=None, strategy="round_robin")
    replies = await asyncio.gather(*(client.get() for _ in range(8)))
    assert len({reply.body for reply in replies}) == 4


async def test_each_stream_gets_a_new_exit_from_an_endpoint(world):
    site, numbers = await http2_site(world), count(1)
    endpoint = await world.upstream(new_exit=lambda: FakeUpstream(exit=f"127.3.0.{next(numbers)}"))
    client = await http2_client(world, await intercepting(world, [endpoint]), site.port)
    assert len({reply.body for reply in await asyncio.gather(*(client.get() for _ in range(3)))}) == 3


async def test_a_burst_on_one_session_opens_one_connection(world):
    site, _, client = await both_sides(world, upstreams=3)
    replies = await asyncio.gather(*(client.get(f"/{n}") for n in range(60)))
    assert ({reply.status for reply in replies}, len(site.connections)) == ({200}, 1)


async def test_sessions_share_no_connection(world):
    site, gateway, client = await both_sides(world)
    await asyncio.gather(client.get(), (await http2_client(world, gateway, site.port, "session-b")).get())
    assert len(site.connections) == 2


async def test_a_burst_shares_the_failure_of_the_connection_that_it_waited_for(world):
    site, upstream = await http2_site(world), await world.upstream(Mode.NO_EXIT, round_trip=0.05)
    client = await http2_client(world, await intercepting(world, [upstream]), site.port, "session-a")
    replies = await asyncio.gather(*(client.get() for _ in range(30)))
    assert {reply.status for reply in replies} == {502}
    assert json.loads(replies[-1].body)["attempts"][0]["failure"] == "tunnel_refused"
    assert len(upstream.asked) < 30


async def test_a_targets_limit_on_streams_leads_to_more_connections(world):
    site, _, client = await both_sides(world, site_settings={SettingCodes.MAX_CONCURRENT_STREAMS: 2})
    await client.get()

    async def slow(peer, id, request):
        await until(lambda: len(site.requests) == 5)
        await peer.respond(id)

    site.handler = slow
    ids = [client.start() for _ in range(3)]
    await until(lambda: len(site.requests) == 4)
    assert {(await client.whole(id)).status for id in (client.start(), *ids)} == {200}


async def test_a_blocked_stream_is_tried_through_another_upstream(world):
    site, gateway, client = await both_sides(world, upstreams=2, user=None, sites=RETRYING)

    async def challenge_once(peer, id, request):
        is_first = len(site.requests) == 1
        await peer.respond(
            id, status=403 if is_first else 200, fields=[("cf-mitigated", "challenge")] * is_first
        )

    site.handler = challenge_once
    assert ((await client.get()).status, len(site.connections)) == (200, 2)
    assert len(gateway.engine.blocks.by_site["site.test"]) == 1


async def test_an_http2_client_reaches_a_target_that_speaks_only_http1(world):
    site, heard = await world.site(), []

    async def handler(request):
        heard.append((list(request.headers.items()), await request.content.read()))
        response = web.StreamResponse(headers={"Keep-Alive": "timeout=5", "X-Mixed-Case": "1"})
        await response.prepare(request)
        await response.write(b"chunked page")
        return response

    site.handler = handler
    client = await http2_client(world, await intercepting(world, await world.upstreams(2)), site.tls_port)
    reply = await client.get(fields=[("cookie", "a=1"), ("x", "1"), ("cookie", "b=2"), ("te", "trailers")])
    assert heard[0] == ([("Host", "site.test"), ("Cookie", "a=1; b=2"), ("x", "1")], b"")
    assert (reply.body, reply["x-mixed-case"]) == (b"chunked page", "1")
    assert not {"transfer-encoding", "keep-alive"} & dict(reply.fields).keys()
    for content in (b"", b"small", os.urandom(MB // 2)):
        for fields in ([], [("content-length", str(len(content)))]):
            assert (await client.post(content, fields=fields)).status == 200
            assert heard[-1][1] == content


async def test_an_http1_client_reaches_a_target_that_chooses_http2(world):
    site = await http2_site(world)

    async def handler(peer, id, request):
        await peer.whole(id)
        peer.head(id, [(":status", "200")])
        await peer.send(id, request.body, end=False)
        peer.head(id, [("sum", "1")], end=True)

    site.handler = handler
    reader, writer = await offering_http2(await intercepting(world, await world.upstreams(2)), site.port)
    writer.write(b"POST /a HTTP/1.1\r\nHost: site.test\r\nX: 1\r\nTransfer-Encoding: chunked\r\n\r\n")
    writer.write(b"2\r\nhi\r\n0\r\n\r\n")
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200 \r\nTransfer-Encoding: chunked\r\n")
    assert await reader.readuntil(b"\r\n\r\n") == b"2\r\nhi\r\n0\r\nsum: 1\r\n\r\n"
    assert [value for _, value in site.requests[0].fields] == ["POST", "https", "site.test", "/a", "1"]


@pytest.mark.parametrize(("method", "status"), [("HEAD", "200"), ("GET", "304"), ("GET", "204")])
async def test_a_length_with_no_content_is_passed_on(world, method, status):
    site, _, client = await both_sides(world)

    async def handler(peer, id, request):
        peer.head(id, [(":status", status), ("content-length", "5")], end=True)

    site.handler = handler
    reply = await client.get(method=method)
    assert (reply[":status"], reply["content-length"], reply.ended) == (status, "5", True)


async def test_trailers_go_both_ways(world):
    site, _, client = await both_sides(world)

    async def handler(peer, id, request):
        await peer.whole(id)
        peer.head(id, [(":status", "200")])
        peer.head(id, request.trailers, end=True)

    site.handler = handler
    id = client.start(method="POST", end=False)
    await client.send(id, b"body", end=False)
    await until(lambda: site.requests)
    client.head(id, [("sum", "1")], end=True)
    assert (await client.whole(id)).trailers == [("sum", "1")]


async def test_trailers_reach_and_come_from_an_http1_target(world):
    heard = []

    async def target(reader, writer):
        heard.append(await reader.readuntil(b"sum: 1\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nSum: 2\r\n\r\n")

    gateway = await intercepting(world, await world.upstreams(2))
    client = await http2_client(world, gateway, await world.script(target, tls=server_tls()))
    id = client.start(method="POST", end=False)
    await client.send(id, b"body", end=False)
    client.head(id, [("sum", "1")], end=True)
    assert (await client.whole(id)).trailers == [("sum", "2")]
    assert heard[0].endswith(b"Transfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\nsum: 1\r\n\r\n")


async def test_grpc_works(world):
    async def shout(requests, context):
        async for request in requests:
            yield request.upper()

    async def refuse(request, context):
        await context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")

    methods = {
        "Shout": grpc.stream_stream_rpc_method_handler(shout),
        "Refuse": grpc.unary_unary_rpc_method_handler(refuse),
    }
    server, leaf = (
        grpc.aio.server([], [grpc.method_handlers_generic_handler("t", methods)]),
        authority().issue_cert("site.test"),
    )
    pair = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    await server.start()
    world.push_async_callback(server.stop, None)
    gateway = await intercepting(world, await world.upstreams(2))
    trust = grpc.ssl_channel_credentials(gateway.gateway.certificates.pem.encode())
    async with grpc.aio.secure_channel(
        f"site.test:{port}", trust, [("grpc.http_proxy", gateway.proxy)]
    ) as channel:
        call = channel.stream_stream("/t/Shout")(timeout=10)
        for message in (b"one", b"x" * MB, b"three"):
            await call.write(message)
            assert await call.read() == message.upper()
        await call.done_writing()
        assert await call.code() == grpc.StatusCode.OK
        with pytest.raises(grpc.RpcError) as refused:
            await channel.unary_unary("/t/Refuse")(b"", timeout=10)
    assert (refused.value.code(), refused.value.details()) == (grpc.StatusCode.NOT_FOUND, "no such thing")


@pytest.mark.parametrize("window", [65535, 2**30])
async def test_a_slow_reader_stalls_no_other_stream_and_is_not_buffered_for(world, window):
    """With a large window the client reads nothing from its socket, since nothing else would stop us."""
    site, gateway, client = await both_sides(world, settings={SettingCodes.INITIAL_WINDOW_SIZE: window})
    other, progress = await http2_client(world, gateway, site.port, "session-a", {4: window}), [0]

    async def handler(peer, id, request):
        peer.head(id, [(":status", "200")])
        await peer.send(
            id,
            bytes(100 * MB if request[":path"] == "/large" else 2 * MB),
            progress=progress if request[":path"] == "/large" else None,
        )

    site.handler = handler
    client.h2.increment_flow_control_window(2**30)
    other.h2.increment_flow_control_window(2**30)
    large = client.start("/large")
    client.messages[large].is_read = False
    if window > MB:
        client.writer.transport.pause_reading()
    assert await settled(progress) < 24 * MB
    assert (await (other if window > MB else client).get()).size == 2 * MB
    assert len(site.connections) == 1
    client.messages[large].is_read = True
    client.h2.increment_flow_control_window(4 * MB, large)
    client.flush()
    client.writer.transport.resume_reading()
    assert (await client.whole(large)).size == 100 * MB


async def test_a_slow_target_stalls_no_other_upload_and_is_not_buffered_for(world):
    site, _, client = await both_sides(world)
    progress = [0]

    async def handler(peer, id, request):
        request.is_read = request[":path"] != "/slow"
        await site.answer(peer, id, request)

    site.handler = handler
    upload = asyncio.create_task(
        client.send(client.start("/slow", "POST", end=False), bytes(50 * MB), progress=progress)
    )
    assert await settled(progress) < 2 * MB
    assert (await client.post(bytes(2 * MB))).size == 2 * MB
    upload.cancel()


def go_away(peer, last):
    """h2 would send nothing more after its own GOAWAY."""
    peer.writer.write(GoAwayFrame(last_stream_id=last).serialize())


@pytest.mark.parametrize(
    "refuse", [lambda peer, id: peer.reset(id, ErrorCodes.REFUSED_STREAM), lambda peer, id: go_away(peer, 0)]
)
@pytest.mark.parametrize("fields", [[], [("content-length", "30000")]])
async def test_a_post_that_the_target_proves_unprocessed_is_sent_again(world, refuse, fields):
    site, gateway, client = await both_sides(world)
    content = os.urandom(30000)

    async def handler(peer, id, request):
        if len(site.requests) > 1:
            return await site.answer(peer, id, request)
        await peer.until(lambda: request.size)
        return refuse(peer, id)

    site.handler = handler
    id = client.start(method="POST", fields=fields, end=False)
    await client.send(id, content[:10000], end=False)
    await asyncio.sleep(0.2)
    await client.send(id, content[10000:])
    assert ((await client.whole(id)).body, len(site.requests)) == (content, 2)
    assert await nobody_is_charged(gateway)


@pytest.mark.parametrize(
    ("size", "end"),
    [
        (10, lambda peer, id: peer.reset(id, ErrorCodes.INTERNAL_ERROR)),
        (10, lambda peer, id: (go_away(peer, id), peer.writer.close())),
        (2 * MB, lambda peer, id: peer.reset(id, ErrorCodes.REFUSED_STREAM)),
    ],
)
async def test_a_post_that_may_have_been_processed_or_was_not_kept_is_not_sent_again(world, size, end):
    site, _, client = await both_sides(world, upstreams=3, user=None)

    async def handler(peer, id, request):
        await peer.until(lambda: request.size == size)
        end(peer, id)

    site.handler = handler
    id = client.start(method="POST", end=False)
    await until(lambda: site.requests)
    await client.send(id, bytes(size), end=False)
    reply = await client.whole(id)
    assert (reply.status, len(site.requests)) == (502, 1)
    assert (b"too large to keep" if size > MB else b"not sent again") in reply.body


async def test_a_target_that_refuses_every_stream_is_not_asked_for_ever(world):
    site, _, client = await both_sides(world, user=None)

    async def handler(peer, id, request):
        peer.reset(id, ErrorCodes.REFUSED_STREAM)

    site.handler = handler
    assert ((await client.get()).status, len(site.requests)) == (502, 8)


async def test_streams_that_are_open_at_a_goaway_finish_and_new_ones_go_elsewhere(world):
    site, _, client = await both_sides(world)

    async def handler(peer, id, request):
        if request[":path"] == "/first":
            go_away(peer, id)
            await until(lambda: len(site.requests) == 2)
        await peer.respond(id, bytes(3 * MB))

    site.handler = handler
    first = client.start("/first")
    await until(lambda: site.requests)
    await asyncio.sleep(0.05)
    assert [(await client.get()).size, (await client.whole(first)).size] == [3 * MB, 3 * MB]
    assert (len(site.connections), len(site.requests)) == (2, 2)
    await until(lambda: site.connections[0].is_closed)


@pytest.mark.parametrize("has_begun", [False, True])
async def test_a_cancel_ends_the_attempt_and_costs_nobody(world, has_begun):
    site, gateway, client = await both_sides(world)
    await client.get()

    async def handler(peer, id, request):
        if has_begun:
            peer.head(id, [(":status", "200")])

    site.handler = handler
    id = client.start()
    await asyncio.sleep(1.2)
    client.reset(id, ErrorCodes.CANCEL)
    await until(lambda: site.requests[1].reset == ErrorCodes.CANCEL)
    assert await nobody_is_charged(gateway)
    site.handler = site.answer
    assert ((await client.get()).status, len(site.connections)) == (200, 1)


async def test_a_client_that_closes_cancels_its_streams(world):
    site, gateway, client = await both_sides(world)
    site.handler = lambda peer, id, request: asyncio.sleep(0)
    client.start()
    await until(lambda: site.requests)
    client.writer.transport.abort()
    await until(lambda: site.requests[0].reset == ErrorCodes.CANCEL)
    await gateway.quiet()


async def test_a_connection_that_has_fallen_silent_takes_no_more_requests(world):
    site, _, client = await both_sides(world, budget={"response": 0.3})
    await client.get()
    await asyncio.sleep(0.05)
    site.connections[0].writer.transport.pause_reading()
    assert ((await client.get()).status, len(site.connections)) == (200, 2)


@pytest.mark.parametrize(
    "cut", [lambda peer, id: peer.reset(id, ErrorCodes.INTERNAL_ERROR), lambda peer, id: peer.writer.close()]
)
async def test_a_body_that_is_cut_is_reset_at_the_client(world, cut):
    site, _, client = await both_sides(world)

    async def handler(peer, id, request):
        peer.head(id, [(":status", "200")])
        await peer.send(id, b"half", end=False)
        await until(lambda: client.messages[1].size)
        cut(peer, id)

    site.handler = handler
    reply = await client.get()
    assert (reply.body, reply.ended, reply.reset) == (b"half", False, ErrorCodes.INTERNAL_ERROR)


async def test_a_push_is_declined(world):
    site, _, client = await both_sides(world)

    async def handler(peer, id, request):
        peer.h2.push_stream(id, 2, request.fields)
        peer.head(2, [(":status", "200")])
        await peer.respond(id)

    site.handler = handler
    assert (await client.get()).body == b"page"
    await until(lambda: site.connections[0].messages[2].reset == ErrorCodes.CANCEL)


async def test_at_a_stop_open_streams_finish_and_the_client_is_told_to_go_away(world):
    site, gateway, _ = await both_sides(world, drain="5s")
    reader, writer = await offering_http2(gateway, site.port)

    async def handler(peer, id, request):
        await asyncio.sleep(0.3)
        await peer.respond(id, b"last page")

    site.handler = handler
    request = b"\x82\x87\x84\x01\x09site.test"  # GET https://site.test/
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0" + b"\0\0\x0e\1\5\0\0\0\1" + request)
    await until(lambda: site.requests)
    _, received = await asyncio.gather(gateway.stop(), reader.read())
    assert received.index(GoAwayFrame(last_stream_id=1).serialize()) < received.index(b"last page")


async def test_at_a_stop_the_last_bytes_wait_for_the_clients_window(world):
    site, gateway, client = await both_sides(world, drain="5s")
    site.handler = lambda peer, id, request: peer.respond(id, bytes(200_000))
    reply = client.messages[client.start()]
    reply.is_read = False
    await until(lambda: reply.size == 65535)
    stopping = asyncio.create_task(gateway.stop())
    received = bytearray()
    client.h2.receive_data = lambda data: received.extend(data) or []  # h2 takes nothing after a GOAWAY.
    await asyncio.sleep(0.3)
    client.h2.increment_flow_control_window(MB, 1)
    client.h2.increment_flow_control_window(MB)
    client.flush()
    await stopping
    await until(lambda: client.is_closed)
    assert len(received) > 200_000 - 65535


async def test_a_stream_that_is_waiting_goes_on_when_a_slow_reader_narrows_the_windows(world):
    chrome = {SettingCodes.INITIAL_WINDOW_SIZE: 6 * MB}
    site, gateway, client = await both_sides(world, settings=chrome)
    slow, progress = await http2_client(world, gateway, site.port, "session-a", chrome), [0]
    go_on = asyncio.Event()

    async def handler(peer, id, request):
        peer.head(id, [(":status", "200")])
        if request[":path"] == "/large":
            return await peer.send(id, bytes(30 * MB), progress=progress)
        for _ in range(16):
            await peer.send(id, bytes(MB // 8), end=False)
            await asyncio.sleep(0.01)
        await go_on.wait()
        return await peer.send(id, b"end")

    site.handler = handler
    for each in (client, slow):
        each.h2.increment_flow_control_window(15 * MB)
    waiting = client.start()
    await until(lambda: client.messages[waiting].size == 2 * MB)
    slow.writer.transport.pause_reading()
    slow.start("/large")
    await settled(progress)
    go_on.set()
    assert (await client.whole(waiting)).ended


async def test_a_client_that_allows_huge_frames_is_sent_small_ones(world):
    """One write of many megabytes would look like a flood that the client had not read."""
    settings = {SettingCodes.INITIAL_WINDOW_SIZE: 2**30, SettingCodes.MAX_FRAME_SIZE: 2**24 - 1}
    site, _, client = await both_sides(world, settings=settings)
    site.handler = lambda peer, id, request: peer.respond(id, bytes(200_000))
    client.h2.increment_flow_control_window(2**30)
    client.h2.max_inbound_frame_size = 2**16  # It hangs up on a larger one.
    assert (await client.get()).size == 200_000


async def test_one_failed_opening_is_charged_once_however_many_wait_for_it(world):
    site, upstream = await http2_site(world), await world.upstream(round_trip=0.05, login=("al", "secret1"))
    gateway = await intercepting(world, [upstream], standby=False)
    await (await http2_client(world, gateway, site.port)).get()
    upstream.next_replies.append(b"HTTP/1.1 503 No\r\n\r\n")
    client = await http2_client(world, gateway, site.port, "session-a")
    assert {reply.status for reply in await asyncio.gather(*(client.get() for _ in range(30)))} == {200}
    assert not any(upstream.vendor.has_throttled for upstream in gateway.pool.upstreams.values())


async def test_one_cut_connection_is_one_fault(world):
    site, gateway, client = await both_sides(world, upstreams=2, user=None, strategy="round_robin")
    for _ in range(6):
        await client.get()

    async def handler(peer, id, request):
        if peer is not site.connections[0]:
            return await peer.respond(id)
        peer.head(id, [(":status", "200"), ("content-length", "10")])
        return await peer.send(id, b"half", end=False)

    site.handler = handler
    ids = [client.start(f"/{n}") for n in range(20)]
    await until(lambda: len(site.requests) == 26)
    await asyncio.sleep(0.05)
    site.connections[0].writer.close()
    assert {(await client.whole(id)).body for id in ids} == {b"page"}
    await gateway.quiet()
    assert sorted(upstream["failures"] for upstream in await gateway.upstreams()) == [0, 1]


async def test_a_sites_reset_of_a_get_is_retried_and_costs_nobody(world):
    site, gateway, client = await both_sides(world, upstreams=2, user=None)

    async def handler(peer, id, request):
        site.handler = site.answer
        peer.reset(id, ErrorCodes.INTERNAL_ERROR)

    site.handler = handler
    assert (await client.get()).status == 200
    assert await nobody_is_charged(gateway)


@pytest.mark.parametrize("is_dead", [False, True])
async def test_after_a_cancel_a_ping_shows_whether_the_connection_is_dead(world, monkeypatch, is_dead):
    monkeypatch.setattr("gateway.upstream.http2.target.PING_TIME", 0.2)
    site, _, client = await both_sides(world)
    await client.get()
    await asyncio.sleep(0.05)
    site.handler = lambda *_: asyncio.sleep(0)
    if is_dead:
        site.connections[0].writer.transport.pause_reading()
    id = client.start()
    await asyncio.sleep(0.4)
    client.reset(id, ErrorCodes.CANCEL)
    await asyncio.sleep(0.4)
    site.handler = site.answer
    assert ((await asyncio.wait_for(client.get(), 2)).status, len(site.connections)) == (
        200,
        2 if is_dead else 1,
    )


async def test_a_small_body_that_never_comes_gets_a_408(world):
    site, _, client = await both_sides(world, budget={"stall": 0.3})
    reply = await client.get(method="POST", fields=[("content-length", "10")], end=False)
    assert (reply.status, site.requests) == (408, [])


async def test_a_transfer_coding_that_http2_lacks_is_an_error(world):
    async def target(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n1\r\nz\r\n0\r\n\r\n")

    gateway = await intercepting(world, await world.upstreams(2))
    client = await http2_client(world, gateway, await world.script(target, tls=server_tls()))
    assert (await client.get()).status == 502


async def test_a_target_that_takes_only_a_few_requests_on_each_connection_gets_them_all(world):
    site, _, client = await both_sides(world)

    async def handler(peer, id, request):
        if id == 3:
            go_away(peer, id)
        if id <= 3:
            await site.answer(peer, id, request)

    site.handler = handler
    replies = await asyncio.gather(*(client.post(b"%d" % n) for n in range(20)))
    assert [reply.body for reply in replies] == [b"%d" % n for n in range(20)]


async def test_a_demand_for_http1_is_passed_to_the_client(world):
    site, gateway, client = await both_sides(world, upstreams=2, user=None)

    async def handler(peer, id, request):
        peer.reset(id, ErrorCodes.HTTP_1_1_REQUIRED)

    site.handler = handler
    assert ((await client.get()).reset, len(site.requests)) == (ErrorCodes.HTTP_1_1_REQUIRED, 1)
    assert await nobody_is_charged(gateway)


async def test_a_client_that_can_take_nothing_at_first_outlasts_the_responses_timer(world):
    port = await world.script(
        lambda reader, writer: _in_two_parts(reader, writer, b"HTTP/1.1 200 OK\r\n\r\nfirst", b" last"),
        tls=server_tls(),
    )
    gateway = await intercepting(world, await world.upstreams(2), budget={"response": 0.2})
    client = await http2_client(world, gateway, port, settings={SettingCodes.INITIAL_WINDOW_SIZE: 0})
    id = client.start()
    await asyncio.sleep(0.5)
    client.h2.increment_flow_control_window(100, id)
    client.flush()
    assert (await client.whole(id)).body == b"first last"


async def _in_two_parts(reader, writer, first, last):
    await reader.readuntil(b"\r\n\r\n")
    writer.write(first)
    await asyncio.sleep(0.1)
    writer.write(last)
