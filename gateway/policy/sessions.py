"""Sticky sessions: which upstream each one keeps."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.policy.jobs import Attempt

SESSION_LIFE = 1800.0  # unused for this long, it is forgotten
SAVE_EVERY = 300.0  # how often the store hears that it is still in use
MAX_SESSIONS = 500_000


@dataclass(slots=True, eq=False)
class Session:
    name: str
    used_at: float
    upstream: str | None = None  # its pin
    exit: str = ""  # the eight digits that fill `{session}`
    turn: int = 0  # counts its pins: between gateways, the highest wins
    home: str | None = None  # the first site that it reached; until then it is not settled
    reached: tuple[str, ...] = ()  # the last few sites that answered it
    strict: bool = False
    claimed: bool = False  # the shared store has agreed to this pin
    saved_at: float = -inf
    active: int = 0
    first_tries: tuple["Attempt", ...] = ()  # through its pin, until it is settled
    strikes: int = 0  # failures through its pin, one after another
    struck_at: float = -inf
    candidate: tuple[str, str] | None = None  # the upstream and exit it will move to, if they reach the site
    visited: frozenset[str] | None = None  # sites asked for since a report moved it; None: no such move
    deaf_until: float = -inf  # reports before this are about the upstream that it left
    detours: dict[str, str] | None = None  # site -> the side session that serves it from another pool


class Sessions:
    def __init__(self) -> None:
        self.by_name: OrderedDict[str, Session] = OrderedDict()  # least recently used first
        self.load: Counter[str] = Counter()  # by upstream id
        self.pinned = 0

    def use(self, name: str, now: float) -> Session:
        if session := self.by_name.get(name):
            session.used_at = now
            self.by_name.move_to_end(name)
        else:
            session = self.by_name[name] = Session(name, now)
            if len(self.by_name) > MAX_SESSIONS:
                self._forget_oldest()
        return session

    def pin(self, session: Session, upstream_id: str | None, exit: str, turn: int) -> None:
        if self.by_name.get(session.name) is session:
            self._unload(session)
            if upstream_id:
                self.load[upstream_id] += 1
                self.pinned += 1
        session.upstream, session.exit, session.turn = upstream_id, exit, turn
        session.strikes, session.candidate, session.first_tries = 0, None, ()

    def expire(self, now: float) -> list[Session]:
        """Forget the unused. Returns those that only an open tunnel has kept alive."""
        kept = []
        while self.by_name:
            oldest = next(iter(self.by_name.values()))
            if now < oldest.used_at + (SESSION_LIFE / 2 if oldest.active else SESSION_LIFE):
                break
            if oldest.active:
                kept.append(self.use(oldest.name, now))
            else:
                self._forget_oldest()
        return kept

    def _forget_oldest(self) -> None:
        self._unload(self.by_name.popitem(last=False)[1])

    def _unload(self, session: Session) -> None:
        if session.upstream:
            self.pinned -= 1
            self.load[session.upstream] -= 1
            if not self.load[session.upstream]:
                del self.load[session.upstream]
