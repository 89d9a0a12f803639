"""Leases: one holder's sole use of an upstream."""

from collections.abc import Iterator
from itertools import islice
from zlib import crc32

from gateway.policy.events import Evict
from gateway.policy.failures import Refused, printable
from gateway.policy.health import State
from gateway.policy.pool import Lease, Pool
from gateway.policy.upstreams import POOR, Shelf, Upstream

__all__ = [
    "DEFAULT_TTL",
    "MAX_TTL",
    "Lease",
    "candidates",
    "end",
    "exit_of",
    "find",
    "grant",
    "is_free",
    "reap",
]

DEFAULT_TTL = 1800.0
MAX_TTL = 7 * 86400.0
_BATCH = 64


def candidates(pool: Pool, name: str | None, country: str | None) -> Iterator[list[Upstream]]:
    """Batches of upstreams that are free as far as this gateway knows, the best first."""
    pool.ripen(pool.clock())
    for tier in pool.view(name, country).tiers:
        in_service = (u for ring in tier.rings[: Shelf.RESTING] for u in list(ring.items))
        free = (u for u in in_service if is_free(pool, u))
        while batch := list(islice(free, _BATCH)):
            yield sorted(batch, key=lambda u: (u.cost > POOR, not u.proven, u.active))


def is_free(pool: Pool, upstream: Upstream) -> bool:
    in_service = upstream.shelf not in (None, Shelf.RESTING) and upstream.health.state is State.ELIGIBLE
    return in_service and upstream.id not in pool.sessions.load


def grant(pool: Pool, lease: Lease) -> None:
    if former := pool.leased.get(lease.upstream):
        end(pool, former)
    pool.leases[lease.id] = pool.leased[lease.upstream] = lease
    if upstream := pool.upstreams.get(lease.upstream):
        pool.shelve(upstream)
        if upstream.active:
            pool.emit(Evict(lambda job: job.carrier is not None and job.carrier.upstream is upstream))


def end(pool: Pool, lease: Lease) -> None:
    if pool.leases.pop(lease.id, None):
        del pool.leased[lease.upstream]
        if upstream := pool.upstreams.get(lease.upstream):
            pool.shelve(upstream)
            if upstream.active:
                pool.emit(Evict(lambda job: job.lease is lease))


def find(pool: Pool, id: str, status: int = 404) -> Lease:
    lease = pool.leases.get(id)
    if lease is None or lease.until <= pool.clock():
        raise Refused(status, f"unknown or expired lease '{printable(id, 60)}'")
    return lease


def reap(pool: Pool, now: float) -> None:
    for lease in [lease for lease in pool.leases.values() if lease.until <= now]:
        end(pool, lease)


def exit_of(lease: Lease) -> str:
    """The eight digits for `{session}`, the same on every gateway."""
    return str(10**7 + crc32(lease.id.encode()) % (9 * 10**7))
