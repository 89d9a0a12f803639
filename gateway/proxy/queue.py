"""A bounded queue for jobs whose upstreams are all busy.

Jobs that wait for the same thing form a line, and only the job at its head is offered to the engine. A freed
slot wakes only the job that gets it.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil, inf
from typing import Protocol

from gateway.policy.engine import Engine
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Refused
from gateway.policy.model.job import Claim, Job, Wait
from gateway.policy.model.session import Session

MAX_WAITING = 10_000
# For this long after a client has left a line, its newest job goes first. In a line that is longer than its
# clients will wait, the oldest would each leave before their page came.
OVERLOAD = 5.0


class Peers(Protocol):
    """The other gateways, as seen through a shared store. Both calls raise `Refused` while it is down."""

    async def claim(self, session: Session) -> None: ...

    async def catch_up(self) -> None: ...


_Turn = asyncio.Future[Attempt | Claim]


@dataclass(slots=True, eq=False)
class _Line:
    resource: Hashable
    need: Hashable
    waiters: OrderedDict[Job, _Turn] = field(default_factory=OrderedDict)
    timer: asyncio.TimerHandle | None = None
    left_at: float = -inf

    def head(self) -> Job:
        first = next(iter(self.waiters))
        is_overloaded = time.monotonic() < self.left_at + OVERLOAD
        return next(reversed(self.waiters)) if is_overloaded and not first.attempts else first


class Queue:
    def __init__(self, engine: Engine, peers: Peers, make_room: Callable[[Job], None]) -> None:
        self._engine, self._peers, self._make_room = engine, peers, make_room
        self._loop = asyncio.get_running_loop()
        self._lines: dict[Hashable, dict[Hashable, _Line]] = {}  # by resource, and then by need
        self._line_of: dict[Job, _Line] = {}
        self._freed: set[Hashable] = set()
        self._due: set[_Line] = set()

    @property
    def waiting(self) -> int:
        return len(self._line_of)

    async def find_lease(self, id: str) -> None:
        """Another gateway may have granted it just now."""
        if self._engine.env.shared and id not in self._engine.leases.by_id:
            with suppress(Refused):
                await self._peers.catch_up()

    def pick(self, job: Job) -> Attempt | None:
        """The job's next attempt, if it need not wait. Raises `ConnectionError` if its client has left."""
        if job.attempts and job.is_abandoned(time.monotonic()):
            raise ConnectionResetError("the client has gone")
        if self._lines:
            resource, need = self._engine.waiting.needs(job)
            if need in self._lines.get(resource, ()):
                return None
        picked = self._engine.next_attempt(job)
        return picked if isinstance(picked, Attempt) else None

    async def wait(self, job: Job) -> Attempt:
        if self.waiting >= MAX_WAITING:
            raise Refused(503, f"every upstream is busy, and {MAX_WAITING} requests are waiting already")
        try:
            async with asyncio.timeout(job.deadline - time.monotonic()):
                while isinstance(picked := await self._turn(job), Claim):
                    await self._peers.claim(picked.session)
        except TimeoutError:
            raise job.out_of_turns() from None
        return picked

    def tick(self) -> None:
        """Drop the jobs whose clients have left, and look again at each line."""
        for job, line in list(self._line_of.items()):
            self._is_wanted(job, line)
        self._freed.update(self._lines)
        self._serve_freed()

    async def _turn(self, job: Job) -> Attempt | Claim:
        turn: _Turn = self._loop.create_future()
        line = self._join(job, turn)
        if len(line.waiters) == 1:
            self._serve(line)
        else:
            job.queued = True
        try:
            return await turn
        except asyncio.CancelledError:
            if job in self._line_of:
                self._line_of[job].left_at = time.monotonic()
                self._leave(job)
            elif (
                not turn.cancelled() and not turn.exception() and isinstance(picked := turn.result(), Attempt)
            ):
                self._engine.dropped(job, picked)
            raise

    def _join(self, job: Job, turn: _Turn) -> _Line:
        resource, need = self._engine.waiting.needs(job)
        lines = self._lines.setdefault(resource, {})
        line = self._line_of[job] = lines.get(need) or lines.setdefault(need, _Line(resource, need))
        line.waiters[job] = turn
        line.waiters.move_to_end(job, last=not job.attempts)  # A retry has had its wait.
        self._engine.wake = self._wake
        return line

    def _leave(self, job: Job) -> _Turn:
        line = self._line_of.pop(job)
        turn = line.waiters.pop(job)
        if not line.waiters:
            if line.timer:
                line.timer.cancel()
            del self._lines[line.resource][line.need]
            if not self._lines[line.resource]:
                del self._lines[line.resource]
        if not self._lines:
            self._engine.wake = None
        return turn

    def _wake(self, job: Job) -> None:
        """The job has moved on, so what it held may be free. The engine is still in the middle of that."""
        self._serve_soon()
        self._freed.add(None)
        for attempt in job.attempts:
            self._freed.update((attempt.upstream, attempt.upstream.vendor))

    def _time_out(self, line: _Line) -> None:
        self._serve_soon()
        self._due.add(line)

    def _serve_soon(self) -> None:
        if not (self._freed or self._due):
            self._loop.call_soon(self._serve_freed)

    def _serve_freed(self) -> None:
        """Lines may be waiting for the same turn, so the one that has waited longest goes first."""
        lines = {line for line in self._due if line.waiters}
        lines.update(line for resource in self._freed for line in self._lines.get(resource, {}).values())
        self._freed, self._due = set(), set()
        for line in sorted(lines, key=lambda line: line.head().began):
            self._serve(line)

    def _serve(self, line: _Line) -> None:
        while line.waiters:
            job = line.head()
            if not self._is_wanted(job, line):
                continue
            try:
                picked = self._engine.next_attempt(job)
            except Refused as refused:
                self._leave(job).set_exception(refused)
                continue
            if not isinstance(picked, Wait):
                self._leave(job).set_result(picked)
            elif self._engine.waiting.needs(job) != (line.resource, line.need):
                self._sleep(self._join(job, self._leave(job)), picked)
            else:
                job.queued = True
                self._sleep(line, picked)
                self._make_room(job)
                return

    def _sleep(self, line: _Line, wait: Wait) -> None:
        if line.timer:
            line.timer.cancel()
        # Loops count in milliseconds, and lines that wait for the same moment must be woken together.
        moment = ceil(max(wait.until, time.monotonic()) * 1000 + 0.5) / 1000
        line.timer = self._loop.call_at(moment, self._time_out, line)

    def _is_wanted(self, job: Job, line: _Line) -> bool:
        """If not, the job leaves the line."""
        turn = line.waiters[job]
        if not turn.done():
            if not job.is_abandoned(time.monotonic()):
                return True
            turn.set_exception(ConnectionResetError("the client has gone"))
        line.left_at = time.monotonic()
        self._leave(job)
        return False
