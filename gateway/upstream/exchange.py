"""One HTTP request and its response, through one upstream."""

import time
from collections.abc import Callable, Hashable
from dataclasses import replace

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Blame, Failed, Failure, Kind, Stage
from gateway.policy.model.job import Job
from gateway.upstream.bodies import Body, Framed, body_of
from gateway.upstream.diagnosis import NETWORK_ERRORS, diagnose, refusal
from gateway.upstream.dialer import Dialer
from gateway.upstream.echo import Echoed, EchoFilter
from gateway.upstream.handshakes import MAX_INTERIM, proxy_authorization
from gateway.upstream.heads import BadReply, Head, read_head
from gateway.upstream.http2.fields import head_of
from gateway.upstream.http2.stream import Http1Required, Stream, Unprocessed
from gateway.upstream.http2.target import TargetConnection
from gateway.upstream.link import Link
from gateway.upstream.own_errors import CAP_STATUSES, checked_by_tunnel, is_the_targets, refusal_by_cap
from gateway.upstream.protocols import protocol_of
from gateway.upstream.request import Request
from gateway.upstream.vendors import may_be_relayed

BUSY = 4  # connections to one upstream
MAX_UNPROCESSED = 3  # After this many for one job, a target that takes no request has failed.
_LIVE_TYPES = ("text/event-stream", "application/grpc")


class Exchange:
    __slots__ = (
        "_dialer",
        "_echo",
        "_may_forward",
        "_may_resend",
        "_route",
        "_tunnelled",
        "attempt",
        "body",
        "content",
        "head",
        "is_open",
        "job",
        "link",
        "moved_at",
        "request",
        "sent",
        "size",
    )

    link: Link
    head: Head
    body: Body

    def __init__(self, dialer: Dialer, job: Job, attempt: Attempt, request: Request) -> None:
        self._dialer, self.job, self.attempt, self.request = dialer, job, attempt, request
        self._echo: EchoFilter | None = None
        self.is_open = False
        self.content = b""  # The caller keeps the start of the body here, until it sends that on.
        self.size, self.moved_at = 0, 0.0  # of the body so far
        self.sent = 0  # bytes
        upstream = attempt.upstream
        # TRACE would have an HTTP upstream echo our credentials, and most of them strip `Upgrade`.
        self._may_forward = (
            not request.server_name and protocol_of(upstream.spec).forwards and request.method != "TRACE"
        )
        self._may_resend = job.repeatable
        self._choose_route(
            not self._may_forward
            or request.upgrade == "websocket"
            or dialer.connect_only.choose_tunnel(upstream.id, job.repeatable)
        )

    def _choose_route(self, tunnelled: bool) -> None:
        """`_route` is the key for idle connections. It is None if the connection must not be reused."""
        job, attempt, request, upstream = self.job, self.attempt, self.request, self.attempt.upstream
        self._tunnelled = tunnelled
        self._route: Hashable = None
        # An endpoint picks its exit for each connection, and a site can tell one TLS connection from another.
        changes_exit = upstream.changes_exit
        owner = (
            (attempt.exit, job.options) if attempt.exit and (changes_exit or request.server_name) else None
        )
        if request.upgrade or not job.id or (not owner and (changes_exit or request.private)):
            return
        if job.port != self._dialer.admin_port:  # Only new connections pass the admin-port guard.
            target = (job.host, job.port, request.server_name, request.profile) if tunnelled else None
            self._route = upstream, attempt.credentials, owner, target

    @property
    def may_quote_password(self) -> bool:
        """Whether the body is held back until it has been searched for our credentials."""
        return self._echo is not None and self._echo.holds_body

    @property
    def is_live(self) -> bool:
        """Whether the body is a stream of messages, which may be far apart."""
        return self.head.noted.get("content-type", "").lower().startswith(_LIVE_TYPES)

    @property
    def is_upstreams_own_error(self) -> bool:
        own = self.attempt.upstream.trust.own_error
        if own is None or own.status != self.head.status or self.request.server_name:
            return False
        return own.status < 500 or own.size == self.body.length

    def due(self) -> float:
        return self._dialer.engine.timeouts.due(self.job, self.attempt)

    def take_idle(self) -> None:
        """An idle connection may turn out to be closed, and a request that cannot be sent again then fails.

        Such a request takes a kept one at any age only if its identity depends on that. Otherwise the risk
        must be very small, and worth it: it saves a TLS handshake, or the upstream is busy.
        """
        job, request, upstream, dialer = self.job, self.request, self.attempt.upstream, self._dialer
        link: Link | None
        if request.is_http2 and (link := dialer.shared.join(self._route)):
            return self.use(link)
        if job.repeatable or request.private or (request.server_name and upstream.may_rotate):
            link = dialer.idle.take(self._route)
        else:
            link = dialer.idle.take_safest(self._route) if request.server_name else self._just_used()
        return self.use(link) if link else None

    def _just_used(self) -> Link | None:
        load = self.attempt.upstream.load
        return self._dialer.idle.take_just_used(self._route) if load.active + load.idle >= BUSY else None

    def use(self, link: Link) -> None:
        """Take a connection that has been open for a while."""
        link.was_idle, self.attempt.is_reused = True, link.times_kept > 0
        self._adopt(link)

    def _adopt(self, link: Link) -> None:
        if isinstance(link, TargetConnection):
            link = self._dialer.shared.add(self._route, self.attempt.upstream, link)
        self.link, self.is_open = link, True
        link.wait_until(self.due)

    async def open(self) -> None:
        """Make a new connection. Raises `Failed`."""
        job, attempt, dialer = self.job, self.attempt, self._dialer
        attempt.enter(Stage.CONNECT, time.monotonic())
        if not self._tunnelled:
            self.link = await dialer.connect(job, attempt)
        elif self.request.server_name:
            self._adopt(await self._open_secured(self.request.server_name))
        else:
            await self._open_tunnel()
        self.is_open = True

    async def _open_secured(self, server_name: str) -> Link:
        job, attempt, request, dialer = self.job, self.attempt, self.request, self._dialer
        if not (request.is_http2 and self._route):
            return await dialer.secured_tunnel(job, attempt, server_name, request.profile)
        if stream := await dialer.shared.wait_for_opening(self._route):
            return stream
        attempt.began = time.monotonic()  # The wait must not use up its time to connect.
        opening = dialer.secured_tunnel(job, attempt, server_name, request.profile)
        return await dialer.shared.open(self._route, (job.host, job.port), opening)

    async def _open_tunnel(self) -> None:
        self._may_resend = False
        try:
            self.link = await self._dialer.tunnel(self.job, self.attempt)
        except Failed as failed:
            self._dialer.connect_only.tunnelled(self.attempt.upstream.id, None)
            refused = failed.failure.kind is Kind.TUNNEL_REFUSED and (failed.failure.status or 500) <= 501
            if not (refused and self._may_forward):
                raise
            self._choose_route(tunnelled=False)  # Many allow CONNECT only to port 443.
            await self.open()

    def send(self) -> None:
        request, attempt, now = self.request, self.attempt, time.monotonic()
        if not self.job.repeatable and self.job.is_abandoned(now):
            self.close()
            raise ConnectionResetError("the client has gone")
        self._dialer.engine.limits.sent(self.job, attempt, now)
        if isinstance(self.link, Stream):
            is_last = request.is_whole and not (request.body or request.trailers)
            self.link.send_head(request.http2_fields(), is_last=is_last, priority=request.priority)
            self.sent += len(request.path)  # Most other fields are compressed to a byte or two.
            if not is_last:
                self.send_more(request.body)
            return
        if self._tunnelled:
            line, login = f"{request.method} {request.path} HTTP/1.1\r\n", ""
        else:
            line, login = f"{request.method} {request.url} HTTP/1.1\r\n", proxy_authorization(attempt)
        content = request.http1_content(request.body)
        data = b"%b%b\r\n%b\r\n%b" % (line.encode(), request.http1_fields(), login.encode(), content)
        self.link.write_soon(data)
        self.sent += len(data)

    def send_more(self, content: bytes) -> None:
        """More of the body, which ends with this if the request is now whole."""
        request = self.request
        self.sent += len(content)
        if isinstance(self.link, Stream):
            self.link.send(content, is_last=request.is_whole, trailers=request.trailers)
        else:
            self.link.write(request.http1_content(content))

    async def receive(self, interim: Callable[[Head], None] | None = None) -> None:
        """Read up to the final head. Raises `Failed`, with the link closed, unless it is the target's."""
        job, attempt, link, method, is_echo = self.job, self.attempt, self.link, self.request.method, False
        echo = self._echo = (
            EchoFilter(attempt.credentials) if attempt.credentials and not self._tunnelled else None
        )
        try:
            for _ in range(MAX_INTERIM):
                head = self.head = (
                    head_of(await link.read_head()) if isinstance(link, Stream) else await read_head(link)
                )
                if echo:
                    echo.check(b"\n".join(head.lines))
                if head.status >= 200 or head.status == 101:
                    break
                if interim:
                    interim(head)
            else:
                raise BadReply("endless interim replies")
            if head.status == 408 and link.was_idle and job.repeatable:
                raise ConnectionResetError("it timed the idle connection out")
            if head.status == 101 and not self.request.upgrade:
                raise BadReply("101 to a request that asked for no upgrade")
            self.body = Framed(link, head, method) if isinstance(link, Stream) else body_of(head, method)
            if self.request.is_http2 and head.noted.get("transfer-encoding", "chunked").lower() != "chunked":
                raise BadReply("its Transfer-Encoding cannot be passed on in HTTP/2")
            if self.request.server_name:
                return None
            if self._tunnelled:
                return self._dialer.connect_only.tunnelled(attempt.upstream.id, head.status)
            if echo:
                echo.expect_body(head.status, self.body.length, head.noted.get("content-encoding", ""))
            failure = refusal(attempt, head, to_connect=False) if head.status >= 400 else None
        except Echoed:
            is_echo = True
            failure = refusal(attempt, self.head, to_connect=False) or self._echoed()
        except Unprocessed as error:
            raise Failed(self._unprocessed(error)) from None
        except NETWORK_ERRORS as error:
            link.abort()
            if isinstance(error, Http1Required) and self.request.is_http2:
                raise  # The client is told, and asks again on a connection that offers nothing else.
            if not (link.was_idle and isinstance(error, EOFError | ConnectionError) and self._has_time()):
                raise Failed(await self._attributed(diagnose(job, attempt, error))) from None
            if job.repeatable:  # It was closed while idle, which is no fault and costs no attempt.
                return await self._resend(interim)
            detail = "a kept connection closed without a reply"
            raise Failed(Failure(Kind.STALE_CONNECTION, Stage.RESPONSE, detail)) from None
        except BaseException:
            link.abort()
            raise
        suspect = self._dialer.connect_only.forwarded(
            attempt.upstream.id, self.head.status, job.site.rule.block_statuses
        )
        if suspect and self._can_resend():
            link.abort()
            return await self._resend_in_tunnel(interim)
        if failure is None and (self.head.status not in CAP_STATUSES or link.was_idle):
            return None
        try:
            if failure:
                failure = await self._attributed(failure)
            elif not (failure := await refusal_by_cap(self._dialer, job, attempt, self.head.status)):
                return None
        except BaseException:
            link.abort()
            raise
        # A CDN also sends `Proxy-Status`, and any site may send a 407.
        is_relayed = (
            failure.tunnel_opens and not is_echo and may_be_relayed(self.head.status, self.head.noted)
        )
        if is_relayed and failure.status != 407 and is_the_targets(job, failure):
            return None
        link.abort()
        if is_relayed and failure.status == 407 and self._can_resend():  # It may be a vendor's stray one.
            return await self._resend_in_tunnel(interim)
        raise Failed(failure)

    def _unprocessed(self, error: Unprocessed) -> Failure:
        assert isinstance(self.link, Stream)
        request, link = self.request, self.link
        self.attempt.sent = False
        if (
            not link.connection.was_used_up
        ):  # Otherwise the target is making progress, and its turn will come.
            request.refusals += 1
        if request.refusals > 1:  # The first may only have been over a limit that we did not know yet.
            link.connection.retire()
        link.abort()
        if request.refusals <= MAX_UNPROCESSED:
            return Failure(Kind.STALE_CONNECTION, Stage.RESPONSE, str(error))
        return Failure(Kind.BAD_REPLY, Stage.RESPONSE, str(error), unclear=True, is_charged=False)

    def charged_once(self, failure: Failure) -> Failure:
        """When a shared connection fails, so do all its streams. That is one fault of the upstream."""
        link = self.link if self.is_open else None
        if not (
            isinstance(link, Stream) and failure.is_charged and failure.blame in (Blame.UNCLEAR, Blame.BODY)
        ):
            return failure
        is_first, link.connection.failed_at = link.sent_at > link.connection.failed_at, time.monotonic()
        if failure.timed_out and link.connection.heard_at < link.sent_at:
            link.connection.retire()  # The next attempt must not wait for its ping.
        return replace(failure, is_charged=is_first)

    def _can_resend(self) -> bool:
        return self._may_resend and self._has_time()

    def _has_time(self) -> bool:
        """The `connect` timeout runs from the start of the attempt, so a late connection would have none."""
        return time.monotonic() < self.attempt.began + self.job.budget.connect / 2

    async def _resend_in_tunnel(self, interim: Callable[[Head], None] | None) -> None:
        """Whatever comes through a tunnel is the target's."""
        self._choose_route(tunnelled=True)
        await self._resend(interim)

    async def _resend(self, interim: Callable[[Head], None] | None) -> None:
        await self.open()
        self.send()
        await self.receive(interim)

    def _echoed(self) -> Failure:
        status = self.head.status
        detail = f"its reply, with status {status}, quoted our credentials and was withheld"
        return Failure(Kind.TUNNEL_REFUSED, Stage.RESPONSE, detail, status)

    async def _attributed(self, failure: Failure) -> Failure:
        if self._tunnelled:
            return replace(failure, unclear=True) if failure.is_upstreams_own else failure
        is_standard = failure.status is not None and may_be_relayed(failure.status, self.head.noted)
        return await checked_by_tunnel(
            self._dialer, self.job, self.attempt, self.link, failure, is_standard=is_standard
        )

    def take(self) -> bytes:
        """The content that has arrived so far, without waiting."""
        return self._decode(self.link.take()) if self.link.buffer else b""

    async def read(self) -> bytes:
        """More content, which may be none. `body.done` says when it has ended. Raises `Failed`."""
        try:
            if not (data := await self.link.read()):
                self.body.end()
        except TimeoutError:
            raise  # The caller set the timeout, so only it knows which failure this is.
        except NETWORK_ERRORS as error:
            raise Failed(diagnose(self.job, self.attempt, error)) from None
        self.moved_at = time.monotonic()
        return self._decode(data)

    def _decode(self, data: bytes) -> bytes:
        body, echo = self.body, self._echo
        try:
            content = body.feed(data)
            self.size += len(content)
            if echo and body.trailers:
                echo.check(body.trailers)
            return echo.feed(content, last=body.done) if echo else content
        except BadReply as error:
            raise Failed(diagnose(self.job, self.attempt, error)) from None
        except Echoed:
            raise Failed(self._echoed()) from None

    def close(self, *, reusable: bool = True) -> None:
        """The connection is kept if it is between two requests, and if another job could ask for it."""
        if not self.is_open:
            return
        self.is_open, job, attempt = False, self.job, self.attempt
        is_wanted = not attempt.exit or job.session or job.lease or job.login
        if isinstance(self.link, Stream):  # Its connection is kept or closed once it has no other.
            if not is_wanted:
                self.link.connection.retire()
            self.link.abort()
            return
        is_clean = not attempt.sent or (self.head.keep_alive and self.body.done and not self.body.surplus)
        if reusable and self._route and is_clean and is_wanted and attempt.upstream.may_keep_idle:
            self._dialer.idle.put(self._route, attempt.upstream, self.link)
        else:
            self.link.abort()
