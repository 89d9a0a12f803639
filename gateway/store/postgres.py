"""State in a PostgreSQL database, which any number of gateways share."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from gateway.store.database import Database, Row, StateError, Transaction

SILENCE = 10.0  # a server that takes this long over one statement is taken to be down
_SCHEMA_LOCK = 0x526F7461
_DEFAULTS = {"application_name": "rotagate", "connect_timeout": 3}  # the URL may override them
_SESSION = ";".join(
    (
        # A gateway that freezes while it holds the stamp must not stop the others for long.
        "SET idle_in_transaction_session_timeout = '5s'",
        "SET lock_timeout = '8s'",
        # Else the plan that is kept for "stamp > ?" reads the whole table, at every catch-up.
        "SET enable_seqscan = off",
        "SET jit = off",  # the line above makes the one-row tables look worth compiling for
    )
)
_BAD_URL = "`state` is not a valid postgresql:// URL: check its form, and percent-encode its password"

Connection = psycopg.AsyncConnection[Row]


class PostgreSQL(Database):
    shared = True
    skip_locked = "FOR UPDATE SKIP LOCKED"
    list_tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            parts = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):  # its text would quote the password
            raise StateError(_BAD_URL) from None
        # A password that was not encoded spills into the parts that errors do quote.
        spilt = "@" in f"{parts.get('host')}{parts.get('dbname')}"
        if spilt or not re.fullmatch(r"[\d,]*", str(parts.get("port", ""))):
            raise StateError(_BAD_URL)
        self.name = f"the PostgreSQL database {parts.get('dbname', '')!r}"
        self._conninfo = make_conninfo("", **(_DEFAULTS | parts))  # type: ignore[arg-type]
        self._connection: Connection | None = None

    async def lock_schema(self, tx: Transaction) -> None:
        await tx.run("SELECT pg_advisory_xact_lock(?)", _SCHEMA_LOCK)

    @asynccontextmanager
    async def _transaction(self, write: bool) -> AsyncIterator[Transaction]:
        """Reading opens no transaction: stamps keep it in order, and a long catch-up must hold nothing."""
        try:
            connection = await self._connected()
            [(now,)] = await _run(connection, "SELECT extract(epoch FROM clock_timestamp())")
            tx = _Transaction(connection, float(now))
            if write:
                await tx.run("BEGIN ISOLATION LEVEL READ COMMITTED")
            yield tx
            if write:
                await tx.run("COMMIT")
        except psycopg.Error as error:
            await self._disconnect()
            why = str(error).strip().partition("\n")[0]
            raise StateError(f"cannot use {self.name}: {why}") from None
        except BaseException:
            await self._roll_back()
            raise

    async def _roll_back(self) -> None:
        try:
            if self._connection:
                await _run(self._connection, "ROLLBACK")
        except psycopg.Error:
            await self._disconnect()

    async def _connected(self) -> Connection:
        if self._connection is None:
            self._connection = await Connection.connect(
                self._conninfo, autocommit=True, client_encoding="utf8"
            )
            await _run(self._connection, _SESSION)
        return self._connection

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()


class _Transaction(Transaction):
    def __init__(self, connection: Connection, now: float) -> None:
        super().__init__(now)
        self._connection = connection

    async def run(self, sql: str, *parameters: object) -> list[Row]:
        return await _run(self._connection, sql, *parameters)

    async def _run_batch(self, sql: str, rows: Sequence[Row]) -> None:
        with _watched(self._connection):
            await self._connection.cursor().executemany(sql.replace("?", "%s"), rows)


async def _run(connection: Connection, sql: str, *parameters: object) -> list[Row]:
    with _watched(connection):
        cursor = await connection.execute(sql.replace("?", "%s"), parameters)
    rows: list[Row] = []
    while cursor.description and len(rows) < cursor.rowcount:
        if rows:
            await asyncio.sleep(0)
        rows += await cursor.fetchmany(2000)
    return rows


@contextmanager
def _watched(connection: Connection) -> Iterator[None]:
    """Hang up on a silent server. Cancelling would not do: psycopg then waits for the server to agree."""

    def hang_up() -> None:
        with suppress(OSError, psycopg.Error), socket.socket(fileno=socket.dup(connection.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)

    timer = asyncio.get_running_loop().call_later(SILENCE, hang_up)
    try:
        yield
    finally:
        timer.cancel()
