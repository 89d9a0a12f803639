"""Tunnels to busy targets, opened ahead of demand.

A client's tunnel may start from one through any upstream. A decrypted request needs one only through an
endpoint that gives each connection another exit, and there our own TLS handshake is done ahead too.
"""

from collections.abc import Hashable
from functools import partial

from gateway.policy.model.attempt import Attempt, Role
from gateway.policy.model.failures import Stage
from gateway.policy.model.job import Job
from gateway.upstream.dialer import Dialer
from gateway.upstream.link import Link
from gateway.upstream.request import Profile

MIN_RATE = 5.0  # A target gets standbys from this many new tunnels a second.
MIN_SECURED_RATE = 1.3  # One client that waits three round trips for each connection is no quicker.


class StandbyTunnels:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer, self._idle, self._ahead = dialer, dialer.idle, dialer.ahead
        self._policy, self._median = dialer.engine.standby, dialer.engine.scores.median

    def has_ready(self, job: Job) -> bool:
        return self._idle.count(_route(job)) > 0 and self._policy.suits(job)

    def take(self, job: Job) -> tuple[Attempt, Link] | None:
        while found := self._idle.take_oldest(_route(job)):
            upstream, link = found
            if attempt := self._policy.adopt(job, upstream):
                self._refill(job)
                return attempt, link
            link.abort()
        return None

    def note_demand(self, job: Job) -> None:
        """A client's tunnel has turned out to carry TLS."""
        if self._policy.suits(job):
            self._ahead.note_demand(_route(job), MIN_RATE)
            if not (job.carrier and job.carrier.role is Role.STANDBY):  # Taking one has refilled them.
                self._refill(job)

    def take_secured(self, job: Job, attempt: Attempt, profile: Profile | None) -> Link | None:
        """For an attempt that has no idle connection, and that can do with any exit of its upstream."""
        upstream, name = attempt.upstream, job.server_name
        has_own_exit = attempt.exit and "session" in upstream.placeholders
        # One may turn out to have been closed, which would fail a request that cannot be sent again.
        if has_own_exit or not (
            job.repeatable and name and upstream.changes_exit and self._policy.suits(job)
        ):
            return None
        route = _route(job), name, upstream, profile
        found = self._idle.take_oldest(route)
        self._ahead.note_demand(route, MIN_SECURED_RATE)
        self._ahead.refill(
            route,
            job,
            self._median(job.site, Stage.HANDSHAKE).value + self._median(job.site, Stage.TUNNEL).value,
            partial(self._policy.begin, upstream=upstream),
            partial(self._dialer.secured_tunnel, server_name=name, profile=profile),
        )
        if found:
            self._policy.note_used()
        return found and found[1]

    def _refill(self, job: Job) -> None:
        opening_time = self._median(job.site, Stage.HANDSHAKE).value
        self._ahead.refill(_route(job), job, opening_time, self._policy.pick, self._dialer.tunnel)


def _route(job: Job) -> Hashable:
    return job.host, job.port, job.filter
