"""State in a SQLite file. One gateway at a time owns it, and any number of guests may use it besides.

A guest shares the file as gateways share PostgreSQL. The owner reads only the guests' spending.
"""

import sqlite3
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiosqlite
from filelock import FileLock, Timeout

from gateway.store.database import Database, Row, StateError, Transaction

MIN_VERSION = (3, 35)  # This is the first version with RETURNING.
CLOCK_JUMP = 5.0
MIN_PAGE_SIZE = 512
LOCK_WAIT, GUEST_LOCK_WAIT = 1.0, 10.0  # Many guests may start or end together, and each must write then.
_CORRUPT_ADVICE = "It has not been changed: restore it from a copy, or move it away to start afresh"


class SQLite(Database):
    skip_locked = ""  # Only one transaction writes at a time.
    list_tables = "SELECT name FROM sqlite_master WHERE type = 'table'"

    def __init__(self, path: Path, *, guest: bool = False) -> None:
        super().__init__()
        self.shared = guest
        self.name, self._path = str(path), path.resolve()
        self._wal, self._shm = Path(f"{self._path}-wal"), Path(f"{self._path}-shm")
        self._file_lock = FileLock(f"{self._path}.lock", timeout=0, mode=0o600)
        self._connection: aiosqlite.Connection | None = None
        self._read_only = False
        # A fixed offset keeps a jump of the wall clock from changing a lease.
        self._epoch = time.time() - time.monotonic()

    async def connect(self) -> None:
        if sqlite3.sqlite_version_info < MIN_VERSION:
            raise StateError(
                f"a state file needs SQLite {MIN_VERSION[0]}.{MIN_VERSION[1]} or later, and this Python has "
                f"{sqlite3.sqlite_version}: use a Python with a newer one, or set `state` to a PostgreSQL URL"
            )
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.shared:
                self._file_lock.acquire()
            if not self._path.exists():
                self._path.touch(mode=0o600)
            # Closing a writable connection would merge a crash's WAL into a file that we may then refuse.
            self._read_only = self._wal.exists()
            corruption = await self._find_corruption()
        except Timeout:
            raise StateError(
                f"{self.name} is in use by another Rotagate: give each its own `state`"
            ) from None
        except (OSError, sqlite3.OperationalError) as error:
            raise StateError(f"cannot open the state file {self.name}: {error}") from None
        except (sqlite3.Error, UnicodeError) as error:
            corruption = str(error)
        if corruption:
            raise StateError(f"the state file {self.name} is corrupt ({corruption}). {_CORRUPT_ADVICE}")

    async def open(self) -> bytes:
        salt = await super().open()
        self._restrict_permissions()
        # If the file is read-only or locked, the first write reports it.
        with suppress(sqlite3.OperationalError):
            await (await self._connected()).execute_fetchall("PRAGMA journal_mode = WAL")
        return salt

    async def correct_clock(self) -> bool:
        jump = time.time() - time.monotonic() - self._epoch
        if abs(jump) < CLOCK_JUMP:
            return False
        if not self.shared:  # Otherwise each guest would move the times again.
            await self._move_times(jump)
        self._epoch += jump
        return True

    async def _move_times(self, jump: float) -> None:
        async with self.transaction() as tx:
            for table in ("facts", "pins", "leases"):
                await tx.run(f"UPDATE {table} SET expires = expires + ?", jump)
            if jump < 0:  # The history must stay in order.
                await tx.run("UPDATE transitions SET at = at + ?", jump)

    async def close(self) -> None:
        await super().close()
        self._file_lock.release()

    @asynccontextmanager
    async def _transaction(self, write: bool) -> AsyncIterator[Transaction]:
        if write and self._read_only:
            self._read_only = False
            await self._disconnect()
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
            await self._disconnect()  # A file that was read-only when opened stays so until it is reopened.
            self._restrict_permissions()
            raise StateError(f"cannot use the state file {self.name}: {error}") from None

    async def _find_corruption(self) -> str | None:
        # SQLite itself takes a file of one byte for a new one, and pads a last page that was cut.
        if not self._read_only and self._path.is_file() and self._path.stat().st_size % MIN_PAGE_SIZE:
            return "it is cut short, or is not a database"
        [(result,)] = await (await self._connected()).execute_fetchall("PRAGMA quick_check(1)")
        return None if result == "ok" else " ".join(result.split())

    def _restrict_permissions(self) -> None:
        """Only the owner may read these.

        The side files get the main file's mode, so they become writable with it.
        """
        for path in (self._path, self._wal, self._shm):
            with suppress(OSError):
                path.chmod(self._path.stat().st_mode & 0o600)

    async def _connected(self) -> aiosqlite.Connection:
        if self._connection is None:
            uri = f"{self._path.as_uri()}?mode={'ro' if self._read_only else 'rw'}"
            timeout = GUEST_LOCK_WAIT if self.shared else LOCK_WAIT
            self._connection = await aiosqlite.connect(uri, uri=True, isolation_level=None, timeout=timeout)
            # Otherwise a deleted import's password would stay in the file.
            await self._connection.execute_fetchall("PRAGMA secure_delete = ON")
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
