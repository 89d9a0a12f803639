"""One connection, read from a coroutine, with backpressure and a deadline that may move."""

import asyncio
from collections.abc import Awaitable
from typing import cast

from gateway.upstream.alarms import Alarm, Alarms, Due, never
from gateway.upstream.transports import close, flush, write_soon

HIGH_WATER = 256 * 1024


class Link(asyncio.Protocol):
    __slots__ = (
        "_drained",
        "_loop",
        "_paused",
        "_task",
        "alarm",
        "buffer",
        "eof",
        "error",
        "greeting",
        "idle_since",
        "raw",
        "times_kept",
        "transport",
        "waiter",
        "was_idle",
    )

    transport: asyncio.Transport
    # Reading is paused beneath any TLS, since that drops what it still holds when the peer closes.
    raw: asyncio.Transport
    idle_since: float

    def __init__(self, alarms: Alarms, due: Due = never) -> None:
        self._loop = alarms.loop
        self.alarm: Alarm | None = Alarm(alarms, due, self._time_out)
        self.buffer = b""
        self.greeting = b""  # the upstream's answer to ours, in a protocol that has one
        self.eof = self.was_idle = False
        self.times_kept = 0  # after a response
        self.error: BaseException | None = None
        self.waiter: asyncio.Future[None] | None = None
        self._drained: asyncio.Future[None] | None = None  # It exists only while writing is paused.
        self._paused = False
        self._task: asyncio.Task[object] | None = None  # A timeout cancels this task, which is in `in_time`.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = self.raw = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)
        elif len(self.buffer) >= HIGH_WATER and not self._paused and not self.raw.is_closing():
            self._paused = True
            self.raw.pause_reading()

    def eof_received(self) -> bool:
        self.eof = True
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)
        return self.transport.can_write_eof()  # TLS cannot stay half open.

    def connection_lost(self, exc: BaseException | None) -> None:
        self.eof, self.error = True, self.error or exc
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)
        self.resume_writing()

    def pause_writing(self) -> None:
        self._drained = self._loop.create_future()

    def resume_writing(self) -> None:
        if self._drained and not self._drained.done():
            self._drained.set_result(None)
        self._drained = None

    def wait_until(self, due: Due) -> None:
        """Reads from now on raise `TimeoutError` at the time that `due` gives."""
        assert self.alarm
        self.alarm.due = due
        if self.waiter and not self.waiter.done():
            self.alarm.set()

    async def in_time[Result](self, work: Awaitable[Result]) -> Result:
        """Await something other than a read, such as the connect, under the same deadline."""
        task = self._task = asyncio.current_task(self._loop)
        assert task and self.alarm
        self.alarm.set()
        try:
            return await work
        except asyncio.CancelledError:
            if self._task is None and not task.uncancel():
                raise TimeoutError from None
            raise
        finally:
            self._task = None

    async def read(self) -> bytes:
        """All that has arrived, or else the next bytes to arrive. Empty at the end; a reset raises."""
        if not self.buffer and not self.eof and self.alarm:
            await self._arrival()
        if not self.buffer and self.error:
            raise self.error
        return self.take()

    def _arrival(self) -> asyncio.Future[None]:
        assert self.alarm
        self.waiter = self._loop.create_future()
        self.alarm.set()
        return self.waiter

    async def wait(self, other: Link, until: float) -> None:
        """Wait for bytes or a close on this link or the other, but no later than `until`."""
        assert self.alarm
        self.waiter = other.waiter = self._loop.create_future()
        self.alarm.due = lambda: until
        self.alarm.set()
        try:
            await self.waiter
        except TimeoutError:
            return
        finally:
            self.waiter = other.waiter = None

    def take(self) -> bytes:
        data, self.buffer = self.buffer, b""
        if self._paused:
            self._paused = False
            if not self.raw.is_closing():
                self.raw.resume_reading()
        return data

    def unread(self, data: bytes) -> None:
        self.buffer = data + self.buffer

    async def read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self.read()):
                raise EOFError("the connection was closed")
            data += more
        self.unread(data[size:])
        return data[:size]

    def write(self, data: bytes) -> None:
        """Writing to a lost connection does nothing: the next read says what happened."""
        flush(self.transport)
        if not self.transport.is_closing():
            self.transport.write(data)

    def write_soon(self, data: bytes) -> None:
        """For a message that is followed by a wait for its answer."""
        write_soon(self._loop, self.transport, data)

    @property
    def congested(self) -> bool:
        return self._drained is not None

    async def drain(self) -> None:
        if self._drained:
            await self._drained

    def drop_alarm(self) -> None:
        """Call this once the link will not be read again, so that what `due` refers to can be freed."""
        if self.alarm:
            self.alarm.cancel()
            self.alarm = None

    @property
    def is_closed(self) -> bool:
        return self.transport.is_closing()

    def break_off(self) -> None:
        """As `abort`, but for a link that another task is reading."""
        self.transport.abort()

    def close(self) -> None:
        self.drop_alarm()
        close(self.transport)

    def abort(self) -> None:
        self.drop_alarm()
        self.transport.abort()

    def _time_out(self) -> None:
        if task := self._task:
            self._task = None
            task.cancel()
        elif self.waiter and not self.waiter.done():
            self.waiter.set_exception(TimeoutError())
