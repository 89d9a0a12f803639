"""A job as clients, the API and the log are told of it."""

from typing import Any

from gateway.policy.jobs import Attempt, Job
from gateway.policy.spec import authority


def attempts_of(job: Job) -> list[dict[str, Any]]:
    now = job.pool.clock()
    return [_attempt(attempt, now) for attempt in job.attempts]


def failure_names(job: Job) -> str:
    return ", ".join(dict.fromkeys(attempt.failure.kind for attempt in job.attempts if attempt.failure))


def describe(job: Job) -> dict[str, Any]:
    """Only the target's host and port are kept: paths and queries may hold the client's secrets."""
    return {
        "request": job.id,
        "at": job.pool.to_utc(job.began),
        "method": job.method,
        "target": authority(job.host, job.port),
        "site": job.site.name,
        "session": job.options.session,
        "upstream": job.carrier.upstream.id if job.carrier else None,
        "status": job.status,
        "error": job.error,
        "open": not job.over,
        "latency_ms": milliseconds(job.latency),
        "bytes": job.bytes,
        "attempts": attempts_of(job),
    }


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)


def _attempt(attempt: Attempt, now: float) -> dict[str, Any]:
    failure = attempt.failure
    return {
        "upstream": attempt.upstream.id,
        "address": attempt.upstream.spec.address,
        "stage": failure.stage if failure else attempt.stage,
        "failure": failure.kind if failure else None,
        "detail": failure.detail if failure else None,
        "elapsed_ms": milliseconds(now - attempt.began if attempt.elapsed is None else attempt.elapsed),
        "hedge": attempt.hedge,
    }
