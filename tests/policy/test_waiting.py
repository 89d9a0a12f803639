"""Which jobs wait in one line, which connections are in their way, and when a client has left."""

from types import SimpleNamespace

import pytest

from gateway.policy.model.failures import Kind
from gateway.policy.model.rules import SiteRule
from tests.policy.bench import Bench, specs


def needs(bench, **request):
    return bench.engine.waiting.needs(bench.job(**request))


def learn_cap(bench, upstream):
    """Returns the four requests that fill it."""
    bench.prove()
    *requests, refused = [bench.start(upstream) for _ in range(5)]
    refused.fail(Kind.PROXY_THROTTLED)
    return requests


@pytest.mark.parametrize("reason", [None, "rule", "pace", "block"])
def test_a_site_has_a_line_of_its_own_only_if_it_holds_jobs_up_itself(reason):
    bench = Bench(specs(2), sites={"site.test": SiteRule(min_interval=1 if reason == "rule" else 0)})
    if reason == "pace":
        bench.pace(1)
    elif reason == "block":
        bench.block(bench.upstreams[0])
    assert (needs(bench, url=1) == needs(bench, url=1, host="other.test")) == (reason is None)


def test_sessions_and_leases_wait_for_their_own_upstream():
    bench = Bench(specs(2))
    bench.lease(bench.upstreams[0])
    bench.pin("a", bench.upstreams[1])
    users = "lease-x", "session-a", "session-new", ""
    assert [needs(bench, user=user)[0] for user in users] == [*bench.upstreams, None, None]


def test_at_a_cap_they_wait_for_any_of_the_vendors_connections_unless_the_site_is_paced():
    bench = Bench(specs(2, username="al"), sites={"paced.test": SiteRule(min_interval=1)})
    pin, other = bench.upstreams
    bench.pin("a", pin)
    learn_cap(bench, other)
    assert [needs(bench, user="session-a", host=host)[0] for host in ("a.test", "paced.test")] == [
        pin.vendor,
        pin,
    ]


def test_a_retry_holds_up_nobody_and_nor_does_a_session_that_is_failing():
    bench = Bench(specs(2))
    assert bench.engine.waiting.needs(bench.start().fail().job) != needs(bench)
    bench.serve(user="session-a")
    assert needs(bench, user="session-a") == needs(bench, user="session-a")
    bench.start(user="session-a").fail()
    assert needs(bench, user="session-a") != needs(bench, user="session-a")


@pytest.mark.parametrize(
    ("options", "gap", "url", "apart"),
    [
        ({"rotating": True}, 1, 1, True),
        ({"rotating": True, "max_connections": 9}, 1, 1, True),
        ({"rotating": True}, 0, 1, False),
        ({"rotating": True}, 1, 0, False),
        ({}, 1, 1, False),
    ],
)
def test_on_an_endpoint_each_session_waits_for_its_own_turn_at_a_paced_site(options, gap, url, apart):
    bench = Bench(specs(2, **options))
    pin, leased = bench.upstreams
    bench.lease(leased)
    bench.pace(gap)
    for name in "ab":
        bench.pin(name, pin)
    first, second, lease = (
        needs(bench, user=user, url=url) for user in ("session-a", "session-b", "lease-x")
    )
    assert (first != second, lease[0] is None) == (apart, False)
    # Only a connection that is freed under a limit can end its wait early.
    assert (first[0] is pin) == (pin.is_limited or not apart)


def is_in_the_way(idle, **request):
    return idle.engine.waiting.is_in_the_way(idle.bench.job(**request), idle.job, idle.upstream)


def test_an_unused_tunnel_gives_way_to_a_job_that_could_use_its_upstream_once_that_is_full():
    bench = Bench([*specs(1, max_connections=2), *specs(1, first=1, pool="dc")])
    full, other = bench.upstreams
    bench.pin("a", full)
    bench.pin("b", other)
    idle = bench.start(full, host="idle.test")
    assert not is_in_the_way(idle)
    bench.start(full)
    users = "", "session-a", "session-b", "pool-dc"
    assert [is_in_the_way(idle, user=user) for user in users] == [True, True, False, False]
    bench.engine.set_disabled(full, True)
    assert not is_in_the_way(idle)


def test_under_a_sites_limit_only_a_tunnel_to_that_site_gives_way():
    bench = Bench(specs(1), sites={"site.test": SiteRule(max_connections=1)})
    assert [is_in_the_way(idle) for idle in (bench.start(), bench.start(host="other.test"))] == [True, False]


def test_under_a_cap_a_tunnel_through_any_of_the_vendors_endpoints_gives_way():
    bench = Bench([*specs(2, username="al", max_connections=1), *specs(1, first=2)])
    pin, other, unrelated = bench.upstreams
    bench.pin("a", pin)
    bench.pin("b", unrelated)
    idle = bench.start(other)
    assert not is_in_the_way(idle, user="session-a")
    idle.drop()
    bench.load([*specs(2, username="al"), *specs(1, first=2)])
    idle, *_ = learn_cap(bench, other)
    assert [is_in_the_way(idle, user=f"session-{name}", host="a.test") for name in "ab"] == [True, False]


def test_kept_connections_give_way_to_the_limit_that_they_would_break():
    bench = Bench([*specs(1, username="al", max_connections=9), *specs(1, first=1, username="al")])
    limited, other = bench.upstreams
    in_the_way_of = bench.engine.limits.in_the_way_of
    limited.load.idle = 9
    assert in_the_way_of(limited) is in_the_way_of(other) is None
    request = bench.start(limited)
    assert in_the_way_of(limited) is limited.load
    request.drop()
    learn_cap(bench, other)
    other.vendor.idle = 1
    assert in_the_way_of(other) is other.vendor


def test_no_connection_is_kept_at_a_vendor_that_throttles_until_its_cap_is_known():
    bench = Bench(specs(1, username="al"))
    [upstream] = bench.upstreams
    assert upstream.may_keep_idle
    bench.start().fail(Kind.PROXY_THROTTLED)
    assert not upstream.may_keep_idle
    learn_cap(bench, upstream)
    assert upstream.may_keep_idle


@pytest.mark.parametrize(
    ("eof", "queued", "age", "wanted"),
    [(False, True, 2, True), (True, False, 0, True), (True, True, 0, False), (True, False, 2, False)],
)
def test_a_close_is_taken_for_a_half_close_until_the_job_has_queued_or_is_a_second_old(
    eof, queued, age, wanted
):
    bench = Bench(specs(1))
    job = bench.job(client=SimpleNamespace(eof=eof))
    if queued:
        job.queued = True
    assert job.is_abandoned(bench.now + age) != wanted
    job.half_closed = True
    assert not job.is_abandoned(bench.now + age)


def test_a_session_on_an_endpoint_sits_out_the_wait_that_it_was_asked_for_and_holds_up_nobody():
    bench = Bench(specs(1, rotating=True))
    request = {"user": "session-a", "url": 1}
    bench.start(**request).succeed()
    bench.start(**request).succeed(429, retry_after=30)
    assert bench.refusal(**request).retry_after == pytest.approx(30)
    bench.wait(20)
    held = bench.start(**request)
    assert (held.wait, bench.start(user="session-b").wait) == (10, None)
    assert bench.engine.waiting.needs(held.job) != needs(bench, **request)
