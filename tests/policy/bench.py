"""Policy on a fake clock, with no I/O."""

from random import Random

from gateway.policy import outcomes, picking, roster, upkeep
from gateway.policy.failures import Failure, Stage
from gateway.policy.jobs import Job
from gateway.policy.options import parse_options
from gateway.policy.pool import Pool
from gateway.policy.rules import Rules
from gateway.policy.spec import Spec


def specs(how_many, **options):
    return [Spec("http", f"192.0.2.{n % 250}", 1000 + n, **options) for n in range(how_many)]


class Bench:
    def __init__(self, upstreams, seed=1, **rules):
        self.now, self.wall = 1000.0, 1_800_000_000.0
        self.pool = Pool(Rules(**rules), lambda: self.now, lambda: self.wall + self.now, Random(seed))
        self.events = []
        self.pool.listeners.append(self.events.append)
        self.load(upstreams)

    @property
    def upstreams(self):
        return list(self.pool.upstreams.values())

    def load(self, upstreams):
        list(roster.reconcile(self.pool, self.pool.rules, upstreams))

    def wait(self, seconds):
        self.now += seconds
        upkeep.tick(self.pool)

    def job(self, host="site.test", user="", method="GET"):
        job = Job(self.pool, method, host, 80, parse_options(user), repeatable=method != "POST")
        picking.admit(job)
        return job

    def succeed(self, job, attempt, seconds=0.01):
        self.now += seconds
        outcomes.answered(job, attempt)
        outcomes.served(job, attempt)
        outcomes.finish(job)
        return attempt.upstream

    def fail(self, job, attempt, kind, seconds=0.01, **details):
        self.now += seconds
        outcomes.failed(job, attempt, Failure(kind, Stage.HANDSHAKE, "simulated", **details))

    def serve(self, seconds=lambda upstream: 0.01, **request):
        """One request that works. Returns its upstream."""
        job = self.job(**request)
        attempt = picking.pick(job)
        return self.succeed(job, attempt, seconds(attempt.upstream))
