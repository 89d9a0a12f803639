"""Seeded random days of faults on a fake clock. The promises must hold through all of them."""

import heapq
import json
from collections import Counter
from itertools import count
from random import Random

import pytest

from gateway import evidence
from gateway.policy.model.breaker import State
from gateway.policy.model.events import BlockChanged, Transition
from gateway.policy.model.failures import Failure, Kind, Refused, Stage
from gateway.policy.model.job import Wait
from gateway.policy.model.results import Page
from gateway.policy.model.spec import Spec
from tests.policy.bench import Bench

DAY = 86400
SITES = ["a.test", "b.test", "c.test"]
FAULTS = [
    Kind.CONNECT_REFUSED,
    Kind.PROXY_AUTH,
    Kind.HANDSHAKE_TIMEOUT,
    Kind.TUNNEL_REFUSED,
    Kind.RESPONSE_TIMEOUT,
]


class Day(Bench):
    """Twelve upstreams, four of which never fail. Each request is a generator that yields its waits."""

    def __init__(self, seed, strategy):
        listed = self.listed = [
            Spec("http", f"192.0.2.{n}", 80, f"user{n % 2}", "hunter2") for n in range(12)
        ]
        super().__init__(listed, seed, strategy=strategy)
        self.random, self.order, self.timers = Random(seed), count(), []
        self.sound, self.faults, self.dead_sites = set(self.upstreams[:4]), {}, set()
        self.disabled, self.others = None, set()
        self.probing, self.results = Counter(), Counter()

    def start(self, steps, delay=0.0):
        heapq.heappush(self.timers, (self.now + delay, next(self.order), steps))

    def run(self):
        while self.timers:
            at, _, steps = heapq.heappop(self.timers)
            self.wait(at - self.now)
            if (delay := next(steps, None)) is not None:
                self.start(steps, delay)

    def fail_at_random(self, until):
        while self.now < until:
            upstream = self.random.choice(self.upstreams[4:12])
            self.faults[upstream] = self.random.choice([*FAULTS, None, None, None])
            self.dead_sites = set(self.random.sample(SITES, self.random.random() < 0.3))
            yield self.random.expovariate(1 / 400)
        self.faults, self.dead_sites = {}, set()

    def operator(self, until):
        """Now and then, one more upstream is listed, disabled and removed."""
        extra, usual = Spec("http", "192.0.2.99", 80, "extra", "hunter2"), self.listed
        while self.now < until:
            self.load(listed := [*usual, extra])
            self.listed, upstream = listed, self.upstreams[-1]
            self.others.add(upstream.id)
            for disabled in (None, upstream, None):
                self.disabled = disabled
                self.engine.set_disabled(upstream, bool(disabled))
                yield 600
            self.load(usual)
            self.listed = usual
            yield 600

    def traffic(self, until):
        while self.now < until:
            for _ in range(self.random.choice([1, 1, 1, 2, 12])):
                self.start(self.request(), self.random.random() / 10)
            yield self.random.expovariate(1 / 30)

    def request(self):
        random = self.random
        user = random.choice(["", "", "", f"session-{random.randrange(3)}"])
        job = self.job(random.choice(SITES), user, random.choice(["GET", "GET", "POST"]))
        try:
            while not job.carrier:
                attempt = self.pick(job)
                if isinstance(attempt, Wait):
                    yield min(attempt.until, job.deadline) - self.now + 0.001
                else:
                    yield from self.attempt(job, attempt)
            self.engine.finish(job)
        except Refused as refused:
            self.engine.finish(job, str(refused))
            assert all(
                attempt["failure"] and attempt["detail"] for attempt in evidence.attempts_of(job, self.now)
            )

        # 3: within the budget. 4: no repeated work. 7: no password.
        assert len(job.attempts) <= job.budget.attempts
        assert self.now <= job.began + job.budget.deadline + 0.5
        assert job.repeatable or sum(attempt.sent for attempt in job.attempts) <= 1
        assert {attempt.credentials[1] for attempt in job.attempts} <= {"hunter2"}
        assert "hunter2" not in json.dumps(evidence.describe(job, self.env))
        self.results[job.site.name in self.dead_sites, not job.error] += 1

    def attempt(self, job, attempt):
        upstream = attempt.upstream
        # 1: only through an upstream that is listed and enabled now.
        assert upstream.spec in self.listed and upstream is not self.disabled
        probe = upstream.health.state is State.PROBE and not job.session
        self.probing[upstream] += int(probe)
        assert self.probing[upstream] <= 1  # 6: no stampede
        kind = self.faults.get(upstream)
        if kind is None and job.site.name in self.dead_sites:
            kind = self.random.choice([Kind.HANDSHAKE_TIMEOUT, Kind.TUNNEL_REFUSED, Kind.RESPONSE_TIMEOUT])
        attempt.sent = kind in (None, Kind.RESPONSE_TIMEOUT)
        attempt.enter(Stage.RESPONSE if attempt.sent else Stage.HANDSHAKE, self.now)
        if kind in (Kind.HANDSHAKE_TIMEOUT, Kind.RESPONSE_TIMEOUT):
            while self.engine.timeouts.due(job, attempt) > self.now:
                yield self.engine.timeouts.due(job, attempt) - self.now + 1e-6
            self.engine.failed(job, attempt, job.timeout(attempt, self.now))
        else:
            yield self.random.uniform(0.02, 0.2)
            if kind:
                self.engine.failed(job, attempt, Failure(kind, attempt.stage, "simulated"))
            else:
                self.engine.answered(job, attempt)
                self.engine.served(job, attempt)
                self.engine.results.delivered(job, attempt, Page(200, 100, hash(job.site.name)))
        self.probing[upstream] -= int(probe)


@pytest.mark.parametrize("strategy", ["adaptive", "round_robin", "random", "least_connections"])
@pytest.mark.parametrize("seed", range(3))
def test_the_promises_hold_through_a_day_of_faults(seed, strategy):
    day = Day(seed, strategy)
    day.start(day.fail_at_random(until=day.now + DAY))
    day.start(day.traffic(until=day.now + DAY + 2 * 3600))
    day.start(day.operator(until=day.now + DAY))
    day.run()

    # 5: only whoever caused a failure pays for it, though many others failed and sites died.
    cooled = {event.upstream for event in day.events if isinstance(event, Transition)}
    assert cooled - day.others == {upstream.id for upstream in set(day.upstreams) - day.sound}
    assert any(isinstance(event, BlockChanged) for event in day.events)
    assert day.results[True, False] > 100
    assert day.results[False, False] < 0.03 * day.results[False, True]
    assert "hunter2" not in repr([day.events, day.upstreams[0].spec])
    # 6: two hours after the last fault, every upstream is back, and nothing is left held.
    assert {(u.health.state, u.load.active, u.load.late, u.probe) for u in day.upstreams} == {
        (State.ELIGIBLE, 0, 0, None)
    }
    assert not day.engine.accounts.paused
