"""What has changed in memory and is not yet written. No request waits for any of it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

from gateway.policy.engine import Engine
from gateway.policy.model.breaker import State
from gateway.policy.model.events import (
    AccountChanged,
    BlockChanged,
    Event,
    PaceChanged,
    SessionChanged,
    Transition,
    Unlisted,
)
from gateway.policy.model.failures import printable
from gateway.policy.model.session import Session
from gateway.store import facts, pins
from gateway.store.database import Database, Row, Transaction

MAX_TRANSITIONS = 50_000  # This bounds both the table and the rows that wait for it.
MAX_UNWRITTEN = 500_000  # This bounds memory while the database is down.
BATCH_SIZE = 2_000  # Transactions are short, since other gateways cannot write during one.


class Journal:
    def __init__(
        self, database: Database, engine: Engine, writer: str, is_leader: Callable[[], bool]
    ) -> None:
        self._database, self._engine, self._writer, self._is_leader = database, engine, writer, is_leader
        # A dict keeps the order, so that other gateways learn of a disable before its upstream leaves.
        self.facts: dict[facts.Key, None] = {}
        self.transitions: deque[Row] = deque(maxlen=MAX_TRANSITIONS)  # Their times are monotonic.
        self._sessions: dict[str, None] = {}
        self._day: int | None = None
        self._own_bytes_written: dict[str, int] = {}
        self._others_bytes: dict[str, int] = {}
        self._all_usage_due = False
        engine.env.listeners.append(self._note)

    def _note(self, event: Event) -> None:
        if len(self.facts) + len(self._sessions) > MAX_UNWRITTEN:
            return
        match event:
            case SessionChanged(name):
                self._sessions[name] = None
            case Transition(id, _, old, new):
                # Every gateway probes for itself, so only the leader's probes go into the history.
                if new.state is not State.PROBE or self._is_leader():
                    self.transitions.append(
                        (id, new.since, old.state, new.state, new.reason, new.stage, new.detail)
                    )
                if new.state is not State.PROBE:
                    self.facts[facts.HEALTH, id] = None
                if new.disabled_by_operator != old.disabled_by_operator:
                    self.facts[facts.DISABLE, id] = None
            case BlockChanged(site, upstream_id):
                self.facts[facts.BLOCK, facts.block_key(site, upstream_id)] = None
            case PaceChanged(site):
                self.facts[facts.PACE, site] = None
            case AccountChanged(key):
                self.facts[facts.PAUSE, key] = None
            case Unlisted(upstream_id, enabled):
                self.facts[facts.DISABLE if enabled else facts.TOTALS, upstream_id] = None

    def note_all_times(self) -> None:
        """The wall clock has jumped, so every fact with a wait in it must be written again."""
        engine = self._engine
        known = engine.pool.unlisted | engine.pool.upstreams
        self._note_facts(facts.HEALTH, (id for id, upstream in known.items() if upstream.health.until))
        self._note_facts(facts.BLOCK, (facts.block_key(*pair) for pair in engine.blocks.oldest_first))
        self._note_facts(facts.PAUSE, (account.key for account in engine.accounts.paused))
        self.note_paces()

    def note_paces(self) -> None:
        """Pages shorten a pace with no event. One that was only loaded may since have been stored anew."""
        sites = self._engine.sites.all()
        self._note_facts(facts.PACE, (site.name for site in sites if site.pace.gap and site.requests))

    def note_counters(self, *, flush_all: bool = False) -> None:
        """Queue a limited number of totals. Gateways divide the limit, since each reads them all."""
        unsaved = self._engine.scores.unsaved
        count = len(unsaved) if flush_all else min(len(unsaved), 1 + BATCH_SIZE // self._engine.env.gateways)
        self._note_facts(facts.TOTALS, (unsaved.pop().id for _ in range(count)))
        self._all_usage_due = True

    def _note_facts(self, kind: str, keys: Iterable[str]) -> None:
        self.facts |= {(kind, key): None for key in keys}

    async def flush(self) -> None:
        """Write all that is waiting now. What cannot be written stays in the journal."""
        waiting = max(len(self.facts), len(self._sessions), len(self.transitions), len(self._own_usage()))
        for _ in range(0, waiting, BATCH_SIZE):
            await self._write_some()

    async def read_usage(self, tx: Transaction) -> None:
        """Daily limits count what earlier runs and other gateways have used."""
        spending, day = self._engine.spending, self._engine.spending.day
        sql = "SELECT pool, SUM(bytes) FROM usage WHERE day = ? AND writer != ? GROUP BY pool"
        rows = await tx.run(sql, day, self._writer)
        self._reset_on_new_day()
        for name, used in rows if day == spending.day else ():
            spending.add_today(spending.meter(name), int(used) - self._others_bytes.get(name, 0))
            self._others_bytes[name] = int(used)

    def _reset_on_new_day(self) -> None:
        if self._day != self._engine.spending.day:
            self._day, self._own_bytes_written, self._others_bytes = self._engine.spending.day, {}, {}

    def _own_usage(self) -> dict[str, int]:
        """Return today's byte counts that need writing. A pool with a price or a limit is not delayed."""
        self._reset_on_new_day()
        meters = (
            meter for meter in self._engine.spending.meters.values() if self._all_usage_due or meter.priced
        )
        own = {meter.name: meter.today - self._others_bytes.get(meter.name, 0) for meter in meters}
        return {name: used for name, used in own.items() if used != self._own_bytes_written.get(name, 0)}

    async def _write_some(self) -> None:
        # Rows leave the journal only inside the transaction, so a read finds each in one place or the other.
        with ExitStack() as undo:
            async with self._database.transaction() as tx:
                await self._write_facts(tx, undo.enter_context(_taken(self.facts)))
                await self._write_pins(tx, undo.enter_context(_taken(self._sessions)))
                await self._write_transitions(tx, undo.enter_context(self._transitions_taken()))
                usage, day, written = self._own_usage(), self._day, self._own_bytes_written
                self._all_usage_due = False
                await tx.run_many(
                    """INSERT INTO usage VALUES (?, ?, ?, ?)
                    ON CONFLICT (day, pool, writer) DO UPDATE SET bytes = excluded.bytes""",
                    ((day, name, self._writer, used) for name, used in usage.items()),
                )
        written |= usage

    async def _write_facts(self, tx: Transaction, keys: list[facts.Key]) -> None:
        if keys:
            await facts.write(tx, self._writer, ((*key, facts.dump(self._engine, tx, *key)) for key in keys))

    async def _write_pins(self, tx: Transaction, names: list[str]) -> None:
        def may_write(session: Session) -> bool:
            """Between gateways, a pin that no target has answered on is written only by its claim."""
            return not self._engine.env.shared or bool(
                session.claimed or session.first_site or not session.pin.upstream
            )

        known = self._engine.sessions.by_name
        if sessions := [known[name] for name in names if name in known and may_write(known[name])]:
            await pins.write(tx, sessions)

    async def _write_transitions(self, tx: Transaction, rows: list[Row]) -> None:
        await tx.run_many(
            "INSERT INTO transitions VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (id, tx.to_utc(at), *(text and printable(str(text), 1000) for text in rest))
                for id, at, *rest in rows
            ),
        )

    @contextmanager
    def _transitions_taken(self) -> Iterator[list[Row]]:
        taken = [self.transitions.popleft() for _ in range(min(BATCH_SIZE, len(self.transitions)))]
        try:
            yield taken
        except BaseException:
            self.transitions = deque([*taken, *self.transitions], maxlen=MAX_TRANSITIONS)
            raise


@contextmanager
def _taken[Item](waiting: dict[Item, None]) -> Iterator[list[Item]]:
    """Remove the oldest batch, and put it back if the `with` block fails."""
    taken = list(islice(waiting, BATCH_SIZE))
    for item in taken:
        del waiting[item]
    try:
        yield taken
    except BaseException:
        restored = dict.fromkeys(taken) | waiting
        waiting.clear()
        waiting |= restored
        raise
