"""Turning an exception or an upstream's error reply into a failure record."""

import errno
import socket
import ssl
from base64 import b64encode
from functools import lru_cache
from urllib.parse import quote

from gateway.policy.failures import Failure, Kind, Stage, printable
from gateway.policy.jobs import Attempt, Job
from gateway.policy.signs import retry_after
from gateway.policy.spec import Credentials
from gateway.policy.vendors import upstream_error
from gateway.upstream.heads import BadReply, Head

TROUBLES = (OSError, EOFError, BadReply)  # what `diagnose` takes. Timeouts and TLS errors are OSErrors

_LOCAL = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL, errno.EADDRINUSE}
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")
_PLAIN_HINT = " (https:// means TLS to the proxy itself; if this is a plain proxy, write http://)"


def diagnose(job: Job, attempt: Attempt, error: Exception) -> Failure:
    stage = attempt.stage
    if isinstance(error, TimeoutError):
        failure = job.timeout(attempt, job.pool.clock())
        if failure.kind is not Kind.PROXY_TLS:
            return failure
        return Failure(failure.kind, stage, failure.detail + _PLAIN_HINT)
    detail = redact(f"{type(error).__name__}: {error}", attempt.credentials)
    unclear = False
    if isinstance(error, OSError) and error.errno in _LOCAL and stage in (Stage.CONNECT, Stage.HANDSHAKE):
        kind = Kind.LOCAL_RESOURCE
    elif stage is Stage.CONNECT:
        kind = Kind.PROXY_DNS if isinstance(error, socket.gaierror) else Kind.CONNECT_REFUSED
    elif stage is Stage.PROXY_TLS:
        kind = Kind.PROXY_TLS
        if not isinstance(error, ssl.SSLError) or any(sign in detail for sign in _NOT_TLS):
            detail += _PLAIN_HINT
    elif stage is Stage.BODY:
        kind = Kind.BODY_CUT
    elif isinstance(error, BadReply):
        kind = Kind.BAD_REPLY
    elif stage is Stage.TUNNEL:
        kind = Kind.TARGET_TLS if isinstance(error, ssl.SSLError) else Kind.TUNNEL_SILENT
    else:  # it hung up, which is also how some proxies say that the target did
        kind, unclear = Kind.BAD_REPLY, True
    return Failure(kind, stage, detail, unclear=unclear)


def refusal(job: Job, attempt: Attempt, head: Head, body: bytes, *, to_connect: bool) -> Failure | None:
    """None if the reply is the target's own."""
    if not (error := upstream_error(head.status, head.noted, to_connect=to_connect)):
        return None
    kind, marker = error
    text = "" if b"<" in body[:64] else body[:1024].decode("utf-8", "replace").strip()
    detail = redact(
        "; ".join(filter(None, (f"{head.status} {head.reason}", marker, text))), attempt.credentials
    )
    return Failure(kind, attempt.stage, detail, head.status, retry_after(head.noted, job.pool.utc()))


@lru_cache(maxsize=4096)
def basic(credentials: Credentials) -> str:
    return b64encode(":".join(credentials).encode()).decode()


def redact(text: str, credentials: Credentials | None) -> str:
    """Upstreams quote what they were sent. A password too short to be a secret would only garble the text."""
    if credentials:
        username, password = credentials
        secret = password or username  # with no password, the username is an API key
        forms = (
            secret,
            quote(secret, safe=""),
            secret.encode().decode("latin-1"),
            repr(secret.encode())[2:-1],
        )
        for form in (basic(credentials), *(forms if len(secret) > 2 else ())):
            text = text.replace(form, "***")
    return printable(text)
