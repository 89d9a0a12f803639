"""Standby tunnels: how many to keep open to a target, and through which upstreams."""

from math import ceil, exp, inf, sqrt

from gateway.policy.failures import Stage
from gateway.policy.hedging import SOONEST
from gateway.policy.jobs import Attempt, Job, Role
from gateway.policy.slots import begin, is_blocked, share
from gateway.policy.strategies import choose_ready
from gateway.policy.upstreams import Shelf

BUSY = 5.0  # new tunnels a second
MEMORY = 1.0  # seconds over which that rate is taken
SURGE = 0.2  # and the same for a sudden rise
MOST = 64  # to one target
SHELF_LIFE = 3.0  # under the time that servers give a client to say hello
AFTER_THROTTLING = 60.0


class Demand:
    """The rate of new TLS tunnels to one target."""

    __slots__ = ("_at", "_rate", "_surge")

    def __init__(self) -> None:
        self._rate, self._surge, self._at = 0.0, 0.0, -inf

    def arrive(self, now: float) -> None:
        self._rate = self._rate * exp((self._at - now) / MEMORY) + 1 / MEMORY
        self._surge = self._surge * exp((self._at - now) / SURGE) + 1 / SURGE
        self._at = now

    def wanted(self, job: Job) -> int:
        """Enough for the arrivals during one opening, and for their usual scatter."""
        if self._rate < BUSY:
            return 0
        # Follow a sudden rise at once, unless it may be no more than one page's worth of tunnels.
        rate = max(self._rate, self._surge) if self._rate > 2 * BUSY else self._rate
        expected = rate * opening_time(job)
        return min(MOST, ceil(expected + 2.5 * sqrt(expected)) + 1)


def opening_time(job: Job) -> float:
    return (job.site.usual.get(Stage.HANDSHAKE) or job.pool.usual[Stage.HANDSHAKE]).value


def too_slow(job: Job) -> float:
    """An opening that takes this long may never finish, and if it does, will be slow to use too."""
    return max(SOONEST, 3 * opening_time(job))


def may_stand_by(job: Job) -> bool:
    pool = job.pool
    return (
        pool.rules.standby
        and not (job.session or job.lease or job.site.paces is not None)
        and len(pool.upstreams) > 1
        and job.began > pool.throttled_at + AFTER_THROTTLING
        and not pool.network.outage
    )


def pick_standby(like: Job) -> tuple[Job, Attempt] | None:
    """An opening ahead of demand, as a job of its own, through the upstream whose turn it is."""
    job = Job(like.pool, like.method, like.host, like.port, like.options)
    job.view, ring = like.view, like.view.first_tier.ready
    upstream = choose_ready(job, ring, job.began)
    if upstream is None:
        return None
    spec = upstream.spec
    crowded = spec.max_connections and 2 * (upstream.active + 1) > share(job.pool, spec.max_connections)
    if not upstream.proven or spec.rotating or upstream.placeholders or upstream.meter.priced or crowded:
        ring.seek(upstream)  # leave its turn to a real request
        return None
    job.pool.tally.standbys += 1
    return job, begin(job, upstream, job.began, Role.STANDBY)


def is_fresh(job: Job, attempt: Attempt, now: float) -> bool:
    upstream = attempt.upstream
    return (
        now < attempt.stage_began + SHELF_LIFE
        and upstream.shelf is Shelf.READY
        and not upstream.overdue
        and not (job.pool.blocks.by_site and is_blocked(job, upstream, now))
    )


def adopt(job: Job, attempt: Attempt, now: float) -> None:
    attempt.began = now
    job.attempts.append(attempt)
    job.tried += (attempt.upstream,)
    job.spent += 1
    job.pool.tally.standbys_used += 1
