"""When to start a second opening beside one that is taking too long."""

from math import inf

from gateway.policy.balancer.search import Search
from gateway.policy.balancer.strategies import Strategies
from gateway.policy.health.scores import Scores
from gateway.policy.model.attempt import EARLIEST_HEDGE, Attempt, Role
from gateway.policy.model.estimates import TokenBucket
from gateway.policy.model.failures import Stage
from gateway.policy.model.job import Job

FIRST_DELAY = 1.0  # while nothing is known of the pool
SLOW_SITE_DELAY = 2.0  # once two proven upstreams are both late
RECHECK = 0.1
SPARE_CONNECTIONS = 2  # Under a vendor's cap, hedges leave these to requests.


class Hedging:
    def __init__(self, scores: Scores, strategies: Strategies, search: Search) -> None:
        self._scores, self._strategies, self._search, self._limits = scores, strategies, search, search.limits
        self._budget = TokenBucket(burst=200, per_job=0.2, per_second=2)
        self.count = 0

    def consider(self, job: Job, running: list[Attempt]) -> Attempt | float:
        """A hedge to start now, or else the time at which to ask again."""
        if job.session or job.lease or not job.has_attempts_left:
            return inf
        site, latest, now = job.site, running[-1], self._search.env.clock()
        stage, since = Stage.HANDSHAKE, latest.began
        if latest.stage is Stage.TUNNEL:
            stage, since = Stage.TUNNEL, latest.stage_began
        median = self._scores.median(site, stage)
        delay = max(EARLIEST_HEDGE, 2 * median.value + 0.02) if median.value else FIRST_DELAY
        if now < since + delay:
            return since + delay if median.value else now + RECHECK

        # Unless others are getting quick answers from the site, it may be the site that is slow.
        site_may_be_slow = stage not in site.medians or median.quick_at < since
        if site_may_be_slow:
            proven = [attempt for attempt in running if attempt.upstream.score.proven]
            delay = max(delay, SLOW_SITE_DELAY) if len(proven) > 1 else delay * len(running)
            if now < since + delay or not site.hedges.allows(site.requests, now):
                return now + RECHECK
        is_affordable = self._budget.allows(self._strategies.stats.jobs, now)
        if not is_affordable or now >= job.deadline or self._search.network.outage:
            return now + RECHECK

        # A hedge stays in its tier, since being slow is no reason to pay more.
        tiers = (t for t in self._search.indexes.view_for(job).tiers if t.number == latest.upstream.spec.tier)
        choice = next((self._strategies.choose(job, tier, now) for tier in tiers), None)
        upstream, role = choice or (self._search.once_more(job, now), Role.ORDINARY)
        if upstream is None or upstream.vendor.active + SPARE_CONNECTIONS >= upstream.vendor.cap:
            return now + 5 * RECHECK
        attempt = self._limits.begin(job, upstream, role)
        attempt.hedge = True
        self.count += 1
        self._budget.add(-1)
        if site_may_be_slow:
            site.hedges.add(-1)
        return attempt

    def won(self, job: Job, winner: Attempt, losers: list[Attempt]) -> None:
        """The losers run on to be judged. Meanwhile those that a later start has beaten rank lower."""
        if winner.hedge:
            job.site.hedges.add(1)
        for attempt in losers:
            if attempt.began < winner.began:
                self._limits.set_late(attempt, True)
                self._scores.missed(attempt.upstream)  # One that always loses would stay new for ever.
