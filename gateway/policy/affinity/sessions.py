"""The table of sessions. `pinning.py` decides when one moves."""

from collections import ChainMap, Counter, OrderedDict
from collections.abc import Iterable, Iterator
from heapq import merge

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import CloseTunnels, SessionChanged
from gateway.policy.model.failures import Failure, Refused, printable
from gateway.policy.model.job import Job
from gateway.policy.model.session import MAX_SESSIONS, SAVE_EVERY, SESSION_LIFE, Failover, Pin, Session
from gateway.policy.model.upstream import Upstream
from gateway.policy.pool.upstreams import Pool

MAX_STRICT = 100_000
MAX_REACHED, MAX_AVOIDED, MAX_NOTED_SITES = 8, 32, 64  # for one session
CHALLENGE_MEMORY = 300.0
LATE_REPORTS = 2.0  # For this long after a move, other requests may still be reporting the old block.


class Sessions:
    def __init__(self, env: Environment, pool: Pool) -> None:
        self._env, self._pool = env, pool
        self._expiring: OrderedDict[str, Session] = OrderedDict()  # the least recently used first
        self._lasting: OrderedDict[str, Session] = OrderedDict()  # strict and settled
        self.by_name = ChainMap(self._expiring, self._lasting)
        self.on: Counter[str] = Counter()  # how many are pinned to each upstream id
        self.pinned = 0

    def __len__(self) -> int:
        return len(self._expiring) + len(self._lasting)

    def latest_first(self) -> Iterator[Session]:
        tables = (reversed(table.values()) for table in (self._expiring, self._lasting))
        return merge(*tables, key=lambda session: -session.used_at)

    def find(self, name: str) -> Session:
        if name not in self.by_name:
            raise Refused(404, f"unknown session '{printable(name, 60)}'")
        return self.by_name[name]

    def upstream_of(self, pin: Pin) -> Upstream | None:
        return self._pool.upstreams.get(pin.upstream or "")

    def join(self, job: Job, name: str) -> Session:
        session, site, strict = self._use(name, job.began), job.site.name, job.options.strict
        session.is_stored = not job.login
        if job.login and job.login.pin.upstream and not session.version:
            self.move(session, job.login.pin)
            session.first_site = site
        pinned = self.upstream_of(session.pin)
        # A missing upstream may be in a list that has not been read yet.
        may_return = session.first_site and self._pool.awaited and not strict
        if not pinned.fits(job.filter) if pinned else may_return:
            # One site that needs another pool must not cost the session its address everywhere else.
            side = f"{name},{job.filter.pool or ''},{job.filter.country or ''}"
            _note_side(session, site, side)
            session = self._use(side, job.began)
            session.is_stored = not job.login
        if session.visited is not None:
            session.visited = session.visited | {site} if len(session.visited) < MAX_NOTED_SITES else None
        if strict and session.name not in self._lasting and len(self._lasting) >= MAX_STRICT:
            raise Refused(503, f"there are {MAX_STRICT:,} strict sessions already: end some", 60)
        if session.strict != strict or job.began > session.saved_at + SAVE_EVERY:
            session.strict = strict
            self._save(session)
        session.active += 1
        return session

    def finish(self, session: Session) -> None:
        session.active -= 1
        if (now := self._env.clock()) > session.used_at + 1 and session.name in self.by_name:
            self._use(session.name, now)

    def move(self, session: Session, pin: Pin, *, settled: bool = False) -> None:
        self._set_pin(session, pin, session.version + 1)
        session.claimed, session.first_site = not session.is_stored, session.first_site if settled else None
        self._save(session)

    def reached(self, session: Session, site: str, through: Pin) -> None:
        if (pair := (site, through.upstream)) in session.reported:
            session.reported = tuple(other for other in session.reported if other != pair)
        if site not in session.reached:
            session.reached = (site, *session.reached)[:MAX_REACHED]
        if through == session.pin and session.first_site is None:
            session.first_site = site
            self._save(session)

    def clear_failover(self, session: Session) -> None:
        session.failover = Failover()

    def is_first_challenge(
        self, job: Job, session: Session, attempt: Attempt, block: Failure, now: float
    ) -> bool:
        """A browser may pass a challenge, so it is a block only once it has come again."""
        rule = job.site.rule
        if not job.server_name or block.status in (429, *rule.pace_statuses, *rule.block_statuses):
            return False
        if session.challenge is None or now > session.challenge[1] + CHALLENGE_MEMORY:
            session.challenge = job.url, now
        return attempt.began < session.challenge[1]

    def passed_challenge(self, job: Job, session: Session) -> None:
        if session.challenge and session.challenge[0] == job.url:
            session.challenge = None

    def forget(self, name: str) -> None:
        if session := self._expiring.pop(name, None):
            self._count(session, -1)

    def note_block(self, session: Session, site: str, upstreams: Iterable[str]) -> None:
        session.reported = (*session.reported, *((site, id) for id in upstreams))[-MAX_AVOIDED:]

    def end(self, name: str) -> None:
        """Free the session's upstream, and close its tunnels, which a client would otherwise reuse."""
        sides = (self.find(name).side_sessions or {}).values()
        for session in filter(None, map(self.by_name.get, (name, *sides))):
            self.unpin(session)

    def unpin(self, session: Session, *, reported: bool = False) -> None:
        """The session should have another address next time."""
        now, pinned = self._env.clock(), self.upstream_of(session.pin)
        if pinned and not pinned.spec.rotating:
            left = self._pool.sharing_exit(pinned)
            session.avoid = (*(id for id in session.avoid if id not in left), *left)[-MAX_AVOIDED:]
        if reported:
            session.visited = frozenset()
            session.reports_from = now + LATE_REPORTS if session.active > 1 else now
        session.used_at = now
        self.move(session, Pin(None, self._env.new_exit()))
        if session.active:
            self._env.emit(CloseTunnels(session=session.name))

    def restore(self, stored: Session) -> None:
        """Take in a session from the store. Where two pins differ, the later version wins."""
        name, is_side, _ = stored.name.partition(",")
        if is_side and stored.first_site:
            main = self.by_name.get(name) or self._use(name, stored.used_at)
            _note_side(main, stored.first_site, stored.name)
        known = self.by_name.get(stored.name, stored)
        session = self._use(stored.name, max(stored.used_at, known.used_at))
        if stored.pin.exit == session.pin.exit:
            session.first_site = session.first_site or stored.first_site
        elif stored.version >= session.version:
            if session.active and session.first_site:
                self._env.emit(CloseTunnels(session=session.name))
            self._set_pin(session, stored.pin, stored.version)
            session.first_site = stored.first_site
            session.visited = None if stored.pin.upstream else frozenset()
        else:
            return
        session.claimed, session.saved_at = True, stored.used_at
        session.strict, session.avoid = stored.strict, stored.avoid
        self._file(session)

    def expire(self, now: float) -> None:
        while oldest := next(iter(self._expiring.values()), None):
            if now < oldest.used_at + (SESSION_LIFE / 2 if oldest.active else SESSION_LIFE):
                break
            if oldest.active:  # An open tunnel keeps it alive.
                self._save(self._use(oldest.name, now))
            else:
                self.forget(oldest.name)

    def _use(self, name: str, now: float) -> Session:
        session = self._expiring.get(name) or self._lasting.get(name) or Session(name, now)
        session.used_at = now
        self._file(session)
        return session

    def _save(self, session: Session) -> None:
        if self.by_name.get(session.name) is session:
            self._file(session)
            if session.version and session.is_stored:
                session.saved_at = session.used_at
                self._env.emit(SessionChanged(session.name))

    def _file(self, session: Session) -> None:
        lasts = session.strict and session.first_site
        table, other = (self._lasting, self._expiring) if lasts else (self._expiring, self._lasting)
        other.pop(session.name, None)
        table[session.name] = session
        table.move_to_end(session.name)
        if len(self._expiring) > MAX_SESSIONS:
            self.forget(next(iter(self._expiring)))

    def _set_pin(self, session: Session, pin: Pin, version: int) -> None:
        is_kept = self.by_name.get(session.name) is session  # A job may outlive its session's place here.
        self._count(session, -1 if is_kept else 0)
        session.pin, session.version, session.failover = pin, version, Failover()
        self._count(session, 1 if is_kept else 0)

    def _count(self, session: Session, change: int) -> None:
        if id := session.pin.upstream:
            self.pinned += change
            self.on[id] += change
            if not self.on[id]:
                del self.on[id]


def _note_side(session: Session, site: str, side: str) -> None:
    sides = [*(session.side_sessions or {}).items(), (site, side)]
    session.side_sessions = dict(sides[-MAX_NOTED_SITES:])
