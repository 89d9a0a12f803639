"""What background work may conclude: screening, network sweeps and health checks."""

from collections.abc import Iterator
from math import inf

from gateway.policy import blame, slots
from gateway.policy.events import Notice
from gateway.policy.failures import Blame, Failure, Kind
from gateway.policy.jobs import Attempt, Job
from gateway.policy.network import SWEEP_REST
from gateway.policy.pool import Pool
from gateway.policy.upstreams import Shelf, Upstream

SCREENED_AHEAD = 512  # screening pauses while this many are waiting for their first request
SOUND_AFTER = 10.0  # seconds without a lost gamble
LONG_LIST = 200


def to_screen(pool: Pool, most: int) -> Iterator[Upstream]:
    """Not a pool that one request's attempts can cover, nor the rest of a list that is proving sound."""
    if len(pool.upstreams) <= pool.rules.budget.attempts or pool.network.outage:
        return
    sound = pool.clock() > pool.gamble_lost_at + SOUND_AFTER
    for tier in pool.everything.tiers:
        if len(tier.rings[Shelf.SCREENED].items) + sound * len(tier.ready.items) < SCREENED_AHEAD:
            yield from tier.rings[Shelf.NEW].walk(most)


def must_speak(pool: Pool, upstream: Upstream) -> bool:
    """Long public lists are full of ports that accept and then say nothing, so a connect shows too little."""
    return len(pool.upstreams) > LONG_LIST and upstream.account is None


def screened(pool: Pool, upstream: Upstream, alive: bool) -> None:
    """Screening only ranks."""
    upstream.screened = alive
    if alive:
        blame.connected(pool, pool.clock())
    elif not upstream.proven:
        upstream.trouble = 0.9
    pool.shelve(upstream)


class Sweep:
    """One sweep, from the choice of upstreams to its conclusion."""

    def __init__(self, pool: Pool) -> None:
        network, self._pool, self._began = pool.network, pool, pool.clock()
        self._whole_pool = network.is_failing(len(pool.upstreams))
        self.dialled = {u: u.health for u in network.to_sweep(pool.upstreams.values(), self._began)}

    def conclude(self, failures: dict[Upstream, Failure | None]) -> None:
        pool, network, now = self._pool, self._pool.network, self._pool.clock()
        network.swept_at = now
        if any(failure and failure.blame is Blame.NOBODY for failure in failures.values()):
            return  # out of descriptors: it shows nothing
        for upstream, failure in failures.items():
            if failure is None:
                blame.pardon(pool, upstream, min(network.connected_at, self._began - SWEEP_REST), now)
            elif upstream.proven:  # its vendor may be down: spare requests from finding out one by one
                blame.charge(pool, upstream, self.dialled[upstream], failure, now)
        if None in failures.values():
            blame.connected(pool, now)
        elif self._whole_pool and network.connected_at < self._began:
            hosts = {upstream.spec.host for upstream in failures}
            either = f"either {min(hosts)} or " if len(hosts) == 1 else ""
            network.outage = f"local outage: no upstream can be reached, so {either}our own network is down"
            pool.emit(Notice(network.outage))
        network.doubtful = set()


def is_checkable(pool: Pool, upstream: Upstream, *, on_request: bool) -> bool:
    paused = upstream.account and upstream.account.pause
    if (
        upstream.shelf is None
        or paused
        or upstream.meter.priced
        or (upstream.trial and slots.is_exclusive(upstream))
    ):
        return False
    proved = upstream.worked_at > max(upstream.checked_at, pool.clock() - pool.rules.health.interval)
    return on_request or upstream.checked_at == -inf or not proved or upstream.shelf is not Shelf.READY


class Round:
    """One pass of health checks. An unclear failure counts only if the URL works through another upstream."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._doubts: list[Attempt] = []
        self._url_works = self._url_failed = False

    def record(self, job: Job, attempt: Attempt, failure: Failure | None, exit_ip: str | None) -> None:
        pool, upstream, now = self._pool, attempt.upstream, self._pool.clock()
        attempt.failure, attempt.elapsed, upstream.checked_at = failure, now - attempt.began, now
        slots.release(job, attempt)
        if failure and upstream.account:
            upstream.account.unask(failure)
        if failure is None:
            self._url_works = True
            blame.accepted(pool, upstream, now)
            blame.acquit(pool, upstream, attempt.health, now, proof=True)
            pool.set_exit_ip(upstream, exit_ip)
            upstream.latency = attempt.elapsed
        elif failure.blame in (Blame.UPSTREAM, Blame.ACCOUNT):
            blame.charge(pool, upstream, attempt.health, failure, now)
        elif failure.kind is not Kind.LOCAL_RESOURCE:
            self._url_failed = True
            if failure.blame is not Blame.NOBODY and not upstream.spec.rotating:
                self._doubts.append(attempt)
        slots.end_trial(job, attempt)
        while self._url_works and self._doubts:
            doubt = self._doubts.pop()
            if doubt.failure and doubt.upstream.worked_at < doubt.began:
                blame.charge(pool, doubt.upstream, doubt.health, doubt.failure, now)

    def close(self) -> None:
        if self._url_failed and not self._url_works:
            self._pool.emit(
                Notice("health.url failed through every upstream, so none is charged: check the URL")
            )
