"""Connections opened ahead of demand."""

import pytest

from gateway.policy.model.attempt import Role
from gateway.policy.model.failures import Stage
from gateway.policy.model.options import EVERYTHING, Filter
from gateway.policy.model.rules import PoolRule, SiteRule
from tests.policy.bench import Bench, specs


def pick(bench, filter=EVERYTHING):
    job = bench.engine.new_job("CONNECT", "site.test", 443)
    job.filter = filter
    return job, bench.engine.standby.pick(job)


def test_which_jobs_may_take_one():
    bench = Bench(specs(2), sites={"paced.test": SiteRule(min_interval=1)})
    first, _ = bench.upstreams

    def suits(**request):
        return bench.engine.standby.suits(bench.job(**request))

    bench.lease(first)
    assert [suits(), suits(user="session-a"), suits(user="lease-x"), suits(host="paced.test")] == [
        True,
        False,
        False,
        False,
    ]
    bench.engine.network.outage = "down"
    assert not suits()
    bench.load(specs(1, first=5))
    assert suits()
    bench.load(specs(2), standby=False)
    assert not suits()


@pytest.mark.parametrize(
    "options",
    [
        {"max_connections": 1},
        {},
    ],
)
def test_an_upstream_that_may_not_hold_one_keeps_its_turn(options):
    bench = Bench([*specs(1, **options), *specs(1, first=1)], strategy="round_robin")
    bench.prove(*bench.upstreams[0 if options else 1 :])
    assert (pick(bench)[1], bench.serve()) == (None, bench.upstreams[0])
    assert (pick(bench)[1].upstream, bench.engine.standby.opened) == (bench.upstreams[1], 1)


def test_standbys_keep_to_the_filter_and_to_half_of_a_limit():
    bench = Bench([*specs(1), *specs(1, first=1, pool="dc", max_connections=4)])
    _, limited = bench.prove()
    assert [attempt and attempt.upstream for _, attempt in [pick(bench, Filter("dc")) for _ in range(3)]] == [
        limited,
        limited,
        None,
    ]
    assert pick(Bench(specs(1)))[1] is None


@pytest.mark.parametrize("change", [None, "cooling", "overtaken", "blocked"])
def test_one_is_taken_unless_its_upstream_is_in_trouble(change):
    bench = Bench(specs(2))
    upstream, _ = bench.prove()
    if change == "cooling":
        bench.start(upstream).fail()
    elif change == "overtaken":
        bench.engine.limits.set_late(bench.start(upstream).attempt, True)
    elif change == "blocked":
        bench.block(upstream)
    assert bool(bench.engine.standby.adopt(bench.job(), upstream)) == (change is None)


def test_one_late_exit_says_nothing_of_an_endpoints_others():
    bench = Bench(specs(1))
    [endpoint] = bench.prove()
    bench.engine.limits.set_late(bench.start().attempt, True)
    assert bench.engine.standby.adopt(bench.job(), endpoint)


def test_one_that_is_taken_is_the_jobs_own_attempt_and_counts_once():
    bench = Bench(specs(1))
    [upstream] = bench.prove()
    standby, job = bench.engine.standby, bench.job()
    before, _, _ = bench.engine.attempts, pick(bench), pick(bench)
    attempt = standby.adopt(job, upstream)
    assert (job.attempts, attempt.role, attempt.stage) == ([attempt], Role.STANDBY, Stage.TUNNEL)
    assert (standby.used, bench.engine.attempts - before) == (1, 2)


@pytest.mark.parametrize(("size", "usual", "allowed"), [(1, 0.2, 0.3), (2, 0.2, 0.6), (2, 0.01, 0.1)])
def test_an_endpoint_has_less_time_to_open_one(size, usual, allowed):
    bench = Bench(specs(size))
    attempt = bench.start().attempt
    assert bench.engine.standby.late_at(attempt, usual) - bench.now == pytest.approx(allowed)


@pytest.mark.parametrize("pool", [PoolRule(), PoolRule(1.0), PoolRule(daily_limit_gb=1)])
def test_a_priced_upstream_gets_those_that_carry_no_payload_and_they_are_counted(pool):
    bench = Bench(specs(2), pools={"default": pool})
    upstream, _ = bench.prove()
    standby, is_free = bench.engine.standby, pool == PoolRule()
    assert standby.begin(bench.job(), upstream) and standby.begin_warming(bench.job(), upstream)
    assert (standby.opened, standby.warmed, standby.priced) == (1, 1, 0 if is_free else 2)
    assert bool(standby.begin(bench.job(server_name="site.test"), upstream)) == is_free


def test_only_clients_warm_an_upstream_and_only_one_that_is_some_way_off():
    bench = Bench(specs(2))
    far, near = bench.prove()
    bench.start(near).open(0.001).drop()
    bench.start(near).open(0.05).drop()
    is_worth, check = bench.engine.standby.is_worth_warming, bench.engine.own_job("site.test", 443, 5)
    assert [is_worth(bench.job(), far), is_worth(bench.job(), near), is_worth(check, far)] == [
        True,
        False,
        False,
    ]
    bench.load(specs(2), standby=False)
    assert not is_worth(bench.job(), far)


def test_none_is_warmed_until_it_is_proven():
    bench = Bench(specs(2), strategy="round_robin")
    assert bench.engine.standby.begin_warming(bench.job(), bench.upstreams[0]) is None
    assert bench.engine.standby.warmed == 0


def test_an_opening_from_a_warm_connection_is_not_taken_for_a_suspiciously_quick_one():
    bench = Bench(specs(1))
    warm = bench.start()
    bench.engine.standby.note_warm_used(warm.attempt)
    assert (warm.open().attempt.open_time, bench.engine.standby.warm_used) == (0, 1)
    assert bench.start().open().attempt.open_time


def test_at_a_large_vendor_they_grow_by_an_eighth():
    bench = Bench(specs(1))
    bench.prove()
    for _ in range(80):
        bench.start().open(0)
    assert sum(bool(pick(bench)[1]) for _ in range(20)) == 10


def test_new_upstreams_get_their_turn_before_a_standby():
    bench = Bench(specs(2))
    bench.prove(bench.upstreams[0])
    assert bench.engine.explore(bench.job()).upstream is bench.upstreams[1]
    assert bench.engine.explore(bench.job()) is None


@pytest.mark.parametrize(
    ("size", "login", "at_first", "later"), [(2, "al", 4, 3), (1, None, 4, 3), (2, None, 9, 9)]
)
def test_an_accounts_standbys_grow_a_few_beyond_what_it_has_accepted(size, login, at_first, later):
    bench = Bench(specs(size, username=login))
    bench.prove()
    opening = [(job, attempt) for job, attempt in (pick(bench) for _ in range(9)) if attempt]
    for job, attempt in reversed(opening):
        bench.engine.opened(job, attempt)
    assert (len(opening), sum(bool(pick(bench)[1]) for _ in range(9))) == (at_first, later)


def test_none_is_opened_through_an_endpoint_that_is_cooling():
    bench = Bench(specs(1))
    [upstream] = bench.prove()
    bench.start().fail()
    assert bench.engine.standby.begin(bench.job(), upstream) is None


def test_in_a_burst_from_cold_the_first_upstream_to_answer_gets_no_more():
    bench = Bench(specs(2))
    [first, new] = bench.upstreams
    bench.prove(first)
    for upstream in [first] * 8 + [new]:
        bench.start(upstream)
    assert pick(bench)[1] is None
