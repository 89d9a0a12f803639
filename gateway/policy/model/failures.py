"""What can go wrong with an attempt, and what each kind of failure leads to."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Self


class Stage(StrEnum):
    CONNECT = "connect"  # resolving and dialling the upstream
    PROXY_TLS = "proxy_tls"
    HANDSHAKE = "handshake"  # CONNECT or SOCKS
    TUNNEL = "tunnel"  # open, and waiting for the target's first bytes
    RESPONSE = "response"  # a plain request has been sent
    BODY = "body"


class Blame(Enum):
    UPSTREAM = auto()  # The upstream cools at once.
    ACCOUNT = auto()  # The upstream cools at once, and its whole account after several.
    UNCLEAR = auto()  # The upstream or the site is at fault, and a witness decides.
    BODY = auto()  # The upstream's rank drops. It cools only after several, with witnesses.
    BLOCK = auto()  # The upstream cools on this site alone.
    NOBODY = auto()


class Retry(Enum):
    """Where the job may go next, provided that its request is safe to send again."""

    OTHER = auto()  # to another upstream
    ANY = auto()  # to this one too
    FREE = auto()  # to any, and the attempt does not count against the budget
    NEVER = auto()


class Kind(StrEnum):
    """The failure table. `diagnosis.py` in `gateway.upstream` decides which kind an error is."""

    blame: Blame
    retry: Retry
    status: int  # for the client, when this was the job's last failure
    proxy_status: str  # the error type for the client's `Proxy-Status` header (RFC 9209)

    def __new__(cls, name: str, blame: Blame, retry: Retry, status: int, proxy_status: str) -> Self:
        kind = str.__new__(cls, name)
        kind._value_ = name
        kind.blame, kind.retry, kind.status, kind.proxy_status = blame, retry, status, proxy_status
        return kind

    CONNECT_REFUSED = "connect_refused", Blame.UPSTREAM, Retry.OTHER, 502, "connection_refused"
    CONNECT_TIMEOUT = "connect_timeout", Blame.UPSTREAM, Retry.OTHER, 502, "connection_timeout"
    PROXY_DNS = "proxy_dns", Blame.UPSTREAM, Retry.OTHER, 502, "dns_error"
    PROXY_TLS = "proxy_tls", Blame.UPSTREAM, Retry.OTHER, 502, "tls_protocol_error"
    BAD_REPLY = "bad_reply", Blame.UPSTREAM, Retry.OTHER, 502, "http_protocol_error"
    HANDSHAKE_TIMEOUT = "handshake_timeout", Blame.UNCLEAR, Retry.OTHER, 502, "connection_read_timeout"
    TUNNEL_REFUSED = "tunnel_refused", Blame.UNCLEAR, Retry.OTHER, 502, "destination_unavailable"
    TUNNEL_SILENT = "tunnel_silent", Blame.UNCLEAR, Retry.OTHER, 502, "connection_read_timeout"
    RESPONSE_TIMEOUT = "response_timeout", Blame.UNCLEAR, Retry.OTHER, 502, "http_response_timeout"
    TARGET_TLS = "target_tls", Blame.UNCLEAR, Retry.OTHER, 502, "tls_certificate_error"
    SLOW_BODY = "slow_body", Blame.BODY, Retry.OTHER, 502, "http_response_timeout"
    BODY_CUT = "body_cut", Blame.BODY, Retry.OTHER, 502, "http_response_incomplete"
    PROXY_AUTH = "proxy_auth", Blame.ACCOUNT, Retry.OTHER, 502, "proxy_configuration_error"
    PROXY_QUOTA = "proxy_quota", Blame.ACCOUNT, Retry.OTHER, 502, "destination_unavailable"
    PROXY_THROTTLED = "proxy_throttled", Blame.ACCOUNT, Retry.ANY, 502, "destination_unavailable"
    TARGET_BLOCKED = "target_blocked", Blame.BLOCK, Retry.OTHER, 502, "destination_unavailable"
    TARGET_HTTP_ERROR = "target_http_error", Blame.NOBODY, Retry.OTHER, 502, "destination_unavailable"
    BAD_RESULTS = "bad_results", Blame.UNCLEAR, Retry.OTHER, 502, "http_response_incomplete"
    WRONG_ANSWER = "wrong_answer", Blame.UPSTREAM, Retry.OTHER, 502, "http_protocol_error"
    CONNECTION_CAP = "connection_cap", Blame.NOBODY, Retry.FREE, 502, "connection_limit_reached"
    CLIENT_GONE = "client_gone", Blame.NOBODY, Retry.OTHER, 502, "destination_unavailable"
    LOCAL_RESOURCE = "local_resource", Blame.NOBODY, Retry.NEVER, 503, "proxy_internal_error"
    STALE_CONNECTION = "stale_connection", Blame.NOBODY, Retry.FREE, 502, "destination_unavailable"
    DEADLINE = "deadline", Blame.NOBODY, Retry.OTHER, 504, "http_response_timeout"


UNREACHABLE = frozenset({Kind.CONNECT_REFUSED, Kind.CONNECT_TIMEOUT, Kind.PROXY_DNS})
REJECTED = frozenset({Kind.PROXY_AUTH, Kind.PROXY_QUOTA})

DISTRUSTED = frozenset({Kind.BAD_RESULTS, Kind.WRONG_ANSWER})
# An upstream that is cooling for one of these can answer, so only a whole result shows that it has recovered.
JUDGED_BY_RESULT = DISTRUSTED | {Kind.SLOW_BODY, Kind.BODY_CUT}

REPORTED = "reported by a client"  # the detail of a block that the gateway could not see

TIMEOUTS = {
    Stage.CONNECT: Kind.CONNECT_TIMEOUT,
    Stage.PROXY_TLS: Kind.PROXY_TLS,
    Stage.HANDSHAKE: Kind.HANDSHAKE_TIMEOUT,
    Stage.TUNNEL: Kind.TUNNEL_SILENT,
    Stage.RESPONSE: Kind.RESPONSE_TIMEOUT,
    Stage.BODY: Kind.SLOW_BODY,
}


@dataclass(frozen=True, slots=True)
class Failure:
    kind: Kind
    stage: Stage
    detail: str
    status: int | None = None  # of the HTTP reply that said so, if one did
    retry_after: float | None = None
    timed_out: bool = False
    unclear: bool = False  # The target may have caused it, whatever its kind.
    is_charged: bool = True  # Not if the site has caused it, or if another attempt is charged for the same.
    tunnel_opens: bool = False  # It came on plain HTTP, and a tunnel to the same target then opened.

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"

    @property
    def blame(self) -> Blame:
        return Blame.UNCLEAR if self.unclear else self.kind.blame

    @property
    def is_upstreams_own(self) -> bool:
        """Whether the target can have had no part in it."""
        return self.blame in (Blame.UPSTREAM, Blame.ACCOUNT)


class Failed(Exception):
    """Ends an attempt, carrying the reason."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Refused(Exception):
    """A request or an API call that cannot be served. `status` is the HTTP status that says so."""

    def __init__(self, status: int, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


def printable(text: str, limit: int = 200) -> str:
    """Outside text, made safe for one line of a log, a header or a terminal."""
    text = text[:limit]
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
