"""The state as the rest of the gateway uses it: loaded at start, written behind, followed when shared."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from gateway.policy import health
from gateway.policy.failures import Refused
from gateway.policy.pool import Pool
from gateway.policy.sessions import Session
from gateway.policy.spec import Spec
from gateway.policy.upstreams import Upstream
from gateway.store import facts, leases, pins
from gateway.store.database import Database, Row, StateError, Transaction
from gateway.store.journal import MAX_TRANSITIONS, Journal
from gateway.store.sqlite import SQLite

BEAT = 0.5  # between writes, and between looks at what others wrote
COUNTERS_EVERY, PRESENCE_EVERY, PRUNE_EVERY = 10, 4, 120  # beats
ABSENT_AFTER = 7.0  # a gateway not heard from for this long has gone
CLAIM_TIME = 5.0  # a new session waits this long for a database that is down
HISTORY_DAYS = 30

log = logging.getLogger("rotagate.state")


def database_at(location: Path | str) -> Database:
    if isinstance(location, Path):
        return SQLite(location)
    try:
        from gateway.store.postgres import PostgreSQL
    except ImportError:
        raise StateError("PostgreSQL needs psycopg: install Rotagate with its `postgres` extra") from None
    return PostgreSQL(location)


class Store:
    def __init__(self, database: Database, pool: Pool) -> None:
        self._database, self._pool = database, pool
        self._id = f"{time.time_ns():x}{secrets.token_hex(4)}"  # the lowest is the oldest, and leads
        self._journal = Journal(database, pool, self._id)
        self._seen = -1  # the last stamp that was read
        self.leases = leases.Leases(database, pool)
        self.imports: dict[str, Spec] = {}
        self.imports_changed = asyncio.Event()  # by another gateway
        self.leads = not database.shared  # whether this gateway runs the scheduled checks
        self.fault: str | None = None

    async def open(self) -> None:
        pool = self._pool
        pool.salt, pool.shared = await self._database.open(), self._database.shared
        try:
            async with self._database.transaction(write=False) as tx:
                await self._read(tx)
                await self._journal.read_usage(tx)
        except (ValueError, TypeError, KeyError) as error:
            why = f"a stored value cannot be read: {type(error).__name__}"
            raise StateError(f"{self._database.name} is corrupt ({why}). It has not been changed") from None
        self.imports_changed.clear()
        if pool.shared:
            await self._show_presence()

    async def run(self) -> None:
        for beat in count(1):
            await asyncio.sleep(BEAT)
            try:
                wrote = await self._beat(beat)
            except StateError as error:
                if not self.fault:
                    log.warning("%s; traffic goes on from memory", error)
                self.fault = str(error)
            else:
                if self.fault and wrote:
                    log.info("the state is being written again")
                    self.fault = None

    async def close(self) -> None:
        try:
            self._journal.note_records(most=None)
            await self._journal.flush(counters=True)
            if self._pool.shared:
                async with self._database.transaction() as tx:
                    await tx.run("DELETE FROM gateways WHERE id = ?", self._id)
        except StateError as error:
            log.warning("the latest changes are not saved: %s", error)

    # What the API acknowledges is committed first.

    async def flush(self) -> None:
        await self._journal.flush()

    async def add_imports(self, specs: dict[str, Spec]) -> None:
        async with self._database.transaction() as tx:
            await facts.write(
                tx, self._id, ((facts.IMPORT, id, facts.spec_body(s)) for id, s in specs.items())
            )
        self.imports |= specs

    async def remove_import(self, id: str) -> None:
        async with self._database.transaction() as tx:
            await facts.write(tx, self._id, [(facts.IMPORT, id, None)])
        self.imports.pop(id, None)

    async def hold(self, upstream: Upstream, held: bool) -> None:
        """An operator's `disable` or `enable`."""
        pool, id = self._pool, upstream.id
        async with self._database.transaction() as tx:
            body = facts.hold_body(tx, upstream.spec.seat, pool.clock()) if held else None
            await facts.write(tx, self._id, [(facts.HOLD, id, body), (facts.HEALTH, id, None)])
        pool.set_health(
            upstream, (health.disabled if held else health.enabled)(upstream.health, pool.clock())
        )
        self._journal.facts.discard((facts.HOLD, id))

    async def history(self, upstream_id: str | None, limit: int) -> list[dict[str, Any]]:
        """Transitions, newest first. While the database is down, only those that are still unwritten."""
        rows, where = [], ("WHERE upstream = ?", upstream_id) if upstream_id else ("",)
        with suppress(StateError):
            async with self._database.transaction(write=False) as tx:
                rows = await tx.run(
                    f"SELECT * FROM transitions {where[0]} ORDER BY at DESC LIMIT ?", *where[1:], limit
                )
        unwritten = [row for row in reversed(self._journal.transitions) if upstream_id in (None, row[0])]
        rows = [(id, self._pool.to_utc(at), *rest) for id, at, *rest in unwritten[:limit]] + rows
        names = ("upstream", "at", "from", "to", "reason", "stage", "detail")
        return [dict(zip(names, row, strict=True)) for row in rows[:limit]]

    # Other gateways

    async def catch_up(self) -> None:
        if self._pool.shared:
            async with self._database.transaction(write=False) as tx:
                await self._read(tx)

    async def claim(self, session: Session) -> None:
        """Agree a new session's pin. Going ahead alone could give it another address on another gateway."""
        give_up = time.monotonic() + CLAIM_TIME
        while True:
            try:
                return await asyncio.shield(self._claim(session))
            except StateError as error:
                if time.monotonic() > give_up:
                    raise Refused(503, f"a new session needs the shared state: {error}") from None
                await asyncio.sleep(0.2)

    async def _claim(self, session: Session) -> None:
        async with self._database.transaction() as tx:
            await pins.claim(tx, session)
        await self.catch_up()

    async def _beat(self, beat: int) -> bool:
        if await self._database.correct_clock():
            self._journal.note_all_times()
        if beat % COUNTERS_EVERY == 0:
            self._journal.note_records()
        wrote = await self._journal.flush(counters=beat % COUNTERS_EVERY == 0)
        if self._pool.shared:
            async with self._database.transaction(write=False) as tx:
                await self._read(tx)
                if beat % COUNTERS_EVERY == 0 or any(meter.priced for meter in self._pool.meters.values()):
                    await self._journal.read_usage(tx)
            if self.fault or beat % PRESENCE_EVERY == 0:
                await self._show_presence()
                wrote = True
        if self.leads and (beat % PRUNE_EVERY == 0 or (self.fault and not wrote)):
            await self._prune()
            wrote = True
        return wrote

    async def _read(self, tx: Transaction) -> None:
        """Take in what was stamped since the last time. The first time, that is everything."""
        pool, since = self._pool, self._seen
        [(stamp,)] = await tx.run("SELECT stamp FROM rotagate")
        if stamp == since:
            return
        since = since if stamp > since else -1  # the database was restored from a copy
        sql = "SELECT kind, key, body FROM facts WHERE stamp > ? AND writer != ? ORDER BY stamp"
        async for kind, key, text in _paced(await tx.run(sql, since, self._id)):
            body = text and json.loads(text)
            if kind == facts.IMPORT:
                self._load_import(key, body)
            elif (kind, key) not in self._journal.facts:  # else ours is newer, and about to replace it
                facts.load(pool, tx, kind, key, body)
        async for row in _paced(await tx.run(f"SELECT {leases.COLUMNS} FROM leases WHERE stamp > ?", since)):
            leases.load(pool, tx, row)
        sql = f"SELECT {pins.COLUMNS} FROM pins WHERE stamp > ? ORDER BY expires"
        async for row in _paced(await tx.run(sql, since)):
            pins.load(pool, tx, row)
        self._seen = stamp

    def _load_import(self, id: str, body: facts.Body) -> None:
        if body:
            self.imports[id] = Spec(**body)
        else:
            self.imports.pop(id, None)
        self.imports_changed.set()

    async def _show_presence(self) -> None:
        async with self._database.transaction() as tx:
            sql = "INSERT INTO gateways VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET seen = excluded.seen"
            await tx.run(sql, self._id, tx.now)
            sql = "SELECT COUNT(*), MIN(id) FROM gateways WHERE seen > ?"
            [(live, leader)] = await tx.run(sql, tx.now - ABSENT_AFTER)
        self._pool.gateways, self.leads = live, leader == self._id

    async def _prune(self) -> None:
        pool = self._pool
        async with self._database.transaction() as tx:
            await tx.stamp()
            # An idle upstream's record lasts as long as it is listed, and a week more.
            sql = "SELECT kind, key FROM facts WHERE expires < ? AND body IS NOT NULL AND kind IN (?, ?)"
            expired = await tx.run(sql, tx.now, facts.RECORD, facts.HEALTH)
            await tx.run_many(
                "UPDATE facts SET expires = ? WHERE kind = ? AND key = ?",
                ((tx.now + facts.WEEK, kind, key) for kind, key in expired if key in pool.upstreams),
            )
            for table, column, age in (
                ("facts", "expires", 0),
                ("pins", "expires", 0),
                ("gateways", "seen", 3600),
                ("transitions", "at", HISTORY_DAYS * 86400),
            ):
                await tx.run(f"DELETE FROM {table} WHERE {column} < ?", tx.now - age)
            await tx.run("DELETE FROM usage WHERE day < ?", pool.day - HISTORY_DAYS)
            oldest_kept = "SELECT at FROM transitions ORDER BY at DESC LIMIT 1 OFFSET ?"
            await tx.run(f"DELETE FROM transitions WHERE at < ({oldest_kept})", MAX_TRANSITIONS)


async def _paced(rows: Iterable[Row]) -> AsyncIterator[Row]:
    for number, row in enumerate(rows, 1):
        if number % 500 == 0:
            await asyncio.sleep(0)
        yield row
