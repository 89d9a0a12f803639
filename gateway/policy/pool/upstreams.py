"""The upstreams that are listed, and what is remembered of those that were."""

from collections.abc import Callable
from hashlib import blake2b
from weakref import WeakValueDictionary

from gateway.policy.model.breaker import HEALTHY
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import Unlisted
from gateway.policy.model.failures import Refused, printable
from gateway.policy.model.spec import Spec
from gateway.policy.model.upstream import (
    KEEP_UNLISTED,
    MAX_UNLISTED,
    Account,
    Meter,
    Score,
    Snapshot,
    Upstream,
    Vendor,
)


class Pool:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self.upstreams: dict[str, Upstream] = {}
        self.accounts: dict[str, Account] = {}
        self.awaited: frozenset[str] = frozenset()  # pools with a list that has not been read yet
        self.unlisted: dict[str, Snapshot] = {}  # the oldest first
        self._vendors: WeakValueDictionary[str, Vendor] = WeakValueDictionary()
        self._by_exit_ip: dict[str, set[Upstream]] = {}
        # Whoever changes what an upstream's standing depends on calls this. The indexes subscribe to it.
        self.changed: Callable[[Upstream], None] = lambda upstream: None

    def find(self, id: str) -> Upstream:
        if id not in self.upstreams:
            raise Refused(404, f"unknown upstream '{printable(id, 60)}'")
        return self.upstreams[id]

    def account(self, key: str) -> Account:
        return self.accounts.get(key) or self.accounts.setdefault(key, Account(key))

    def add(self, id: str, spec: Spec, meter: Meter, past: Snapshot) -> Upstream:
        score = Score(past.proven, latency=past.latency, successes=past.successes, failures=past.failures)
        account = None
        if spec.username is not None:
            key = blake2b(ascii((spec.username, spec.password)).encode(), key=self._env.salt, digest_size=8)
            account = self.account(key.hexdigest())
        vendor = self._vendors.setdefault(account.key if account else spec.host, Vendor())
        upstream = Upstream(id, spec, spec.placeholders, meter, vendor, account, score, past.bytes)
        self.upstreams[id] = upstream
        meter.upstreams += 1
        if account:
            account.members.append(upstream)
        self.unlisted.pop(id, None)
        self.set_exit_ip(upstream, past.exit_ip)
        return upstream

    def update(self, upstream: Upstream, spec: Spec, meter: Meter) -> None:
        if spec != upstream.spec:
            upstream.listed = False  # It leaves the indexes of its old pool, country and tier.
            self.changed(upstream)
            upstream.meter.upstreams -= 1
            meter.upstreams += 1
            upstream.spec, upstream.meter, upstream.listed = spec, meter, True
        self.changed(upstream)

    def remove(self, upstream: Upstream) -> None:
        if (snapshot := self.snapshot(upstream.id)) != Snapshot(snapshot.endpoint_id):
            self.remember(upstream.id, snapshot)
            self._env.emit(Unlisted(upstream.id))
        del self.upstreams[upstream.id]
        upstream.meter.upstreams -= 1
        upstream.listed = False
        self.set_exit_ip(upstream, None)
        self.changed(upstream)

    def prune(self, account: Account) -> None:
        """Forget the members that have been removed, and the account itself once it has none."""
        account.members = [member for member in account.members if member.listed]
        if not account.members:
            del self.accounts[account.key]

    def snapshot(self, id: str) -> Snapshot:
        if (upstream := self.upstreams.get(id)) is None:
            return self.unlisted.get(id, Snapshot())
        score = upstream.score
        totals = score.successes, score.failures, upstream.bytes
        endpoint_id = upstream.spec.endpoint_id
        return Snapshot(endpoint_id, upstream.health, score.proven, score.latency, upstream.exit_ip, *totals)

    def remember(self, id: str, snapshot: Snapshot) -> None:
        at = self.unlisted[id].unlisted_at if id in self.unlisted else self._env.clock()
        self.unlisted[id] = snapshot._replace(unlisted_at=at)

    def enable_unlisted(self, id: str) -> None:
        self.remember(id, self.snapshot(id)._replace(health=HEALTHY))
        self._env.emit(Unlisted(id, enabled=True))

    def expire(self, now: float) -> None:
        """Forget snapshots that are a week old or past the cap. An operator's `disable` is kept for good."""
        stale: list[str] = []
        for id, past in self.unlisted.items():
            if len(self.unlisted) - len(stale) <= MAX_UNLISTED and now < past.unlisted_at + KEEP_UNLISTED:
                break
            if not past.health.disabled_by_operator:
                stale.append(id)
        for id in stale:
            del self.unlisted[id]

    def set_exit_ip(self, upstream: Upstream, exit_ip: str | None) -> None:
        if sharing := self._by_exit_ip.get(upstream.exit_ip or ""):
            sharing.discard(upstream)
            if not sharing:
                del self._by_exit_ip[upstream.exit_ip or ""]
        upstream.exit_ip = exit_ip
        if exit_ip and not upstream.spec.rotating:
            self._by_exit_ip.setdefault(exit_ip, set()).add(upstream)

    def sharing_exit(self, upstream: Upstream) -> list[str]:
        """The ids of the upstreams that are known to have its exit IP, its own among them."""
        return [other.id for other in self._by_exit_ip.get(upstream.exit_ip or "", [upstream])]
