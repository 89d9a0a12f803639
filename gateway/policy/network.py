"""Telling an outage of our own network from the failure of some upstreams.

A few failed connects in a row call for a sweep: bare connects to a spread of upstreams. If one gets
through, the failures were theirs. If none does, it is an outage: requests fail fast, trials go round
the upstreams, and the first that connects undoes the charges. If something connects before the sweep
has begun, the outage may have been a short one, so those that failed are dialled once more.
"""

from collections.abc import Collection, Iterable
from itertools import chain, islice, zip_longest
from math import inf

from gateway.policy.failures import UNREACHABLE
from gateway.policy.upstreams import Upstream

RUN = 3  # failed connects in a row, to different upstreams, that call for a sweep
SWEEP = 128  # upstreams in one
SWEEP_REST = 1.0


class Network:
    def __init__(self) -> None:
        self.failing: set[Upstream] = set()  # since anything last connected
        self.doubtful: set[Upstream] = set()  # a run of those that ended by itself
        self.connected_at = -inf
        self.outage: str | None = None  # what to tell clients
        self.swept_at = -inf

    def unreachable(self, upstream: Upstream) -> None:
        if len(self.failing) < SWEEP:
            self.failing.add(upstream)

    def is_failing(self, pool_size: int) -> bool:
        """Never in a pool of one, which the last resort looks after."""
        return len(self.failing) >= max(2, min(RUN, pool_size))

    def to_sweep(self, upstreams: Collection[Upstream], now: float) -> list[Upstream]:
        if self.outage or now < self.swept_at + SWEEP_REST:
            return []
        if self.is_failing(len(upstreams)):
            return spread(upstream for upstream in upstreams if not upstream.health.held_by_operator)
        return [upstream for upstream in self.doubtful if upstream.health.reason in UNREACHABLE]


def spread(upstreams: Iterable[Upstream]) -> list[Upstream]:
    """Up to `SWEEP` upstreams that are as unrelated as can be, the proven ones of each vendor first."""
    vendors: dict[object, dict[str, list[Upstream]]] = {}
    for upstream in upstreams:
        spec = upstream.spec
        hosts = vendors.setdefault((spec.tier, spec.pool, upstream.proven), {})
        if len(hosts) < SWEEP or spec.host in hosts:
            hosts.setdefault(spec.host, []).append(upstream)
    by_vendor = [_interleave(map(_thinned, hosts.values())) for hosts in vendors.values()]
    return sorted(islice(_interleave(by_vendor), SWEEP), key=lambda upstream: not upstream.proven)


def _thinned(upstreams: list[Upstream]) -> list[Upstream]:
    return upstreams[:: -(-len(upstreams) // SWEEP)]


def _interleave(groups: Iterable[Iterable[Upstream]]) -> Iterable[Upstream]:
    return filter(None, chain.from_iterable(zip_longest(*groups)))
