"""Whether an answer turned out to be the page. Each job is judged once."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gateway.policy.affinity.pinning import Pinning
from gateway.policy.balancer.limits import Limits
from gateway.policy.health import signs
from gateway.policy.health.attribution import Attribution
from gateway.policy.health.quality import Quality
from gateway.policy.health.questions import Questions
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import CloseTunnels
from gateway.policy.model.failures import Blame, Failure, Kind, Stage
from gateway.policy.model.job import Job
from gateway.policy.model.results import Outcome, Page, Transfer
from gateway.policy.model.session import Session
from gateway.policy.pool.stats import Stats


@dataclass(slots=True)
class Results:
    env: Environment
    stats: Stats
    attribution: Attribution
    quality: Quality
    questions: Questions
    limits: Limits
    pinning: Pinning
    free_probes: Callable[[Job], None]

    def delivered(self, job: Job, attempt: Attempt, page: Page) -> None:
        """A plain body has arrived whole."""
        now = self.env.clock()
        attempt.took = now - attempt.began
        self.attribution.delivered(job.site, attempt)
        if not job.outcome:
            failure = self.quality.record(job, attempt, page, signs.of_page(page, attempt, job), now)
            self._count(job, attempt, page, failure, now)

    def body_lagged(self, job: Job, attempt: Attempt, size: int) -> None:
        """A plain body has reached `late_after` with this many bytes."""
        if size < job.site.baseline.size.value:
            self.limits.set_late(attempt, True)

    def trickled(self, job: Job, attempt: Attempt, page: Page) -> None:
        """A plain body is taking longer than `slow_after`, and its client may not wait for the rest."""
        found = signs.of_page(page, attempt, job)
        if signs.SLOW in found.faults and not job.outcome:
            now = self.env.clock()
            # If its peers are as slow, what the client gets is not known until the body ends.
            if failure := self.quality.record(job, attempt, page, found, now):
                self._count(job, attempt, page, failure, now)

    def lagged(self, job: Job, attempt: Attempt, transfer: Transfer) -> bool:
        """Whether a tunnel is overdue now. A slow upstream would get many more before it is judged."""
        self.limits.set_late(
            attempt, signs.is_lagging(transfer, job.site, self.env.clock() - job.site.late_after / 2)
        )
        return attempt.late

    def transferred(self, job: Job, attempt: Attempt, transfer: Transfer | None) -> None:
        """A tunnel has closed, or reached `slow_after`. Of one that is not TLS, only its answer is known."""
        now = self.env.clock()
        if job.outcome:
            return
        found = signs.of_transfer(transfer, attempt, job.site, now) if transfer else signs.NO_SIGNS
        failure = self.quality.record(job, attempt, transfer, found, now)
        if not failure and transfer and transfer.cut and not transfer.received:
            failure = Failure(Kind.BAD_RESULTS, Stage.TUNNEL, "the tunnel was cut after the TLS handshake")
        self._count(job, attempt, transfer, failure, now)

    def _count(
        self, job: Job, attempt: Attempt, result: Page | Transfer | None, failure: Failure | None, now: float
    ) -> None:
        outcome = _outcome(attempt.failure, failure)
        may_be_lost = isinstance(result, Page) or (result is not None and not result.received)
        if failure or not (may_be_lost and job.is_abandoned(now)):
            self.stats.answer(job, outcome, failure)
        if job.outcome is Outcome.SERVED:
            self.attribution.scores.succeeded(attempt.upstream)
            self.questions.worked(attempt.upstream)
        if failure:
            self._broken(job, attempt, failure)
        elif attempt.late:
            self.limits.set_late(attempt, False)
        if job.session:
            self._tell_session(job, job.session, attempt, None if isinstance(result, Page) else failure, now)
        if attempt.probes:
            self.free_probes(job)

    def _tell_session(
        self, job: Job, session: Session, attempt: Attempt, failure: Failure | None, now: float
    ) -> None:
        """A question shows whose an error page is. A priced upstream is asked none, so a candidate must."""
        is_error = job.outcome in (Outcome.SITE_ERROR, Outcome.BROKEN) and not job.server_name
        if attempt.failure and is_error and attempt.upstream.meter.priced:
            failure = replace(attempt.failure, kind=Kind.BAD_RESULTS)
        if failure:
            self.pinning.failed(job, session, attempt, failure, now)
        else:
            self.pinning.worked(session, attempt)

    def _broken(self, job: Job, attempt: Attempt, failure: Failure) -> None:
        if job.outcome is Outcome.BROKEN:
            self.stats.count(job.site, failure)
        if self.quality.is_distrusted(attempt.upstream, job.site):
            self.env.emit(
                CloseTunnels(session="", upstreams=frozenset([attempt.upstream.id]), only_broken=True)
            )


def _outcome(error: Failure | None, fault: Failure | None) -> Outcome:
    """A 404 and most other 4xx are the site's right answer to that request."""
    if error is None:
        return Outcome.BROKEN if fault else Outcome.SERVED
    if error.blame is Blame.BLOCK:
        return Outcome.BLOCKED
    if error.status and (error.status >= 500 or error.status in (403, 407)):
        return Outcome.BROKEN if fault else Outcome.SITE_ERROR
    return Outcome.SERVED
