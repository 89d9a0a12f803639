"""Clients' HTTP/2 connections, inside TLS that we have opened. Each stream becomes a request."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from jh2 import events
from jh2.errors import ErrorCodes
from jh2.settings import SettingCodes

from gateway.policy.model.environment import Environment
from gateway.policy.model.failures import Refused
from gateway.proxy.client import Client
from gateway.proxy.front import KEEP_ALIVE, MAX_HEAD
from gateway.proxy.http2 import Http2Client
from gateway.proxy.replies import plain_error
from gateway.proxy.requests import Decrypted
from gateway.tasks import Tasks
from gateway.upstream.alarms import Alarms
from gateway.upstream.http2.connection import Connection
from gateway.upstream.http2.fields import Malformed
from gateway.upstream.http2.frames import Priority, settings_frame
from gateway.upstream.http2.preface import Preface
from gateway.upstream.http2.state import MAX_STREAMS
from gateway.upstream.http2.stream import Http1Required, Stream
from gateway.upstream.link import Link
from gateway.upstream.request import profile_of

STREAM_WINDOW = 512 * 1024
MAX_PRIORITIES = 32  # of a preface
SETTINGS = {
    SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
    SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD,
}


class Http2Front:
    def __init__(
        self,
        env: Environment,
        alarms: Alarms,
        tasks: Tasks,
        on_request: Callable[[Client], Awaitable[None]],
        on_end: Callable[[Decrypted], None],
    ) -> None:
        self.env, self.alarms, self.tasks = env, alarms, tasks
        self.on_request, self.on_end = on_request, on_end
        self.open: dict[ClientConnection, None] = {}  # the oldest first

    @property
    def is_serving(self) -> bool:
        """A response's last bytes may be waiting for the client's window, after its job has ended."""
        return any(connection.serving for connection in self.open)

    def adopt(self, link: Link, decrypted: Decrypted) -> None:
        ClientConnection(self, link, decrypted)

    def expire(self) -> None:
        since = time.monotonic() - KEEP_ALIVE
        for connection in [each for each in self.open if each.heard_at < since and not each.serving]:
            connection.go_away()

    def close_one_idle(self) -> bool:
        idle = next((each for each in self.open if not each.streams and not each.is_closed), None)
        if idle:
            idle.go_away()
        return idle is not None

    def close(self, *, busy_too: bool) -> None:
        for connection in list(self.open):
            connection.go_away(at_once=busy_too)


class ClientConnection(Connection):
    BACKLOG = STREAM_WINDOW

    def __init__(self, front: Http2Front, link: Link, decrypted: Decrypted) -> None:
        super().__init__(link, front.alarms, SETTINGS.items(), is_client=False)
        self._front, self._decrypted = front, decrypted
        self.serving: dict[Stream, asyncio.Task[Any]] = {}
        self._preface: Preface | None = Preface(settings=())  # until the first request
        self._is_going_away = False
        self._handlers |= {
            events.RequestReceived: self._on_request,
            events.PriorityUpdated: self._on_priority,
        }
        front.open[self] = None
        self.write(settings_frame(SETTINGS.items()))
        self._take_over(link)

    def go_away(self, *, at_once: bool = True) -> None:
        if not self._is_going_away:
            self._is_going_away = True
            self._state.close_connection()
            self.flush()
        if at_once or not self.streams:
            self.close()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self in self._front.open:
            del self._front.open[self]
            self._front.on_end(self._decrypted)

    def _on_settings(self, event: Any) -> None:
        if self._preface and not self._preface.settings:
            sent = tuple((int(id), change.new_value) for id, change in event.changed_settings.items())
            self._preface = self._preface._replace(settings=sent)
        super()._on_settings(event)

    def _on_window(self, event: Any) -> None:
        if self._preface and not event.stream_id:
            self._preface = self._preface._replace(window_update=self._preface.window_update + event.delta)
        super()._on_window(event)

    def _on_priority(self, event: Any) -> None:
        if self._preface:
            priorities = (*self._preface.priorities, (event.stream_id, _priority(event)))
            self._preface = self._preface._replace(priorities=priorities[:MAX_PRIORITIES])

    def _on_request(self, event: Any) -> None:
        decrypted, stream = self._decrypted, Stream(self, event.stream_id)
        if self._preface:
            preface, self._preface = self._preface._replace(first_stream=min(stream.id, 255)), None
            decrypted.profile = profile_of(decrypted.profile.fingerprint, preface)
        if self._is_going_away:
            self.send_reset(stream, ErrorCodes.REFUSED_STREAM)
            return
        self.streams[stream.id] = stream
        priority = _priority(event.priority_updated) if event.priority_updated else None
        client = Http2Client(stream, event.headers, priority, decrypted)
        try:
            client.check()
        except Malformed as error:
            client.send_reply(plain_error(400, f"malformed request: {error}"))
            stream.close()
            return
        self.serving[stream] = self._front.tasks.spawn(self._serve(client))

    async def _serve(self, client: Http2Client) -> None:
        budget = self._front.env.rules.budget
        try:
            if not client.stream.eof:
                await client.wait_for_small_body(budget.stall)
            await self._front.on_request(client)
            if client.is_congested:
                await client.drain(budget.idle)
        except Refused as refused:
            client.send_reply(plain_error(refused.status, str(refused)))
        except Http1Required:
            client.stream.abort(ErrorCodes.HTTP_1_1_REQUIRED)
        except ConnectionError:
            client.stream.abort()
        finally:
            self.serving.pop(client.stream, None)
            self.heard_at = time.monotonic()
            client.stream.close()

    def _fail_stream(self, stream: Stream, error: Exception) -> None:
        """The client has cancelled its request, or has gone."""
        stream.fail(error)
        stream.close()
        if task := self.serving.pop(stream, None):
            task.cancel()


def _priority(event: Any) -> Priority:
    return Priority(event.weight, event.depends_on, event.exclusive)
