"""Bringing the pool into line with the configuration, and keeping what has been learned."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gateway.policy.affinity.sessions import Sessions
from gateway.policy.health.attribution import Attribution
from gateway.policy.model.breaker import HEALTHY
from gateway.policy.model.session import Pin
from gateway.policy.model.spec import Spec
from gateway.policy.pool.spending import Spending
from gateway.policy.pool.upstreams import Pool


@dataclass(slots=True)
class Reload:
    """A corrected password makes a new upstream. It inherits an operator's `disable`, and the sessions."""

    pool: Pool
    spending: Spending
    attribution: Attribution
    sessions: Sessions

    def steps(self, specs: Iterable[Spec]) -> Iterator[None]:
        """Yields after each small step. Where two specs are the same upstream, the first wins."""
        pool, cooldowns = self.pool, self.attribution.cooldowns
        wanted: dict[str, Spec] = {}
        for spec in specs:
            wanted.setdefault(spec.id(self.attribution.env.salt), spec)
            yield

        disabled = defaultdict(list)
        for id, known in (pool.unlisted | pool.upstreams).items():
            if known.health.disabled_by_operator and id not in wanted:
                disabled[pool.snapshot(id).endpoint_id].append(id)
        successors, replaced = self._successors(wanted), []

        for id, spec in wanted.items():  # New ones come first, so that the pool is never empty in between.
            if upstream := pool.upstreams.get(id):
                pool.update(upstream, spec, self.spending.meter(spec.pool))
            else:
                past = pool.snapshot(id)
                upstream = pool.add(id, spec, self.spending.meter(spec.pool), past)
                cooldowns.set(upstream, past.health, announce=False)
                self.attribution.network.outage = None  # A new upstream deserves a try.
                if disabled and (former := disabled.get(spec.endpoint_id)):
                    replaced.append(former.pop())
                    cooldowns.disable(upstream)
            yield

        for session in list(self.sessions.latest_first()) if successors else ():
            if successor := successors.get(session.pin.upstream or ""):
                self.sessions.move(session, Pin(successor, session.pin.exit), settled=True)
            yield

        for id in pool.upstreams.keys() - wanted.keys():
            pool.remove(pool.upstreams[id])
            yield
        for account in list(pool.accounts.values()):
            pool.prune(account)
            if not account.members:
                self.attribution.accounts.set(account, HEALTHY, announce=False)
            yield
        for id in replaced:
            pool.enable_unlisted(id)

    def _successors(self, wanted: dict[str, Spec]) -> dict[str, str]:
        """The new id of each upstream that sessions keep and whose password has changed.

        Some vendors' exits differ only in the password, so an endpoint that is listed twice has no successor.
        """
        pool, listed = self.pool, defaultdict(list)
        gone = self.sessions.on.keys() - wanted.keys()
        for id, spec in wanted.items() if gone else ():
            listed[spec.endpoint_id].append(id)
        return {
            old: new[0]
            for old in gone
            if len(new := listed[pool.snapshot(old).endpoint_id]) == 1
            and new[0] not in pool.upstreams
            and (old in pool.upstreams or new[0] not in pool.unlisted)
        }
