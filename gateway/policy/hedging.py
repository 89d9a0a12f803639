"""When to start a second opening beside one that is taking too long."""

from math import inf

from gateway.policy import strategies
from gateway.policy.failures import Stage
from gateway.policy.jobs import Attempt, Job, Role
from gateway.policy.search import once_more
from gateway.policy.slots import begin

COLD = 1.0  # the wait while nothing is known of the pool
SOONEST = 0.1  # below this, a pause of our own process would look like a slow upstream
SITE_IS_SLOW = 2.0  # the wait once two proven upstreams are both late
RECHECK = 0.1


def consider(job: Job, running: list[Attempt]) -> Attempt | float:
    """A hedge to start now, or else the time at which to ask again."""
    if job.session or job.lease or job.spent >= job.budget.attempts:
        return inf
    pool, site, now, latest = job.pool, job.site, job.pool.clock(), running[-1]
    stage, since = Stage.HANDSHAKE, latest.began
    if latest.stage is Stage.TUNNEL:
        stage, since = Stage.TUNNEL, latest.stage_began
    usual = site.usual.get(stage) or pool.usual[stage]
    delay = max(SOONEST, 2 * usual.value + 0.02) if usual.value else COLD
    if now < since + delay:
        return since + delay if usual.value else now + RECHECK

    # Unless others are getting quick answers from the site, it may be the site that is slow.
    if usual is pool.usual[stage] or usual.quick_at < since:
        both_proven = sum(attempt.upstream.proven for attempt in running) > 1
        wait = max(delay, SITE_IS_SLOW) if both_proven else delay * len(running)
        if now < since + wait or not site.hedges.allows(site.requests, now):
            return now + RECHECK
        rationed = True
    else:
        rationed = False
    if not pool.hedges.allows(pool.tally.jobs, now) or now >= job.deadline or pool.network.outage:
        return now + RECHECK

    # A hedge stays in its tier: being slow is no reason to pay more.
    choice = strategies.choose(job, job.view.tier(latest.upstream.spec.tier), now)
    upstream, role = choice or (once_more(job, now), Role.ORDINARY)
    if upstream is None:
        return now + 5 * RECHECK
    attempt = begin(job, upstream, now, role)
    attempt.hedge = True
    pool.tally.hedges += 1
    pool.hedges.spend()
    if rationed:
        site.hedges.spend()
    return attempt


def won(job: Job, winner: Attempt | None, losers: list[Attempt]) -> None:
    """The losers run on to be judged. Meanwhile their upstreams are avoided, if a later start beat them."""
    if winner and winner.hedge:
        job.site.hedges.refund()
    for attempt in losers:
        if winner and attempt.holding and not attempt.overtaken and attempt.began < winner.began:
            attempt.overtaken = True
            attempt.upstream.overdue += 1
