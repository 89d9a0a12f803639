"""The settings that decisions depend on, with their defaults. Times are in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Strategy = Literal["adaptive", "round_robin", "random", "least_connections"]
Rotate = Literal["auto", "request", "connection"]
Intercept = bool | Literal["force"]  # "force" opens even a browser whose hello cannot be reproduced.


@dataclass(frozen=True, slots=True)
class Budget:
    attempts: int = 5
    deadline: float = 25.0  # under the 30 s that Chromium gives a tunnel, so that our error is the one seen
    connect: float = 5.0
    response: float = 20.0
    stall: float = 30.0
    idle: float = 600.0
    total: float | None = None


@dataclass(frozen=True, slots=True)
class Cooldown:
    after: int = 3
    base: float = 10.0
    max: float = 300.0
    disable_after: int = 5
    site_base: float = 300.0
    site_max: float = 3600.0


@dataclass(frozen=True, slots=True)
class Checks:
    url: str | None = None
    interval: float = 1800.0


@dataclass(frozen=True, slots=True)
class PoolRule:
    price_per_gb: float = 0.0
    daily_limit_gb: float | None = None


@dataclass(frozen=True, slots=True)
class SiteRule:
    pool: str | None = None
    min_interval: float = 0.0
    max_connections: int | None = None
    block_statuses: frozenset[int] = frozenset()
    pace_statuses: frozenset[int] = frozenset()  # besides 429
    block_body: tuple[str, ...] = ()
    retry_blocked: bool = False
    intercept: Intercept = False
    rotate: Rotate = "auto"

    @property
    def has_limits(self) -> bool:
        return bool(self.min_interval or self.max_connections)

    def means_slower(self, status: int | None) -> bool:
        return (status == 429 or status in self.pace_statuses) and status not in self.block_statuses


NO_RULE = SiteRule()


@dataclass(frozen=True, slots=True)
class Rules:
    strategy: Strategy = "adaptive"
    standby: bool = True
    budget: Budget = Budget()
    cooldown: Cooldown = Cooldown()
    health: Checks = Checks()
    pools: Mapping[str, PoolRule] = field(default_factory=dict)
    sites: Mapping[str, SiteRule] = field(default_factory=dict)  # by lower-case ASCII host name
    other_sites: SiteRule = NO_RULE  # for every site that has no entry
