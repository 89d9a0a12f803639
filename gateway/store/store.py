"""Loads the state at start, writes changes in the background, and reads those of other gateways."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

from gateway.policy.engine import Engine
from gateway.policy.model.failures import Refused
from gateway.policy.model.session import Session
from gateway.policy.model.spec import Spec
from gateway.policy.model.upstream import Upstream
from gateway.store import facts, leases, pins, records
from gateway.store.coalescer import Coalescer
from gateway.store.database import Database, Row, StateError, Transaction
from gateway.store.journal import BATCH_SIZE, Journal
from gateway.store.presence import Presence
from gateway.store.pruning import prune
from gateway.store.sqlite import SQLite

SYNC_INTERVAL = 0.5
COUNTERS_EVERY, PRESENCE_EVERY, PRUNE_EVERY = 10, 4, 120  # These count syncs.
CLAIM_TIMEOUT = 5.0

log = logging.getLogger("rotagate.state")


def database_at(location: Path | str, *, guest: bool = False) -> Database:
    if isinstance(location, Path):
        return SQLite(location, guest=guest)
    try:
        from gateway.store.postgres import PostgreSQL
    except ImportError:
        raise StateError("PostgreSQL needs psycopg: install Rotagate with its `postgres` extra") from None
    return PostgreSQL(location)


class Store:
    def __init__(self, database: Database, engine: Engine) -> None:
        self._database, self._engine, self._env = database, engine, engine.env
        self._id = secrets.token_hex(6)
        self._presence = Presence(database, engine.env, self._id)
        self._journal = Journal(database, engine, self._id, lambda: self.is_leader)
        self._last_revision = -1
        self._unclaimed: set[Session] = set()
        self._flush = Coalescer(self._journal.flush)
        self._catch_up = Coalescer(self._read_changes)
        self._claim = Coalescer(self._claim_pins)
        self.leases = leases.Leases(database, engine, self.catch_up)
        self.imports: dict[str, Spec] = {}
        self.imports_changed = asyncio.Event()  # It is set for changes that no API call will apply.

    @property
    def is_leader(self) -> bool:
        """Only the leader runs the scheduled checks."""
        return not self._database.shared or self._presence.is_leader

    @property
    def fault(self) -> str | None:
        return self._database.fault

    async def open(self) -> None:
        env, database = self._env, self._database
        env.salt, env.shared = await database.open(), database.shared
        if env.shared:  # All gateways then show the same times, and start the day together.
            env.utc = database.utc
            self._engine.spending.tick()
        try:
            async with database.transaction(write=False) as tx:
                await self._read(tx)
                await self._journal.read_usage(tx)
        except (ValueError, TypeError, KeyError) as error:
            why = f"a stored value cannot be read: {type(error).__name__}"
            raise StateError(f"{database.name} is corrupt ({why}). It has not been changed") from None
        self.imports_changed.clear()
        if env.shared:
            await self._presence.renew()

    async def run(self) -> None:
        warned = False
        for number in count(1):
            await asyncio.sleep(SYNC_INTERVAL)
            if self.fault and not warned:
                log.warning("%s; traffic goes on from memory", self.fault)
                warned = True
            with suppress(StateError):  # The error is reported through `fault`.
                await (self._recover() if warned else self._sync(number))
                if warned:
                    log.info("the state is being written again")
                    warned = False

    async def close(self) -> None:
        try:
            self._journal.note_counters(flush_all=True)
            self._journal.note_paces()
            await self._flush()
            if self._env.shared:
                await self._presence.leave()
        except StateError as error:
            log.warning("the latest changes are not saved: %s", error)

    # These methods commit before they return, because the API acknowledges their changes.

    async def flush(self) -> None:
        await self._flush()

    async def add_imports(self, specs: dict[str, Spec]) -> None:
        """A long list is committed in parts. If one fails, the earlier ones stay."""
        remaining = iter(specs.items())
        try:
            while part := dict(islice(remaining, BATCH_SIZE)):
                async with self._database.transaction() as tx:
                    rows = ((facts.IMPORT, id, records.dump_spec(spec)) for id, spec in part.items())
                    await facts.write(tx, self._id, rows)
                self.imports |= part
        except StateError:
            self.imports_changed.set()
            raise

    async def remove_import(self, id: str) -> None:
        async with self._database.transaction() as tx:
            await facts.write(tx, self._id, [(facts.IMPORT, id, None)])
        self.imports.pop(id, None)

    async def set_disabled(self, upstream: Upstream, disabled: bool) -> None:
        id, now = upstream.id, self._env.clock()
        async with self._database.transaction() as tx:
            body = records.dump_disable(tx, upstream.spec.endpoint_id, now) if disabled else None
            await facts.write(tx, self._id, [(facts.DISABLE, id, body), (facts.HEALTH, id, None)])
        self._engine.set_disabled(upstream, disabled)
        self._journal.facts.pop((facts.DISABLE, id), None)

    async def history(self, upstream_id: str | None, limit: int) -> list[dict[str, Any]]:
        """List transitions, newest first. While the database is down, only unwritten ones are listed."""
        rows, where = [], ("WHERE upstream = ?", upstream_id) if upstream_id else ("",)
        with suppress(StateError):
            async with self._database.transaction(write=False) as tx:
                rows = await tx.run(
                    f"SELECT * FROM transitions {where[0]} ORDER BY at DESC LIMIT ?", *where[1:], limit
                )
        unwritten = [row for row in reversed(self._journal.transitions) if upstream_id in (None, row[0])]
        rows = [(id, self._env.to_utc(at), *rest) for id, at, *rest in unwritten[:limit]] + rows
        names = ("upstream", "at", "from", "to", "reason", "stage", "detail")
        return [dict(zip(names, row, strict=True)) for row in rows[:limit]]

    async def catch_up(self) -> None:
        if self._env.shared:
            await self._catch_up()

    async def claim(self, session: Session) -> None:
        """Store a new session's pin before it is used, or another gateway could give it another upstream."""
        deadline = time.monotonic() + CLAIM_TIMEOUT
        while True:
            self._unclaimed.add(session)
            try:
                return await self._claim()
            except StateError:  # Its text names the database's host, so it stays in the log and the API.
                if time.monotonic() > deadline:
                    raise Refused(503, "a new session needs the shared state, which is down", 1) from None
                # Waiting sessions wake together, so that they share one transaction.
                await asyncio.sleep(SYNC_INTERVAL - time.monotonic() % SYNC_INTERVAL)

    async def _claim_pins(self) -> None:
        sessions, self._unclaimed = self._unclaimed, set()
        async with self._database.transaction() as tx:
            await pins.claim(tx, sessions)
        await self._catch_up()

    async def _read_changes(self) -> None:
        async with self._database.transaction(write=False) as tx:
            await self._read(tx)

    async def _sync(self, number: int) -> None:
        if await self._database.correct_clock():
            self._journal.note_all_times()
        if counters_due := number % COUNTERS_EVERY == 0:
            self._journal.note_counters()
        await self._flush()
        async with self._database.transaction(write=False) as tx:
            if self._env.shared:
                await self._read(tx)
            if counters_due or any(meter.priced for meter in self._engine.spending.meters.values()):
                await self._journal.read_usage(tx)
        if self._env.shared and number % PRESENCE_EVERY == 0:
            await self._presence.renew()
        if self.is_leader and number % PRUNE_EVERY == 1:  # A `run` may not last until a later sync.
            await prune(self._database, self._engine)

    async def _recover(self) -> None:
        """A fault is over when a real write has gone through, and nothing is left to write or to read."""
        async with self._database.transaction() as tx:
            await tx.take_revision()
        await self._flush()
        if self._env.shared:
            await self._presence.renew()
            await self._read_changes()
        self._database.fault = None

    async def _read(self, tx: Transaction) -> None:
        """Load the rows that have changed since the last read. The first read loads everything."""
        engine, since = self._engine, self._last_revision
        [(revision,)] = await tx.run("SELECT stamp FROM rotagate")
        if revision == since:
            return
        # A lower revision means that the database was restored from a backup.
        since = since if revision > since else -1
        sql = "SELECT kind, key, body FROM facts WHERE stamp > ? AND writer != ? ORDER BY stamp"
        # After a fault our own rows are read too, since a commit that seemed to fail may have succeeded.
        skipped_writer = "" if self.fault else self._id
        async for kind, key, text in _cooperatively(await tx.run(sql, since, skipped_writer)):
            body = text and json.loads(text)
            if kind == facts.IMPORT:
                self._load_import(key, body)
            elif kind == facts.PACE and self._last_revision >= 0:
                continue
            elif (kind, key) not in self._journal.facts:  # An unwritten fact of ours is newer.
                facts.load(engine, tx, kind, key, body)
        async for row in _cooperatively(
            await tx.run(f"SELECT {leases.COLUMNS} FROM leases WHERE stamp > ?", since)
        ):
            leases.load(engine, tx, row)
        sql = f"SELECT {pins.COLUMNS} FROM pins WHERE stamp > ? ORDER BY expires"
        async for row in _cooperatively(await tx.run(sql, since)):
            pins.load(engine, tx, row)
        self._last_revision = revision

    def _load_import(self, id: str, body: facts.Body) -> None:
        if body:
            self.imports[id] = records.load_spec(body)
        else:
            self.imports.pop(id, None)
        self.imports_changed.set()


async def _cooperatively(rows: Iterable[Row]) -> AsyncIterator[Row]:
    for number, row in enumerate(rows, 1):
        if number % 500 == 0:
            await asyncio.sleep(0)
        yield row
