"""The one way in. A job goes through the methods of `Engine` from top to bottom."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from math import inf

from gateway.policy.affinity.leases import Leases
from gateway.policy.affinity.logins import Logins
from gateway.policy.affinity.pinning import Pinning
from gateway.policy.affinity.reports import Reports
from gateway.policy.affinity.sessions import Sessions
from gateway.policy.affinity.waiting import Waiting
from gateway.policy.balancer.caps import Caps
from gateway.policy.balancer.hedging import Hedging
from gateway.policy.balancer.indexes import Indexes
from gateway.policy.balancer.limits import Limits
from gateway.policy.balancer.pacing import Pacing
from gateway.policy.balancer.search import Search
from gateway.policy.balancer.standby import Standby
from gateway.policy.balancer.strategies import Strategies
from gateway.policy.balancer.timeouts import Timeouts
from gateway.policy.health.accounts import Accounts
from gateway.policy.health.attribution import Attribution
from gateway.policy.health.blocks import Blocks
from gateway.policy.health.cooldowns import Cooldowns
from gateway.policy.health.network import Network
from gateway.policy.health.quality import Quality
from gateway.policy.health.questions import Questions
from gateway.policy.health.recovery import Recovery
from gateway.policy.health.scores import Scores
from gateway.policy.model.attempt import Attempt, Caller, Role
from gateway.policy.model.environment import Environment
from gateway.policy.model.failures import (
    JUDGED_BY_RESULT,
    REJECTED,
    Blame,
    Failure,
    Kind,
    Refused,
    Retry,
    Stage,
)
from gateway.policy.model.job import Claim, Job, Site, Wait
from gateway.policy.model.options import EVERYTHING, NO_OPTIONS, Filter, Options
from gateway.policy.model.rules import Rules
from gateway.policy.model.session import Lease
from gateway.policy.model.spec import Spec
from gateway.policy.model.upstream import Standing, Upstream
from gateway.policy.pool.sites import Sites
from gateway.policy.pool.spending import Spending
from gateway.policy.pool.stats import Stats
from gateway.policy.pool.upstreams import Pool
from gateway.policy.refusals import Refusals
from gateway.policy.reload import Reload
from gateway.policy.results import Results

TICK = 0.25
TLS_HANDSHAKE = 5_000  # Vendors bill its bytes, which we cannot count. This is a usual size.


class Engine:
    def __init__(self, env: Environment) -> None:
        self.env = env
        self.wake: Callable[[Job], None] | None = None  # set while jobs are queueing
        leased: dict[str, Lease] = {}

        pool = self.pool = Pool(env)
        self.sites, self.spending = Sites(), Spending(env, pool)
        self.stats = Stats(f"{env.random.getrandbits(24):06x}")

        self.scores, self.blocks = Scores(pool), Blocks(env)
        self.cooldowns = Cooldowns(env, pool, self.scores)
        self.accounts = Accounts(env, pool, self.cooldowns)
        self.network = Network(env, pool, self.cooldowns)
        self._breakers = self.cooldowns, self.blocks, self.accounts
        self.questions = Questions(env, pool)
        self.attribution = Attribution(env, pool, self.scores, *self._breakers, self.network, self.questions)
        self.recovery = Recovery(env, pool, self.scores, *self._breakers, self.network)
        quality = Quality(self.cooldowns, self.blocks, self.questions)

        self.indexes = Indexes(env, pool, self.blocks, leased)
        self.pacing = Pacing(env)
        self.limits = Limits(env, self.blocks, self.accounts, self.pacing)
        self._caps = Caps(env)
        self._strategies = Strategies(env, pool, self.stats, self.limits)
        self.search = Search(env, pool, self.cooldowns, self.blocks, self.network, self.indexes, self.limits)
        self.hedging = Hedging(self.scores, self._strategies, self.search)
        self.standby = Standby(pool, self._strategies, self.search)
        self.timeouts = Timeouts(env, pool, self.search)

        self.sessions = Sessions(env, pool)
        self._pinning = Pinning(env, pool, self._strategies, self.search, self.sessions)
        self.logins = Logins(env)
        self._refusals = Refusals(self.attribution, self.pacing, self.search, self.sessions)
        self.leases = Leases(env, pool, self.indexes, self.limits, self.sessions, leased)
        self.reports = Reports(env, pool, self.sites, self.stats, self.attribution, self.sessions)
        self.waiting = Waiting(pool, self.blocks, self.limits)
        self.results = Results(
            env,
            self.stats,
            self.attribution,
            quality,
            self.questions,
            self.limits,
            self._pinning,
            self._judge_and_free,
        )

    # A job begins

    def new_job(
        self, method: str, host: str, port: int, options: Options = NO_OPTIONS, site: Site | None = None
    ) -> Job:
        site, budget, now = site or self.sites.of(host), self.env.rules.budget, self.env.clock()
        ends_at = inf if budget.total is None else now + budget.total
        return Job(method, host, port, site, budget, now, now + budget.deadline, ends_at, options)

    def own_job(self, host: str, port: int, seconds: float) -> Job:
        """A check's job, which has this long in all and stays out of the sites' figures."""
        budget, now = self.env.rules.budget, self.env.clock()
        budget = replace(budget, connect=min(seconds, budget.connect))
        deadline = now + min(seconds, budget.deadline)
        return Job("GET", host, port, Site(host), budget, now, deadline, inf, repeatable=False)

    def admit(self, job: Job, client: Caller | None = None) -> None:
        """Give a client's job its id, and work out which upstreams it may use. Raises `Refused`."""
        job.id, job.client, options = self.stats.admit(job), client, job.options
        if options.lease:
            job.lease = self.leases.find(options.lease, status=400)
            job.filter = Filter(options.pool, options.country or job.lease.country)
        elif options.pool or options.country or job.site.rule.pool:
            job.filter = self.indexes.check(Filter(options.pool or job.site.rule.pool, options.country))
        self._refusals.admit(job)
        if options.session:
            job.session = self.sessions.join(job, options.session)
        elif job.login:
            job.session = self.sessions.join(job, job.login.name)

    # It is given attempts

    def next_attempt(self, job: Job) -> Attempt | Wait | Claim:
        """The next attempt, or what to do before asking again. Raises `Refused` when there is none."""
        now = self.advance()
        if job.attempts:
            last = job.attempts[-1]
            if last.failure and last.failure.kind.retry is Retry.NEVER:
                raise Refused(last.failure.kind.status, "the gateway is out of descriptors or ports")
            if not job.has_attempts_left:
                raise Refused(502, "no attempts are left")
            most = 3 if job.session else 2  # A session's first two are on its pin.
            if job.slow_fetches >= most and last.upstream.score.proven:
                raise Refused(502, "the page was slow through two upstreams, so it was not fetched again")
            if not job.may_repeat:
                raise Refused(502, "the request may have reached the target, so it was not sent again")
        if now >= job.deadline or now >= job.ends_at:
            raise Refused(504, "the deadline passed") if job.attempts else job.out_of_turns()
        if now < job.not_before:
            return job.wait_for_site(now)
        if job.lease:
            return self.leases.pick(job, job.lease.id, now)
        if job.session:
            return self._pinning.pick(job, job.session, now)
        found = self.search.find(job, now, self._strategies.choose)
        return found if isinstance(found, Wait) else self.limits.begin(job, found[0], found[1])

    def explore(self, job: Job) -> Attempt | None:
        """Asked before a standby is taken, or probes and new upstreams would never get a turn."""
        now = self.advance()
        for tier in self.indexes.view_for(job).tiers[:1]:
            if upstream := self._strategies.explore(job, tier, now):
                return self.limits.begin(job, upstream, Role.EXPLORATION)
        return None

    # Each attempt makes progress

    def opened(self, job: Job, attempt: Attempt) -> None:
        """The upstream has agreed to a tunnel. That proves its credentials, and nothing about the target."""
        now = self.env.clock()
        attempt.took = now - attempt.began
        attempt.open_time = 0.0 if attempt.is_warm else attempt.took
        attempt.enter(Stage.TUNNEL, now)
        self.recovery.accepted(attempt, now)
        self._caps.accepted(attempt)
        self.scores.timed(attempt.upstream, job.site, Stage.HANDSHAKE, attempt.took, now)
        self._judge_and_free(job)

    def secured(self, job: Job, attempt: Attempt) -> None:
        """Our own TLS handshake with the target is done, and its certificate has verified."""
        now = self.env.clock()
        self.scores.timed(attempt.upstream, job.site, Stage.TUNNEL, now - attempt.stage_began, now)
        self.spending.carry(job, attempt, TLS_HANDSHAKE)

    def unused(self, job: Job, attempt: Attempt) -> None:
        """The client has not spoken in the tunnel. Browsers open some that they never use."""
        self.limits.end_probes(attempt)
        if job.session:
            self._pinning.unused(job.session)
        self._judge_and_free(job)

    def is_revoked(self, job: Job, attempt: Attempt) -> bool:
        """Whether even an open tunnel must give up its upstream, to a lease or to the daily limit."""
        upstream = attempt.upstream
        if upstream.standing is not Standing.WITHHELD:
            return False
        lease = self.leases.by_upstream.get(upstream.id)
        return upstream.meter.at_limit or (lease and lease.id) != job.options.lease

    def answered(self, job: Job, attempt: Attempt, error: Failure | None = None) -> bool:
        """The target's first bytes or its response head have come. `error` is an error status or a block.

        Returns False if the answer is to be given up for another attempt.
        """
        now = self.env.clock()
        stage, waited = Stage.RESPONSE, now - attempt.began
        attempt.failure, attempt.elapsed = error, waited
        if attempt.stage is Stage.TUNNEL:
            stage, waited = Stage.TUNNEL, now - attempt.stage_began
        elif job.server_name:  # Its opening has been timed already, if it needed one.
            waited = now - attempt.sent_at
        attempt.answer_time, attempt.took = waited, max(attempt.took, waited)
        self.recovery.answered(job, attempt, now)
        is_final = True
        if error and error.blame is Blame.BLOCK:
            is_final = not self._refusals.refused(job, attempt, error, now)
        else:
            if stage is Stage.RESPONSE:
                self._refusals.served(job, attempt, now)
            if job.session:
                self._pinning.answered(job, job.session, attempt)
        self._caps.accepted(attempt)
        if error:
            self.stats.count(job.site, error)
        else:
            self.scores.timed(attempt.upstream, job.site, stage, waited, now)
        self._judge_and_free(job)
        return is_final

    def served(self, job: Job, attempt: Attempt) -> None:
        """The client is being given this attempt's answer."""
        job.carrier, job.latency = attempt, self.env.clock() - job.began

    # It is judged by `self.results` if it was served, and ends in one of these or in `finish`

    def failed(self, job: Job, attempt: Attempt, failure: Failure) -> None:
        now = self.env.clock()
        if attempt.failure is not failure:
            failure = self._caps.explain(job, attempt, failure, now) if failure.is_charged else failure
            self.stats.count(job.site, failure)
        job.fail(attempt, failure, now)
        self.limits.release(attempt)
        if attempt.hedge and failure.stage is not Stage.TUNNEL:
            job.site.hedges.add(1)  # It put no load on the target.
        if failure.is_charged:
            if job.session and failure.blame is not Blame.NOBODY:
                self._pinning.failed(job, job.session, attempt, failure, now)
            self.attribution.failed(job, attempt, failure)
        if failure.kind is Kind.CLIENT_GONE:
            self.attribution.abandoned(attempt, now)
        if failure.kind in REJECTED and attempt.upstream.score.proven and not attempt.upstream.health.level:
            job.allow_again(attempt.upstream)  # It is taken for a stray one.
        self._judge_and_free(job)

    def checked(self, job: Job, attempt: Attempt, failure: Failure | None, exit_ip: str | None) -> None:
        now = self.env.clock()
        attempt.failure, attempt.elapsed = failure, now - attempt.began
        self.scores.checked(attempt, now)
        if failure:
            self.attribution.check_failed(attempt, failure)
        else:
            self.recovery.answered(job, attempt, now)
            self.pool.set_exit_ip(attempt.upstream, exit_ip)
        self.dropped(job, attempt)

    def cancelled(self, job: Job, attempt: Attempt) -> None:
        """The client has said that it no longer wants the answer, which shows nothing about the upstream."""
        attempt.elapsed = self.env.clock() - attempt.began
        self.dropped(job, attempt)

    def dropped(self, job: Job, attempt: Attempt) -> None:
        """There is nothing more to learn from the attempt."""
        if attempt.elapsed is None:
            attempt.elapsed = self.env.clock() - attempt.began
            self.attribution.abandoned(attempt, self.env.clock())
        self.limits.release(attempt)
        self._judge_and_free(job)

    # The job ends

    def finish(self, job: Job, error: str | None = None) -> None:
        """The client is done with the job. Attempts that were overtaken may still be running."""
        job.over, job.error, job.client = True, error, None
        if job.carrier:
            self.dropped(job, job.carrier)
        else:
            self._judge_and_free(job)
        if job.session:
            self.sessions.finish(job.session)
        if job.id:
            self.stats.finish(job)

    def _judge_and_free(self, job: Job) -> None:
        """Judge the failures that can now be judged, and let others have what the job no longer needs."""
        if job.pending and (job.over or job.witness):
            self.attribution.resolve(job)
        for attempt in job.attempts:
            if attempt.probes and _has_result(job, attempt):
                self.limits.end_probes(attempt)
        if self.wake:
            self.wake(job)

    # Time and the configuration

    def advance(self) -> float:
        """End the cooldowns that are due, and return the time."""
        now = self.env.clock()
        if now >= self.cooldowns.next_at or now >= self.blocks.next_at or now >= self.accounts.next_at:
            for breakers in self._breakers:
                breakers.advance(now)
        return now

    @property
    def attempts(self) -> int:
        """All that have been made at upstreams, with the standbys that no job took."""
        return self.limits.attempts + self.standby.opened - self.standby.used

    def can_serve(self) -> bool:
        """One that is due a probe counts, or a gateway that is sent no requests could never recover."""
        self.advance()
        leased = filter(None, map(self.pool.upstreams.get, self.leases.by_upstream))
        usable = chain(self.indexes.view(EVERYTHING).in_service(), (u for u in leased if not u.why_withheld))
        return any(usable) and not self.network.outage

    def set_disabled(self, upstream: Upstream, disabled: bool) -> None:
        """An operator's `disable` or `enable`."""
        if disabled:
            self.cooldowns.disable(upstream)
        else:
            self.cooldowns.enable(upstream)
            self.blocks.lift_rejections(upstream)
            if upstream.account and upstream.is_paused:
                self.accounts.try_next(upstream.account, upstream)

    def tick(self) -> None:
        """Call this every `TICK` seconds."""
        now = self.advance()
        self.accounts.tick()
        self.spending.tick()
        for table in self.leases, self.sessions, self.blocks, self.limits, self.pacing, self._caps, self.pool:
            table.expire(now)

    def apply(self, rules: Rules, specs: Iterable[Spec]) -> Iterator[None]:
        """Yields after every hundred steps, so that the caller can let traffic through."""
        self.env.rules = rules
        self.sites.apply(rules)
        for meter in self.spending.meters.values():
            self.spending.apply(meter)
        reload = Reload(self.pool, self.spending, self.attribution, self.sessions)
        for count, _ in enumerate(reload.steps(specs), 1):
            if count % 100 == 0:
                yield


def _has_result(job: Job, attempt: Attempt) -> bool:
    if attempt.elapsed is None or attempt in job.pending:
        return False
    is_unjudged = attempt.loads and not job.outcome
    return not (is_unjudged and any(breaker.health.reason in JUDGED_BY_RESULT for breaker in attempt.probes))
