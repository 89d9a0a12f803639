"""What both sides of HTTP/2 share: frames to and from streams, flow control, and limits on the peer."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from jh2 import events
from jh2.errors import ErrorCodes
from jh2.exceptions import DenialOfServiceError, ProtocolError, StreamClosedError
from jh2.settings import SettingCodes

from gateway.policy.model.estimates import TokenBucket
from gateway.upstream.alarms import Alarms
from gateway.upstream.heads import BadReply
from gateway.upstream.http2.fields import Field, Malformed, checked
from gateway.upstream.http2.frames import Priority, settings_frame
from gateway.upstream.http2.state import State
from gateway.upstream.http2.stream import Http1Required, Reset, Stream, Unprocessed
from gateway.upstream.link import Link
from gateway.upstream.transports import close

WINDOW = 16 * 2**20  # of the connection. It never waits for a reader, so a slow stream stalls no other.
WRITE_SIZE = 64 * 1024
MAX_TABLE = 2**20  # for compressing headers
MAX_UNREAD = 4 * 2**20  # by the peer, of the frames that flow control does not hold back
# A peer may send this many frames that carry no content, more for each that does, and more with time.
MAX_IDLE_FRAMES, FRAMES_PER_USE, FRAMES_PER_SECOND = 1000, 8, 20
_RESETS = {ErrorCodes.REFUSED_STREAM: Unprocessed, ErrorCodes.HTTP_1_1_REQUIRED: Http1Required}


class Connection(Link):
    BACKLOG: ClassVar[int]  # A stream's peer may send this much ahead of its reader.

    def __init__(self, link: Link, alarms: Alarms, settings: Iterable[tuple[int, int]], is_client: bool):
        super().__init__(alarms)
        self.transport, self.raw, self.alarms = link.transport, link.raw, alarms
        self.streams: dict[int, Stream] = {}
        self.heard_at = time.monotonic()
        self.was_used_up = False  # The peer has gone away after taking some requests.
        self.failed_at = 0.0  # when a stream last did
        self._state = State(dict(settings), is_client=is_client)
        self.stream_window: int = self._state.local_settings.initial_window_size
        self._full_window: int = self._state.inbound_flow_control_window
        self._blocked: dict[Stream, None] = {}  # Their content waits for a window or for the socket.
        self._allowance = TokenBucket(MAX_IDLE_FRAMES, FRAMES_PER_USE, FRAMES_PER_SECOND)
        self._allowance.allows(0, self.heard_at)
        self._uses = self._unflushed = 0
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.DataReceived: self._on_content,
            events.TrailersReceived: self._on_trailers,
            events.StreamEnded: self._on_end,
            events.StreamReset: self._on_reset,
            events.WindowUpdated: self._on_window,
            events.RemoteSettingsChanged: self._on_settings,
        }

    def _take_over(self, link: Link) -> None:
        link.drop_alarm()
        if link.eof or link.is_closed:
            self.connection_lost(link.error)
            link.abort()
        else:
            self.transport.set_protocol(self)
            self.data_received(link.take())

    # What the peer sends

    def data_received(self, data: bytes) -> None:
        if self.error:
            return
        state, self.heard_at = self._state, time.monotonic()
        try:
            received = state.receive_data(data)
            for event in received:
                if handle := self._handlers.get(type(event)):
                    handle(event)
            self._allowance.add(-state.incoming_buffer.count)
            state.incoming_buffer.count = 0
            if not self._allowance.allows(self._uses, self.heard_at):
                raise DenialOfServiceError("too many frames that carry nothing")
        except ProtocolError as error:
            state.close_connection(error.error_code, str(error).encode()[:200])
            self._fail(BadReply(f"it broke HTTP/2 ({_name(error.error_code)})"))
            self.close()
            return
        if (window := state.inbound_flow_control_window) <= self._full_window // 2:
            self._full_window = max(self._full_window, WINDOW)
            state.increment_flow_control_window(self._full_window - window)
        if state.has_data_to_send:
            self._flush_soon()

    def eof_received(self) -> bool:
        return False

    def connection_lost(self, exc: BaseException | None) -> None:
        self._fail(exc if isinstance(exc, OSError) else EOFError("the connection was closed"))
        self._handlers = {}  # They point back here, and would leave a cycle to collect.

    def _fail(self, error: Exception) -> None:
        self.eof, self.error = True, self.error or error
        self.drop_alarm()
        for stream in list(self.streams.values()):
            self._fail_stream(stream, error)

    def _fail_stream(self, stream: Stream, error: Exception) -> None:
        stream.fail(error)

    def _refuse(self, stream: Stream, error: Malformed) -> None:
        self.send_reset(stream, ErrorCodes.PROTOCOL_ERROR)
        self._fail_stream(stream, error)

    def _on_content(self, event: Any) -> None:
        if event.data:
            self._uses += 1
        if (stream := self.streams.get(event.stream_id)) and not stream.error:
            stream.window -= event.flow_controlled_length
            try:
                stream.content_received(event.data)
            except Malformed as error:
                self._refuse(stream, error)
            if len(stream.buffer) > self.BACKLOG and self.stream_window > self.BACKLOG:
                self._narrow_windows()

    def _narrow_windows(self) -> None:
        """A client's window that we have repeated may be a gigabyte, all of which we would have to hold."""
        self.flush()
        self.write(settings_frame([(SettingCodes.INITIAL_WINDOW_SIZE, self.BACKLOG)]))
        for stream in self.streams.values():
            stream.window += self.BACKLOG - self.stream_window
            if len(stream.buffer) <= self.BACKLOG // 2:  # Its reader may be waiting already.
                stream.open_window()
        self.stream_window = self.BACKLOG

    def _on_trailers(self, event: Any) -> None:
        if stream := self.streams.get(event.stream_id):
            try:
                checked(event.headers)
                stream.trailers = event.headers
            except Malformed as error:
                self._refuse(stream, error)

    def _on_end(self, event: Any) -> None:
        if (stream := self.streams.get(event.stream_id)) and not stream.error:
            try:
                stream.end_received()
            except Malformed as error:
                self._refuse(stream, error)

    def _on_reset(self, event: Any) -> None:
        if stream := self.streams.get(event.stream_id):
            kind = _RESETS.get(event.error_code, Reset)
            self._fail_stream(stream, kind(f"the stream was reset ({_name(event.error_code)})"))

    def _on_window(self, event: Any) -> None:
        if not event.stream_id:
            self._pump_blocked()
        elif (stream := self.streams.get(event.stream_id)) in self._blocked:
            stream.pump()

    def _on_settings(self, event: Any) -> None:
        if self._state.remote_settings.header_table_size > MAX_TABLE:
            raise DenialOfServiceError("the header table is too large")
        self._pump_blocked()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._pump_blocked()

    def _pump_blocked(self) -> None:
        """One that is still blocked goes to the back, so streams take turns."""
        for stream in list(self._blocked):
            if self.congested or self._state.outbound_flow_control_window <= 0:
                break
            if stream in self._blocked:
                stream.pump()

    # What streams send. The peer may have reset one in frames whose events have not been handled yet.

    def send_head(
        self, stream: Stream, fields: Sequence[Field], is_last: bool, priority: Priority | None
    ) -> None:
        try:
            self._state.send_head(stream.id, fields, is_last, priority)
        except StreamClosedError:
            return
        self._uses += 1
        self._flush_soon()

    def send_content(self, stream: Stream, content: memoryview, is_last: bool) -> memoryview:
        """Returns what must wait."""
        at = 0
        self._blocked.pop(stream, None)
        while at < len(content) and not self.congested:
            try:
                size = self._state.send_content(stream.id, content, at, WRITE_SIZE, is_last)
            except StreamClosedError:
                break
            if not size:
                break
            at += size
            self._uses += 1
            self._flush_soon(size)
        if at < len(content):
            self._blocked[stream] = None
        return content[at:]

    def send_end(self, stream: Stream, trailers: Sequence[Field]) -> None:
        with suppress(StreamClosedError):
            if trailers:
                self._state.send_head(stream.id, trailers, is_last=True)
            else:
                self._state.end_stream(stream.id)
        self._flush_soon()

    def send_reset(self, stream: Stream, code: int) -> None:
        with suppress(StreamClosedError):
            self._state.reset_stream(stream.id, code)
        self._flush_soon()

    def open_window(self, size: int, stream_id: int) -> None:
        self._state.increment_flow_control_window(size, stream_id)
        self._flush_soon()

    def retire(self) -> None:
        """It takes no new stream. Those that are open go on."""
        self.eof = True

    def forget(self, stream: Stream) -> None:
        self.streams.pop(stream.id, None)
        self._blocked.pop(stream, None)

    def _flush_soon(self, size: int = 0) -> None:
        """The frames of one turn of the loop go out in one write."""
        if not self._unflushed:
            self._loop.call_soon(self.flush)
        self._unflushed += size + 1
        if self._unflushed > WRITE_SIZE:
            self.flush()

    def flush(self) -> None:
        self._unflushed = 0
        if data := self._state.data_to_send():
            self.write(data)
            if self.congested and self.transport.get_write_buffer_size() > MAX_UNREAD:
                self.abort()

    def close(self) -> None:
        self.flush()
        self.drop_alarm()
        close(self.transport)


def _name(code: int) -> str:
    return str(getattr(code, "name", code))
