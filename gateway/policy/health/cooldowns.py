"""How long an upstream cools, everywhere or on one site. `attribution.py` has the causes.

The settings are those of `cooldown`. Each failed probe doubles the wait, and up to a tenth is taken off.

reason                      first wait                           longest wait
proxy_throttled             1 s, or `Retry-After` up to `base`   the same
proxy_auth, proxy_quota     `max`; 1 s for a lone endpoint       `max`
proxy_auth, for a country   `base`; 1 s for a lone endpoint      `max`
bad_results, wrong_answer   six times `base`                     `max`
target_blocked              `site_base`, or `Retry-After`        `site_max`
any other                   `base`                               `max`
a whole account's pause     2 s                                  `max`

After `disable_after` failed probes at `max` an upstream is disabled, and probed every `health.interval`.
"""

from collections.abc import Iterable

from gateway.policy.health.breakers import Backoff, Breakers
from gateway.policy.health.scores import Scores
from gateway.policy.model.breaker import Health, State, disabled_since
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import Transition
from gateway.policy.model.failures import DISTRUSTED, REJECTED, Failure, Kind
from gateway.policy.model.rules import Cooldown
from gateway.policy.model.upstream import Upstream
from gateway.policy.pool.upstreams import Pool

STRAY_REJECTION = 1.0
FIRST_PAUSE = 2.0  # of an account


def backoff_everywhere(reason: str | None, cooldown: Cooldown) -> Backoff:
    return Backoff(cooldown.max if reason in REJECTED else _first_wait(reason, cooldown), cooldown.max)


def backoff_on_site(reason: str | None, cooldown: Cooldown) -> Backoff:
    if reason == Kind.TARGET_BLOCKED:
        return Backoff(cooldown.site_base, cooldown.site_max, cooldown.site_max)
    return Backoff(_first_wait(reason, cooldown), cooldown.max, cooldown.site_max)


def _first_wait(reason: str | None, cooldown: Cooldown) -> float:
    """The probe of a distrusted upstream may give a client a wrong page, so it comes later."""
    return 6 * cooldown.base if reason in DISTRUSTED else cooldown.base


class Cooldowns(Breakers[Upstream]):
    def __init__(self, env: Environment, pool: Pool, scores: Scores) -> None:
        super().__init__(env)
        self._pool, self._scores = pool, scores
        self._throttled: dict[Upstream, float] = {}

    def throttled(self, now: float) -> Iterable[Upstream]:
        """Those that are cooling so briefly that they are worth waiting for, or were a moment ago."""
        self._throttled = {upstream: until for upstream, until in self._throttled.items() if now < until + 2}
        return self._throttled

    def recover(self, upstream: Upstream, began: float, why: str) -> None:
        health = upstream.health
        if health.state is not State.ELIGIBLE and not health.disabled_by_operator:
            self.succeed(upstream, began, Health(detail=why, since=self._env.clock()))

    def disable(self, upstream: Upstream) -> None:
        if not upstream.health.disabled_by_operator:
            self.set(upstream, disabled_since(self._env.clock()))

    def enable(self, upstream: Upstream) -> None:
        if upstream.health.state is not State.ELIGIBLE:
            self.set(upstream, Health(detail="enabled by an operator", since=self._env.clock()))

    def _backoff(self, reason: str | None) -> Backoff:
        return backoff_everywhere(reason, self._env.rules.cooldown)

    def _after(self, upstream: Upstream, failure: Failure) -> Health:
        new, rules = super()._after(upstream, failure), self._env.rules
        is_first_rejection = failure.kind in REJECTED and upstream.health.reason not in REJECTED
        if is_first_rejection and upstream.is_lone:  # Vendors send stray ones, and nothing else can serve.
            return new._replace(until=new.since + min(STRAY_REJECTION, rules.cooldown.max), level=0)
        if new.failed_at_max >= rules.cooldown.disable_after:
            return new._replace(state=State.DISABLED, until=new.since + rules.health.interval)
        return new

    def _changed(self, upstream: Upstream, old: Health, announce: bool) -> None:
        if upstream.health.state is State.ELIGIBLE:
            self._scores.reset(upstream)
        elif upstream.health.until and not upstream.health.level:  # Only the brief cooldowns have no level.
            self._throttled[upstream] = upstream.health.until
        self._pool.changed(upstream)
        if announce and upstream.listed:
            self._env.emit(Transition(upstream.id, upstream.spec.address, old, upstream.health))
