"""Answering a request that came in HTTP/1.x."""

import asyncio
import socket
import struct
from typing import TYPE_CHECKING

from aiohttp import StreamReader
from aiohttp.http import HttpVersion11, RawRequestMessage, StreamWriter

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.job import Job
from gateway.proxy.client import Client
from gateway.proxy.replies import id_headers
from gateway.proxy.requests import Decrypted, forwarded_inside
from gateway.upstream.bodies import Body
from gateway.upstream.heads import Head
from gateway.upstream.link import Link
from gateway.upstream.request import Request, chunk, last_chunk
from gateway.upstream.transports import close, flush, write_soon

if TYPE_CHECKING:
    from gateway.proxy.front import Connection

RESET_TIME = 0.25  # for a closed socket's reset to come back
_RESPONSE_START = b"HTTP/1."
_RESET = struct.pack("ii", 1, 0)


class Http1Client(Client):
    """aiohttp uses it as both its request and its response."""

    def __init__(
        self, message: RawRequestMessage, content: StreamReader, connection: Connection, *_: object
    ) -> None:
        self.message, self.content = message, content
        self.caller = self.connection = connection
        self.decrypted, self.keep_alive = connection.decrypted, not message.should_close
        self._head = b""  # until it is sent
        self._sent_ahead = 0  # bytes of `_RESPONSE_START`
        self._is_chunked = self._is_end_declared = False

    def header(self, name: str) -> str | None:
        return self.message.headers.get(name)

    @property
    def cookies(self) -> str:
        return ";".join(self.message.headers.getall("Cookie", ()))

    def request_inside(self, decrypted: Decrypted) -> tuple[str, Request]:
        return forwarded_inside(decrypted, self.message)

    def take_body(self, request: Request) -> None:
        if self.message.chunked or not self.content.is_eof():
            request.is_whole, request.is_chunked = False, bool(self.message.chunked)
        elif not self.content.at_eof():
            request.body = self.content.read_nowait()

    async def read_body(self, request: Request) -> bytes:
        content = await self.content.readany()
        request.is_whole = self.content.at_eof()
        return content

    def send_interim(self, head: Head) -> None:
        if self.message.version >= HttpVersion11:
            self._write(b"\r\n".join([*head.lines, b"", b""]))

    def begin(self, job: Job, attempt: Attempt, request: Request, head: Head, body: Body) -> None:
        is_http11 = self.message.version >= HttpVersion11
        self._is_chunked = body.chunked and is_http11
        self._is_end_declared = self._is_chunked or body.length is not None
        if body.chunked and not is_http11:
            head.drop("transfer-encoding", "trailer")
        is_unread = not request.is_whole and (body.done or head.status >= 400)
        if is_unread or request.upgrade or not self._is_end_declared:
            self.keep_alive = False
        if head.status == 101 or (self.keep_alive and is_http11):
            end = b"\r\n"
        else:
            end = b"Connection: keep-alive\r\n\r\n" if self.keep_alive else b"Connection: close\r\n\r\n"
        self._head = b"\r\n".join([*head.lines, id_headers(job, attempt) + end])

    def send(self, body: Body, content: bytes) -> int:
        if self._is_chunked:
            content = chunk(content) + (last_chunk(body.trailers) if body.done else b"")
        data, self._head = self._head + content, b""
        self._write(data, is_last=body.done)
        return len(data)

    def send_reply(self, reply: bytes) -> None:
        self._write(reply)

    def _write(self, data: bytes, *, is_last: bool = False) -> None:
        transport = self.connection.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError("the client has gone")
        if self._sent_ahead:
            data, self._sent_ahead = data[self._sent_ahead :], 0
        if is_last and self.keep_alive:
            write_soon(self.connection.loop, transport, data)
        else:
            flush(transport)
            transport.write(data)

    @property
    def is_congested(self) -> bool:
        return self.connection.writing_paused

    async def _drained(self) -> None:
        await StreamWriter(self.connection, self.connection.loop).drain()

    @property
    def gone(self) -> bool:
        return self.connection.transport is None or self.connection.transport.is_closing()

    async def check_is_waiting(self) -> None:
        """Only a write tells a close from a half-close, since a closed socket answers it with a reset.

        Every response starts alike, so one of those bytes can go ahead of the rest.
        """
        transport = self.connection.transport
        if transport and not self.gone and self._sent_ahead < len(_RESPONSE_START):
            flush(transport)
            transport.write(_RESPONSE_START[self._sent_ahead : self._sent_ahead + 1])
            self._sent_ahead += 1
            await asyncio.sleep(RESET_TIME)
        if not transport or self.gone or _was_reset(transport):
            raise ConnectionResetError("the client has gone")

    def cut(self) -> None:
        """Unless the response's end was declared, only a reset shows that it is not whole."""
        self.keep_alive = False
        transport = self.connection.transport
        if transport and not self._is_end_declared and not transport.is_closing():
            flush(transport)
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            transport.abort()
        elif transport:
            close(transport)

    def detach(self) -> Link:
        """Take the connection from aiohttp, with any bytes that followed the request."""
        self.keep_alive = False
        return self.connection.detach(self.content.read_nowait())


def _was_reset(transport: asyncio.Transport) -> bool:
    return bool(transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
