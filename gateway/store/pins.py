"""The `pins` table: which upstream each session keeps. Where gateways disagree, the highest turn wins."""

from collections.abc import Iterable

from gateway.policy.events import Evict
from gateway.policy.pool import Pool
from gateway.policy.sessions import SAVE_EVERY, SESSION_LIFE, Session
from gateway.store.database import Row, Transaction

COLUMNS = "name, upstream, exit, turn, home, strict, expires"


async def write(tx: Transaction, sessions: Iterable[Session]) -> None:
    stamp = await tx.stamp()
    await tx.run_many(
        """INSERT INTO pins VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE
        SET upstream = excluded.upstream, exit = excluded.exit, turn = excluded.turn,
            strict = excluded.strict,
            home = CASE WHEN excluded.exit = pins.exit THEN COALESCE(pins.home, excluded.home)
                ELSE excluded.home END,
            expires = excluded.expires, stamp = excluded.stamp
        WHERE excluded.turn > pins.turn OR excluded.exit = pins.exit OR pins.expires < ?""",
        ((*_row(tx, session), stamp, tx.now) for session in sessions),
    )


async def claim(tx: Transaction, session: Session) -> None:
    """Offer the session's pin. Catching up then shows which pin stands, or that the upstream is leased."""
    await tx.stamp()  # no lease can be granted from here to the commit
    if not await tx.run("SELECT 1 FROM leases WHERE upstream = ? AND expires > ?", session.upstream, tx.now):
        await write(tx, [session])
    # Have the standing pin read again, in case this gateway has seen it once and since forgotten it.
    await tx.run("UPDATE pins SET stamp = ? WHERE name = ?", await tx.stamp(), session.name)


def load(pool: Pool, tx: Transaction, row: Row) -> None:
    name, upstream, exit, turn, home, strict, expires = row
    if expires < tx.now:
        return
    known = pool.sessions.by_name.get(name)
    used_at = tx.loaded(expires - SESSION_LIFE, 0)
    session = pool.sessions.use(name, max(used_at, known.used_at) if known else used_at)
    if exit == session.exit:
        session.home = session.home or home
    elif turn >= session.turn:
        if session.active and session.home:
            pool.emit(Evict(lambda job: job.session is session))
        pool.sessions.pin(session, upstream, exit, turn)
        session.home = home
        session.visited = frozenset() if upstream is None else None
    else:
        return
    session.claimed, session.strict, session.saved_at = True, bool(strict), used_at


def _row(tx: Transaction, session: Session) -> Row:
    session.saved_at = session.used_at
    expires = tx.stored(session.used_at + SESSION_LIFE + SAVE_EVERY)
    return (
        session.name,
        session.upstream,
        session.exit,
        session.turn,
        session.home,
        int(session.strict),
        expires,
    )
