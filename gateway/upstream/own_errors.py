"""Whether an error on plain HTTP is the upstream's own. A site can send the same, but not in a tunnel."""

import time
from dataclasses import replace
from math import inf

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Blame, Failure, Kind
from gateway.policy.model.job import Job
from gateway.upstream.dialer import Dialer
from gateway.upstream.link import Link

CAP_STATUSES = (429, 503)  # A vendor at its cap may answer with these, and not mark them as its own.
BUSY = 8  # connections to one vendor
RECHECK = 0.1


async def checked_by_tunnel(
    dialer: Dialer, job: Job, attempt: Attempt, link: Link, failure: Failure, *, is_standard: bool
) -> Failure:
    """A target can send junk, a 407 or a vendor's marker. Do not let it cool an upstream that works."""
    upstream, account = attempt.upstream, attempt.upstream.account
    has_worked = bool(upstream.score.proven or (account and account.working))
    may_be_imitated = is_standard or (failure.is_upstreams_own and has_worked)
    if not may_be_imitated or not _may_log_in_again(dialer, job, attempt, has_worked):
        return failure
    keeps_reply = is_standard and not dialer.engine.limits.is_full(job, upstream)
    if not keeps_reply:
        link.abort()  # The tunnel takes its place under any limit on connections.
    refused = await dialer.try_tunnel(job, attempt)
    if refused is None:
        return replace(failure, unclear=True, tunnel_opens=keeps_reply)
    is_confirmed = not has_worked or refused.blame is Blame.ACCOUNT or refused.kind is Kind.BAD_REPLY
    return failure if is_confirmed else replace(failure, unclear=True)


async def refusal_by_cap(dialer: Dialer, job: Job, attempt: Attempt, status: int) -> Failure | None:
    """The failure of a tunnel, if the vendor is busy and refuses that as it did a plain request."""
    vendor, now = attempt.upstream.vendor, time.monotonic()
    if (
        not job.id
        or vendor.active + vendor.idle < BUSY
        or now < dialer.had_room_at.get(vendor, -inf) + RECHECK
    ):
        return None
    refused = await dialer.try_tunnel(job, attempt)
    if refused and refused.status == status:
        return refused
    dialer.had_room_at[vendor] = now
    return None


def is_the_targets(job: Job, failure: Failure) -> bool:
    """Whether an error is the target's, given that the upstream can reach the target.

    One exit of a rotating endpoint may fail where the next works, so a 502 or 504 is believed only once a
    second attempt has brought it too, if there can be one.
    """
    earlier = (attempt.failure for attempt in job.attempts if attempt.failure)
    is_repeated = any(other.tunnel_opens and other.status == failure.status for other in earlier)
    return failure.status == 503 or is_repeated or not job.repeatable


def _may_log_in_again(dialer: Dialer, job: Job, attempt: Attempt, has_worked: bool) -> bool:
    """An account that may have a wrong password gets only one more login, and only for a client."""
    account, tried = attempt.upstream.account, dialer.logins_tried
    if account is None:
        return True
    may = not account.rejected and (has_worked or (bool(job.id) and account not in tried))
    if may:
        tried.add(account)
    return may
