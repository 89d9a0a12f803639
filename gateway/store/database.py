"""What the store needs of a database, and the schema that both kinds hold.

All SQL is shared, with `?` for parameters. Every stored time is UTC on the database's clock, so that
gateways whose own clocks disagree still agree.
"""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from itertools import islice
from typing import Any

from gateway.policy.model.failures import Refused

Row = tuple[Any, ...]

# Each entry is one format version. Never change a released entry: add another.
MIGRATIONS = (
    (
        # The `stamp` columns hold revision numbers. Taking the next one locks this row until the commit, so
        # revisions become visible in order. A gateway catches up by reading the rows with a higher revision
        # than the last that it saw.
        "CREATE TABLE rotagate (version INTEGER NOT NULL, salt TEXT NOT NULL, stamp BIGINT NOT NULL)",
        """CREATE TABLE facts (
            kind TEXT NOT NULL, key TEXT NOT NULL, body TEXT, expires DOUBLE PRECISION,
            writer TEXT NOT NULL, stamp BIGINT NOT NULL, PRIMARY KEY (kind, key))""",
        "CREATE INDEX facts_stamp ON facts (stamp)",
        """CREATE TABLE pins (
            name TEXT PRIMARY KEY, upstream TEXT, exit TEXT NOT NULL, turn BIGINT NOT NULL, home TEXT,
            strict INTEGER NOT NULL, expires DOUBLE PRECISION NOT NULL, stamp BIGINT NOT NULL)""",
        "CREATE INDEX pins_stamp ON pins (stamp)",
        "CREATE INDEX pins_upstream ON pins (upstream)",
        """CREATE TABLE leases (
            upstream TEXT PRIMARY KEY, id TEXT UNIQUE, holder TEXT, country TEXT, ttl DOUBLE PRECISION,
            expires DOUBLE PRECISION NOT NULL, stamp BIGINT NOT NULL)""",
        "CREATE INDEX leases_stamp ON leases (stamp)",
        """CREATE TABLE transitions (
            upstream TEXT NOT NULL, at DOUBLE PRECISION NOT NULL, old TEXT NOT NULL, new TEXT NOT NULL,
            reason TEXT, stage TEXT, detail TEXT)""",
        "CREATE INDEX transitions_upstream ON transitions (upstream, at)",
        "CREATE INDEX transitions_at ON transitions (at)",
        """CREATE TABLE usage (
            day INTEGER NOT NULL, pool TEXT NOT NULL, writer TEXT NOT NULL, bytes BIGINT NOT NULL,
            PRIMARY KEY (day, pool, writer))""",
        "CREATE TABLE gateways (id TEXT PRIMARY KEY, joined BIGINT NOT NULL, seen DOUBLE PRECISION NOT NULL)",
    ),
    # From this format on, a `record` fact also has a `seat`.
    (
        "ALTER TABLE pins ADD COLUMN avoid TEXT NOT NULL DEFAULT ''",
        # A side session's name ends in its country, and `uk` now means `gb`.
        """UPDATE pins SET name = substr(name, 1, length(name) - 2) || 'gb'
        WHERE substr(name, length(name) - 2) = ',uk'
            AND substr(name, 1, length(name) - 2) || 'gb' NOT IN (SELECT name FROM pins)""",
    ),
)

# A strict session that has reached its first site stays until it is ended.
NEVER_EXPIRES = "(pins.strict = 1 AND pins.home IS NOT NULL)"


class StateError(Refused):
    """The state cannot be opened, read or written. The text says why, and holds no secret."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message, retry_after=1)


class _RollBack(Exception):
    pass


def placeholders(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


class Transaction(ABC):
    def __init__(self, now: float) -> None:
        self.now = now
        self.offset = now - time.monotonic()
        self._revision: int | None = None

    def to_utc(self, monotonic: float) -> float:
        return monotonic + self.offset

    def to_monotonic(self, utc: float, max_ahead: float) -> float:
        return min(utc, self.now + max_ahead) - self.offset

    @abstractmethod
    async def run(self, sql: str, *parameters: object) -> list[Row]: ...

    @abstractmethod
    async def _run_batch(self, sql: str, rows: Sequence[Row]) -> None: ...

    async def run_many(self, sql: str, rows: Iterable[Row]) -> None:
        remaining = iter(rows)
        while batch := list(islice(remaining, 500)):
            await self._run_batch(sql, batch)
            await asyncio.sleep(0)

    async def take_revision(self) -> int:
        """Return this transaction's revision number. No other gateway can take one until the commit."""
        if self._revision is None:
            [(revision,)] = await self.run("UPDATE rotagate SET stamp = stamp + 1 RETURNING stamp")
            self._revision = int(revision)
        return self._revision


class Database(ABC):
    name: str  # Messages show this, so it holds no secret.
    shared: bool
    may_hold_other_tables = False
    skip_locked: str  # This clause ends a SELECT that claims a row.
    list_tables: str

    def __init__(self) -> None:
        self.fault: str | None = None  # The store clears this once a write succeeds again.
        self._failures = 0
        self._lock = asyncio.Lock()
        self._closed = False
        self._offset = 0.0

    def utc(self) -> float:
        """Estimate the database's clock from the last transaction."""
        return time.monotonic() + self._offset

    @asynccontextmanager
    async def transaction(self, *, write: bool = True) -> AsyncIterator[Transaction]:
        """Transactions run one at a time. A failed one is rolled back and raises `StateError`."""
        failures = self._failures
        async with self._lock:
            if self._closed:
                raise StateError("the gateway is stopping")
            # Callers that queued behind a failure share it, or they would time out one by one.
            if self.fault and self._failures > failures:
                raise StateError(self.fault)
            try:
                async with self._transaction(write) as tx:
                    self._offset = tx.offset
                    yield tx
            except StateError as error:
                self.fault = str(error)
                self._failures += 1
                raise

    async def close(self) -> None:
        async with self._lock:
            self._closed = True
            await self._disconnect()

    @abstractmethod
    def _transaction(self, write: bool) -> AbstractAsyncContextManager[Transaction]: ...

    @abstractmethod
    async def _disconnect(self) -> None: ...

    async def connect(self) -> None:  # noqa: B027
        """Do any work that must come before the first transaction."""

    async def lock_schema(self, tx: Transaction) -> None:  # noqa: B027
        """Keep out other gateways that are starting at this moment."""

    async def correct_clock(self) -> bool:
        """If the wall clock has jumped, move the stored times with it and return True."""
        return False

    async def open(self) -> bytes:
        """Bring the schema up to date, and return the salt for upstream ids."""
        await self.connect()
        async with self.transaction(write=False) as tx:
            version, salt = await self._format(tx)
        if version < len(MIGRATIONS):
            async with self.transaction() as tx:
                salt = await self._migrate(tx)
        return salt.encode()

    @asynccontextmanager
    async def preview(self) -> AsyncIterator[Transaction]:
        """Show the state in the newest format, and then roll the migration back."""
        await self.connect()
        async with self.transaction(write=False) as tx:
            version, _ = await self._format(tx)
        with suppress(_RollBack):
            async with self.transaction(write=version < len(MIGRATIONS)) as tx:
                await self._migrate(tx)
                yield tx
                raise _RollBack

    async def _migrate(self, tx: Transaction) -> str:
        await self.lock_schema(tx)
        version, salt = await self._format(tx)
        for number, statements in enumerate(MIGRATIONS[version:], version + 1):
            for statement in statements:
                await tx.run(statement)
            if number == 1:
                await tx.run("INSERT INTO rotagate VALUES (0, ?, 0)", salt)
            await tx.run("UPDATE rotagate SET version = ?", number)
        return salt

    async def _format(self, tx: Transaction) -> tuple[int, str]:
        tables = {name for (name,) in await tx.run(self.list_tables)}
        if not tables or (self.may_hold_other_tables and "rotagate" not in tables):
            return 0, secrets.token_hex(16)
        if "rotagate" not in tables or not (rows := await tx.run("SELECT version, salt FROM rotagate")):
            raise StateError(f"{self.name} is some other program's database: choose another `state`")
        version, salt = rows[0]
        if not isinstance(version, int) or version < 1 or not isinstance(salt, str):
            raise StateError(f"{self.name} is corrupt (its format cannot be read). It has not been changed")
        if version > len(MIGRATIONS):
            formats = f"format {version}; this one reads up to {len(MIGRATIONS)}"
            raise StateError(f"{self.name} was written by a newer Rotagate ({formats}): upgrade to use it")
        return version, salt
