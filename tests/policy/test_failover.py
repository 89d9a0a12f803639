"""A session whose failures cannot simply be retried: its client leaves, or it sends only POSTs."""

from types import SimpleNamespace

import pytest

from gateway.policy.model.failures import Kind, Stage
from gateway.policy.model.results import Page
from gateway.policy.model.rules import PoolRule
from tests.policy.bench import Bench, specs
from tests.policy.test_pinning import fail_twice, pinned, settled

SESSION = {"user": "session-a"}


def time_out(request, seconds=2):
    return request.fail(Kind.TUNNEL_SILENT, seconds, timed_out=True)


def give_up(bench, seconds=5, **request):
    """A tunnel that is still silent when its client leaves. The attempt runs on."""
    client = SimpleNamespace(eof=False)
    request = bench.start(**SESSION | request, client=client).open()
    bench.wait(seconds)
    client.eof = True
    return request


def post(bench, kind=Kind.TUNNEL_REFUSED, **details):
    bench.wait(1)
    return bench.start(**SESSION, method="POST").send().fail(kind, **details).upstream


def is_hurried(bench):
    """Whether the next request gives the pin only two seconds."""
    return bench.start(**SESSION).open().due == 2


def test_after_its_client_gives_up_twice_the_pin_gets_two_seconds_and_then_another_is_tried():
    bench, pin = settled()
    assert [round(give_up(bench).due) for _ in range(2)] == [3, 3]
    request = bench.start(**SESSION).open()
    assert (request.upstream, request.due) == (pin, 2)
    assert time_out(request).next().succeed().upstream is pinned(bench) is not pin


def test_the_timeout_of_an_earlier_attempt_does_not_hide_that_the_client_gave_up_again():
    bench, _ = settled()
    first, _ = give_up(bench), give_up(bench)
    time_out(first, 0)
    assert is_hurried(bench)


@pytest.mark.parametrize(
    ("wait", "counts"),
    [
        (lambda bench: give_up(bench), True),
        (lambda bench: bench.start(**SESSION).drop(5), True),
        (lambda bench: give_up(bench, 1), False),
        (lambda bench: (bench.start(**SESSION).drop(1), bench.wait(4)), False),
        (lambda bench: give_up(bench, host="third.test"), False),
        (lambda bench: (bench.start(**SESSION, client=SimpleNamespace(eof=False)), bench.wait(5)), False),
        (lambda bench: bench.engine.unused((request := give_up(bench)).job, request.attempt), False),
    ],
)
def test_only_a_long_wait_for_the_same_site_that_the_client_ended_counts(wait, counts):
    bench, _ = settled()
    give_up(bench)
    wait(bench)
    assert is_hurried(bench) == counts


def test_a_failure_or_an_answer_that_came_late_is_not_taken_for_a_client_that_gave_up():
    bench, pin = settled()
    for _ in range(2):
        post(bench, Kind.BAD_REPLY, seconds=3)
    assert bench.start(**SESSION).upstream is not pin
    bench, pin = settled()
    bench.start(**SESSION).transfer(received=0, cut=True)
    bench.wait(1)
    bench.start(**SESSION).open().answer(seconds=3)
    assert not is_hurried(bench)


def test_a_pin_is_hurried_only_where_another_could_then_be_tried():
    def due(step=lambda request: request.open(), **request):
        bench, _ = settled()
        fail_twice(bench, Kind.TUNNEL_SILENT)
        return step(bench.start(**SESSION | request)).due

    assert due() == 2
    assert due(host="third.test") == due(user="session-a,strict") == 8.33
    assert due(lambda request: request.send(), method="POST") == 20
    assert due(lambda request: request.send(Stage.BODY)) == 25
    assert due(lambda request: request.fail(Kind.STALE_CONNECTION).next().open()) == 8.33


FAILURES = {
    "a POST": post,
    "a tunnel that has sent something": lambda bench: (
        bench.start(**SESSION, method="CONNECT").send(Stage.TUNNEL).fail(Kind.TUNNEL_REFUSED).upstream
    ),
    "a broken tunnel": lambda bench: bench.start(**SESSION).transfer(received=0, cut=True).upstream,
    "a POST that times out": lambda bench: post(bench, Kind.RESPONSE_TIMEOUT, timed_out=True),
    "a POST that was not sent": lambda bench: bench.start(**SESSION, method="POST").fail().upstream,
    "a GET": lambda bench: bench.start(**SESSION).send().fail().upstream,
}


@pytest.mark.parametrize(("failure", "on_pin"), [*zip(FAILURES, [2, 2, 2, 3, 4, 4], strict=True)])
def test_after_failures_that_could_not_be_retried_the_next_request_tries_another_first(failure, on_pin):
    bench, pin = settled()
    used = []
    for _ in range(min(on_pin + 1, 4)):
        bench.wait(1)
        used.append(FAILURES[failure](bench))
    assert [upstream is pin for upstream in used] == [n < on_pin for n in range(len(used))]


def test_only_one_request_for_that_site_tries_another_first_and_it_gets_the_usual_time():
    bench, pin = settled()
    assert [post(bench, Kind.BAD_REPLY) for _ in range(2)] == [pin, pin]
    assert bench.start(**SESSION, host="third.test").upstream is pin
    request = bench.start(**SESSION).open()
    assert (request.upstream is pin, request.due) == (False, 8.33)
    assert bench.start(**SESSION).upstream is pin


def test_any_answer_ends_a_run_of_failures():
    bench, pin = settled()
    for _ in range(3):
        assert post(bench) is bench.start(**SESSION).answer().upstream is pin


def test_a_whole_tunnel_ends_a_run_of_broken_ones():
    bench, pin = settled()
    for _ in range(3):
        bench.wait(1)
        assert FAILURES["a broken tunnel"](bench) is bench.start(**SESSION).transfer().upstream is pin


@pytest.mark.parametrize(
    ("failure", "status", "seconds", "moves"),
    [
        ({"status": 503}, 503, 0.1, False),
        ({"status": 503}, 404, 0.1, True),
        ({"seconds": 4, "timed_out": True}, None, 3, False),
        ({"seconds": 4, "timed_out": True}, None, 1, True),
    ],
)
def test_it_moves_only_to_an_upstream_that_did_better(failure, status, seconds, moves):
    bench, pin = settled()
    request = bench.start(**SESSION).fail(Kind.TUNNEL_REFUSED, **failure)
    request.retry().fail(Kind.TUNNEL_REFUSED, **failure).retry().succeed(status, seconds)
    assert (pinned(bench) is not pin) == moves


def end_an_outage(bench):
    others = bench.upstreams[-2:]
    for upstream in others:
        bench.start(upstream).fail(Kind.TUNNEL_REFUSED)
    bench.start(others[0]).succeed()


@pytest.mark.parametrize(("kind", "stays"), [(Kind.TUNNEL_REFUSED, True), (Kind.BAD_REPLY, False)])
def test_the_end_of_a_sites_outage_excuses_the_pin_unless_its_failures_were_its_own(kind, stays):
    bench, pin = settled(9)
    for _ in range(2):
        post(bench, kind)
    end_an_outage(bench)
    assert (bench.start(**SESSION).upstream is pin) == stays
    bench, pin = settled(9)
    request = fail_twice(bench, kind).retry()
    end_an_outage(bench)
    request.succeed()
    assert (pinned(bench) is pin) == stays


def test_a_candidate_that_is_dead_does_not_show_that_the_site_is_down():
    bench, pin = settled(9)
    for upstream in bench.upstreams[-2:]:
        bench.start(upstream).fail(Kind.TUNNEL_REFUSED)
    request = fail_twice(bench, Kind.TUNNEL_REFUSED).retry().fail(Kind.CONNECT_REFUSED)
    assert request.retry().upstream is not pin


def test_a_site_was_down_if_a_candidate_failed_there_too_whichever_upstream_then_reaches_it():
    bench, pin = settled(9)
    request = fail_twice(bench, Kind.TUNNEL_REFUSED).retry().fail(Kind.TUNNEL_REFUSED)
    failing, working = [u for u in bench.upstreams if u not in (pin, request.upstream)][:2]
    bench.start(failing).fail(Kind.TUNNEL_REFUSED)
    bench.start(working).succeed()
    assert not is_hurried(bench)


def test_a_request_that_its_client_gave_up_is_no_strike_if_a_page_came_through_the_pin_meanwhile():
    bench = Bench(specs(2))
    bench.serve(user="session-a")
    arriving = bench.start(user="session-a").answer()
    left = bench.start(user="session-a")
    arriving.deliver()
    left.drop(seconds=10)
    assert bench.start(user="session-a").job.session.failover.strikes == 0


def test_a_late_failure_through_an_endpoints_former_exit_is_no_strike_on_the_new_one():
    bench = Bench(specs(1, rotating=True))
    old = bench.start(user="session-a")
    bench.engine.sessions.end("a")
    session = bench.start(user="session-a").succeed().job.session
    old.fail(Kind.TUNNEL_REFUSED)
    assert session.failover.strikes == 0


@pytest.mark.parametrize(
    ("price", "name", "status", "others"),
    [(1, None, 403, 1), (0, None, 403, 0), (1, "a", 403, 0), (1, None, 404, 0)],
)
def test_error_pages_through_a_priced_upstream_have_another_tried_once(price, name, status, others):
    bench = Bench(specs(3), pools={"default": PoolRule(price_per_gb=price)})
    pinned = bench.serve(user="session-a")
    used = []
    for _ in range(12):
        used.append(bench.start(user="session-a", server_name=name).succeed(status).upstream)
        bench.wait(0.6)
    assert [place for place, upstream in enumerate(used) if upstream is not pinned] == [6][:others]


def test_a_session_that_was_forgotten_does_not_return_when_its_job_ends():
    bench = Bench(specs(2))
    request = bench.start(user="session-a")
    bench.engine.sessions.forget("a")
    request.succeed(seconds=2)
    assert len(bench.engine.sessions) == 0


def test_a_tunnel_that_a_priced_upstream_cuts_is_a_strike():
    bench = Bench(specs(2), pools={"default": PoolRule(price_per_gb=1)})
    bench.serve(**SESSION)
    assert bench.start(**SESSION).transfer(received=0, cut=True).job.session.failover.strikes == 1


def test_an_upstreams_own_error_status_for_a_post_is_not_taken_for_the_sites():
    bench = Bench(specs(2))
    bench.serve(**SESSION)
    request = bench.start(**SESSION, method="POST").send().fail(Kind.TUNNEL_REFUSED, status=502)
    assert request.job.session.failover.candidate_goes_first


@pytest.mark.parametrize(("way", "moves"), [("page", True), ("whole page", False), ("tunnel", True)])
@pytest.mark.parametrize("has_peers", [False, True])
def test_a_session_leaves_an_upstream_whose_answers_trickle_until_its_client_gives_up(way, moves, has_peers):
    bench = Bench(specs(3))
    pinned = bench.serve(**SESSION)
    for _ in range(3):
        if has_peers:
            bench.prove(*(other for other in bench.upstreams if other is not pinned), host="site.test")
        request = bench.start(**SESSION)
        if way == "tunnel":
            assert request.transfer(5, received=50, pieces=9).job.outcome != "served"
        else:
            request.answer().engine.served(request.job, request.attempt)
            request.engine.results.trickled(request.job, request.attempt, Page(200, 9, 0, waited=2))
            (request.deliver(waited=4) if way == "whole page" else request).finish()
        bench.wait(1)
    assert (bench.serve(**SESSION) is not pinned) == moves


def test_an_error_page_that_peers_do_not_give_is_a_strike_through_a_priced_upstream():
    bench = Bench(specs(2), pools={"default": PoolRule(price_per_gb=1)})
    pinned = bench.serve(**SESSION)
    for _ in range(10):
        bench.start(next(upstream for upstream in bench.upstreams if upstream is not pinned)).page()
    job = bench.start(**SESSION).page(502).job
    assert (job.fault.kind, job.session.failover.strikes) == (Kind.BAD_RESULTS, 1)
