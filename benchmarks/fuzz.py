"""A short run of atheris on each parser that we wrote: `python -m benchmarks.fuzz [--seconds N] [PARSER...]`.

A parser may refuse its input in its own way. Any other exception stops the run, and the input is printed.
"""

import argparse
import asyncio
import gzip
import subprocess
import sys
from collections.abc import Awaitable, Callable
from compression import zstd
from contextlib import redirect_stderr, suppress
from functools import partial
from io import StringIO
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, cast

import atheris
import brotli

with redirect_stderr(StringIO()), atheris.instrument_imports(include=["gateway", "jh2"]):
    from gateway.checks.health import exit_ip_in
    from gateway.config.errors import ConfigError
    from gateway.config.lists.reader import read_list
    from gateway.config.settings import load_settings
    from gateway.policy.engine import Engine
    from gateway.policy.model.attempt import Attempt
    from gateway.policy.model.environment import Environment
    from gateway.policy.model.failures import Failed, Refused
    from gateway.policy.model.options import Options
    from gateway.policy.model.rules import Rules
    from gateway.policy.model.session import Login, Visitor
    from gateway.policy.model.spec import Spec
    from gateway.policy.model.upstream import Upstream, Vendor
    from gateway.proxy import socks
    from gateway.proxy.answers import SEARCHED
    from gateway.proxy.client import Client
    from gateway.proxy.http2_front import Http2Front
    from gateway.proxy.requests import (
        Decrypted,
        Target,
        authorised,
        basic_credentials,
        checked_target,
        own_request,
        target_of,
    )
    from gateway.signs import retry_after
    from gateway.tasks import Tasks
    from gateway.upstream.alarms import Alarms
    from gateway.upstream.bodies import Framed, body_of
    from gateway.upstream.decoding import decoded
    from gateway.upstream.diagnosis import NETWORK_ERRORS
    from gateway.upstream.fingerprints import Fingerprint
    from gateway.upstream.heads import read_head
    from gateway.upstream.hello import Hello, read_hello
    from gateway.upstream.http2.fields import as_fields, as_lines, head_of
    from gateway.upstream.http2.frames import frame
    from gateway.upstream.http2.preface import MAGIC, Preface
    from gateway.upstream.http2.stream import Stream
    from gateway.upstream.http2.target import TargetConnection
    from gateway.upstream.link import Link
    from gateway.upstream.protocols import protocol_of
    from gateway.upstream.request import Profile

from benchmarks.storm_world import client_hello

PAUSE, LARGE = b"\xfe\xfe", bytes(70_000)  # The second is more than a new stream's window.
LOOP = asyncio.new_event_loop()
ENGINE = Engine(Environment(Rules(), lambda: 0.0, lambda: 0.0, Random(0)))


class Nowhere(asyncio.Transport):
    def is_closing(self) -> bool:
        return True


def from_link(read: Callable[[Link], Awaitable[object]], data: bytes) -> None:
    async def run() -> None:
        link = Link(Alarms())
        link.connection_made(Nowhere())
        link.buffer, link.eof = data, True
        with suppress(Failed, socks.Declined, *NETWORK_ERRORS):
            await read(link)

    LOOP.run_until_complete(run())


async def response(link: Link) -> None:
    head = await read_head(link)
    retry_after(head.noted, 0)
    body_of(head, "GET").feed(link.take())


async def handshake(scheme: str, link: Link) -> None:
    spec = Spec(scheme, "127.0.0.1", 1)
    upstream = Upstream("id", spec, spec.placeholders, ENGINE.spending.meter("default"), Vendor(), None)
    attempt = Attempt(upstream, 0, 0, credentials=("al", "secret"))
    await protocol_of(spec).handshake(ENGINE.new_job("CONNECT", "site.test", 443), attempt, link)


class Discarding(asyncio.Transport):
    def __init__(self) -> None:
        self._is_closing = False

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self.protocol = cast(asyncio.Protocol, protocol)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        pass

    def get_write_buffer_size(self) -> int:
        return 0

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        self._is_closing = True

    abort = close


def over_http2(start: Callable[[Link, Tasks], None], data: bytes) -> None:
    """The loop runs at each `PAUSE` in the data, so frames meet their streams at every stage."""

    async def run() -> None:
        link, transport, tasks = Link(Alarms()), Discarding(), Tasks()
        link.connection_made(transport)
        start(link, tasks)
        for piece in data.split(PAUSE):
            if not transport.is_closing():
                transport.protocol.data_received(piece)
            for _ in range(3):
                await asyncio.sleep(0)
        transport.protocol.connection_lost(None)
        await tasks.cancel()

    problems: list[dict[str, Any]] = []  # from tasks and callbacks
    LOOP.set_exception_handler(lambda _, context: problems.append(context))
    LOOP.run_until_complete(run())
    if problems:
        raise problems[0].get("exception") or AssertionError(problems[0])


def http2_client(link: Link, tasks: Tasks) -> None:
    async def answer(client: Client) -> None:
        _, request = client.request_inside(decrypted)
        client.take_body(request)
        for lines in (request.http1_fields(), as_lines(request.trailers)):
            assert b"\r\n\r\n" not in lines
        # What the client chose has to suit our own connection to a target too.
        assert decrypted.profile
        onward = _target_over(Discarding(), decrypted.profile.preface).open_stream()
        onward.send_head(request.http2_fields(), is_last=True, priority=request.priority)
        with suppress(*NETWORK_ERRORS):
            while not request.is_whole:
                await client.read_body(request)
        client.send_reply(b"HTTP/1.1 200 OK\r\n\r\n" + LARGE)

    profile, visitor = Profile(Fingerprint(("h2",)), Preface()), Visitor(Login("fuzz"))
    decrypted = Decrypted(Target("site.test", 443), "site.test", Options(), visitor, profile)
    link.buffer = MAGIC
    Http2Front(Alarms(), tasks, answer, lambda _: None).adopt(link, decrypted)


def http2_target(link: Link, tasks: Tasks) -> None:
    async def ask(stream: Stream, method: str) -> None:
        with suppress(*NETWORK_ERRORS):
            while (head := head_of(await stream.read_head())).status < 200:
                pass
            body = Framed(stream, head, method)
            while not body.done:
                body.feed(await stream.read())
            as_fields(body.trailers.splitlines())
        stream.abort()

    connection = TargetConnection(link, Alarms(), Preface(settings=()))  # which allows pushes
    for method in ("GET", "HEAD", "POST"):
        stream = connection.open_stream()
        stream.send_head([(b":method", method.encode())], is_last=method != "POST")
        stream.send(LARGE, is_last=True, trailers=[(b"a", b"b")])
        tasks.spawn(ask(stream, method))


def _target_over(transport: asyncio.Transport, preface: Preface) -> TargetConnection:
    link = Link(Alarms())
    link.connection_made(transport)
    return TargetConnection(link, Alarms(), preface)


def frames(*some: tuple[int, int, int, bytes]) -> list[bytes]:
    """Of type, flags, stream and payload: all at once, and one at a time."""
    return [between.join(frame(*each) for each in some) for between in (b"", PAUSE)]


def hello(data: bytes) -> None:
    if isinstance(first := read_hello(data), Hello):
        Fingerprint.of(first)
        with suppress(Refused):
            checked_target(first.server_name, 443)


def encoded_body(data: bytes) -> None:
    """The first line stands for `Content-Encoding`."""
    codings, _, body = data.partition(b"\n")
    assert len(decoded(body, codings.decode("latin-1"), SEARCHED)) <= SEARCHED


def client_text(data: bytes) -> None:
    text = data.decode(errors="surrogateescape")
    for read in (target_of, own_request, basic_credentials):
        with suppress(Refused):
            read(text)
    with suppress(Refused):
        authorised((data.decode(errors="replace"), "x"), None, always_ask=False)
    exit_ip_in(data.decode("latin-1"))
    retry_after({"retry-after": data.decode("latin-1")}, 0)


def proxy_list(data: bytes) -> None:
    with suppress(ConfigError):
        for spec in read_list(data, downloaded=len(data) % 2 == 0).specs:
            spec.id(b""), spec.url, spec.credentials("1", "us", "2")


def settings(data: bytes) -> None:
    Path("fuzzed.yaml").write_bytes(data)
    with suppress(ConfigError):
        load_settings(Path("fuzzed.yaml"), env={"KEY": "p@ss"})


BOMB = bytes(10 * SEARCHED)
EXAMPLES = [path.read_bytes() for path in sorted((Path(__file__).parents[1] / "config").iterdir())]
REQUEST = b"\x87\x84\x01\x09site.test"  # all but the method
CONTROL = [
    (4, 0, 0, bytes.fromhex("000100010000 000300000002 000400010000 000500008000")),
    (4, 1, 0, b""),
    (8, 0, 0, b"\0\1\0\0"),
    (2, 0, 9, b"\0\0\0\0\7"),
    (6, 0, 0, bytes(8)),
]
ENDINGS = [(8, 0, 1, b"\0\1\0\0"), (3, 0, 3, b"\0\0\0\7"), (7, 0, 0, b"\0\0\0\1\0\0\0\0")]
PARSERS: dict[str, tuple[Callable[[bytes], object], list[bytes]]] = {
    "response": (
        partial(from_link, response),
        [
            b"HTTP/1.1 200 OK\r\nConnection: a\r\nTransfer-Encoding: chunked\r\n\r\n"
            b"1\r\nx\r\n0\r\nA: b\r\n\r\n",
            b"HTTP/1.0 429 No\nContent-Length: 1, 1\nRetry-After: Thu, 01 Jan 1970 00:02:00 GMT\n\nx",
        ],
    ),
    "connect": (
        partial(from_link, partial(handshake, "http")),
        [b"HTTP/1.1 407 No\r\nX-Squid-Error: a\r\n\r\nb"],
    ),
    "socks5": (partial(from_link, partial(handshake, "socks5")), [b"\5\2\1\0\5\0\0\3\1a\0\0"]),
    "socks4": (partial(from_link, partial(handshake, "socks4a")), [b"\0\x5a\0\0\0\0\0\0"]),
    "socks-client": (
        partial(
            from_link, partial(socks.negotiate, authorise=partial(authorised, password="x", always_ask=True))
        ),
        [b"\5\1\2\1\x09session-a\1x\5\1\0\3\1a\0\1"],
    ),
    "hello": (hello, [client_hello(), client_hello("h2", "http/1.1")]),
    "http2-client": (
        partial(over_http2, http2_client),
        frames(
            *CONTROL,
            (1, 0x25, 1, b"\x80\0\0\x09\x0f\x82" + REQUEST + b"\x1f\x11\3a=b"),
            (1, 0, 3, b"\x83" + REQUEST),
            (9, 4, 3, b"\x5c\0012"),
            (0, 9, 3, b"\1ab\0"),
            (1, 4, 5, b"\x83" + REQUEST),
            (0, 0, 5, b"ab"),
            (1, 5, 5, b"\x40\1a\1b"),
            *ENDINGS,
        ),
    ),
    "http2-target": (
        partial(over_http2, http2_target),
        frames(
            *CONTROL,
            (1, 4, 1, b"\x08\003103"),
            (5, 4, 1, b"\0\0\0\2\x82" + REQUEST),
            (1, 4, 2, b"\x88"),
            (1, 4, 1, b"\x88\x5c\0012"),
            (0, 1, 1, b"ab"),
            (10, 0, 3, b"\0\0h3"),
            (1, 4, 3, b"\x88\xbe"),
            (1, 4, 5, b"\x88"),
            (0, 8, 5, b"\1ab\0"),
            (1, 5, 5, b"\x40\1a\1b"),
            *ENDINGS,
        ),
    ),
    "encoded-body": (
        encoded_body,
        [
            b"gzip\n" + gzip.compress(BOMB),
            b"br\n" + brotli.compress(BOMB),
            b"zstd\n" + zstd.compress(BOMB),
            b"zstd, gzip\n" + gzip.compress(zstd.compress(b"page")),
        ],
    ),
    "client-text": (
        client_text,
        [b"https://[::1]:1/a", b"Basic YTpi", b"pool-a,country-us", b'{"ip": "::1"}'],
    ),
    "list": (
        proxy_list,
        [
            b"title\nhttp://a:b@h.test:1\nh.test:1-3:a:b\n[::1]:2 US",
            b'ip;port;user;pass;type\n127.0.0.1;1;a;"b;";socks',
            b'{"data": [{"host": "h.test", "port": 1, "protocols": ["socks5"]}]}',
            b"http,socks5,user,pass\n127.0.0.1:1,127.0.0.1:2,a,b",
            b"host;ip;port;http;socks4;country\nh.test;127.0.0.1;1;0;1;Cura\xe7ao",
            b"dns 1\n[ProxyList]\nsocks5 127.0.0.1 1 a b\n127.0.0.1:2,US,New York\n127.0.0.1:3 a b1 (c)",
            b'{"code": 0, "msg": "a b", "ports": {"http": 2}, "auth": {"user": "a", "pass": "b"},'
            b' "list": [{"ip": "127.0.0.1", "protocols": [{"type": "socks5", "port": 3}]}]}',
            b"proxies:\n- &a {type: http, server: h.test, port: 1, tls: true}\n- {<<: *a, port: 2}",
        ],
    ),
    "settings": (settings, EXAMPLES),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", default=list(PARSERS))
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:  # atheris ends the process that it runs in
        read, seeds = PARSERS[options.parsers[0]]
        Path("corpus").mkdir()
        for number, seed in enumerate(seeds):
            Path("corpus", str(number)).write_bytes(seed)
        atheris.Setup(["fuzz", "corpus", f"-max_total_time={options.seconds}", "-seed=1", "-timeout=5"], read)
        atheris.Fuzz()
    failed = False
    for name in options.parsers:
        with TemporaryDirectory() as folder:
            command = [
                sys.executable,
                "-m",
                "benchmarks.fuzz",
                name,
                "--here",
                f"--seconds={options.seconds}",
            ]
            run = subprocess.run(
                command, cwd=folder, env={"PYTHONPATH": str(Path.cwd())}, capture_output=True
            )
            found = [path.read_bytes() for path in Path(folder).glob("*-*")]
        print(f"{name}: {run.stderr.decode(errors='replace').splitlines()[-1][:100]}", flush=True)
        if run.returncode:
            failed = True
            print(run.stdout.decode(errors="replace"), *found, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
