"""One upstream at run time: its health, its rank and its load."""

from enum import IntEnum
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from gateway.policy.accounts import Account
from gateway.policy.health import UNTOUCHED, Health
from gateway.policy.spec import Spec
from gateway.policy.spending import Meter

if TYPE_CHECKING:
    from gateway.policy.jobs import Attempt

POOR = 3.0  # a `cost` over this is passed over while better ones are free
_NOISE = 0.01  # seconds: differences much below this are not worth choosing by


class Shelf(IntEnum):
    """Where the picker finds an upstream, in the order in which it looks."""

    READY = 0  # eligible; under `adaptive`, also proven
    RETURNING = 1  # in probe, and has worked before
    SCREENED = 2  # new, and took a connection
    NEW = 3
    DOUBTFUL = 4  # has never worked, and has given cause for doubt
    RESTING = 5  # cooling, or its account is paused: for the last resort only


class Record(NamedTuple):
    """What is kept of an upstream's work across reloads and restarts."""

    proven: bool = False
    latency: float | None = None
    exit_ip: str | None = None
    successes: int = 0
    failures: int = 0
    bytes: int = 0


class Upstream:
    __slots__ = (
        "account", "active", "body_strikes", "bytes", "checked_at", "exit_ip", "failures", "health", "id",
        "latency", "meter", "misses", "overdue", "pace", "passed_over", "picked", "placeholders", "proven",
        "screened", "shelf", "spec", "strikes", "successes", "trial", "tried_at", "trouble", "worked_at",
    )  # fmt: skip

    def __init__(self, id: str, spec: Spec, meter: Meter) -> None:
        self.id = id
        self.spec = spec
        self.meter = meter
        self.placeholders = spec.placeholders
        self.account: Account | None = None
        self.health: Health = UNTOUCHED
        self.shelf: Shelf | None = None
        self.proven = False  # a target has answered through it, with something other than an error
        self.screened: bool | None = None
        self.misses = 0  # attempts that reached it and did not prove it
        self.strikes = self.body_strikes = 0  # witnessed failures in a row
        self.trial: Attempt | None = None  # the one attempt allowed while it is in doubt
        self.active = 0
        self.overdue = 0  # attempts that were overtaken and are still waiting
        self.pace = 1.0  # its times, over the usual ones for the same sites
        self.trouble = 0.0  # 0 to 1: how much it has failed of late
        self.passed_over = 0  # turns that it has lost to better ones since
        self.picked = 0  # the pool's count of attempts when it was last picked
        self.tried_at = self.worked_at = self.checked_at = -inf
        self.latency: float | None = None
        self.exit_ip: str | None = None
        self.successes = self.failures = self.bytes = 0

    @property
    def cost(self) -> float:
        """About 1 for an ordinary upstream; more when slow or unreliable."""
        return self.pace * (1 + 8 * (self.trouble + self.overdue))

    def timed(self, seconds: float, usual: float) -> None:
        ratio = (seconds + _NOISE) / (usual + _NOISE)
        if self.latency is None:
            self.pace, self.latency = ratio, seconds
        else:
            self.pace *= (ratio / self.pace) ** 0.25  # geometric, so that one slow page counts for little
            self.latency += (seconds - self.latency) * 0.25

    def stumbled(self) -> None:
        self.trouble += (1 - self.trouble) * 0.3

    @property
    def record(self) -> Record:
        return Record(self.proven, self.latency, self.exit_ip, self.successes, self.failures, self.bytes)

    @record.setter
    def record(self, record: Record) -> None:
        self.proven, self.latency, self.exit_ip, self.successes, self.failures, self.bytes = record

    def fits(self, pool: str | None, country: str | None) -> bool:
        spec = self.spec
        return (pool is None or pool == spec.pool) and (
            country is None or country == spec.country or "country" in self.placeholders
        )
