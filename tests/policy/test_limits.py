"""Connection limits, pacing and probe slots."""

import pytest

from gateway.policy.model.attempt import Role
from gateway.policy.model.failures import Kind
from gateway.policy.model.rules import Budget, SiteRule
from tests.policy.bench import Bench, specs


def test_a_connection_limit_is_divided_among_gateways_and_freed_by_any_end():
    bench = Bench(specs(1, max_connections=6))
    bench.env.gateways = 2
    requests = [bench.start() for _ in range(4)]
    assert [request.wait for request in requests] == [None, None, None, 1]
    requests[0].succeed()
    requests[1].fail(Kind.CLIENT_GONE).drop()
    requests[2].drop().drop()
    assert bench.upstreams[0].load.active == 0


def test_pacing_holds_for_each_upstream_on_its_site_alone():
    bench = Bench(specs(2), sites={"site.test": SiteRule(min_interval=3)})
    bench.env.gateways = 2
    assert [bench.start().drop(0).wait for _ in range(2)] == [None, None]
    bench.wait(1)
    assert [bench.start(host=host).wait for host in ("site.test", "other.test")] == [5, None]
    assert len(bench.engine.limits._on_site) == 2
    bench.wait(5)
    assert not bench.engine.limits._on_site
    assert bench.start().wait is None


def test_a_sites_connection_limit():
    bench = Bench(specs(1), sites={"site.test": SiteRule(max_connections=1)})
    request = bench.start()
    bench.wait(5)
    assert bench.start().wait == 1
    request.succeed()
    assert bench.start().wait is None


def test_only_an_upstream_in_doubt_has_a_probe_and_the_first_attempt_keeps_it():
    bench = Bench(specs(1))
    first, second = bench.start(), bench.start()
    second.drop()
    assert first.upstream.probe is first.attempt
    first.succeed()
    assert bench.start().upstream.probe is None


def test_an_unused_tunnel_gives_back_its_probe_and_an_open_one_does_not():
    bench = Bench(specs(1))
    request = bench.start().open()
    assert request.upstream.probe
    bench.engine.unused(request.job, request.attempt)
    assert request.upstream.probe is None


def test_a_blocked_upstream_has_no_probe_until_its_block_ends():
    bench = Bench(specs(1))
    bench.block(*bench.prove())
    assert bench.start().attempt.probes == ()


def test_credentials_are_filled_for_each_attempt():
    bench = Bench(
        [
            *specs(1),
            *specs(1, first=1, username="key"),
            *specs(1, first=2, username="al-{session}", password="pw"),
        ]
    )
    none, key, template = bench.upstreams
    assert [bench.start(u).attempt.credentials for u in (none, key)] == [None, ("key", "")]
    assert len({bench.start(template).attempt.credentials for _ in range(3)}) == 3
    bench.load([template.spec])
    attempts = [bench.start(user="session-a").attempt for _ in range(3)]
    assert {attempt.credentials for attempt in attempts} == {(f"al-{attempts[0].exit}", "pw")}


def test_a_stale_connection_costs_no_attempt():
    request = Bench(specs(1), budget=Budget(attempts=1)).start()
    assert request.fail(Kind.STALE_CONNECTION).next().job.spent == 1


def test_a_login_with_no_placeholder_is_sent_as_it_is():
    assert Bench(specs(1, username="al", password="pw")).start().attempt.credentials == ("al", "pw")


def test_an_attempt_gives_back_a_probe_only_once():
    bench = Bench(specs(1))
    first = bench.start().drop()
    second = bench.start()
    first.finish()
    assert second.upstream.probe is second.attempt


@pytest.mark.parametrize(
    ("end", "explored"),
    [
        (lambda request: request.succeed(), 20),
        (lambda request: request.fail(Kind.CLIENT_GONE), 20),
        (lambda request: request.fail(), 10),
    ],
)
def test_only_failures_use_up_the_budget_for_exploration(end, explored):
    bench = Bench(specs(60))
    bench.prove(bench.upstreams[0])
    count = 0
    for upstream in bench.upstreams[40:]:
        if (request := bench.start()).attempt.role is Role.EXPLORATION:
            count += 1
            end(request).finish()
        bench.start(upstream).succeed()
    assert count == explored


def test_pacing_ends_with_its_rule():
    bench = Bench(specs(1), sites={"site.test": SiteRule(min_interval=600)})
    bench.serve()
    bench.load(specs(1), sites={})
    assert bench.start().wait is None


def test_a_learned_pace_holds_requests_and_not_tunnels():
    bench = Bench(specs(2))
    bench.engine.set_disabled(bench.upstreams[1], True)
    bench.pace(2)
    bench.start()
    assert [bench.start(url=url).wait for url in (1, 1, 0)] == [None, 2, None]


@pytest.mark.parametrize("learned", [True, False])
def test_a_gap_runs_from_when_the_request_was_sent(learned):
    bench = Bench(specs(2), sites={"site.test": SiteRule(min_interval=0 if learned else 2)})
    bench.engine.set_disabled(bench.upstreams[1], True)
    bench.pace(2 if learned else 0)
    request = bench.start(url=1).open(1)
    bench.engine.limits.sent(request.job, request.attempt, bench.now)
    assert bench.start(url=1).wait == 2


def test_a_request_that_has_been_sent_waits_for_its_response_and_is_not_sent_again():
    bench = Bench(specs(2))
    request = bench.start(method="POST").open(3)
    bench.load(specs(2), other_sites=SiteRule(min_interval=1))
    bench.engine.limits.sent(request.job, request.attempt, bench.now)
    assert request.due == 20
    assert "not sent again" in str(request.fail(Kind.RESPONSE_TIMEOUT).refusal())


@pytest.mark.parametrize(
    ("options", "size", "request_", "has_exit"),
    [
        ({"rotating": True}, 2, {}, True),
        ({"username": "al-{session}"}, 2, {}, True),
        ({}, 1, {}, True),
        ({}, 2, {}, False),
        ({}, 1, {"method": "GET"}, False),
        ({}, 1, {"server_name": None}, False),
        ({}, 1, {"host": "rotating.test"}, False),
    ],
)
def test_a_post_that_may_log_in_through_an_endpoint_has_an_exit_of_its_own(options, size, request_, has_exit):
    bench = Bench(specs(size, **options), sites={"rotating.test": SiteRule(rotate="request")})
    request = bench.start(**{"method": "POST", "server_name": "site.test"} | request_)
    assert bool(request.attempt.exit) == has_exit


@pytest.mark.parametrize("user", ["session-a", "lease-x"])
def test_a_post_keeps_the_exit_of_its_session_or_lease(user):
    bench = Bench(specs(2, rotating=True))
    bench.lease(bench.upstreams[0])
    assert len({bench.start(user=user, method="POST", server_name="a").attempt.exit for _ in range(2)}) == 1


def test_an_unused_tunnel_gives_back_its_place_in_the_budget_for_exploration_only_once():
    bench = Bench(specs(30))
    bench.prove(bench.upstreams[0])
    request = bench.start().open()
    for _ in range(9):
        bench.start()
    for _ in range(3):
        bench.engine.unused(request.job, request.attempt)
    assert [bench.start().attempt.role for _ in range(2)] == [Role.EXPLORATION, Role.ORDINARY]


def test_a_plain_post_starts_no_login():
    assert not Bench(specs(1)).job(method="POST").may_log_in


def test_a_sites_limit_does_not_hold_up_the_first_job_through_an_upstream_with_its_own():
    bench = Bench(specs(1, max_connections=5), sites={"site.test": SiteRule(max_connections=1)})
    assert [bench.start().wait for _ in range(2)] == [None, 1]


def test_a_checks_attempt_is_counted_and_one_that_is_opened_ahead_is_not():
    bench = Bench(specs(1))
    limits, job = bench.engine.limits, bench.engine.own_job("site.test", 80, 5)
    for role in Role.STANDBY, Role.ORDINARY:
        limits.begin(job, bench.upstreams[0], role)
    assert limits.attempts == 1


def test_the_load_on_a_host_of_several_upstreams_with_no_login_is_not_noted():
    assert [Bench(specs(size)).start().attempt.vendor_load for size in (1, 2)] == [1, 0]


def test_a_vendors_cap_is_in_the_way_only_once_its_connections_exceed_it():
    bench = Bench(specs(1))
    upstream, in_the_way_of = bench.start().upstream, bench.engine.limits.in_the_way_of
    upstream.vendor.cap, upstream.vendor.idle = 2, 1
    assert in_the_way_of(upstream) is None
    upstream.vendor.idle = 2
    assert in_the_way_of(upstream) is upstream.vendor
