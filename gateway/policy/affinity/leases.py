"""Leases, each of which gives one holder the sole use of an upstream."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from zlib import crc32

from gateway.policy.affinity.sessions import Sessions
from gateway.policy.balancer.indexes import Indexes
from gateway.policy.balancer.limits import Limits
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.breaker import State
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import CloseTunnels
from gateway.policy.model.failures import Refused, Retry, printable
from gateway.policy.model.job import Job, Wait
from gateway.policy.model.options import Filter
from gateway.policy.model.session import Lease
from gateway.policy.model.upstream import Standing, Upstream
from gateway.policy.pool.upstreams import Pool


@dataclass(slots=True)
class Leases:
    env: Environment
    pool: Pool
    indexes: Indexes
    limits: Limits
    sessions: Sessions
    by_upstream: dict[str, Lease]  # The indexes read it.
    by_id: dict[str, Lease] = field(default_factory=dict)

    def candidates(self, filter: Filter) -> Iterator[list[Upstream]]:
        """Batches of upstreams that are free as far as this gateway knows, the best first."""
        in_service = self.indexes.view(self.indexes.check(filter)).in_service()
        best_first = iter(sorted((u for u in in_service if self.is_free(u)), key=_rank))
        while batch := list(islice(best_first, 64)):
            yield batch

    def is_free(self, upstream: Upstream) -> bool:
        is_eligible = upstream.standing < Standing.BLOCKED and upstream.health.state is State.ELIGIBLE
        return is_eligible and upstream.id not in self.sessions.on

    def find(self, id: str, status: int = 404) -> Lease:
        if id not in self.by_id or self.by_id[id].until <= self.env.clock():
            raise Refused(status, f"unknown or expired lease '{printable(id, 60)}'")
        return self.by_id[id]

    def set(self, upstream_id: str, lease: Lease | None) -> None:
        """Grant, renew or end the lease on an upstream. A new holder closes the tunnels through it."""
        if former := self.by_upstream.pop(upstream_id, None):
            del self.by_id[former.id]
        if lease:
            self.by_id[lease.id] = self.by_upstream[upstream_id] = lease
        upstream = self.pool.upstreams.get(upstream_id)
        if upstream and (former and former.id) != (lease and lease.id):
            self.pool.changed(upstream)
            if upstream.load.active:
                self.env.emit(CloseTunnels(upstreams=frozenset([upstream_id])))

    def expire(self, now: float) -> None:
        for lease in [lease for lease in self.by_id.values() if lease.until <= now]:
            self.set(lease.upstream, None)

    def pick(self, job: Job, id: str, now: float) -> Attempt | Wait:
        upstream = self.pool.upstreams.get(self.find(id, status=400).upstream)
        if upstream is None or upstream.why_withheld:
            why = upstream.why_withheld if upstream else "no longer listed"
            raise Refused(503, f"the lease's upstream is {why}", 5)
        if not upstream.fits(job.filter):
            raise Refused(400, "the lease's upstream is not in the pool or country asked for")
        failure = job.attempts[-1].failure if job.attempts else None
        is_final = failure and (job.spent > 1 or (failure.status or 500) < 500)
        if failure and is_final and failure.kind.retry is Retry.OTHER:
            raise Refused(502, "the leased upstream failed")
        exit = str(10**7 + crc32(id.encode()) % (9 * 10**7))  # It is the same on every gateway.
        return self.limits.begin_on(job, upstream, exit, now)


def _rank(upstream: Upstream) -> tuple[bool, int, bool, bool, int]:
    score = upstream.score
    is_alive = score.screened or (score.proven and score.screened is None)
    return not is_alive, upstream.spec.tier, upstream.is_in_doubt, not score.proven, upstream.load.active
