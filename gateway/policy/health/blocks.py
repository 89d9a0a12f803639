"""The breakers of (upstream, site) pairs. One exists only once its pair has failed."""

from collections import OrderedDict
from collections.abc import Callable
from math import inf

from gateway.policy.health.breakers import Backoff, Breakers
from gateway.policy.health.cooldowns import backoff_on_site
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.breaker import HEALTHY, MAX_BLOCKS, Block, Health, State
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import BlockChanged
from gateway.policy.model.failures import DISTRUSTED, REJECTED, Failure, Kind, Stage
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import Upstream


def country_site(country: str | None) -> str:
    """A country that an upstream has rejected is kept as a block on a site of this name."""
    return f"country {country}"


def sites_of(job: Job) -> tuple[str, ...]:
    return (job.site.name, country_site(job.filter.country)) if job.filter.country else (job.site.name,)


class Blocks(Breakers[Block]):
    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self.by_site: dict[str, dict[str, Block]] = {}
        self.oldest_first: OrderedDict[tuple[str, str], Block] = OrderedDict()
        self._first_requested_end: dict[str, float] = {}  # a cache, by site
        self.changed: Callable[[Block], None] = lambda block: None  # The indexes subscribe to it.

    def get(self, site: str, upstream_id: str) -> Block | None:
        return self.oldest_first.get((site, upstream_id))

    def holding(self, job: Job, upstream: Upstream) -> Block | None:
        """The block that keeps the job off this upstream, if there is one."""
        for site in sites_of(job):
            if (block := self.oldest_first.get((site, upstream.id))) and block.holds:
                return block
        return None

    def is_distrusted(self, site: str, upstream: Upstream) -> bool:
        """Whether its results are not trusted, on this site or on any."""
        block = self.oldest_first.get((site, upstream.id))
        return upstream.health.reason in DISTRUSTED or bool(block and block.health.reason in DISTRUSTED)

    def first_requested_end(self, site: str) -> float:
        """When the first of the waits that the site has asked for ends."""
        if site in self.by_site and site not in self._first_requested_end:
            waits = (block.health for block in self.by_site[site].values() if block.holds)
            ends = (health.until or health.since for health in waits if health.requested)
            self._first_requested_end[site] = min(ends, default=inf)
        return self._first_requested_end.get(site, inf)

    def add(self, site: str, upstream_id: str, failure: Failure, began: float) -> bool:
        """As `trip`, but a cooldown gives way to the site's own block or to the wait that it names."""
        block = self.get(site, upstream_id) or Block(site, upstream_id)
        old = block.health
        newly_blocked = failure.kind is Kind.TARGET_BLOCKED and old.reason != failure.kind
        if newly_blocked or (failure.retry_after is not None and not old.requested):
            self.set(block, self._after(block, failure))
            return True
        return self.trip(block, failure, began)

    def lift(self, job: Job, attempt: Attempt) -> None:
        """The site has answered this attempt without blocking it."""
        for site in sites_of(job):
            block = self.oldest_first.get((site, attempt.upstream.id))
            if block is None or block.health.reason in DISTRUSTED:
                continue
            if block.health.reason != Kind.TARGET_BLOCKED or attempt.stage is not Stage.TUNNEL:
                self.succeed(block, attempt.began)
            elif block.probe is attempt:  # A tunnel hides blocks, so the level is kept for the next report.
                ended = block.health._replace(state=State.ELIGIBLE, since=attempt.began, until=None)
                self.succeed(block, attempt.began, ended)

    def undo(self, site: str, upstream_id: str) -> None:
        """The site's refusal was not about this upstream."""
        if (block := self.get(site, upstream_id)) and block.health.reason == Kind.TARGET_BLOCKED:
            self.set(block, HEALTHY)

    def lift_rejections(self, upstream: Upstream) -> None:
        for block in [on_site[upstream.id] for on_site in self.by_site.values() if upstream.id in on_site]:
            if block.health.reason in REJECTED:
                self.set(block, HEALTHY)

    def expire(self, now: float) -> None:
        """A block is remembered for a while after it ends, so that a relapse waits longer."""
        cooldown = self._env.rules.cooldown
        while block := next(iter(self.oldest_first.values()), None):
            forget_at = (block.health.until or block.health.since) + max(cooldown.site_max, cooldown.max)
            if now < forget_at and len(self.oldest_first) <= MAX_BLOCKS:
                break
            self.set(block, HEALTHY, announce=False)
        if len(self._timers) > 2 * MAX_BLOCKS:
            self._timers = sorted(timer for timer in self._timers if timer[0] == timer[2].health.until)

    def _backoff(self, reason: str | None) -> Backoff:
        return backoff_on_site(reason, self._env.rules.cooldown)

    def _changed(self, block: Block, old: Health, announce: bool) -> None:
        site, id, on_site = block.site, block.upstream, self.by_site.setdefault(block.site, {})
        self.oldest_first.pop((site, id), None)
        on_site.pop(id, None)
        self._first_requested_end.pop(site, None)
        if block.health is not HEALTHY:
            self.oldest_first[site, id] = on_site[id] = block
        elif not on_site:
            del self.by_site[site]
        self.changed(block)
        if announce and block.health.state is not State.PROBE:
            self._env.emit(BlockChanged(site, id, block.health))
