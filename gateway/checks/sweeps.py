"""Connecting to many upstreams at once, which shows whether it is our own network that is down."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice, zip_longest
from math import ceil

from gateway.checks.connects import at_once, try_connect
from gateway.policy.model.failures import Failure, Stage
from gateway.policy.model.upstream import Upstream
from gateway.tasks import Tasks
from gateway.upstream.dialer import Dialer

SWEEP_SIZE = 128
SWEEP_GAP = 1.0
OUTAGE_CONNECTS_PER_TICK = 4


class Sweeper:
    def __init__(self, dialer: Dialer, tasks: Tasks, descriptors: int) -> None:
        self._engine, self._network, self._dialer, self._tasks = (
            dialer.engine,
            dialer.engine.network,
            dialer,
            tasks,
        )
        self._limit = max(8, at_once(descriptors))
        self._next_at = 0.0
        self._to_retry: Iterator[Upstream] = iter(())

    def tick(self) -> None:
        if self._network.outage:
            if len(self._tasks) < self._limit:
                for upstream in islice(self._to_retry, OUTAGE_CONNECTS_PER_TICK):
                    self._tasks.spawn(self._retry(upstream))
        elif time.monotonic() >= self._next_at and (upstreams := spread(self._network.to_sweep())):
            self._next_at, self._to_retry = float("inf"), cycle(upstreams)
            self._tasks.spawn(self._sweep(upstreams[: self._limit], self._network.is_failing()))

    async def _sweep(self, upstreams: list[Upstream], of_whole_pool: bool) -> None:
        began = time.monotonic()
        try:
            failures = await asyncio.gather(*map(self._connect, upstreams))
            self._engine.attribution.swept(
                dict(zip(upstreams, failures, strict=True)), began, of_whole_pool=of_whole_pool
            )
        finally:
            self._next_at = time.monotonic() + SWEEP_GAP

    async def _retry(self, upstream: Upstream) -> None:
        if await self._connect(upstream) is None:
            self._network.connected(time.monotonic())

    async def _connect(self, upstream: Upstream) -> Failure | None:
        """Only the connect counts here, since a failure after it shows that the network works."""
        failure = await try_connect(self._dialer, upstream, self._engine.env.rules.budget.connect)
        return failure if failure and failure.stage is Stage.CONNECT else None


def spread(upstreams: Iterable[Upstream]) -> list[Upstream]:
    """A sample that is as varied as can be in tier, pool, host and port, with the proven ones first."""
    vendors: dict[object, dict[str, list[Upstream]]] = {}
    for upstream in upstreams:
        hosts = vendors.setdefault((upstream.spec.tier, upstream.spec.pool, upstream.score.proven), {})
        if len(hosts) < SWEEP_SIZE or upstream.spec.host in hosts:
            hosts.setdefault(upstream.spec.host, []).append(upstream)
    sample = _interleave(
        _interleave(ports[:: ceil(len(ports) / SWEEP_SIZE)] for ports in hosts.values())
        for hosts in vendors.values()
    )
    return sorted(islice(sample, SWEEP_SIZE), key=lambda upstream: not upstream.score.proven)


def _interleave(groups: Iterable[Iterable[Upstream]]) -> Iterable[Upstream]:
    return filter(None, chain.from_iterable(zip_longest(*groups)))
