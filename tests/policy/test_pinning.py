"""When a session moves."""

from collections import Counter
from dataclasses import replace

import pytest

from gateway.policy.model.events import SessionChanged
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.job import Claim
from gateway.policy.model.options import EVERYTHING
from gateway.policy.model.rules import SiteRule
from gateway.policy.model.session import Pin
from gateway.policy.model.upstream import Standing
from tests.policy.bench import Bench, specs


def settled(size=3, user="session-a", listed=None, **options):
    bench = Bench(listed or specs(size, **options))
    bench.prove()
    return bench, bench.serve(user=user)


def pinned(bench, name="a"):
    return bench.engine.pool.upstreams.get(bench.engine.sessions.by_name[name].pin.upstream)


def fail_twice(bench, kind=Kind.CONNECT_REFUSED, user="session-a", **request):
    return bench.start(user=user, **request).fail(kind).retry().fail(kind)


def test_new_sessions_get_upstreams_of_their_own_and_keep_them():
    bench = Bench(specs(4))
    first = [bench.start(user=f"session-{n}").upstream for n in range(8)]
    assert set(Counter(first).values()) == {2}
    assert [bench.serve(user=f"session-{n}") for n in range(8)] == first


def test_a_new_session_takes_the_least_shared_upstream_unless_that_is_in_doubt():
    bench = Bench(specs(4))
    crowded, shared, poor, probed = bench.prove()
    for n, upstream in enumerate([crowded, crowded, shared]):
        bench.pin(n, upstream)
    bench.start(poor).fail(Kind.BODY_CUT)
    bench.start(probed).send().fail(Kind.PROXY_THROTTLED)
    probed.score.error_rate = 0
    bench.wait(10)
    assert bench.start(user="session-a").upstream is shared


def test_after_a_failure_a_new_session_moves_at_once_and_prefers_a_proven_upstream():
    bench = Bench(specs(3))
    first, _, proven = bench.upstreams
    bench.prove(proven)
    bench.serve(user="session-other")
    request = bench.start(user="session-a")
    assert (request.upstream, request.fail(Kind.TUNNEL_REFUSED).next().upstream) == (first, proven)


def test_first_requests_that_may_yet_answer_hold_the_pin():
    bench = Bench(specs(3))
    first, second = bench.start(user="session-a"), bench.start(user="session-a")
    assert (first.upstream, first.fail().next().wait) == (second.upstream, 0.1)
    bench.wait(2)
    assert first.next().wait == 0.1
    second.open()
    bench.wait(1.1)
    assert first.next().upstream is not second.upstream


def test_one_failure_is_retried_on_the_pin_after_half_a_second():
    bench, pin = settled()
    request = bench.start(user="session-a").fail()
    assert (request.next().wait, request.retry().upstream) == (0.5, pin)
    request.succeed()
    assert bench.start(user="session-a").fail().retry().upstream is pin


def test_failures_at_the_same_time_count_once():
    bench, pin = settled()
    requests = [bench.start(user="session-a") for _ in range(3)]
    assert {request.fail().retry().upstream for request in requests} == {pin}


def test_after_two_failures_it_moves_but_only_if_another_reaches_the_site():
    bench, pin = settled(5)
    request = fail_twice(bench).retry()
    tried = request.upstream
    assert (tried is not pin, pinned(bench), request.job.session.accepts(request.attempt)) == (
        True,
        pin,
        True,
    )
    other = bench.start(user="session-a").fail().retry()
    assert (other.upstream, other.attempt.exit) == (tried, request.attempt.exit)
    request.fail(Kind.TUNNEL_REFUSED).retry().succeed()
    assert pinned(bench) is request.upstream is not tried
    assert (request.job.session.first_site, request.job.session.accepts(other.attempt)) == (
        "site.test",
        False,
    )
    other.succeed()
    assert pinned(bench) is request.upstream


@pytest.mark.parametrize("obstacle", ["disabled", "blocked", "unlisted"])
def test_a_candidate_that_cannot_be_used_is_replaced(obstacle):
    bench, pin = settled()
    candidate = fail_twice(bench).retry().upstream
    if obstacle == "unlisted":
        bench.load([upstream.spec for upstream in bench.upstreams if upstream is not candidate])
    else:
        bench.block(candidate) if obstacle == "blocked" else bench.engine.set_disabled(candidate, True)
    assert bench.start(user="session-a").fail().retry().upstream not in (pin, candidate)


def test_a_block_from_the_candidate_moves_nothing():
    bench, pin = settled()
    fail_twice(bench).retry().succeed(429)
    assert pinned(bench) is pin


def test_a_session_waits_for_a_busy_upstream():
    bench, pin = settled(2, max_connections=1)
    other = next(upstream for upstream in bench.upstreams if upstream is not pin)
    bench.start(other)
    assert fail_twice(bench).next().wait == 1
    assert bench.start(user="session-b").wait == 1
    bench.start(pin)
    assert bench.start(user="session-a").wait == 1


def test_a_rotating_endpoint_moves_to_another_exit_unless_it_is_itself_at_fault():
    bench, pin = settled(rotating=True)
    old = bench.engine.sessions.by_name["a"].pin
    request = fail_twice(bench, Kind.TUNNEL_SILENT).retry()
    other = bench.start(user="session-a").fail(Kind.TUNNEL_SILENT).retry()
    assert (request.upstream, other.attempt.exit) == (pin, request.attempt.exit)
    exit = request.fail(Kind.TUNNEL_SILENT).retry().succeed().attempt.exit
    assert request.job.session.pin == (pin.id, exit)
    assert exit not in (old.exit, other.attempt.exit)
    assert fail_twice(bench).retry().upstream is not pin


@pytest.mark.parametrize(
    ("reached", "kind", "failures"),
    [
        (True, Kind.TUNNEL_SILENT, 2),
        (False, Kind.TUNNEL_SILENT, 6),
        (True, Kind.TUNNEL_REFUSED, 6),
        (False, Kind.TUNNEL_REFUSED, None),
        (False, Kind.CONNECT_REFUSED, 2),
    ],
)
def test_a_third_partys_site_is_slow_to_move_a_session(reached, kind, failures):
    bench, pin = settled()
    if reached:
        bench.serve(user="session-a", host="third.test")
    for count in 2, 4, 6, 8:
        bench.wait(1)
        request = fail_twice(bench, kind, host="third.test")
        if count == failures:
            assert request.retry().upstream is not pin
            break
        assert str(request.refusal()) == "the session's upstream failed twice"


def test_refusals_by_the_first_site_move_a_session():
    bench, pin = settled()
    assert fail_twice(bench, Kind.TUNNEL_REFUSED).retry().upstream is not pin


@pytest.mark.parametrize(("kind", "moves"), [(Kind.TUNNEL_SILENT, False), (Kind.CONNECT_REFUSED, True)])
def test_an_upstream_that_has_just_worked_keeps_its_session_unless_it_is_at_fault(kind, moves):
    bench, pin = settled()
    bench.serve(user="session-a", host="third.test")
    request = bench.start(user="session-a", host="third.test").fail(kind).retry()
    bench.prove(pin)
    request.fail(kind)
    assert request.retry().upstream is not pin if moves else request.refusal().status == 502


def test_a_cooling_upstream_loses_its_session_on_any_site():
    bench, pin = settled()
    bench.start(pin).fail()
    assert fail_twice(bench, Kind.TUNNEL_REFUSED, host="third.test").retry().upstream is not pin


def test_a_throttle_or_a_departed_client_never_moves_a_session():
    bench, pin = settled()
    request = fail_twice(bench, Kind.PROXY_THROTTLED)
    bench.wait(0.5)
    assert (0.3 < request.next().wait <= 0.5, request.retry().succeed().upstream) == (True, pin)
    assert fail_twice(bench, Kind.CLIENT_GONE).refusal().status == 502


def pause(bench, pin, kind=Kind.PROXY_AUTH):
    for upstream in bench.upstreams[:3]:
        bench.start(upstream).fail(kind)


LOSSES = {
    "is disabled": lambda bench, pin: bench.engine.set_disabled(pin, True),
    "is leased": lambda bench, pin: bench.lease(pin),
    "is no longer listed": lambda bench, pin: bench.load([u.spec for u in bench.upstreams if u is not pin]),
    "has its account paused (proxy_auth)": pause,
}


def with_account(user):
    return settled(user=user, listed=[*specs(3, username="al", password="pw"), *specs(1, first=3, tier=2)])


@pytest.mark.parametrize("why", LOSSES)
def test_a_lost_upstream_moves_a_session_and_fails_a_strict_one(why):
    bench, pin = with_account("session-a")
    LOSSES[why](bench, pin)
    request = bench.start(user="session-a")
    assert (request.upstream is pin, request.job.session.first_site) == (False, None)
    bench, pin = with_account("session-a,strict")
    LOSSES[why](bench, pin)
    assert (
        str(bench.refusal(user="session-a,strict")) == f"a strict session cannot move, and its upstream {why}"
    )


def test_a_session_stays_in_an_account_that_is_throttled_or_is_probing_its_endpoint():
    bench, pin = with_account("session-a")
    pause(bench, pin, Kind.PROXY_THROTTLED)
    assert bench.start(user="session-a").retry().upstream is pin
    bench, pin = with_account("session-a")
    pause(bench, pin)
    bench.engine.set_disabled(pin, False)
    assert bench.start(user="session-a").upstream is pin


def test_a_strict_session_may_move_until_it_is_settled_and_never_after():
    bench = Bench(specs(3))
    request = bench.start(user="session-a,strict")
    first = request.upstream
    bench.block(first)
    assert bench.start(user="session-a,strict").drop().upstream is first
    assert request.fail().next().succeed().upstream is not first
    assert fail_twice(bench, user="session-a,strict").refusal().status == 502


def test_a_block_fails_only_the_strict_session_that_reported_it():
    bench, pin = settled(1, user="session-a,strict")
    bench.serve(user="session-b")
    bench.engine.blocks.add("site.test", pin.id, Failure(Kind.TUNNEL_REFUSED, Stage.HANDSHAKE, ""), bench.now)
    assert bench.start(user="session-a,strict").upstream is pin
    bench.block(pin)
    assert bench.start(user="session-a,strict").upstream is pin
    bench.engine.reports.by_session("a", "site.test", None)
    assert "is blocked by site.test" in str(bench.refusal(user="session-a,strict"))
    assert bench.start(user="session-b").job.session.first_site == "site.test"
    bench.wait(300)
    assert bench.start(user="session-a,strict").succeed().upstream is pin
    bench.block(pin)
    assert bench.start(user="session-a,strict").upstream is pin


def test_a_session_that_was_ended_goes_round_the_upstreams_and_does_not_move_for_anothers_block():
    bench, first = settled()
    visited = [first]
    for _ in range(3):
        bench.engine.sessions.end("a")
        visited.append(bench.serve(user="session-a"))
    assert (len(set(visited)), visited[3]) == (3, first)
    bench.block(first)
    assert bench.serve(user="session-a") is first


def test_a_side_session_moves_when_its_upstream_leaves_its_pool():
    listed = [*specs(1), *specs(2, first=1, pool="dc")]
    bench, _ = settled(listed=listed)
    side = bench.serve(user="session-a,pool-dc")
    bench.load([replace(spec, pool="default") if spec == side.spec else spec for spec in listed])
    assert bench.serve(user="session-a,pool-dc").spec.pool == "dc"


def test_a_session_finds_a_free_upstream_past_its_window():
    bench = Bench(specs(100, max_connections=1), strategy="round_robin")
    for upstream in bench.upstreams[:99]:
        bench.start(upstream)
    assert bench.start(user="session-a").upstream is bench.upstreams[99]


def test_between_gateways_a_new_pin_is_claimed_before_it_is_used():
    bench, _ = settled()
    bench.env.shared = True
    assert bench.start(user="session-a").attempt
    request = bench.start(user="session-b")
    session = request.job.session
    assert request.picked == request.next().picked == Claim(session)
    bench.engine.sessions.restore(replace(session))
    assert request.next().upstream is pinned(bench, "b")
    assert request.fail().next().picked == request.next().picked == Claim(session)


def test_a_late_result_through_a_former_pin_changes_nothing():
    bench = Bench(specs(3))
    early = [bench.start(user="session-a") for _ in range(2)]
    session = early[0].job.session
    bench.engine.sessions.end("a")
    bench.start(user="session-a").fail(Kind.TUNNEL_SILENT)
    bench.wait(1)
    early[0].answer()
    early[1].fail()
    assert (session.first_site, session.failover.strikes) == (None, 1)


def test_a_late_failure_through_a_former_pin_does_not_move_the_new_one():
    bench = Bench(specs(3))
    early = bench.start(user="session-a")
    bench.engine.sessions.end("a")
    pin = bench.start(user="session-a").drop().upstream
    early.fail()
    assert bench.start(user="session-a").upstream is pin


def test_first_requests_agree_on_an_upstream_even_if_the_session_has_reported_them_all():
    bench, _ = settled(2)
    for _ in range(2):
        bench.engine.reports.by_session("a", "site.test", None)
        first = bench.start(user="session-a")
    assert Pin.of(bench.start(user="session-a").attempt) == Pin.of(first.attempt)


def test_a_stale_connection_or_an_attempt_that_was_dropped_is_no_failure_of_the_pin():
    bench, pin = settled()
    request = bench.start(user="session-a").fail(Kind.STALE_CONNECTION).next().drop().next()
    assert (request.wait, request.fail().retry().upstream) == (None, pin)


def test_a_session_leaves_an_upstream_that_is_distrusted_everywhere():
    bench, pin = settled()
    bench.start(pin, host="other.test").fail(Kind.WRONG_ANSWER)
    assert bench.start(user="session-a").upstream is not pin


def test_a_failure_just_after_a_success_counts():
    bench, _ = settled()
    bench.start(user="session-a").fail(Kind.TUNNEL_SILENT)
    bench.serve(user="session-a")
    assert bench.start(user="session-a").fail(Kind.TUNNEL_SILENT).job.session.failover.strikes == 1


def test_a_retry_follows_a_session_that_another_job_has_moved():
    bench = Bench(specs(3))
    requests = [bench.start(user="session-a") for _ in range(2)]
    for request in requests:
        request.fail(Kind.TUNNEL_SILENT)
    assert requests[0].next().upstream is requests[1].next().upstream


def test_an_error_status_settles_a_session():
    bench = Bench(specs(1))
    assert bench.start(user="session-a").succeed(404).job.session.first_site == "site.test"


def test_a_session_avoids_what_it_left_even_if_the_rest_is_shared():
    bench, first = settled(2)
    second = bench.serve(user="session-b")
    for expected in second, first, second:
        bench.engine.sessions.end("a")
        assert bench.serve(user="session-a") is expected
    assert bench.engine.sessions.by_name["a"].avoid == (second.id, first.id)


def test_a_new_session_stops_looking_at_the_first_upstream_that_is_as_good_as_any():
    bench = Bench(specs(4), strategy="round_robin")
    ring = bench.engine.indexes.view(EVERYTHING).tiers[0].rings[Standing.READY]
    bench.start(user="session-first")
    assert ring.cursor == 1
    for n in range(35):
        bench.start(user=f"session-{n}")
    ring.cursor = 0
    bench.start(user="session-last")
    assert ring.cursor == 1


def test_a_session_in_a_paused_account_is_not_lost_while_its_endpoint_is_the_probe():
    bench, pin = with_account("session-a,strict")
    pause(bench, pin)
    bench.engine.set_disabled(pin, False)
    assert bench.start(user="session-a,strict").upstream is pin


def test_a_session_is_told_each_wait_afresh():
    bench = Bench(specs(1), sites={"site.test": SiteRule(min_interval=1)})
    bench.serve(user="session-a")
    request = bench.start(user="session-a")
    bench.wait(request.wait)
    bench.start()
    assert request.next().wait == 1


@pytest.mark.parametrize(("sessions", "site_is_down"), [(3, False), (20, True)])
def test_several_broken_upstreams_are_not_an_outage_of_the_site(sessions, site_is_down):
    bench = Bench(specs(40))
    bench.prove()
    users = [f"session-{n}" for n in range(sessions)]
    pins = [bench.serve(user=user) for user in users]
    requests = [fail_twice(bench, Kind.TUNNEL_REFUSED, user) for user in users]
    if site_is_down:
        requests.pop().retry().fail(Kind.TUNNEL_REFUSED)
        assert requests.pop().refusal().status == 502
        bench.serve(user="session-new")
        requests = [bench.start(user=user) for user in users]
    for request in requests:
        (request if site_is_down else request.retry()).succeed()
    assert [pinned(bench, str(n)) is pin for n, pin in enumerate(pins)] == [site_is_down] * sessions


def test_sessions_on_broken_upstreams_do_not_try_each_others():
    bench = Bench(specs(3))
    _, broken, shared = bench.prove()
    for name, upstream in zip("abcd", [*bench.upstreams, shared], strict=True):
        bench.pin(name, upstream)
        bench.serve(user=f"session-{name}")
    bench.start(broken).fail(Kind.TUNNEL_REFUSED)
    assert fail_twice(bench, Kind.TUNNEL_REFUSED).retry().upstream is shared


def report_all(size):
    bench = Bench(specs(size))
    for _ in bench.prove():
        bench.start(user="session-a").transfer()
        bench.wait(1)
        bench.engine.reports.by_session("a", "site.test", None)
    return bench


def test_a_session_does_not_leave_one_blocked_upstream_for_another():
    bench = report_all(3)
    pin = bench.serve(user="session-a", host="other.test")
    bench.events.clear()
    assert {bench.start(user="session-a").transfer().upstream for _ in range(9)} == {pin}
    assert not bench.take(SessionChanged)


def test_a_session_leaves_an_upstream_that_it_reported_once_another_is_free():
    bench = report_all(2)
    pin = bench.serve(user="session-a", host="other.test")
    bench.block(pin, "other.test")
    bench.load(specs(3))
    assert bench.serve(user="session-a", host="other.test") is pin
    assert bench.serve(user="session-a") is bench.upstreams[2]


def test_first_requests_agree_on_a_reported_upstream_though_another_is_freed_between_them():
    bench = report_all(2)
    first = bench.start(user="session-a")
    bench.load(specs(3))
    assert bench.start(user="session-a").upstream is first.upstream


def test_a_strict_sessions_report_is_not_about_a_later_cooldown_of_another_kind():
    bench, pin = settled(1, user="session-a,strict")
    bench.engine.reports.by_session("a", "site.test", None)
    bench.wait(300)
    bench.engine.blocks.add("site.test", pin.id, Failure(Kind.TUNNEL_REFUSED, Stage.HANDSHAKE, ""), bench.now)
    assert bench.start(user="session-a,strict").upstream is pin
