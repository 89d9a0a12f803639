"""Finding an upstream for a job: tier by tier, then one that is worth a second try, then the last resort."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from math import inf

from gateway.policy.balancer.indexes import Indexes, Tier, View
from gateway.policy.balancer.limits import Limits
from gateway.policy.balancer.strategies import Choice
from gateway.policy.health.blocks import Blocks, country_site
from gateway.policy.health.cooldowns import STRAY_REJECTION, Cooldowns
from gateway.policy.health.network import Network
from gateway.policy.health.questions import is_free_to_ask
from gateway.policy.model.attempt import Attempt, Role
from gateway.policy.model.breaker import Breaker
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import Notice
from gateway.policy.model.failures import REJECTED, Blame, Kind, Refused
from gateway.policy.model.job import Job, Wait
from gateway.policy.model.options import EVERYTHING, Filter
from gateway.policy.model.upstream import AT_LIMIT, Cause, Meter, Standing, Upstream
from gateway.policy.pool.upstreams import Pool

LAST_RESORT_GAP = 1.0  # between tries of cooling upstreams
REJECTED_GAP = 30.0  # Vendors lock out those who keep sending a wrong password.
COOLING_WINDOW, BLOCKED_WINDOW = 512, 16  # The last resort compares this many.
PROBE_WAIT = 1.0  # Jobs wait this long for a probe's result before they are refused.
POLL = 0.1
LONGEST_PAUSE = 60.0  # of a site's, that a job waits through as far as its deadline allows
SCREENED_AHEAD = 512  # Screening pauses while this many are waiting for their first job.


@dataclass(slots=True)
class Search:
    env: Environment
    pool: Pool
    cooldowns: Cooldowns
    blocks: Blocks
    network: Network
    indexes: Indexes
    limits: Limits
    _last_resort_at: dict[Filter, float] = field(default_factory=dict)
    _spill_logged_at: dict[str, float] = field(default_factory=dict)

    def find(
        self, job: Job, now: float, choose: Callable[[Job, Tier, float], Choice | None]
    ) -> Choice | Wait:
        """Raises `Refused` if no upstream is even worth waiting for."""
        view = self.indexes.view_for(job)
        if self.network.outage and not self._may_resort(job, now):
            raise Refused(503, "no upstream can be reached: perhaps our own network is down", LAST_RESORT_GAP)
        job.busy_until = inf
        for tier in view.tiers:
            if choice := choose(job, tier, now):
                if self.network.outage:
                    self._last_resort_at[job.filter] = now
                if tier is not view.tiers[0]:
                    self._log_spill(job, choice[0].meter, now)
                return choice
            if job.busy_until < inf:
                return Wait(job.busy_until)
            if any(
                u.spec.tier == tier.number and u.fits(job.filter) and u not in job.tried
                for u in self.cooldowns.throttled(now)
            ):
                return Wait(now + POLL)  # Being asked to slow down is no reason to pay more.
        # A scraper that was refused at once would run through all its URLs during the pause.
        longest = job.deadline if job.attempts else now + LONGEST_PAUSE
        if job.waits_for_pause and (until := self.blocks.first_requested_end(job.site.name)) < longest:
            return Wait(max(until, now + POLL))
        upstream = self.once_more(job, now) or self._least_blocked(job, view, now)
        if upstream := upstream or self._likeliest_cooling(job, view, now):
            return upstream, Role.ORDINARY
        if job.busy_until < inf:
            return Wait(job.busy_until)
        raise self._refusal(job, view, now)

    def has_alternative(self, job: Job) -> bool:
        """Whether giving up on the present attempt could lead to another, short of the last resort."""
        if not job.has_attempts_left or job.lease or (job.session and job.session.first_site):
            return False
        return job.waits_for_pause or any(
            (upstream not in job.tried or upstream.may_rotate) and not self.blocks.holding(job, upstream)
            for upstream in self.indexes.view_for(job).in_service()
        )

    def is_last(self, job: Job, upstream: Upstream) -> bool:
        """Whether the job's site has blocked every other upstream that is in service."""
        in_service = self.indexes.view_for(job).in_service()
        return all(other is upstream or self.blocks.holding(job, other) for other in in_service)

    def may_retry(self, job: Job) -> bool:
        """Whether an answer that is not the page may be given up for another attempt."""
        return job.repeatable and not job.slow_fetches and self.has_alternative(job)

    def once_more(self, job: Job, now: float) -> Upstream | None:
        """A tried upstream that may do better next time. Many people have a single vendor endpoint."""
        latest = {attempt.upstream: attempt for attempt in job.attempts}
        for attempt in sorted(latest.values(), key=lambda attempt: attempt.began):
            upstream = attempt.upstream
            usable = upstream.standing < Standing.BLOCKED and not self.blocks.holding(job, upstream)
            if usable and _may_do_better(attempt) and self.limits.has_room(job, upstream, now):
                return upstream
        return None

    def peers_of(self, suspect: Upstream, most: int) -> list[Upstream]:
        """Upstreams that may be asked the same question, the proven ones first."""
        in_service = islice(self.indexes.view(EVERYTHING).in_service(), 20 * most)
        peers = [u for u in in_service if u is not suspect and is_free_to_ask(u) and not u.awaits_probe]
        self.env.random.shuffle(peers)
        return sorted(peers, key=lambda peer: (peer.trust.suspicion, not peer.score.proven))[:most]

    def to_screen(self, most: int) -> Iterator[Upstream]:
        """New upstreams, unless one job's attempts can cover the pool or enough are known to be alive.

        Proven upstreams count as enough only while tries of new ones are succeeding.
        """
        if len(self.pool.upstreams) <= self.env.rules.budget.attempts or self.network.outage:
            return
        exploring_works = self.env.clock() > self.limits.exploration_failed_at + 10
        for tier in self.indexes.view(EVERYTHING).tiers:
            alive = len(tier.rings[Standing.SCREENED]) + (len(tier.ready) if exploring_works else 0)
            if alive < SCREENED_AHEAD:
                yield from tier.rings[Standing.NEW].walk(most)

    def _least_blocked(self, job: Job, view: View, now: float) -> Upstream | None:
        best, best_at = None, inf
        for upstream in chain(view.in_service(), _sample(view, Standing.BLOCKED, BLOCKED_WINDOW)):
            if upstream in job.tried:
                continue
            block = self.blocks.get(job.site.name, upstream.id)
            country = self.blocks.get(country_site(job.filter.country), upstream.id)
            if country and country.health.until:
                if country.health.until <= now + STRAY_REJECTION:
                    job.wait_until(country.health.until)
            elif upstream.probe and upstream.awaits_probe:
                _wait_for_probe(job, upstream, now)
            elif block and block.health.requested:
                _wait_for_probe(job, block, now)
            elif block and block.used_at < best_at and self._is_worth_a_try(job, upstream, now):
                best, best_at = upstream, block.used_at
        return best

    def _likeliest_cooling(self, job: Job, view: View, now: float) -> Upstream | None:
        may_resort = self._may_resort(job, now)
        cooling = _sample(view, Standing.COOLING, COOLING_WINDOW if may_resort else 8)
        for upstream in cooling:
            _wait_for_probe(job, upstream, now)
        cooling.sort(key=lambda u: (u.health.reason in REJECTED, _tried_at(u), u.spec.tier))
        for upstream in cooling if may_resort else ():
            too_soon = upstream.health.reason in REJECTED and now < upstream.used_at + REJECTED_GAP
            if too_soon or upstream.is_paused or upstream in job.tried or self.blocks.holding(job, upstream):
                continue
            if self._is_worth_a_try(job, upstream, now):
                self._last_resort_at[job.filter] = now
                return upstream
        return None

    def _is_worth_a_try(self, job: Job, upstream: Upstream, now: float) -> bool:
        """Whether the last resort may use the upstream. An error is better than a wrong page."""
        is_distrusted = self.blocks.is_distrusted(job.site.name, upstream)
        return not is_distrusted and self.limits.has_room(job, upstream, now)

    def _may_resort(self, job: Job, now: float) -> bool:
        return now >= self._last_resort_at.get(job.filter, -inf) + LAST_RESORT_GAP

    def _refusal(self, job: Job, view: View, now: float) -> Refused:
        causes = Counter(u.why_unused(self.blocks.holding(job, u)) for u in view.in_service())
        for index in view.indexes:
            causes.update({cause: count for cause, count in index.causes.items() if cause and count})
        commonest_first = sorted(causes, key=lambda cause: (-causes[cause], str(cause)))
        why = ", ".join(f"{causes[cause]:,} {cause}" for cause in commonest_first) or "none is listed"
        wait = 60 if set(causes) == {Cause(AT_LIMIT)} else LAST_RESORT_GAP
        if (until := self.blocks.first_requested_end(job.site.name)) < inf:
            why, wait = f"{why}; {job.site.name} has asked for a pause", max(0, until - now)
        elif causes and all(cause.reason in REJECTED for cause in causes):
            wait = REJECTED_GAP
        return Refused(503, f"no upstream is eligible: {why}", wait)

    def _log_spill(self, job: Job, meter: Meter, now: float) -> None:
        if meter.price and now >= self._spill_logged_at.get(meter.name, -inf) + 60:
            self._spill_logged_at[meter.name] = now
            text = f"spilling into priced pool '{meter.name}': no lower tier can take {job.site.name}"
            self.env.emit(Notice(text))


def _sample(view: View, standing: Standing, most: int) -> list[Upstream]:
    return [upstream for tier in view.tiers for upstream in tier.rings[standing].walk(most)]


def _may_do_better(attempt: Attempt) -> bool:
    failure = attempt.failure
    if failure is None:  # It is still under way, and this is its hedge.
        return attempt.upstream.may_rotate
    if attempt.upstream.spec.rotating:
        return failure.blame in (Blame.UNCLEAR, Blame.BODY, Blame.BLOCK)
    if failure.kind is Kind.TUNNEL_REFUSED and failure.status:  # A 403 may be a hidden cap's.
        return failure.status >= 500 or attempt.began < attempt.upstream.vendor.full_until
    return attempt.upstream.is_lone and failure.blame in (Blame.UNCLEAR, Blame.BODY, Blame.BLOCK)


def _wait_for_probe(job: Job, breaker: Breaker, now: float) -> None:
    if breaker.probe and now < breaker.probe.began + PROBE_WAIT:
        job.wait_until(breaker.probe.began + PROBE_WAIT)


def _tried_at(upstream: Upstream) -> float:
    """One that has worked before counts as tried a little longer ago, so that its turn comes sooner."""
    return upstream.tried_at - 5 if upstream.score.proven else upstream.tried_at
