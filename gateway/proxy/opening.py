"""Getting one tunnel ready for the relay: open it, hear who speaks first, and see a ClientHello answered."""

import time
from functools import partial
from typing import NamedTuple

from gateway.policy import hedging, outcomes, picking, pinning, slots
from gateway.policy.failures import Failed, Failure, Kind, Stage
from gateway.policy.jobs import Attempt, Job, Role
from gateway.proxy.attempts import Attempts, Hedger, Step
from gateway.proxy.hello import Words, classify
from gateway.proxy.queue import Queue
from gateway.proxy.standby import Standby
from gateway.upstream.diagnosis import TROUBLES, diagnose
from gateway.upstream.dialer import Dialer
from gateway.upstream.link import Link

QUICK = 1.0  # a client that means to use a tunnel speaks within this long


class Means(NamedTuple):
    dialer: Dialer
    queue: Queue
    standby: Standby
    hedger: Hedger


class Opening:
    """`attempt` and `link` are the tunnel in hand: ours to close only while the job has a carrier."""

    __slots__ = ("_client", "_job", "_means", "attempt", "link")

    attempt: Attempt
    link: Link

    def __init__(self, means: Means, job: Job, client: Link) -> None:
        self._means, self._job, self._client = means, job, client

    async def open(self) -> None:
        """Take a standby, unless an upstream is due a try; or else open a tunnel now."""
        job, standby, first = self._job, self._means.standby, None
        if standby.has_stock(job):
            first = picking.pick_gamble(job)
            if not first and (spare := standby.take(job)):
                return self._hold(*spare)
        return await self._race(partial(self._means.dialer.tunnel, job), first)

    async def prove(self) -> None:
        """Called once the client has been told that the tunnel is open."""
        words = await self._first_words()
        while not self.link.buffer and (failure := self._why_unusable()):
            self.link.abort()  # none of the client's bytes has left, so another can take them unseen
            self._job.carrier = None
            outcomes.failed(self._job, self.attempt, failure)
            await self.open()
        if words is Words.HELLO:
            await self._greet(self._client.take())
        if slots.is_forfeit(self._job, self.attempt.upstream):
            raise ConnectionAbortedError("its upstream was taken away while it opened")

    def abandon(self) -> None:
        if self._job.carrier:
            self.link.close()

    def _hold(self, attempt: Attempt, link: Link) -> None:
        self._job.carrier = self.attempt = attempt
        self.link, attempt.stage_began = link, time.monotonic()

    async def _race(self, step: Step[Link], first: Attempt | None) -> None:
        self._job.carrier = None
        self._hold(
            *await Attempts(self._job, step, self._client, self._means.queue, self._means.hedger).run(first)
        )

    async def _first_words(self) -> Words:
        """Wait until one side has spoken. The budget's clock stands still meanwhile."""
        job, client, link, began = self._job, self._client, self.link, time.monotonic()
        words = await self._listen(began + min(QUICK, job.budget.idle))
        if not (client.buffer or client.eof or link.buffer or link.eof):
            slots.end_trial(job, self.attempt)  # browsers open tunnels that they never use
            await link.wait(client, min(began + job.budget.idle, job.ends_at))
            if client.buffer:
                words = await self._listen(time.monotonic() + QUICK)
        if not (client.buffer or link.buffer):
            raise ConnectionAbortedError("the tunnel was never used")
        self.attempt.stage_began = time.monotonic()
        job.stop_clock(self.attempt.stage_began - began)
        return Words.OTHER if link.buffer else words

    async def _listen(self, until: float) -> Words:
        client, link = self._client, self.link
        while True:
            words = classify(client.buffer) if client.buffer else Words.PARTIAL
            gone = client.eof and (link.eof or client.transport.is_closing())
            if words is not Words.PARTIAL or link.buffer or gone or time.monotonic() >= until:
                return words
            await link.wait(client, until)

    def _why_unusable(self) -> Failure | None:
        job, attempt = self._job, self.attempt
        if (job.session and not pinning.is_current(job.session, attempt)) or slots.is_forfeit(
            job, attempt.upstream
        ):
            return Failure(Kind.STALE_CONNECTION, Stage.TUNNEL, "given up before it was used")
        return _unanswered(job, attempt, EOFError("closed before it was used")) if self.link.eof else None

    async def _greet(self, hello: bytes) -> None:
        """Send the ClientHello through the tunnel in hand, and through others if that gets no answer."""
        job, first, first_link = self._job, self.attempt, self.link

        async def replay(attempt: Attempt) -> Link:
            if attempt is first:
                return await _answer(job, first, first_link)
            link = await self._means.dialer.tunnel(job, attempt)
            if job.witness or job.over:
                return link  # the race is over: spare the target
            link.write(hello)
            return await _answer(job, attempt, link)

        first_link.write(hello)
        await first_link.wait(self._client, first.stage_began + hedging.SOONEST)
        if first_link.buffer:  # most answers come before any hedge is due, and need no race
            outcomes.answered(job, first)
        else:
            await self._race(replay, first)
        outcomes.served(job, self.attempt)
        job.carry(len(hello))
        self._means.standby.note_demand(job)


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


def _unanswered(job: Job, attempt: Attempt, error: Exception) -> Failure:
    failure = diagnose(job, attempt, error)
    if attempt.role is Role.STANDBY and not isinstance(error, TimeoutError):
        return Failure(Kind.STALE_CONNECTION, Stage.TUNNEL, failure.detail)
    return failure
