"""The breakers of accounts. Vendors lock out a wrong password, so it must not be tried on every endpoint."""

from collections import deque

from gateway.policy.health.breakers import Backoff, Breakers
from gateway.policy.health.cooldowns import FIRST_PAUSE, Cooldowns
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.breaker import Health, State
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import AccountChanged, Notice
from gateway.policy.model.failures import REJECTED, Blame, Failure, Kind
from gateway.policy.model.upstream import Account, Standing, Upstream
from gateway.policy.pool.upstreams import Pool

REJECTIONS = 5  # This many in a row pause an account: more than a few revoked endpoints, far from a lockout.
SUSPICIOUS = 2  # After this many in a row, the endpoint that last worked is tried next.
REJECTION_TIME = 0.5  # A rejection comes within this long, or not at all.
MAX_TIMEOUTS = 500


class Accounts(Breakers[Account]):
    def __init__(self, env: Environment, pool: Pool, cooldowns: Cooldowns) -> None:
        super().__init__(env)
        self._pool, self._cooldowns = pool, cooldowns
        self.paused: set[Account] = set()

    def free_at(self, account: Account, now: float) -> float:
        """While the credentials are in doubt, only as many logins run at once as it would take to pause."""
        logins = account.logins
        while logins and logins[0] + REJECTION_TIME <= now:
            logins.popleft()
        if logins and len(logins) + len(account.rejected) >= REJECTIONS + account.timeouts:
            return logins[0] + REJECTION_TIME
        return now

    def began(self, account: Account, upstream: Upstream, now: float) -> None:
        in_doubt = account.working is None or len(account.rejected) >= SUSPICIOUS
        if in_doubt and len(account.members) > REJECTIONS:
            account.logins = account.logins or deque(maxlen=REJECTIONS + MAX_TIMEOUTS)
            account.logins.append(now)
        if account.next_up is upstream:
            self.try_next(account, None)

    def failed(self, account: Account, attempt: Attempt, failure: Failure) -> Failure | None:
        """Returns the pause's old cause, if this was its probe and has shown nothing about the login."""
        if failure.timed_out:  # That makes room for one more login, or dead endpoints would take hours.
            account.timeouts = min(account.timeouts + 1, MAX_TIMEOUTS)
        elif account.logins:
            account.logins.popleft()
        is_unclear = failure.blame is not Blame.ACCOUNT and failure.kind is not Kind.LOCAL_RESOURCE
        if account.paused and account.probe is attempt and is_unclear:
            return Failure(
                Kind[str(account.health.reason).upper()], failure.stage, account.health.detail or ""
            )
        return None

    def rejected(self, account: Account, upstream: Upstream, country: str | None) -> bool:
        """Returns whether the login has now been rejected often enough to be taken for a wrong one."""
        account.timeouts = 0
        if account.paused:
            return True
        account.country = country if not account.rejected or country == account.country else None
        if upstream not in account.rejected:
            account.rejected = (*account.rejected, upstream)[-REJECTIONS - SUSPICIOUS :]
        count, working = len(account.rejected), account.working
        # Until the endpoint that last worked has rejected them too, it takes a few more.
        needed = REJECTIONS + SUSPICIOUS
        if working in (None, *account.rejected):
            needed = max(3, min(REJECTIONS, len(account.members)))
        if SUSPICIOUS <= count < needed and working and working.standing is Standing.READY:
            self.try_next(account, working)
        return count >= needed

    def pause(self, account: Account, attempt: Attempt, failure: Failure) -> None:
        was_paused = account.paused
        if self.trip(account, failure, attempt.began) and not was_paused:
            self._env.emit(Notice(f"{_name(account, attempt.upstream)} is paused: {failure}"))

    def accepted(self, account: Account, attempt: Attempt, now: float) -> None:
        upstream, was_paused = attempt.upstream, account in self.paused
        if was_paused and not self.succeed(account, attempt.began, Health(since=now)):
            return
        account.working, account.rejected, account.logins = upstream, (), None
        if account.next_up:
            self.try_next(account, None)
        if was_paused:
            for member in account.members:
                if member.health.reason in REJECTED and member.health.until and member is not upstream:
                    self._cooldowns.set(member, member.health._replace(until=now), announce=False)
            self._cooldowns.advance(now)
            self._env.emit(Notice(f"{_name(account, upstream)} works again", warning=False))

    def try_next(self, account: Account, upstream: Upstream | None) -> None:
        former, account.next_up = account.next_up, upstream
        for member in filter(None, (former, upstream)):
            self._pool.changed(member)

    def tick(self) -> None:
        """Probes go round an account, and favour the endpoints that have not failed themselves."""
        for account in self.paused:
            if account.health.state is State.PROBE and not account.probe and account.members:
                some = self._env.random.sample(account.members, min(8, len(account.members)))
                self.try_next(account, min(some, key=_has_failed))

    def _backoff(self, reason: str | None) -> Backoff:
        return Backoff(FIRST_PAUSE, self._env.rules.cooldown.max)

    def _changed(self, account: Account, old: Health, announce: bool) -> None:
        account.rejected = ()
        self.try_next(account, None)
        was_paused = account in self.paused
        (self.paused.add if account.paused else self.paused.discard)(account)
        if account.paused != was_paused:
            for member in account.members:
                self._pool.changed(member)
        if announce and account.health.state is not State.PROBE:
            self._env.emit(AccountChanged(account.key))


def _name(account: Account, upstream: Upstream) -> str:
    return f"the account of {upstream.spec.address} ({len(account.members)} upstreams)"


def _has_failed(upstream: Upstream) -> tuple[bool, bool]:
    return upstream.standing is Standing.WITHHELD, upstream.health.state is not State.ELIGIBLE
