"""Turning an exception or an upstream's error reply into a failure record.

The record is worded by us alone, because clients and the pages that they load can read it. An upstream's
words may quote its password, and a library's may quote its address.
"""

import errno
import os
import socket
import ssl
import time
from http.client import responses

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.job import Job
from gateway.signs import retry_after
from gateway.upstream.heads import BadReply, Head
from gateway.upstream.http2.stream import Reset
from gateway.upstream.vendors import upstream_error

NETWORK_ERRORS = (OSError, EOFError, BadReply)  # Timeouts and TLS errors are kinds of OSError.

_LOCAL = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL, errno.EADDRINUSE}
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")
_PLAIN_HINT = " (https:// means TLS to the proxy itself; if this is a plain proxy, write http://)"


def diagnose(job: Job, attempt: Attempt, error: Exception) -> Failure:
    stage = attempt.stage
    if isinstance(error, TimeoutError):
        failure = job.timeout(attempt, time.monotonic())
        if failure.kind is not Kind.PROXY_TLS:
            return failure
        return Failure(failure.kind, stage, failure.detail + _PLAIN_HINT)
    detail = f"{type(error).__name__}: {_cause(error)}"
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
    else:  # The upstream closed the connection, which some also do when the target closes it.
        kind, unclear = Kind.BAD_REPLY, True
    return Failure(kind, stage, detail, unclear=unclear, is_charged=not isinstance(error, Reset))


def refusal(attempt: Attempt, head: Head, *, to_connect: bool) -> Failure | None:
    """The failure that the upstream reports, or None if the reply is the target's own."""
    if not (kind := upstream_error(head.status, head.noted, to_connect=to_connect)):
        return None
    detail = f"{head.status} {responses.get(head.status, 'from the upstream')}"
    return Failure(kind, attempt.stage, detail, head.status, retry_after(head.noted, time.time()) or None)


def _cause(error: Exception) -> str:
    match error:
        case ssl.SSLCertVerificationError():
            why = error.verify_message.partition(", ")[0]  # The rest names the host.
            return f"{error.reason}: {why.replace('Hostname', 'hostname')}"  # `ssl` and aiofastnet differ.
        case ssl.SSLError():
            return getattr(error, "reason", None) or "the TLS connection failed"
        case socket.gaierror() | UnicodeError():
            return "the name does not resolve"
        case OSError(errno=int(number)):
            return os.strerror(number)
        case _:
            return str(error) or "the connection was closed"
