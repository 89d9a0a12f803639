"""Who pays for a refusal, and whether its request is tried again."""

import pytest

from gateway.policy import refusals
from gateway.policy.model.events import PaceChanged
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.rules import SiteRule
from gateway.policy.model.session import Login
from tests.policy.bench import Bench, specs

BAD, OTHER = 1, 2


def pool(size, *, warm=True, retry=False, rotate="auto", **options):
    """In a warm one, each upstream has been served a page."""
    rule = SiteRule(retry_blocked=retry, rotate=rotate)
    bench = Bench(specs(size, **options), other_sites=rule, strategy="round_robin")
    for upstream in bench.upstreams if warm else ():
        page(bench, upstream)
    return bench


def page(bench, via=None, url=99, status=None, **request):
    return bench.start(via, url=url, **request).page(status, url=url)


def is_retried(request, status=403, retry_after=None):
    """Refuses the request's latest attempt."""
    engine, job, attempt = request.engine, request.job, request.attempt
    request.bench.now += 0.01
    block = Failure(Kind.TARGET_BLOCKED, Stage.RESPONSE, "simulated", status, retry_after)
    if is_final := engine.answered(job, attempt, block):
        engine.served(job, attempt)
        request.finish()
    else:
        engine.failed(job, attempt, block)
    return not is_final


def refuse(bench, upstreams, url=BAD, status=403, retry_after=None):
    for upstream in upstreams:
        is_retried(bench.start(upstream, url=url), status, retry_after)


def attempts(bench, url=BAD, status=403, retry_after=None, **request):
    """How many a request gets when each of them is refused."""
    request = bench.start(url=url, **request)
    while is_retried(request, status, retry_after):
        request.retry()
    return len(request.job.attempts)


def blocked(bench):
    return [number for number, upstream in enumerate(bench.upstreams) if bench.block_on(upstream).until]


@pytest.mark.parametrize(("times", "left"), [(2, [0, 1]), (3, [])])
def test_three_refusals_of_one_url_are_undone_by_the_sites_next_page(times, left):
    bench = pool(4)
    refuse(bench, bench.upstreams[:times])
    assert len(blocked(bench)) == times
    page(bench)
    assert blocked(bench) == left


def test_a_bad_url_slows_the_site_twice_at_most_and_that_is_undone():
    bench = pool(5)
    refuse(bench, bench.upstreams[:4], status=429)
    assert len(bench.take(PaceChanged)) == 2
    page(bench, bench.upstreams[4])
    assert bench.pace_of().gap == 0


def test_a_bad_url_gets_one_attempt_and_blocks_nobody_until_it_is_served():
    bench = pool(6, retry=True)
    assert attempts(bench, server_name="site.test") == 5
    page(bench)
    assert (attempts(bench), blocked(bench)) == (1, [])
    page(bench, url=BAD)
    page(bench)
    assert attempts(bench) == 5
    page(bench)
    assert len(blocked(bench)) == 5


def test_a_url_is_not_judged_while_its_request_has_attempts_left():
    bench = pool(6, retry=True)
    request = bench.start(url=BAD)
    for _ in range(4):
        assert is_retried(request)
        page(bench, bench.upstreams[5])
        request.retry()


@pytest.mark.parametrize("is_limited", [False, True])
def test_exits_that_serve_no_other_url_stay_blocked_until_the_one_that_is_let_back_does(is_limited):
    bench = pool(4, warm=is_limited)
    for url, upstream in enumerate(bench.upstreams[:3] if is_limited else (), 10):
        refuse(bench, [upstream], url, 429)
    refuse(bench, bench.upstreams[:3])
    for _ in range(2):
        page(bench, bench.upstreams[3])
        assert blocked(bench) == [1, 2]
    page(bench, bench.upstreams[0])
    assert blocked(bench) == []


@pytest.mark.parametrize(
    ("status", "times", "others_are_served", "is_undone"),
    [(None, 14, True, False), (None, 15, True, True), (None, 15, False, False), (404, 3, True, True)],
)
def test_a_url_that_was_served_takes_fifteen_refusals_while_others_are_served(
    status, times, others_are_served, is_undone
):
    bench = pool(2)
    first, second = bench.upstreams
    page(bench, first, BAD, status)
    refuse(bench, [first])
    if others_are_served:
        page(bench, second)
    refuse(bench, [first] * (times - 1))
    page(bench, second)
    assert blocked(bench) == ([] if is_undone else [0])


@pytest.mark.parametrize(("silence", "left"), [(1, [3]), (4, [0, 1, 2, 3])])
def test_no_url_is_at_fault_while_the_site_refuses_them_all(silence, left):
    bench = pool(5)
    refuse(bench, bench.upstreams[:3])
    bench.wait(silence)
    refuse(bench, bench.upstreams[3:4], OTHER)
    page(bench)
    assert blocked(bench) == left


def test_bad_urls_that_are_asked_for_in_turn_are_judged_together():
    bench = pool(7)
    refuse(bench, bench.upstreams[:3])
    refuse(bench, bench.upstreams[3:6], OTHER)
    bench.wait(4)
    refuse(bench, bench.upstreams[:1])
    page(bench)
    assert blocked(bench) == []


def test_a_request_is_not_held_for_a_pause_that_outlasts_its_deadline():
    bench = pool(2, retry=True)
    refuse(bench, bench.upstreams[:1], OTHER, 429, retry_after=40)
    request = bench.start(bench.upstreams[1], url=BAD)
    assert is_retried(request, 429, retry_after=40)
    began = bench.now
    request.refusal()
    assert bench.now == began


def test_a_suspected_url_that_is_served_is_cleared_and_another_is_still_judged():
    bench = pool(7)
    refuse(bench, bench.upstreams[:3])
    refuse(bench, bench.upstreams[3:6], OTHER)
    page(bench, url=BAD)
    assert blocked(bench) == [0, 1, 2]


def test_past_the_cap_the_url_that_was_refused_longest_ago_is_forgotten(monkeypatch):
    monkeypatch.setattr(refusals, "MAX_URLS", 2)
    bench = pool(9)
    for upstream, url in zip(bench.upstreams, [BAD, OTHER, OTHER, BAD, 3, BAD, OTHER], strict=False):
        refuse(bench, [upstream], url)
    page(bench)
    assert blocked(bench) == [1, 2, 4, 6]


def test_one_urls_retry_after_spares_the_last_exit_and_holds_for_that_url_until_it_is_judged():
    bench = pool(2, retry=True)
    assert attempts(bench, status=429, retry_after=60) == 2
    assert len(blocked(bench)) == 1
    assert bench.refusal(url=BAD).status == 503
    bench.wait(1)
    page(bench)
    assert (blocked(bench), attempts(bench)) == ([], 1)


@pytest.mark.parametrize(
    ("size", "warm", "last_page", "retry_after"),
    [(2, True, OTHER, 5), (2, True, BAD, 60), (2, False, None, 60), (3, True, OTHER, 60)],
    ids=["a short pause", "a URL that was served", "exits that served nothing", "another exit is left"],
)
def test_any_other_retry_after_blocks_its_exit(size, warm, last_page, retry_after):
    bench = pool(size, warm=warm)
    if last_page:
        page(bench, url=last_page)
    refuse(bench, bench.upstreams[:2], status=429, retry_after=retry_after)
    assert blocked(bench) == [0, 1]


def test_a_rotating_endpoint_is_retried_at_once_whatever_one_of_its_exits_was_told():
    bench = pool(1, retry=True, rotating=True)
    began = bench.now
    assert attempts(bench, status=429, retry_after=60) == 5
    assert bench.now - began < 0.1


@pytest.mark.parametrize(
    ("warm", "retry", "left"), [(True, True, []), (False, True, [0]), (True, False, [0])]
)
def test_a_lone_endpoint_is_blocked_by_a_last_refusal_unless_the_url_may_be_at_fault(warm, retry, left):
    bench = pool(1, warm=warm, retry=retry)
    assert attempts(bench) == (5 if retry else 1)
    assert blocked(bench) == left


def test_a_bad_url_gets_one_attempt_through_an_endpoint_too():
    bench = pool(1, retry=True)
    attempts(bench)
    page(bench)
    assert attempts(bench) == 1


@pytest.mark.parametrize(("size", "user"), [(1, "session-a"), (2, "")])
def test_an_endpoint_is_blocked_at_once_only_for_a_session(size, user):
    bench = pool(size, retry=True, username="al[-{session}]")
    assert is_retried(bench.start(url=BAD, user=user))
    assert bool(blocked(bench)) == bool(user)


def test_a_post_is_not_retried():
    assert attempts(pool(3, retry=True), method="POST") == 1


def test_a_429_leaves_its_exit_open_to_the_same_request():
    assert attempts(pool(2, retry=True), status=429) == 5


@pytest.mark.parametrize(("retry_after", "expected"), [(None, [None, 0.25, 0.5]), (2, [None, 0.25, 2])])
def test_a_request_backs_off_from_its_second_429_and_obeys_retry_after_from_its_third(retry_after, expected):
    bench = pool(8, retry=True)
    for upstream in bench.upstreams:
        bench.start(upstream, url=99).succeed()
    request, waits = bench.start(url=BAD), []
    is_retried(request, 403)
    for _ in expected:
        is_retried(request.retry() if request.attempt.failure else request, 429, retry_after)
        waits.append(round(max(0, request.job.not_before - bench.now), 2) or None)
    assert waits == expected


def test_one_exits_retry_after_does_not_hold_up_a_retry_through_an_endpoint():
    request = pool(1, retry=True).start(url=BAD)
    for _ in range(4):
        assert is_retried(request, 429, 60)
        request.retry()


def test_an_attempt_that_is_still_under_way_is_no_reason_to_back_off():
    bench = pool(3, retry=True)
    request = bench.start(bench.upstreams[0], url=BAD).next(bench.upstreams[1])
    assert is_retried(request, 429)
    assert request.job.not_before < bench.now


@pytest.mark.parametrize(("rotate", "expected"), [("auto", 1), ("connection", 3)])
def test_a_login_is_not_retried_but_a_connection_that_has_no_exit_yet_is(rotate, expected):
    assert attempts(pool(3, retry=True, rotate=rotate), login=Login("login,a")) == expected


@pytest.mark.parametrize(
    ("client", "was_served", "moves"),
    [
        ({"login": Login("login,a")}, False, True),
        ({"login": Login("login,a")}, True, False),
        ({"user": "session-a"}, False, False),
    ],
)
def test_only_a_login_that_was_never_served_gives_up_its_exit(client, was_served, moves):
    bench = pool(3)
    if was_served:
        page(bench, **client)
    request = bench.start(url=BAD, **client)
    is_retried(request, 429)
    assert (request.job.session.pin.upstream is None) == moves


def with_two_bad_urls(retry=True):
    bench = pool(6, retry=retry)
    for url in 11, 12:
        for _ in range(1 if retry else 3):
            attempts(bench, url)
        page(bench)
    return bench


def test_on_a_site_with_several_bad_urls_a_new_one_is_given_up_early_and_slows_nobody():
    bench = with_two_bad_urls()
    began = bench.now
    assert (attempts(bench, status=429), bench.pace_of().gap) == (3, 0)
    assert bench.now - began < 0.1


def test_on_a_site_with_several_bad_urls_a_429_counts_once_its_retry_is_served():
    bench = with_two_bad_urls()
    request = bench.start(url=BAD)
    assert is_retried(request, 429)
    request.retry().succeed()
    assert bench.pace_of().gap


@pytest.mark.parametrize(
    ("retry", "last_page", "silence"), [(False, OTHER, 0), (True, BAD, 0), (True, OTHER, 2)]
)
def test_it_counts_at_once_with_no_retry_or_for_a_url_that_was_served_or_when_none_is(
    retry, last_page, silence
):
    bench = with_two_bad_urls(retry)
    page(bench, url=last_page)
    bench.wait(silence)
    is_retried(bench.start(url=BAD), 429)
    assert bench.pace_of().gap


def test_with_retries_the_last_exit_is_spared_for_a_run_of_urls_but_not_for_ever():
    bench = pool(2, warm=False, retry=True)
    page(bench, bench.upstreams[1])
    assert attempts(bench, status=429, retry_after=60) == 2
    spared = 1
    while len(blocked(bench)) == 1 and spared < 30:
        bench.wait(2)
        is_retried(bench.start(bench.upstreams[1 - blocked(bench)[0]], url=100 + spared), 429, 60)
        spared += len(blocked(bench)) == 1
    assert spared == refusals.MAX_IN_DOUBT


@pytest.mark.parametrize("retry", [True, False])
def test_a_urls_first_refusal_is_taken_at_its_word_even_at_the_last_exit(retry):
    bench = pool(2, retry=retry)
    bench.block(bench.upstreams[0])
    is_retried(bench.start(bench.upstreams[1], url=BAD), 429, 60)
    assert blocked(bench) == [0, 1]


@pytest.mark.parametrize(("was_served", "slowdowns"), [(False, 1), (True, 2)])
def test_a_new_urls_second_429_does_not_slow_a_site_that_is_serving_others(was_served, slowdowns):
    bench = pool(3)
    if was_served:
        page(bench, url=BAD)
    for upstream in bench.upstreams[:2]:
        refuse(bench, [upstream], status=429)
        page(bench, bench.upstreams[2])
    assert len(bench.take(PaceChanged)) == slowdowns


@pytest.mark.parametrize(("has_page", "slows"), [(True, False), (False, True)])
def test_a_seventh_429_with_no_page_between_counts_at_once(has_page, slows):
    bench = with_two_bad_urls()
    for url, upstream in enumerate(bench.upstreams, 20):
        refuse(bench, [upstream], url, 429)
    if has_page:
        bench.now += 0.01
        page(bench)
    refuse(bench, bench.upstreams[:1], BAD, 429)
    assert bool(bench.pace_of().gap) == slows


def test_a_request_is_not_retried_if_it_must_back_off_past_its_deadline():
    bench = pool(8, retry=True)
    assert attempts(bench, status=429, retry_after=60) == 3
