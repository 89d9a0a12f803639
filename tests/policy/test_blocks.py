"""Cooldowns of one upstream on one site."""

import pytest

from gateway.policy.health import blocks
from gateway.policy.model.breaker import State
from gateway.policy.model.events import BlockChanged
from gateway.policy.model.failures import Kind
from gateway.policy.model.rules import Cooldown
from tests.policy.bench import Bench, specs


@pytest.fixture
def bench():
    bench = Bench(specs(2), strategy="round_robin")
    bench.env.random.random = lambda: 0
    bench.prove()
    return bench


def left(bench):
    health = bench.block_on(bench.upstreams[0])
    return health.until and round(health.until - bench.now)


def refuse(bench, **details):
    first, second = bench.upstreams
    bench.start(first).fail(Kind.TUNNEL_REFUSED, **details).next(second).succeed()


def test_a_429_blocks_one_upstream_on_one_site_and_is_announced(bench):
    first, second = bench.upstreams
    request = bench.start(first).succeed(429)
    assert (left(bench), request.job.site.blocks, first.health.state) == (300, 1, State.ELIGIBLE)
    assert [event[:2] for event in bench.take(BlockChanged)] == [("site.test", first.id)]
    assert {bench.serve() for _ in range(4)} == {second}
    assert {bench.serve(host="other.test") for _ in range(4)} == {first, second}
    bench.wait(300)
    assert not bench.take(BlockChanged)


def test_any_other_error_blocks_nothing(bench):
    bench.start(bench.upstreams[0]).succeed(403)
    assert left(bench) is None


def test_retry_after_is_obeyed_up_to_the_maximum_but_only_once(bench):
    first, _ = bench.upstreams
    waits = []
    for retry_after in None, None, 10**6, 7:
        bench.block(first, retry_after=retry_after)
        waits.append(left(bench))
        bench.wait(1)
    assert waits == [300, 299, 3600, 3599]


def test_a_block_replaces_a_lesser_cooldown_but_not_the_other_way_round(bench):
    refuse(bench)
    assert left(bench) == 10
    bench.block(bench.upstreams[0])
    refuse(bench)
    assert left(bench) == 300


def test_a_plain_success_ends_a_block_unless_it_began_before(bench):
    first, _ = bench.upstreams
    earlier = bench.start(first)
    bench.wait(1)
    bench.block(first)
    earlier.succeed()
    assert left(bench) == 300
    bench.start(first).succeed()
    assert (bench.engine.blocks.by_site, bench.engine.blocks.oldest_first) == ({}, {})


def test_a_tunnel_ends_a_block_only_as_its_probe_and_a_relapse_waits_longer(bench):
    first, _ = bench.upstreams
    bench.block(first)
    bench.start(first).open().succeed()
    assert left(bench) == 300
    bench.wait(300)
    bench.start(first).open().succeed()
    assert bench.block_on(first).state is State.ELIGIBLE
    assert [bench.start().upstream for _ in range(4)].count(first) == 2
    bench.block(first)
    assert left(bench) == 600


def test_a_tunnel_ends_any_other_cooldown_outright(bench):
    first, second = bench.upstreams
    refuse(bench)
    bench.block(second)
    bench.start(first).open().succeed()
    assert list(bench.engine.blocks.by_site["site.test"]) == [second.id]


def test_a_block_is_forgotten_an_hour_after_it_ends(bench):
    first, _ = bench.upstreams
    bench.block(first)
    for seconds, level in (300, 1), (3599, 1), (2, 0):
        bench.wait(seconds)
        assert bench.block_on(first).level == level
    assert len(bench.take(BlockChanged)) == 1


def test_a_long_block_outlasts_the_hour_since_it_began(bench):
    bench.block(bench.upstreams[0], retry_after=3000)
    bench.load(specs(2), cooldown=Cooldown(site_max=300))
    bench.wait(2000)
    assert left(bench) == 1000


def test_past_the_cap_the_oldest_blocks_and_their_timers_go(bench, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCKS", 2)
    for n in (0, 1, 2, 3, 4, 5):
        bench.block(bench.upstreams[0], f"{n}.test")
    bench.block(bench.upstreams[0], "0.test", retry_after=9)
    bench.wait(0)
    assert (set(bench.engine.blocks.by_site), len(bench.engine.blocks._timers)) == ({"5.test", "0.test"}, 2)


def test_an_exit_ip_is_shared_only_while_it_is_known_and_fixed():
    bench = Bench([*specs(3), *specs(1, first=3, rotating=True)])
    pool, (first, second, third, _) = bench.engine.pool, bench.upstreams
    for upstream in bench.upstreams:
        pool.set_exit_ip(upstream, "203.0.113.9")
    pool.set_exit_ip(second, None)
    assert (set(pool.sharing_exit(first)), pool.sharing_exit(second)) == ({first.id, third.id}, [second.id])
    bench.load([])
    assert pool._by_exit_ip == {}


def test_a_refusal_gives_the_first_wait_that_still_holds(bench):
    first, second = bench.upstreams
    for upstream, asked in (first, 10), (second, 100):
        bench.block(upstream, retry_after=asked)
    assert bench.refusal().retry_after == pytest.approx(10)
    bench.wait(10)
    bench.engine.set_disabled(first, True)
    assert bench.refusal().retry_after == pytest.approx(90)


def test_only_the_sites_own_block_can_be_forgiven(bench):
    first, second = bench.upstreams
    bench.engine.blocks.undo("site.test", first.id)
    refuse(bench)
    bench.block(second)
    for upstream in first, second:
        bench.engine.blocks.undo("site.test", upstream.id)
    assert list(bench.engine.blocks.by_site["site.test"]) == [first.id]


@pytest.mark.parametrize(("status", "wait"), [(429, 600), (404, None)])
def test_a_probe_that_is_blocked_again_waits_longer_and_any_other_answer_ends_the_block(bench, status, wait):
    bench.block(bench.upstreams[0])
    bench.wait(300)
    bench.start(bench.upstreams[0]).succeed(status)
    assert (left(bench), bool(bench.engine.blocks.by_site)) == (wait, bool(wait))


@pytest.mark.parametrize(("kind", "wait"), [(Kind.TUNNEL_REFUSED, 10), (Kind.PROXY_THROTTLED, 5)])
def test_an_upstreams_own_retry_after_is_not_taken_for_the_sites(kind, wait):
    bench = Bench(specs(2))
    failing, witness = bench.prove()
    bench.start(failing).fail(kind, status=503, retry_after=5, unclear=True).next(witness).succeed()
    block = bench.block_on(failing)
    assert (block.until - block.since, block.requested) == (pytest.approx(wait, rel=0.1), False)
