"""aiohttp's server, made to carry a proxy's traffic. All that depends on aiohttp's internals is here.

aiohttp accepts connections, parses requests, streams their bodies and keeps connections alive. It
does not write our responses, which must reach the client byte for byte, and it hands a connection
over when that becomes a tunnel or turns out to speak SOCKS.

Two private attributes of its `RequestHandler` are used, since nothing public says when a request has
been parsed: `_messages`, the requests that wait their turn, and `_upgraded`, which is true once the
parser has stopped at a CONNECT or an upgrade.
"""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Any, cast

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.http_exceptions import BadHttpMessage, BadHttpMethod, InvalidHeader, InvalidURLError, LineTooLong

from gateway.proxy.http1 import Http1Client
from gateway.proxy.replies import plain_error
from gateway.proxy.requests import Decrypted
from gateway.upstream.alarms import Alarms
from gateway.upstream.link import Link
from gateway.upstream.transports import close, flush, half_close

MAX_HEAD = 128 * 1024
HEAD_TIME = 10.0  # It runs from the connect for a first request, and from the first byte for later ones.
KEEP_ALIVE = 120.0


class _Tail:
    """Stands in for a WebSocket parser, to which aiohttp gives the bytes that followed an upgrade."""

    data = b""

    def feed_data(self, data: bytes) -> None:
        self.data = data

    def feed_eof(self) -> None:
        """The link that takes over the connection sees the end for itself."""


class Connection(web.RequestHandler):
    __slots__ = (
        "_front",
        "_head_bytes",
        "_last_body",
        "_raw",
        "_serving",
        "_unanswered",
        "decrypted",
        "eof",
        "loop",
    )

    def __init__(self, front: Front, loop: asyncio.AbstractEventLoop) -> None:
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
        self._front, self.loop = front, loop
        self._head_bytes = 0
        self._last_body: StreamReader | None = None  # It is None until a request has been parsed.
        self._serving: asyncio.Task[None] | None = None
        self._unanswered = 0
        self.eof = False
        self.decrypted: Decrypted | None = None

    @property
    def is_idle(self) -> bool:
        return not self._unanswered and (self._last_body is None or self._last_body.is_eof())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """aiohttp's version starts a task, which a connection that becomes a tunnel would never need."""
        self.transport = self._raw = cast(asyncio.Transport, transport)
        self._front.admit(self)

    def take_over(self, link: Link, decrypted: Decrypted) -> None:
        """Read requests from a connection whose TLS we have just accepted."""
        self.decrypted, self.transport, self._raw = decrypted, link.transport, link.raw
        link.transport.set_protocol(self)
        self._front.admit(self)
        if data := link.take():
            self.data_received(data)

    def _begin(self) -> None:
        message, content = self._messages[0]
        if isinstance(message, RawRequestMessage) and message.method == "CONNECT":
            self._front.on_connect(Http1Client(message, content, self))
        else:
            self._serving = self._front.loop.create_task(self.start())

    def data_received(self, data: bytes) -> None:
        body = self._last_body
        if body is None and not self._head_bytes and data[:1] == b"\5":
            return self._front.on_socks(self.detach(data))
        in_body = body is not None and not body.is_eof()
        queued = len(self._messages)
        super().data_received(data)
        if parsed := len(self._messages) - queued:
            self._unanswered += parsed
            self._head_bytes = 0
            self._front.waiting.pop(self, None)
            message, self._last_body = self._messages[-1]
            if body is None:
                self._begin()
            elif in_body and not isinstance(message, RawRequestMessage):
                # aiohttp would leave the body's reader waiting.
                body.set_exception(BadHttpMessage("malformed body"))
        elif data and not in_body and not self._upgraded:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD:
                self.refuse(431, f"the request's head is over {MAX_HEAD // 1024} KiB")
            elif self.is_idle:
                self._front.waiting.setdefault(self, self._front.loop.time())
        return None

    def eof_received(self) -> bool:  # type: ignore[override]
        """Stay open to answer a whole request. A client's close looks the same as its half-close."""
        self.eof = True
        self._flush()
        return self._is_owed_an_answer and not self.decrypted  # TLS cannot stay half open.

    @property
    def _is_owed_an_answer(self) -> bool:
        body = self._last_body
        return self._unanswered > 0 and body is not None and (self._upgraded or body.is_eof())

    def force_close(self) -> None:
        self._flush()
        super().force_close()

    def _flush(self) -> None:
        if self.transport:
            flush(self.transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        """A decrypted request runs on after a close, as a plain one does, so that its upstream is judged."""
        self.force_close()
        self.eof = self.eof or exc is None  # TLS reports an end that has no close_notify only here.
        if not (self.decrypted and self.eof and self._is_owed_an_answer):
            self.cancel()
        self._leave()

    def cancel(self) -> None:
        if self._serving:
            self._serving.cancel()

    def _leave(self) -> None:
        """Tell aiohttp only after the request ends, since it would treat our client as its own request."""
        self._front.waiting.pop(self, None)
        if self._serving and not self._serving.done():
            self._serving.add_done_callback(self._release)
        else:
            self._release()

    def _release(self, _: object = None) -> None:
        """Bodies, the task and the parser all point back here, and would leave cycles to collect."""
        self._last_body = self._serving = None
        self._messages.clear()
        super().connection_lost(None)

    async def finish_response(self, request: Any, resp: Any, start_time: float | None) -> tuple[Any, bool]:
        """The response is written already. What follows a declined upgrade is never parsed."""
        self._unanswered -= 1
        if request.content.exception() and self.transport:
            reply_and_close(self.detach(b""), b"")
        if self._upgraded or (self.eof and not self._unanswered):
            resp.keep_alive = False
        if not resp.keep_alive and self.transport and (self._upgraded or request.content.is_eof()):
            close(self.transport)
        return resp, False

    def handle_error(
        self, request: Any, status: int = 500, exc: Any = None, message: str | None = None
    ) -> Any:
        """aiohttp's version would log and echo the offending line, which may hold a password."""
        if isinstance(exc, HttpProcessingError):
            exc.__traceback__ = None  # Its frames hold the error and this connection in a cycle.
            self.refuse(431 if isinstance(exc, LineTooLong) else 400, f"malformed request: {_cause(exc)}")
        else:
            self.logger.error("a request ended in a fault of ours", exc_info=exc)
            request.cut()
        request.keep_alive = False
        return request

    def refuse(self, status: int, why: str) -> None:
        if self.transport and not self.transport.is_closing():
            reply_and_close(self.detach(b""), plain_error(status, why))

    def time_out(self) -> None:
        if self._head_bytes:
            self.refuse(408, f"the request's head did not arrive within {HEAD_TIME:.0f}s")
        else:
            self.force_close()

    def detach(self, unread: bytes) -> Link:
        transport, link, tail = self.transport, Link(self._front.alarms), _Tail()
        if transport is None:
            raise ConnectionResetError("the client has gone")
        self.transport = None  # Otherwise aiohttp would close it.
        self.force_close()
        self.set_parser(cast(Any, tail))
        link.connection_made(transport)
        link.buffer, link.eof, link.raw = unread + tail.data, self.eof, self._raw
        transport.set_protocol(link)
        if not self.eof and not transport.is_closing():
            transport.resume_reading()
        self._leave()
        return link


class Front(web.Server):
    """The protocol factory for one listener."""

    def __init__(
        self,
        alarms: Alarms,
        on_request: Callable[[Http1Client], Awaitable[Http1Client]],
        on_connect: Callable[[Http1Client], object],
        on_socks: Callable[[Link], None],
        on_decrypted_end: Callable[[Decrypted], None],
        make_room: Callable[[], bool],
        open: dict[Connection, None],
    ) -> None:
        super().__init__(cast(Any, on_request), request_factory=cast(Any, Http1Client))
        self.alarms, self.on_connect, self.on_socks, self._make_room = alarms, on_connect, on_socks, make_room
        self.loop, self._on_decrypted_end = alarms.loop, on_decrypted_end
        # Both keep the oldest first. `waiting` has the time since which each has waited for a request head.
        self.waiting: dict[Connection, float] = {}
        self._open = open  # All listeners share it.

    def __call__(self) -> Connection:
        return Connection(self, self.loop)

    def adopt(self, link: Link, decrypted: Decrypted) -> None:
        link.drop_alarm()
        if link.eof or link.transport.is_closing():
            link.close()
        else:
            self().take_over(link, decrypted)

    def admit(self, new: Connection) -> None:
        """When descriptors run short, an idle connection is closed to make room for the new one."""
        self._open[new] = None
        if not self._make_room():
            others = (*islice(self.waiting, 1), *islice(self._open, 64))
            idle = next((c for c in others if c is not new and c.is_idle and c.transport), None)
            if idle is None:
                return new.refuse(503, "the gateway is out of file descriptors: raise `ulimit -n`")
            self.waiting.pop(idle, None)
            idle.force_close()
        self.waiting[new] = self.loop.time()
        return None

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        connection = cast(Connection, handler)
        del self._open[connection]
        if connection.decrypted:
            self._on_decrypted_end(connection.decrypted)

    def expire(self) -> None:
        limit = self.loop.time() - HEAD_TIME
        while self.waiting and next(iter(self.waiting.values())) < limit:
            connection = next(iter(self.waiting))
            del self.waiting[connection]
            connection.time_out()

    def close(self, *, busy_too: bool) -> None:
        for connection in list(self._open):
            if busy_too or connection.is_idle:
                connection.force_close()
                connection.cancel()


def reply_and_close(link: Link, answer: bytes) -> None:
    """Closing with bytes unread would reset the connection, and the client might lose the answer."""
    link.write(answer)
    link.drop_alarm()
    if link.eof or link.transport.is_closing():
        link.close()
    else:
        half_close(link.transport)
        link.transport.set_protocol(asyncio.Protocol())  # It discards input, and closes at EOF.
        link.take()
        asyncio.get_running_loop().call_later(1, link.transport.abort)


def _cause(error: HttpProcessingError) -> str:
    if isinstance(error, BadHttpMethod):
        return "unknown method, or not HTTP (this port speaks plain HTTP and SOCKS5, not TLS or SOCKS4)"
    if isinstance(error, InvalidURLError):
        return "invalid target (percent-encode spaces and anything that is not ASCII)"
    if isinstance(error, InvalidHeader):
        return "invalid header"
    return "a line is too long" if isinstance(error, LineTooLong) else error.message.partition(":")[0]
