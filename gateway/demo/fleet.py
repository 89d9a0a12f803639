"""Upstream proxies that fail on demand. They speak HTTP, SOCKS4 and SOCKS5, and reach only loopback."""

import asyncio
import socket
import ssl
from asyncio import StreamReader, StreamWriter
from base64 import b64decode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from ipaddress import ip_address
from random import Random
from urllib.parse import quote, urlsplit

Login = tuple[str, str]
Carrier = Callable[["FakeUpstream", StreamReader, StreamWriter], Awaitable[None]]


class Mode(StrEnum):
    GOOD = "good"
    DOWN = "down"  # It refuses connections.
    SILENT = "silent"  # It accepts connections, and says nothing.
    REJECTING = "rejecting"  # It answers 407.
    NO_EXIT = "no_exit"  # It answers 502.
    EMPTY_TUNNEL = "empty_tunnel"  # It answers 200, and carries nothing.
    HANGING_UP = "hanging_up"  # It reads the request, and closes.
    FLAKY = "flaky"  # It fails a third of the time, in one of the `FLAKY_MODES`.
    OWN_PAGE = "own_page"  # It serves one page for every host, in tunnels too.
    OWN_CERTIFICATE = "own_certificate"  # It answers a ClientHello itself.
    NOT_TLS = "not_tls"  # It answers a ClientHello with something else.
    CUTTING = "cutting"  # It closes a tunnel once the target has answered the ClientHello.
    TRICKLING = "trickling"  # After a response head or a TLS handshake, it carries a few bytes a second.
    BARE_502 = "bare_502"  # It answers 502, with nothing to say whose error that is.
    BARE_403 = "bare_403"


FLAKY_MODES = (Mode.SILENT, Mode.NO_EXIT, Mode.EMPTY_TUNNEL, Mode.HANGING_UP)
TUNNEL_FAULTS = (Mode.OWN_PAGE, Mode.OWN_CERTIFICATE, Mode.NOT_TLS, Mode.CUTTING, Mode.TRICKLING)
# These are quicker than good upstreams, as real ones that do less work are.
BROKEN_MODES = (*TUNNEL_FAULTS, Mode.BARE_502, Mode.BARE_403)
_CARRYING = (Mode.GOOD, Mode.CUTTING, Mode.TRICKLING)
_FORWARDING = (*_CARRYING, Mode.OWN_CERTIFICATE, Mode.NOT_TLS)


def reply(status: str, *fields: str, body: bytes = b"") -> bytes:
    lines = [f"HTTP/1.1 {status}", *fields, f"Content-Length: {len(body)}", "", ""]
    return "\r\n".join(lines).encode() + body


async def trickle(data: bytes, sink: StreamWriter) -> None:
    for start in range(0, len(data), 16):
        await asyncio.sleep(0.2)
        if sink.is_closing():
            return
        sink.write(data[start : start + 16])


@dataclass(eq=False)
class ConnectionCap:
    """A limit that several upstreams may share, and that none states."""

    limit: int
    refusal: bytes = reply("429 Too Many Requests")  # A SOCKS client is hung up on instead.
    open: int = 0
    refused: int = 0


@dataclass
class Asked:
    """One request that an upstream received."""

    method: str
    host: str
    port: int
    login: Login | None
    head: bytes = b""


@dataclass(eq=False)
class FakeUpstream:
    mode: Mode = Mode.GOOD
    scheme: str = "http"
    login: Login | None = None  # It requires this login.
    host: str = "127.0.0.1"
    port: int = 0
    exit: str | None = None  # Targets see this source address. On Linux it may be any in 127.0.0.0/8.
    round_trip: float = 0.0
    tls: ssl.SSLContext | None = None
    refuses: set[str] = field(default_factory=set)  # It refuses these target hosts.
    carrier: Carrier | None = None  # It stands in for every target, and plain requests get an empty page.
    certificate: ssl.SSLContext | None = None  # for `OWN_CERTIFICATE`. Without it the handshake is made up.
    cap: ConnectionCap | None = None
    new_exit: Callable[[], FakeUpstream] | None = None  # What it returns serves one connection.
    next_replies: list[bytes] = field(default_factory=list)  # Each answers one HTTP request or CONNECT.
    random: Random = field(default_factory=Random)
    asked: list[Asked] = field(default_factory=list)
    connections: int = 0
    open: set[StreamWriter] = field(default_factory=set)
    _server: asyncio.Server | None = None
    _reserved: socket.socket | None = None

    @property
    def url(self) -> str:
        login = "{}:{}@".format(*(quote(part, safe="") for part in self.login)) if self.login else ""
        return f"{self.scheme}://{login}{self.host}:{self.port}"

    async def start(self) -> FakeUpstream:
        await self.become(self.mode)
        return self

    async def become(self, mode: Mode) -> None:
        """Going down also cuts what it is carrying."""
        self.mode = mode
        if self._server is None:
            self._reserved = self._reserved or self._bound()
            if mode is not Mode.DOWN:
                listener, self._reserved = self._reserved, None
                self._server = await asyncio.start_server(
                    self._serve, sock=listener, ssl=self.tls, backlog=1024, limit=2**20
                )
        elif mode is Mode.DOWN:
            self.stop()
            self._reserved = self._bound()  # Nothing else may be given its port.

    def stop(self) -> None:
        for resource in (self._server, self._reserved):
            if resource:
                resource.close()
        self._server = self._reserved = None
        for writer in self.open:
            writer.transport.abort()

    async def delay(self) -> None:
        if self.round_trip:
            share = 0.25 if self.mode in BROKEN_MODES else 1
            await asyncio.sleep(share * self.round_trip * self.random.uniform(0.9, 1.1))

    def _bound(self) -> socket.socket:
        bound = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((self.host, self.port))
        self.port = bound.getsockname()[1]
        return bound

    async def _serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        self.connections += 1
        self.open.add(writer)
        try:
            # uvloop raises RuntimeError for a write to a connection that has gone.
            with suppress(OSError, EOFError, RuntimeError, asyncio.CancelledError):
                await self.delay()  # This stands for the TCP handshake.
                await _Connection(self.new_exit() if self.new_exit else self, reader, writer).serve()
        finally:
            self.open.discard(writer)
            writer.close()


class _Connection:
    """One connection to a fake upstream."""

    def __init__(self, upstream: FakeUpstream, reader: StreamReader, writer: StreamWriter) -> None:
        self.upstream, self.reader, self.writer = upstream, reader, writer
        self._was_answered = False  # The target has sent something.
        self._is_past_handshake = False  # The client has sent more since then.

    async def serve(self) -> None:
        first, cap = await self.reader.readexactly(1), self.upstream.cap
        if cap is None:
            await self._speak(first)
        elif cap.open < cap.limit:
            cap.open += 1
            try:
                await self._speak(first)
            finally:
                cap.open -= 1
        else:
            cap.refused += 1
            if first.isalpha():
                await self.reader.readuntil(b"\r\n\r\n")
                self.writer.write(cap.refusal)

    async def _speak(self, first: bytes) -> None:
        if first == b"\5":
            await self._socks5()
        elif first == b"\4":
            await self._socks4()
        else:
            await self._http(first + await self.reader.readuntil(b"\r\n\r\n"))

    async def _mode_for(self, asked: Asked) -> Mode:
        """Decide how to treat this request. Silence and hanging up end the connection here."""
        upstream, mode = self.upstream, self.upstream.mode
        if asked.host:
            upstream.asked.append(asked)
        if mode is Mode.FLAKY:
            mode = upstream.random.choice(FLAKY_MODES) if upstream.random.random() < 1 / 3 else Mode.GOOD
        await upstream.delay()
        if asked.head and upstream.next_replies:
            self.writer.write(upstream.next_replies.pop(0))
        elif asked.head and mode in _BARE:
            self.writer.write(_BARE[mode])
        elif mode is Mode.SILENT or (mode is Mode.EMPTY_TUNNEL and asked.method != "CONNECT" and asked.host):
            await self.reader.read()
        elif mode is not Mode.HANGING_UP:
            if upstream.login and asked.login != upstream.login:
                return Mode.REJECTING
            return Mode.NO_EXIT if asked.host in upstream.refuses else mode
        raise EOFError

    async def _tunnel(self, asked: Asked, accepted: bytes, rejected: bytes, refused: bytes) -> None:
        mode, carrier = await self._mode_for(asked), self.upstream.carrier
        if mode is Mode.EMPTY_TUNNEL:
            self.writer.write(accepted)
            await self.reader.read()
        elif mode in (Mode.OWN_PAGE, Mode.OWN_CERTIFICATE, Mode.NOT_TLS):
            self.writer.write(accepted)
            await self._answer_itself(mode)
        elif mode in _CARRYING and carrier:
            self.writer.write(accepted)
            await carrier(self.upstream, self.reader, self.writer)
        elif mode in _CARRYING and (target := await self._dial(asked)):
            self.writer.write(accepted)
            try:
                await asyncio.gather(
                    self._forward(self.reader, target[1], True), self._forward(target[0], self.writer)
                )
            finally:
                target[1].close()
        else:
            self.writer.write(rejected if mode is Mode.REJECTING else refused)

    async def _answer_itself(self, mode: Mode) -> None:
        answer = {Mode.OWN_PAGE: _OWN_PAGE, Mode.NOT_TLS: _NOT_TLS}.get(mode, _OWN_HANDSHAKE)
        if mode is Mode.OWN_CERTIFICATE and self.upstream.certificate:
            await self.writer.start_tls(self.upstream.certificate)
            answer = _OWN_PAGE
        await self.reader.read(2**16)
        await self.upstream.delay()
        self.writer.write(answer)
        if answer is _OWN_HANDSHAKE:  # It is the client that hangs up on a wrong certificate.
            await self.reader.read(1)

    async def _dial(self, asked: Asked) -> tuple[StreamReader, StreamWriter] | None:
        """Every name is taken to be this machine's, and no other address is dialled."""
        host, exit = "127.0.0.1", self.upstream.exit
        with suppress(ValueError):
            if not ip_address(asked.host).is_loopback:
                return None
            host = asked.host
        try:
            return await asyncio.open_connection(host, asked.port, local_addr=(exit, 0) if exit else None)
        except OSError:
            return None

    async def _forward(self, source: StreamReader, sink: StreamWriter, delayed: bool = False) -> None:
        try:
            while (data := await source.read(2**18)) and not sink.is_closing():
                if delayed:
                    await self.upstream.delay()
                if self.upstream.mode in (Mode.CUTTING, Mode.TRICKLING):
                    data = await self._spoil(data, sink)
                sink.write(data)
                await sink.drain()
            if sink.can_write_eof():
                return sink.write_eof()
        except OSError, RuntimeError:
            pass
        return sink.close()

    async def _spoil(self, data: bytes, sink: StreamWriter) -> bytes:
        """Cut or trickle when it is time to. Returns what is left to be sent as usual."""
        mode = self.upstream.mode
        if sink is not self.writer:
            self._is_past_handshake = self._was_answered
            if self._is_past_handshake and mode is Mode.CUTTING:
                self.writer.close()
                raise ConnectionAbortedError
        elif mode is Mode.TRICKLING and (self._is_past_handshake or data.startswith(b"HTTP/")):
            head = data.find(b"\r\n\r\n") + 4 if data.startswith(b"HTTP/") else 0
            sink.write(data[:head])
            await trickle(data[head:], sink)
            return b""
        else:
            self._was_answered = self._was_answered or data.startswith(b"\x16")
        return data

    async def _socks5(self) -> None:
        read, login = self.reader.readexactly, None

        async def counted() -> str:
            return (await read((await read(1))[0])).decode()

        methods = await read((await read(1))[0])
        if self.upstream.mode is Mode.SILENT:
            await self.reader.read()
        self.writer.write(b"\5\2" if 2 in methods else b"\5\xff" if self.upstream.login else b"\5\0")
        if 2 in methods:
            await read(1)
            login = await counted(), await counted()
            if self.upstream.mode is Mode.REJECTING or self.upstream.login not in (None, login):
                self.upstream.asked.append(Asked("LOGIN", "", 0, login))
                return self.writer.write(b"\1\1")
            self.writer.write(b"\1\0")
        kind = (await read(4))[3]
        host = await counted() if kind == 3 else str(ip_address(await read(4 if kind == 1 else 16)))
        replies = (bytes([5, code, 0, 1, 0, 0, 0, 0, 0, 0]) for code in (0, 2, 4))
        return await self._tunnel(Asked("CONNECT", host, int.from_bytes(await read(2)), login), *replies)

    async def _socks4(self) -> None:
        request = await self.reader.readexactly(7)
        user, host = (await self.reader.readuntil(b"\0"))[:-1].decode(), str(ip_address(request[3:]))
        if host.startswith("0.0.0."):
            host = (await self.reader.readuntil(b"\0"))[:-1].decode()
        replies = (bytes([0, code, 0, 0, 0, 0, 0, 0]) for code in (90, 93, 91))
        await self._tunnel(
            Asked("CONNECT", host, int.from_bytes(request[1:3]), (user, "") if user else None), *replies
        )

    async def _http(self, head: bytes) -> None:
        asked = _asked(head)
        if asked.method == "CONNECT":
            return await self._tunnel(asked, b"HTTP/1.1 200 OK\r\n\r\n", _REJECTED, _NO_EXIT)
        where, target, answers = None, None, None
        try:
            while (mode := await self._mode_for(asked)) is not Mode.REJECTING:
                if mode is Mode.OWN_PAGE:
                    return self.writer.write(_OWN_PAGE)
                if mode in _FORWARDING and self.upstream.carrier:
                    return self.writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
                if mode in _FORWARDING and where != (asked.host, asked.port) and asked.host:
                    if target and answers:
                        answers.cancel()
                        target[1].close()
                    where, target = (asked.host, asked.port), await self._dial(asked)
                    answers = target and asyncio.create_task(self._forward(target[0], self.writer))
                if mode not in _FORWARDING or not target or target[1].is_closing():
                    return self.writer.write(_NO_EXIT)
                await self._pass_on(asked.head, target[1])
                asked = _asked(await self.reader.readuntil(b"\r\n\r\n"))
            return self.writer.write(_REJECTED)
        finally:
            if target and answers:
                answers.cancel()
                target[1].close()

    async def _pass_on(self, head: bytes, target: StreamWriter) -> None:
        line, *fields = head.split(b"\r\n")
        method, url, version = line.split(b" ")
        forwarded = [field for field in fields if not field.lower().startswith(b"proxy-")]
        target.write(b"\r\n".join([b"%b /%b %b" % (method, url[7:].partition(b"/")[2], version), *forwarded]))
        if _field(head, b"upgrade") or _field(head, b"transfer-encoding"):
            await self._forward(self.reader, target)  # No later request on this connection is parsed.
        left = int(_field(head, b"content-length") or 0)
        while left and (data := await self.reader.read(min(left, 2**18))) and not target.is_closing():
            left -= len(data)
            target.write(data)
            await target.drain()


_REJECTED = b"HTTP/1.1 407 Who are you\r\nProxy-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n"
_NO_EXIT = (
    b"HTTP/1.1 502 No exit\r\nProxy-Status: fake; error=destination_unavailable\r\nContent-Length: 0\r\n\r\n"
)
_OWN_PAGE = reply("200 OK", "Connection: close", body=b"<h1>It works!</h1>")
_OWN_HANDSHAKE = b"\x16\x03\x03\x04\x00" + bytes(1024)
_NOT_TLS = b"SSH-2.0-OpenSSH_9.6\r\n"
_BARE = {
    Mode.BARE_502: reply("502 Bad Gateway", "Connection: close", body=b"Bad gateway"),
    Mode.BARE_403: reply("403 Forbidden", "Connection: close", body=b"Access denied"),
}


def _asked(head: bytes) -> Asked:
    method, target, _ = head.decode("latin-1").split(" ", 2)
    url, login = urlsplit(target if "://" in target else f"//{target.strip('*')}"), None
    if basic := _field(head, b"proxy-authorization"):
        username, _, password = b64decode(basic.split()[1]).decode().partition(":")
        login = username, password
    return Asked(method, url.hostname or "", url.port or 80, login, head)


def _field(head: bytes, name: bytes) -> bytes:
    start = head.lower().find(b"\r\n" + name + b":")
    return head[start + len(name) + 3 : head.index(b"\r\n", start + 2)].strip() if start >= 0 else b""
