"""One plain request or one tunnel, and the site that it goes to."""

from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple

from gateway.policy.model.attempt import EARLIEST_HEDGE, Attempt, Caller
from gateway.policy.model.baseline import Baseline
from gateway.policy.model.estimates import Median, TokenBucket
from gateway.policy.model.failures import TIMEOUTS, Failure, Kind, Refused, Retry, Stage
from gateway.policy.model.options import EVERYTHING, NO_OPTIONS, Filter, Options
from gateway.policy.model.pace import Pace
from gateway.policy.model.results import Outcome
from gateway.policy.model.rules import NO_RULE, Budget, SiteRule
from gateway.policy.model.session import Lease, Login, Session
from gateway.policy.model.upstream import Upstream

DOWN_GAP = 10.0  # between sessions' candidates, while a site fails through several upstreams


class Wait(NamedTuple):
    """Something is only busy. Pick again when woken, or at this time."""

    until: float


class Claim(NamedTuple):
    """The shared store must agree to this session's pin before it is used."""

    session: Session


@dataclass(slots=True, eq=False)
class Site:
    name: str
    rule: SiteRule = NO_RULE
    medians: dict[Stage, Median] = field(default_factory=dict)
    hedges: TokenBucket = field(default_factory=partial(TokenBucket, burst=4, per_job=0.02, per_second=0.05))
    last_answer: Attempt | None = None
    failing: tuple[Upstream, ...] = ()  # those that have failed here since its last answer
    recovered_at: float = -inf  # the end of its last outage
    candidate_failed_at: float = -inf  # when a session last failed here through another upstream too
    pace: Pace = field(default_factory=Pace)
    baseline: Baseline = field(default_factory=Baseline)
    requests: int = 0
    failures: int = 0
    blocks: int = 0
    bytes: int = 0
    cost: float = 0.0

    def seems_down(self, now: float) -> bool:
        """Several sessions can have broken upstreams at once, but in an outage their candidates fail too."""
        return len(self.failing) > 2 and now < self.candidate_failed_at + DOWN_GAP

    @property
    def usual_wait(self) -> float:
        """For the first bytes of an answer. It is 0 until there has been one."""
        of_tunnels, of_requests = self.medians.get(Stage.TUNNEL), self.medians.get(Stage.RESPONSE)
        median = (of_requests or of_tunnels) if self.rule.intercept else (of_tunnels or of_requests)
        return median.value if median else 0.0

    @property
    def long_wait(self) -> float:
        return max(2, 4 * self.usual_wait)

    @property
    def late_after(self) -> float:
        return max(EARLIEST_HEDGE, 4 * self.usual_wait)

    @property
    def slow_after(self) -> float:
        """An answer that is still arriving this long after it began is judged as it stands."""
        return max(1.5, 10 * self.usual_wait)


@dataclass(slots=True, eq=False)
class Job:
    method: str
    host: str
    port: int
    site: Site
    budget: Budget
    began: float
    deadline: float
    ends_at: float  # when the optional `total` cuts it off
    options: Options = NO_OPTIONS
    repeatable: bool = True
    filter: Filter = EVERYTHING
    id: str = ""  # It stays empty for a job of the gateway's own.
    url: int = 0  # a hash of a request's URL. A tunnel has none.
    server_name: str | None = None  # for our own TLS to the target, if there is any
    unopened: str | None = None  # why a tunnel was passed through, though its site is opened
    login: Login | None = None
    session: Session | None = None
    lease: Lease | None = None
    client: Caller | None = None  # until the job is over
    queued: bool = False
    half_closed: bool = False  # Its client has been shown to be waiting, though it has closed its side.
    slow_fetches: int = 0  # requests that were sent, and that timed out
    attempts: list[Attempt] = field(default_factory=list)
    spent: int = 0  # attempts that count against the budget
    tried: tuple[Upstream, ...] = ()
    not_before: float = -inf  # It backs off when it is told again and again to slow down.
    busy_until: float = inf  # when an upstream that the last pick found busy may be free
    pending: tuple[Attempt, ...] = ()  # failed attempts that wait for a witness
    witness: Attempt | None = None
    carrier: Attempt | None = None  # the attempt that the client was given
    over: bool = False
    outcome: Outcome | None = None
    fault: Failure | None = None  # how its result was worse than its upstream's peers'
    status: int | None = None
    error: str | None = None
    latency: float | None = None
    bytes: int = 0

    @property
    def judged_after(self) -> float:
        """A session's open tunnel gets longer, since two slow pages are no reason to change its address."""
        return max(10, self.site.slow_after) if self.session else self.site.slow_after

    @property
    def has_attempts_left(self) -> bool:
        return self.spent < self.budget.attempts

    def add(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self.tried += (attempt.upstream,)
        self.spent += 1

    def fail(self, attempt: Attempt, failure: Failure, now: float) -> None:
        attempt.failure, attempt.elapsed = failure, now - attempt.began
        if failure.timed_out and attempt.sent:
            self.slow_fetches += 1
            attempt.left = self.client is not None and self.client.eof
        if failure.kind.retry in (Retry.ANY, Retry.FREE) or attempt.is_refunded:
            self.allow_again(attempt.upstream)
        if failure.kind.retry is Retry.FREE or attempt.is_refunded:
            self.spent -= 1

    def allow_again(self, upstream: Upstream) -> None:
        self.tried = tuple(other for other in self.tried if other is not upstream)

    def is_abandoned(self, now: float) -> bool:
        """A close looks like a half-close, so it counts only once the job has queued or is a second old."""
        has_closed = self.client is not None and self.client.eof and not self.half_closed
        return has_closed and (self.queued or now > self.began + 1)

    def wait_for_site(self, now: float) -> Wait:
        if self.not_before >= self.deadline:
            raise Refused(503, f"{self.site.name} has asked for a pause", self.not_before - now)
        return Wait(self.not_before)

    def wait_until(self, moment: float) -> None:
        self.busy_until = min(self.busy_until, moment)

    @property
    def may_repeat(self) -> bool:
        return self.repeatable or not any(attempt.sent for attempt in self.attempts)

    @property
    def waits_for_pause(self) -> bool:
        """Whether it sits out a `Retry-After` that holds every exit."""
        return bool(self.url and self.site.pace.gap and self.site.rule.retry_blocked)

    @property
    def may_log_in(self) -> bool:
        """Whether its answer may start a login, which must then be able to keep the exit."""
        is_free = not (self.session or self.lease) and self.site.rule.rotate == "auto"
        return self.method == "POST" and self.server_name is not None and is_free

    def out_of_turns(self) -> Refused:
        why = (
            f"{self.site.name} was refusing requests as too quick"
            if self.site.pace.gap
            else "every upstream was busy"
        )
        return Refused(504, f"the deadline passed while {why}")

    def stop_clock(self, seconds: float) -> None:
        """Time spent waiting for the client does not count against the deadline."""
        self.deadline += seconds

    def timeout(self, attempt: Attempt, now: float) -> Failure:
        """An attempt that the deadline left little time is not the upstream's fault."""
        waited = now - attempt.began
        if self.id and now >= min(self.deadline, self.ends_at) and waited < self.budget.deadline / 2:
            return Failure(Kind.DEADLINE, attempt.stage, f"cut short by the deadline after {waited:.1f}s")
        detail = f"TimeoutError: no answer in {waited:.1f}s"
        return Failure(TIMEOUTS[attempt.stage], attempt.stage, detail, timed_out=True)
