"""Answering a request that came on an HTTP/2 stream."""

import asyncio
import re

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Refused
from gateway.policy.model.job import Job
from gateway.proxy.client import Client
from gateway.proxy.requests import Decrypted, target_of
from gateway.upstream.bodies import Body
from gateway.upstream.heads import Head, parse_head
from gateway.upstream.http2.fields import Field, Malformed, as_fields, checked
from gateway.upstream.http2.frames import Priority
from gateway.upstream.http2.stream import Stream
from gateway.upstream.request import Request

SMALL_BODY = 64 * 1024
_PSEUDO = frozenset({b":method", b":scheme", b":path", b":authority"})
_PSEUDO_WITH_HOST = _PSEUDO - {b":authority"}
_METHOD = re.compile(rb"[-\w!#$%&'*+.^`|~]+")
_PATH = re.compile(rb"/[!-~]*|\*")


class Http2Client(Client):
    def __init__(
        self, stream: Stream, fields: list[Field], priority: Priority | None, decrypted: Decrypted
    ) -> None:
        self.stream, self._fields, self._priority, self.decrypted = stream, fields, priority, decrypted
        self.caller = stream.connection
        self.keep_alive = True
        self._head: list[Field] | None = None  # until it is sent

    def check(self) -> None:
        """Raises `Malformed` for what an HTTP/1.1 target could read as another request."""
        has_authority = b":authority" in dict(self._fields[:4])
        by_name = self._by_name = checked(self._fields, _PSEUDO if has_authority else _PSEUDO_WITH_HOST)
        if not (_METHOD.fullmatch(by_name[b":method"]) and _PATH.fullmatch(by_name[b":path"])):
            raise Malformed("invalid method or path (percent-encode spaces and anything that is not ASCII)")
        if by_name[b":method"] == b"CONNECT" or not (has_authority or b"host" in by_name):
            raise Malformed("a request must name a path and a host")
        if b"content-length" in by_name:
            self.stream.left = int(by_name[b"content-length"])

    def header(self, name: str) -> str | None:
        value = self._by_name.get(name.encode())
        return value if value is None else value.decode("latin-1")

    @property
    def cookies(self) -> str:
        if b"cookie" not in self._by_name:
            return ""
        return b";".join(value for name, value in self._fields if name == b"cookie").decode("latin-1")

    def request_inside(self, decrypted: Decrypted) -> tuple[str, Request]:
        by_name, fields = self._by_name, self._fields
        hosts = {value for name, value in fields if name == b"host"} if b"host" in by_name else ()
        authority = by_name.get(b":authority") or by_name.get(b"host", b"")
        if any(host != authority for host in hosts):
            raise Refused(400, "the request names two hosts")
        host, path = authority.decode("latin-1"), by_name[b":path"].decode()
        if b"proxy-" in b"".join(by_name):
            fields = [field for field in fields if not field[0].startswith(b"proxy-")]
        request = Request(by_name[b":method"].decode(), host + path, path, fields, decrypted.server_name)
        request.is_http2, request.priority = True, self._priority
        return target_of(host, decrypted.target.port).host, request

    async def wait_for_small_body(self, seconds: float) -> None:
        """Its length may turn out to be false, and must not have been passed on by then."""
        stream = self.stream
        if stream.left is None or stream.left + len(stream.buffer) > SMALL_BODY or self.header("expect"):
            return
        try:
            async with asyncio.timeout(seconds):
                await stream.wait_for_end()
        except TimeoutError:
            raise Refused(408, "the client stopped sending the request's body") from None

    def take_body(self, request: Request) -> None:
        stream = self.stream
        request.body, request.is_whole, request.trailers = stream.take(), stream.eof, stream.trailers
        request.is_chunked = stream.left is None and (not stream.eof or bool(stream.trailers))

    async def read_body(self, request: Request) -> bytes:
        if self.gone:
            raise ConnectionResetError("the client has gone")
        content = await self.stream.read()
        request.is_whole, request.trailers = self.stream.eof and not self.stream.error, self.stream.trailers
        return content

    def send_interim(self, head: Head) -> None:
        self.stream.send_head(_fields_of(head), is_last=False)

    def begin(self, job: Job, attempt: Attempt, request: Request, head: Head, body: Body) -> None:
        self._head = _fields_of(head)
        self._head += (
            (b"rotagate-request", job.id.encode()),
            (b"rotagate-upstream", attempt.upstream.id.encode()),
        )

    def send(self, body: Body, content: bytes) -> int:
        if self.gone:
            raise ConnectionResetError("the client has gone")
        if head := self._head:
            self._head = None
            self.stream.send_head(head, is_last=body.done and not (content or body.trailers))
        trailers = as_fields(body.trailers.splitlines()) if body.trailers else ()
        self.stream.send(content, is_last=body.done, trailers=trailers)
        return len(content)

    def send_reply(self, reply: bytes) -> None:
        head, _, content = reply.partition(b"\r\n\r\n")
        self.stream.send_head(_fields_of(parse_head(head)), is_last=not content)
        self.stream.send(content, is_last=True)

    @property
    def is_congested(self) -> bool:
        return self.stream.congested

    async def _drained(self) -> None:
        await self.stream.drain()

    @property
    def gone(self) -> bool:
        return self.stream.is_closed

    def cut(self) -> None:
        self.stream.close()


def _fields_of(head: Head) -> list[Field]:
    return [(b":status", b"%d" % head.status), *(head.fields or as_fields(head.lines[1:]))]
