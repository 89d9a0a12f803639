"""The `leases` table has one row for each upstream ever leased, so none can be leased twice."""

import secrets

from gateway.policy import leases
from gateway.policy.failures import Refused, printable
from gateway.policy.pool import Lease, Pool
from gateway.store.database import Database, Row, Transaction

COLUMNS = "upstream, id, holder, country, ttl, expires"


class Leases:
    def __init__(self, database: Database, pool: Pool) -> None:
        self._database, self._pool = database, pool

    async def acquire(self, holder: str, ttl: float, name: str | None, country: str | None) -> Lease:
        pool = self._pool
        for batch in leases.candidates(pool, name, country):
            ids = [upstream.id for upstream in batch]
            async with self._database.transaction() as tx:
                rows = [(id,) for id in sorted(ids)]
                await tx.run_many(
                    "INSERT INTO leases (upstream, expires, stamp) VALUES (?, 0, 0) ON CONFLICT DO NOTHING",
                    rows,
                )
            while lease := await self._claim(ids, holder, ttl, country):
                upstream = pool.upstreams.get(lease.upstream)
                if upstream and leases.is_free(pool, upstream):
                    leases.grant(pool, lease)
                    return lease
                await self.release(lease.id)  # a session took it while the claim was being written
                ids.remove(lease.upstream)
        raise Refused(409, "no upstream is free: each is leased, kept by a session, or not eligible")

    async def renew(self, id: str, ttl: float | None) -> Lease:
        async with self._database.transaction() as tx:
            row = await self._change(
                tx, id, "ttl = COALESCE(?, ttl), expires = ? + COALESCE(?, ttl)", ttl, tx.now, ttl
            )
        load(self._pool, tx, row)
        return self._pool.leases[id]

    async def release(self, id: str) -> None:
        async with self._database.transaction() as tx:
            row = await self._change(tx, id, "expires = 0")
        load(self._pool, tx, row)

    async def _claim(self, ids: list[str], holder: str, ttl: float, country: str | None) -> Lease | None:
        async with self._database.transaction() as tx:
            while ids:
                marks, order = (
                    ", ".join("?" * len(ids)),
                    " ".join(f"WHEN ? THEN {n}" for n in range(len(ids))),
                )
                rows = await tx.run(
                    f"""SELECT upstream FROM leases WHERE upstream IN ({marks}) AND expires <= ?
                    ORDER BY CASE upstream {order} END LIMIT 1 {self._database.skip_locked}""",
                    *ids, tx.now, *ids,
                )  # fmt: skip
                if not rows:
                    break
                upstream, stamp = rows[0][0], await tx.stamp()  # no pin can be claimed from here on
                pinned = "SELECT 1 FROM pins WHERE upstream = ? AND expires > ? LIMIT 1"
                if self._database.shared and await tx.run(pinned, upstream, tx.now):
                    ids.remove(upstream)
                    continue
                id, expires = secrets.token_hex(12), tx.now + ttl
                await tx.run(
                    """UPDATE leases SET id = ?, holder = ?, country = ?, ttl = ?, expires = ?, stamp = ?
                    WHERE upstream = ?""",
                    id, holder, country, ttl, expires, stamp, upstream,
                )  # fmt: skip
                return Lease(id, upstream, holder, ttl, tx.loaded(expires, ttl), country)
        return None

    @staticmethod
    async def _change(tx: Transaction, id: str, change: str, *values: object) -> Row:
        sql = f"UPDATE leases SET {change} WHERE id = ? AND expires > ? RETURNING {COLUMNS}"
        if not id.isalnum() or not (rows := await tx.run(sql, *values, id, tx.now)):
            raise Refused(404, f"unknown or expired lease '{printable(id, 60)}'")
        await tx.run("UPDATE leases SET stamp = ? WHERE id = ?", await tx.stamp(), id)
        return rows[0]


def load(pool: Pool, tx: Transaction, row: Row) -> None:
    upstream, id, holder, country, ttl, expires = row
    held = pool.leased.get(upstream)
    if held and (held.id != id or expires <= tx.now):
        leases.end(pool, held)
    if expires > tx.now:
        until = tx.loaded(expires, ttl)
        if held and held.id == id:
            held.ttl, held.until = ttl, until
        else:
            leases.grant(pool, Lease(id, upstream, holder, ttl, until, country))
