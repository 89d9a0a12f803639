"""Preparing a tunnel for the relay: open it, wait for its first bytes, and get a ClientHello answered."""

import time
from functools import partial

from gateway.policy.engine import Engine
from gateway.policy.model.attempt import EARLIEST_HEDGE, Attempt, Role
from gateway.policy.model.failures import Failed, Failure, Kind, Refused, Stage
from gateway.policy.model.job import Job
from gateway.proxy.attempts import Race, Work, explained
from gateway.proxy.services import Services
from gateway.upstream.diagnosis import NETWORK_ERRORS, diagnose
from gateway.upstream.hello import FirstBytes, Hello, HelloReader, NoHello, starts_like_tls
from gateway.upstream.link import Link

FIRST_BYTES_WAIT = 1.0  # A client that means to use a tunnel sends something within this time.


class Opening:
    """`attempt` and `link` are the current tunnel. This class owns it only while `job.carrier` is set."""

    __slots__ = ("_client", "_engine", "_job", "_reader", "_services", "attempt", "is_tls", "link")

    attempt: Attempt
    link: Link

    def __init__(self, services: Services, job: Job, client: Link, reader: HelloReader) -> None:
        self._services, self._job, self._client = services, job, client
        self._engine, self._reader = services.engine, reader
        self.is_tls = False

    async def open(self) -> None:
        """Take a standby or open a new tunnel. A probe or an unproven upstream goes before a standby."""
        job, standby, first = self._job, self._services.standby, None
        if standby.has_ready(job):
            first = self._engine.explore(job)
            if not first and (ready := standby.take(job)):
                return self._keep(*ready)
        return await self._race(partial(self._services.dialer.tunnel, job), first)

    async def confirm(self, first: FirstBytes) -> None:
        """Replace the tunnel if it proves unusable. The client has already been told that it is open."""
        while not self.link.buffer and (failure := self._why_unusable()):
            self.link.abort()  # None of the client's bytes has been sent, so another tunnel can take them.
            self._job.carrier = None
            self._engine.failed(self._job, self.attempt, failure)
            await self.open()
        if isinstance(first, Hello):
            self.is_tls = True
            await self._send_hello(self._client.take())
        if self._engine.is_revoked(self._job, self.attempt):
            raise ConnectionAbortedError("its upstream was taken away while it opened")

    def abandon(self) -> None:
        if self._job.carrier:
            self.link.close()

    def _keep(self, attempt: Attempt, link: Link) -> None:
        self._job.carrier = self.attempt = attempt
        self.link, attempt.stage_began = link, time.monotonic()

    async def _race(self, work: Work[Link], first: Attempt | None) -> None:
        self._job.carrier = None
        try:
            self._keep(*await Race(self._services, self._job, work).run(first))
        except Refused as refused:
            raise explained(self._job, refused) from None

    async def first_bytes(self) -> FirstBytes:
        """Wait until one side has sent something. The wait does not count against the deadline."""
        job, client, link, began = self._job, self._client, self.link, time.monotonic()
        first = await self._wait_for_bytes(began + min(FIRST_BYTES_WAIT, job.budget.idle))
        if not (client.buffer or client.eof or link.buffer or link.eof):
            self._engine.unused(job, self.attempt)
            await self._wait_while_unused(min(began + job.budget.idle, job.ends_at))
            if client.buffer and not job.carrier:
                job.stop_clock(time.monotonic() - began)
                await self.open()
                began, link = time.monotonic(), self.link
            if client.buffer:
                first = await self._wait_for_bytes(time.monotonic() + FIRST_BYTES_WAIT)
        if not (client.buffer or link.buffer):
            raise ConnectionAbortedError("the tunnel was never used")
        self.attempt.stage_began = time.monotonic()
        job.stop_clock(self.attempt.stage_began - began)
        return NoHello.OTHER if link.buffer else first

    async def _wait_while_unused(self, until: float) -> None:
        """If the tunnel gives way to other work, its client gets another when it speaks."""
        client = self._client
        self._services.unused.add(self._job, self.attempt.upstream, self._give_way)
        try:
            await self.link.wait(client, until)
        finally:
            self._services.unused.discard(self._job)
        if not (self._job.carrier or client.buffer or client.eof):
            # It may be waiting for a server that was slow to speak, and must not wait for ever.
            await client.wait(client, min(until, time.monotonic() + self._job.budget.stall))

    def _give_way(self) -> None:
        if not self.link.buffer:
            self.link.abort()
            self._job.carrier = None
            failure = Failure(Kind.STALE_CONNECTION, Stage.TUNNEL, "it gave way to other work, unused")
            self._engine.failed(self._job, self.attempt, failure)

    async def _wait_for_bytes(self, until: float) -> FirstBytes:
        client, link = self._client, self.link
        while True:
            first = self._reader.read(client.buffer)
            gone = client.eof and (link.eof or client.transport.is_closing())
            if first is not NoHello.PARTIAL or link.buffer or gone or time.monotonic() >= until:
                return first
            await link.wait(client, until)

    def _why_unusable(self) -> Failure | None:
        job, attempt = self._job, self.attempt
        if (job.session and not job.session.accepts(attempt)) or self._engine.is_revoked(job, attempt):
            return Failure(Kind.STALE_CONNECTION, Stage.TUNNEL, "given up before it was used")
        return _unanswered(job, attempt, EOFError("closed before it was used")) if self.link.eof else None

    async def _send_hello(self, hello: bytes) -> None:
        """Send the ClientHello through the current tunnel, and through others if that gets no answer."""
        job, first, first_link = self._job, self.attempt, self.link

        async def replay(attempt: Attempt) -> Link:
            if attempt is first:
                return await _answer(self._engine, job, first, first_link)
            link = await self._services.dialer.tunnel(job, attempt)
            if job.witness or job.over:
                return link  # The job no longer needs it, so the target is not sent another hello.
            link.write_soon(hello)
            return await _answer(self._engine, job, attempt, link)

        first_link.write_soon(hello)
        await first_link.wait(self._client, first.stage_began + EARLIEST_HEDGE)
        # Most answers come before a hedge is due, which saves starting a task.
        if starts_like_tls(first_link.buffer):
            self._engine.answered(job, first)
        else:
            await self._race(replay, first)
        self._engine.served(job, self.attempt)
        self._engine.spending.carry(job, self.attempt, len(hello))
        self._services.standby.note_demand(job)


async def _answer(engine: Engine, job: Job, attempt: Attempt, link: Link) -> Link:
    """Wait for the target's first bytes, and leave them in the link."""
    link.wait_until(partial(engine.timeouts.due, job, attempt))
    try:
        if not (answer := await link.read()):
            raise EOFError("closed with no answer from the target")
        # If nothing else is left to try, the client gets it: the target itself may not speak TLS.
        if not starts_like_tls(answer) and (job.session or engine.search.has_alternative(job)):
            raise Failed(
                Failure(Kind.BAD_REPLY, Stage.TUNNEL, "the answer to a ClientHello was not TLS", unclear=True)
            )
    except BaseException as error:
        link.abort()
        if isinstance(error, NETWORK_ERRORS):
            raise Failed(_unanswered(job, attempt, error)) from None
        raise
    link.unread(answer)
    engine.answered(job, attempt)
    return link


def _unanswered(job: Job, attempt: Attempt, error: Exception) -> Failure:
    failure = diagnose(job, attempt, error)
    if attempt.role is Role.STANDBY and not isinstance(error, TimeoutError):
        return Failure(Kind.STALE_CONNECTION, Stage.TUNNEL, failure.detail)
    return failure
