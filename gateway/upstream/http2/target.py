"""An HTTP/2 connection to a target, which opens as the client's own did."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from jh2 import events
from jh2.errors import ErrorCodes
from jh2.exceptions import ProtocolError

from gateway.upstream.alarms import Alarms
from gateway.upstream.heads import has_body
from gateway.upstream.http2.connection import Connection
from gateway.upstream.http2.fields import Field, Malformed, checked
from gateway.upstream.http2.frames import Priority, settings_frame
from gateway.upstream.http2.preface import MAGIC, Preface
from gateway.upstream.http2.state import MAX_STREAMS
from gateway.upstream.http2.stream import Stream, Unprocessed
from gateway.upstream.link import Link

LAST_STREAM = 2**30
MAX_HEADS = 16  # for one stream, with the interim ones
SILENCE = 0.25  # If a request is given up after this long with nothing heard, the connection may be dead.
PING_TIME = 3.0  # It is then pinged, and has this long to answer.
_STATUS = frozenset({b":status"})


class TargetConnection(Connection):
    BACKLOG = 2**20

    def __init__(self, link: Link, alarms: Alarms, preface: Preface) -> None:
        super().__init__(link, alarms, preface.settings, is_client=True)
        self.on_unused: Callable[[TargetConnection], None] | None = None
        self._pinged_at = 0.0
        self._first_id = self._next_id = preface.first_stream
        self._users: set[Stream] = set()  # A stream gets its id only when its head is sent.
        self._most_users = 100  # RFC 9113 asks a server to allow this many, and it may not have said yet.
        self._handlers |= {
            events.InformationalResponseReceived: self._on_head,
            events.ResponseReceived: self._on_head,
            events.PushedStreamReceived: self._on_push,
            events.RequestReceived: self._on_request,
            events.ConnectionTerminated: self._on_goaway,
        }
        if preface.window_update:
            self._state.increment_flow_control_window(preface.window_update)
            self._full_window += preface.window_update
        for id, priority in preface.priorities:
            self._state.prioritize(id, *priority)
        self.write(MAGIC + settings_frame(preface.settings) + self._state.data_to_send())
        self._take_over(link)

    @property
    def has_room(self) -> bool:
        return not self.eof and len(self._users) < self._most_users

    def open_stream(self) -> Stream:
        stream = Stream(self)
        self._users.add(stream)
        return stream

    def send_head(
        self, stream: Stream, fields: Sequence[Field], is_last: bool, priority: Priority | None
    ) -> None:
        if self.eof or len(self.streams) >= self._most_users:
            stream.fail(Unprocessed("the connection took no new stream"))
            return
        stream.id, stream.window = self._next_id, self.stream_window
        stream.method, stream.sent_at = dict(fields[:4])[b":method"].decode(), time.monotonic()
        self.streams[stream.id] = stream
        self._state.open_stream(stream.id)
        self._next_id += 2
        self.eof = self._next_id > LAST_STREAM
        if priority and priority.depends_on >= self._first_id:  # That is a stream of another connection.
            priority = priority._replace(depends_on=0)
        super().send_head(stream, fields, is_last, priority)

    def forget(self, stream: Stream) -> None:
        super().forget(stream)
        if stream.id and self.heard_at < stream.sent_at < time.monotonic() - SILENCE:
            self._ping()
        self._users.discard(stream)
        if not self._users and (on_unused := self.on_unused):
            self.on_unused = None
            on_unused(self)

    def _ping(self) -> None:
        if not (self.error or self._pinged_at > self.heard_at):
            self._pinged_at = time.monotonic()
            self._state.ping(bytes(8))
            self._flush_soon()
            self._loop.call_later(PING_TIME, self._check_ping)

    def _check_ping(self) -> None:
        if self._pinged_at > self.heard_at and time.monotonic() > self._pinged_at + PING_TIME / 2:
            self.abort()

    def _on_head(self, event: Any) -> None:
        if not (stream := self.streams.get(event.stream_id)) or stream.error:
            return
        try:
            by_name = checked(event.headers, _STATUS)
            if len(stream.heads) >= MAX_HEADS:
                raise Malformed("endless interim replies")
        except Malformed as error:
            self._refuse(stream, error)
            return
        status = by_name[b":status"]
        if b"content-length" in by_name and status.isdigit() and has_body(stream.method, int(status[:4])):
            stream.left = int(by_name[b"content-length"])
        stream.head_received(event.headers)

    def _on_settings(self, event: Any) -> None:
        self._most_users = min(self._state.remote_settings.max_concurrent_streams, MAX_STREAMS)
        super()._on_settings(event)

    def _on_push(self, event: Any) -> None:
        """The client's settings may allow it, but we would have no request to answer with it."""
        self.send_reset(Stream(self, event.pushed_stream_id), ErrorCodes.CANCEL)

    def _on_request(self, event: Any) -> None:
        raise ProtocolError("a server sent a request")

    def _on_goaway(self, event: Any) -> None:
        self.retire()
        self.was_used_up = event.last_stream_id >= self._first_id
        for stream in list(self.streams.values()):
            if stream.id > event.last_stream_id:
                stream.fail(Unprocessed("the target closed the connection before it took the request"))
