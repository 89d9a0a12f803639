"""Who is charged for a failure."""

from math import inf
from types import SimpleNamespace

import pytest

from gateway.policy.model.breaker import HEALTHY, Health, State
from gateway.policy.model.events import CloseTunnels, Transition
from gateway.policy.model.failures import REPORTED, Failure, Kind, Stage
from gateway.policy.model.upstream import Snapshot, Standing
from tests.policy.bench import Bench, specs


def witnessed(bench, upstream, witness, kind=Kind.TUNNEL_REFUSED, host="site.test", **details):
    """The upstream fails, and then the witness serves the same job."""
    return bench.start(upstream, host=host).fail(kind, **details).next(witness).succeed()


@pytest.fixture
def bench():
    bench = Bench(specs(3))
    bench.prove()
    return bench


def test_an_upstreams_own_failure_cools_it_at_once(bench):
    first, *_ = bench.upstreams
    bench.start(first).fail(Kind.BAD_REPLY)
    assert (first.health.state, first.score.failures) == (State.COOLING, 1)
    [event] = bench.take(Transition)
    assert (event.upstream, event.old.state, event.new.reason) == (first.id, State.ELIGIBLE, "bad_reply")


@pytest.mark.parametrize("kind", [Kind.CLIENT_GONE, Kind.DEADLINE, Kind.LOCAL_RESOURCE])
def test_some_failures_cost_nobody(bench, kind):
    first, second, _ = bench.upstreams
    witnessed(bench, first, second, kind)
    assert (first.score.failures, first.score.error_rate, bench.block_on(first)) == (0, 0, HEALTHY)


def test_a_witnessed_failure_cools_on_its_site_and_three_in_a_row_cool_everywhere(bench):
    first, second, _ = bench.upstreams
    for host, state in ("a.test", State.ELIGIBLE), ("b.test", State.ELIGIBLE), ("c.test", State.COOLING):
        witnessed(bench, first, second, host=host)
        assert (bench.block_on(first, host).state, first.health.state) == (State.COOLING, state)
    assert first.score.failures == 3


def test_a_success_between_starts_the_count_again(bench):
    first, second, _ = bench.upstreams
    for n in range(4):
        witnessed(bench, first, second, host=f"{n}.test")
        bench.prove(first)
    assert first.health.state is State.ELIGIBLE


def test_failures_on_one_cooling_site_count_once(bench):
    first, second, _ = bench.upstreams
    for _ in range(4):
        witnessed(bench, first, second)
    assert first.health.state is State.ELIGIBLE


def test_failures_that_began_before_a_success_do_not_count(bench):
    first, second, _ = bench.upstreams
    requests = [bench.start(first, host=f"{n}.test") for n in range(3)]
    bench.prove(first)
    for request in requests:
        request.fail(Kind.TUNNEL_REFUSED).next(second).succeed()
    assert first.health.state is State.ELIGIBLE


def test_one_witnessed_failure_of_a_probe_cools_again(bench):
    first, second, _ = bench.upstreams
    bench.start(first).fail()
    bench.wait(10)
    request = bench.start(first).fail(Kind.TUNNEL_REFUSED)
    assert first.probe is request.attempt
    request.next(second).succeed()
    assert (first.health.state, first.health.level, first.probe) == (State.COOLING, 2, None)


def test_a_recovered_upstream_starts_with_a_clean_score(bench):
    first, *_ = bench.upstreams
    bench.start(first).fail()
    assert first.score.error_rate > 0
    bench.wait(10)
    bench.prove(first)
    assert (first.health.state, first.score.error_rate) == (State.ELIGIBLE, 0)


def test_a_rotating_endpoint_is_not_cooled_for_its_exit():
    bench = Bench(specs(2, rotating=True))
    first, second = bench.prove()
    witnessed(bench, first, second)
    bench.start(first).succeed(429)
    assert (first.score.failures, bench.block_on(first)) == (1, HEALTHY)


def test_with_no_witness_one_that_fails_alone_only_drops_in_rank(bench):
    first, second, _ = bench.upstreams
    for _ in range(2):
        bench.start(first).fail(Kind.TUNNEL_REFUSED).finish("failed")
    bench.start(second).fail(Kind.TUNNEL_REFUSED).finish("failed")
    assert [first.score.error_rate, second.score.error_rate, first.score.failures] == [0.3, 0, 0]


def test_an_unproven_upstream_drops_in_rank_before_any_witness():
    bench = Bench(specs(2))
    first, second = bench.upstreams
    request = bench.start(first).fail(Kind.TUNNEL_REFUSED)
    assert (first.score.error_rate, first.standing) == (0.3, Standing.NEW)
    request.next(second).succeed()
    assert first.standing is Standing.SUSPECT


@pytest.mark.parametrize(("began_later", "charged"), [(True, 1), (False, 0)])
def test_another_job_is_a_witness_if_it_began_meanwhile(bench, began_later, charged):
    first, second, _ = bench.upstreams
    earlier = bench.start(second)
    bench.wait(1)
    request = bench.start(first)
    (bench.start(second) if began_later else earlier).succeed()
    request.fail(Kind.TUNNEL_REFUSED).finish("failed")
    assert first.score.failures == charged


def leave(bench, upstream, url=1):
    """A request whose client has closed."""
    return bench.start(upstream, client=SimpleNamespace(eof=True), url=url).send()


def time_out(request, seconds=5):
    return request.fail(Kind.RESPONSE_TIMEOUT, seconds, timed_out=True).finish("gone").upstream.score


@pytest.mark.parametrize(("url", "eof", "charged"), [(1, True, 1), (2, True, 0), (2, False, 1)])
def test_once_its_client_has_left_only_the_same_page_is_a_witness_to_a_timeout(bench, url, eof, charged):
    first, second, _ = bench.upstreams
    request = leave(bench, first)
    request.job.client.eof = eof
    bench.start(second).page(url=url)
    score = time_out(request)
    assert (score.failures, score.error_rate > 0) == (charged, True)


@pytest.mark.parametrize(("between", "charged"), [([1], 1), ([], 0), ([0, 1], 0)])
def test_any_answer_between_two_such_timeouts_is_a_witness_to_the_second(bench, between, charged):
    time_out(leave(bench, bench.upstreams[0]))
    for number in between:
        bench.start(bench.upstreams[number]).succeed()
    assert time_out(leave(bench, bench.upstreams[0])).failures == charged


def test_such_timeouts_that_overlap_count_as_one_from_the_first(bench):
    first, second, _ = bench.upstreams
    requests = [leave(bench, first) for _ in range(2)]
    time_out(requests[0])
    later = leave(bench, first)
    bench.start(second).succeed()
    assert [time_out(request, 1).failures for request in (requests[1], later)] == [0, 1]


def test_a_retry_that_is_nearly_as_slow_clears_the_upstream_though_its_client_has_half_closed(bench):
    first, second, _ = bench.upstreams
    leave(bench, first).fail(Kind.RESPONSE_TIMEOUT, 5, timed_out=True).next(second).succeed(seconds=4)
    assert first.score.error_rate == 0


def test_an_upstream_is_no_witness_against_itself(bench):
    first, *_ = bench.upstreams
    witnessed(bench, first, first)
    assert first.score.failures == 0


@pytest.mark.parametrize(
    ("other_attempt", "charged"),
    [
        (lambda request: request.fail(Kind.TUNNEL_REFUSED), 0),
        (lambda request: request.fail(Kind.DEADLINE), 0),
        (lambda request: request.send().drop(), 0),
        (lambda request: request.drop(), 1),
        (lambda request: request.fail(Kind.CONNECT_REFUSED), 1),
    ],
)
def test_another_job_is_no_witness_when_this_one_fails_through_others_too(bench, other_attempt, charged):
    first, second, third = bench.upstreams
    request = other_attempt(bench.start(first).fail(Kind.TUNNEL_REFUSED).next(second))
    bench.start(third).succeed()
    request.finish("failed")
    assert first.score.failures == charged


@pytest.mark.parametrize(("timed_out", "took", "charged"), [(True, 3, 0), (True, 2, 1), (False, 3, 1)])
def test_one_that_is_nearly_as_slow_is_no_witness_to_a_timeout(bench, timed_out, took, charged):
    first, second, _ = bench.upstreams
    bench.start(first).fail(Kind.RESPONSE_TIMEOUT, 5, timed_out=timed_out).next(second).answer(seconds=took)
    assert first.score.failures == charged


def test_a_slow_handshake_counts_towards_how_slow_a_witness_was(bench):
    first, second, _ = bench.upstreams
    bench.start(first).fail(Kind.HANDSHAKE_TIMEOUT, 5, timed_out=True).next(second).open(3).answer()
    assert first.score.failures == 0


@pytest.mark.parametrize(("failing", "witness", "charged"), [(2, 1, 0), (2, 2, 1), (1, 2, 1)])
def test_one_that_failed_along_with_others_shows_only_that_the_site_is_back(bench, failing, witness, charged):
    requests = [bench.start(upstream).fail(Kind.TUNNEL_REFUSED) for upstream in bench.upstreams[:failing]]
    requests[0].next(bench.upstreams[witness]).succeed()
    assert bench.upstreams[0].score.failures == charged


def test_one_upstream_that_fails_and_then_works_shows_no_outage(bench):
    first, second, _ = bench.upstreams
    request = bench.start(second)
    bench.start(first).fail(Kind.TUNNEL_REFUSED).finish("failed")
    request.fail(Kind.CONNECT_REFUSED)
    bench.start(first).succeed()
    assert (request.job.site.recovered_at, request.job.site.failing) == (-inf, ())


@pytest.mark.parametrize(("proven", "status", "charged"), [(True, 404, 1), (True, 503, 0), (False, 404, 0)])
def test_an_error_is_a_witness_only_from_a_proven_upstream_and_below_500(proven, status, charged):
    bench = Bench(specs(2))
    first, second = bench.upstreams
    bench.prove(second if proven else first)
    bench.start(first).fail(Kind.TUNNEL_REFUSED).next(second).succeed(status)
    assert (first.score.failures, second.score.successes) == (charged, int(proven) + int(status == 404))


def test_the_first_answer_stays_the_jobs_witness(bench):
    first, second, third = bench.upstreams
    request = bench.start(first)
    slow = request.attempt
    request.next(second).answer().next(third).answer(seconds=4)
    request.attempt = slow
    request.fail(Kind.TUNNEL_SILENT, 1, timed_out=True)
    assert first.score.failures == 1


def test_cut_bodies_lower_the_rank_and_three_with_witnesses_cool(bench):
    first, second, _ = bench.upstreams
    for charged in range(3):
        request = bench.start(first).fail(Kind.BODY_CUT).next(second).answer()
        assert (first.score.error_rate > 0, first.score.failures) == (True, charged)
        assert (first.health.state, bench.block_on(first)) == (State.ELIGIBLE, HEALTHY)
        request.succeed()
    assert first.health.state is State.COOLING


def test_a_whole_body_forgives_cut_ones(bench):
    first, second, _ = bench.upstreams
    for _ in range(2):
        witnessed(bench, first, second, Kind.BODY_CUT)
    bench.prove(first)
    witnessed(bench, first, second, Kind.BODY_CUT)
    assert first.health.state is State.ELIGIBLE


@pytest.mark.parametrize(("whole", "charged"), [(True, 1), (False, 0)])
def test_only_a_whole_body_is_a_witness_to_a_cut_one(bench, whole, charged):
    first, second, _ = bench.upstreams
    request, other = bench.start(first).answer(), bench.start(second)
    other.succeed() if whole else other.answer()
    request.fail(Kind.BODY_CUT).finish("cut")
    assert first.score.failures == charged


def test_an_error_from_the_jobs_own_witness_shows_that_the_site_is_up(bench):
    first, second, third = bench.upstreams
    bench.start(first).fail(Kind.TUNNEL_REFUSED).next(second).fail(Kind.TUNNEL_REFUSED).next(third).answer(
        404
    )
    assert first.score.failures == second.score.failures == 1


@pytest.mark.parametrize(
    ("stage", "seconds", "error_rate"),
    [(Stage.RESPONSE, 2, 0.3), (Stage.RESPONSE, 0.5, 0), (Stage.BODY, 2, 0), (None, 2, 0)],
)
@pytest.mark.parametrize("as_failure", [False, True])
def test_a_client_that_gives_up_on_a_long_wait_lowers_the_rank(bench, stage, seconds, error_rate, as_failure):
    request = bench.start()
    if stage:
        request.send(stage)
    request.fail(Kind.CLIENT_GONE, seconds) if as_failure else request.drop(seconds)
    assert request.upstream.score.error_rate == error_rate


def test_a_deadline_or_a_long_answered_tunnel_does_not_lower_the_rank(bench):
    bench.start().send().fail(Kind.DEADLINE, 2)
    bench.start().send().answer().drop(2)
    assert [upstream.score.error_rate for upstream in bench.upstreams] == [0, 0, 0]


def test_an_answer_is_no_success_until_it_is_judged(bench):
    first, second, third = bench.upstreams
    bench.start(first).open().succeed()
    bench.start(second).answer()
    bench.start(third).succeed(429)
    assert [upstream.score.successes for upstream in bench.upstreams] == [2, 1, 1]


def check(bench, upstream, failure=None, exit_ip=None):
    job = bench.engine.own_job("echo.test", 80, 8)
    attempt = bench.engine.limits.begin(job, upstream)
    bench.wait(0.25)
    bench.engine.checked(job, attempt, failure, exit_ip)


def test_a_health_check_proves_times_and_recovers_an_upstream():
    bench = Bench(specs(1))
    [upstream] = bench.upstreams
    check(bench, upstream, Failure(Kind.TUNNEL_REFUSED, Stage.HANDSHAKE, ""))
    assert (upstream.health.state, upstream.score.checked_at) == (State.ELIGIBLE, bench.now)
    check(bench, upstream, Failure(Kind.CONNECT_REFUSED, Stage.CONNECT, ""))
    assert (upstream.health.state, upstream.score.latency) == (State.COOLING, None)
    check(bench, upstream, exit_ip="203.0.113.1")
    assert (upstream.standing, upstream.exit_ip, upstream.load.active) == (Standing.READY, "203.0.113.1", 0)
    check(bench, upstream, Failure(Kind.TUNNEL_REFUSED, Stage.HANDSHAKE, ""))
    assert (upstream.score.latency, upstream.probe) == (0.25, None)


def test_a_failed_check_makes_room_for_another_login():
    bench = Bench(specs(9, username="al", password="pw"))
    first = bench.upstreams[0]
    check(bench, first, Failure(Kind.TUNNEL_REFUSED, Stage.HANDSHAKE, ""))
    assert not first.account.logins


def test_what_another_gateway_stored_is_taken_in_but_not_announced(bench):
    bench.load(specs(4))
    new, cooling = bench.upstreams[3], Health(State.COOLING, since=bench.now, until=bench.now + 5)
    bench.engine.recovery.restore(new.id, Snapshot(exit_ip="203.0.113.1"))
    assert (new.standing, new.exit_ip) == (Standing.NEW, "203.0.113.1")
    bench.engine.recovery.restore(new.id, Snapshot(health=cooling, proven=True, successes=7))
    assert (new.health, new.score.proven, new.score.successes, new.exit_ip) == (
        cooling,
        True,
        0,
        "203.0.113.1",
    )
    assert not bench.take(Transition)


def test_stored_totals_leave_the_score_alone(bench):
    first, *_ = bench.upstreams
    bench.start(first).fail(Kind.BODY_CUT)
    bench.engine.recovery.restore(first.id, bench.engine.pool.snapshot(first.id))
    assert first.score.error_rate == 0.3


def test_a_stored_upstream_is_remembered_until_it_is_listed(bench):
    bench.engine.recovery.restore(specs(4)[3].id(b""), Snapshot(proven=True, bytes=9, exit_ip="203.0.113.1"))
    bench.load(specs(4))
    new = bench.upstreams[3]
    assert (new.standing, new.bytes, new.exit_ip) == (Standing.READY, 9, "203.0.113.1")


@pytest.mark.parametrize(
    ("detail", "left", "closes"), [(REPORTED, 5, 1), (REPORTED, -5, 0), (REPORTED, None, 0), ("429", 5, 0)]
)
def test_a_report_to_another_gateway_closes_tunnels_here(bench, detail, left, closes):
    first, *_ = bench.upstreams
    stored = Health(State.COOLING, detail=detail, since=0, until=left and bench.now + left)
    bench.engine.recovery.restore_block("site.test", first.id, stored)
    assert (bench.block_on(first), len(bench.take(CloseTunnels))) == (stored, closes)


def test_a_failed_check_proves_nothing():
    bench = Bench(specs(1))
    check(bench, bench.upstreams[0], Failure(Kind.TUNNEL_REFUSED, Stage.HANDSHAKE, ""))
    assert not bench.upstreams[0].score.proven


def test_an_upstream_that_fails_again_and_again_is_still_alone_in_failing(bench):
    for _ in range(2):
        request = bench.start(bench.upstreams[0]).fail(Kind.TUNNEL_REFUSED)
    assert request.job.site.failing == (request.upstream,)


def test_an_error_page_is_no_witness_to_a_cut_body(bench):
    first, second, _ = bench.upstreams
    bench.start(first).fail(Kind.BODY_CUT).next(second).answer(404).finish()
    assert first.score.failures == 0


def test_a_body_that_was_nearly_as_slow_is_no_witness(bench):
    first, second, _ = bench.upstreams
    request = bench.start(first).fail(Kind.SLOW_BODY, 8, timed_out=True).next(second).answer()
    bench.wait(5)
    request.deliver().finish()
    assert first.score.failures == 0


def test_the_start_of_an_answer_does_not_forgive_cut_bodies(bench):
    first, second, _ = bench.upstreams
    for _ in range(3):
        bench.start(first).answer()
        witnessed(bench, first, second, Kind.BODY_CUT)
    assert first.health.state is State.COOLING


def test_a_stored_block_replaces_the_known_ones_deadline(bench):
    first, *_ = bench.upstreams
    bench.block(first)
    bench.engine.recovery.restore_block("site.test", first.id, Health(State.COOLING, until=bench.now + 900))
    bench.wait(400)
    assert bench.block_on(first).state is State.COOLING


@pytest.mark.parametrize("whole", [lambda bench, first: bench.start(first).succeed(503), check])
def test_an_error_page_or_a_passed_check_starts_the_count_again_too(bench, whole):
    first, second, _ = bench.upstreams
    for n in range(3):
        bench.wait(1)
        witnessed(bench, first, second, host=f"{n}.test")
        whole(bench, first)
        assert first.health.since < 0


def test_a_passed_check_lifts_no_block(bench):
    first, second, _ = bench.upstreams
    witnessed(bench, first, second, host="echo.test")
    check(bench, first)
    assert bench.block_on(first, "echo.test").state is State.COOLING


def test_the_jobs_own_retry_is_a_witness_to_a_body_that_was_cut_while_it_was_held(bench):
    first, second, _ = bench.upstreams
    bench.start(first).fail(Kind.BODY_CUT).next(second).answer().finish()
    assert first.score.failures == 1


def test_a_cancel_costs_nothing_however_late_it_comes(bench):
    request = bench.start(bench.upstreams[0]).send()
    bench.wait(5)
    bench.engine.cancelled(request.job, request.attempt)
    assert (request.upstream.score.error_rate, request.upstream.load.active) == (0, 0)


def test_a_site_that_has_given_only_tunnels_has_no_page_to_be_such_a_witness(bench):
    request = leave(bench, bench.upstreams[0])
    bench.start(bench.upstreams[1]).transfer()
    assert time_out(request).failures == 0
