"""One plain HTTP request and its response, through one upstream."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from gateway.policy.failures import Blame, Failed, Failure, Kind, Stage
from gateway.policy.jobs import Attempt, Job
from gateway.upstream.bodies import Body, body_of
from gateway.upstream.diagnosis import TROUBLES, diagnose, refusal
from gateway.upstream.dialer import Dialer
from gateway.upstream.handshakes import HANDSHAKES, MAX_INTERIM, proxy_authorization
from gateway.upstream.heads import BadReply, Head, read_head
from gateway.upstream.idle import IdleLinks
from gateway.upstream.link import Link


@dataclass(slots=True)
class Request:
    method: str
    url: str  # absolute-form, as the client wrote it
    path: str  # origin-form
    fields: bytes  # the end-to-end header lines, each with its CRLF
    tls: bool = False
    upgrade: str | None = None
    private: bool = False  # it authenticates the connection (NTLM), which nobody else may then use
    body: bytes = b""  # sent with the head; the caller writes any more to the link


class Exchange:
    __slots__ = (
        "_dialer",
        "_idle",
        "_route",
        "_tunnelled",
        "attempt",
        "body",
        "head",
        "job",
        "link",
        "request",
    )

    link: Link
    head: Head
    body: Body

    def __init__(
        self, dialer: Dialer, idle: IdleLinks | None, job: Job, attempt: Attempt, request: Request
    ) -> None:
        self._dialer, self._idle = dialer, idle
        self.job, self.attempt, self.request = job, attempt, request
        spec = attempt.upstream.spec
        # TRACE would have an HTTP upstream echo our credentials, and most of them strip `Upgrade`.
        self._tunnelled = (
            request.tls
            or spec.scheme[0] == "s"
            or request.method == "TRACE"
            or request.upgrade == "websocket"
        )
        # A rotating endpoint picks its exit per connection, and an idle connection counts against a limit.
        self._route: Hashable = None
        fresh_exit = (spec.rotating or attempt.upstream.placeholders) and not attempt.exit
        if idle is not None and not (
            fresh_exit or spec.max_connections or request.private or request.upgrade
        ):
            target = (job.host, job.port, request.tls) if self._tunnelled else None
            self._route = attempt.upstream, attempt.credentials, spec.rotating and attempt.exit, target

    def send_on_idle(self) -> bool:
        """Use a kept connection if there is one. It may be stale, so the request must be repeatable."""
        link = self._idle.take(self._route) if self._idle is not None and self.job.repeatable else None
        if link:
            link.wait_until(partial(self.job.patience, self.attempt))
            self._send(link)
        return link is not None

    async def send(self) -> None:
        job, attempt, dialer = self.job, self.attempt, self._dialer
        attempt.enter(Stage.CONNECT, time.monotonic())
        if not self._tunnelled:
            return self._send(await dialer.connect(job, attempt))
        try:
            link = await dialer.tunnel(job, attempt)
        except Failed as failed:
            refused = failed.failure.kind is Kind.TUNNEL_REFUSED and (failed.failure.status or 500) < 500
            if not refused or self.request.tls or not self.request.upgrade:
                raise
            self._tunnelled = False  # it allows CONNECT only to 443, but may pass an upgrade
            return await self.send()
        if self.request.tls:
            await dialer.secure(job, attempt, link, job.host)
        return self._send(link)

    def _send(self, link: Link) -> None:
        request, attempt = self.request, self.attempt
        if self._tunnelled:
            line, login = f"{request.method} {request.path} HTTP/1.1\r\n", ""
        else:
            line, login = f"{request.method} {request.url} HTTP/1.1\r\n", proxy_authorization(attempt)
        self.link, attempt.sent = link, True
        attempt.enter(Stage.RESPONSE, time.monotonic())
        link.write(b"".join((line.encode(), request.fields, login.encode(), b"\r\n", request.body)))

    async def receive(self, interim: Callable[[Head], None] | None = None, *, reused: bool = False) -> None:
        """Read up to the final head. Raises `Failed`, with the link closed, unless it is the target's."""
        job, attempt, link = self.job, self.attempt, self.link
        try:
            for _ in range(MAX_INTERIM):
                head = self.head = await read_head(link)
                if head.status >= 200 or head.status == 101:
                    break
                if interim:
                    interim(head)
            else:
                raise BadReply("endless interim replies")
            if head.status == 101 and not self.request.upgrade:
                raise BadReply("101 to a request that asked for no upgrade")
            self.body = body_of(head, self.request.method)
            if head.status < 400 or self._tunnelled:
                return None
            if not (failure := refusal(job, attempt, head, link.buffer, to_connect=False)):
                return None
        except TROUBLES as error:
            if reused and isinstance(error, EOFError | ConnectionError):
                link.abort()
                await self.send()  # it was closed while idle: no fault, and no attempt spent
                return await self.receive(interim)
            failure = diagnose(job, attempt, error)
        except BaseException:
            link.abort()
            raise
        link.abort()
        raise Failed(await self._attributed(failure))

    async def _attributed(self, failure: Failure) -> Failure:
        """A target can send junk, a 407 or a vendor's marker. Do not let it cool an upstream that works."""
        upstream = self.attempt.upstream
        if failure.blame not in (Blame.UPSTREAM, Blame.ACCOUNT):
            return failure
        account = upstream.account
        worked = upstream.proven or (account and account.working)
        if not self._tunnelled and (
            not worked or (account and account.rejected) or await self._says_so_itself()
        ):
            return failure
        return replace(failure, unclear=True)

    async def _says_so_itself(self) -> bool:
        """Ask for a tunnel to the same target, where the reply can only be the upstream's own."""
        check = Attempt(self.attempt.upstream, time.monotonic())
        check.credentials = self.attempt.credentials
        try:
            link = await self._dialer.connect(self.job, check)
            try:
                with suppress(OSError, EOFError):
                    await HANDSHAKES[check.upstream.spec.scheme](self.job, check, link)
            finally:
                link.abort()
        except Failed as failed:
            return failed.failure.blame is Blame.ACCOUNT
        except BadReply:
            return True
        return False

    def take(self) -> bytes:
        """The content that has arrived so far, without waiting."""
        return self._decode(self.link.take()) if self.link.buffer else b""

    async def read(self) -> bytes:
        """More content, which may be none. `body.done` says when it has ended. Raises `Failed`."""
        try:
            if data := await self.link.read():
                return self._decode(data)
            self.body.end()
        except TimeoutError:
            raise  # the caller set the time, and knows what it means
        except TROUBLES as error:
            raise Failed(diagnose(self.job, self.attempt, error)) from None
        return b""

    def _decode(self, data: bytes) -> bytes:
        try:
            return self.body.feed(data)
        except BadReply as error:
            raise Failed(diagnose(self.job, self.attempt, error)) from None

    def close(self, *, reusable: bool = True) -> None:
        body = self.body
        if (
            reusable
            and self._route
            and self._idle is not None
            and self.head.keep_alive
            and body.done
            and not body.surplus
        ):
            self._idle.put(self._route, self.link)
        else:
            self.link.abort()
