"""What happens by the passing of time alone. Called a few times a second."""

from gateway.policy import leases, roster
from gateway.policy.accounts import Account
from gateway.policy.events import SessionChanged
from gateway.policy.health import State
from gateway.policy.pool import Pool
from gateway.policy.spending import DAY
from gateway.policy.upstreams import Upstream

TICK = 0.25


def tick(pool: Pool) -> None:
    now = pool.clock()
    pool.ripen(now)
    for account in pool.paused:
        if account.pause and account.pause.until <= now and account.members:
            pool.delegate(account, _next_delegate(pool, account))
    leases.reap(pool, now)
    for session in pool.sessions.expire(now):
        pool.emit(SessionChanged(session))
    pool.blocks.expire(now, pool.rules.cooldown)
    pool.sites.expire(now)
    roster.forget_absent(pool, now)
    if (day := int(pool.utc() // DAY)) != pool.day:
        pool.day = day
        for meter in pool.meters.values():
            meter.today = 0
            pool.review(meter)
    pool.tally.sample(now, sum(meter.total for meter in pool.meters.values()))
    if pool.wake:
        pool.wake()


def _next_delegate(pool: Pool, account: Account) -> Upstream:
    """Trials go round the account, favouring endpoints that have not been rejected themselves."""
    some = pool.random.sample(account.members, min(8, len(account.members)))
    return min(some, key=lambda member: (member.shelf is None, member.health.state is not State.ELIGIBLE))
