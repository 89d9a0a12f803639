"""One try at a job through one upstream."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from gateway.policy.model.breaker import Breaker
from gateway.policy.model.failures import Failure, Stage
from gateway.policy.model.pace import ExitPace
from gateway.policy.model.spec import Credentials
from gateway.policy.model.upstream import Load, Upstream

EARLIEST_HEDGE = 0.1  # Any sooner, a pause of our own process would look like a slow upstream.


class Caller(Protocol):
    """A client's connection."""

    @property
    def eof(self) -> bool: ...


class Role(Enum):
    ORDINARY = auto()
    EXPLORATION = auto()  # through an upstream that is not known to work, while others are
    STANDBY = auto()  # opened ahead of demand


@dataclass(slots=True, eq=False)
class Attempt:
    upstream: Upstream
    began: float
    stage_began: float
    role: Role = Role.ORDINARY
    exit: str = ""  # These digits fill `{session}`, and so choose a rotating upstream's exit.
    loads: tuple[Load, ...] = ()  # the limits that it counts against, until its connection is let go
    vendor_load: int = 0  # the connections that its vendor had when it began, its own among them
    credentials: Credentials | None = None
    stage: Stage = Stage.CONNECT
    is_refunded: bool = False  # It does not count against the budget, whatever its failure.
    is_reused: bool = False  # Its connection has carried a request before.
    is_warm: bool = False  # Its connection to the upstream was opened ahead.
    hedge: bool = False
    late: bool = False  # A hedge has overtaken it, or its page is overdue.
    left: bool = False  # It timed out after its client had closed.
    is_compared: bool = False  # Its result has been compared with its peers', which is done once.
    sent: bool = False  # Bytes that may have had an effect have left.
    paced: ExitPace | None = None  # It is None for a tunnel, and where each request has another address.
    gap: float = 0.0  # of the site's pace, when it began
    sent_at: float = 0.0  # of a request
    probes: tuple[Breaker, ...] = ()  # the breakers that wait for its result
    failure: Failure | None = None
    elapsed: float | None = None  # None until it has a result
    open_time: float = 0.0  # how long its tunnel took to open, if that was from cold
    answer_time: float = 0.0  # how long the target seemed to take
    took: float = 0.0  # its longest wait for something that then came

    def enter(self, stage: Stage, now: float) -> None:
        self.stage, self.stage_began = stage, now
