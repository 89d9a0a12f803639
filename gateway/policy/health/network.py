"""Telling an outage of our own network from the failure of some upstreams.

A few failed connects in a row call for a sweep, which is a bare connect to each of many upstreams. If one
gets through, the failures were theirs. If none does, it is an outage, and requests fail fast until
something connects. That undoes the cooldowns. If something connects before the sweep has begun, the
outage may have been a short one, so those that failed are dialled once more.
"""

from collections.abc import Iterable
from math import inf

from gateway.policy.health.cooldowns import Cooldowns
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import Notice
from gateway.policy.model.failures import UNREACHABLE, Blame, Failure
from gateway.policy.model.upstream import Upstream
from gateway.policy.pool.upstreams import Pool

FAILED_CONNECTS = 3  # in a row, to different upstreams, call for a sweep
MAX_NOTED = 128


class Network:
    def __init__(self, env: Environment, pool: Pool, cooldowns: Cooldowns) -> None:
        self._env, self._pool, self._cooldowns = env, pool, cooldowns
        self.outage: str | None = None  # what to tell the operator
        self._failing: set[Upstream] = set()  # since anything last connected
        self._to_redial: set[Upstream] = set()
        self._connected_at = -inf

    def unreachable(self, upstream: Upstream) -> None:
        if len(self._failing) < MAX_NOTED:
            self._failing.add(upstream)

    def connected(self, now: float) -> None:
        if self.outage:
            self.outage = None
            self._undo_cooldowns(self._pool.upstreams.values(), self._connected_at)
            self._env.emit(Notice("upstreams can be reached again: their charges are undone", warning=False))
        elif self._failing and self.is_failing():
            self._to_redial = set(self._failing)
        self._failing.clear()
        self._connected_at = now

    def to_sweep(self) -> list[Upstream]:
        if self.is_failing():
            return [u for u in self._pool.upstreams.values() if not u.health.disabled_by_operator]
        return [upstream for upstream in self._to_redial if upstream.health.reason in UNREACHABLE]

    def swept(
        self, failures: dict[Upstream, Failure | None], began: float, *, of_whole_pool: bool
    ) -> dict[Upstream, Failure | None]:
        """Returns the results that count."""
        if any(failure and failure.blame is Blame.NOBODY for failure in failures.values()):
            return {}  # We ran out of descriptors, so the sweep shows nothing.
        if reached := [upstream for upstream, failure in failures.items() if failure is None]:
            self._undo_cooldowns(reached, min(self._connected_at, began - 1))
            self.connected(self._env.clock())
        elif of_whole_pool and self._connected_at < began:
            hosts = {upstream.spec.host for upstream in failures}
            either = f"either {min(hosts)} or " if len(hosts) == 1 else ""
            self.outage = f"local outage: no upstream can be reached, so {either}our own network is down"
            self._env.emit(Notice(self.outage))
        self._to_redial = set()
        return failures

    def is_failing(self) -> bool:
        """Never in a pool of one, which the last resort looks after."""
        return len(self._failing) >= max(2, min(FAILED_CONNECTS, len(self._pool.upstreams)))

    def _undo_cooldowns(self, upstreams: Iterable[Upstream], since: float) -> None:
        """For connects that failed after that time, or that were under way at it."""
        since -= self._env.rules.budget.connect
        for upstream in upstreams:
            if upstream.health.reason in UNREACHABLE and upstream.health.since >= since:
                self._cooldowns.recover(upstream, inf, "the network is back")
