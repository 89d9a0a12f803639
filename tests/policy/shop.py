"""A site that limits each address, and clients that ask it in a loop, on the fake clock."""

import heapq
from collections import Counter, defaultdict, deque
from itertools import count
from random import Random

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failure, Kind, Refused, Stage
from gateway.policy.model.results import Page
from gateway.policy.model.rules import SiteRule
from tests.policy.bench import Bench, specs


class Bucket:
    """As nginx's `limit_req` with `nodelay`."""

    def __init__(self, rate, burst=4):
        self.rate, self.burst, self._state = rate, burst, {}

    def allows(self, address, now):
        excess, at = self._state.get(address, (0, -1e9))
        excess = max(0, excess - self.rate * (now - at) + 1)
        if excess <= self.burst:
            self._state[address] = excess, now
        return excess <= self.burst


class Window:
    """So many requests in each fixed window."""

    def __init__(self, rate, seconds):
        self.rate, self.seconds, self._counts = rate, seconds, defaultdict(int)

    def allows(self, address, now):
        self._counts[address, now // self.seconds] += 1
        return self._counts[address, now // self.seconds] <= self.rate * self.seconds


class Shop:
    """`banned` exits come on top of the others, and are challenged. `slow` ones are among the others."""

    def __init__(
        self, limit, exits=28, clients=24, gateways=1, retry_after=None, seed=1, url=None, banned=0, slow=0
    ):
        self.limit, self.exits, self.retry_after, self.now = limit, exits, retry_after, 1000.0
        self._random, self._events, self._order = Random(seed), [], count()
        self._round_trips = [self._random.uniform(0.06, 0.15) for _ in range(exits + banned)]
        unusual = self._random.sample(range(exits + banned), banned + slow)
        self._banned, self._idle = unusual[:banned], Counter()
        for address in unusual[banned:]:
            self._round_trips[address] = self._random.uniform(0.4, 0.8)
        self.opening = 3  # round trips, for a request that finds no kept connection
        self.url = url or (lambda number: number)
        self.refuses = lambda address, url: False
        self.pages = self.refused = self.failed = 0
        rule = SiteRule(retry_blocked=True)
        self.benches = [Bench(specs(exits + banned), seed + n, other_sites=rule) for n in range(gateways)]
        self._queues = {bench: deque() for bench in self.benches}
        self._wake_at = dict.fromkeys(self.benches, 0)
        for client in range(clients):
            self._at(client * 0.001, self._ask, self.benches[client % gateways])

    def run(self, seconds):
        """Returns the share of the allowance that was used, and the share of requests that were refused."""
        pages, refused, until = self.pages, self.refused, self.now + seconds
        while self._events and self._events[0][0] < until:
            self.now, _, step, args = heapq.heappop(self._events)
            for bench in self.benches:
                bench.now = self.now
            step(*args)
        self.now, pages, refused = until, self.pages - pages, self.refused - refused
        return pages / (seconds * self.exits * self.limit.rate), refused / max(1, pages + refused)

    def _at(self, delay, step, *args):
        heapq.heappush(self._events, (self.now + delay, next(self._order), step, args))

    def _ask(self, bench):
        job = bench.job(server_name="site.test")
        job.url = 1 + self.url(next(self._order))
        self._queues[bench].append(job)
        if len(self._queues[bench]) > 1:
            job.queued = True
        else:
            self._serve(bench)

    def _serve(self, bench):
        queue = self._queues[bench]
        while queue and (wait := self._offer(bench, queue[0])) is None:
            queue.popleft()
        if queue and not self.now < self._wake_at[bench] <= self.now + wait:
            self._wake_at[bench] = self.now + wait
            self._at(wait, self._serve, bench)

    def _retry(self, bench, job):
        self._queues[bench].appendleft(job)
        self._serve(bench)

    def _offer(self, bench, job):
        """How long the job must wait, or None."""
        try:
            picked = bench.pick(job)
        except Refused as refused:
            self.failed += 1
            bench.engine.finish(job, str(refused))
            return self._at(0.1, self._ask, bench)
        if not isinstance(picked, Attempt):
            return max(0, picked.until - self.now) + 0.001
        address = picked.upstream.spec.port - 1000
        if self._idle[picked.upstream]:
            self._idle[picked.upstream] -= 1
            return self._send(bench, job, picked, address)
        return self._at(self.opening * self._round_trips[address], self._send, bench, job, picked, address)

    def _send(self, bench, job, attempt, address):
        bench.engine.limits.sent(job, attempt, self.now)
        half = self._round_trips[address] / 2
        self._at(half * self._random.uniform(0.8, 1.2), self._arrive, bench, job, attempt, address, half)

    def _arrive(self, bench, job, attempt, address, half):
        status = 200
        if address in self._banned:
            status = 403
        elif self.refuses(address, job.url - 1) or not self.limit.allows(address, self.now):
            status = 429
        self._at(half, self._answer, bench, job, attempt, status)

    def _answer(self, bench, job, attempt, status):
        engine, allowed, wait = bench.engine, status == 200, self.retry_after if status == 429 else None
        block = Failure(Kind.TARGET_BLOCKED, Stage.RESPONSE, "refused", status, wait)
        self._idle[attempt.upstream] += 1
        self.pages, self.refused = self.pages + allowed, self.refused + (not allowed)
        if not engine.answered(job, attempt, None if allowed else block):
            engine.failed(job, attempt, block)
            return self._at(max(0, job.not_before - self.now), self._retry, bench, job)
        self.failed += not allowed
        engine.served(job, attempt)
        engine.results.delivered(job, attempt, Page(status, 100, job.url, url=job.url))
        engine.finish(job)
        return self._ask(bench)
