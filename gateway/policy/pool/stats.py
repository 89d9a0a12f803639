"""Counts and recent jobs, for the API, the metrics and the dashboard."""

from bisect import bisect_left
from collections import Counter, deque
from itertools import chain

from gateway.policy.model.failures import Failure, Kind
from gateway.policy.model.job import Job, Site
from gateway.policy.model.results import Outcome

RECENT = 5_000  # jobs kept for look-up
RECENT_FAILED = 2_000  # These are kept apart, so that many successes do not hide them.
LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0)


class Stats:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix  # It keeps request ids apart across restarts and gateways.
        self.recent: deque[Job] = deque(maxlen=RECENT)
        self.recent_failed: deque[Job] = deque(maxlen=RECENT_FAILED)
        self.jobs = self.failed = self.abandoned = 0
        self.outcomes = dict.fromkeys(Outcome, 0)
        self.failures: Counter[str] = Counter()
        self.latency_bounds = LATENCY_BOUNDS
        self.latencies = [0] * (len(LATENCY_BOUNDS) + 1)  # by upper bound, and then the rest
        self.latency_sum = 0.0

    def admit(self, job: Job) -> str:
        self.jobs += 1
        job.site.requests += 1
        self.recent.append(job)
        return f"{self._prefix}{self.jobs:x}"

    def count(self, site: Site, failure: Failure) -> None:
        self.failures[failure.kind] += 1
        if failure.kind is Kind.TARGET_BLOCKED:
            site.blocks += 1

    @property
    def served(self) -> int:
        return self.outcomes[Outcome.SERVED]

    def answer(self, job: Job, outcome: Outcome, fault: Failure | None) -> None:
        job.outcome, job.fault = outcome, fault
        self.outcomes[outcome] += 1
        if outcome is Outcome.SERVED:
            self.latency_sum += job.latency or 0
            self.latencies[bisect_left(LATENCY_BOUNDS, job.latency or 0)] += 1
        elif outcome is not Outcome.BLOCKED:
            job.site.failures += 1
            self.recent_failed.append(job)

    def finish(self, job: Job) -> None:
        if job.outcome:
            return
        if job.error:
            self.failed += 1
            job.site.failures += 1
            self.recent_failed.append(job)
        else:
            self.abandoned += 1

    def find(self, id: str) -> Job | None:
        newest_first = chain(reversed(self.recent), reversed(self.recent_failed))
        return next((job for job in newest_first if job.id == id), None)
