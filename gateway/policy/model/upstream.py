"""An upstream at run time, with its account and its pool's meter."""

from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf
from typing import NamedTuple

from gateway.policy.model.breaker import HEALTHY, Block, Breaker, Health, State
from gateway.policy.model.options import Filter
from gateway.policy.model.results import Trust
from gateway.policy.model.spec import Spec

POOR = 3.0  # An upstream that costs more than this is passed over while better ones are free.
LONG_LIST = 200  # A longer list of upstreams with no login is taken for a public one.
KEEP_UNLISTED, MAX_UNLISTED = 7 * 86400.0, 200_000  # for the snapshots of upstreams that have left the list
AT_LIMIT = "at the daily limit"


class Cause(NamedTuple):
    """Why an upstream was not used, for a client that has been refused."""

    state: str
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.state} ({self.reason})" if self.reason else self.state


class Standing(IntEnum):
    """The groups that a pick looks through, in order. Those before `BLOCKED` are in service."""

    READY = 0  # eligible, and under `adaptive` also proven
    PROBE = 1  # due a probe, and has worked before
    SCREENED = 2  # new, and has accepted a connection
    NEW = 3
    SUSPECT = 4  # has been tried, and has never worked
    BLOCKED = 5  # for the last resort only; found only in one site's own index
    COOLING = 6  # for the last resort only
    WITHHELD = 7  # disabled by an operator, leased, at its daily limit, or no longer listed


@dataclass(slots=True)
class Score:
    """How well an upstream has worked. Only `health/scores.py` writes it."""

    proven: bool = False  # A target has answered through it with something other than an error.
    screened: bool | None = None
    misses: int = 0  # attempts that reached it and did not prove it
    error_rate: float = 0.0  # a moving average, from 0 to 1
    slowness: float = 1.0  # its times, over the median ones for the same sites
    latency: float | None = None
    quickest: float = inf  # of its openings and answers
    strikes: int = 0  # witnessed failures in a row
    worked_at: float = -inf
    silent_since: float = -inf  # the first timeout after `worked_at` whose client had left
    checked_at: float = -inf
    successes: int = 0
    failures: int = 0


@dataclass(slots=True, eq=False)
class Load:
    """The use of an upstream, in all or on one paced site. Only `balancer/limits.py` writes it."""

    active: int = 0
    idle: int = 0  # connections that are kept for later. `upstream/idle.py` counts these.
    late: int = 0  # the active attempts that are late
    picked: int = 0  # the gateway's count of attempts when it was last picked
    next_at: float = -inf


@dataclass(slots=True, eq=False, weakref_slot=True)
class Vendor(Load):
    """The upstreams of one account, or of one host if they have no login. `balancer/caps.py` writes these."""

    cap: float = inf  # on connections, as learned from refusals
    most_accepted: int = 0  # the most connections that it has been seen to have open at once
    refused_by: tuple[str, ...] = ()  # the upstreams that have refused since one last accepted
    refused_at: float = -inf  # It is forgotten along with the cap.
    refusals: float = 0.0  # of any kind, lately. Each acceptance wears a little off.
    full_until: float = -inf  # It may be at a cap that is not known, so nothing is opened ahead until then.
    pause: float = 0.0  # the length of the last such time
    ahead_at: float = -inf  # when something was last opened ahead. `balancer/standby.py` writes it.
    raise_at: float = inf
    step: int = 1

    @property
    def has_throttled(self) -> bool:
        """It has throttled lately, so no connection is kept that no client needs."""
        return self.refused_at > -inf


@dataclass(slots=True)
class Meter:
    """One pool's bytes and their cost. Only `pool/spending.py` writes it."""

    name: str
    upstreams: int = 0  # `pool/upstreams.py` keeps this count.
    price: float = 0.0  # per byte
    limit: float = inf
    at_limit: bool = False
    total: int = 0  # since this process started
    cost: float = 0.0  # of those bytes, each at the price of its time
    today: int = 0  # since 00:00 UTC, on every gateway that shares the state

    @property
    def priced(self) -> bool:
        return self.price > 0 or self.limit < inf


@dataclass(slots=True, eq=False, weakref_slot=True)
class Account(Breaker):
    key: str
    members: list[Upstream] = field(default_factory=list)
    working: Upstream | None = None  # the member that last accepted the credentials
    rejected: tuple[Upstream, ...] = ()  # the members that have rejected them since
    country: str | None = None  # the one that all of those logins asked for, if they did
    next_up: Upstream | None = None  # the member that the next request is to test the credentials on
    logins: deque[float] | None = None  # when each login began that may yet be rejected
    timeouts: int = 0  # since the last rejection

    @property
    def paused(self) -> bool:
        return self.health.state is not State.ELIGIBLE


@dataclass(slots=True, eq=False)
class Upstream(Breaker):
    id: str
    spec: Spec
    placeholders: frozenset[str]
    meter: Meter
    vendor: Vendor
    account: Account | None
    score: Score = field(default_factory=Score)
    bytes: int = 0
    load: Load = field(default_factory=Load)
    trust: Trust = field(default_factory=Trust)
    standing: Standing = Standing.WITHHELD
    listed: bool = True
    exit_ip: str | None = None

    @property
    def cost(self) -> float:
        """About 1 for an ordinary upstream, and more for a slow or unreliable one.

        A broken upstream is usually the quickest, so speed earns nothing while there is any doubt.
        """
        score = self.score
        slowness = score.slowness
        if slowness < 1 and (self.trust.suspicion or score.error_rate > 0.1):
            slowness = 1.0
        return slowness * (1 + 8 * (score.error_rate + self.load.late))

    @property
    def is_in_doubt(self) -> bool:
        """Whether a session or a lease, which will stay with it, should rather take another."""
        return self.cost > POOR or self.trust.suspicion > 0 or self.health.state is not State.ELIGIBLE

    @property
    def is_lone(self) -> bool:
        """The only upstream of a pool is usually a vendor's endpoint, whether or not it is marked so."""
        return self.meter.upstreams == 1

    @property
    def may_rotate(self) -> bool:
        """Whether a new connection may leave from another address."""
        return self.spec.rotating or self.is_lone

    @property
    def changes_exit(self) -> bool:
        """Whether a job with no session needs a connection of its own, to get an address of its own."""
        return self.spec.rotating or self.meter.upstreams == 1 or bool(self.placeholders)

    @property
    def is_limited(self) -> bool:
        """Whether a connection that no client needs could keep out one that a client does."""
        return self.vendor.has_throttled or self.spec.max_connections is not None

    @property
    def may_keep_idle(self) -> bool:
        """Idle connections give way under a known limit. A vendor that throttles may have an unknown one."""
        return not self.vendor.has_throttled or self.vendor.cap < inf

    @property
    def why_withheld(self) -> str | None:
        """Why nothing at all may use it, not even its lease or the last resort."""
        if not self.listed:
            return "no longer listed"
        if self.health.disabled_by_operator:
            return "disabled"
        return AT_LIMIT if self.meter.at_limit else None

    @property
    def is_paused(self) -> bool:
        return self.account is not None and self.account.paused

    @property
    def awaits_probe(self) -> bool:
        """Whether it takes only one attempt at a time."""
        return self.health.state is not State.ELIGIBLE or self.is_paused

    def why_unused(self, block: Block | None) -> Cause:
        state = self.health.state
        if self.standing is Standing.WITHHELD:
            return Cause(self.why_withheld or "leased")
        if self.account and self.is_paused:
            return Cause("in a paused account", self.account.health.reason)
        if state is not State.ELIGIBLE:
            return Cause("on probe" if state is State.PROBE else state, self.health.reason)
        return Cause(f"cooling on {block.site}", block.health.reason) if block else Cause("already tried")

    def fits(self, filter: Filter) -> bool:
        in_country = filter.country in (None, self.spec.country) or "country" in self.placeholders
        return in_country and filter.pool in (None, self.spec.pool)


class Snapshot(NamedTuple):
    """What is kept of an upstream across reloads and restarts."""

    endpoint_id: str = ""
    health: Health = HEALTHY
    proven: bool = False
    latency: float | None = None
    exit_ip: str | None = None
    successes: int = 0
    failures: int = 0
    bytes: int = 0
    unlisted_at: float = 0.0  # It is not stored.
