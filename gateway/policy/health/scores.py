"""Each upstream's score: whether it is proven, and how quick and reliable it is beside its peers."""

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.estimates import Median
from gateway.policy.model.failures import Stage
from gateway.policy.model.job import Site
from gateway.policy.model.upstream import Upstream
from gateway.policy.pool.upstreams import Pool

NOISE = 0.01  # Differences of much less than this many seconds are not worth choosing by.
YOUNG = 32  # answers from one site


class Scores:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.medians = {stage: Median() for stage in Stage}  # over all sites
        self.unsaved: set[Upstream] = set()

    def worked(self, upstream: Upstream, now: float, *, proof: bool) -> None:
        """A target has answered. An error status is no `proof`, since broken proxies send their own."""
        score = upstream.score
        score.worked_at = now
        score.error_rate *= 0.5
        score.screened = score.screened or None  # A failed screening is out of date.
        self.unsaved.add(upstream)
        if not score.proven:
            score.error_rate = 0.0
            if proof:
                self.prove(upstream)
            self.missed(upstream)

    def prove(self, upstream: Upstream) -> None:
        upstream.score.proven, upstream.score.misses = True, 0
        self._pool.changed(upstream)

    def missed(self, upstream: Upstream) -> None:
        if not upstream.score.proven:
            upstream.score.misses += 1
            self._pool.changed(upstream)

    def demote(self, upstream: Upstream) -> None:
        upstream.score.error_rate += (1 - upstream.score.error_rate) * 0.3

    def suspect(self, upstream: Upstream) -> None:
        """Nothing is shown against it, but others should be tried first."""
        if not upstream.score.error_rate:
            self.demote(upstream)
        self.missed(upstream)

    def judged(self, upstream: Upstream, *, served: bool) -> None:
        """An answer has come whole, or a tunnel has been judged."""
        upstream.score.strikes = 0
        if served:
            upstream.score.successes += 1

    def fell_silent(self, upstream: Upstream, now: float) -> None:
        if upstream.score.silent_since <= upstream.score.worked_at:
            upstream.score.silent_since = now
        self.suspect(upstream)

    def failed(self, upstream: Upstream) -> None:
        upstream.score.failures += 1
        self.demote(upstream)
        self.unsaved.add(upstream)

    def strike(self, upstream: Upstream) -> int:
        """Count a witnessed failure, and return how many there have been in a row."""
        upstream.score.strikes += 1
        return upstream.score.strikes

    def reset(self, upstream: Upstream) -> None:
        score = upstream.score
        score.error_rate, score.slowness, score.strikes = 0.0, 1.0, 0

    def screened(self, upstream: Upstream, *, alive: bool) -> None:
        upstream.score.screened = alive
        if not alive and not upstream.score.proven:
            upstream.score.error_rate = 0.9
        self._pool.changed(upstream)

    def checked(self, attempt: Attempt, now: float) -> None:
        score = attempt.upstream.score
        score.checked_at = now
        if not attempt.failure:
            score.latency, score.strikes = attempt.elapsed, 0

    def median(self, site: Site, stage: Stage) -> Median:
        return site.medians.get(stage) or self.medians[stage]

    def timed(self, upstream: Upstream, site: Site, stage: Stage, seconds: float, now: float) -> None:
        score, seconds, overall = upstream.score, seconds or 1e-6, self.medians[stage]
        median = site.medians.get(stage) or site.medians.setdefault(stage, Median())
        # On a site seen once or twice, its own median would be only this upstream's time.
        usual = (median.value if median.count > 2 else overall.value) or seconds
        slowness = (seconds + NOISE) / (usual + NOISE)
        if seconds < score.quickest:
            score.quickest = seconds
        if score.latency is None:
            score.slowness, score.latency = slowness, seconds
        else:  # The mean is geometric, so that one slow page counts for little.
            score.slowness *= (slowness / score.slowness) ** 0.25
            score.latency += (seconds - score.latency) * 0.25
        median.add(seconds, now)
        if median.count <= YOUNG:  # The overall median stands in for new sites, so busy ones stay out of it.
            overall.add(seconds, now)
