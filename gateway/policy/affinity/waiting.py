"""What a job that must wait is waiting for. Sessions and leases wait for their own upstream."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import inf

from gateway.policy.balancer.limits import Limits
from gateway.policy.health.blocks import Blocks
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import Standing, Upstream
from gateway.policy.pool.upstreams import Pool


@dataclass(slots=True)
class Waiting:
    pool: Pool
    blocks: Blocks
    limits: Limits

    def needs(self, job: Job) -> tuple[Hashable, Hashable]:
        """What must be freed for the job to go on, or None for any upstream, and what else it needs.

        If a job must wait, so must any other for which both are the same.
        """
        pinned, site = self._pinned(job), job.site
        resource = (
            pinned.vendor
            if pinned and pinned.vendor.active >= pinned.vendor.cap and not site.rule.has_limits
            else pinned
        )
        if job.attempts or job.not_before > 0 or (job.session and job.session.failover.strikes):
            return resource, job
        if pinned and pinned.changes_exit and site.pace.gap and job.url:  # Each session has its own turns.
            owner = job.session or job.lease
            return resource if pinned.is_limited else owner, (site, owner)
        return resource, (
            job.filter,
            not job.url,
            site if site.rule.has_limits or site.pace.gap or site.name in self.blocks.by_site else None,
        )

    def is_in_the_way(self, waiting: Job, idle: Job, upstream: Upstream) -> bool:
        """Whether the waiting job could use the upstream if the idle job's connection were closed."""
        pinned = self._pinned(waiting)
        is_wanted = pinned is upstream or (
            pinned is not None and pinned.vendor is upstream.vendor and upstream.vendor.cap < inf
        )
        if pinned is None:
            is_wanted = upstream.fits(waiting.filter) and upstream.standing < Standing.BLOCKED
        frees_limit = upstream.is_limited or idle.site is waiting.site
        return is_wanted and frees_limit and self.limits.is_full(waiting, upstream)

    def _pinned(self, job: Job) -> Upstream | None:
        id = job.lease.upstream if job.lease else job.session and job.session.pin.upstream
        return self.pool.upstreams.get(id) if id else None
