"""Whether an upstream has room for a job, and the taking and giving back of that room."""

from math import inf

from gateway.policy.events import AccountChanged
from gateway.policy.failures import Blame
from gateway.policy.health import State
from gateway.policy.jobs import Attempt, Job, Role
from gateway.policy.pool import Pool
from gateway.policy.sites import Pace
from gateway.policy.upstreams import Shelf, Upstream

RECHECK = 1.0  # a job that waits for a connection to close looks again this often, if not woken sooner


def country_site(country: str) -> str:
    """A refused country is kept like a block on a site of this name."""
    return f"country {country}"


def admits(job: Job, upstream: Upstream, now: float) -> bool:
    return (
        upstream not in job.tried
        and not (upstream.trial and is_exclusive(upstream))
        and not (job.pool.blocks.by_site and is_blocked(job, upstream, now))
        and has_room(job, upstream, now)
    )


def is_exclusive(upstream: Upstream) -> bool:
    return upstream.health.state is not State.ELIGIBLE or bool(upstream.account and upstream.account.pause)


def is_forfeit(job: Job, upstream: Upstream) -> bool:
    """Whether even an open tunnel must give it up: it is leased to another, or at its daily limit."""
    return upstream.shelf is None and (
        upstream.meter.spent or job.pool.leased.get(upstream.id) is not job.lease
    )


def is_blocked(job: Job, upstream: Upstream, now: float) -> bool:
    blocks, country = job.pool.blocks, job.options.country
    if (block := blocks.get(job.site.name, upstream.id)) and block.holds(now):
        return True
    return bool(country and (block := blocks.get(country_site(country), upstream.id)) and block.holds(now))


def has_room(job: Job, upstream: Upstream, now: float) -> bool:
    """False when it is only busy, in which case `job.busy_until` says when to look again."""
    free_at, site, account = now, job.site, upstream.account
    if (limit := upstream.spec.max_connections) and upstream.active >= share(job.pool, limit):
        free_at = now + RECHECK
    if site.paces and (pace := site.paces.get(upstream.id)):
        if (limit := site.rule.max_connections) and pace.active >= share(job.pool, limit):
            free_at = now + RECHECK
        free_at = max(free_at, pace.next_at)
    if account and account.in_doubt:
        free_at = max(free_at, account.free_at(now))
    if free_at <= now:
        return True
    job.busy_until = min(job.busy_until, free_at)
    return False


def share(pool: Pool, limit: int) -> int:
    """This gateway's part of a connection limit."""
    return max(1, limit // pool.gateways)


def begin(job: Job, upstream: Upstream, now: float, role: Role = Role.ORDINARY, exit: str = "") -> Attempt:
    pool, site, spec = job.pool, job.site, upstream.spec
    attempt = Attempt(upstream, now, role)
    attempt.exit = exit
    job.attempts.append(attempt)
    job.tried += (upstream,)
    job.spent += 1
    job.busy_until = inf
    upstream.picked = pool.tally.attempts = pool.tally.attempts + 1
    upstream.passed_over, upstream.tried_at = 0, now
    upstream.active += 1
    if upstream.shelf is not Shelf.READY and (upstream.trial is None or role is Role.RESORT):
        upstream.trial = attempt
    if role is Role.GAMBLE:
        pool.gambles.spend()
    if site.paces is not None:
        pace = attempt.pace = site.paces.setdefault(upstream.id, Pace())
        pace.active += 1
        pace.next_at = now + site.rule.min_interval * pool.gateways
    if pool.blocks.by_site and (block := pool.blocks.get(site.name, upstream.id)):
        if not block.lifted and not block.holds(now):
            block.probe, attempt.block = attempt, block
        elif role is Role.RESORT:
            block.used_at = now
    if account := upstream.account:
        if account.in_doubt:
            account.ask(now)
        if account.delegate is upstream:
            pool.delegate(account, None)
            if account.pause:
                account.next_trial(now, pool.rules)
                pool.emit(AccountChanged(account))
        if upstream.placeholders:
            attempt.credentials = spec.credentials(exit or None, job.options.country, pool.new_exit())
        else:
            attempt.credentials = spec.username or "", spec.password or ""
    return attempt


def end_trial(job: Job, attempt: Attempt) -> None:
    """Give back the right to be the only one trying an upstream or a pair."""
    if attempt.upstream.trial is attempt:
        attempt.upstream.trial = None
    if attempt.block:
        attempt.block.probe = None
        attempt.block = None
    if attempt.role is Role.GAMBLE:
        attempt.role = Role.ORDINARY
        if attempt.failure and attempt.failure.blame is not Blame.NOBODY:
            job.pool.gamble_lost_at = job.pool.clock()
        else:
            job.pool.gambles.refund()
    if job.pool.wake:
        job.pool.wake()


def release(job: Job, attempt: Attempt) -> None:
    """The attempt's connection is closed, or free for another job."""
    if attempt.holding:
        attempt.holding = False
        attempt.upstream.active -= 1
        attempt.upstream.overdue -= attempt.overtaken
        if attempt.pace:
            attempt.pace.active -= 1
        if job.pool.wake:
            job.pool.wake()
