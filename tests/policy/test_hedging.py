"""When a second opening is started."""

from math import inf

import pytest

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.rules import Budget
from gateway.policy.model.upstream import POOR
from tests.policy.bench import Bench, specs


def warm(size=4, seconds=0.1, **options):
    """Its upstreams are proven, and open a tunnel to the site in `seconds`."""
    bench = Bench(specs(size, **options))
    for upstream in bench.upstreams:
        bench.start(upstream).open(seconds).succeed(seconds=2 * seconds)
    return bench


def consider(request):
    """A hedge, or the seconds until it should be asked again."""
    running = [attempt for attempt in request.job.attempts if attempt.elapsed is None]
    answer = request.engine.hedging.consider(request.job, running)
    return answer if isinstance(answer, Attempt) else round(answer - request.bench.now, 2)


def late(bench, seconds=0.3, **request):
    request = bench.start(**request)
    bench.wait(seconds)
    return request


def hedged(bench, **request):
    return isinstance(consider(late(bench, **request)), Attempt)


def test_a_hedge_is_due_at_twice_the_usual_time_of_the_stage():
    bench = warm()
    request = bench.start()
    assert consider(request) == 0.22
    assert consider(request.open(0.1)) == 0.42
    bench.wait(0.43)
    hedge = consider(request)
    assert (hedge.hedge, hedge.upstream is request.upstream, bench.engine.hedging.count) == (True, False, 1)
    assert consider(warm(seconds=0.001).start()) == 0.1


def test_a_new_site_goes_by_the_pools_times_and_a_new_pool_waits_a_second():
    assert consider(warm().start(host="new.test")) == 0.22
    bench = Bench(specs(2))
    assert consider(late(bench, 0.5)) == 0.1
    assert hedged(bench, seconds=1)


def test_sessions_leases_and_spent_budgets_get_none():
    bench = warm()
    bench.lease(bench.upstreams[0])
    assert [consider(late(bench, user=user)) for user in ("session-a", "lease-x")] == [inf, inf]
    bench.load(specs(4), budget=Budget(attempts=1))
    assert consider(late(bench)) == inf


def test_none_starts_past_the_deadline_or_in_an_outage():
    bench = warm()
    assert not hedged(bench, seconds=25)
    request = late(bench)
    bench.engine.network.outage = "down"
    assert consider(request) == 0.1


@pytest.mark.parametrize("host", ["site.test", "new.test"])
def test_a_site_that_may_be_slow_gets_only_a_few_that_gain_nothing(host):
    bench = warm()
    requests = [bench.start(host=host) for _ in range(6)]
    bench.wait(0.1)
    bench.start(host="other.test").open(0.1)
    bench.wait(0.1)
    hedges = [consider(request) for request in requests]
    assert hedges[4:] == [0.1, 0.1]
    bench.engine.hedging.won(requests[0].job, hedges[0], [])
    bench.engine.hedging.won(requests[1].job, requests[1].attempt, [])
    for request, hedge, stage in zip(requests[1:3], hedges[1:3], (Stage.CONNECT, Stage.TUNNEL), strict=True):
        bench.engine.failed(request.job, hedge, Failure(Kind.CLIENT_GONE, stage, ""))
    requests[3].fail(Kind.CLIENT_GONE)
    assert [hedged(bench, host=host) for _ in range(3)] == [True, True, False]


def test_while_others_get_quick_answers_only_the_overall_budget_applies():
    bench = warm()
    requests = [bench.start() for _ in range(210)]
    bench.wait(0.2)
    bench.start().open(0.1)
    assert [isinstance(consider(request), Attempt) for request in requests].count(True) == 200
    bench.wait(1)
    assert hedged(bench)


def test_a_third_opening_waits_longer_and_longest_when_two_proven_ones_are_late():
    bench = warm()
    request = late(bench)
    consider(request)
    bench.wait(1.9)
    assert consider(request) == 0.1
    bench.wait(0.2)
    assert consider(request).hedge
    bench.load(specs(4, first=10))
    request = late(bench)
    consider(request)
    bench.wait(0.3)
    assert consider(request) == 0.1
    bench.wait(0.2)
    assert consider(request).hedge


def test_a_hedge_stays_in_its_tier_and_a_rotating_endpoint_hedges_itself():
    bench = warm(1)
    bench.load([*specs(1), *specs(2, first=1, tier=2)])
    assert consider(late(bench)) == 0.5
    assert consider(late(bench, via=bench.upstreams[1])).upstream is bench.upstreams[2]
    assert hedged(warm(1, rotating=True))


def test_a_new_upstream_that_is_overtaken_is_not_new_any_more():
    bench = Bench(specs(2))
    loser = bench.start(bench.upstreams[0])
    bench.wait(0.1)
    bench.engine.hedging.won(loser.job, bench.start(bench.upstreams[1]).attempt, [loser.attempt])
    assert loser.upstream.score.misses == 1


def test_an_overtaken_upstream_ranks_lower_until_its_attempt_ends():
    bench = warm()
    request = late(bench)
    hedge, load = consider(request), request.upstream.load
    bench.engine.hedging.won(request.job, request.attempt, [hedge])
    for _ in range(2):
        bench.engine.hedging.won(request.job, hedge, [request.attempt])
    assert (load.late, hedge.upstream.load.late, request.upstream.cost > POOR) == (1, 0, True)
    request.drop().drop()
    bench.engine.dropped(request.job, hedge)
    bench.engine.limits.set_late(hedge, True)
    assert (load.late, hedge.upstream.load.late) == (0, 0)


@pytest.mark.parametrize(("spent", "is_left"), [(1, True), (4, False)])
def test_hedges_on_a_site_that_is_quick_neither_need_nor_use_its_own_budget(spent, is_left):
    bench = warm()
    assert all(hedged(bench) for _ in range(spent))
    requests = [bench.start() for _ in range(10)]
    bench.wait(0.2)
    bench.start().open(0.1)
    assert all(consider(request).hedge for request in requests)
    bench.wait(0.1)
    assert hedged(bench) == is_left
