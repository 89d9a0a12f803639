"""State in a SQLite file, which one process owns."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiosqlite
from filelock import FileLock, Timeout

from gateway.store.database import Database, Row, StateError, Transaction

CLOCK_JUMP = 5.0
_DAMAGED = "It has not been changed: restore it from a copy, or move it away to start afresh"


class SQLite(Database):
    shared = False
    skip_locked = ""  # there is one writer
    list_tables = "SELECT name FROM sqlite_master WHERE type = 'table'"

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        self._owner = FileLock(f"{path.resolve()}.lock", timeout=0, mode=0o600)
        self._turn = asyncio.Lock()
        self._connection: aiosqlite.Connection | None = None
        self._epoch = time.time() - time.monotonic()  # so that its clock never jumps under a lease

    async def connect(self) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._owner.acquire()
            if not self._path.exists():
                self._path.touch(mode=0o600)
            connection = await self._connected()
            [(verdict,)] = await connection.execute_fetchall("PRAGMA quick_check(1)")
        except Timeout:
            raise StateError(
                f"{self.name} is in use by another Rotagate: give each its own `state`"
            ) from None
        except (OSError, sqlite3.OperationalError) as error:
            raise StateError(f"cannot open the state file {self.name}: {error}") from None
        except sqlite3.Error as error:
            verdict = str(error)
        if verdict != "ok":
            raise StateError(
                f"the state file {self.name} is corrupt ({' '.join(verdict.split())}). {_DAMAGED}"
            )

    async def open(self) -> bytes:
        salt = await super().open()
        with suppress(OSError, sqlite3.OperationalError):  # read-only or locked: the first write will say so
            self._path.chmod(self._path.stat().st_mode & 0o600)
            await (await self._connected()).execute_fetchall("PRAGMA journal_mode = WAL")
        return salt

    @asynccontextmanager
    async def transaction(self, *, write: bool = True) -> AsyncIterator[Transaction]:
        async with self._turn:
            try:
                connection = await self._connected()
                try:
                    await connection.execute_fetchall("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield _Transaction(connection, self._epoch + time.monotonic())
                    await connection.commit()
                except BaseException:
                    await connection.rollback()
                    raise
            except sqlite3.Error as error:
                await self._disconnect()  # a file that was read-only when opened stays so until reopened
                raise StateError(f"cannot use the state file {self.name}: {error}") from None

    async def correct_clock(self) -> bool:
        jump = time.time() - time.monotonic() - self._epoch
        if abs(jump) < CLOCK_JUMP:
            return False
        async with self.transaction() as tx:
            for table in ("facts", "pins", "leases"):
                await tx.run(f"UPDATE {table} SET expires = expires + ?", jump)
        self._epoch += jump
        return True

    async def close(self) -> None:
        await self._disconnect()
        self._owner.release()

    async def _connected(self) -> aiosqlite.Connection:
        if self._connection is None:
            self._connection = await aiosqlite.connect(self._path, isolation_level=None, timeout=1)
        return self._connection

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()


class _Transaction(Transaction):
    def __init__(self, connection: aiosqlite.Connection, now: float) -> None:
        super().__init__(now)
        self._connection = connection

    async def run(self, sql: str, *parameters: object) -> list[Row]:
        return list(map(tuple, await self._connection.execute_fetchall(sql, parameters)))

    async def _run_batch(self, sql: str, rows: Sequence[Row]) -> None:
        await (await self._connection.executemany(sql, rows)).close()
