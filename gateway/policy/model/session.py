"""Sessions and leases."""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from gateway.policy.model.attempt import Attempt, Caller
from gateway.policy.model.failures import Failure

SESSION_LIFE = 1800.0  # A session that is unused for this long is forgotten, unless it is strict.
SAVE_EVERY = 300.0  # The store hears this often that a session is still in use.
MAX_SESSIONS = 500_000
DEFAULT_TTL, MAX_TTL = 1800.0, 7 * 86400.0  # of a lease


class Pin(NamedTuple):
    """Where a session leaves from. On a rotating upstream, other digits give another address."""

    upstream: str | None = None
    exit: str = ""

    @classmethod
    def of(cls, attempt: Attempt) -> Pin:
        return cls(attempt.upstream.id, attempt.exit)


class Login(NamedTuple):
    """A session that no client has named. A comma in its name keeps it apart from those that one could."""

    name: str
    pin: Pin = Pin()  # where it began, if that is known


@dataclass(slots=True)
class Visitor:
    """One decrypted connection of a client."""

    own_session: Login  # for a site that rotates by connection
    is_authenticated: bool = False  # A request has logged the connection itself in, as NTLM does.
    redirected: Login | None = None  # Its last request was a step of this login, and was sent on.
    location: str = ""  # where to
    last_post: Pin = Pin()  # the exit of a POST that may have fetched a token  # noqa: RUF009


@dataclass(slots=True)
class Failover:
    """How close a session is to moving. Each pin has its own, which only `affinity/pinning.py` writes."""

    running: tuple[Attempt, ...] = ()  # Any of these may yet settle the session where it is.
    strikes: int = 0  # failures in a row through the pin
    struck_at: float = -inf
    failure: Failure | None = None  # the last of those
    site: str = ""  # where that was
    waited: float = inf  # how long that took, if it was a timeout
    candidate_goes_first: bool = False  # The job that failed could not try another upstream.
    unanswered: tuple[Attempt, Caller | None, str] | None = None  # the latest attempt, its client and site
    candidate: Pin | None = None  # where the session will move, if that reaches the site

    @property
    def is_clear(self) -> bool:
        return not (self.failure or self.running or self.unanswered)


@dataclass(slots=True, eq=False)
class Session:
    """Only `affinity/sessions.py` writes it."""

    name: str
    used_at: float
    pin: Pin = Pin()  # noqa: RUF009
    version: int = 0  # counts its pins, so that gateways can tell which is the latest
    failover: Failover = field(default_factory=Failover)
    first_site: str | None = None  # The session is settled once a site has answered through its pin.
    reached: tuple[str, ...] = ()  # the last few sites that answered it
    strict: bool = False
    is_stored: bool = True  # That of a `Login` is kept only in memory.
    challenge: tuple[int, float] | None = None  # the URL and time of one that it has not passed yet
    claimed: bool = False  # The shared store has agreed to this pin.
    saved_at: float = -inf
    active: int = 0
    avoid: tuple[str, ...] = ()  # upstreams that a report or an end took it off, the latest last
    reported: tuple[tuple[str, str], ...] = ()  # the site and the upstream of each block that it reported
    visited: frozenset[str] | None = None  # sites asked for since a report moved it, if one has
    reports_from: float = -inf  # Reports before this time are about the upstream that it left.
    side_sessions: dict[str, str] | None = None  # by site, for sites that need another pool or country

    def accepts(self, attempt: Attempt) -> bool:
        """False if the session has moved since the attempt began."""
        return Pin.of(attempt) in (self.pin, self.failover.candidate)


class Lease(NamedTuple):
    id: str
    upstream: str
    holder: str
    ttl: float
    until: float
    country: str | None = None
