"""One stream: its heads, its content each way under flow control, and its end."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jh2.errors import ErrorCodes

from gateway.upstream.http2.fields import Field, Malformed
from gateway.upstream.http2.frames import Priority
from gateway.upstream.link import Link

if TYPE_CHECKING:
    from gateway.upstream.http2.connection import Connection

_NOTHING = memoryview(b"")


class Reset(OSError):
    """The peer has reset the stream. The connection goes on."""


class Unprocessed(Reset):
    """The peer has proved that it did nothing with the request, so any request may be sent again."""


class Http1Required(Reset):
    """The target will take this request only in HTTP/1.1."""


class Stream(Link):
    __slots__ = (
        "_has_ended",
        "_is_closing",
        "_is_reset",
        "_last",
        "_unsent",
        "connection",
        "heads",
        "id",
        "method",
        "left",
        "sent_at",
        "trailers",
        "window",
    )

    # These are of a request to a target.
    method: str
    sent_at: float

    def __init__(self, connection: Connection, id: int = 0) -> None:
        super().__init__(connection.alarms)
        self.connection, self.id = connection, id
        self.heads: list[Sequence[Field]] = []  # those that have not been read yet
        self.trailers: Sequence[Field] = ()
        self.left: int | None = None  # of the content, if the peer has declared its length
        self.window = connection.stream_window  # how much more the peer may send
        self.buffer: Any = bytearray()  # Many small frames are added to it between two reads.
        self._unsent = _NOTHING
        self._last: Sequence[Field] | None = None  # our trailers, if any, once there is nothing more to add
        self._has_ended = self._is_closing = self._is_reset = False

    # What the peer sends

    def head_received(self, fields: Sequence[Field]) -> None:
        self.heads.append(fields)
        self._wake()

    def content_received(self, content: bytes) -> None:
        if self.left is not None:
            if len(content) > self.left:
                raise Malformed("the content is longer than its Content-Length")
            self.left -= len(content)
        if content:
            self.buffer += content
            self._wake()

    def end_received(self) -> None:
        if self.left:
            raise Malformed("the content is shorter than its Content-Length")
        self.eof = True
        self._wake()

    def _wake(self) -> None:
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)

    def fail(self, error: Exception) -> None:
        """Nothing more can be sent. A message that has come whole can still be read."""
        self._is_reset, self._unsent = True, _NOTHING
        self.connection_lost(None if self.eof else error)
        if self._is_closing:
            self.connection.forget(self)

    async def read_head(self) -> Sequence[Field]:
        if not self.heads and not self.eof:
            await self._arrival()
        if not self.heads:
            raise self.error or EOFError("closed without a reply")
        return self.heads.pop(0)

    async def wait_for_end(self) -> None:
        while not self.eof:
            await self._arrival()

    async def read(self) -> bytes:
        self.open_window()
        return await super().read()

    def take(self) -> bytes:
        data, self.buffer = bytes(self.buffer), bytearray()
        return data

    def open_window(self) -> None:
        """Call this only for a reader that wants more, so that a slow one holds the peer back."""
        full = self.connection.BACKLOG
        if not self.eof and self.window <= full // 2:
            self.connection.open_window(full - self.window, self.id)
            self.window = full

    # What we send

    def send_head(self, fields: Sequence[Field], *, is_last: bool, priority: Priority | None = None) -> None:
        if not self._is_reset:
            self._has_ended = is_last
            self.connection.send_head(self, fields, is_last, priority)

    def send(self, content: bytes, *, is_last: bool, trailers: Sequence[Field] = ()) -> None:
        if not (self._is_reset or self._has_ended):
            self._unsent = memoryview(bytes(self._unsent) + content if self._unsent else content)
            self._last = trailers if is_last else None
            self.pump()

    def pump(self) -> None:
        """Send as much as the peer's windows allow."""
        connection = self.connection
        if self._is_reset or self._has_ended:
            return
        ends_with_content = bool(self._unsent) and self._last is not None and not self._last
        self._unsent = connection.send_content(self, self._unsent, ends_with_content)
        if self._unsent:
            if not self.congested:
                self.pause_writing()
            return
        if self._drained:
            self.resume_writing()
        if self._last is not None:
            self._has_ended = True
            if not ends_with_content:
                connection.send_end(self, self._last)
            if self._is_closing:
                self._reset(ErrorCodes.NO_ERROR)

    # The end

    @property
    def is_closed(self) -> bool:
        return self._is_reset

    def close(self) -> None:
        """A message that is whole is sent to its end, and the peer is then asked to stop its own."""
        self.drop_alarm()
        self._is_closing = True
        if self._has_ended or self._is_reset:
            self._reset(ErrorCodes.NO_ERROR)
        elif self._last is None:
            self._reset(ErrorCodes.INTERNAL_ERROR)

    def abort(self, code: int = ErrorCodes.CANCEL) -> None:
        self.drop_alarm()
        self._reset(code)

    def break_off(self) -> None:
        if not self._is_reset:
            self.connection.send_reset(self, ErrorCodes.CANCEL)
        self.fail(Reset("the stream was cancelled"))

    def _reset(self, code: int) -> None:
        if self.id and not self._is_reset and not (self.eof and self._has_ended):
            self.connection.send_reset(self, code)
        self._is_reset = True
        self.connection.forget(self)
