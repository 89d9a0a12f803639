"""Choosing within one tier."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import inf

from gateway.policy.balancer.indexes import Tier
from gateway.policy.balancer.limits import Limits
from gateway.policy.balancer.rings import Ring
from gateway.policy.model.attempt import Role
from gateway.policy.model.breaker import State
from gateway.policy.model.environment import Environment
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import POOR, Standing, Upstream
from gateway.policy.pool.stats import Stats
from gateway.policy.pool.upstreams import Pool

Choice = tuple[Upstream, Role]

WINDOW = 128  # `least_connections` compares this many upstreams, however many there are.
BUSY = 8  # open connections
MAX_BUSY = 256  # After passing over this many that are busy, a job waits. The next pick goes on from there.
MARGIN = 0.9  # A rival must be this much better to take a turn, so that equals rotate evenly.
LOAD = 0.02  # Each open connection adds this to an upstream's cost.


@dataclass(slots=True)
class Strategies:
    env: Environment
    pool: Pool
    stats: Stats
    limits: Limits

    def choose(self, job: Job, tier: Tier, now: float) -> Choice | None:
        has_unproven = any(tier.unproven)
        if job.slow_fetches and (upstream := self._last_to_deliver(job, tier, now)):
            return upstream, Role.ORDINARY
        if has_unproven and (upstream := self.explore(job, tier, now)):
            return upstream, Role.EXPLORATION
        if upstream := self.choose_ready(job, tier.ready, now):
            return (has_unproven and self.less_busy(job, tier, upstream, now)) or upstream, Role.ORDINARY
        if job.busy_until < job.deadline and _has_explored(job):
            return None  # It is better to wait for a proven upstream.
        rings = tier.rings[Standing.PROBE : Standing.BLOCKED]
        unproven = [upstream for ring in rings for upstream in islice(self._admitted(job, ring, now), 4)]
        if job.busy_until < job.deadline:
            # One that is silent would otherwise take every job that has to wait.
            unproven = [upstream for upstream in unproven if not upstream.probe]
        return (min(unproven, key=_rank_unproven), Role.ORDINARY) if unproven else None

    def explore(self, job: Job, tier: Tier, now: float) -> Upstream | None:
        """A probe or a new upstream that is due a try. A job gets one, and only so many may fail overall."""
        if not any(tier.unproven):
            return None
        ready = len(tier.ready)
        for ring in tier.rings[Standing.PROBE : Standing.BLOCKED if ready else Standing.SCREENED]:
            if ring and not _has_explored(job) and self.limits.exploration.allows(self.stats.jobs, now):
                for upstream in ring.walk(4):
                    if self._is_due(job, upstream, ready) and self.limits.admits(job, upstream, now):
                        return upstream
        return None

    def less_busy(self, job: Job, tier: Tier, proven: Upstream, now: float) -> Upstream | None:
        """In a burst from cold, the first upstreams to answer must not get all the rest.

        So a busy one shares with the new upstreams whose first attempt is under way and not yet late.
        """
        if proven.load.active < BUSY or job.attempts:
            return None
        for ring in tier.rings[Standing.SCREENED : Standing.SUSPECT]:
            for upstream in ring.walk(WINDOW):
                is_promising = upstream.probe and now < upstream.probe.began + 1 and upstream.cost < POOR
                is_idler = 2 * upstream.load.active < proven.load.active
                if is_promising and is_idler and self.limits.admits(job, upstream, now):
                    return upstream
        return None

    def _last_to_deliver(self, job: Job, tier: Tier, now: float) -> Upstream | None:
        """A slow page gets only one more fetch, so that goes where the site was last seen to work."""
        upstream = job.site.baseline.last_usual and job.site.baseline.last_usual.upstream
        if upstream and upstream.standing is Standing.READY and upstream.spec.tier == tier.number:
            return upstream if upstream.fits(job.filter) and self.limits.admits(job, upstream, now) else None
        return None

    def _is_due(self, job: Job, upstream: Upstream, ready: int) -> bool:
        """Each miss halves an unproven upstream's share of the traffic."""
        score = upstream.score
        may_lose_request = score.misses and score.error_rate and not job.repeatable
        if upstream.probe or may_lose_request:
            return False
        if not score.misses or upstream.health.state is State.PROBE:
            return True
        # One that is being weighed against its peers keeps its turn, so that it is soon decided.
        halvings = 0 if upstream.trust.evidence.weight else min(score.misses - 1, 5)
        return self.limits.attempts - upstream.load.picked >= ready * int(2**halvings)

    def choose_ready(self, job: Job, ring: Ring, now: float) -> Upstream | None:
        strategy = self.env.rules.strategy
        if strategy == "random" and ring:
            ring.cursor = self.env.random.randrange(len(ring))
        if strategy == "least_connections":
            return _least_busy(self._admitted(job, ring, now))
        for passed in range(len(ring)):
            if self.limits.admits(job, upstream := ring.step(), now):
                return self._best_of_rivals(job, upstream, ring, now) if strategy == "adaptive" else upstream
            if passed > MAX_BUSY and job.busy_until < inf:
                break
        return None

    def _admitted(self, job: Job, ring: Ring, now: float) -> Iterator[Upstream]:
        for passed, upstream in enumerate(ring.walk()):
            if self.limits.admits(job, upstream, now):
                yield upstream
            elif passed > MAX_BUSY and job.busy_until < inf:
                return

    def _best_of_rivals(self, job: Job, best: Upstream, ring: Ring, now: float) -> Upstream:
        """The upstream whose turn it is, unless one of two random rivals is clearly better.

        That gives the very best under three even shares. More are drawn only to avoid a poor one.
        """
        random, cost = self.env.random.random, best.cost
        chance = random()
        if chance < 1 / 40 and len(ring) >= 16:
            ring.cursor += 1  # Otherwise a client that takes sites in turn could give each the same exits.
        if chance < 1 / 40 or chance * 8 * cost < 1:
            return best  # Even the worst is tried now and then, or it could never regain its rank.
        to_beat = cost * (1 + LOAD * best.load.active) * MARGIN
        for drawn in range(1, 9):
            rival = ring.sample(random())
            loaded = (rival_cost := rival.cost) * (1 + LOAD * rival.load.active)
            if loaded < to_beat and self.limits.admits(job, rival, now):
                best, cost, to_beat = rival, rival_cost, loaded
            if drawn >= 2 and cost < POOR:
                break
        return best


def _least_busy(upstreams: Iterator[Upstream]) -> Upstream | None:
    best = None
    for upstream in islice(upstreams, WINDOW):
        if not upstream.load.active:
            return upstream
        if best is None or upstream.load.active < best.load.active:
            best = upstream
    return best


def _has_explored(job: Job) -> bool:
    return any(a.role is Role.EXPLORATION or not a.upstream.score.proven for a in job.attempts)


def _rank_unproven(upstream: Upstream) -> tuple[float, int]:
    score, load = upstream.score, upstream.load
    risk = (1 + 8 * (score.error_rate + load.late)) * (1 if score.screened else 1.5)
    return risk * (1 + load.active), load.picked
