"""Whether another upstream's attempt shows that a site was working when one upstream failed on it."""

from math import inf

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Blame, Failure, Kind
from gateway.policy.model.job import Job, Site
from gateway.policy.model.upstream import Upstream

MAX_FAILING = 256  # upstreams noted for one site


def note_failure(site: Site, upstream: Upstream) -> None:
    if upstream not in site.failing:
        site.failing = (*site.failing, upstream)[-MAX_FAILING:]


def note_answer(job: Job, attempt: Attempt, now: float) -> None:
    """Broken proxies send errors of their own, so an error is a witness only from one that works."""
    site, error = job.site, attempt.failure
    if error and not (attempt.upstream.score.proven and (error.status or 0) < 500):
        return
    if site.failing:
        # If it was failing here along with others, the site was down.
        if (len(site.failing) > 1 and attempt.upstream in site.failing) or site.seems_down(now):
            site.recovered_at = now
        site.failing = ()
    site.last_answer = attempt
    job.witness = job.witness or attempt


def is_witnessed(job: Job, attempt: Attempt, failure: Failure) -> bool:
    site, upstream, of_body, witness = job.site, attempt.upstream, failure.blame is Blame.BODY, job.witness
    if attempt.began < site.recovered_at:
        return False
    if witness is None or (of_body and witness.failure):
        if any(other.upstream is not upstream and _got_nothing(other) for other in job.attempts):
            return False  # This very request fails through others too.
        witness = site.baseline.last_usual if of_body else site.last_answer
        if witness is None or witness.began < _earliest_witness(job, attempt):
            return False
    nearly_as_slow = failure.timed_out and 2 * witness.took > (attempt.elapsed or 0)
    return witness.upstream is not upstream and not nearly_as_slow


def _earliest_witness(job: Job, attempt: Attempt) -> float:
    """When another job must have begun to be a witness.

    A page whose client has left may simply be slow, and is not fetched again to find out. So that very page
    must have come through a peer, or the upstream must have been silent once before, with no answer since.
    """
    score, page = attempt.upstream.score, job.site.baseline.last_page
    if not attempt.left:
        return attempt.began
    if score.worked_at < score.silent_since <= attempt.began:
        return score.silent_since
    return attempt.began if page and page.url == job.url else inf


def _got_nothing(attempt: Attempt) -> bool:
    if (failure := attempt.failure) is None:
        return attempt.sent  # It was given up before its answer.
    return failure.kind is Kind.DEADLINE or failure.blame in (Blame.UNCLEAR, Blame.BODY)
