"""State in a PostgreSQL database, which any number of gateways share."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from math import inf

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from gateway.store.database import Database, Row, StateError, Transaction

RECONNECT_AFTER = 0.5
_SCHEMA_LOCK = 0x526F7461
# A server that has gone silent is noticed within seconds. The URL may override any of these.
_DEFAULTS = {
    "application_name": "rotagate",
    "connect_timeout": 3,
    "keepalives_idle": 3,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
}
# A gateway that freezes while it holds the stamp must not stop the others for long.
_SESSION = "SET idle_in_transaction_session_timeout = '5s'; SET lock_timeout = '20s'"


class PostgreSQL(Database):
    shared = True
    skip_locked = "FOR UPDATE SKIP LOCKED"
    list_tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"

    def __init__(self, url: str) -> None:
        try:
            parts = conninfo_to_dict(url)
        except psycopg.Error:  # its text would quote the password
            raise StateError(
                "`state` is not a valid postgresql:// URL: percent-encode its password"
            ) from None
        if "@" in f"{parts.get('host')}{parts.get('port')}{parts.get('dbname')}":
            raise StateError("`state` is not a valid postgresql:// URL: percent-encode its password")
        self.name = f"the PostgreSQL database {parts.get('dbname', '')!r}"
        self._conninfo = make_conninfo("", **(_DEFAULTS | parts))  # type: ignore[arg-type]
        self._turn = asyncio.Lock()
        self._connection: psycopg.AsyncConnection[Row] | None = None
        self._failed_at, self._failure = -inf, ""

    @asynccontextmanager
    async def transaction(self, *, write: bool = True) -> AsyncIterator[Transaction]:
        async with self._turn:
            if time.monotonic() < self._failed_at + RECONNECT_AFTER:
                raise StateError(self._failure)
            try:
                if self._connection is None or self._connection.closed:
                    self._connection = await psycopg.AsyncConnection.connect(self._conninfo, autocommit=True)
                    await self._connection.execute(_SESSION)
                async with self._connection.transaction():
                    clock = await self._connection.execute("SELECT extract(epoch FROM clock_timestamp())")
                    [(now,)] = await clock.fetchall()
                    yield _Transaction(self._connection, float(now))
            except psycopg.Error as error:
                self._failed_at = time.monotonic()
                self._failure = f"cannot use {self.name}: {str(error).strip().splitlines()[0]}"
                raise StateError(self._failure) from None

    async def lock_schema(self, tx: Transaction) -> None:
        await tx.run("SELECT pg_advisory_xact_lock(?)", _SCHEMA_LOCK)

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()


class _Transaction(Transaction):
    def __init__(self, connection: psycopg.AsyncConnection[Row], now: float) -> None:
        super().__init__(now)
        self._connection = connection

    async def run(self, sql: str, *parameters: object) -> list[Row]:
        cursor = await self._connection.execute(sql.replace("?", "%s"), parameters)
        return await cursor.fetchall() if cursor.description else []

    async def _run_batch(self, sql: str, rows: Sequence[Row]) -> None:
        async with self._connection.cursor() as cursor:
            await cursor.executemany(sql.replace("?", "%s"), rows)
