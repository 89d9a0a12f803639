"""The steps by which a pace is learned and kept, one request at a time."""

import pytest
from pytest import approx

from gateway.policy.balancer import pacing
from gateway.policy.model.events import PaceChanged
from gateway.policy.model.rules import SiteRule
from gateway.policy.pool import sites
from tests.policy.bench import Bench, specs


def begin(bench, exit=0):
    """Each has a URL of its own, so that none is suspected."""
    return bench.start(bench.upstreams[exit], url=1 + bench.engine.limits.attempts)


def ask(bench, exit=0, status=None, seconds=0.01):
    return begin(bench, exit).succeed(status, seconds)


def crawl(bench, pages, every, exit=0):
    for _ in range(pages):
        ask(bench, exit)
        bench.now += every - 0.01


def warm(size=2, gap=0):
    bench = Bench(specs(size))
    for exit in range(size):
        ask(bench, exit)
    bench.pace(gap)
    return bench


def rest(bench, exit=0):
    """How long the exit must wait for its turn."""
    return max(0, bench.engine.pacing.free_at(bench.job(url=1), bench.upstreams[exit]) - bench.now)


def is_blocked(bench, exit=0):
    return bool(bench.block_on(bench.upstreams[exit]).until)


@pytest.mark.parametrize("user", ["session-a", "lease-x"])
def test_a_session_or_a_lease_waits_out_its_retry_after(user):
    bench = Bench(specs(2))
    bench.lease(bench.upstreams[0])
    bench.start(url=1, user=user).succeed()
    bench.start(url=2, user=user).succeed(429, retry_after=40)
    assert bench.refusal(url=3, user=user).status == 503
    bench.wait(30)
    assert bench.start(url=3, user=user).wait == 10
    bench.wait(10)
    assert not bench.engine.pacing.held


@pytest.mark.parametrize(("upstreams", "at_once"), [(specs(8), 3), (specs(1, rotating=True), 8)])
def test_exits_spread_their_turns_over_the_gap_but_an_endpoints_sessions_do_not(upstreams, at_once):
    bench = Bench(upstreams)
    bench.pace(1)
    for number in range(8):
        bench.pin(number, bench.upstreams[number % len(upstreams)])
        bench.start(url=1, user=f"session-{number}").succeed()
    bench.wait(5)
    assert [bench.start(url=1, user=f"session-{number}").wait for number in range(8)].count(None) == at_once


def test_a_session_has_turns_of_its_own_on_each_site():
    bench = Bench(specs(1, rotating=True))
    for host in "site.test", "other.test":
        bench.pace(1, host)
        assert bench.start(url=1, host=host, user="session-a").succeed().wait is None
    assert bench.start(url=1, user="session-a").wait > 0.9


@pytest.mark.parametrize(
    ("earlier", "every", "idle", "pages"),
    [(0, 0, 0, 10), (10, 1, 100, 10), (200, 1, 0, 700)],
    ids=["from the start", "after a rest", "after a slower time"],
)
def test_the_first_gap_is_a_little_over_the_exits_recent_one(earlier, every, idle, pages):
    bench = Bench(specs(2))
    crawl(bench, earlier, every)
    bench.wait(idle)
    crawl(bench, pages, 0.1)
    ask(bench, status=429, seconds=0.5)
    assert bench.pace_of().gap == approx(0.13, abs=0.01)


def test_with_few_pages_to_go_by_the_first_gap_is_a_little_over_a_round_trip():
    bench = warm()
    ask(bench, status=429, seconds=0.5)
    assert bench.pace_of().gap == approx(0.675)


def test_an_exit_rests_twice_as_long_each_time_that_it_alone_is_refused_and_not_at_all_once_served():
    bench, rests = warm(), []
    for _ in range(3):
        ask(bench, status=429)
        rests.append(rest(bench))
        ask(bench, 1)
    assert rests == approx([0.1, 0.2, 0.4])
    ask(bench)
    assert rest(bench) < 0.02


def test_an_exit_that_is_refused_twice_and_never_served_is_banned_and_slows_no_other():
    bench = Bench(specs(2))
    ask(bench, 1)
    for request in begin(bench), begin(bench):
        request.succeed(429)
    assert not is_blocked(bench)
    ask(bench, status=429)
    assert (is_blocked(bench), bench.pace_of().gap) == (True, 0)


def test_an_exit_that_used_up_its_quota_is_not_banned_while_others_use_theirs():
    bench = warm()
    crawl(bench, 20, 0.1)
    ask(bench, status=429)
    crawl(bench, 20, 1, exit=1)
    ask(bench, status=429)
    assert not is_blocked(bench)


@pytest.mark.parametrize("exit", [0, 1])
def test_a_quota_that_is_renewed_is_spread_over_the_time_that_it_lasted(exit):
    bench = Bench(specs(2))
    for each in 0, 1:
        crawl(bench, 9, 0.01, each)
    for _ in range(5):
        ask(bench, status=429)
        bench.wait(12)
    ask(bench, exit)
    assert bench.pace_of().gap == approx(1.07 * 60 / 10, rel=0.02)


@pytest.mark.parametrize(
    ("every", "queued", "shrinks"), [(0.1, False, True), (1, True, True), (1, False, False)]
)
def test_only_pages_that_waited_for_their_turn_shorten_the_gap(every, queued, shrinks):
    bench = warm(gap=0.1)
    for _ in range(200):
        bench.start(bench.upstreams[0], url=1, queued=queued).succeed()
        bench.now += every - 0.01
    halved_by_age = 0.1 * 0.5 ** (200 * every / pacing.HALF_LIFE)
    assert (bench.pace_of().gap < 0.95 * halved_by_age) == shrinks


def test_a_ban_undoes_its_own_slowdown_once_and_leaves_the_earlier_pace():
    bench = warm(gap=1)
    for _ in range(2):
        bench.wait(1)
        ask(bench, status=429)
    assert bench.pace_of().gap > 1
    for _ in range(2):
        begin(bench).refuse()
        assert bench.pace_of().gap == approx(1)


def test_a_stored_pace_that_has_worn_off_is_not_restored():
    bench = Bench(specs(2))
    bench.engine.pacing.restore(bench.engine.sites.of("site.test"), 1, bench.now - 6 * 3600)
    assert bench.pace_of().gap == 0


@pytest.mark.parametrize(("idle", "is_ban"), [(299, False), (301, True)])
def test_an_exit_is_new_again_after_five_minutes(idle, is_ban):
    bench = warm()
    bench.wait(idle)
    ask(bench, status=429)
    assert is_blocked(bench) == is_ban
    assert len(bench.pace_of().exits) == (1 if is_ban else 2)


def test_a_page_may_come_after_its_exit_is_forgotten():
    bench = warm(gap=1)
    request = begin(bench)
    bench.wait(1800)
    request.succeed()
    assert bench.pace_of().gap == approx(0.5, rel=0.01)


def test_past_the_cap_the_exit_that_was_used_longest_ago_is_forgotten(monkeypatch):
    monkeypatch.setattr(pacing, "MAX_EXITS", 2)
    bench = warm(3, gap=1)
    ask(bench)
    bench.wait(0)
    assert [bool(rest(bench, exit)) for exit in range(3)] == [True, False, True]


def test_the_exits_of_a_site_that_was_forgotten_start_anew(monkeypatch):
    monkeypatch.setattr(sites, "MAX_SITES", 1)
    bench = warm()
    bench.serve(host="other.test")
    bench.pace(1)
    ask(bench)
    assert len(bench.pace_of().exits) == 1


def test_a_page_does_not_bring_the_next_exits_turn_forward():
    bench = warm(gap=1)
    bench.wait(2)
    for _ in range(3):
        ask(bench)
    assert rest(bench, 1) > 0.3


def test_while_nothing_is_served_the_gap_grows_only_for_two_seconds():
    bench = Bench(specs(2))
    crawl(bench, 9, 0.1)
    ask(bench, status=429)
    for _ in range(2):  # By the second time a quota may be used up, which says nothing of the gap.
        bench.wait(1.5)
        ask(bench, status=429)
        assert bench.pace_of().gap == approx(0.165, abs=0.005)


def refuse_together(bench, exits):
    bench.wait(1)
    for request in [begin(bench, exit) for exit in exits]:
        request.succeed(429, seconds=0)


@pytest.mark.parametrize(
    ("size", "refused", "gap"), [(30, 1, 1.07), (30, 4, 1.28), (30, 20, 1.55), (15, 9, 1.275)]
)
def test_429s_that_come_together_make_one_step_that_grows_with_their_number(size, refused, gap):
    bench = warm(size, gap=1)
    bench.wait(1)
    refuse_together(bench, range(refused))
    assert bench.pace_of().gap == approx(gap)


def test_one_exits_requests_that_were_under_way_at_a_429_count_with_it():
    bench = warm()
    first, served, last = begin(bench), begin(bench), begin(bench)
    first.succeed(429)
    served.succeed()
    last.succeed(429)
    assert len(bench.take(PaceChanged)) == 1
    assert (rest(bench), is_blocked(bench)) == (approx(0.08), False)


def test_an_exit_that_was_much_quicker_than_the_gap_does_not_lengthen_it():
    bench = warm(gap=1)
    crawl(bench, 10, 0.1)
    ask(bench, status=429)
    assert bench.pace_of().gap == approx(1, rel=0.01)


def test_the_exit_that_was_refused_last_leads_while_the_gap_is_in_doubt():
    bench = warm(31, gap=1)
    refuse_together(bench, range(4))
    for exit in 2, 3:
        ask(bench, exit)
    assert rest(bench, 2) / rest(bench, 3) == approx(1.19, abs=0.02)


def test_while_nothing_is_served_one_request_is_sent_at_a_time_up_to_a_second_apart():
    bench, pauses = warm(), []
    for _ in range(5):
        ask(bench, status=429, seconds=0.6)
        pauses.append(bench.pace_of().next_at - bench.now)
    assert pauses[1:] == approx([0.3, 0.6, 0.9, 1])
    assert rest(bench, 1) == approx(1)
    bench.wait(1)
    begin(bench)
    assert rest(bench, 1) > 0.9


@pytest.mark.parametrize(("pages", "url", "gap"), [(9, 50, 3.2), (9, 51, 0.012), (2, 50, 0.014)])
def test_a_quota_needs_enough_pages_and_a_refused_url_that_is_served_on_a_retry(pages, url, gap):
    bench = Bench(specs(2), other_sites=SiteRule(retry_blocked=True))
    crawl(bench, pages, 0.01)
    for each in 49, 50:
        bench.start(bench.upstreams[0], url=each).succeed(429)
        bench.wait(15)
    bench.start(bench.upstreams[0], url=url).succeed()
    assert bench.pace_of().gap == approx(gap, rel=0.1)


def test_the_others_keep_the_whole_gap_while_one_leads():
    bench = warm(31, gap=1)
    refuse_together(bench, range(4))
    bench.wait(5)
    ask(bench, 9)
    assert rest(bench, 9) == approx(bench.pace_of().gap, rel=0.02)


def test_an_exits_rate_is_measured_anew_once_it_is_served_again():
    bench = Bench(specs(2))
    crawl(bench, 9, 0.1)
    ask(bench, status=429)
    bench.wait(0.2)
    assert ask(bench).attempt.paced.served == 0


def test_only_a_page_that_was_asked_for_after_a_429_ends_the_pause():
    bench = warm()
    earlier = begin(bench, 1)
    ask(bench, status=429)
    earlier.succeed()
    assert bench.pace_of().refused_since
    ask(bench, 1)
    assert not bench.pace_of().refused_since


def test_a_ban_takes_back_the_count_of_its_429_and_the_exits_rest():
    bench = warm(gap=1)
    ask(bench, status=429)
    exit = begin(bench).refuse().attempt.paced
    assert (exit.refusals, bench.pace_of().refusals) == (0, 0)


def test_a_session_has_turns_of_its_own_on_each_endpoint():
    bench = Bench(specs(1, rotating=True))
    assert bench.start(url=1, user="session-a").attempt.paced in bench.pace_of().exits.values()
    bench.load(specs(2, rotating=True))
    assert bench.start(bench.upstreams[1], url=1, user="session-a").attempt.paced.sent == 1


def after_a_silence():
    """URLs 49 and 50 were refused for 30 s, and another has just been served."""
    bench = Bench(specs(2), other_sites=SiteRule(retry_blocked=True))
    crawl(bench, 9, 0.01)
    for url in 49, 50:
        bench.start(bench.upstreams[0], url=url).succeed(429)
        bench.wait(15)
    bench.start(bench.upstreams[0], url=51).succeed()
    return bench, bench.pace_of()


def test_a_quota_is_confirmed_once_and_clears_the_count_of_bad_urls():
    bench, pace = after_a_silence()
    pace.bad_urls = 5
    bench.start(bench.upstreams[0], url=50).succeed()
    assert (pace.gap > 3, pace.quota, pace.bad_urls) == (True, None, 0)


@pytest.mark.parametrize(("status", "url"), [(403, 60), (429, 50)])
def test_a_quota_is_not_confirmed_by_a_later_refusal_nor_after_a_later_429(status, url):
    bench, pace = after_a_silence()
    bench.wait(0.01)
    bench.start(bench.upstreams[0], url=60).refuse(status)
    bench.start(bench.upstreams[0], url=url).succeed()
    assert pace.gap < 1


def test_probing_regains_its_speed_with_each_429_that_was_no_quotas():
    bench = warm(gap=1)
    bench.pace_of().probe_slowness = 100
    ask(bench, status=429)
    bench.wait(1)
    ask(bench, 1)
    assert bench.pace_of().probe_slowness == approx(98)


@pytest.mark.parametrize(
    ("options", "wait"),
    [({"rotating": True}, None), ({"username": "al-{session}", "password": "pw"}, None), ({}, 5)],
)
def test_a_sessions_new_address_does_not_wait_for_the_turn_of_its_old_one(options, wait):
    bench = Bench(specs(1, **options))
    bench.pace(5)
    bench.start(user="session-a", url=1).succeed(seconds=0)
    assert bench.start(user="session-a", url=2).wait == 5
    bench.engine.sessions.end("a")
    assert bench.start(user="session-a", url=3).wait == wait


def test_a_lease_has_turns_of_its_own_on_an_endpoint():
    bench = Bench(specs(1, rotating=True))
    bench.pace(5)
    bench.lease(bench.upstreams[0])
    bench.start(user="lease-x", url=1).succeed(seconds=0)
    assert bench.start(user="lease-x", url=2).wait == 5
    bench.lease(bench.upstreams[0], id="y")
    assert bench.start(user="lease-y", url=3).wait is None


def test_a_pace_that_has_worn_off_leaves_no_count_of_refusals_for_the_next():
    bench = Bench(specs(2))
    bench.pace(0.002)
    pace = bench.pace_of()
    pace.refusals = 5.0
    bench.now += 3 * pacing.HALF_LIFE
    ask(bench)
    assert (pace.gap, pace.refusals, pace.slowdowns) == (0, 0, 0)
