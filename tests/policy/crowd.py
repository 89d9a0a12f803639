"""Clients on a fake clock, each of which sends its next request when its last one has ended."""

import heapq
from itertools import count
from random import Random
from typing import NamedTuple

from gateway.policy.model.results import Transfer
from tests.policy.bench import Bench, specs

TRICKLE_GAP = 0.2  # between pieces of 16 bytes


class Result(NamedTuple):
    number: int
    began: float
    is_right: bool


class Crowd(Bench):
    """A client is a generator that yields its waits. So is `fetch`, which says if it got the page."""

    def __init__(self, size, broken, seed):
        super().__init__(specs(size), seed)
        self.random, self.results = Random(seed), []
        self.broken = set(self.random.sample(self.upstreams, broken))

    def run(self, fetch, clients, requests, sites=1):
        numbers, order, start = iter(range(requests)), count(), self.now

        def client():
            for number in numbers:
                began = self.now - start
                is_right = yield from fetch(self.start(host=f"{self.random.randrange(sites)}.test"))
                self.results.append(Result(number, began, is_right))

        timers = [(self.now, next(order), client()) for _ in range(clients)]
        while timers:
            self.now, _, steps = heapq.heappop(timers)
            if (delay := next(steps, None)) is not None:
                heapq.heappush(timers, (self.now + delay, next(order), steps))
        self.results.sort()
        return self

    def round_trip(self):
        return self.random.uniform(0.02, 0.04)

    def page(self, request, rate=0.0, broken_rate=1.0):
        """The site fails at `rate`, and broken upstreams give errors of their own at `broken_rate`."""
        yield self.round_trip()
        is_own_error = request.upstream in self.broken and self.random.random() < broken_rate
        request.answer(502 if is_own_error or self.random.random() < rate else None, seconds=0)
        self.engine.served(request.job, request.attempt)
        request.deliver().finish()
        return not is_own_error

    def tunnel(self, request, patience):
        """Broken upstreams trickle. The engine is told what `proxy/relay.py` would tell it."""
        job, attempt, results = request.job, request.attempt, self.engine.results
        yield self.round_trip()
        request.open(0)
        yield self.round_trip()
        request.answer(seconds=0)
        self.engine.served(job, attempt)
        began, trickles = self.now, request.upstream in self.broken
        transfer = Transfer(began, began, 3000, 200)
        steps = {job.site.late_after: results.lagged, job.judged_after: results.transferred}
        end = patience if trickles else self.round_trip()
        for after in sorted(each for each in (*steps, end) if each <= end):
            yield began + after - self.now
            transfer.pieces = int(after / TRICKLE_GAP)
            transfer.received = 16 * transfer.pieces
            transfer.upstream_at = began + transfer.pieces * TRICKLE_GAP
            if after < end:
                steps[after](job, attempt, transfer)
        if not trickles:
            transfer.received, transfer.pieces, transfer.upstream_at = 3000, 2, self.now
        transfer.closed = True
        results.transferred(job, attempt, transfer)
        request.finish()
        return not trickles

    def share_wrong(self, how_many):
        """Of so many requests, from the first that began after 7 s and 300 others."""
        later = [each for each in self.results if each.number >= 300 and each.began >= 7][:how_many]
        assert len(later) == how_many
        return [each.is_right for each in later].count(False) / how_many

    @property
    def wrongly_cooled(self):
        return [u for u in self.upstreams if u.score.failures and u not in self.broken]
