"""What can go wrong with an attempt, and who answers for it."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Stage(StrEnum):
    CONNECT = "connect"  # resolving and dialling the upstream
    PROXY_TLS = "proxy_tls"
    HANDSHAKE = "handshake"  # CONNECT or SOCKS
    TUNNEL = "tunnel"  # open, and waiting for the target's first bytes
    RESPONSE = "response"  # a plain request has been sent
    BODY = "body"


class Blame(Enum):
    UPSTREAM = auto()  # it cools at once
    UNCLEAR = auto()  # the upstream or the site: a witness decides
    BODY = auto()  # lowers the upstream's rank; cools it only when repeated and witnessed
    ACCOUNT = auto()  # the upstream, then all that share its credentials
    PAIR = auto()  # this upstream on this site
    NOBODY = auto()


class Kind(StrEnum):
    CONNECT_REFUSED = "connect_refused"
    CONNECT_TIMEOUT = "connect_timeout"
    PROXY_DNS = "proxy_dns"
    PROXY_TLS = "proxy_tls"
    BAD_REPLY = "bad_reply"
    HANDSHAKE_TIMEOUT = "handshake_timeout"
    TUNNEL_REFUSED = "tunnel_refused"
    TUNNEL_SILENT = "tunnel_silent"
    RESPONSE_TIMEOUT = "response_timeout"
    TARGET_TLS = "target_tls"
    SLOW_BODY = "slow_body"
    BODY_CUT = "body_cut"
    PROXY_AUTH = "proxy_auth"
    PROXY_QUOTA = "proxy_quota"
    PROXY_THROTTLED = "proxy_throttled"
    TARGET_BLOCKED = "target_blocked"
    TARGET_HTTP_ERROR = "target_http_error"
    CLIENT_GONE = "client_gone"
    LOCAL_RESOURCE = "local_resource"
    STALE_CONNECTION = "stale_connection"
    DEADLINE = "deadline"


UNREACHABLE = frozenset({Kind.CONNECT_REFUSED, Kind.CONNECT_TIMEOUT, Kind.PROXY_DNS})
REJECTED = frozenset({Kind.PROXY_AUTH, Kind.PROXY_QUOTA})

BLAME = {
    Kind.CONNECT_REFUSED: Blame.UPSTREAM,
    Kind.CONNECT_TIMEOUT: Blame.UPSTREAM,
    Kind.PROXY_DNS: Blame.UPSTREAM,
    Kind.PROXY_TLS: Blame.UPSTREAM,
    Kind.BAD_REPLY: Blame.UPSTREAM,
    Kind.HANDSHAKE_TIMEOUT: Blame.UNCLEAR,
    Kind.TUNNEL_REFUSED: Blame.UNCLEAR,
    Kind.TUNNEL_SILENT: Blame.UNCLEAR,
    Kind.RESPONSE_TIMEOUT: Blame.UNCLEAR,
    Kind.TARGET_TLS: Blame.UNCLEAR,
    Kind.SLOW_BODY: Blame.BODY,
    Kind.BODY_CUT: Blame.BODY,
    Kind.PROXY_AUTH: Blame.ACCOUNT,
    Kind.PROXY_QUOTA: Blame.ACCOUNT,
    Kind.PROXY_THROTTLED: Blame.ACCOUNT,
    Kind.TARGET_BLOCKED: Blame.PAIR,
    Kind.TARGET_HTTP_ERROR: Blame.NOBODY,
    Kind.CLIENT_GONE: Blame.NOBODY,
    Kind.LOCAL_RESOURCE: Blame.NOBODY,
    Kind.STALE_CONNECTION: Blame.NOBODY,
    Kind.DEADLINE: Blame.NOBODY,
}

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
    unclear: bool = False  # the target may have caused it, whatever its kind

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"

    @property
    def blame(self) -> Blame:
        return Blame.UNCLEAR if self.unclear else BLAME[self.kind]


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
