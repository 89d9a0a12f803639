"""The state of a circuit breaker. Upstreams, accounts and blocks have one; `health/breakers.py` moves it."""

from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import NamedTuple, Protocol

OPERATOR = "operator"
MAX_BLOCKS = 100_000


class State(StrEnum):
    ELIGIBLE = "eligible"
    COOLING = "cooling"
    PROBE = "probe"
    DISABLED = "disabled"


OUT_OF_SERVICE = State.COOLING, State.DISABLED


class Health(NamedTuple):
    state: State = State.ELIGIBLE
    reason: str | None = None  # the kind of the failure that started the cooldown, or `OPERATOR`
    stage: str | None = None
    detail: str | None = None
    since: float = -inf
    until: float | None = None
    level: int = 0  # cooldowns in a row
    failed_at_max: int = 0  # probes in a row that failed after the longest cooldown
    requested: bool = False  # `Retry-After` named the wait, so not even the last resort goes against it.

    @property
    def disabled_by_operator(self) -> bool:
        return self.reason == OPERATOR


HEALTHY = Health()


def disabled_since(moment: float) -> Health:
    return Health(State.DISABLED, OPERATOR, None, "disabled by an operator", moment)


class Probe(Protocol):
    began: float


@dataclass(slots=True, eq=False, kw_only=True)
class Breaker:
    health: Health = HEALTHY
    probe: Probe | None = None  # the attempt whose result is awaited
    tried_at: float = -inf

    @property
    def used_at(self) -> float:
        return max(self.tried_at, self.health.since)


@dataclass(slots=True, eq=False)
class Block(Breaker):
    site: str
    upstream: str

    @property
    def holds(self) -> bool:
        return self.probe is not None or self.health.state is State.COOLING
