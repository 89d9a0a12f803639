"""A job's budget, the counts, spending and reloading."""

import pytest

from gateway.policy.model.breaker import State
from gateway.policy.model.events import CloseTunnels, Notice, Transition, Unlisted
from gateway.policy.model.failures import Kind
from gateway.policy.model.rules import Budget, PoolRule, Rules, SiteRule
from gateway.policy.model.spec import Spec
from gateway.policy.model.upstream import Standing
from gateway.policy.pool import sites, upstreams
from tests.policy.bench import Bench, Request, specs, states


def test_a_job_ends_when_its_budget_does():
    bench = Bench(specs(3), budget=Budget(attempts=2))
    requests = {
        (502, "no attempts are left"): bench.start().fail(Kind.CLIENT_GONE).next().fail(Kind.CLIENT_GONE),
        (502, "the request may have reached the target, so it was not sent again"): bench.start(method="POST")
        .send()
        .fail(Kind.CLIENT_GONE),
        (503, "the gateway is out of descriptors or ports"): bench.start().fail(Kind.LOCAL_RESOURCE),
        (504, "the deadline passed while every upstream was busy"): Request(bench, bench.job()),
        (504, "the deadline passed"): bench.start(method="POST").fail(Kind.CLIENT_GONE, seconds=25),
    }
    assert [(r.refusal().status, str(r.refusal())) for r in requests.values()] == list(requests)
    assert Bench(specs(2), budget=Budget(total=1)).start().fail(seconds=1).refusal().status == 504


def test_a_pick_ends_the_cooldowns_that_are_due():
    bench = Bench(specs(1))
    bench.start().fail()
    assert not bench.engine.can_serve()
    bench.now += 10
    assert bench.engine.can_serve()


def test_waiting_jobs_are_woken_by_each_step():
    bench, woken = Bench(specs(1)), []
    bench.engine.wake = woken.append
    request = bench.start().open()
    bench.engine.unused(request.job, request.attempt)
    request.answer().fail(Kind.CLIENT_GONE).drop()
    assert woken == [request.job] * 5


def test_each_job_and_each_failure_is_counted_once():
    bench = Bench(specs(2), strategy="round_robin")
    stats = bench.engine.stats
    bench.start().succeed(seconds=30)
    tunnel = bench.start(method="CONNECT").open(0.1).answer(seconds=0.1)
    bench.engine.served(tunnel.job, tunnel.attempt)
    bench.engine.results.transferred(tunnel.job, tunnel.attempt, None)
    assert stats.served == 2
    tunnel.finish()
    cut = bench.start().answer()
    bench.engine.served(cut.job, cut.attempt)
    cut.fail(Kind.BODY_CUT).finish("cut")
    blocked = bench.start().answer(429)
    bench.engine.failed(blocked.job, blocked.attempt, blocked.attempt.failure)
    blocked.finish()
    bench.engine.finish(bench.engine.own_job("echo.test", 80, 1))
    assert (stats.jobs, stats.served, stats.failed, stats.abandoned) == (4, 2, 1, 1)
    assert (stats.failures, list(stats.recent_failed)) == ({"body_cut": 1, "target_blocked": 1}, [cut.job])
    assert ([n for n, count in enumerate(stats.latencies) if count], round(stats.latency_sum, 1)) == (
        [7, 14],
        30.2,
    )
    assert (cut.job.site.requests, cut.job.site.failures, stats.find(cut.job.id)) == (4, 1, cut.job)
    assert stats.find(tunnel.job.id) is tunnel.job


def test_bytes_are_priced_and_a_pool_closes_at_its_daily_limit_until_midnight():
    bench = Bench([*specs(1, pool="paid"), *specs(1, first=1, tier=2)], pools={"paid": PoolRule(2.0, 1.0)})
    paid, free = bench.upstreams
    request, spending, meter = bench.start(), bench.engine.spending, paid.meter
    assert [spending.carry(request.job, request.attempt, size) for size in (10**9 - 1, 1)] == [True, False]
    site = request.job.site
    assert {request.job.bytes, site.bytes, paid.bytes, meter.total, meter.today} == {10**9}
    assert (site.cost, meter.cost) == pytest.approx((2, 2))
    assert [type(event) for event in bench.events] == [Notice, CloseTunnels]
    bench.events.clear()
    bench.wait(1)
    assert (bench.serve(), bench.engine.is_revoked(request.job, request.attempt)) == (free, True)
    bench.wait(86400)
    assert (bench.serve(), meter.today, bench.events[0].warning) == (paid, 0, False)
    spending.carry(request.job, request.attempt, 1)
    bench.wait(1)
    assert meter.today == 1


def test_a_disabled_upstream_keeps_its_open_tunnels_and_its_first_date():
    bench = Bench(specs(1))
    request = bench.start()
    for _ in range(2):
        bench.engine.set_disabled(request.upstream, True)
    assert (bench.engine.is_revoked(request.job, request.attempt), len(bench.take(Transition))) == (False, 1)
    assert request.succeed().upstream.health.state is State.DISABLED
    bench.prove(request.upstream)
    assert request.upstream.health.state is State.DISABLED
    for _ in range(2):
        bench.engine.set_disabled(request.upstream, False)
    assert (request.upstream.health.state, len(bench.take(Transition))) == (State.ELIGIBLE, 1)


def test_a_site_keeps_its_figures_when_its_rule_comes_or_changes():
    bench = Bench(specs(1))
    site = bench.job().site
    for rule in SiteRule(min_interval=1), SiteRule(min_interval=2):
        bench.load(specs(1), sites={"site.test": rule})
        assert (bench.job().site, site.rule, bench.engine.sites.all()) == (site, rule, [site])


def test_a_long_reload_lets_traffic_through_and_a_new_strategy_takes_effect():
    bench = Bench(specs(300))
    assert len(list(bench.engine.apply(Rules(strategy="random"), specs(300)))) >= 6
    assert {upstream.standing for upstream in bench.upstreams} == {Standing.READY}


def test_an_unlisted_upstream_is_remembered_only_if_something_was_learned():
    bench = Bench(specs(2, username="al", password="pw"))
    used, _ = bench.upstreams
    bench.start(used).fail()
    bench.load([])
    assert (bench.take(Unlisted), list(bench.engine.pool.unlisted)) == ([Unlisted(used.id)], [used.id])
    bench.wait(10)
    assert (bench.take(Transition), bench.engine.pool.accounts, used.standing) == ([], {}, Standing.WITHHELD)
    bench.load([used.spec])
    bench.wait(8 * 86400)
    assert (bench.engine.pool.unlisted, bench.upstreams[0].score.failures) == ({}, 1)


def test_past_the_cap_the_oldest_unlisted_upstream_goes_but_never_a_disabled_one(monkeypatch):
    monkeypatch.setattr(upstreams, "MAX_UNLISTED", 2)
    bench = Bench(specs(3))
    disabled, _, newest = bench.prove()
    bench.engine.set_disabled(disabled, True)
    for first in 1, 2, 3:
        bench.load(specs(3 - first, first))
    bench.wait(0)
    assert list(bench.engine.pool.unlisted) == [disabled.id, newest.id]
    bench.wait(8 * 86400)
    assert list(bench.engine.pool.unlisted) == [disabled.id]


def test_a_reload_keeps_an_accounts_pause():
    listed = specs(3, username="al", password="pw")
    bench = Bench(listed)
    for upstream in bench.upstreams:
        bench.start(upstream).fail(Kind.PROXY_AUTH)
    bench.load(listed[:2])
    assert [len(account.members) for account in bench.engine.accounts.paused] == [2]


def logins(*passwords):
    return [Spec("http", "192.0.2.1", 80, "al", password) for password in passwords]


def test_a_disable_passes_to_the_corrected_password_and_only_to_that():
    bench = Bench(logins("old"))
    [old] = bench.upstreams
    bench.engine.set_disabled(old, True)
    bench.load(logins("old", "other"))
    bench.load(logins("new"))
    assert (states(bench.upstreams), Unlisted(old.id, enabled=True) in bench.events) == (
        [State.DISABLED],
        True,
    )
    bench.engine.set_disabled(bench.upstreams[0], False)
    bench.load(logins("old", "other"))
    assert states(bench.upstreams) == [State.ELIGIBLE] * 2


@pytest.mark.parametrize(
    ("lists", "follows"),
    [
        ([["new"]], True),
        ([[], ["new"]], True),
        ([["new", "other"]], False),
        ([["old", "new"], ["new"]], False),
        ([["old", "new"], ["old"], ["new"]], True),
        ([["old", "new"], [], ["new"]], False),
    ],
)
def test_a_session_follows_a_corrected_password_but_not_to_another_exit(lists, follows):
    bench = Bench([*logins("old"), *specs(1, first=9)])
    bench.serve(user="session-a")
    bench.serve(user="session-b")
    sessions = bench.engine.sessions.by_name
    pin, other = sessions["a"].pin, sessions["b"].pin
    for passwords in lists:
        bench.load([*logins(*passwords), *specs(1, first=9)])
        bench.prove()
    assert sessions["a"].pin == ((logins("new")[0].id(b""), pin.exit) if follows else pin)
    assert (sessions["a"].first_site, sessions["b"].pin) == ("site.test", other)


def test_the_site_that_was_used_longest_ago_is_forgotten_first(monkeypatch):
    monkeypatch.setattr(sites, "MAX_SITES", 2)
    bench = Bench(specs(1))
    for host in "a.test", "b.test", "a.test", "c.test":
        bench.job(host)
    assert [site.name for site in bench.engine.sites.all()] == ["a.test", "c.test"]


def test_a_job_whose_attempt_was_dropped_may_have_another():
    assert Bench(specs(2)).start().drop().next().job.spent == 2


def test_an_endpoint_is_lone_while_no_other_is_listed_in_its_pool():
    bench = Bench(specs(2))
    first = bench.upstreams[0]
    for others, is_lone in (specs(1, 1, pool="dc"), True), (specs(1, 1), False), ([], True):
        bench.load([first.spec, *others])
        assert first.is_lone == is_lone


def test_a_standby_belongs_to_the_site_of_the_request_that_it_is_for():
    bench = Bench(specs(1))
    site = bench.job("site.test").site
    assert bench.engine.new_job("CONNECT", "192.0.2.1", 443, site=site).site is site


def test_a_job_that_is_backing_off_waits():
    bench = Bench(specs(1))
    assert bench.start(not_before=bench.now + 2).wait == 2


@pytest.mark.parametrize(
    ("user", "proven", "fetches"), [("", True, 2), ("session-a", True, 3), ("", False, 5)]
)
def test_a_slow_page_gets_a_third_fetch_in_a_session_and_more_while_nothing_is_proven(user, proven, fetches):
    bench = Bench(specs(6))
    if proven:
        bench.prove()
    request = Request(bench, bench.job(user=user))
    for _ in range(fetches):
        request.retry().send().fail(Kind.RESPONSE_TIMEOUT, timed_out=True)
    assert request.refusal().status == 502


def test_the_steps_of_a_decrypted_request_are_timed_apart_and_its_handshake_is_billed():
    bench = Bench(specs(1), other_sites=SiteRule(intercept=True))
    request = bench.start(server_name="site.test").open(1)
    bench.wait(2)
    bench.engine.secured(request.job, request.attempt)
    site = request.job.site
    assert (site.usual_wait, site.bytes) == (2, 5000)
    bench.engine.limits.sent(request.job, request.attempt, bench.now)
    request.succeed(seconds=0.5)
    assert site.usual_wait == 0.5
    bench.load(specs(1), other_sites=SiteRule())
    assert site.usual_wait == 2


def test_only_the_first_rejection_by_a_proven_endpoint_is_taken_for_a_stray_one():
    bench = Bench(specs(2))
    first, _ = bench.prove()
    bench.start(first).fail(Kind.PROXY_AUTH)
    bench.wait(300)
    assert first in bench.start(first).fail(Kind.PROXY_AUTH).job.tried


def test_only_a_request_counts_as_one_of_the_sites_pages():
    bench = Bench(specs(1))
    bench.start().transfer()
    assert bench.start(url=1).succeed().job.site.pace.pages == 1


def test_blocks_and_broken_answers_are_counted_apart_from_pages():
    bench = Bench(specs(2))
    error, broken = bench.start().succeed(503), bench.start().transfer(received=0, cut=True)
    bench.start().succeed(429)
    stats, site = bench.engine.stats, error.job.site
    assert (site.failures, site.blocks, stats.latency_sum) == (2, 1, 0)
    assert list(stats.recent_failed) == [error.job, broken.job]
    assert stats.failures == {"target_http_error": 1, "bad_results": 1, "target_blocked": 1}


def test_a_job_that_ran_out_of_time_at_a_paced_site_is_told_so():
    bench = Bench(specs(1))
    bench.pace(1)
    request = Request(bench, bench.job())
    bench.wait(25)
    assert "site.test was refusing requests as too quick" in str(request.refusal())


def test_a_snapshot_is_kept_for_a_week_from_its_first_time_or_until_its_upstream_is_listed():
    bench = Bench(specs(2))
    pool, (back, gone) = bench.engine.pool, bench.prove()
    bench.load([])
    bench.wait(6 * 86400)
    pool.enable_unlisted(gone.id)
    bench.load([back.spec])
    assert list(pool.unlisted) == [gone.id]
    bench.wait(86400 + 1)
    assert not pool.unlisted
