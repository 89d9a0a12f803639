"""Learned paces, against simulated limits."""

import pytest

from gateway.policy.model.events import PaceChanged
from gateway.policy.model.rules import SiteRule
from tests.policy.bench import Bench, specs
from tests.policy.shop import Bucket, Shop, Window


def assert_well_paced(shop, seconds=15):
    used, refused = shop.run(seconds)
    assert used >= 0.9
    assert refused <= 0.02
    assert shop.failed == 0


@pytest.mark.parametrize(
    ("rate", "burst", "options"),
    [
        (4, 4, {}),
        (4, 4, {"retry_after": 1}),
        (4, 4, {"url": lambda number: 0}),
        (4, 4, {"gateways": 2}),
        (4, 4, {"exits": 4, "clients": 8}),
        (1, 4, {}),
        (2, 2, {}),
        (10, 4, {"exits": 10}),
    ],
)
def test_most_of_an_unknown_allowance_is_used_and_little_is_refused(rate, burst, options):
    shop = Shop(Bucket(rate, burst), **options)
    shop.run(6)
    assert_well_paced(shop, 20)


def test_finding_the_limit_costs_few_refusals():
    assert_well_paced(Shop(Bucket(4)), 20)


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_limit_that_changes_is_followed(factor):
    shop = Shop(Bucket(3))
    shop.run(12)
    shop.limit.rate *= factor
    shop.run(8)
    assert_well_paced(shop)


@pytest.mark.parametrize(("factor", "clients"), [(0.5, 24), (2, 48)])
def test_the_seconds_around_a_change_of_limit_are_well_paced_too(factor, clients):
    used = refused = 0
    for seed in range(4):
        shop = Shop(Bucket(4), clients=clients, banned=6, slow=2, seed=seed)
        shop.run(6)
        pages, refusals = shop.pages, shop.refused
        shop.run(7)
        shop.limit = Bucket(4 * factor)
        shop.run(7)
        used += (shop.pages - pages) / (7 * 28 * 4 * (1 + factor)) / 4
        refused += (shop.refused - refusals) / (shop.pages - pages) / 4
        assert shop.failed == 0
    assert (used > 0.92, refused < 0.02) == (True, True)


def test_a_site_is_soon_quick_again_after_a_long_run_of_bad_urls():
    shop, bad = Shop(Bucket(1000), exits=5, clients=4), set()

    def refuses(address, url):
        if 1005 < shop.now < 1035:
            bad.add(url)
        return url in bad

    shop.refuses = refuses
    before = shop.run(5)[0]
    shop.run(50)
    assert shop.run(10)[0] > 0.9 * before


def test_a_quota_for_each_minute_is_spread_over_the_minute():
    shop = Shop(Window(1, 60), exits=5, clients=8)
    shop.run(240)
    failed, (used, refused) = shop.failed, shop.run(300)
    assert (used > 0.8, refused < 0.05, shop.failed - failed) == (True, True, 0)


def test_an_exit_that_is_banned_in_mid_run_is_blocked_and_slows_no_other():
    shop = Shop(Bucket(1000), exits=5, clients=4)
    shop.run(2)
    shop.refuses = lambda address, url: address == 0
    shop.run(10)
    [bench] = shop.benches
    assert [bool(bench.block_on(upstream).until) for upstream in bench.upstreams] == [True] + [False] * 4
    assert (bench.pace_of().gap, shop.failed) == (0, 0)
    assert shop.refused < 10


@pytest.mark.parametrize("bad_urls", [lambda number: 0, lambda number: 10 * number])
def test_urls_that_are_always_refused_take_little_from_a_paced_sites_pages(bad_urls):
    shop = Shop(Bucket(4), url=lambda number: 10 * number + 1 if number % 50 else bad_urls(number))
    shop.refuses = lambda address, url: url % 10 == 0
    shop.run(6)
    assert shop.run(20)[0] > 0.8


def test_a_url_that_was_once_served_and_is_now_always_refused_stops_slowing_the_site():
    shop = Shop(Bucket(1000), exits=5, clients=4, url=lambda number: number % 7)
    shop.opening = 0
    shop.refuses = lambda address, url: url == 0 and (shop.now > 1002 or 1001 < shop.now < 1001.3)
    shop.run(15)
    pages = shop.pages
    shop.run(5)
    assert shop.pages - pages > 130


def ask(bench, upstream=None, status=None, url=1, retry_after=None, **request):
    return bench.start(upstream, url=url, **request).succeed(status, retry_after=retry_after)


def paced(upstreams, gap=1.0, **rules):
    bench = Bench(upstreams, **rules)
    bench.pace(gap)
    return bench


def test_a_429_on_an_exits_first_request_is_a_ban_and_a_later_one_means_slower():
    bench = Bench(specs(2))
    first, second = bench.upstreams
    ask(bench, first, 429)
    assert (bool(bench.block_on(first).until), bench.pace_of().gap) == (True, 0)
    ask(bench, second, url=2)
    ask(bench, second, 429, url=3)
    assert bench.block_on(second).until is None
    assert bench.take(PaceChanged) == [PaceChanged("site.test", bench.pace_of().gap)]


def test_retry_after_holds_its_exit_and_requests_wait_for_it():
    bench = Bench(specs(2), other_sites=SiteRule(retry_blocked=True))
    for number, upstream in enumerate(bench.upstreams):
        ask(bench, upstream, url=10 + number)
        ask(bench, upstream, 429, url=20 + number, retry_after=3)
    request = bench.start(url=30)
    assert 2.9 < request.wait < 3


def test_a_site_that_refuses_everything_for_over_a_minute_is_not_waited_for():
    bench = Bench(specs(2))
    upstream = ask(bench).upstream
    for url in range(2, 10):
        bench.wait(10)
        ask(bench, upstream, 429, url)
    assert bench.block_on(upstream).until
    assert bench.pace_of().gap < 100


def test_the_pace_holds_for_each_session_of_an_endpoint_and_never_for_the_endpoint():
    bench = paced(specs(1, rotating=True))
    for user in ("session-a", "session-b", "", ""):
        assert ask(bench, user=user).wait is None
    assert 0.9 < bench.start(url=1, user="session-a").wait < 1


def test_upstreams_that_share_an_exit_share_its_turns_and_tunnels_have_none():
    bench = paced(specs(2))
    for upstream in bench.upstreams:
        bench.engine.pool.set_exit_ip(upstream, "192.0.2.9")
    ask(bench)
    assert bench.start(url=1).wait > 0.9
    assert bench.start(method="CONNECT").wait is None


def test_gaps_run_from_when_a_request_was_sent():
    for bench in paced(specs(2)), Bench(specs(2), other_sites=SiteRule(min_interval=1)):
        for request in [bench.start(upstream, url=1) for upstream in bench.upstreams]:
            bench.now += 0.3
            bench.engine.limits.sent(request.job, request.attempt, bench.now)
        assert bench.start(url=1).wait == pytest.approx(0.7, abs=0.15)


def test_a_pace_wears_off_with_time_and_idle_exits_are_forgotten():
    bench = paced(specs(2), gap=0.1)
    ask(bench)
    bench.wait(1800)
    assert not bench.pace_of().exits
    ask(bench)
    assert bench.pace_of().gap == pytest.approx(0.05, rel=0.01)
    bench.wait(4 * 3600)
    ask(bench)
    assert bench.take(PaceChanged) == [PaceChanged("site.test", 0)]


def test_a_status_in_pace_statuses_means_slower():
    bench = Bench(specs(2), other_sites=SiteRule(pace_statuses=frozenset([503])))
    upstream = ask(bench).upstream
    bench.start(upstream, url=2).refuse(503)
    assert (bench.block_on(upstream).until, bench.pace_of().gap > 0) == (None, True)


def test_a_429_in_block_statuses_is_always_a_ban():
    bench = Bench(specs(2), other_sites=SiteRule(block_statuses=frozenset([429])))
    upstream = ask(bench).upstream
    ask(bench, upstream, 429, url=2)
    assert (bool(bench.block_on(upstream).until), bench.pace_of().gap) == (True, 0)


@pytest.mark.parametrize(("retry_after", "waits"), [(40, True), (90, False)])
def test_new_requests_wait_through_a_pause_of_up_to_a_minute(retry_after, waits):
    bench = Bench(specs(2), other_sites=SiteRule(retry_blocked=True))
    for number, upstream in enumerate(bench.upstreams):
        ask(bench, upstream, url=10 + number)
        ask(bench, upstream, 429, url=20 + number, retry_after=retry_after)
    assert bench.start(url=30).wait > 39 if waits else bench.refusal(url=30).status == 503


@pytest.mark.parametrize(("rotating", "waits"), [(False, True), (True, False)])
def test_retries_through_an_endpoint_that_may_be_one_address_back_off(rotating, waits):
    request = Bench(specs(1, rotating=rotating), other_sites=SiteRule(retry_blocked=True)).start(url=1)
    for _ in range(2):
        request.answer(429).engine.failed(request.job, request.attempt, request.attempt.failure)
        request.next()
    assert bool(request.wait) == waits


@pytest.mark.parametrize(("exits", "clients"), [(3, 1), (10, 20)])
def test_a_limit_that_allows_no_burst_is_found_in_a_small_pool(exits, clients):
    for seed in range(4):
        shop = Shop(Bucket(2, burst=0), exits=exits, clients=clients, seed=seed)
        shop.run(6)
        used, refused = shop.run(24)
        assert (used > 0.8, refused < 0.02, shop.failed) == (True, True, 0)


def test_a_run_of_bad_urls_after_a_few_pages_leaves_a_short_gap():
    bench = Bench(specs(2))
    for url in range(1, 30):
        bench.wait(0.01 if url < 5 else 2)
        ask(bench, bench.upstreams[url % 2], None if url < 5 else 429, url)
    ask(bench, bench.upstreams[0], url=99)
    assert bench.engine.sites.of("site.test").pace.gap <= 2.1
