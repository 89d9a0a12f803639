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
from gateway.policy.model.results import Outcome, Page, Signs, Transfer
from gateway.policy.model.session import Session
from gateway.policy.pool.stats import Stats

# A session may be alone on its site, so this counts against its upstream with no peer to compare with.
TRICKLED = Failure(Kind.BAD_RESULTS, Stage.BODY, "its answer trickled", timed_out=True)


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
        if not job.outcome:
            failure = self._record(job, attempt, page, signs.of_page(page, attempt, job), now)
            self._count(job, attempt, page, failure, now)
        elif job.session:  # It trickled, but it has come.
            self.pinning.worked(job.session, attempt)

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
            if failure := self._record(job, attempt, page, found, now):
                self._count(job, attempt, page, failure, now)
            if job.session:
                self.pinning.failed(job, job.session, attempt, TRICKLED, now)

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
        failure = self._record(job, attempt, transfer, found, now)
        if not failure and transfer and transfer.cut and not transfer.received:
            failure = Failure(Kind.BAD_RESULTS, Stage.TUNNEL, "the tunnel was cut after the TLS handshake")
        if job.session and not failure and transfer and transfer.closed and signs.SLOW in found.faults:
            self.pinning.failed(job, job.session, attempt, TRICKLED, now)  # Its client has given up.
        else:
            self._count(job, attempt, transfer, failure, now)

    def _record(
        self, job: Job, attempt: Attempt, result: Page | Transfer | None, found: Signs, now: float
    ) -> Failure | None:
        if verdict := self.quality.record(job, attempt, result, found, now):
            self.attribution.judged(job.site, attempt, verdict)
        return verdict and verdict.failure

    def _count(
        self, job: Job, attempt: Attempt, result: Page | Transfer | None, failure: Failure | None, now: float
    ) -> None:
        # Sites fail now and then too, so an error is called the upstream's only once that is distrusted.
        is_unproven = attempt.failure and not self.quality.is_distrusted(attempt.upstream, job.site)
        outcome = _outcome(attempt.failure, None if is_unproven else failure)
        may_be_lost = isinstance(result, Page) or (result is not None and not result.received)
        if failure or not (may_be_lost and job.is_abandoned(now)):
            self.stats.answer(job, outcome, failure)
        if not failure or job.outcome is Outcome.SERVED:
            self.attribution.scores.judged(attempt.upstream, served=job.outcome is Outcome.SERVED)
        if job.outcome is Outcome.SERVED:
            self.questions.worked(attempt.upstream)
        if failure:
            self._broken(job, attempt, failure)
        elif attempt.late:
            self.limits.set_late(attempt, False)
        if job.session and (attempt.failure or not (failure and isinstance(result, Page))):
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
