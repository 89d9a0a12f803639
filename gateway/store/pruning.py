"""Deletes old rows. What is learned has an expiry and a cap, and what an operator set has neither."""

from typing import NamedTuple

from gateway.policy.engine import Engine
from gateway.policy.model.breaker import MAX_BLOCKS
from gateway.policy.model.environment import DAY
from gateway.policy.model.session import MAX_SESSIONS, MAX_TTL
from gateway.policy.model.upstream import KEEP_UNLISTED, MAX_UNLISTED
from gateway.store import facts
from gateway.store.database import NEVER_EXPIRES, Database, Transaction
from gateway.store.journal import BATCH_SIZE, MAX_TRANSITIONS

HISTORY_DAYS = 30
MAX_PACES = 10_000


class Cap(NamedTuple):
    table: str
    where: str
    time_column: str
    max_rows: int


async def prune(database: Database, engine: Engine) -> None:
    # This takes no revision: a lease claim locks its row first, so the two could deadlock.
    async with database.transaction() as tx:
        # By then, even a gateway that missed a release has let the lease expire.
        await tx.run("DELETE FROM leases WHERE expires < ?", tx.now - MAX_TTL)
        await tx.run("DELETE FROM gateways WHERE seen < ?", tx.now - 3600)
        await tx.run("DELETE FROM usage WHERE day < ?", engine.spending.day - HISTORY_DAYS)
        await tx.run("DELETE FROM transitions WHERE at < ?", tx.now - HISTORY_DAYS * DAY)
    async with database.transaction() as tx:
        await tx.take_revision()
        await _expire_facts(tx, engine)
        await tx.run(f"DELETE FROM pins WHERE expires < ? AND NOT {NEVER_EXPIRES}", tx.now)
    for cap in _caps(engine):
        await _enforce(database, cap)


async def _expire_facts(tx: Transaction, engine: Engine) -> None:
    """What is known of an upstream lasts as long as it is listed."""
    sql = "SELECT kind, key, body IS NOT NULL FROM facts WHERE expires < ? AND kind IN (?, ?) LIMIT ?"
    due = await tx.run(sql, tx.now, facts.TOTALS, facts.HEALTH, 5 * BATCH_SIZE)
    listed = {(kind, key) for kind, key, has_body in due if has_body and key in engine.pool.upstreams}
    await tx.run_many(
        "UPDATE facts SET expires = ? WHERE kind = ? AND key = ?",
        ((tx.now + KEEP_UNLISTED, *key) for key in listed),
    )
    await tx.run_many(
        "DELETE FROM facts WHERE kind = ? AND key = ?", (row[:2] for row in due if row[:2] not in listed)
    )
    await tx.run(
        "DELETE FROM facts WHERE expires < ? AND kind NOT IN (?, ?)", tx.now, facts.TOTALS, facts.HEALTH
    )


def _caps(engine: Engine) -> list[Cap]:
    upstreams = len(engine.pool.upstreams) + MAX_UNLISTED
    by_kind = {facts.BLOCK: MAX_BLOCKS, facts.PACE: MAX_PACES}
    by_kind |= dict.fromkeys((facts.TOTALS, facts.HEALTH, facts.PAUSE), upstreams)
    return [
        Cap("transitions", "TRUE", "at", MAX_TRANSITIONS),
        Cap("pins", f"NOT {NEVER_EXPIRES}", "expires", MAX_SESSIONS),
        *(Cap("facts", f"kind = '{kind}'", "expires", max_rows) for kind, max_rows in by_kind.items()),
    ]


async def _enforce(database: Database, cap: Cap) -> None:
    rows = f"FROM {cap.table} WHERE {cap.where}"
    async with database.transaction(write=False) as tx:
        [(count,)] = await tx.run(f"SELECT COUNT(*) {rows}")
    if count > cap.max_rows:
        async with database.transaction() as tx:
            await tx.take_revision()
            oldest_kept = f"SELECT {cap.time_column} {rows} ORDER BY {cap.time_column} DESC LIMIT 1 OFFSET ?"
            await tx.run(f"DELETE {rows} AND {cap.time_column} < ({oldest_kept})", cap.max_rows - 1)
