"""The `facts` table: where each kind of fact comes from in the engine, and where it goes back to.

A fact's body is JSON, or NULL once it has stopped being true, so that other gateways learn that too.
"""

import json
from collections.abc import Iterable

from gateway.policy.engine import Engine
from gateway.policy.model.breaker import HEALTHY, Health, State
from gateway.policy.model.upstream import KEEP_UNLISTED
from gateway.store import records
from gateway.store.database import Transaction

HEALTH, TOTALS, BLOCK, PAUSE, IMPORT = "health", "record", "block", "pause", "import"
DISABLE = "hold"  # This is stored apart from health, so that no cooldown overwrites it.
PACE = "pace"  # This is read only at a start. A running gateway goes by the refusals that it meets.
KEEP_PACE = 6 * 3600  # Time alone has shortened a pace to next to nothing by then.

Body = records.Body | None
Key = tuple[str, str]  # A fact is identified by its kind and its key.


async def write(tx: Transaction, writer: str, facts: Iterable[tuple[str, str, Body]]) -> None:
    revision = await tx.take_revision()
    await tx.run_many(
        """INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (kind, key) DO UPDATE
        SET body = excluded.body, expires = excluded.expires, writer = excluded.writer,
            stamp = excluded.stamp""",
        (
            (kind, key, body and json.dumps(body), _expiry(kind, body, tx.now), writer, revision)
            for kind, key, body in facts
        ),
    )


def _expiry(kind: str, body: Body, now: float) -> float | None:
    """What an operator set never expires."""
    if kind == BLOCK:
        return max(now, body["until"] if body else now) + 7200
    if kind == PACE:
        return now + KEEP_PACE
    return None if body and kind in (DISABLE, IMPORT) else now + KEEP_UNLISTED


def block_key(site: str, upstream_id: str) -> str:
    return f"{upstream_id} {site}"


def dump(engine: Engine, tx: Transaction, kind: str, key: str) -> Body:
    if kind == BLOCK:
        id, _, site = key.partition(" ")
        block = engine.blocks.get(site, id)
        return records.dump_block(tx, block.health) if block else None
    if kind == PAUSE:
        account = engine.pool.accounts.get(key)
        return records.dump_pause(tx, account.health) if account and account.paused else None
    if kind == PACE:
        pace = engine.sites.of(key).pace
        return records.dump_pace(tx, pace) if pace.gap else None
    snapshot = engine.pool.snapshot(key)
    health = snapshot.health
    if kind == TOTALS:
        return records.dump_totals(snapshot)
    if kind != _kind_of(health):
        return None
    if kind == DISABLE:
        return records.dump_disable(tx, snapshot.endpoint_id, health.since)
    return records.dump_health(tx, health)


def load(engine: Engine, tx: Transaction, kind: str, key: str, body: Body) -> None:
    rules = engine.env.rules
    if kind == BLOCK:
        id, _, site = key.partition(" ")
        engine.recovery.restore_block(site, id, records.load_block(tx, body, rules) if body else HEALTHY)
    elif kind == PAUSE:
        if body or key in engine.pool.accounts:
            health = records.load_pause(tx, body, rules) if body else HEALTHY
            engine.accounts.set(engine.pool.account(key), health, announce=False)
    elif kind == PACE:
        if body:
            engine.pacing.restore(engine.sites.of(key), *records.load_pace(tx, body))
    else:
        _load_upstream(engine, tx, kind, key, body)


def _load_upstream(engine: Engine, tx: Transaction, kind: str, id: str, body: Body) -> None:
    old = new = engine.pool.snapshot(id)
    if kind == TOTALS and body:
        new = records.load_totals(body, old)
    elif kind == DISABLE and body:
        endpoint_id, health = records.load_disable(tx, body)
        new = old._replace(endpoint_id=endpoint_id, health=health)
    elif kind == HEALTH and body and not old.health.disabled_by_operator:
        new = old._replace(health=records.load_health(tx, body, engine.env.rules))
    elif kind == _kind_of(old.health):  # The body is NULL, so this has stopped being true.
        new = old._replace(health=HEALTHY)
    if new is not old:
        engine.recovery.restore(id, new)


def _kind_of(health: Health) -> str | None:
    """The kind of fact that an upstream's health is stored as."""
    if health.state is State.ELIGIBLE:
        return None
    return DISABLE if health.disabled_by_operator else HEALTH
