"""Tunnels to busy targets, opened ahead of demand."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import NamedTuple

from gateway.policy import demand, outcomes
from gateway.policy.demand import Demand
from gateway.policy.failures import Failed
from gateway.policy.jobs import Attempt, Job
from gateway.proxy.tasks import Tasks
from gateway.upstream.alarms import never
from gateway.upstream.dialer import Dialer
from gateway.upstream.link import Link

MAX_TARGETS = 1024


class Spare(NamedTuple):
    job: Job
    attempt: Attempt
    link: Link


class Stock:
    __slots__ = ("demand", "opening", "ready")

    def __init__(self) -> None:
        self.demand = Demand()
        self.ready: deque[Spare] = deque()
        self.opening: list[Attempt] = []


class Standby:
    def __init__(self, dialer: Dialer, tasks: Tasks, limit: int) -> None:
        self._dialer, self._tasks, self._limit = dialer, tasks, limit
        self._stocks: OrderedDict[Hashable, Stock] = OrderedDict()  # least recently wanted first
        self.count = 0  # open or opening

    def has_stock(self, job: Job) -> bool:
        stock = self._stocks.get((job.host, job.port, job.view))
        return bool(stock and stock.ready and demand.may_stand_by(job))

    def take(self, job: Job) -> tuple[Attempt, Link] | None:
        stock, now = self._stocks[job.host, job.port, job.view], job.pool.clock()
        while stock.ready:
            spare = stock.ready.popleft()
            if _is_usable(spare, now):
                self.count -= 1
                demand.adopt(job, spare.attempt, now)
                self._top_up(stock, job, now)
                return spare.attempt, spare.link
            self._drop(spare)
        return None

    def note_demand(self, job: Job) -> None:
        """The job's target has just answered a ClientHello."""
        if not demand.may_stand_by(job):
            return
        key, now = (job.host, job.port, job.view), job.pool.clock()
        if stock := self._stocks.get(key):
            self._stocks.move_to_end(key)
        else:
            stock = self._stocks[key] = Stock()
            if len(self._stocks) > MAX_TARGETS:
                self._clear(self._stocks.popitem(last=False)[1])
        stock.demand.arrive(now)
        self._top_up(stock, job, now)

    def expire(self, now: float) -> None:
        for stock in self._stocks.values() if self.count else ():
            for _ in range(len(stock.ready)):
                spare = stock.ready.popleft()
                if _is_usable(spare, now):
                    stock.ready.append(spare)
                else:
                    self._drop(spare)

    def close(self) -> None:
        self._limit = 0
        while self._stocks:
            self._clear(self._stocks.popitem()[1])

    def _top_up(self, stock: Stock, like: Job, now: float) -> None:
        wanted = stock.demand.wanted(like)
        if wanted <= len(stock.ready):
            return
        late = now - demand.too_slow(like)
        coming = sum(attempt.began > late for attempt in stock.opening)
        room = min(2 * wanted - len(stock.opening), self._limit - self.count)
        for _ in range(min(wanted - len(stock.ready) - coming, room)):
            if not (picked := demand.pick_standby(like)):
                return
            self.count += 1
            stock.opening.append(picked[1])
            self._tasks.spawn(self._open(stock, *picked))

    async def _open(self, stock: Stock, job: Job, attempt: Attempt) -> None:
        try:
            link = await self._dialer.tunnel(job, attempt)
        except Failed as failed:
            self.count -= 1
            outcomes.failed(job, attempt, failed.failure)
            outcomes.finish(job)
        else:
            link.wait_until(never)
            wanted = self._stocks.get((job.host, job.port, job.view)) is stock
            if wanted and attempt.took < demand.too_slow(job):
                stock.ready.append(Spare(job, attempt, link))
            else:
                self._drop(Spare(job, attempt, link))
        finally:
            stock.opening.remove(attempt)

    def _clear(self, stock: Stock) -> None:
        while stock.ready:
            self._drop(stock.ready.pop())

    def _drop(self, spare: Spare) -> None:
        self.count -= 1
        spare.link.close()
        outcomes.dropped(spare.job, spare.attempt)


def _is_usable(spare: Spare, now: float) -> bool:
    return not spare.link.eof and not spare.link.buffer and demand.is_fresh(spare.job, spare.attempt, now)
