"""A tunnel's way from the client's CONNECT or SOCKS request to the relay."""

import time
from collections.abc import Callable
from functools import partial

from gateway.policy import hedging, outcomes, picking, pinning, slots
from gateway.policy.failures import Failed, Failure, Kind, Refused, Stage
from gateway.policy.jobs import Attempt, Job, Role
from gateway.proxy.attempts import Attempts, Hedger
from gateway.proxy.hello import Opening, classify
from gateway.proxy.queue import Queue
from gateway.proxy.relay import Relay
from gateway.proxy.standby import Standby
from gateway.proxy.tasks import Tasks
from gateway.upstream.diagnosis import TROUBLES, diagnose
from gateway.upstream.dialer import Dialer
from gateway.upstream.link import Link

QUICK = 1.0  # a client that means to use a tunnel speaks within this long


class Tunnels:
    def __init__(self, dialer: Dialer, queue: Queue, standby: Standby, tasks: Tasks) -> None:
        self._dialer, self._queue, self._standby = dialer, queue, standby
        self._hedger = Hedger(tasks, dialer.alarms)
        self.open: dict[Job, Link] = {}  # the client's connection, by job
        self._unanswered: dict[Job, Callable[[Refused], None]] = {}

    async def serve(
        self,
        job: Job,
        client: Link,
        accept: Callable[[Job, Attempt], bytes],
        refuse: Callable[[Refused], None],
    ) -> None:
        """Returns once the relay has the tunnel. `accept` words the reply that says it is open."""
        self.open[job], link, error = client, None, None
        try:
            self._unanswered[job] = refuse
            try:
                await self._queue.admit(job)
                attempt, link = await self._open(job, client)
            except Refused as refused:
                job.status = refused.status
                refuse(refused)
                return self._ended(job, str(refused))
            finally:
                del self._unanswered[job]
            job.carrier, job.status = attempt, 200
            client.write(accept(job, attempt))
            opening = await _first_words(job, attempt, client, link)
            while client.buffer and not link.buffer and (failure := _unusable(job, attempt, link)):
                # None of the client's bytes has left, so another tunnel can take them unseen.
                link.abort()
                job.carrier = None
                outcomes.failed(job, attempt, failure)
                attempt, link = await self._open(job, client)
                job.carrier, attempt.stage_began = attempt, time.monotonic()
            if opening is Opening.HELLO:
                attempt, link = await self._greet(job, attempt, client, link)
            if slots.is_forfeit(job, attempt.upstream):
                raise ConnectionAbortedError("its upstream was taken away while it opened")
            return self.relay(job, attempt, client, link)
        except Refused as refused:
            error = str(refused)
        except ConnectionError:
            pass
        except BaseException:
            self._abandon(job, client, link, error)
            raise
        return self._abandon(job, client, link, error)

    def relay(self, job: Job, attempt: Attempt, client: Link, link: Link) -> None:
        self.open[job] = client
        Relay(job, attempt, self._ended).start(self._dialer.alarms, client, link)

    def evict(self, applies: Callable[[Job], bool]) -> None:
        for job, client in list(self.open.items()):
            if job.carrier and applies(job):
                client.transport.abort()

    def close(self, why: Refused) -> None:
        for job, client in list(self.open.items()):
            if job in self._unanswered:
                self._unanswered[job](why)
            client.transport.abort()

    async def _open(self, job: Job, client: Link) -> tuple[Attempt, Link]:
        first = None
        if self._standby.has_stock(job):
            first = picking.pick_gamble(job)
            if not first and (spare := self._standby.take(job)):
                return spare
        return await Attempts(job, partial(self._dialer.tunnel, job), client, self._queue, self._hedger).run(
            first
        )

    async def _greet(self, job: Job, first: Attempt, client: Link, first_link: Link) -> tuple[Attempt, Link]:
        """Send the ClientHello through the open tunnel, and through others if that gets no answer."""
        hello = client.take()

        async def replay(attempt: Attempt) -> Link:
            if attempt is first:
                return await _answer(job, first, first_link)
            link = await self._dialer.tunnel(job, attempt)
            if job.witness or job.over:
                return link  # the race is over: spare the target
            link.write(hello)
            return await _answer(job, attempt, link)

        attempt, link = first, first_link
        link.write(hello)
        if not link.eof:  # most answers come before any hedge is due, and need no loop
            await link.wait(client, attempt.stage_began + hedging.SOONEST)
        if link.buffer:
            outcomes.answered(job, attempt)
        else:
            job.carrier = None  # its attempt is the loop's again
            attempt, link = await Attempts(job, replay, client, self._queue, self._hedger).run(first)
        outcomes.served(job, attempt)
        job.carry(len(hello))
        self._standby.note_demand(job)
        return attempt, link

    def _abandon(self, job: Job, client: Link, link: Link | None, error: str | None) -> None:
        client.close()
        if link and job.carrier:
            link.close()
        self._ended(job, error)

    def _ended(self, job: Job, error: str | None) -> None:
        del self.open[job]
        outcomes.finish(job, error)


async def _answer(job: Job, attempt: Attempt, link: Link) -> Link:
    """Wait for the target's first bytes, and leave them in the link."""
    link.wait_until(partial(job.patience, attempt))
    try:
        if not (answer := await link.read()):
            raise EOFError("closed with no answer from the target")
    except BaseException as error:
        link.abort()
        if isinstance(error, TROUBLES):
            raise Failed(_unanswered(job, attempt, error)) from None
        raise
    link.unread(answer)
    outcomes.answered(job, attempt)
    return link


def _unusable(job: Job, attempt: Attempt, link: Link) -> Failure | None:
    moved = job.session and not pinning.is_current(job.session, attempt)
    if moved or slots.is_forfeit(job, attempt.upstream):
        return Failure(Kind.STALE_CONNECTION, Stage.TUNNEL, "given up before it was used")
    return _unanswered(job, attempt, EOFError("closed before it was used")) if link.eof else None


def _unanswered(job: Job, attempt: Attempt, error: Exception) -> Failure:
    failure = diagnose(job, attempt, error)
    if attempt.role is Role.STANDBY and not isinstance(error, TimeoutError):
        return Failure(Kind.STALE_CONNECTION, Stage.TUNNEL, failure.detail)
    return failure


async def _first_words(job: Job, attempt: Attempt, client: Link, link: Link) -> Opening:
    """Wait until one side has spoken. The budget's clock stands still meanwhile."""
    began = time.monotonic()
    opening = await _listen(client, link, began + min(QUICK, job.budget.idle))
    if not (client.buffer or client.eof or link.buffer or link.eof):
        slots.end_trial(job, attempt)  # browsers open tunnels that they never use
        await link.wait(client, min(began + job.budget.idle, job.ends_at))
        if client.buffer:
            opening = await _listen(client, link, time.monotonic() + QUICK)
    now = attempt.stage_began = time.monotonic()
    job.stop_clock(now - began)
    if (
        not client.buffer
        and not link.buffer
        and (link.eof or not client.eof or client.transport.is_closing())
    ):
        raise ConnectionAbortedError("the tunnel was never used")
    return Opening.OTHER if link.buffer else opening


async def _listen(client: Link, link: Link, until: float) -> Opening:
    while True:
        opening = classify(client.buffer) if client.buffer else Opening.PARTIAL
        if opening is not Opening.PARTIAL or link.buffer or client.eof or time.monotonic() >= until:
            return opening
        await link.wait(client, until)
