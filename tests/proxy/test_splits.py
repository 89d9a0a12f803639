"""Messages split at any byte read the same as whole ones, and junk is refused, never a crash."""

import asyncio
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failed
from gateway.policy.model.options import NO_OPTIONS
from gateway.policy.model.spec import Spec
from gateway.proxy import socks
from gateway.upstream.alarms import Alarms
from gateway.upstream.bodies import body_of
from gateway.upstream.diagnosis import NETWORK_ERRORS
from gateway.upstream.heads import read_head
from gateway.upstream.hello import NoHello, read_hello
from gateway.upstream.link import Link
from gateway.upstream.protocols import protocol_of
from tests.kit import client_hello
from tests.policy.bench import Bench

HELLO = client_hello()
REPLIES = {
    "http": b"HTTP/1.1 100 Wait\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n",
    "socks4a": b"\0\x5a\0\0\0\0\0\0",
    "socks5": b"\5\2\1\0\5\0\0\3\4name\0\0",
}


class Sink(asyncio.Transport):
    def is_closing(self):
        return True


@st.composite
def splits(draw, data):
    cuts = sorted(draw(st.sets(st.integers(1, len(data) - 1), max_size=12)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def fed(pieces, read):
    """What `read(link)` returns when these pieces arrive one by one, and what it left unread."""

    async def run():
        link = Link(Alarms())
        link.connection_made(Sink())
        reading = asyncio.ensure_future(read(link))
        for piece in pieces:
            await asyncio.sleep(0)
            link.data_received(piece)
        link.connection_lost(None)
        return await reading, link.buffer

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(run())


async def response(link):
    head = await read_head(link)
    body, content = body_of(head, "GET"), b""
    while not body.done:
        content += body.feed(data) if (data := await link.read()) else body.end() or b""
    return head.lines, content, body.trailers


def handshake(scheme):
    bench = Bench([Spec(scheme, "192.0.2.1", 1)])
    attempt = Attempt(bench.upstreams[0], 0, 0)
    attempt.credentials = ("al", "pw")
    return lambda link: protocol_of(attempt.upstream.spec).handshake(bench.job(), attempt, link)


@given(st.data(), st.binary(min_size=1, max_size=200), st.sampled_from([b"\r\n", b"\n"]))
def test_responses(data, content, newline):
    framing, body, trailers = data.draw(
        st.sampled_from(
            [
                (b"Content-Length: %d" % len(content), content, b""),
                (
                    b"Transfer-Encoding: chunked",
                    newline.join([b"%x;x=y" % len(content), content, b"0", b"A: b", b"", b""]),
                    b"A: b\r\n",
                ),
                (b"X-Until: close", content, b""),
            ]
        )
    )
    head = newline.join([b"HTTP/1.0 200 OK", b"X-Folded: a", b"\tb", framing, b"", b""])
    lines = [b"HTTP/1.1 200 OK", b"X-Folded: a b", framing]
    assert fed(data.draw(splits(head + body)), response)[0] == (lines, content, trailers)


@given(st.data(), st.sampled_from(list(REPLIES)))
def test_handshakes_leave_what_follows(data, scheme):
    assert fed(data.draw(splits(REPLIES[scheme] + b"banner")), handshake(scheme)) == (None, b"banner")


@given(splits(b"\5\2\0\2\1\2al\2pw\5\1\0\3\x09site.test\1\xbbearly"))
def test_a_socks_client(pieces):
    logins = []
    read = fed(pieces, lambda link: socks.negotiate(link, lambda login: logins.append(login) or NO_OPTIONS))
    assert (read, logins) == (((("site.test", 443), NO_OPTIONS), b"early"), [("al", "pw")])


@given(splits(HELLO[5:]), st.floats(0, 1, exclude_max=True))
def test_a_hello_in_any_records_is_whole_only_at_its_last_byte(records, fraction):
    data = b"".join(HELLO[:3] + len(record).to_bytes(2) + record for record in records)
    assert read_hello(data[: int(len(data) * fraction)]) is NoHello.PARTIAL
    assert read_hello(data).message == HELLO[5:]
    assert read_hello(data + b"\x17") is NoHello.OTHER


@given(st.data(), st.sampled_from(list(REPLIES)), st.binary(max_size=30))
def test_a_damaged_reply_is_a_failure_or_leaves_only_its_own_bytes(data, scheme, junk):
    damaged = REPLIES[scheme][: data.draw(st.integers(0, len(REPLIES[scheme])))] + junk
    with suppress(Failed, *NETWORK_ERRORS):
        assert damaged.endswith(fed([damaged], handshake(scheme))[1])
