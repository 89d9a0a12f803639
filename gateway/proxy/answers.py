"""Whether a target's answer is a block or an error, by its head and by the start of its body."""

import time

from w3lib.encoding import html_to_unicode

from gateway.policy.model.failures import Failure, Kind, Stage, printable
from gateway.policy.model.job import Job
from gateway.signs import block_sign, retry_after
from gateway.upstream.decoding import decoded
from gateway.upstream.heads import Head

SEARCHED = 64 * 1024  # `block_body` is looked for in this much of the decoded body.


def error_in(job: Job, head: Head) -> Failure | None:
    status = head.status
    if sign := block_sign(status, head.noted, job.site.rule.block_statuses):
        return _block(head, sign)
    if status in job.site.rule.pace_statuses:
        return _block(head, f"status {status}")
    if status >= 400:
        return Failure(Kind.TARGET_HTTP_ERROR, Stage.RESPONSE, f"status {status}", status)
    return None


def block_in_body(job: Job, head: Head, content: bytes) -> Failure | None:
    start = decoded(content, head.noted.get("content-encoding", ""), SEARCHED)
    text = html_to_unicode(head.noted.get("content-type"), start)[1].casefold()
    for words in job.site.rule.block_body:
        if words.casefold() in text:
            return _block(head, f"the page holds '{printable(words, 60)}'")
    return None


def _block(head: Head, sign: str) -> Failure:
    wait = retry_after(head.noted, time.time())
    return Failure(Kind.TARGET_BLOCKED, Stage.RESPONSE, sign, head.status, wait)
