"""How long each stage may take."""

import pytest

from gateway.policy.model.failures import Kind, Stage
from gateway.policy.model.rules import Budget
from tests.policy.bench import Bench, Request, specs


def test_each_stage_has_its_own_timeout():
    bench = Bench(specs(2), budget=Budget(deadline=99, connect=4, response=20, stall=30))
    bench.prove()
    request = bench.start(method="POST")
    bench.wait(1)
    request.attempt.enter(Stage.HANDSHAKE, bench.now)
    assert [
        request.due,
        *(request.send(stage).due for stage in (Stage.TUNNEL, Stage.RESPONSE, Stage.BODY)),
    ] == [3, 20, 20, 30]


def test_the_deadline_and_the_total_cut_any_stage_short():
    assert Bench(specs(1), budget=Budget(deadline=3)).start().due == 3
    assert Bench(specs(1), budget=Budget(total=2)).start().due == 2


def test_time_spent_waiting_for_the_client_does_not_count():
    request = Bench(specs(1), budget=Budget(deadline=3)).start()
    request.job.stop_clock(1)
    assert request.due == 4


@pytest.mark.parametrize(("change", "due"), [(None, 15), ("overtaken", 0), ("finished", 0)])
def test_a_quiet_tunnel_gets_the_response_time_only_while_it_is_wanted(change, due):
    bench = Bench(specs(1))
    request = bench.start().open()
    assert request.due == 5
    bench.wait(5)
    if change:
        request.finish() if change == "finished" else bench.engine.limits.set_late(request.attempt, True)
    assert request.due == due


def test_a_sessions_tunnel_leaves_time_for_a_retry_and_a_move():
    assert Bench(specs(1), budget=Budget(deadline=24)).start(user="session-a").open().due == 8


@pytest.mark.parametrize(
    ("change", "due"),
    [
        (None, 3),
        ("new site", 15),
        ("no other", 15),
        ("last attempt", 15),
        ("lease", 15),
        ("POST", 15),
        ("proven", 3),
        ("tunnel", 15),
    ],
)
def test_a_plain_request_leaves_an_upstream_early_if_the_site_is_quick(change, due):
    bench = Bench(specs(2), budget=Budget(attempts=1 if change == "last attempt" else 5))
    proven, new = bench.upstreams
    bench.start(proven).succeed(seconds=1)
    bench.engine.set_disabled(proven, change == "no other")
    if change == "lease":
        bench.lease(new)
    request = bench.start(
        proven if change == "proven" else new,
        host="new.test" if change == "new site" else "site.test",
        user="lease-x" if change == "lease" else "",
        method="POST" if change == "POST" else "GET",
    ).send(Stage.TUNNEL if change == "tunnel" else Stage.RESPONSE)
    assert request.due == (20 if change in ("POST", "tunnel") else 5)
    bench.wait(5)
    assert request.due == due


def short(listed=None, **budget):
    return Bench(listed or specs(3), budget=Budget(deadline=4, **budget))


def test_under_a_short_deadline_each_attempt_gets_half_of_what_is_left():
    bench = short()
    request = bench.start()
    assert request.due == 2
    assert request.fail(seconds=2).next().due == 1
    bench.wait(0.5)
    assert (request.due, request.send().due) == (0.5, 0.75)
    assert short(specs(1, rotating=True)).start().due == 2


def test_an_attempt_gets_at_least_twice_the_sites_usual_time():
    bench = short()
    bench.start().open(1.25).send().succeed(seconds=0.25)
    request = bench.start()
    assert (request.due, request.send().due) == (2.5, 3)


def test_an_attempt_that_no_other_could_follow_gets_the_whole_deadline():
    bench = short()
    first, second, third = bench.upstreams
    bench.lease(third)
    requests = [
        short(specs(1)).start(),
        short(attempts=1).start(),
        bench.start(method="POST").send(),
        bench.start().send(Stage.BODY),
        bench.start(user="lease-x"),
        Request(bench, bench.engine.own_job("echo.test", 80, 8)).next(first),
    ]
    assert [request.due for request in requests] == [4] * 6
    for upstream in first, second:
        bench.start(upstream).fail(Kind.RESPONSE_TIMEOUT)
    assert bench.start().due == 4


def test_an_attempt_that_the_deadline_left_little_time_is_not_at_fault():
    bench = Bench(specs(2))
    request = bench.start()
    own = Request(bench, bench.engine.own_job("echo.test", 80, 3)).next(bench.upstreams[0])

    def kind(request, seconds):
        return request.job.timeout(request.attempt, bench.now + seconds).kind

    assert [kind(request, 5), kind(request, 25), kind(own, 3)] == [Kind.CONNECT_TIMEOUT] * 3
    assert kind(request.fail(seconds=22).next(), 3) is Kind.DEADLINE


def test_a_slow_page_is_fetched_twice_and_the_second_time_where_the_site_last_worked():
    bench = Bench(specs(9), budget=Budget(deadline=99))
    last = bench.prove(host="site.test")[-1]
    request = bench.start(bench.upstreams[0]).send().fail(Kind.RESPONSE_TIMEOUT, 5, timed_out=True)
    assert (request.next().upstream, request.send().due) == (last, 20)
    assert "slow through two" in str(request.fail(Kind.RESPONSE_TIMEOUT, 20, timed_out=True).refusal())


@pytest.mark.parametrize("budget", [Budget(deadline=8, connect=8, response=1), Budget(deadline=8)])
def test_the_deadline_is_shared_if_either_timeout_would_use_it_up(budget):
    assert Bench(specs(2), budget=budget).start().due == 4


def test_our_own_tls_handshake_gets_no_longer_than_a_connect():
    bench = Bench(specs(2))
    request = bench.start(server_name="site.test").open()
    bench.wait(5)
    assert request.due == 0
