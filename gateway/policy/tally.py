"""Counts and recent history, for the API, the metrics and the dashboard."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from gateway.policy.jobs import Job

RECENT = 5_000  # jobs kept for look-up
RECENT_FAILED = 2_000  # failed ones are kept longer, so that a flood of successes does not hide them
LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0)
SAMPLE_EVERY = 2.0
SAMPLES = 900


class Sample(NamedTuple):
    """Running totals at one moment."""

    at: float
    served: int
    failed: int
    latency: float
    bytes: int


class Tally:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix  # keeps request ids apart across restarts and gateways
        self._recent: deque[Job] = deque(maxlen=RECENT)
        self._failed: deque[Job] = deque(maxlen=RECENT_FAILED)
        self.jobs = self.served = self.failed = self.abandoned = 0
        self.attempts = self.hedges = self.standbys = self.standbys_used = 0
        self.failures: Counter[str] = Counter()
        self.latencies = [0] * (len(LATENCY_BOUNDS) + 1)
        self.latency = 0.0  # the sum
        self.samples: deque[Sample] = deque(maxlen=SAMPLES)

    def admit(self, job: "Job") -> str:
        self.jobs += 1
        self._recent.append(job)
        return f"{self._prefix}{self.jobs:x}"

    def serve(self, seconds: float) -> None:
        self.served += 1
        self.latency += seconds
        self.latencies[bisect_left(LATENCY_BOUNDS, seconds)] += 1

    def fail(self, job: "Job") -> None:
        self.failed += 1
        self._failed.append(job)

    def newest(self, failed_only: bool = False) -> Iterator["Job"]:
        return reversed(self._failed if failed_only else self._recent)

    def find(self, id: str) -> "Job | None":
        return next(
            (job for jobs in (self._recent, self._failed) for job in reversed(jobs) if job.id == id), None
        )

    def sample(self, now: float, carried: int) -> None:
        if not self.samples or now >= self.samples[-1].at + SAMPLE_EVERY:
            self.samples.append(Sample(now, self.served, self.failed, self.latency, carried))
