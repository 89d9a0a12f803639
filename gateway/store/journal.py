"""What has changed in memory and is not yet written. No request waits for any of it."""

from collections import deque
from itertools import islice
from typing import NamedTuple

from gateway.policy import events
from gateway.policy.health import State
from gateway.policy.pool import Pool
from gateway.policy.sessions import Session
from gateway.store import facts, pins
from gateway.store.database import Database, Row, Transaction

MAX_TRANSITIONS = 50_000  # in the table, and waiting for it
MAX_UNWRITTEN = 500_000  # facts and pins that wait while the database is down
RECORDS_AT_ONCE = 2_000


class Batch(NamedTuple):
    facts: set[facts.Key]
    sessions: set[Session]
    transitions: list[Row]
    usage: dict[str, int]


class Journal:
    def __init__(self, database: Database, pool: Pool, writer: str) -> None:
        self._database, self._pool, self._writer = database, pool, writer
        self.facts: set[facts.Key] = set()
        self.transitions: deque[Row] = deque(maxlen=MAX_TRANSITIONS)  # their times are monotonic
        self._sessions: set[Session] = set()
        self._day = pool.day
        self._written: dict[str, int] = {}  # today's bytes by pool: this process's...
        self._others: dict[str, int] = {}  # ...and everyone else's
        pool.listeners.append(self._note)

    def _note(self, event: events.Event) -> None:
        if len(self.facts) + len(self._sessions) > MAX_UNWRITTEN:
            return
        match event:
            case events.SessionChanged(session):
                self._sessions.add(session)
            case events.Transition(upstream, old, new):
                self.transitions.append((upstream.id, new.since, old.state, new.state, *new[1:4]))
                if new.state is not State.PROBE:  # each gateway probes for itself
                    self.facts.add((facts.HEALTH, upstream.id))
                if new.held_by_operator != old.held_by_operator:
                    self.facts.add((facts.HOLD, upstream.id))
            case events.BlockChanged(site, upstream_id):
                self.facts.add((facts.BLOCK, facts.block_key(site, upstream_id)))
            case events.AccountChanged(account):
                self.facts.add((facts.PAUSE, account.key))
            case events.Departed(upstream_id, unheld):
                self.facts.add((facts.HOLD if unheld else facts.RECORD, upstream_id))

    def note_all_times(self) -> None:
        """The wall clock has jumped, so every fact with a time in it must be written again."""
        pool = self._pool
        self.facts |= {(facts.HEALTH, u.id) for u in pool.upstreams.values() if u.health.until}
        self.facts |= {(facts.BLOCK, facts.block_key(*pair)) for pair in pool.blocks.oldest_first}
        self.facts |= {(facts.PAUSE, account.key) for account in pool.paused}

    def note_records(self, most: int | None = RECORDS_AT_ONCE) -> None:
        upstreams = list(islice(self._pool.worked, most))
        self._pool.worked.difference_update(upstreams)
        self.facts |= {(facts.RECORD, upstream.id) for upstream in upstreams}

    async def flush(self, *, counters: bool = False) -> bool:
        """Write it all in one transaction, or keep it all. False if there was nothing to write."""
        batch = Batch(self.facts, self._sessions, list(self.transitions), self._own_usage(counters))
        if not any(batch):
            return False
        self.facts, self._sessions = set(), set()
        self.transitions.clear()
        try:
            async with self._database.transaction() as tx:
                await self._write(tx, batch)
        except BaseException:
            self.facts |= batch.facts
            self._sessions |= batch.sessions
            self.transitions = deque([*batch.transitions, *self.transitions], maxlen=MAX_TRANSITIONS)
            raise
        self._written |= batch.usage
        return True

    async def read_usage(self, tx: Transaction) -> None:
        """Daily limits count what earlier runs and other gateways have used."""
        pool, day = self._pool, self._pool.day
        sql = "SELECT pool, SUM(bytes) FROM usage WHERE day = ? AND writer != ? GROUP BY pool"
        rows = await tx.run(sql, day, self._writer)
        self._turn_day()
        for name, used in rows if day == pool.day else ():
            meter = pool.meter(name)
            meter.today += int(used) - self._others.get(name, 0)
            self._others[name] = int(used)
            pool.review(meter)

    def _turn_day(self) -> None:
        if self._day != self._pool.day:
            self._day, self._written, self._others = self._pool.day, {}, {}

    def _own_usage(self, unpriced_too: bool) -> dict[str, int]:
        self._turn_day()
        meters = (meter for meter in self._pool.meters.values() if unpriced_too or meter.priced)
        own = {meter.name: meter.today - self._others.get(meter.name, 0) for meter in meters}
        return {name: used for name, used in own.items() if used != self._written.get(name, 0)}

    async def _write(self, tx: Transaction, batch: Batch) -> None:
        pool = self._pool
        await facts.write(tx, self._writer, ((*key, facts.dump(pool, tx, *key)) for key in batch.facts))
        # Between gateways, a pin that no target has answered on is written only by its claim.
        await pins.write(
            tx, (s for s in batch.sessions if not pool.shared or s.claimed or s.home or not s.upstream)
        )
        await tx.run_many(
            "INSERT INTO transitions VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (id, tx.stored(at), *(text and str(text) for text in rest))
                for id, at, *rest in batch.transitions
            ),
        )
        await tx.run_many(
            """INSERT INTO usage VALUES (?, ?, ?, ?)
            ON CONFLICT (day, pool, writer) DO UPDATE SET bytes = excluded.bytes""",
            ((self._day, name, self._writer, used) for name, used in batch.usage.items()),
        )
