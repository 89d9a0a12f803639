"""What came of an attempt that was answered, and how the results of a site and an upstream have been."""

from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import NamedTuple

from gateway.policy.model.failures import Failure

HANDSHAKE_END = 100  # A client ends a TLS 1.3 handshake in fewer bytes than this, and no request fits too.


class Outcome(StrEnum):
    """What the client got, as far as the gateway can tell."""

    SERVED = "served"
    BLOCKED = "blocked"
    SITE_ERROR = "site_error"  # an error status in place of the page
    BROKEN = "broken"  # an answer that is the upstream's fault


@dataclass(slots=True)
class Page:
    """A response that has arrived, or that has taken too long."""

    status: int
    size: int
    digest: int  # of its first bytes
    waited: float = 0.0  # for its body
    url: int = 0  # a hash of it
    headers: int = 0  # the lines of its head


@dataclass(slots=True)
class Transfer:
    """How a TLS tunnel has gone since the ClientHello. Only `proxy/relay.py` writes it."""

    client_at: float  # when each side last sent something
    upstream_at: float
    handshake: int = 0  # the bytes of the server's first flight
    sent: int = 0
    received: int = 0  # after the first flight
    pieces: int = 0  # that those came in
    cut: bool = False  # The upstream closed first, with no TLS close_notify.
    closed: bool = False

    @property
    def is_in_pieces(self) -> bool:
        """Whether more has come than session tickets and one small answer."""
        return self.pieces > 3

    @property
    def is_unused(self) -> bool:
        """Browsers finish the handshake of tunnels that they may never use."""
        return 0 < self.sent < HANDSHAKE_END and not self.closed


class Signs(NamedTuple):
    """What was notable about a result. Each sign is a phrase that can follow "it"."""

    faults: tuple[str, ...] = ()  # The client has probably not got its page.
    anomalies: tuple[str, ...] = ()  # These are only a reason to ask the upstream a question.


NO_SIGNS = Signs()


class Verdict(NamedTuple):
    """A result has a fault that the upstream's peers are not showing."""

    failure: Failure
    was_slow: bool
    is_evidence: bool = False  # The job could have gone through any upstream, and this one has a single exit.
    is_enough_here: bool = False  # with its other faults on this site
    is_enough_everywhere: bool = False  # with those on other sites


class Evidence(NamedTuple):
    """The rare faults of one upstream, on one site or on all."""

    weight: float = 0.0
    faults: int = 0  # less one for each usual result among them
    at: float = -inf
    first_fault: str = ""  # until a usual result follows it


NO_EVIDENCE = Evidence()


class Question(NamedTuple):
    """The result that made an upstream a suspect, which decides what it is asked."""

    site: str
    host: str
    port: int
    page: Page | None  # It is None for a TLS tunnel.
    of_session: bool


class Answer(NamedTuple):
    """What an upstream gave for a name that does not exist, or for a site's certificate."""

    is_right: bool  # The name failed, or the certificate verified.
    identity: object = None  # Equal answers have equal identities.
    page: Page | None = None


@dataclass(slots=True)
class Trust:
    """How an upstream's results compare with its peers'."""

    # `health/quality.py` writes these.
    suspicion: float = 0.0  # from all rare signs
    evidence: Evidence = NO_EVIDENCE  # on all sites
    by_site: dict[str, Evidence] | None = None
    last_page: Page | None = None
    last_site: str = ""
    # `health/questions.py` writes these.
    asked_at: float = -inf
    failed_question: Question | None = None
    own_error: Page | None = None  # It gives this error whatever the host, so no target has sent it.
