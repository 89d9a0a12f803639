"""The responses and headers that the gateway writes itself."""

import json
import time
from http import HTTPStatus
from math import ceil
from secrets import token_hex

from gateway.evidence import attempts_of, failure_names
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Refused
from gateway.policy.model.job import Job

HELP = """\
This is Rotagate's proxy port. It serves no pages of its own.

Point your client at it as a proxy, for example:

    curl -x http://{address} https://example.com/

The dashboard is on the admin port, which `rotagate serve` prints when it starts.
"""


def id_headers(job: Job, attempt: Attempt) -> bytes:
    return f"Rotagate-Request: {job.id}\r\nRotagate-Upstream: {attempt.upstream.id}\r\n".encode()


def established(job: Job) -> bytes:
    """A connection that is to be decrypted has no upstream of its own."""
    return b"HTTP/1.1 200 Connection established\r\n%b\r\n" % (
        id_headers(job, job.carrier) if job.carrier else b""
    )


def job_error(job: Job, refused: Refused, *, keep_alive: bool = False) -> bytes:
    """Most clients show nothing of a failed CONNECT but its reason phrase, so that names the failures."""
    last = job.attempts[-1] if job.attempts else None
    error = "http_request_error" if refused.status < 500 else "destination_unavailable"
    if last and last.failure:
        error = last.failure.kind.proxy_status if refused.status >= 500 else error
    fields = {"Rotagate-Request": job.id, "Proxy-Status": f"rotagate; error={error}"}
    if last:
        fields["Rotagate-Upstream"] = last.upstream.id
    if refused.status == 503:
        fields["Retry-After"] = str(max(1, ceil(refused.retry_after or 1)))
    if keep_alive:
        fields["Connection"] = "keep-alive"
    # A script on a loaded page can read this, so it names upstreams only by their ids.
    attempts = [
        {k: v for k, v in attempt.items() if k != "address"} for attempt in attempts_of(job, time.monotonic())
    ]
    body = {"request": job.id, "error": str(refused), "attempts": attempts}
    reason = f"{failure_names(job) or refused} (request {job.id})"
    head, content = _reply(refused.status, reason, fields, json.dumps(body), "application/json")
    return head if job.method == "HEAD" else head + content


def plain_error(status: int, why: str) -> bytes:
    """For a request that never became a job. Its id is only for telling replies apart."""
    id = token_hex(4)
    error = {407: "http_request_denied", 503: "proxy_internal_error"}.get(status, "http_request_error")
    fields = {"Rotagate-Request": id, "Proxy-Status": f"rotagate; error={error}"}
    if status == 407:
        fields["Proxy-Authenticate"] = 'Basic realm="rotagate", charset="UTF-8"'
    if status == 503:
        fields["Retry-After"] = "1"
    body = json.dumps({"request": id, "error": why, "attempts": []})
    return b"".join(_reply(status, why, fields, body, "application/json"))


def help_page(address: str) -> bytes:
    fields = {"Rotagate-Request": token_hex(4)}
    return b"".join(
        _reply(400, "this is a proxy port", fields, HELP.format(address=ascii(address)[1:-1]), "text/plain")
    )


def _reply(status: int, reason: str, fields: dict[str, str], body: str, type: str) -> tuple[bytes, bytes]:
    content = body.encode() + b"\n"
    fields = {"Content-Type": type, "Content-Length": str(len(content)), "Connection": "close"} | fields
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}: {ascii(reason)[1:-1]}"]
    lines += [f"{name}: {value}" for name, value in fields.items()]
    return "\r\n".join([*lines, "", ""]).encode(), content
