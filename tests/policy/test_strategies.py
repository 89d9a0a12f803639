"""Ranking, rationing and bounds, on a fake clock."""

from collections import Counter
from dataclasses import replace

import pytest

from gateway.policy.balancer import strategies
from gateway.policy.balancer.limits import Limits
from gateway.policy.model.attempt import Attempt, Role
from gateway.policy.model.breaker import Health, State
from gateway.policy.model.failures import Failure, Kind, Refused, Stage
from gateway.policy.model.rules import Cooldown
from gateway.policy.model.session import SESSION_LIFE
from gateway.policy.model.upstream import Standing
from gateway.policy.pool import sites
from tests.policy.bench import Bench, Request, specs


def test_equal_upstreams_share_evenly():
    bench = Bench(specs(10))
    assert set(Counter(bench.serve() for _ in range(1000)).values()) <= {99, 100, 101}


def test_quick_ones_are_preferred_yet_all_that_work_are_used():
    bench = Bench(specs(40))
    times = {upstream: 0.02 + 0.001 * n if n < 35 else 0.5 for n, upstream in enumerate(bench.upstreams)}
    shares = Counter(bench.serve(times.get) for _ in range(8000))
    quickest, *_, slowest_good = bench.upstreams[:35]
    assert shares[slowest_good] < shares[quickest] < 3 * 8000 / 40
    assert all(1 < shares[upstream] < 20 for upstream in bench.upstreams[35:])


def test_a_slow_upstream_regains_its_share():
    bench = Bench(specs(4))
    slow = bench.upstreams[0]
    for _ in range(200):
        bench.serve(lambda upstream: 1 if upstream is slow else 0.02)
    assert Counter([bench.serve(lambda _: 0.02) for _ in range(2000)][-400:])[slow] > 80


def test_while_one_is_proven_a_newcomer_gets_one_request_and_a_request_one_newcomer():
    bench = Bench(specs(4))
    proven = bench.serve()
    jobs = [bench.job() for _ in range(6)]
    attempts = [bench.pick(job) for job in jobs]
    assert sorted(Counter(attempt.upstream for attempt in attempts).values()) == [1, 1, 1, 3]
    bench.engine.dropped(jobs[1], attempts[1])
    bench.fail(jobs[0], attempts[0], Kind.CONNECT_REFUSED)
    assert bench.pick(jobs[0]).upstream is proven


def test_failed_exploration_is_limited():
    bench = Bench(specs(5000))
    bench.serve()
    lost = 0
    for _ in range(2000):
        job = bench.job()
        attempt = bench.pick(job)
        if attempt.role is Role.EXPLORATION:
            lost += 1
            bench.fail(job, attempt, Kind.CONNECT_REFUSED)
            attempt = bench.pick(job)
        bench.succeed(job, attempt, 0.001)
    assert 20 < lost < 40


def test_a_proxy_that_answers_403_to_everything_is_not_proved_by_that():
    bench, served = Bench(specs(3)), 0
    broken = bench.upstreams[0]
    for _ in range(300):
        job = bench.job()
        attempt = bench.pick(job)
        if attempt.upstream is broken:
            served += 1
            bench.engine.answered(job, attempt, Failure(Kind.TARGET_HTTP_ERROR, Stage.RESPONSE, "", 403))
            bench.engine.dropped(job, attempt)
        else:
            bench.succeed(job, attempt)
    assert not broken.score.proven
    assert served < 15


@pytest.mark.parametrize("proven", [False, True])
def test_an_upstream_on_which_clients_give_up_is_charged_nothing_but_used_less(proven):
    bench, lost = Bench(specs(3)), 0
    silent = bench.upstreams[0]
    for _ in range(9 if proven else 0):
        bench.serve()
    for _ in range(300):
        job = bench.job()
        attempt = bench.pick(job)
        if attempt.upstream is silent:
            lost, attempt.sent = lost + 1, True
            bench.wait(10)
            bench.engine.dropped(job, attempt)
        else:
            bench.succeed(job, attempt)
    assert (lost < 15, silent.score.failures, silent.health.state) == (True, 0, State.ELIGIBLE)


@pytest.mark.parametrize("rotating", [False, True])
def test_a_witnessed_failure_is_marked_for_the_store(rotating):
    bench = Bench(specs(2, rotating=rotating))
    job = bench.job()
    first = bench.pick(job)
    bench.fail(job, first, Kind.TUNNEL_REFUSED)
    bench.succeed(job, bench.pick(job))
    assert (first.upstream.score.failures, first.upstream in bench.engine.scores.unsaved) == (1, True)


def test_failures_of_attempts_already_under_way_do_not_extend_a_cooldown():
    bench = Bench(specs(1))
    [upstream], jobs = bench.upstreams, [bench.job() for _ in range(3)]
    first, *late = [(job, bench.pick(job)) for job in jobs]
    bench.fail(*first, Kind.CONNECT_REFUSED)
    cooling = upstream.health
    bench.fail(*late[0], Kind.CONNECT_REFUSED)
    assert upstream.health is cooling
    bench.wait(11)
    bench.fail(*late[1], Kind.CONNECT_REFUSED)
    assert upstream.health.state is State.PROBE


def test_rejected_credentials_get_a_far_rarer_last_resort():
    bench, tries = Bench(specs(1, username="al", password="pw")), 0
    for _ in range(100):
        job = bench.job()
        try:
            Request(bench, job).retry().fail(Kind.PROXY_AUTH)
            tries += 1
        except Refused:
            bench.wait(1)
    assert tries == 5


def test_a_block_is_shared_by_exit_ip_backs_off_and_recovers_through_one_probe():
    bench = Bench(specs(3), strategy="round_robin")
    first, twin, other = bench.upstreams
    for upstream in (first, twin):
        bench.engine.pool.set_exit_ip(upstream, "203.0.113.9")
    site, failure = bench.engine.sites.of("site.test"), Failure(Kind.TARGET_BLOCKED, Stage.RESPONSE, "")
    for least, most in ((270, 300), (540, 600)):
        bench.engine.attribution.blocked(site, first, failure, bench.now)
        bench.wait(least - 1)
        assert {bench.serve() for _ in range(6)} == {other}
        bench.wait(most - least + 1)
    picks = Counter(bench.pick(bench.job()).upstream for _ in range(9))
    assert (picks[first], picks[twin]) == (1, 1)


@pytest.mark.parametrize("strategy", ["adaptive", "round_robin", "random", "least_connections"])
def test_a_pick_looks_at_no_more_upstreams_in_a_large_pool(monkeypatch, strategy):
    bench, looks, admits = Bench(specs(20_000), strategy=strategy), [], Limits.admits
    monkeypatch.setattr(Limits, "admits", lambda *args: looks.append(1) or admits(*args))
    for n in range(300):
        bench.serve(user=f"session-{n}" if n % 2 else "")
    assert len(looks) < 300 * 20


def test_a_reload_keeps_what_was_learned_and_a_departed_record_lasts_a_week():
    listed = specs(2)
    bench = Bench(listed, cooldown=Cooldown(base=200))
    job = bench.job()
    bench.fail(job, bench.pick(job), Kind.CONNECT_REFUSED)
    for days, failures in ((0, 1), (6.9, 1), (7.1, 0)):
        bench.load(listed[1:])
        bench.wait(days * 86400)
        bench.load(listed)
        assert bench.upstreams[1].score.failures == failures
        assert (bench.upstreams[1].health.state is State.COOLING) == bool(failures)


def test_a_corrected_password_is_usable_at_once_but_stays_disabled_if_it_was():
    wrong = specs(2, username="al", password="wrong")
    bench = Bench(wrong)
    job = bench.job()
    bench.fail(job, bench.pick(job), Kind.PROXY_AUTH)
    bench.engine.set_disabled(bench.upstreams[1], True)
    bench.load([replace(spec, password="right") for spec in wrong])
    assert [upstream.health.state for upstream in bench.upstreams] == [State.ELIGIBLE, State.DISABLED]


def test_a_stored_pause_of_an_unlisted_account_is_dropped():
    bench = Bench([])
    bench.engine.accounts.set(bench.engine.pool.account("key"), Health(State.COOLING, since=0, until=1))
    bench.load(specs(1))
    assert not bench.engine.accounts.paused


def test_silent_endpoints_of_an_untried_account_are_not_gone_through_five_at_a_time():
    bench = Bench(specs(200, username="al", password="pw"))
    for room in (5, 10, 20):
        picks = [(job, bench.pick(job)) for job in [bench.job() for _ in range(50)]]
        begun = [pick for pick in picks if isinstance(pick[1], Attempt)]
        assert len(begun) == room
        for job, attempt in begun:
            bench.fail(job, attempt, Kind.HANDSHAKE_TIMEOUT, seconds=1, timed_out=True)


def test_a_pool_that_has_left_the_list_is_unknown_again():
    bench = Bench(specs(1, pool="dc"))
    bench.serve(user="pool-dc")
    bench.load(specs(1, pool="home"))
    with pytest.raises(Refused, match="unknown pool 'dc'"):
        bench.job(user="pool-dc")


def test_a_session_lasts_thirty_minutes_from_its_last_use():
    bench = Bench(specs(3))
    bench.serve(user="session-a")
    held = bench.job(user="session-open")
    bench.pick(held)
    bench.wait(SESSION_LIFE - 1)
    assert set(bench.engine.sessions.by_name) == {"a", "open"}
    bench.wait(2)
    assert set(bench.engine.sessions.by_name) == {"open"}
    assert sum(bench.engine.sessions.on.values()) == 1


def test_what_is_learned_of_sites_is_capped(monkeypatch):
    monkeypatch.setattr(sites, "MAX_SITES", 50)
    bench = Bench(specs(2))
    for n in range(200):
        bench.serve(host=f"site{n}.test")
    assert len(bench.engine.sites.all()) == 50


def test_a_strict_session_lasts_until_it_is_ended():
    bench = Bench(specs(3))
    upstream = bench.serve(user="session-a,strict")
    bench.wait(90 * 86400)
    assert bench.serve(user="session-a,strict") is upstream


def test_round_robin_ignores_speed_and_load_and_random_ignores_turns():
    for strategy, in_turn in ("round_robin", True), ("random", False):
        bench = Bench(specs(4), strategy=strategy)
        bench.start(bench.upstreams[0]).fail(Kind.BODY_CUT)
        bench.start(bench.upstreams[1])
        assert ([bench.start().drop().upstream for _ in range(12)] == bench.upstreams * 3) == in_turn


@pytest.mark.parametrize("strategy", ["adaptive", "round_robin", "random", "least_connections"])
def test_every_strategy_copes_with_no_eligible_upstream(strategy):
    assert Bench(specs(1), strategy=strategy).start().fail().refusal().status == 503


def test_least_connections_takes_the_least_busy():
    bench = Bench(specs(3), strategy="least_connections")
    for upstream, connections in zip(bench.upstreams, (3, 1, 2), strict=True):
        for _ in range(connections):
            bench.start(upstream)
    assert {bench.start().drop().upstream for _ in range(3)} == {bench.upstreams[1]}


def test_the_best_gets_over_twice_its_share_but_never_a_site_that_blocks_it():
    bench = Bench(specs(40))
    best, *_ = bench.prove()
    best.score.slowness = 0.5
    assert 750 < [bench.start().drop(0).upstream for _ in range(12_000)].count(best) < 900
    bench.block(best)
    assert best not in [bench.start().drop(0).upstream for _ in range(400)]


def test_after_one_try_of_an_unproven_upstream_a_job_waits_for_a_busy_proven_one():
    bench = Bench(specs(5, max_connections=1))
    bench.start(*bench.prove(bench.upstreams[0])[:1])
    assert bench.start(bench.upstreams[1]).fail().next().wait == 1
    bench.engine.limits.exploration.allows(bench.engine.stats.jobs, bench.now)
    bench.engine.limits.exploration.add(-99)
    assert bench.start().attempt.role is Role.ORDINARY


def test_a_job_gets_one_probe():
    bench = Bench(specs(3))
    *failed, sound = bench.prove()
    for upstream in failed:
        bench.start(upstream).fail()
    bench.wait(10)
    assert bench.start().fail().next().upstream is sound


def test_with_nothing_proven_screened_upstreams_take_more_of_the_load():
    bench = Bench(specs(2))
    bench.engine.recovery.screened(bench.upstreams[1], alive=True)
    assert [bench.start().upstream for _ in range(10)].count(bench.upstreams[1]) == 6


@pytest.mark.parametrize(
    ("past", "method", "tried"),
    [
        (lambda request: request.fail(Kind.TUNNEL_SILENT).finish("failed"), "GET", True),
        (lambda request: request.fail(Kind.TUNNEL_SILENT).finish("failed"), "POST", False),
        (lambda request: request.succeed(404), "POST", True),
        (lambda request: request.fail(), "POST", True),
    ],
)
def test_an_upstream_that_has_never_worked_gets_its_turn_but_swallows_no_second_post(past, method, tried):
    bench = Bench(specs(2))
    _, new = bench.prove(bench.upstreams[0])
    past(bench.start(new))
    bench.wait(10)
    assert new.standing is Standing.SUSPECT
    assert (new in [bench.start(method=method).drop().upstream for _ in range(3)]) == tried


def test_a_probe_is_due_however_often_it_has_missed():
    bench = Bench(specs(2))
    _, new = bench.prove(bench.upstreams[0])
    for _ in range(4):
        bench.start(new).succeed(404)
    bench.start(new).fail()
    bench.wait(10)
    assert bench.start().upstream is new


def test_sites_that_are_visited_in_turn_each_meet_every_upstream():
    bench = Bench(specs(40))
    bench.prove()
    used = [bench.serve(host=f"{n % 5}.test") for n in range(4000)]
    assert len(set(used[::5])) == 40


@pytest.mark.parametrize(("slowness", "least"), [(1.2, 30), (1000, 4)])
def test_a_slower_upstream_keeps_some_of_its_turns(slowness, least):
    bench = Bench(specs(10))
    slow, *_ = bench.prove()
    slow.score.slowness = slowness
    assert least < [bench.start().drop(0).upstream for _ in range(4000)].count(slow) < 2 * least + 20


def test_with_nothing_proven_a_try_of_a_new_upstream_is_not_rationed():
    assert Bench(specs(2)).start().attempt.role is Role.ORDINARY


def test_a_job_that_could_wait_for_a_busy_upstream_does_not_join_a_silent_one():
    bench = Bench([*specs(1, max_connections=1), *specs(1, first=1)])
    bench.prove(bench.upstreams[0])
    for upstream in bench.upstreams:
        bench.start(upstream)
    assert bench.start().wait == 1


@pytest.mark.parametrize(
    "change", [None, "not busy", "retry", "late", "poor", "as busy", "blocked", "untried"]
)
def test_in_a_burst_from_cold_a_busy_upstream_shares_with_a_promising_new_one(change):
    bench = Bench(specs(3))
    proven, new, dead = bench.upstreams
    bench.prove(proven)
    failed = bench.start(dead).fail()
    bench.engine.limits.exploration.allows(bench.engine.stats.jobs, bench.now)
    bench.engine.limits.exploration.add(-99)
    on_proven, on_new = {"not busy": (7, 1), "as busy": (8, 4), "untried": (8, 0)}.get(change, (8, 1))
    for upstream in [proven] * on_proven + [new] * on_new:
        bench.start(upstream)
    if change == "poor":
        bench.engine.scores.demote(new)
    elif change == "blocked":
        bench.block(new)
    bench.wait(1 if change == "late" else 0)
    request = failed.next() if change == "retry" else bench.start()
    assert request.upstream is (proven if change else new)


@pytest.mark.parametrize("change", ["cooling", "higher tier", "other pool", "blocked", "unlisted"])
def test_the_second_fetch_of_a_slow_page_goes_where_the_site_last_worked_only_if_any_job_could(change):
    options = {"higher tier": {"tier": 2}, "other pool": {"pool": "dc"}}.get(change, {})
    bench = Bench([*specs(2), *specs(1, first=2, **options)])
    first, other, last = bench.prove(host="site.test")
    if change == "cooling":
        bench.start(last).fail()
    elif change == "blocked":
        bench.block(last)
    elif change == "unlisted":
        bench.load(specs(2))
    request = bench.start(first, user="pool-default").send().fail(Kind.RESPONSE_TIMEOUT, timed_out=True)
    assert request.next().upstream is other


@pytest.mark.parametrize("strategy", ["round_robin", "least_connections"])
@pytest.mark.parametrize(("obstacle", "wait"), [(Bench.start, 1), (Bench.block, None)])
def test_a_job_waits_rather_than_pass_many_busy_upstreams_but_passes_any_number_of_others(
    monkeypatch, strategy, obstacle, wait
):
    monkeypatch.setattr(strategies, "MAX_BUSY", 2)
    bench = Bench(specs(6, max_connections=1), strategy=strategy)
    *others, free = bench.upstreams
    for upstream in others:
        obstacle(bench, upstream)
    request = bench.start()
    assert request.wait == wait
    assert (request.upstream or request.next().upstream) is free


def test_a_new_upstream_that_there_is_evidence_against_keeps_its_turns_until_it_is_decided():
    bench = Bench(specs(9))
    broken, *others = bench.upstreams
    bench.prove(*others, host="site.test")
    for _ in range(25):
        request = bench.start()
        request.page(502 if request.upstream is broken else None)
    assert bench.block_on(broken).reason == Kind.BAD_RESULTS
