"""Keeping a session on its upstream, and deciding when it moves.

Until a site has answered through it, a pin moves as soon as its first attempts have failed. After that the
session is settled, and moves in only three cases:

- Its upstream is lost (`_why_lost`).
- Its upstream has failed often enough (`_may_move`), and another then reaches the site (`answered`).
- A client reports a block or ends the session (`reports.py`).

A strict session is refused where another would move. A corrected password changes the pin but not the
address (`reload.py`).
"""

from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from gateway.policy.affinity.sessions import Sessions
from gateway.policy.balancer.indexes import Tier
from gateway.policy.balancer.search import POLL, PROBE_WAIT, Search
from gateway.policy.balancer.strategies import Choice, Strategies
from gateway.policy.model.attempt import Attempt, Caller, Role
from gateway.policy.model.breaker import State
from gateway.policy.model.environment import Environment
from gateway.policy.model.failures import REJECTED, TIMEOUTS, Failure, Kind, Refused, Retry, Stage
from gateway.policy.model.job import Claim, Job, Wait
from gateway.policy.model.session import Failover, Pin, Session
from gateway.policy.model.upstream import Standing, Upstream
from gateway.policy.pool.upstreams import Pool

RETRY_GAP = 0.5  # before the pin is tried again. Failures closer together than this count as one.
MANY_STRIKES = 6
JUST_NOW = 1.0
WINDOW = 32  # A new session compares this many upstreams.
CROWDED = 8  # With this many sessions on each, any upstream at or under the average will do.


class _Rank(NamedTuple):
    """Why a session should not take an upstream, the gravest reason first."""

    left: float  # how lately the session left it
    in_doubt: bool
    risky_retry: bool  # The job has failed once, and this upstream has not just worked.
    sessions: int


@dataclass(slots=True)
class Pinning:
    env: Environment
    pool: Pool
    strategies: Strategies
    search: Search
    sessions: Sessions

    def pick(self, job: Job, session: Session, now: float) -> Attempt | Wait | Claim:
        if unanswered := session.failover.unanswered:
            self._judge_unanswered(job, session, *unanswered, now)
        if session.failover.failure and _predates_recovery(job, session.failover):
            self.sessions.clear_failover(session)
        pinned = self._find_pin(job, session, now)
        if isinstance(pinned, Wait):
            return pinned
        if self.env.shared and not session.claimed and not session.first_site:
            return Claim(session)
        picked, failover = self._begin(job, session, pinned, now), session.failover
        if isinstance(picked, Attempt):
            failover.unanswered = picked, job.client, job.site.name
            if not session.first_site:
                failover.running = (*(a for a in failover.running if a.elapsed is None), picked)
        return picked

    def answered(self, job: Job, session: Session, attempt: Attempt) -> None:
        failover, through = session.failover, Pin.of(attempt)
        self.sessions.reached(session, job.site.name, through)
        failover.unanswered = None
        if through == failover.candidate:
            if _did_better(attempt, failover) and not _predates_recovery(job, failover):
                self.sessions.move(session, through, settled=True)
        elif not (failover.failure and failover.failure.kind is Kind.BAD_RESULTS):
            self.worked(session, attempt)  # After a broken tunnel, only a whole result shows that.

    def worked(self, session: Session, attempt: Attempt) -> None:
        if not session.failover.is_clear and Pin.of(attempt) == session.pin:
            self.sessions.clear_failover(session)

    def unused(self, session: Session) -> None:
        session.failover.unanswered = None

    def failed(self, job: Job, session: Session, attempt: Attempt, failure: Failure, now: float) -> None:
        failover = session.failover
        if failover.unanswered and failover.unanswered[0] is attempt:
            failover.unanswered = None
        if Pin.of(attempt) == failover.candidate:
            failover.candidate = None
            if not failure.is_upstreams_own:
                job.site.candidate_failed_at = now
        elif Pin.of(attempt) == session.pin:
            if attempt.began >= failover.struck_at + RETRY_GAP:
                failover.strikes, failover.struck_at = failover.strikes + 1, now
            failover.failure, failover.site = failure, job.site.name
            failover.waited = now - attempt.began if failure.timed_out else inf
            can_be_repeated = not attempt.sent or (job.repeatable and job.method != "CONNECT")
            is_final = failure.kind is Kind.BAD_RESULTS or not can_be_repeated
            may_be_slow_page = failure.timed_out and failover.strikes <= 2
            # An error page is more likely the site's, so another upstream is tried only once, and late.
            may_be_the_sites = (
                failure.kind is Kind.BAD_RESULTS and failure.status and failover.strikes != MANY_STRIKES
            )
            failover.candidate_goes_first = is_final and not (may_be_slow_page or may_be_the_sites)

    def _judge_unanswered(
        self, job: Job, session: Session, attempt: Attempt, client: Caller | None, site: str, now: float
    ) -> None:
        """A client that gives up before our timeout must not keep its session on a silent upstream."""
        has_left = attempt.elapsed is not None or (client is not None and client.eof)
        waited = attempt.elapsed or now - attempt.began
        if has_left and site == job.site.name and waited > job.site.long_wait:
            failure = Failure(
                TIMEOUTS[attempt.stage], attempt.stage, "its client gave up", timed_out=True, unclear=True
            )
            self.failed(job, session, attempt, failure, attempt.began + waited)
            # The next attempt may have begun just as this one was left, and must count too.
            session.failover.struck_at = attempt.began

    def _find_pin(self, job: Job, session: Session, now: float) -> Upstream | Wait:
        """The session's upstream. It is given another if that is lost, or has failed before it settled."""
        pinned, failover = self.sessions.upstream_of(session.pin), session.failover
        if failover.strikes and not session.first_site:
            if any(_may_yet_answer(job, attempt, now) for attempt in failover.running):
                return Wait(now + POLL)  # One of those could still settle it where it is.
            pinned = None
        lost = self._why_lost(job, session, pinned) if pinned else "is no longer listed"
        if pinned and not lost:
            return pinned
        if session.first_site and session.strict:
            raise Refused(503, f"a strict session cannot move, and its upstream {lost}", 5)
        found = self.search.find(job, now, self._least_shared)
        if isinstance(found, Wait):
            return found
        self.sessions.move(session, Pin(found[0].id, self.env.new_exit()))
        return found[0]

    def _begin(self, job: Job, session: Session, pinned: Upstream, now: float) -> Attempt | Wait:
        """An attempt through the pin, or through a candidate if the pin has failed often enough."""
        failover = session.failover
        counted = [a for a in job.attempts if a.failure and a.failure.kind.retry is not Retry.FREE]
        on_pin = [attempt for attempt in counted if Pin.of(attempt) == session.pin]
        if failure := on_pin and on_pin[-1].failure:
            if _may_move(job, session, pinned, failure, now):
                return self._try_candidate(job, session, pinned, failure, now)
            if len(on_pin) > 1 and failure.kind is not Kind.PROXY_THROTTLED:
                raise Refused(502, "the session's upstream failed twice")
            if now < (again := on_pin[-1].began + (on_pin[-1].elapsed or 0) + RETRY_GAP):
                return Wait(again)
        elif failover.candidate_goes_first and failover.site == job.site.name:
            assert failover.failure
            if _may_move(job, session, pinned, failover.failure, now):
                with suppress(Refused):
                    return self._try_candidate(job, session, pinned, failover.failure, now)
        return self.search.limits.begin_on(job, pinned, session.pin.exit, now)

    def _why_lost(self, job: Job, session: Session, pinned: Upstream) -> str | None:
        """Why the pin is not worth even one try."""
        if pinned.standing is Standing.WITHHELD:
            return f"is {pinned.why_withheld or 'leased'}"
        if not pinned.fits(job.filter):
            return "is in another pool or country"
        if not session.first_site:
            return None
        paused_for = pinned.account and pinned.account.health.reason
        if pinned.standing is Standing.COOLING and paused_for in REJECTED:
            return f"has its account paused ({paused_for})"
        site, blocks = job.site.name, self.search.blocks
        if (site, pinned.id) in session.reported and (block := blocks.get(site, pinned.id)):
            is_blocked = block.health.reason == Kind.TARGET_BLOCKED and block.health.state is State.COOLING
            if is_blocked and (session.strict or not self.search.is_last(job, pinned)):
                return f"is blocked by {site}"
        return "gives wrong pages" if not session.strict and blocks.is_distrusted(site, pinned) else None

    def _try_candidate(
        self, job: Job, session: Session, pinned: Upstream, failure: Failure, now: float
    ) -> Attempt | Wait:
        failover, limits = session.failover, self.search.limits
        failover.candidate_goes_first = False
        candidate = failover.candidate or Pin()
        upstream = self.sessions.upstream_of(candidate)
        is_usable = upstream and upstream.standing is not Standing.WITHHELD
        if upstream and is_usable and (upstream is pinned or limits.admits(job, upstream, now)):
            return limits.begin_on(job, upstream, candidate.exit, now)
        exit = self.env.new_exit()
        if pinned.spec.rotating and not failure.is_upstreams_own:
            failover.candidate = Pin(pinned.id, exit)
            return limits.begin_on(job, pinned, exit, now)
        found = self.search.find(job, now, self._least_shared)
        if isinstance(found, Wait):
            return found
        failover.candidate = Pin(found[0].id, exit)
        return limits.begin(job, *found, exit)

    def _least_shared(self, job: Job, tier: Tier, now: float) -> Choice | None:
        """The upstream with the fewest sessions, so that sessions get addresses of their own."""
        average = self.sessions.pinned // len(self.pool.upstreams)
        avoid = job.session.avoid if job.session else ()
        is_retry, lately = bool(job.attempts), job.began - JUST_NOW
        rings = tier.rings[: Standing.BLOCKED]
        best, best_rank = None, _Rank(inf, False, False, 0)
        for upstream in (upstream for ring in rings for upstream in ring.walk(WINDOW + len(avoid))):
            sharing = self.sessions.on[upstream.id]
            rank = _Rank(
                left=avoid.index(upstream.id) + 1 if upstream.id in avoid else 0,
                in_doubt=upstream.is_in_doubt or upstream in job.site.failing,
                risky_retry=is_retry and upstream.score.worked_at < lately,
                sessions=0 if CROWDED <= sharing <= average else sharing,
            )
            if rank < best_rank and self.search.limits.admits(job, upstream, now):
                best, best_rank = upstream, rank
                if not any(rank):
                    break
        return (best, Role.ORDINARY) if best else self.strategies.choose(job, tier, now)


def _may_move(job: Job, session: Session, pinned: Upstream, failure: Failure, now: float) -> bool:
    strikes = session.failover.strikes
    if session.strict or strikes < 2 or failure.kind is Kind.PROXY_THROTTLED:
        return False
    if failure.is_upstreams_own:
        return True
    if job.site.seems_down(now):
        return False
    if job.site.name == session.first_site:
        return True
    if pinned.score.worked_at >= job.began:
        return False
    if pinned.health.state is not State.ELIGIBLE:
        return True
    # This may be a third party's site, which is no reason to change a logged-in address. That is likelier
    # if the session has never reached it, and if the upstream is well enough to refuse it.
    is_unknown = job.site.name not in session.reached
    is_refusal = failure.kind in (Kind.TUNNEL_REFUSED, Kind.TARGET_TLS)
    if is_unknown and is_refusal:
        return False
    return strikes >= MANY_STRIKES if is_unknown or is_refusal else True


def _did_better(attempt: Attempt, failover: Failover) -> bool:
    """The same error, or an answer nearly as late as the pin's timeout, shows nothing against the pin."""
    assert failover.failure
    is_same_error = attempt.failure and attempt.failure.status == failover.failure.status
    return not is_same_error and 2 * attempt.took < failover.waited


def _predates_recovery(job: Job, failover: Failover) -> bool:
    """Whether the pin's failures may be those of an outage of the site, which has since ended."""
    assert failover.failure
    return not failover.failure.is_upstreams_own and failover.struck_at <= job.site.recovered_at


def _may_yet_answer(job: Job, attempt: Attempt, now: float) -> bool:
    """An open tunnel that has been quiet for a while is one that a browser is keeping for later."""
    wait = PROBE_WAIT if attempt.stage is Stage.TUNNEL else job.budget.connect
    return attempt.elapsed is None and now < attempt.stage_began + wait
