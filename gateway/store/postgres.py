"""State in a PostgreSQL database, which any number of gateways share.

Nothing is left on the server between transactions, neither a setting nor a prepared statement, so a
pooler such as PgBouncer may give each transaction another connection.
"""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from gateway.store.database import Database, Row, StateError, Transaction

STATEMENT_TIMEOUT = 10.0  # A server that takes longer is treated as down.
_SCHEMA_LOCK = 0x526F7461
_DEFAULTS = {"application_name": "rotagate", "connect_timeout": 3}  # The URL may override these.
_SETTINGS = {
    # A gateway that freezes while it holds the revision lock must not stop the others for long.
    "idle_in_transaction_session_timeout": "5s",
    "lock_timeout": "8s",
    # Otherwise `stamp > ?` may scan a whole table until it has been analysed.
    "enable_seqscan": "off",
    "jit": "off",  # Without sequential scans, one-row tables look costly enough to compile for.
}
_SET_LOCAL = "SELECT " + ", ".join(
    f"set_config('{key}', '{value}', true)" for key, value in _SETTINGS.items()
)
_BEGIN = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SET_LOCAL}"
_NOW = "SELECT extract(epoch FROM clock_timestamp())"
_BAD_URL = "`state` is not a valid postgresql:// URL: check its form, and percent-encode its password"


class PostgreSQL(Database):
    shared = may_hold_other_tables = True
    skip_locked = "FOR UPDATE SKIP LOCKED"
    list_tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            parts = conninfo_to_dict(url)
        except psycopg.Error, UnicodeError:  # The error's text would quote the password.
            raise StateError(_BAD_URL) from None
        # Part of an unencoded password may be parsed as the host, port or name, which errors quote.
        has_stray_at = "@" in f"{parts.get('host')}{parts.get('dbname')}"
        if has_stray_at or not re.fullmatch(r"[\d,]*", str(parts.get("port", ""))):
            raise StateError(_BAD_URL)
        self.name = f"the PostgreSQL database {parts.get('dbname', '')!r}"
        self._connection = _Connection(make_conninfo("", **(_DEFAULTS | parts)))  # type: ignore[arg-type]

    async def lock_schema(self, tx: Transaction) -> None:
        await tx.run("SELECT pg_advisory_xact_lock(?)", _SCHEMA_LOCK)

    @asynccontextmanager
    async def _transaction(self, write: bool) -> AsyncIterator[Transaction]:
        """A read opens no transaction. Revisions keep it in order, and a long catch-up must hold no lock."""
        try:
            [(now,)] = await self._connection.run(f"{_BEGIN}; {_NOW}" if write else _NOW)
            yield _Transaction(self._connection, float(now), write)
            if write:
                await self._connection.run("COMMIT")
        except psycopg.Error as error:
            await self._disconnect()
            why = str(error).strip().partition("\n")[0]
            raise StateError(f"cannot use {self.name}: {why}") from None
        except BaseException:
            await self._roll_back()
            raise

    async def _roll_back(self) -> None:
        try:
            await self._connection.run("ROLLBACK")
        except psycopg.Error:
            await self._disconnect()

    async def _disconnect(self) -> None:
        await self._connection.close()


class _Connection:
    """A blocking connection in a thread, since psycopg's async one refuses the event loop of Windows.

    It connects when first used. Calls run in order, and one whose caller is cancelled runs to its end.
    """

    def __init__(self, conninfo: str) -> None:
        self._conninfo = conninfo
        self._thread = ThreadPoolExecutor(1, "postgres")
        self._open: psycopg.Connection[Row] | None = None
        self._socket: socket.socket | None = None

    async def run(self, sql: str, *parameters: object) -> list[Row]:
        return await self._in_thread(lambda: _rows(self._execute(sql, parameters)))

    async def run_alone(self, sql: str, *parameters: object) -> list[Row]:
        """Outside BEGIN, a pipeline is one transaction, so the settings last for just this statement."""

        def execute() -> list[Row]:
            with self._connect().pipeline():
                self._execute(_SET_LOCAL, ())
                cursor = self._execute(sql, parameters)
            return _rows(cursor)

        return await self._in_thread(execute)

    async def run_batch(self, sql: str, rows: Sequence[Row]) -> None:
        await self._in_thread(lambda: self._connect().cursor().executemany(sql.replace("?", "%s"), rows))

    async def close(self) -> None:
        await self._in_thread(self._close)

    async def _in_thread[Result](self, call: Callable[[], Result]) -> Result:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(STATEMENT_TIMEOUT, self._abort)
        try:
            return await loop.run_in_executor(self._thread, call)
        finally:
            timer.cancel()

    def _abort(self) -> None:
        """Asking the server to cancel would not do, since that waits for its answer too."""
        if duplicate := self._socket:
            with suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)

    def _execute(self, sql: str, parameters: Row) -> psycopg.Cursor[Row]:
        return self._connect().execute(sql.replace("?", "%s"), parameters)

    def _connect(self) -> psycopg.Connection[Row]:
        if self._open is None:
            self._open = psycopg.connect(
                self._conninfo, autocommit=True, client_encoding="utf8", prepare_threshold=None
            )
            # libpq closes its descriptor on an error, and the number may then go to a client's socket.
            try:
                self._socket = socket.socket(fileno=socket.dup(self._open.fileno()))
            except OSError as error:
                raise psycopg.OperationalError(str(error)) from None
        return self._open

    def _close(self) -> None:
        for resource in (self._open, self._socket):
            if resource:
                resource.close()
        self._open = self._socket = None


class _Transaction(Transaction):
    def __init__(self, connection: _Connection, now: float, begun: bool) -> None:
        super().__init__(now)
        self._connection = connection
        self._run = connection.run if begun else connection.run_alone

    async def run(self, sql: str, *parameters: object) -> list[Row]:
        return await self._run(sql, *parameters)

    async def _run_batch(self, sql: str, rows: Sequence[Row]) -> None:
        await self._connection.run_batch(sql, rows)


def _rows(cursor: psycopg.Cursor[Row]) -> list[Row]:
    """Fetch the last statement's rows in parts, since one large fetch would hold the GIL too long."""
    while cursor.nextset():
        pass
    rows: list[Row] = []
    while cursor.description and len(rows) < cursor.rowcount:
        rows += cursor.fetchmany(2000)
    return rows
