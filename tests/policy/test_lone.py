"""A pool's only upstream, which may be one address or a vendor's endpoint."""

from itertools import count
from random import Random

import pytest

from gateway.policy.balancer import lone
from gateway.policy.model.events import PaceChanged
from gateway.policy.model.pace import Lone
from gateway.policy.model.rules import SiteRule
from tests.policy.bench import Bench, specs
from tests.policy.shop import Bucket, Shop


@pytest.mark.parametrize(
    ("rate", "clients", "retry_after"),
    [(4, 1, None), (4, 24, None), (4, 8, 1), (0.5, 1, None), (30, 16, None)],
)
def test_one_address_is_paced_and_then_gets_every_page(rate, clients, retry_after):
    shop = Shop(Bucket(rate), exits=1, clients=clients, retry_after=retry_after)
    shop.run(40)
    failed, (used, refused) = shop.failed, shop.run(60)
    assert (used > 0.9, refused < 0.04, shop.failed) == (True, True, failed)
    assert failed <= clients // 10


def vendor(share, clients):
    """The site refuses that share of its exits."""
    shop, random = Shop(Bucket(1000), exits=1, clients=clients), Random(1)
    shop.refuses = lambda address, url: random.random() < share
    return shop


@pytest.mark.parametrize("clients", [1, 12])
def test_an_endpoint_with_some_refused_exits_is_never_paced(clients):
    shop = vendor(0.15, clients)
    shop.run(20)
    assert not shop.benches[0].take(PaceChanged)


def test_an_endpoint_that_is_taken_for_one_address_is_soon_let_go():
    shop = vendor(0.35, 12)
    shop.run(15)
    assert shop.benches[0].take(PaceChanged)[-1].gap == 0
    shop.run(10)
    assert not shop.benches[0].take(PaceChanged)


def refused_four_times(upstreams, *, pages=1, seconds=0.2):
    bench = Bench(upstreams, other_sites=SiteRule(retry_blocked=True))
    for _ in range(pages):
        bench.start(url=1).succeed()
    for _ in range(4):
        bench.start(bench.upstreams[0], url=2).succeed(429, seconds)
    return bench


@pytest.mark.parametrize(
    ("upstreams", "options", "is_paced"),
    [
        (specs(1), {}, True),
        (specs(1), {"pages": 0}, False),
        (specs(1), {"seconds": 0.1}, False),
        (specs(1, rotating=True), {}, False),
        (specs(1, username="al[-{session}]"), {}, False),
    ],
)
def test_four_429s_for_one_url_may_show_one_address(upstreams, options, is_paced):
    bench = refused_four_times(upstreams, **options)
    assert bool(bench.pace_of().gap) == is_paced


def test_sessions_share_the_turns_of_one_address_and_another_pools_endpoint_has_none():
    bench = refused_four_times(specs(1))
    bench.load([*specs(1), *specs(1, first=1, pool="other", rotating=True)])
    assert bench.start(url=3, user="session-a,pool-default").wait
    assert [bench.start(url=3, user="pool-other").wait for _ in range(2)] == [None, None]


def test_a_url_that_is_always_refused_leaves_an_endpoint_unpaced():
    urls = count()
    shop = Shop(Bucket(1000), exits=1, clients=1, url=lambda number: next(urls))
    shop.refuses = lambda address, url: url == 5
    shop.run(15)
    assert (shop.failed, shop.benches[0].pace_of().gap) == (1, 0)


def test_a_gap_that_grows_during_the_first_pages_is_no_sign_of_a_mistake():
    known = Lone(pages_before=5, gap=1)
    assert [lone.is_mistaken(known, *step) for step in ((4, 8), (11, 9), (13, 9))] == [False, False, True]


def test_a_429_from_before_the_list_grew_says_nothing_of_one_address():
    bench = Bench(specs(1))
    bench.start(url=1).succeed()
    requests = [bench.start(url=2) for _ in range(4)]
    bench.load(specs(2))
    for request in requests:
        request.succeed(429, 0.2)
    assert bench.pace_of().gap == 0


def test_an_endpoint_that_is_not_taken_for_one_address_cannot_be_a_mistake():
    known = Lone()
    assert (lone.is_mistaken(known, 1, 1), known.gap) == (False, 0)
    bench = Bench(specs(1))
    bench.start(url=1).succeed()
    bench.start(url=2).succeed(429)
    bench.pace(0.002)
    bench.wait(3600)
    bench.start(url=3, user="session-a").succeed()
    assert (bench.pace_of().gap, bench.pace_of().lone.mistakes) == (0, 0)


def test_one_address_that_was_let_go_and_is_found_again_keeps_its_record():
    bench = refused_four_times(specs(1))
    pace = bench.pace_of()
    [exit] = pace.exits.values()
    pace.lone = Lone(weight=100, pages_before=pace.pages)
    bench.start(bench.upstreams[0], url=3).succeed(429)
    assert (bool(pace.lone.gap), [*pace.exits.values()]) == (True, [exit])


def test_the_first_429_of_one_address_is_no_ban():
    bench = refused_four_times(specs(1))
    assert not bench.block_on(bench.start(bench.upstreams[0], url=3).succeed(429).upstream).until
