"""Describes a job and its attempts for error replies, the API and the log."""

from typing import Any

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.job import Job
from gateway.policy.model.spec import authority


def attempts_of(job: Job, now: float) -> list[dict[str, Any]]:
    return [_attempt(attempt, now) for attempt in job.attempts]


def failure_names(job: Job) -> str:
    return ", ".join(dict.fromkeys(attempt.failure.kind for attempt in job.attempts if attempt.failure))


def outcome_of(job: Job) -> str | None:
    """The name that the job is counted under, or None while that is not yet known."""
    if job.outcome or not job.over:
        return job.outcome
    return "failed" if job.error else "abandoned"


def describe(job: Job, env: Environment) -> dict[str, Any]:
    """Paths and queries are left out, since they may hold the client's secrets."""
    return {
        "request": job.id,
        "at": env.to_utc(job.began),
        "method": job.method,
        "target": authority(job.host, job.port),
        "site": job.site.name,
        "session": job.options.session,
        "upstream": job.carrier.upstream.id if job.carrier else None,
        "status": job.status,
        "error": job.error,
        "outcome": outcome_of(job),
        "verdict": job.fault.detail if job.fault else None,
        "unopened": job.unopened,
        "open": not job.over,
        "latency_ms": milliseconds(job.latency),
        "bytes": job.bytes,
        "attempts": attempts_of(job, env.clock()),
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
