"""An open tunnel: bytes both ways, with backpressure and half-close, and no task."""

import asyncio
import os
import time
from collections.abc import Callable
from math import inf

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.job import Job
from gateway.policy.model.results import HANDSHAKE_END, Transfer
from gateway.proxy import splice
from gateway.proxy.services import Services
from gateway.upstream.alarms import Alarm, Alarms
from gateway.upstream.hello import ends_with_close_notify
from gateway.upstream.link import Link
from gateway.upstream.transports import close, flush, half_close


class Relay:
    __slots__ = (
        "_active_at",
        "_alarm",
        "_answered",
        "_attempt",
        "_client",
        "_client_sent",
        "_engine",
        "_is_unused",
        "_judge_at",
        "_last_data",
        "_late_at",
        "_on_end",
        "_transfer",
        "_unused",
        "_upstream",
        "job",
    )

    def __init__(
        self,
        services: Services,
        job: Job,
        attempt: Attempt,
        on_end: Callable[[Job, str | None], None],
        is_tls: bool,
    ) -> None:
        self._engine, self._unused = services.engine, services.unused
        self.job, self._attempt, self._on_end = job, attempt, on_end
        self._answered = job.latency is not None
        self._client_sent = False  # It is set if the client sends bytes before the target does.
        now = self._active_at = time.monotonic()
        self._transfer = Transfer(now, now) if is_tls else None  # It is kept until it has been judged.
        self._late_at = now + job.site.late_after if is_tls else inf
        self._judge_at = now + job.judged_after if is_tls else inf
        self._is_unused = False
        self._last_data: bytes | None = b""

    def start(self, alarms: Alarms, client: Link, upstream: Link) -> None:
        near, far = self._client, self._upstream = _End(self, client, False), _End(self, upstream, True)
        near.peer, far.peer = far, near
        self._alarm: Alarm | None = Alarm(alarms, self._due, self._time_out)
        # The ends take over what the links had seen: first their bytes, then how they ended.
        for source, sink in (upstream, client), (client, upstream):
            if data := source.take():
                sink.write_soon(data)
                self.moved(data, len(data), source is upstream)
        for end, link in ((far, upstream), (near, client)):
            if link.congested:
                end.pause_writing()
            if link.transport.is_closing():
                self.close(by=end)
            elif link.eof:
                end.eof_received()
        self.rearm()

    def rearm(self) -> None:
        if self._alarm:
            self._alarm.set()

    def moved(self, data: bytes, size: int, from_upstream: bool) -> None:
        now = self._active_at = time.monotonic()
        if not self._answered:
            self._first_bytes(from_upstream)
        elif transfer := self._transfer:
            if not from_upstream:
                transfer.sent += size
                if size >= HANDSHAKE_END or not transfer.received:  # Less is an acknowledgement or an alert.
                    transfer.client_at = now
                elif transfer.is_in_pieces and ends_with_close_notify(data):  # It may wait for the other's.
                    self._judge(transfer, closed_by=self._client)
            elif transfer.sent:
                transfer.received, transfer.upstream_at = transfer.received + size, now
                transfer.pieces += 1
                self._last_data = data if size == len(data) else None  # Spliced bytes are not seen.
            else:
                transfer.handshake, transfer.upstream_at = transfer.handshake + size, now
        elif self._is_unused and not from_upstream:
            self._is_unused = False
            self._unused.discard(self.job)
        if not self._engine.spending.carry(self.job, self._attempt, size):
            self.close()

    def close(self, by: _End | None = None, failure: Failure | None = None) -> None:
        if self._alarm is None:
            return
        self._alarm.cancel()
        self._alarm = None
        self._unused.discard(self.job)
        if self._transfer:
            self._judge(self._transfer, closed_by=by or self._client)
        for end in (self._client, self._upstream):
            close(end.transport)
            end.peer = end  # This breaks the reference cycle between the two ends.
        if self._client_sent and not self._answered and not self._client.eof and by is self._upstream:
            failure = Failure(Kind.TUNNEL_SILENT, Stage.TUNNEL, "closed with no answer from the target")
        if failure:
            self._engine.failed(self.job, self._attempt, failure)
        self._on_end(self.job, str(failure) if failure else None)
        del self._client, self._upstream

    def _judge(self, transfer: Transfer, closed_by: _End | None) -> None:
        transfer.closed = closed_by is not None
        if closed_by is self._upstream and not self._client.eof:
            transfer.cut = self._last_data is not None and not ends_with_close_notify(self._last_data)
        self._transfer, self._last_data = None, b""
        self._late_at = self._judge_at = inf
        self._engine.results.transferred(self.job, self._attempt, transfer)
        if transfer.is_unused:
            self._is_unused = True
            self._unused.add(self.job, self._attempt.upstream, self.close)

    def _first_bytes(self, from_upstream: bool) -> None:
        attempt = self._attempt
        if from_upstream:
            self._answered = True
            self._engine.answered(self.job, attempt)
            self._engine.served(self.job, attempt)
            self._engine.results.transferred(self.job, attempt, None)
        else:  # The wait for an answer starts at the client's last byte.
            self.job.stop_clock(self._active_at - attempt.stage_began)
            self._client_sent = attempt.sent = True
            attempt.stage_began = self._active_at
            self.rearm()

    def _due(self) -> float:
        budget = self.job.budget
        if self._client_sent and not self._answered:
            return self._engine.timeouts.due(self.job, self._attempt)
        # One side has shut its half. It has probably gone, and the other may never notice.
        near, far = self._client, self._upstream
        abandoned = (near.eof or far.eof) and not (near.congested or far.congested)
        quiet = min(budget.stall, budget.idle) if abandoned else budget.idle
        return min(self._active_at + quiet, self.job.ends_at, self._late_at, self._judge_at)

    def _time_out(self) -> None:
        if self._transfer:
            if self._late_at < self._judge_at:
                is_late = self._engine.results.lagged(self.job, self._attempt, self._transfer)
                self._late_at = time.monotonic() + self.job.site.slow_after if is_late else inf
            else:
                self._judge(self._transfer, closed_by=None)
            self.rearm()
            return
        unanswered = self._client_sent and not self._answered and not self._client.eof
        self.close(failure=self.job.timeout(self._attempt, time.monotonic()) if unanswered else None)

    def half_closed(self, end: _End) -> None:
        # A client that closes in the middle of an answer has given up, and a slow upstream may never close.
        if self._transfer and (end.is_upstream or self._transfer.is_in_pieces):
            self._judge(self._transfer, closed_by=end)
        if end.peer.eof or (end.is_upstream and self._client_sent and not self._answered):
            self.close(by=end)
        else:
            half_close(end.peer.transport)
        self.rearm()


class _End(asyncio.Protocol):
    """One side's connection. What it receives goes to its peer."""

    __slots__ = ("_relay", "congested", "eof", "is_upstream", "peer", "raw", "transport")

    peer: _End

    def __init__(self, relay: Relay, link: Link, is_upstream: bool) -> None:
        self._relay, self.is_upstream = relay, is_upstream
        self.transport, self.raw = link.transport, link.raw
        self.eof = self.congested = False
        link.drop_alarm()
        if not link.transport.is_closing():
            link.transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        sink = self.peer.transport
        if sink.is_closing():
            return
        flush(sink)
        sink.write(data)
        size = len(data)
        if size >= splice.MIN_READ and hasattr(os, "splice"):
            size += splice.pump(self.transport, sink)
        self._relay.moved(data, size, self.is_upstream)

    def eof_received(self) -> bool:
        self.eof = True
        if self.peer is not self:
            self._relay.half_closed(self)
        return self.transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._relay.close(by=self)
        del self.peer

    def pause_writing(self) -> None:
        self.congested = True
        if not self.peer.raw.is_closing() and not self.peer.eof:
            self.peer.raw.pause_reading()

    def resume_writing(self) -> None:
        self.congested = False
        if not self.peer.raw.is_closing() and not self.peer.eof:
            self.peer.raw.resume_reading()
