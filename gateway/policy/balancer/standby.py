"""Which jobs may take a tunnel that was opened ahead of demand, and which upstreams may hold one."""

from dataclasses import dataclass

from gateway.policy.balancer.search import Search
from gateway.policy.balancer.strategies import Strategies
from gateway.policy.model.attempt import Attempt, Role
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import Standing, Upstream
from gateway.policy.pool.upstreams import Pool

LIFE = 3.0  # This is under the time that servers give a client to say hello.
RAMP = 3
PAUSE = 10.0  # after one refusal that may have been a cap's


@dataclass(slots=True)
class Standby:
    pool: Pool
    strategies: Strategies
    search: Search
    opened: int = 0
    used: int = 0

    def suits(self, job: Job) -> bool:
        return (
            self.search.env.rules.standby
            and not (job.session or job.lease or job.site.rule.has_limits or self.search.network.outage)
            and (len(self.pool.upstreams) > 1 or job.server_name is not None)
        )

    def pick(self, job: Job) -> Attempt | None:
        """For a job of the gateway's own, through the upstream whose turn it is."""
        for tier in self.search.indexes.view_for(job).tiers[:1]:
            if upstream := self.strategies.choose_ready(job, tier.ready, job.began):
                is_fixed = not (upstream.spec.rotating or upstream.placeholders)
                is_its_turn = is_fixed and not self.strategies.less_busy(job, tier, upstream, job.began)
                if is_its_turn and (attempt := self.begin(job, upstream)):
                    return attempt
                tier.ready.cursor -= 1  # Its turn is left to a client's job.
        return None

    def begin(self, job: Job, upstream: Upstream) -> Attempt | None:
        """None if a tunnel that nobody may use would cost money, or keep out one that a client needs."""
        limit, vendor = upstream.spec.max_connections, upstream.vendor
        crowded = limit and 2 * (upstream.load.active + 1) > self.search.env.share_of(limit)
        # An account may have a cap that it does not state, so its standbys grow a few at a time.
        is_near_cap = vendor.active >= vendor.most_accepted + RAMP or job.began < vendor.doubted_at + PAUSE
        is_well = upstream.score.proven and upstream.standing is Standing.READY and not vendor.is_wary
        if crowded or (upstream.account and is_near_cap) or upstream.meter.priced or not is_well:
            return None
        self.opened += 1
        return self.search.limits.begin(job, upstream, Role.STANDBY)

    def is_fresh(self, job: Job, attempt: Attempt, now: float) -> bool:
        upstream = attempt.upstream
        is_well = upstream.standing is Standing.READY and not (upstream.load.late or upstream.vendor.is_wary)
        return is_well and now < attempt.stage_began + LIFE and not self.search.blocks.holding(job, upstream)

    def adopt(self, job: Job, attempt: Attempt, now: float) -> None:
        attempt.began = now
        job.add(attempt)
        self.note_used()

    def note_used(self) -> None:
        self.used += 1
