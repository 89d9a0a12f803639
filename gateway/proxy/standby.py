"""Tunnels to busy targets, opened ahead of demand.

A client's tunnel may start from one through any upstream. A decrypted request needs one only through an
endpoint that gives each connection another exit, and there our own TLS handshake is done ahead too.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.policy.model.attempt import EARLIEST_HEDGE, Attempt, Role
from gateway.policy.model.failures import Failed, Refused, Stage
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import Upstream
from gateway.proxy.demand import MIN_RATE, MIN_SECURED_RATE, Demand
from gateway.tasks import Tasks
from gateway.upstream.alarms import never
from gateway.upstream.dialer import Dialer
from gateway.upstream.link import Link
from gateway.upstream.request import Profile

MAX_TARGETS = 1024


class _Tunnel(NamedTuple):
    job: Job
    attempt: Attempt
    link: Link


@dataclass(slots=True)
class _Target:
    demand: Demand
    through: Upstream | None  # It is set for decrypted requests.
    profile: Profile | None
    ready: deque[_Tunnel] = field(default_factory=deque)
    opening: list[Attempt] = field(default_factory=list)


class StandbyTunnels:
    def __init__(self, dialer: Dialer, tasks: Tasks, limit: int) -> None:
        self._engine, self._dialer, self._tasks, self._limit = dialer.engine, dialer, tasks, limit
        self._targets: OrderedDict[Hashable, _Target] = OrderedDict()  # The least recently used is first.
        self.count = 0  # This includes those that are still opening.

    def has_ready(self, job: Job) -> bool:
        target = self._targets.get(_key(job))
        return bool(target and target.ready and self._engine.standby.suits(job))

    def take(self, job: Job) -> tuple[Attempt, Link] | None:
        if not (tunnel := self._take(self._targets[_key(job)], job)):
            return None
        self._engine.standby.adopt(job, tunnel.attempt, time.monotonic())
        return tunnel.attempt, tunnel.link

    def take_secured(self, job: Job, attempt: Attempt, profile: Profile | None) -> Link | None:
        """For an attempt that has no idle connection, and that can do with any exit of its upstream."""
        upstream = attempt.upstream
        if not upstream.changes_exit or (attempt.exit and "session" in upstream.placeholders):
            return None
        target = self.note_demand(job, upstream, profile)
        if not (tunnel := target and self._take(target, job)):
            return None
        self._engine.standby.note_used()
        self._engine.dropped(tunnel.job, tunnel.attempt)  # The job's own attempt holds its place now.
        return tunnel.link

    def note_demand(
        self, job: Job, through: Upstream | None = None, profile: Profile | None = None
    ) -> _Target | None:
        if not self._engine.standby.suits(job):
            return None
        key, now = _key(job, through, profile), time.monotonic()
        if target := self._targets.get(key):
            self._targets.move_to_end(key)
        else:
            demand = Demand(MIN_SECURED_RATE if through else MIN_RATE)
            target = self._targets[key] = _Target(demand, through, profile)
            if len(self._targets) > MAX_TARGETS:
                self._clear(self._targets.popitem(last=False)[1])
        target.demand.arrive(now)
        if not (job.carrier and job.carrier.role is Role.STANDBY):  # Taking one has refilled them already.
            self._refill(target, job, now)
        return target

    def expire(self, now: float) -> None:
        for target in self._targets.values() if self.count else ():
            for _ in range(len(target.ready)):
                tunnel = target.ready.popleft()
                if self._is_usable(tunnel, now):
                    target.ready.append(tunnel)
                else:
                    self._drop(tunnel)

    def close(self) -> None:
        self._limit = 0
        while self._targets:
            self._clear(self._targets.popitem()[1])

    def _take(self, target: _Target, job: Job) -> _Tunnel | None:
        now = time.monotonic()
        while target.ready:
            tunnel = target.ready.popleft()
            if self._is_usable(tunnel, now):
                self.count -= 1
                self._refill(target, job, now)
                return tunnel
            self._drop(tunnel)
        return None

    def _refill(self, target: _Target, like: Job, now: float) -> None:
        opening_time = self._opening_time(like)
        wanted = target.demand.wanted(opening_time)
        if wanted <= len(target.ready):
            return
        late = now - _too_slow(opening_time)
        coming = [attempt for attempt in target.opening if attempt.began > late]
        room = min(2 * wanted - len(target.opening), self._limit - self.count)
        policy = self._engine.standby
        for _ in range(min(wanted - len(target.ready) - len(coming), room)):
            job = self._engine.new_job("CONNECT", like.host, like.port, site=like.site)
            job.filter, job.server_name = like.filter, like.server_name
            if not (attempt := policy.begin(job, target.through) if target.through else policy.pick(job)):
                return
            self.count += 1
            target.opening.append(attempt)
            self._tasks.spawn(self._open(target, job, attempt))

    async def _open(self, target: _Target, job: Job, attempt: Attempt) -> None:
        try:
            if job.server_name:
                link = await self._dialer.secured_tunnel(job, attempt, job.server_name, target.profile)
            else:
                link = await self._dialer.tunnel(job, attempt)
        except Failed as failed:
            self.count -= 1
            self._engine.failed(job, attempt, failed.failure)
            self._engine.finish(job)
        except Refused:
            self.count -= 1
            self._engine.dropped(job, attempt)
        else:
            link.wait_until(never)
            is_quick = attempt.took < _too_slow(self._opening_time(job))
            if is_quick and self._targets.get(_key(job, target.through, target.profile)) is target:
                target.ready.append(_Tunnel(job, attempt, link))
            else:
                self._drop(_Tunnel(job, attempt, link))
        finally:
            target.opening.remove(attempt)

    def _opening_time(self, job: Job) -> float:
        median = self._engine.scores.median
        securing = median(job.site, Stage.TUNNEL).value if job.server_name else 0.0
        return median(job.site, Stage.HANDSHAKE).value + securing

    def _is_usable(self, tunnel: _Tunnel, now: float) -> bool:
        job, attempt, link = tunnel
        return not link.eof and not link.buffer and self._engine.standby.is_fresh(job, attempt, now)

    def _clear(self, target: _Target) -> None:
        while target.ready:
            self._drop(target.ready.pop())

    def _drop(self, tunnel: _Tunnel) -> None:
        self.count -= 1
        tunnel.link.close()
        self._engine.dropped(tunnel.job, tunnel.attempt)


def _too_slow(opening_time: float) -> float:
    """An opening that takes this long may never finish, and if it does, will be slow to use too."""
    return max(EARLIEST_HEDGE, 3 * opening_time)


def _key(job: Job, through: Upstream | None = None, profile: Profile | None = None) -> Hashable:
    return job.host, job.port, job.filter, job.server_name, through, profile
