"""The engine on a fake clock, with no I/O."""

from dataclasses import replace
from random import Random

import pytest

from gateway.policy.engine import Engine
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.breaker import HEALTHY
from gateway.policy.model.environment import Environment
from gateway.policy.model.failures import Failure, Kind, Refused, Stage
from gateway.policy.model.job import Wait
from gateway.policy.model.results import Page, Transfer
from gateway.policy.model.rules import Rules
from gateway.policy.model.session import Lease, Pin
from gateway.policy.model.spec import Spec
from gateway.proxy.username import parse_options


def specs(how_many, first=0, **options):
    return [Spec("http", f"192.0.2.{n % 250}", 1000 + n, **options) for n in range(first, first + how_many)]


def states(upstreams):
    return [upstream.health.state for upstream in upstreams]


class Bench:
    def __init__(self, upstreams, seed=1, **rules):
        self.now, self.wall = 1000.0, 1_800_000_000.0
        self.env = Environment(Rules(**rules), lambda: self.now, lambda: self.wall + self.now, Random(seed))
        self.engine = Engine(self.env)
        self.events = []
        self.env.listeners.append(self.events.append)
        self.load(upstreams)

    @property
    def upstreams(self):
        return list(self.engine.pool.upstreams.values())

    def load(self, upstreams, **rules):
        list(self.engine.apply(replace(self.env.rules, **rules), upstreams))

    def wait(self, seconds):
        self.now += seconds
        self.engine.tick()

    def job(self, host="site.test", user="", method="GET", client=None, **fields):
        job = replace(self.engine.new_job(method, host, 80, parse_options(user)), **fields)
        job.repeatable = method != "POST"
        self.engine.admit(job, client)
        return job

    def pick(self, job):
        return self.engine.next_attempt(job)

    def succeed(self, job, attempt, seconds=0.01):
        self.now += seconds
        self.engine.answered(job, attempt)
        self.engine.served(job, attempt)
        self.engine.results.delivered(job, attempt, Page(200, 100, hash(job.site.name)))
        self.engine.finish(job)
        return attempt.upstream

    def fail(self, job, attempt, kind, seconds=0.01, **details):
        self.now += seconds
        self.engine.failed(job, attempt, Failure(kind, Stage.HANDSHAKE, "simulated", **details))

    def serve(self, seconds=lambda upstream: 0.01, **request):
        """One request that works. Returns its upstream."""
        job = self.job(**request)
        attempt = self.pick(job)
        return self.succeed(job, attempt, seconds(attempt.upstream))

    def start(self, via=None, **request):
        """A job with its first attempt begun: through `via`, or else wherever the engine chooses."""
        return Request(self, self.job(**request)).next(via)

    def prove(self, *upstreams, host="other.test"):
        for upstream in upstreams or self.upstreams:
            self.start(upstream, host=host).succeed()
        return self.upstreams

    def lease(self, upstream, id="x", country=None):
        self.engine.leases.set(upstream.id, Lease(id, upstream.id, "me", 60, self.now + 60, country))

    def pin(self, name, upstream):
        self.engine.sessions.move(self.job(user=f"session-{name}").session, Pin(upstream.id, "1"))

    def pace(self, gap, host="site.test"):
        """As if the site's 429s had taught this gap."""
        self.engine.pacing.restore(self.engine.sites.of(host), gap, self.now)

    def pace_of(self, host="site.test"):
        return self.engine.sites.of(host).pace

    def block(self, upstream, host="site.test", retry_after=None):
        self.engine.reports.by_upstream(upstream.id, host, retry_after)

    def block_on(self, upstream, host="site.test"):
        """The upstream's health on that site."""
        block = self.engine.blocks.get(host, upstream.id)
        return block.health if block else HEALTHY

    def refusal(self, **request):
        with pytest.raises(Refused) as refused:
            self.start(**request)
        return refused.value

    def take(self, kind):
        """The events of this kind since the last call."""
        events = [event for event in self.events if isinstance(event, kind)]
        self.events.clear()
        return events


class Request:
    """A job and its latest attempt. Each step returns the request, so that steps can be chained."""

    def __init__(self, bench, job):
        self.bench, self.engine, self.job = bench, bench.engine, job
        self.picked = self.attempt = self.upstream = None

    def next(self, via=None):
        self.picked = self.engine.limits.begin(self.job, via) if via else self.bench.pick(self.job)
        if isinstance(self.picked, Attempt):
            self.attempt, self.upstream = self.picked, self.picked.upstream
        return self

    def retry(self):
        """As `next`, but sits out any wait."""
        while isinstance(self.next().picked, Wait):
            self.bench.wait(self.picked.until - self.bench.now)
        return self

    def refusal(self):
        with pytest.raises(Refused) as refused:
            self.retry()
        return refused.value

    def open(self, seconds=0.01):
        self.bench.now += seconds
        self.engine.opened(self.job, self.attempt)
        return self

    def send(self, stage=Stage.RESPONSE):
        self.attempt.sent = True
        self.attempt.enter(stage, self.bench.now)
        return self

    def answer(self, status=None, seconds=0.01, retry_after=None):
        kind = Kind.TARGET_BLOCKED if status == 429 else Kind.TARGET_HTTP_ERROR
        self.bench.now += seconds
        error = status and Failure(kind, Stage.RESPONSE, "simulated", status, retry_after)
        self.engine.answered(self.job, self.attempt, error)
        return self

    def refuse(self, status=403, seconds=0.01):
        """The site blocks it. By default that is with a challenge."""
        self.bench.now += seconds
        block = Failure(Kind.TARGET_BLOCKED, Stage.RESPONSE, "simulated", status)
        self.engine.answered(self.job, self.attempt, block)
        return self

    def succeed(self, status=None, seconds=0.01, retry_after=None):
        self.answer(status, seconds, retry_after)
        self.engine.served(self.job, self.attempt)
        if self.attempt.stage is Stage.TUNNEL:
            self.engine.results.transferred(self.job, self.attempt, None)
        else:
            self.deliver()
        return self.finish()

    def deliver(self, size=100, waited=0.0, digest=None, url=0):
        status = self.attempt.failure.status if self.attempt.failure else 200
        page = Page(status, size, digest or hash(self.job.site.name), waited, url)
        self.engine.results.delivered(self.job, self.attempt, page)
        return self

    def fail(self, kind=Kind.CONNECT_REFUSED, seconds=0.01, stage=Stage.HANDSHAKE, **details):
        self.bench.now += seconds
        self.engine.failed(self.job, self.attempt, Failure(kind, stage, "simulated", **details))
        return self

    def drop(self, seconds=0.01):
        self.bench.now += seconds
        self.engine.dropped(self.job, self.attempt)
        return self

    def finish(self, error=None):
        self.engine.finish(self.job, error)
        return self

    @property
    def wait(self):
        """How long it was told to wait, or None."""
        return round(self.picked.until - self.bench.now, 3) if isinstance(self.picked, Wait) else None

    @property
    def due(self):
        return round(self.engine.timeouts.due(self.job, self.attempt) - self.bench.now, 2)

    def transfer(self, seconds=0.01, *, handshake=3000, sent=200, received=9000, quiet=0.0, **ending):
        """A TLS tunnel's result. The upstream has been `quiet` for the last part of `seconds`."""
        (self if self.attempt.stage is Stage.TUNNEL else self.open()).answer()
        self.engine.served(self.job, self.attempt)
        began = self.bench.now
        self.bench.now += seconds
        upstream_at = self.bench.now - quiet if received else began
        transfer = Transfer(began, upstream_at, handshake, sent, received, **{"closed": True} | ending)
        self.engine.results.transferred(self.job, self.attempt, transfer)
        return self.finish()

    def page(self, status=None, **page):
        self.answer(status)
        self.engine.served(self.job, self.attempt)
        return self.deliver(**page).finish()
