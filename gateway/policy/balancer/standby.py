"""Which upstreams may hold a connection that is opened ahead of demand, and which jobs may take one."""

from dataclasses import dataclass

from gateway.policy.balancer.search import Search
from gateway.policy.balancer.strategies import Strategies
from gateway.policy.model.attempt import EARLIEST_HEDGE, Attempt, Role
from gateway.policy.model.failures import Stage
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import Standing, Upstream
from gateway.policy.pool.upstreams import Pool

NEAR = 0.003  # An upstream that has opened a tunnel this quickly has no round trip worth saving.
RAMP = 3


@dataclass(slots=True)
class Standby:
    pool: Pool
    strategies: Strategies
    search: Search
    opened: int = 0
    used: int = 0
    warmed: int = 0
    warm_used: int = 0
    priced: int = 0  # of both kinds

    def suits(self, job: Job) -> bool:
        is_bound = job.session or job.lease or job.site.rule.has_limits
        return self.search.env.rules.standby and not (is_bound or self.search.network.outage)

    def is_worth_warming(self, job: Job, upstream: Upstream) -> bool:
        """A warm connection has no target and no login yet, so any client's job can take it."""
        return self.search.env.rules.standby and bool(job.id) and upstream.score.quickest > NEAR

    def pick(self, job: Job) -> Attempt | None:
        """For a job of the gateway's own, through the upstream whose turn it is."""
        for tier in self.search.indexes.view_for(job).tiers[:1]:
            if upstream := self.strategies.choose_ready(job, tier.ready, job.began):
                is_its_turn = not self.strategies.less_busy(job, tier, upstream, job.began)
                if is_its_turn and (attempt := self.begin(job, upstream)):
                    return attempt
                tier.ready.cursor -= 1  # Its turn is left to a client's job.
        return None

    def begin(self, job: Job, upstream: Upstream) -> Attempt | None:
        """Our own TLS handshake is payload, which a priced upstream would bill."""
        if job.server_name and upstream.meter.priced:
            return None
        if attempt := self._begin(job, upstream):
            self.opened += 1
        return attempt

    def begin_warming(self, job: Job, upstream: Upstream) -> Attempt | None:
        if attempt := self._begin(job, upstream):
            self.warmed += 1
        return attempt

    def late_at(self, attempt: Attempt, usual: float) -> float:
        """An opening that is late may never finish, and if it does, will be slow to use too.

        An endpoint has a quicker exit for the asking, so it is given less time.
        """
        return attempt.began + max(EARLIEST_HEDGE, usual * (1.5 if attempt.upstream.may_rotate else 3))

    def may_hold(self, upstream: Upstream) -> bool:
        vendor = upstream.vendor
        may_be_full = vendor.has_throttled or self.search.env.clock() < vendor.full_until
        return upstream.standing is Standing.READY and not may_be_full

    def adopt(self, job: Job, upstream: Upstream) -> Attempt | None:
        """The attempt for a standby through this upstream, if the job may still use that."""
        is_slow = upstream.load.late and not upstream.may_rotate
        if is_slow or not self.may_hold(upstream) or self.search.blocks.holding(job, upstream):
            return None
        attempt = self.search.limits.begin(job, upstream, Role.STANDBY)
        attempt.stage = Stage.TUNNEL
        self.note_used()
        return attempt

    def note_used(self) -> None:
        self.used += 1

    def note_warm_used(self, attempt: Attempt) -> None:
        attempt.is_warm = True
        self.warm_used += 1

    def _begin(self, job: Job, upstream: Upstream) -> Attempt | None:
        """None if a connection that nobody may use could keep out one that a client needs."""
        limit, load, vendor = upstream.spec.max_connections, upstream.load, upstream.vendor
        is_crowded = limit and 2 * (load.active + load.idle + 1) > self.search.env.share_of(limit)
        # A vendor may have a cap that it does not state, so these grow a few at a time.
        most = vendor.most_accepted + max(RAMP, vendor.most_accepted // 8)
        is_near_cap = vendor.active + vendor.idle >= most
        if is_crowded or (is_near_cap and (upstream.account or upstream.is_lone)):
            return None
        if not (upstream.score.proven and self.may_hold(upstream)):
            return None
        vendor.ahead_at = job.began
        if upstream.meter.priced:
            self.priced += 1
        return self.search.limits.begin(job, upstream, Role.STANDBY)
