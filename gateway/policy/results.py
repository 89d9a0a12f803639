"""Whether an answer turned out to be the page. Each job is judged once."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gateway.policy.affinity.pinning import Pinning
from gateway.policy.balancer.limits import Limits
from gateway.policy.health import baselines, signs
from gateway.policy.health.attribution import Attribution
from gateway.policy.health.quality import Quality
from gateway.policy.health.questions import Questions
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import CloseTunnels
from gateway.policy.model.failures import Blame, Failure, Kind, Stage
from gateway.policy.model.job import Job
from gateway.policy.model.results import NO_SIGNS, Outcome, Page, Transfer, Verdict
from gateway.policy.model.session import Session
from gateway.policy.pool.stats import Stats

# A session may be alone on its site, so this counts against its upstream with no peer to compare with.
TRICKLED = Failure(Kind.BAD_RESULTS, Stage.BODY, "its answer trickled", timed_out=True)
CUT = Failure(Kind.BAD_RESULTS, Stage.TUNNEL, "the tunnel was cut after the TLS handshake")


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
            verdict = self.quality.compare(job, attempt, page, signs.of_page(page, attempt, job), now)
            baselines.measure_page(job.site.baseline, page, now)
            fault = self._charge(job, attempt, verdict) if verdict else None
            self._count(job, attempt, fault, is_lost=not fault and job.is_abandoned(now))
            if job.session and (attempt.failure or not fault):
                self._tell_session(job, job.session, attempt, now)
        elif job.session:  # It trickled, but it has come.
            self.pinning.worked(job.session, attempt)

    def body_lagged(self, job: Job, attempt: Attempt, size: int) -> None:
        """A plain body has reached `late_after` with this many bytes."""
        if size < job.site.baseline.size.value:
            self.limits.set_late(attempt, True)

    def trickled(self, job: Job, attempt: Attempt, page: Page) -> None:
        """A plain body is taking longer than `slow_after`, and its client may not wait for the rest."""
        found = signs.of_page(page, attempt, job)
        if signs.TRICKLED in found.faults and not job.outcome:
            now = self.env.clock()
            # If its peers are as slow, what the client gets is not known until the body ends.
            if verdict := self.quality.compare(job, attempt, page, found, now):
                self._count(job, attempt, self._charge(job, attempt, verdict), is_lost=False)
            if job.session:
                self.pinning.failed(job, job.session, attempt, TRICKLED, now)

    def lagged(self, job: Job, attempt: Attempt, transfer: Transfer) -> bool:
        """Whether a tunnel is overdue now. A slow upstream would get many more before it is judged."""
        since = self.env.clock() - job.site.late_after / 2
        self.limits.set_late(attempt, signs.is_lagging(transfer, job.site, since))
        return attempt.late

    def transferred(self, job: Job, attempt: Attempt, transfer: Transfer | None) -> None:
        """A tunnel has closed, or reached `slow_after`. Of one that is not TLS, only its answer is known."""
        if job.outcome:
            return
        now = self.env.clock()
        found = signs.of_transfer(transfer, attempt, job.site, now) if transfer else NO_SIGNS
        verdict = self.quality.compare(job, attempt, None, found, now)
        fault, is_lost = self._charge(job, attempt, verdict) if verdict else None, False
        if transfer:
            baselines.measure_transfer(job.site.baseline, transfer, now)
            if not (fault or transfer.received):
                fault, is_lost = (CUT, False) if transfer.cut else (None, job.is_abandoned(now))
            if job.session and not fault and transfer.closed and signs.TRICKLED in found.faults:
                self.pinning.failed(job, job.session, attempt, TRICKLED, now)  # Its client has given up.
                return
        self._count(job, attempt, fault, is_lost=is_lost)
        if job.session and fault:
            self.pinning.failed(job, job.session, attempt, fault, now)
        elif job.session:
            self.pinning.worked(job.session, attempt)

    def _charge(self, job: Job, attempt: Attempt, verdict: Verdict) -> Failure:
        self.attribution.judged(job.site, attempt, verdict)
        return verdict.failure

    def _count(self, job: Job, attempt: Attempt, fault: Failure | None, *, is_lost: bool) -> None:
        """An answer `is_lost` if its client had left before it came."""
        upstream, error = attempt.upstream, attempt.failure
        is_distrusted = fault is not None and self.attribution.blocks.is_distrusted(job.site.name, upstream)
        outcome = _of_error(error, is_distrusted) if error else Outcome.BROKEN if fault else Outcome.SERVED
        if not is_lost:
            self.stats.answer(job, outcome, fault)
        self.attribution.scores.judged(upstream, served=job.outcome is Outcome.SERVED)
        if upstream.trust.own_error and outcome is Outcome.SERVED:
            self.questions.worked(upstream)
        if fault and outcome is Outcome.BROKEN:
            self.stats.count(job.site, fault)
        if is_distrusted:
            self.env.emit(CloseTunnels(session="", upstreams=frozenset([upstream.id]), only_broken=True))
        if attempt.late and not fault:
            self.limits.set_late(attempt, False)
        if attempt.probes:
            self.free_probes(job)

    def _tell_session(self, job: Job, session: Session, attempt: Attempt, now: float) -> None:
        """Count a page for or against the session's pin.

        An error page counts against it only on a priced upstream, since a question settles it for any other.
        """
        is_error = job.outcome in (Outcome.SITE_ERROR, Outcome.BROKEN) and not job.server_name
        if attempt.failure and is_error and attempt.upstream.meter.priced:
            self.pinning.failed(job, session, attempt, replace(attempt.failure, kind=Kind.BAD_RESULTS), now)
        else:
            self.pinning.worked(session, attempt)


def _of_error(error: Failure, is_distrusted: bool) -> Outcome:
    """Sites fail now and then too, so an error is called the upstream's only once that is distrusted."""
    if error.blame is Blame.BLOCK:
        return Outcome.BLOCKED
    if error.status and (error.status >= 500 or error.status in (403, 407)):
        return Outcome.BROKEN if is_distrusted else Outcome.SITE_ERROR
    return Outcome.SERVED  # A 404 and most other 4xx are the site's right answer to that request.
