"""Tunnels opened ahead of demand."""

import pytest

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
    assert not suits()
    bench.load(specs(2), standby=False)
    assert not suits()


@pytest.mark.parametrize(
    "options",
    [
        {"rotating": True},
        {"username": "al-{session}"},
        {"pool": "paid"},
        {"pool": "capped"},
        {"max_connections": 1},
        {},
    ],
)
def test_an_upstream_that_may_not_hold_one_keeps_its_turn(options):
    pools = {"paid": PoolRule(1.0), "capped": PoolRule(daily_limit_gb=1)}
    bench = Bench([*specs(1, **options), *specs(1, first=1)], strategy="round_robin", pools=pools)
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


@pytest.mark.parametrize("change", [None, "old", "cooling", "overtaken", "blocked"])
def test_one_is_fresh_until_its_time_is_up_or_its_upstream_is_in_trouble(change):
    bench = Bench(specs(1))
    [upstream] = bench.prove()
    job, attempt = pick(bench)
    bench.wait(3 if change == "old" else 1)
    if change == "cooling":
        bench.start().fail()
    elif change == "overtaken":
        bench.engine.limits.set_late(bench.start().attempt, True)
    elif change == "blocked":
        bench.block(upstream)
    assert bench.engine.standby.is_fresh(job, attempt, bench.now) == (change is None)


def test_one_that_is_taken_counts_as_the_jobs_own_attempt():
    bench = Bench(specs(1))
    bench.prove()
    _, attempt = pick(bench)
    bench.wait(1)
    job = bench.job()
    bench.engine.standby.adopt(job, attempt, bench.now)
    assert (job.attempts, job.spent, attempt.began, bench.engine.standby.used) == ([attempt], 1, bench.now, 1)


def test_new_upstreams_get_their_turn_before_a_standby():
    bench = Bench(specs(2))
    bench.prove(bench.upstreams[0])
    assert bench.engine.explore(bench.job()).upstream is bench.upstreams[1]
    assert bench.engine.explore(bench.job()) is None


def test_a_lone_endpoint_has_standbys_only_for_decrypted_requests():
    bench = Bench(specs(1))
    assert [bench.engine.standby.suits(bench.job(server_name=name)) for name in (None, "a")] == [False, True]


@pytest.mark.parametrize(("login", "at_first", "later"), [("al", 4, 3), (None, 9, 9)])
def test_an_accounts_standbys_grow_a_few_beyond_what_it_has_accepted(login, at_first, later):
    bench = Bench(specs(1, username=login))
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
