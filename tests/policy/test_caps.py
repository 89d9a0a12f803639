"""Hidden caps on connections."""

from math import inf

import pytest

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.breaker import State
from gateway.policy.model.events import Notice, Throttled
from gateway.policy.model.failures import Kind, Stage
from gateway.policy.model.spec import Spec
from tests.policy.bench import Bench, specs


def busy(connections, size=2):
    bench = Bench(specs(size, username="al", password="pw"))
    bench.prove(host="site.test")
    return bench, [bench.start() for _ in range(connections)], bench.upstreams[0].vendor


def test_a_refusal_teaches_the_cap_costs_nothing_and_is_retried_when_there_is_room():
    bench, requests, vendor = busy(11)
    refused = requests[-1].fail(Kind.PROXY_THROTTLED)
    assert (vendor.cap, refused.attempt.failure.kind, refused.job.spent) == (10, Kind.CONNECTION_CAP, 0)
    assert (refused.upstream.health.state, refused.next().wait) == (State.ELIGIBLE, 1)
    requests[0].succeed()
    assert refused.next().wait is None
    refused.fail(Kind.PROXY_THROTTLED)
    assert [type(event) for event in bench.events] == [Throttled, Notice]


def test_the_cap_is_raised_ever_faster_while_it_is_reached_and_then_forgotten():
    bench, requests, vendor = busy(11)
    requests[-1].fail(Kind.PROXY_THROTTLED)
    caps = []
    for _ in range(7):
        bench.wait(0.5)
        caps.append(vendor.cap)
        while len(caps) < 6 and bench.start().wait is None:
            pass
    assert caps == [10, 10, 10, 11, 13, 17, 17]
    bench.wait(600)
    assert (vendor.cap, bench.upstreams[0].is_limited) == (inf, False)


def test_with_few_connections_a_throttle_is_about_the_rate_but_still_stops_standbys():
    bench, requests, vendor = busy(3)
    job = bench.engine.new_job("CONNECT", "site.test", 443)
    standby = bench.engine.standby.pick(job)
    refused = next(request for request in requests if request.upstream is not standby.upstream)
    assert (refused.fail(Kind.PROXY_THROTTLED).upstream.health.state, vendor.cap) == (State.COOLING, inf)
    assert not bench.engine.standby.may_hold(standby.upstream)
    assert a_standby(bench) is None


def test_an_endpoint_that_always_refuses_does_not_drag_the_cap_down():
    bench, _, vendor = busy(0, 3)
    for _ in range(10):
        bench.start(bench.upstreams[0])
    for _ in range(2):
        faulty = bench.start(bench.upstreams[2]).fail(Kind.PROXY_THROTTLED).upstream
    assert (vendor.cap, faulty.health.state) == (10, State.COOLING)


@pytest.mark.parametrize(
    ("status", "site_answered", "accepted_between", "cap"),
    [(503, True, False, 10), (502, True, False, inf), (503, False, False, inf), (503, True, True, inf)],
)
def test_unmarked_refusals_show_a_cap_only_in_a_row_while_the_site_is_up(
    status, site_answered, accepted_between, cap
):
    bench, requests, vendor = busy(13)
    bench.wait(0 if site_answered else 2)
    for request in requests[-1], requests[-4]:
        request.fail(Kind.TUNNEL_REFUSED, status=status)
    if accepted_between:
        requests[2].open()
    requests[-3].fail(Kind.TUNNEL_REFUSED, status=status)
    assert vendor.cap == cap


@pytest.mark.parametrize(("refused", "cap"), [(34, 34), (4, 29)])
def test_the_cap_leaves_out_connections_that_began_later_up_to_a_quarter(refused, cap):
    _, requests, vendor = busy(40)
    requests[refused].fail(Kind.PROXY_THROTTLED)
    assert vendor.cap == cap


@pytest.mark.parametrize("connections", [12, 3])
def test_one_unmarked_refusal_among_many_connections_is_retried_and_pauses_standbys(connections):
    bench, requests, vendor = busy(connections, 1)
    for request in requests[:-1]:
        request.open(0)
    refused, may_be_cap = requests[-1].fail(Kind.TUNNEL_REFUSED, status=403), connections > 8
    assert (bool(bench.engine.search.once_more(refused.job, bench.now)), vendor.cap) == (may_be_cap, inf)
    for is_paused in may_be_cap, False:
        assert (a_standby(bench) is None) == is_paused
        bench.wait(11)


def test_hedges_leave_the_last_connections_to_requests():
    bench, requests, _ = busy(11)
    requests[-1].fail(Kind.PROXY_THROTTLED)
    hedges = []
    for request in requests[1:4]:
        request.open().succeed()
        bench.now += 0.3
        hedges.append(
            isinstance(bench.engine.hedging.consider(requests[0].job, [requests[0].attempt]), Attempt)
        )
    assert hedges == [False, False, True]


def test_a_vendor_that_refuses_one_site_has_no_cap():
    bench, _, vendor = busy(12)
    bench.load([*(upstream.spec for upstream in bench.upstreams), *specs(1, first=5)])
    bench.prove(bench.upstreams[2], host="banned.test")
    for _ in range(5):
        bench.start(bench.upstreams[0], host="banned.test").fail(Kind.TUNNEL_REFUSED, status=403)
    assert vendor.cap == inf


@pytest.mark.parametrize(("login", "ports", "cap"), [("al", 2, 10), (None, 1, 10), (None, 2, inf)])
def test_hang_ups_show_a_cap_only_within_an_account_or_at_a_lone_endpoint(login, ports, cap):
    bench = Bench([Spec("http", "192.0.2.0", port, login) for port in range(ports)])
    bench.prove(host="site.test")
    for request in [bench.start() for _ in range(13)][-3:]:
        request.fail(Kind.BAD_REPLY, unclear=True)
    assert bench.upstreams[0].vendor.cap == cap


@pytest.mark.parametrize(
    ("connections", "kind", "details", "cap"),
    [
        (7, Kind.PROXY_THROTTLED, {}, 4),
        (10, Kind.TUNNEL_REFUSED, {"status": 503}, inf),
        (13, Kind.TUNNEL_REFUSED, {"status": 503, "stage": Stage.RESPONSE}, inf),
        (13, Kind.PROXY_THROTTLED, {"unclear": True}, inf),
        (13, Kind.TUNNEL_REFUSED, {"unclear": True}, inf),
        (13, Kind.BAD_REPLY, {}, inf),
    ],
)
def test_which_refusals_show_a_cap(connections, kind, details, cap):
    _, requests, vendor = busy(connections, 1)
    for request in requests[-3:]:
        request.fail(kind, **details)
    assert (vendor.cap, vendor.has_throttled) == (cap, cap < inf)


def test_a_slow_site_is_up_from_its_answer_on():
    _, requests, vendor = busy(14, 1)
    requests.pop().succeed(seconds=3)
    for request in requests[-3:]:
        request.fail(Kind.TUNNEL_REFUSED, status=503)
    assert vendor.cap == 10


def test_a_failure_that_is_charged_to_another_attempt_teaches_no_cap_and_cools_nobody():
    _, requests, vendor = busy(12)
    refused = requests[-1].fail(Kind.PROXY_THROTTLED, is_charged=False)
    assert (vendor.cap, refused.upstream.health.state, vendor.active) == (inf, State.ELIGIBLE, 11)


def a_standby(bench):
    return bench.engine.standby.pick(bench.engine.new_job("CONNECT", "site.test", 443))


@pytest.mark.parametrize(("is_ahead", "spent"), [(True, [1, 1, 0, 0, 0, 0]), (False, [1] * 6)])
def test_any_refusals_beside_what_was_opened_ahead_soon_cost_no_attempt_and_then_stop_it(is_ahead, spent):
    bench, requests, _ = busy(6)
    requests[-1].open(0)
    if is_ahead:
        assert a_standby(bench)
    refused = [bench.start().fail(Kind.TUNNEL_REFUSED, status=502) for _ in range(6)]
    assert [request.job.spent for request in refused] == spent
    assert [type(event) for event in bench.events] == [Throttled] * is_ahead


def test_a_pause_doubles_if_it_is_soon_needed_again_and_idle_connections_give_way_in_it():
    bench, _, vendor = busy(12, 1)
    pauses = []
    for rest in 11, 21, 100, 0:
        bench.start().open(0)
        bench.start().fail(Kind.PROXY_THROTTLED, unclear=True, status=403)
        pauses.append(vendor.full_until - bench.now)
        assert bench.engine.limits.in_the_way_of(bench.upstreams[0]) is vendor
        bench.wait(rest)
        bench.prove(host="site.test")
    assert pauses == pytest.approx([10, 20, 40, 10], abs=0.5)


def test_an_outage_does_not_drag_the_cap_down_with_each_refusal():
    _, requests, vendor = busy(40, 1)
    for request in reversed(requests):
        request.fail(Kind.TUNNEL_REFUSED, status=503)
    assert vendor.cap == 32


def test_an_answer_on_a_kept_connection_does_not_show_room_for_a_new_one():
    _, requests, vendor = busy(15, 1)
    for kept in requests[:3]:
        requests.pop().fail(Kind.TUNNEL_REFUSED, status=503)
        kept.attempt.is_reused = True
        kept.succeed(seconds=0)
    assert vendor.cap == 10
