"""Whether an upstream can take a job now, and the taking and giving back of what an attempt holds."""

from math import inf

from gateway.policy.balancer.pacing import Pacing
from gateway.policy.health.accounts import Accounts
from gateway.policy.health.blocks import Blocks
from gateway.policy.model.attempt import Attempt, Role
from gateway.policy.model.breaker import Breaker, State
from gateway.policy.model.environment import Environment
from gateway.policy.model.estimates import TokenBucket
from gateway.policy.model.failures import Blame, Kind, Stage
from gateway.policy.model.job import Job, Wait
from gateway.policy.model.upstream import Load, Standing, Upstream

RECHECK = 1.0  # A job that waits for a connection to close looks again this often, unless it is woken.


class Limits:
    def __init__(self, env: Environment, blocks: Blocks, accounts: Accounts, pacing: Pacing) -> None:
        self._env, self._blocks, self._accounts, self._pacing = env, blocks, accounts, pacing
        self._on_site: dict[tuple[str, str], Load] = {}  # by site and upstream id
        self.attempts = 0
        self.exploration = TokenBucket(burst=10, per_job=0.01, per_second=0.5)  # Only failures use it up.
        self.exploration_failed_at = -inf

    def admits(self, job: Job, upstream: Upstream, now: float) -> bool:
        return (
            upstream not in job.tried
            and not (upstream.probe and upstream.awaits_probe)
            and not (self._blocks.by_site and self._blocks.holding(job, upstream))
            and self.has_room(job, upstream, now)
        )

    def has_room(self, job: Job, upstream: Upstream, now: float) -> bool:
        """False when it is only busy, in which case `job.busy_until` says when to look again."""
        load = self._on_site.get((job.site.name, upstream.id))
        is_limited = load or upstream.spec.max_connections or upstream.vendor.cap < inf
        free_at = now + RECHECK if is_limited and self.is_full(job, upstream) else now
        if load and job.site.rule.has_limits:
            free_at = max(free_at, load.next_at)
        if job.site.pace.gap and job.url:
            free_at = max(free_at, self._pacing.free_at(job, upstream))
        if upstream.account and upstream.account.logins:
            free_at = max(free_at, self._accounts.free_at(upstream.account, now))
        if free_at > now:
            job.wait_until(free_at)
        return free_at <= now

    def is_full(self, job: Job, upstream: Upstream) -> bool:
        """Whether closing a connection to the job's site through the upstream would make room."""
        on_site = self._on_site.get((job.site.name, upstream.id))
        limits = (upstream.load, upstream.spec.max_connections), (on_site, job.site.rule.max_connections)
        for load, limit in limits:
            if load and limit and load.active >= self._env.share_of(limit):
                return True
        return upstream.vendor.active >= upstream.vendor.cap

    def in_the_way_of(self, upstream: Upstream) -> Load | None:
        """The limit that one more connection through the upstream would break, unless an idle one closes."""
        load, vendor, limit = upstream.load, upstream.vendor, upstream.spec.max_connections
        if limit and load.active + load.idle > self._env.share_of(limit):
            return load
        is_full = vendor.active + vendor.idle > vendor.cap or self._env.clock() < vendor.full_until
        return vendor if is_full else None

    def begin(self, job: Job, upstream: Upstream, role: Role = Role.ORDINARY, exit: str = "") -> Attempt:
        env, site, account, now = self._env, job.site, upstream.account, self._env.clock()
        if job.server_name and upstream.changes_exit and job.may_log_in:
            exit = env.new_exit()
        attempt = Attempt(upstream, now, now, role, exit, (upstream.load, upstream.vendor))
        job.add(attempt)
        if job.id or role is not Role.STANDBY:  # What is opened ahead counts once a job takes it.
            self.attempts += 1
        upstream.load.active += 1
        upstream.vendor.active += 1
        upstream.load.picked, upstream.tried_at = self.attempts, now
        if site.rule.has_limits:
            load = self._on_site.setdefault((site.name, upstream.id), Load())
            load.active, load.next_at = load.active + 1, now + site.rule.min_interval * env.gateways
            attempt.loads += (load,)
        if job.url:
            self._pacing.began(job, attempt, now)
        if role is Role.EXPLORATION:
            self.exploration.add(-1)
        if upstream.standing is not Standing.READY:
            _probe(upstream, attempt)
        if self._blocks.by_site and (block := self._blocks.get(site.name, upstream.id)):
            block.tried_at = now
            if block.health.state is State.PROBE:
                _probe(block, attempt)
        if account or upstream.is_lone:
            attempt.vendor_load = upstream.vendor.active + upstream.vendor.idle
        if account:
            if account.paused and account.next_up is upstream:
                _probe(account, attempt)
            self._accounts.began(account, upstream, now)
            attempt.credentials = upstream.spec.username or "", upstream.spec.password or ""
        if upstream.placeholders:
            attempt.credentials = upstream.spec.credentials(exit or None, job.filter.country, env.new_exit())
        return attempt

    def begin_on(self, job: Job, upstream: Upstream, exit: str, now: float) -> Attempt | Wait:
        """Begin an attempt whatever the upstream's health, though within its limits."""
        if upstream.health.until and upstream.health.reason == Kind.PROXY_THROTTLED:
            return Wait(upstream.health.until)
        if self._pacing.held and now < (until := self._pacing.held.get((job.site.name, upstream, exit), now)):
            job.not_before = until
            return job.wait_for_site(now)
        job.busy_until = inf
        if not self.has_room(job, upstream, now):
            return Wait(job.busy_until)
        return self.begin(job, upstream, exit=exit)

    def sent(self, job: Job, attempt: Attempt, now: float) -> None:
        """A request is on its way. Gaps run from here, since it may have had to wait for its connection."""
        attempt.stage, attempt.sent = Stage.RESPONSE, True
        attempt.stage_began = attempt.sent_at = now
        if attempt.paced:
            self._pacing.sent(attempt.paced, now)
        if job.site.rule.min_interval and (load := self._on_site.get((job.site.name, attempt.upstream.id))):
            load.next_at = now + job.site.rule.min_interval * self._env.gateways

    def set_late(self, attempt: Attempt, late: bool) -> None:
        if attempt.loads and attempt.late != late:
            attempt.late = late
            attempt.upstream.load.late += 1 if late else -1

    def release(self, attempt: Attempt) -> None:
        """The attempt's connection is closed, or free for another job."""
        if attempt.loads and attempt.late:
            attempt.upstream.load.late -= 1
        for load in attempt.loads:
            load.active -= 1
        attempt.loads = ()

    def end_probes(self, attempt: Attempt) -> None:
        if attempt.probes and attempt.role is Role.EXPLORATION:
            if attempt.failure and attempt.failure.blame is not Blame.NOBODY:
                self.exploration_failed_at = self._env.clock()
            else:
                self.exploration.add(1)
        for breaker in attempt.probes:
            breaker.probe = None
        attempt.probes = ()

    def expire(self, now: float) -> None:
        self._on_site = {
            key: load for key, load in self._on_site.items() if load.active or load.next_at > now
        }


def _probe(breaker: Breaker, attempt: Attempt) -> None:
    if breaker.probe is None:
        breaker.probe = attempt
        attempt.probes += (breaker,)
