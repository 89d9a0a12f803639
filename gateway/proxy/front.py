"""aiohttp's server, made to carry a proxy's traffic. All that leans on aiohttp's insides is here.

aiohttp accepts connections, parses requests, streams their bodies and keeps connections alive. It
does not write our responses, which must reach the client byte for byte, and it hands a connection
over when that becomes a tunnel or turns out to speak SOCKS.
"""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Any, cast

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError, HttpVersion11, RawRequestMessage
from aiohttp.http_exceptions import BadHttpMethod, InvalidHeader, InvalidURLError, LineTooLong

from gateway.proxy.replies import plain_error
from gateway.upstream.alarms import Alarms
from gateway.upstream.link import Link, close, half_close

MAX_HEAD = 128 * 1024
HEAD_TIME = 10.0  # for a new connection's first request, and from the first byte of any other
KEEP_ALIVE = 120.0
_RESET = struct.pack("ii", 1, 0)


class Client:
    """One request, and the means to answer it. aiohttp takes it for both its request and its response."""

    __slots__ = ("_task", "connection", "content", "keep_alive", "message")

    def __init__(
        self, message: RawRequestMessage, content: StreamReader, connection: "Connection", *_: object
    ) -> None:
        self.message, self.content, self.connection = message, content, connection
        self.keep_alive = not message.should_close

    @property
    def speaks_http11(self) -> bool:
        return self.message.version >= HttpVersion11

    @property
    def gone(self) -> bool:
        return self.connection.transport is None or self.connection.transport.is_closing()

    def write(self, data: bytes) -> None:
        transport = self.connection.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError("the client has gone")
        transport.write(data)

    async def drain(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self.connection._drain_helper()
        except TimeoutError:
            raise ConnectionAbortedError("the client has stopped reading") from None

    def cut(self, *, declared: bool = False) -> None:
        """End a response early. Unless its end was `declared`, only a reset shows that it is not whole."""
        self.keep_alive = False
        transport = self.connection.transport
        if transport and not declared and not transport.is_closing():
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            transport.abort()
        elif transport:
            close(transport)

    def detach(self) -> Link:
        """Take the connection from aiohttp, with any bytes that followed the request."""
        self.keep_alive = False
        return self.connection.detach(self.content.read_nowait())


class Connection(web.RequestHandler):
    __slots__ = ("_front", "_head_bytes", "_newest", "eof")

    def __init__(self, front: "Front", loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(
            front,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=KEEP_ALIVE,
            tcp_keepalive=False,
            max_line_size=MAX_HEAD,
            max_field_size=MAX_HEAD,
            max_headers=1024,
        )
        self._front = front
        self._head_bytes = 0
        self._newest: StreamReader | None = None  # the body of the last request to be parsed
        self.eof = False

    @property
    def is_idle(self) -> bool:
        return not self._messages and (self._waiter is not None or not self._request_count)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """aiohttp's own starts a task, which a connection that becomes a tunnel would never need."""
        self.transport = cast(asyncio.Transport, transport)
        self._front.admit(self, self.transport)

    def _begin(self) -> None:
        message, content = self._messages[0]
        if isinstance(message, RawRequestMessage) and message.method == "CONNECT":
            self._front.on_connect(Client(message, content, self))
        else:
            self._task_handler = self._loop.create_task(self._serve())

    async def _serve(self) -> None:
        if self._manager:  # else the client left before this task's first step
            await self.start()

    def data_received(self, data: bytes) -> None:
        count, body = self._request_count, self._newest
        if not count and not self._head_bytes and data[:1] == b"\5":
            self._front.waiting.pop(self, None)
            return self._front.on_socks(self.detach(data))
        in_body = body is not None and not body.is_eof()
        super().data_received(data)
        if self._request_count != count:
            self._head_bytes = 0
            self._front.waiting.pop(self, None)
            message, self._newest = self._messages[-1]
            if in_body and body and not isinstance(message, RawRequestMessage):
                body.set_exception(message.exc)  # aiohttp would leave its reader waiting
            if not count:
                self._begin()
        elif data and not in_body and not self._upgraded:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD:
                self.refuse(431, f"the request's head is over {MAX_HEAD // 1024} KiB")
            elif self.is_idle:
                self._front.waiting.setdefault(self, self._loop.time())
        return None

    def eof_received(self) -> bool:  # type: ignore[override]
        """Stay open to answer a whole request. A client's close looks the same as its half-close."""
        self.eof = True
        return not self.is_idle and self._newest is not None and (self._upgraded or self._newest.is_eof())

    def connection_lost(self, exc: BaseException | None) -> None:
        self._front.waiting.pop(self, None)
        self._current_request = self._newest = None
        self._messages.clear()  # bodies point back here, and would leave a cycle to collect
        super().connection_lost(exc)

    async def finish_response(self, request: Any, resp: Any, start_time: float | None) -> tuple[Any, bool]:
        """The response is written already. What follows a declined upgrade is never parsed."""
        if request.content.exception() and self.transport:
            hang_up(self.detach(b""), b"")
        if self._upgraded or (self.eof and not self._messages):
            resp.keep_alive = False
        if not resp.keep_alive and self.transport and (self._upgraded or request.content.is_eof()):
            close(self.transport)
        return resp, False

    def handle_error(
        self, request: Any, status: int = 500, exc: Any = None, message: str | None = None
    ) -> Any:
        """aiohttp's own would log and echo the offending line, which may hold a password."""
        if isinstance(exc, HttpProcessingError):
            self.refuse(431 if isinstance(exc, LineTooLong) else 400, f"malformed request: {_cause(exc)}")
        else:
            self.logger.error("a request ended in a fault of ours", exc_info=exc)
            request.cut()
        request.keep_alive = False
        return request

    def refuse(self, status: int, why: str) -> None:
        if self.transport and not self.transport.is_closing():
            hang_up(self.detach(b""), plain_error(status, why))

    def detach(self, unread: bytes) -> Link:
        transport, link = self.transport, Link(self._front.alarms)
        if transport is None:
            raise ConnectionResetError("the client has gone")
        link.connection_made(transport)
        link.buffer, link.eof = unread + self._message_tail, self.eof
        transport.set_protocol(link)
        if (self._reading_paused or self._buffer_paused) and not transport.is_closing():
            transport.resume_reading()
        self.transport = self._task_handler = None  # or aiohttp would close the one and cancel the other
        self.connection_lost(None)
        return link


class Front(web.Server):
    """The protocol factory for one listener."""

    def __init__(
        self,
        alarms: Alarms,
        on_request: Callable[[Client], Awaitable[Client]],
        on_connect: Callable[[Client], None],
        on_socks: Callable[[Link], None],
        make_room: Callable[[], bool],
    ) -> None:
        super().__init__(cast(Any, on_request), request_factory=cast(Any, Client), handler_cancellation=True)
        self.alarms, self.on_connect, self.on_socks, self._make_room = alarms, on_connect, on_socks, make_room
        self.waiting: dict[Connection, float] = {}  # for a head, since when; the longest first

    def __call__(self) -> Connection:
        return Connection(self, self._loop)

    def __len__(self) -> int:
        return len(self._connections)

    def __bool__(self) -> bool:
        return True

    def admit(self, newcomer: Connection, transport: asyncio.Transport) -> None:
        """When descriptors run short, a client that is saying nothing makes room for one that may."""
        self.connection_made(newcomer, transport)
        if not self._make_room():
            others = (*islice(self.waiting, 1), *islice(self._connections, 64))
            quiet = next(
                (c for c in map(_ours, others) if c is not newcomer and c.is_idle and c.transport), None
            )
            if quiet is None:
                return newcomer.refuse(503, "the gateway is out of file descriptors: raise `ulimit -n`")
            self.waiting.pop(quiet, None)
            quiet.force_close()
        self.waiting[newcomer] = self._loop.time()
        return None

    def expire(self) -> None:
        limit = self._loop.time() - HEAD_TIME
        while self.waiting and next(iter(self.waiting.values())) < limit:
            connection = next(iter(self.waiting))
            del self.waiting[connection]
            if connection._head_bytes:
                connection.refuse(408, f"the request's head did not arrive within {HEAD_TIME:.0f}s")
            else:
                connection.force_close()

    def close(self, *, busy_too: bool) -> None:
        for connection in map(_ours, self.connections):
            if busy_too or connection.is_idle:
                connection.force_close()


def hang_up(link: Link, last_words: bytes) -> None:
    """Closing with bytes unread would reset the connection, and the client might lose the answer."""
    link.write(last_words)
    link.retire()
    if link.eof or link.transport.is_closing():
        link.close()
    else:
        half_close(link.transport)
        link.transport.set_protocol(asyncio.Protocol())  # discards what comes, and closes at its end
        link.take()
        asyncio.get_running_loop().call_later(1, link.transport.abort)


def _ours(connection: web.RequestHandler) -> Connection:
    return cast(Connection, connection)


def _cause(error: HttpProcessingError) -> str:
    if isinstance(error, BadHttpMethod):
        return "unknown method, or not HTTP (this port speaks plain HTTP and SOCKS5, not TLS or SOCKS4)"
    if isinstance(error, InvalidURLError):
        return "invalid target (percent-encode spaces and anything that is not ASCII)"
    if isinstance(error, InvalidHeader):
        return "invalid header"
    return "a line is too long" if isinstance(error, LineTooLong) else error.message.partition(":")[0]
