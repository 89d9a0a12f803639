"""Learning how many connections a vendor allows, which many do not say.

A refusal while many are open sets the cap to the number that were open. After a quiet spell it is raised, by
twice as much each time, until a refusal sets it again. It is forgotten after ten minutes without one.

Refusals that do not look like a cap's set none. If there are many, they still stop what is opened ahead.
"""

from dataclasses import replace
from math import inf

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import Notice, Throttled
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import Upstream, Vendor

FEWEST = 4  # With fewer connections open, a throttle is taken to be about their rate.
FEWEST_UNMARKED = 8
FIRST_RAISE, NEXT_RAISE = 2.0, 0.5
MEMORY = 600.0
IN_A_ROW = 8  # More unmarked refusals than this, with none accepted between, are an outage.
RECENT, SOME, MANY = 16, 2, 5  # Refusals are counted over about this many acceptances.
FIRST_PAUSE = 10.0
AHEAD_LIFE = 3.0


class Caps:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._throttled: set[Vendor] = set()

    def accepted(self, attempt: Attempt) -> None:
        vendor = attempt.upstream.vendor
        if not attempt.is_reused:  # That would show no room for a new connection.
            vendor.refused_by, vendor.refusals = (), vendor.refusals * (1 - 1 / RECENT)
        vendor.most_accepted = max(vendor.most_accepted, attempt.vendor_load)

    def explain(self, job: Job, attempt: Attempt, failure: Failure, now: float) -> Failure:
        """A failure that shows the cap is returned as one that costs nobody, and that is tried again."""
        upstream, vendor = attempt.upstream, attempt.upstream.vendor
        if failure.stage is Stage.HANDSHAKE and not failure.timed_out and now < vendor.ahead_at + AHEAD_LIFE:
            self._make_way(job, attempt, now)
        is_throttle = failure.kind is Kind.PROXY_THROTTLED and not failure.unclear
        if not is_throttle and not _may_be_a_cap(job, upstream, failure, now):
            return failure
        # An endpoint that refuses again while it has nothing open has a fault of its own.
        is_faulty = upstream.id in vendor.refused_by and upstream.load.active == 1
        is_repeated, others = len(vendor.refused_by) > 1, _others_open(vendor, attempt)
        is_outage = len(vendor.refused_by) == IN_A_ROW
        vendor.refused_by = (upstream.id, *vendor.refused_by[: IN_A_ROW - 1])
        shows_cap = not is_faulty and others >= (FEWEST if is_throttle else FEWEST_UNMARKED)
        if shows_cap:
            self._pause(vendor, now)
        if not is_throttle and (is_outage or not (shows_cap and is_repeated)):
            return failure
        vendor.refused_at = now
        self._throttled.add(vendor)
        self._pause(vendor, now)
        if not shows_cap:
            return failure
        if vendor.cap == inf:
            self._env.emit(Notice(f"{upstream.spec.address} seems to allow about {others} connections"))
        vendor.cap, vendor.step, vendor.raise_at = min(vendor.cap, others), 1, now + FIRST_RAISE
        return replace(failure, kind=Kind.CONNECTION_CAP, unclear=False)

    def _make_way(self, job: Job, attempt: Attempt, now: float) -> None:
        """What we have opened ahead may be why the vendor refuses, and no job must fail because of that."""
        vendor = attempt.upstream.vendor
        vendor.refusals += 1
        attempt.is_refunded = vendor.refusals > SOME and len(job.attempts) < 2 * job.budget.attempts
        if vendor.refusals > MANY:
            self._pause(vendor, now)

    def _pause(self, vendor: Vendor, now: float) -> None:
        """Close what no client needs, and open nothing ahead for a time that doubles if it recurs soon."""
        if now >= vendor.full_until:
            is_relapse = now < vendor.full_until + vendor.pause
            vendor.pause = min(2 * vendor.pause, MEMORY) if is_relapse else FIRST_PAUSE
            vendor.full_until = now + vendor.pause
            self._env.emit(Throttled())

    def expire(self, now: float) -> None:
        for vendor in list(self._throttled):
            if now >= vendor.refused_at + MEMORY:
                self._throttled.remove(vendor)
                vendor.cap, vendor.refused_at = inf, -inf
            elif now >= vendor.raise_at and vendor.active >= vendor.cap:
                vendor.cap += vendor.step
                vendor.step, vendor.raise_at = 2 * vendor.step, now + NEXT_RAISE


def _others_open(vendor: Vendor, attempt: Attempt) -> int:
    """Those that began after the attempt had no part in its refusal, though a few may have overtaken it."""
    now_open = vendor.active + vendor.idle
    return min(max(attempt.vendor_load or now_open, 3 * now_open // 4), now_open) - 1


def _may_be_a_cap(job: Job, upstream: Upstream, failure: Failure, now: float) -> bool:
    """Some vendors say only 403 or 503, or hang up. That tells only if they serve the site too."""
    # Ports that merely share a host hang up for reasons of their own.
    hung_up = failure.kind is Kind.BAD_REPLY and failure.unclear and (upstream.account or upstream.is_lone)
    is_refusal = failure.status in (403, 503) or hung_up
    answer = job.site.last_answer
    if answer is None or not is_refusal or failure.stage is not Stage.HANDSHAKE:
        return False
    return answer.upstream.vendor is upstream.vendor and now < answer.began + (answer.elapsed or 0) + 1
