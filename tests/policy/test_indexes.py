"""Filters, and the cost of a pick in a large pool."""

import tracemalloc
from dataclasses import replace
from itertools import product
from string import ascii_lowercase

import pytest

from gateway.policy.balancer.limits import Limits
from gateway.policy.model.breaker import State
from gateway.policy.model.failures import Kind
from gateway.policy.model.options import Filter
from gateway.policy.model.rules import Cooldown, SiteRule
from gateway.policy.model.upstream import Standing
from tests.policy.bench import Bench, specs


def mixed():
    return [
        *specs(1, pool="dc", country="de"),
        *specs(1, first=1, pool="dc", country="fr"),
        *specs(1, first=2, pool="home", username="al-{country}"),
        *specs(1, first=3, pool="home", country="de"),
    ]


def used(bench, user, host="site.test"):
    return {bench.serve(user=user, host=host).spec.port - 1000 for _ in range(8)}


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("", {0, 1, 2, 3}),
        ("pool-dc", {0, 1}),
        ("country-de", {0, 2, 3}),
        ("pool-dc,country-de", {0}),
        ("country-jp", {2}),
    ],
)
@pytest.mark.parametrize("strategy", ["round_robin", "adaptive"])
def test_a_filter_takes_the_upstreams_that_fit_it(user, expected, strategy):
    bench = Bench(mixed(), strategy=strategy)
    assert used(bench, user) == expected
    assert {n for n, u in enumerate(bench.upstreams) if u.fits(bench.job(user=user).filter)} == expected


def test_a_sites_pool_applies_unless_the_client_names_one():
    bench = Bench(mixed(), sites={"site.test": SiteRule(pool="home")})
    assert [used(bench, "", "www.site.test"), used(bench, "pool-dc")] == [{2, 3}, {0, 1}]


def test_filters_follow_a_reload():
    bench = Bench(mixed())
    assert used(bench, "pool-dc") == {0, 1}
    first, second, *others = mixed()
    bench.load([replace(first, pool="home"), replace(second, tier=2), *others])
    assert [used(bench, "pool-dc"), used(bench, "pool-home")] == [{1}, {0, 2, 3}]


def test_a_reload_does_not_start_the_rotation_again():
    bench, turns = Bench(specs(4), strategy="round_robin"), []
    for size in range(5, 9):
        turns.append(bench.serve())
        bench.load(specs(size))
    assert turns == bench.upstreams[:4]


def test_a_lone_cooling_upstream_does_not_start_the_rotation_again():
    bench = Bench([*specs(3), *specs(1, first=3, tier=2)], strategy="round_robin")
    first = bench.serve()
    bench.start(bench.upstreams[3]).fail()
    assert bench.serve() is not first


@pytest.mark.parametrize(
    ("user", "awaited", "status", "why"),
    [
        ("pool-x", (), 400, "unknown pool 'x'"),
        ("pool-x,country-de", (), 400, "unknown pool 'x'"),
        ("pool-x", ("y",), 400, "unknown pool 'x'"),
        ("country-jp", (), 400, "no upstream is in country 'jp'"),
        ("pool-dc,country-jp", (), 400, "no upstream of pool 'dc' is in country 'jp'"),
        ("pool-x", ("x",), 503, "has not been read yet"),
        ("country-jp", ("x",), 503, "has not been read yet"),
    ],
)
def test_a_filter_that_nothing_fits_is_refused(user, awaited, status, why):
    bench = Bench(mixed()[:2])
    bench.engine.pool.awaited = frozenset(awaited)
    refusal = bench.refusal(user=user)
    assert (refusal.status, why in str(refusal)) == (status, True)
    assert Filter("x") not in bench.engine.indexes._indexes
    assert bench.serve(user="pool-dc")


@pytest.fixture
def looks(monkeypatch):
    """How many upstreams have been considered."""
    looks, admits = [], Limits.admits
    monkeypatch.setattr(Limits, "admits", lambda *args: looks.append(1) or admits(*args))
    return looks


@pytest.mark.parametrize("user", ["", "country-de", "session-a"])
def test_a_pick_does_not_look_at_the_upstreams_that_a_site_has_blocked(looks, user):
    bench = Bench(specs(200, country="de"), strategy="round_robin")
    *blocked, free = bench.upstreams
    for upstream in blocked:
        bench.block(upstream, retry_after=100)
    assert (bench.serve(user=user), len(looks)) == (free, 1)
    bench.block(free, retry_after=50)
    bench.engine.set_disabled(blocked[0], True)
    assert "199 cooling on site.test (target_blocked), 1 disabled" in str(bench.refusal())
    assert bench.refusal().retry_after == pytest.approx(50)
    bench.wait(50)
    assert (bench.serve(), len(looks)) == (free, 2)


def test_a_site_has_an_index_only_while_it_blocks_much_of_a_large_pool():
    def has_index():
        bench.serve()
        return "site.test" in bench.engine.indexes._site_indexes

    bench = Bench(specs(100), strategy="round_robin")
    for count, upstream in enumerate(bench.upstreams[:50], 1):
        bench.block(upstream)
        assert has_index() == (count == 50)
    for count, upstream in enumerate(bench.upstreams[:30], 1):
        bench.start(upstream).succeed()
        assert has_index() == (count <= 25)
    assert not [key for key in bench.engine.indexes._views if key[1]]
    bench = Bench(specs(4))
    for upstream in bench.upstreams[:3]:
        bench.block(upstream)
    assert not has_index()


def test_country_filters_share_the_upstreams_that_serve_any_country():
    bench = Bench(specs(500, username="al-{country}"))
    tracemalloc.start()
    for letters in product("abcde", ascii_lowercase[:10]):
        bench.job(user=f"country-{''.join(letters)}")
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 50 * 500 * 25


def test_an_empty_list_has_nothing_to_lease():
    assert list(Bench([]).engine.leases.candidates(Filter())) == []


def test_a_blocked_upstream_that_is_cooling_too_stays_out_of_service():
    bench = Bench(specs(40))
    for upstream in bench.upstreams:
        bench.block(upstream)
        bench.engine.set_disabled(upstream, True)
    assert "40 disabled" in str(bench.refusal())


def test_a_block_may_outlive_its_upstream():
    bench = Bench(specs(1))
    [upstream] = bench.prove()
    bench.block(upstream)
    bench.load([])
    bench.wait(300)
    assert (bench.block_on(upstream).state, upstream.standing) == (State.PROBE, Standing.WITHHELD)


def test_the_rotation_goes_on_from_pick_to_pick():
    bench = Bench(specs(3), strategy="round_robin")
    assert [bench.serve() for _ in range(6)] == bench.upstreams * 2


def test_the_one_upstream_whose_block_named_no_wait_is_always_the_last_resort():
    bench = Bench(specs(200))
    for n, upstream in enumerate(bench.upstreams):
        bench.block(upstream, retry_after=None if n == 77 else 600)
    assert {bench.start().upstream for _ in range(20)} == {bench.upstreams[77]}


def test_a_sites_index_holds_only_what_is_in_service_and_goes_with_its_blocks(looks):
    bench = Bench(specs(300, country="de"), strategy="round_robin", cooldown=Cooldown(base=200))
    cooling, blocked, free = bench.upstreams[:250], bench.upstreams[250:-1], bench.upstreams[-1]
    for upstream in cooling:
        bench.start(upstream).fail(Kind.BAD_REPLY)
    for upstream in blocked:
        bench.block(upstream, retry_after=100)
    assert (bench.serve(user="country-de"), len(looks)) == (free, 1)
    assert sum(len(index.places) for index in bench.engine.indexes._site_indexes["site.test"].values()) == 50
    bench.start(free).fail(Kind.BAD_REPLY)
    assert bench.start(user="country-de").upstream.health.state is State.COOLING
    bench.load(specs(200, country="de"))
    for _ in range(2):
        bench.wait(3601)
    assert bench.engine.indexes._site_indexes == {}


def test_a_sites_index_passes_over_the_block_of_an_upstream_that_has_gone():
    bench = Bench(specs(40))
    for upstream in bench.upstreams:
        bench.block(upstream, retry_after=100)
    bench.refusal()
    bench.load(specs(39))
    bench.wait(100)
    assert bench.serve() in bench.upstreams
