"""Upstreams by pool, country, tier and standing, so that a pick costs the same in a pool of any size.

An index holds the upstreams of one filter, and is built on first use. Those that serve any country have an
index of their own, which all country filters share. A site that has blocked most of the upstreams in service
gets its own index of those, in which the blocked ones stand apart.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from itertools import product, starmap
from typing import NamedTuple

from gateway.policy.balancer.rings import Group, Ring
from gateway.policy.health.blocks import Blocks, sites_of
from gateway.policy.model.breaker import OUT_OF_SERVICE, Block, State
from gateway.policy.model.environment import Environment
from gateway.policy.model.failures import Refused, printable
from gateway.policy.model.job import Job
from gateway.policy.model.options import EVERYTHING, Filter
from gateway.policy.model.upstream import Cause, Standing, Upstream
from gateway.policy.pool.upstreams import Pool

ANY_COUNTRY = "*"
NOTHING = Filter(pool="")
MANY_BLOCKS = 32


class _Index:
    def __init__(self) -> None:
        self.tiers: dict[int, list[Group]] = defaultdict(lambda: [Group() for _ in Standing])
        self.places: dict[Upstream, tuple[Group, Cause | None]] = {}
        self.causes: Counter[Cause | None] = Counter()  # Those that are in service count under None.

    def put(self, upstream: Upstream, standing: Standing | None, block: Block | None = None) -> None:
        """With no standing, the upstream is taken out."""
        new = None
        if standing is not None:
            cause = upstream.why_unused(block) if standing >= Standing.BLOCKED else None
            new = self.tiers[upstream.spec.tier][standing], cause
        if new == self.places.get(upstream):
            return
        if old := self.places.pop(upstream, None):
            old[0].remove(upstream)
            self.causes[old[1]] -= 1
        if new:
            self.places[upstream] = new
            new[0].add(upstream)
            self.causes[new[1]] += 1

    def has_tier(self, number: int) -> bool:
        return any(group.members for group in self.tiers[number])


class Tier:
    def __init__(self, number: int, rings: list[Ring]) -> None:
        self.number = number
        self.rings = rings  # by standing
        self.ready = rings[Standing.READY]
        # Most picks find these all empty, and `any` shows that quickly.
        self.unproven = [group for ring in rings[Standing.PROBE : Standing.BLOCKED] for group in ring.groups]


class View(NamedTuple):
    tiers: list[Tier]  # the lowest first
    indexes: list[_Index]

    def in_service(self) -> Iterator[Upstream]:
        return (
            upstream for tier in self.tiers for ring in tier.rings[: Standing.BLOCKED] for upstream in ring
        )


class Indexes:
    def __init__(self, env: Environment, pool: Pool, blocks: Blocks, leased: Container[str]) -> None:
        self._env, self._pool, self._blocks, self._leased = env, pool, blocks, leased
        self._indexes: dict[Filter, _Index] = {}
        self._site_indexes: dict[str, dict[Filter, _Index]] = {}
        self._views: dict[tuple[Filter, str | None], View] = {}
        self._pool_names: set[str | None] = {None}
        pool.changed, blocks.changed = self._update, self._update_block
        self.view(EVERYTHING)  # It grows with the list, so that the first job does not wait for it.

    def view(self, filter: Filter) -> View:
        if (filter, None) not in self._views:
            indexes = [self._index(part) for part in _parts(filter)]
            numbers = {number for index in indexes for number in index.tiers if index.has_tier(number)}
            tiers = [Tier(number, _rings(indexes, number)) for number in sorted(numbers)]
            self._views[filter, None] = View(tiers, indexes)
        return self._views[filter, None]

    def view_for(self, job: Job) -> View:
        view = self._views.get((job.filter, None)) or self.view(job.filter)
        if self._blocks.by_site:
            for site in sites_of(job):
                blocks = len(self._blocks.by_site.get(site, ()))
                if blocks >= MANY_BLOCKS and 2 * blocks >= sum(index.causes[None] for index in view.indexes):
                    return self._site_view(job.filter, site, view)
        return view

    def _site_view(self, filter: Filter, site: str, view: View) -> View:
        if (filter, site) not in self._views:
            indexes, tiers = [self._site_index(part, site) for part in _parts(filter)], []
            for tier in view.tiers:
                on_site = _rings(indexes, tier.number)[: Standing.COOLING]
                tiers.append(Tier(tier.number, on_site + tier.rings[Standing.COOLING :]))
            self._views[filter, site] = View(tiers, view.indexes + indexes)
        return self._views[filter, site]

    def check(self, filter: Filter) -> Filter:
        """Refuses a pool or a country that no upstream is in."""
        pool, country = filter
        if pool in self._pool_names and self.view(filter).tiers:
            return filter
        if self._pool.awaited and pool in (None, *self._pool.awaited):
            raise Refused(503, "no upstream is eligible: a list that may hold some has not been read yet", 5)
        if pool is not None and not (pool in self._pool_names and self.view(Filter(pool)).tiers):
            raise Refused(400, f"unknown pool '{printable(pool, 60)}'")
        if country is not None:
            place = f" of pool '{pool}'" if pool else ""
            raise Refused(400, f"no upstream{place} is in country '{country}'")
        return filter

    def _index(self, filter: Filter) -> _Index:
        if filter not in self._indexes:
            index = self._indexes[filter] = _Index()
            for upstream in self._pool.upstreams.values():
                if filter.pool in (None, upstream.spec.pool) and filter.country in (None, _country(upstream)):
                    index.put(upstream, upstream.standing)
        return self._indexes[filter]

    def _site_index(self, filter: Filter, site: str) -> _Index:
        indexes = self._site_indexes.setdefault(site, {})
        if filter not in indexes:
            indexes[filter] = _Index()
            for upstream in self._indexes[filter].places:
                self._put_on_site(upstream, indexes[filter], site)
        return indexes[filter]

    def _update(self, upstream: Upstream) -> None:
        upstream.standing = self._standing(upstream)
        self._pool_names.add(upstream.spec.pool)
        for index in _holding(upstream, self._indexes):
            had_tier = index.has_tier(upstream.spec.tier)
            index.put(upstream, upstream.standing if upstream.listed else None)
            if had_tier != index.has_tier(upstream.spec.tier):
                self._views.clear()
        for site, indexes in self._site_indexes.items():
            for index in _holding(upstream, indexes):
                self._put_on_site(upstream, index, site)

    def _update_block(self, block: Block) -> None:
        if (indexes := self._site_indexes.get(block.site)) is None:
            return
        blocks = len(self._blocks.by_site.get(block.site, ()))
        if 4 * blocks < max(MANY_BLOCKS, *(len(index.places) for index in indexes.values())):
            del self._site_indexes[block.site]
            self._views.clear()
        elif upstream := self._pool.upstreams.get(block.upstream):
            for index in _holding(upstream, indexes):
                self._put_on_site(upstream, index, block.site)

    def _put_on_site(self, upstream: Upstream, index: _Index, site: str) -> None:
        block = self._blocks.get(site, upstream.id)
        if upstream.standing >= Standing.BLOCKED:
            index.put(upstream, None)
        elif block and block.health.state is State.COOLING:
            is_barred = block.health.requested or self._blocks.is_distrusted(site, upstream)
            index.put(upstream, Standing.WITHHELD if is_barred else Standing.BLOCKED, block)
        else:
            index.put(upstream, upstream.standing)

    def _standing(self, upstream: Upstream) -> Standing:
        state, score, account = upstream.health.state, upstream.score, upstream.account
        if upstream.id in self._leased or upstream.why_withheld:
            return Standing.WITHHELD
        if account and account.next_up is upstream:
            return Standing.PROBE
        if state in OUT_OF_SERVICE or upstream.is_paused or upstream.trust.failed_question:
            return Standing.COOLING
        if score.proven or self._env.rules.strategy != "adaptive":
            return Standing.PROBE if state is State.PROBE else Standing.READY
        if state is State.PROBE or score.misses or score.screened is False:
            return Standing.SUSPECT
        return Standing.SCREENED if score.screened else Standing.NEW


def _country(upstream: Upstream) -> str | None:
    return ANY_COUNTRY if "country" in upstream.placeholders else upstream.spec.country


def _parts(filter: Filter) -> tuple[Filter, Filter]:
    """The filters of the two indexes that make up a view."""
    return filter, Filter(filter.pool, ANY_COUNTRY) if filter.country else NOTHING


def _rings(indexes: list[_Index], tier: int) -> list[Ring]:
    return list(map(Ring, *(index.tiers[tier] for index in indexes), strict=True))


def _holding(upstream: Upstream, indexes: dict[Filter, _Index]) -> list[_Index]:
    pools, countries = (None, upstream.spec.pool), {None, _country(upstream)}
    return [indexes[filter] for filter in starmap(Filter, product(pools, countries)) if filter in indexes]
