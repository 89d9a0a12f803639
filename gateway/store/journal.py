"""What has changed in memory and is not yet written. No request waits for any of it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import TypeVar

from gateway.policy import events
from gateway.policy.failures import printable
from gateway.policy.health import State
from gateway.policy.pool import Pool
from gateway.policy.sessions import Session
from gateway.store import facts, pins
from gateway.store.database import Database, Row, Transaction

MAX_TRANSITIONS = 50_000  # in the table, and waiting for it
MAX_UNWRITTEN = 500_000  # facts and pins that wait while the database is down
AT_ONCE = 2_000  # rows of a kind in one transaction: other gateways cannot write until it ends

Item = TypeVar("Item")


class Journal:
    def __init__(self, database: Database, pool: Pool, writer: str, leads: Callable[[], bool]) -> None:
        self._database, self._pool, self._writer, self._leads = database, pool, writer, leads
        self.facts: dict[facts.Key, None] = {}  # in order, so that a `disable` arrives before it leaves
        self.transitions: deque[Row] = deque(maxlen=MAX_TRANSITIONS)  # their times are monotonic
        self._sessions: dict[Session, None] = {}
        self._day: int | None = None
        self._written: dict[str, int] = {}  # today's bytes by pool: this process's...
        self._others: dict[str, int] = {}  # ...and everyone else's
        self._all_usage_due = False
        pool.listeners.append(self._note)

    def _note(self, event: events.Event) -> None:
        if len(self.facts) + len(self._sessions) > MAX_UNWRITTEN:
            return
        match event:
            case events.SessionChanged(session):
                self._sessions[session] = None
            case events.Transition(upstream, old, new):
                # Every gateway probes for itself, and history need hear of that only once.
                if new.state is not State.PROBE or self._leads():
                    self.transitions.append((upstream.id, new.since, old.state, new.state, *new[1:4]))
                if new.state is not State.PROBE:
                    self.facts[facts.HEALTH, upstream.id] = None
                if new.held_by_operator != old.held_by_operator:
                    self.facts[facts.HOLD, upstream.id] = None
            case events.BlockChanged(site, upstream_id):
                self.facts[facts.BLOCK, facts.block_key(site, upstream_id)] = None
            case events.AccountChanged(account):
                self.facts[facts.PAUSE, account.key] = None
            case events.Departed(upstream_id, unheld):
                self.facts[facts.HOLD if unheld else facts.RECORD, upstream_id] = None

    def note_all_times(self) -> None:
        """The wall clock has jumped, so every fact with a wait in it must be written again."""
        pool = self._pool
        resting = [id for id, u in (pool.absent | pool.upstreams).items() if u.health.level or u.health.until]
        self._note_facts(facts.HEALTH, resting)
        self._note_facts(facts.BLOCK, (facts.block_key(*pair) for pair in pool.blocks.oldest_first))
        self._note_facts(facts.PAUSE, (account.key for account in pool.paused))

    def note_counters(self, *, every_one: bool = False) -> None:
        """Records take turns, at a rate that is divided among the gateways, since each reads them all."""
        worked = self._pool.worked
        count = len(worked) if every_one else min(len(worked), 1 + AT_ONCE // self._pool.gateways)
        self._note_facts(facts.RECORD, (worked.pop().id for _ in range(count)))
        self._all_usage_due = True

    def _note_facts(self, kind: str, keys: Iterable[str]) -> None:
        self.facts |= {(kind, key): None for key in keys}

    async def flush(self) -> None:
        """Write all that is waiting now. What cannot be written is kept."""
        waiting = max(len(self.facts), len(self._sessions), len(self.transitions), len(self._own_usage()))
        for _ in range(0, waiting, AT_ONCE):
            await self._write_some()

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

    def _own_usage(self) -> dict[str, int]:
        """What has changed. A pool with a price or a limit is always due."""
        self._turn_day()
        meters = (meter for meter in self._pool.meters.values() if self._all_usage_due or meter.priced)
        own = {meter.name: meter.today - self._others.get(meter.name, 0) for meter in meters}
        return {name: used for name, used in own.items() if used != self._written.get(name, 0)}

    async def _write_some(self) -> None:
        # Rows leave the journal only once it is our turn, so that a read never finds them in neither place.
        with ExitStack() as undo:
            async with self._database.transaction() as tx:
                await self._write_facts(tx, undo.enter_context(_taken(self.facts)))
                await self._write_pins(tx, undo.enter_context(_taken(self._sessions)))
                await self._write_transitions(tx, undo.enter_context(self._transitions_taken()))
                usage, day, written = self._own_usage(), self._day, self._written
                self._all_usage_due = False
                await tx.run_many(
                    """INSERT INTO usage VALUES (?, ?, ?, ?)
                    ON CONFLICT (day, pool, writer) DO UPDATE SET bytes = excluded.bytes""",
                    ((day, name, self._writer, used) for name, used in usage.items()),
                )
        written |= usage

    async def _write_facts(self, tx: Transaction, keys: list[facts.Key]) -> None:
        if keys:
            await facts.write(tx, self._writer, ((*key, facts.dump(self._pool, tx, *key)) for key in keys))

    async def _write_pins(self, tx: Transaction, sessions: list[Session]) -> None:
        def agreed(session: Session) -> bool:
            """Between gateways, a pin that no target has answered on is written only by its claim."""
            return not self._pool.shared or bool(session.claimed or session.home or not session.upstream)

        if any(map(agreed, sessions)):
            await pins.write(tx, filter(agreed, sessions))

    async def _write_transitions(self, tx: Transaction, rows: list[Row]) -> None:
        await tx.run_many(
            "INSERT INTO transitions VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (id, tx.stored(at), *(text and printable(str(text), 1000) for text in rest))
                for id, at, *rest in rows
            ),
        )

    @contextmanager
    def _transitions_taken(self) -> Iterator[list[Row]]:
        taken = [self.transitions.popleft() for _ in range(min(AT_ONCE, len(self.transitions)))]
        try:
            yield taken
        except BaseException:
            self.transitions = deque([*taken, *self.transitions], maxlen=MAX_TRANSITIONS)
            raise


@contextmanager
def _taken(waiting: dict[Item, None]) -> Iterator[list[Item]]:
    """The oldest few, which are put back if the block fails."""
    taken = list(islice(waiting, AT_ONCE))
    for item in taken:
        del waiting[item]
    try:
        yield taken
    except BaseException:
        restored = dict.fromkeys(taken) | waiting
        waiting.clear()
        waiting |= restored
        raise
