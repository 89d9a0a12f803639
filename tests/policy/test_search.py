"""Tiers, second tries, the last resort and refusals."""

import pytest

from gateway.policy.balancer import search
from gateway.policy.model.breaker import State
from gateway.policy.model.events import Notice
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.rules import Budget, Cooldown, PoolRule, SiteRule
from tests.policy.bench import Bench, specs


def tiered(**options):
    bench = Bench(
        [*specs(2, **options), *specs(1, first=2, tier=2, pool="paid")], pools={"paid": PoolRule(1.0)}
    )
    return bench, *bench.prove()


def test_a_higher_tier_is_used_only_when_the_lower_has_nothing_and_that_is_logged_once_a_minute():
    bench, first, second, paid = tiered()
    assert {bench.serve() for _ in range(6)} == {first, second}
    assert (bench.serve(user="pool-paid"), bench.take(Notice)) == (paid, [])
    bench.block(first)
    bench.block(second)
    for seconds, logged in (0, 1), (1, 0), (60, 1):
        bench.wait(seconds)
        assert (bench.serve(), len(bench.take(Notice))) == (paid, logged)


def test_spilling_into_a_free_pool_is_not_logged():
    bench = Bench([*specs(1), *specs(1, first=1, tier=2)])
    assert bench.start().fail().next().upstream is bench.upstreams[1]
    assert not bench.take(Notice)


def test_being_busy_never_sends_a_job_to_a_higher_tier():
    bench, *_ = tiered(max_connections=1)
    assert [bench.start().wait for _ in range(3)] == [None, None, 1]


def test_a_job_that_has_waited_may_still_go_to_a_higher_tier():
    bench, *_, paid = tiered(max_connections=1)
    requests = [bench.start() for _ in range(3)]
    for request in requests[:2]:
        request.fail()
    assert requests[2].next().upstream is paid


def test_a_throttled_tier_is_waited_for_and_the_same_upstream_may_be_tried_again():
    bench, first, second, paid = tiered()
    bench.block(second)
    request = bench.start().fail(Kind.PROXY_THROTTLED)
    assert request.next().wait == search.POLL
    assert (request.retry().upstream, request.job.spent) == (first, 2)
    request.fail()
    bench.wait(2)
    assert bench.start().upstream is paid


def test_a_throttle_in_another_tier_or_pool_holds_nobody_up():
    bench = Bench([*specs(1, pool="a"), *specs(1, first=1, pool="b"), *specs(2, first=2, pool="a", tier=2)])
    _, other_pool, other_tier, last = bench.prove()
    for upstream in other_pool, other_tier:
        bench.start(upstream).fail(Kind.PROXY_THROTTLED)
    assert bench.start(user="pool-a").fail().next().upstream is last


@pytest.mark.parametrize(
    ("rotating", "kind", "status", "again"),
    [
        (True, Kind.TUNNEL_SILENT, None, True),
        (True, Kind.BODY_CUT, None, True),
        (True, Kind.CLIENT_GONE, None, False),
        (False, Kind.TUNNEL_REFUSED, 502, True),
        (False, Kind.TUNNEL_REFUSED, 403, False),
        (False, Kind.TUNNEL_SILENT, None, True),
        (False, Kind.CLIENT_GONE, None, False),
    ],
)
def test_a_lone_endpoint_is_tried_again_if_it_may_do_better(rotating, kind, status, again):
    request = Bench(specs(1, rotating=rotating)).start().fail(kind, status=status)
    if again:
        assert request.next().job.spent == 2
    else:
        assert str(request.refusal()) == "no upstream is eligible: 1 already tried"


@pytest.mark.parametrize("obstacle", ["disabled", "blocked", "busy"])
def test_a_second_try_keeps_to_the_usual_limits(obstacle):
    bench = Bench(specs(1, max_connections=1))
    request = bench.start().fail(Kind.TUNNEL_REFUSED, status=502)
    if obstacle == "busy":
        bench.start()
        assert request.next().wait == 1
    else:
        bench.block(request.upstream) if obstacle == "blocked" else bench.engine.set_disabled(
            request.upstream, True
        )
        assert request.refusal().status == 503


def test_when_all_are_blocked_the_least_recently_blocked_or_used_is_next():
    bench = Bench(specs(3))
    first, second, third = bench.prove()
    for upstream in second, third, first:
        bench.block(upstream)
        bench.wait(1)
    requests = []
    for _ in range(4):
        requests.append(bench.start())
        bench.wait(1)
    assert [request.upstream for request in requests] == [second, third, first, second]


def test_a_blocked_upstream_is_no_last_resort_while_it_is_busy_or_on_probe():
    bench = Bench(specs(1, max_connections=1))
    bench.block(bench.upstreams[0])
    request = bench.start()
    assert bench.start().wait == 1
    request.fail()
    bench.load(specs(1))
    bench.wait(10)
    bench.start()
    assert bench.start().wait == 1


def test_a_blocked_upstream_that_is_merely_unproven_serves_many_at_once():
    bench = Bench(specs(1))
    bench.block(bench.upstreams[0])
    assert [bench.start().wait for _ in range(2)] == [None, None]


def test_a_site_that_names_a_wait_gets_it_and_then_one_probe():
    bench = Bench(specs(2))
    for upstream, seconds in zip(bench.prove(), (90, 40), strict=True):
        bench.block(upstream, retry_after=seconds)
    refusal = bench.refusal()
    why = "2 cooling on site.test (target_blocked); site.test has asked for a pause"
    assert (refusal.status, str(refusal), refusal.retry_after) == (503, f"no upstream is eligible: {why}", 40)
    bench.wait(40)
    assert [bench.start().wait for _ in range(2)] == [None, 1]
    bench.wait(1)
    assert bench.refusal().retry_after == 0


def test_cooling_upstreams_get_one_try_a_second_the_likeliest_first():
    bench = Bench(specs(4), cooldown=Cooldown(base=200))
    rejected, unproven, proven, _ = bench.upstreams
    bench.prove(rejected, proven)
    bench.engine.set_disabled(bench.upstreams[3], True)
    bench.start(rejected).fail(Kind.PROXY_AUTH)
    for upstream in unproven, proven:
        bench.start(upstream).fail(Kind.BAD_REPLY)
    bench.wait(31)
    request = bench.start()
    assert (request.upstream, bench.start().wait) == (proven, 1)
    health = request.fail(Kind.BAD_REPLY).upstream.health
    refusal = bench.refusal()
    why = "2 cooling (bad_reply), 1 cooling (proxy_auth), 1 disabled"
    assert (str(refusal), refusal.retry_after, health.level) == (f"no upstream is eligible: {why}", 1, 1)
    for expected in unproven, rejected:
        bench.wait(1)
        assert request.next().fail(Kind.BAD_REPLY).upstream is expected


def test_the_last_resort_keeps_to_blocks_and_limits():
    bench = Bench(specs(2, max_connections=1))
    blocked, busy = bench.prove()
    bench.start(busy)
    bench.block(blocked)
    for upstream in bench.upstreams:
        bench.start(upstream).fail(Kind.BAD_REPLY)
    assert bench.start().wait == 1


def test_the_last_resort_compares_many_cooling_upstreams():
    bench = Bench(specs(30))
    bench.prove(bench.upstreams[20])
    for upstream in bench.upstreams:
        bench.start(upstream).fail(Kind.BAD_REPLY)
    assert bench.start().upstream is bench.upstreams[20]


def test_a_refusal_says_when_to_come_back():
    bench = Bench([])
    assert (str(bench.refusal()), bench.refusal().retry_after) == (
        "no upstream is eligible: none is listed",
        1,
    )
    bench.load(specs(1))
    for _ in range(2):
        bench.start().fail(Kind.PROXY_AUTH)
        bench.wait(3)
    assert bench.refusal().retry_after == 30
    bench.load(specs(1), pools={"default": PoolRule(daily_limit_gb=0)})
    assert (str(bench.refusal()), bench.refusal().retry_after) == (
        "no upstream is eligible: 1 at the daily limit",
        60,
    )


def test_a_refusal_names_probes_and_blocks_that_named_no_wait():
    bench = Bench(specs(2))
    probed, blocked = bench.prove()
    bench.start(probed).fail()
    bench.wait(10)
    bench.start(probed)
    bench.wait(2)
    bench.block(blocked)
    why = set(str(bench.start().fail(Kind.CLIENT_GONE).refusal()).split(": ")[1].split(", "))
    assert why == {"1 on probe (connect_refused)", "1 cooling on site.test (target_blocked)"}


def test_whether_a_job_has_an_alternative():
    bench = Bench(specs(2), budget=Budget(attempts=2))
    first, second = bench.upstreams
    has = bench.engine.search.has_alternative
    request = bench.start(first, user="session-a")
    assert has(request.job)
    assert not has(request.fail(Kind.CLIENT_GONE).next(first).job)
    bench.serve(user="session-b")
    assert not has(bench.start(user="session-b").job)
    bench.block(second)
    assert not has(bench.start(first).job)
    assert has(Bench(specs(1, rotating=True)).job())
    rotating = Bench(specs(1, rotating=True))
    assert rotating.engine.search.has_alternative(rotating.start().job)


def test_screening_covers_new_upstreams_while_too_few_are_ready_or_exploration_fails(monkeypatch):
    monkeypatch.setattr(search, "SCREENED_AHEAD", 2)
    bench = Bench(specs(5))

    def to_screen():
        return len(list(bench.engine.search.to_screen(100)))

    assert to_screen() == 0
    bench.load(specs(9))
    assert to_screen() == 9
    bench.prove(*bench.upstreams[:2])
    assert to_screen() == 0
    bench.start().fail()
    assert to_screen() == 6
    for upstream in bench.upstreams[-2:]:
        bench.engine.recovery.screened(upstream, alive=True)
    assert to_screen() == 0


def test_an_ordinary_pick_does_not_use_up_the_last_resort():
    bench = Bench(specs(1))
    bench.start().fail()
    assert bench.start().upstream.health.state is State.COOLING


@pytest.mark.parametrize(("kind", "status"), [(Kind.TUNNEL_REFUSED, None), (Kind.TUNNEL_SILENT, 502)])
def test_a_fixed_upstream_among_others_is_not_tried_again(kind, status):
    bench = Bench(specs(2))
    bench.engine.set_disabled(bench.upstreams[1], True)
    assert "1 already tried" in str(bench.start().fail(kind, status=status).refusal())


@pytest.mark.parametrize("options", [{"rotating": True}, {"pool": "alone"}])
def test_an_endpoint_is_its_own_alternative_its_own_hedge_and_its_own_retry(options):
    bench = Bench([*specs(1, **options), *specs(1, first=1)])
    bench.engine.set_disabled(bench.upstreams[1], True)
    request, search = bench.start(), bench.engine.search
    assert search.has_alternative(request.job)
    assert search.once_more(request.job, bench.now) is request.upstream
    assert request.fail(Kind.TUNNEL_SILENT).next().job.spent == 2


def test_an_answer_is_given_up_only_if_the_request_may_be_sent_again_elsewhere():
    bench = Bench(specs(3))
    slow = bench.start().send().fail(Kind.RESPONSE_TIMEOUT, timed_out=True).next()
    unsent = bench.start().fail(Kind.TUNNEL_SILENT, timed_out=True).next()
    quick = bench.start().send().fail(Kind.TUNNEL_REFUSED).next()
    requests = unsent, quick, slow, bench.start(method="POST"), bench.start().next().next()
    assert [bench.engine.search.may_retry(each.job) for each in requests] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("retry_blocked", "gap", "url", "asked", "wait"),
    [
        (True, 1, 1, 9, 9),
        (True, 1, 1, 60, None),
        (False, 1, 1, 9, None),
        (True, 0, 1, 9, None),
        (True, 1, 0, 9, None),
    ],
)
def test_under_retry_blocked_a_request_sits_out_a_short_pause(retry_blocked, gap, url, asked, wait):
    bench = Bench(specs(1), other_sites=SiteRule(retry_blocked=retry_blocked))
    bench.pace(gap)
    bench.block(bench.upstreams[0], retry_after=asked)
    if wait:
        assert bench.engine.search.has_alternative(bench.job(url=url))
        assert bench.start(url=url).wait == wait
    else:
        assert bench.refusal(url=url).retry_after == asked


def test_a_job_does_not_wait_for_a_throttled_upstream_that_it_has_tried():
    bench, first, second, paid = tiered()
    bench.block(second)
    request = bench.start().fail(Kind.TUNNEL_SILENT)
    bench.start(first).fail(Kind.PROXY_THROTTLED)
    assert request.next().upstream is paid


def test_peers_take_turns_and_none_is_due_a_probe():
    bench = Bench(specs(5))
    suspect, probed, *others = bench.prove()
    bench.start(probed).fail()
    bench.wait(10)
    assert {bench.engine.search.peers_of(suspect, 1)[0] for _ in range(30)} == set(others)


@pytest.mark.parametrize("size", [2, 60])
def test_an_upstream_that_is_distrusted_on_a_site_is_no_last_resort_there(size):
    bench = Bench(specs(size))
    *distrusted, blocked = bench.prove()
    for upstream in distrusted:
        bench.engine.blocks.add(
            "site.test", upstream.id, Failure(Kind.BAD_RESULTS, Stage.BODY, ""), bench.now
        )
    bench.wait(1)
    bench.block(blocked)
    assert {bench.start().drop().upstream for _ in range(9)} == {blocked}
    bench.engine.set_disabled(blocked, True)
    assert bench.refusal().status == 503


def test_a_sites_name_does_not_change_how_long_a_refused_client_is_told_to_wait():
    bench = Bench(specs(1))
    failure = Failure(Kind.BAD_RESULTS, Stage.BODY, "")
    bench.engine.blocks.add("proxy_auth.test", bench.upstreams[0].id, failure, bench.now)
    assert bench.refusal(host="proxy_auth.test").retry_after == search.LAST_RESORT_GAP


def test_an_upstream_with_no_block_that_the_strategy_passes_over_is_no_last_resort():
    bench = Bench(specs(2))
    bench.block(bench.upstreams[1])
    assert bench.engine.search.find(bench.job(), bench.now, lambda *_: None)[0] is bench.upstreams[1]
