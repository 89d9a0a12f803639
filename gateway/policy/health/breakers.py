"""The one circuit breaker, which upstreams, accounts and blocks share.

eligible  --failure-->   cooling
cooling   --its time-->  probe
probe     --failure-->   cooling, for twice as long
any       --success-->   eligible

An attempt that began before the breaker's last change shows nothing about it, and moves it nowhere.
"""

import heapq
from abc import ABC, abstractmethod
from itertools import count
from math import inf
from typing import NamedTuple

from gateway.policy.model.breaker import HEALTHY, OUT_OF_SERVICE, Breaker, Health, State
from gateway.policy.model.environment import Environment
from gateway.policy.model.failures import Failure, Kind

JITTER = 0.1  # Those that failed together should not come back together.


class Backoff(NamedTuple):
    first: float
    longest: float
    longest_requested: float = 0.0  # `Retry-After` is obeyed up to this, if at all.

    def wait(self, level: int) -> float:
        return min(self.longest, self.first * 2.0 ** min(level, 40))


class Breakers[Subject: Breaker](ABC):
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._timers: list[tuple[float, int, Subject]] = []
        self._order = count()
        self.next_at = inf  # No cooldown ends before this.

    @abstractmethod
    def _backoff(self, reason: str | None) -> Backoff: ...

    @abstractmethod
    def _changed(self, breaker: Subject, old: Health, announce: bool) -> None: ...

    def trip(self, breaker: Subject, failure: Failure, began: float) -> bool:
        """Start a cooldown for the failure of an attempt that began then. False if none is started."""
        if breaker.health.state in OUT_OF_SERVICE or began < breaker.health.since:
            return False
        self.set(breaker, self._after(breaker, failure))
        return True

    def succeed(self, breaker: Subject, began: float, new: Health = HEALTHY) -> bool:
        """End a cooldown for the success of an attempt that began then. False if that is too long ago."""
        if began < breaker.health.since:
            return False
        self.set(breaker, new)
        return True

    def advance(self, now: float) -> None:
        """Move to `probe` those whose cooldown has ended."""
        while self._timers and self._timers[0][0] <= now:
            until, _, breaker = heapq.heappop(self._timers)
            if breaker.health.until == until:
                self.set(breaker, breaker.health._replace(state=State.PROBE, since=now, until=None))
        self.next_at = self._timers[0][0] if self._timers else inf

    def set(self, breaker: Subject, new: Health, *, announce: bool = True) -> None:
        """What the store has loaded is not announced, or it would be written back."""
        old, breaker.health = breaker.health, new
        if new.until is not None:
            heapq.heappush(self._timers, (new.until, next(self._order), breaker))
            self.next_at = self._timers[0][0]
        self._changed(breaker, old, announce)

    def _after(self, breaker: Subject, failure: Failure) -> Health:
        old, now, backoff = breaker.health, self._env.clock(), self._backoff(failure.kind)
        cause = failure.kind, failure.stage, failure.detail
        if failure.kind is Kind.PROXY_THROTTLED:  # A vendor that says "too fast" is asked again soon.
            wait = min(failure.retry_after or 1, self._env.rules.cooldown.base)
            return Health(State.COOLING, *cause, now, now + wait)
        level, at_max = (old.level, old.failed_at_max) if self._backoff(old.reason) == backoff else (0, 0)
        if level and backoff.wait(level - 1) == backoff.longest:
            at_max += 1
        wait, requested = backoff.wait(level) * (1 - JITTER * self._env.random.random()), False
        if failure.retry_after is not None and backoff.longest_requested:
            wait, requested = min(failure.retry_after, backoff.longest_requested), True
        return Health(State.COOLING, *cause, now, now + wait, level + 1, at_max, requested)
