"""Each answer is judged once, and only a page counts as one."""

from types import SimpleNamespace

import pytest

from gateway.policy.model.failures import Kind
from gateway.policy.model.results import Outcome, Page, Transfer
from tests.policy.bench import Bench, specs


@pytest.fixture
def bench():
    """Its peers give pages of 9,000 bytes."""
    bench = Bench(specs(3))
    for upstream in bench.upstreams[1:] * 3:
        bench.start(upstream).page(size=9000)
    return bench


def start(bench, **request):
    return bench.start(bench.upstreams[0], **request)


@pytest.mark.parametrize(("size", "outcome"), [(10, Outcome.BROKEN), (10**6, None)])
def test_a_body_that_trickles_is_judged_before_its_end_and_only_once(bench, size, outcome):
    request = start(bench).answer()
    for _ in range(2):
        bench.start(bench.upstreams[1]).page(size=9000)
        bench.engine.results.trickled(request.job, request.attempt, Page(200, size, 1, waited=2))
    assert (request.job.outcome, request.upstream.is_in_doubt) == (outcome, outcome is not None)
    request.deliver()
    assert sum(bench.engine.stats.outcomes.values()) == request.job.site.baseline.results == 9


def test_a_long_tunnel_is_not_judged_again_when_it_closes(bench):
    request = start(bench).transfer(closed=False)
    bench.engine.results.transferred(request.job, request.attempt, Transfer(0, 0, cut=True, closed=True))
    assert request.job.outcome is Outcome.SERVED


def test_a_sessions_tunnel_is_judged_later(bench):
    assert [bench.job(user=user).judged_after for user in ("", "session-a")] == [1.5, 10]


def test_a_tunnel_that_is_cut_says_how_it_compares_with_its_peers_if_it_has_some(bench):
    assert "of its peers' results" in start(bench).transfer(received=0, cut=True).job.fault.detail


def test_with_no_peer_a_tunnel_that_is_cut_after_a_page_has_served():
    assert Bench(specs(1)).start().transfer(cut=True).job.outcome is Outcome.SERVED


@pytest.mark.parametrize(("ending", "outcome"), [({}, "served"), ({"received": 0, "cut": True}, "broken")])
def test_a_tunnel_with_a_page_or_a_cut_counts_though_its_client_has_closed(bench, ending, outcome):
    assert (
        start(bench, client=SimpleNamespace(eof=True), queued=True).transfer(**ending).job.outcome == outcome
    )


def test_an_error_that_peers_do_not_give_is_still_the_sites_answer_unless_it_stands_in_for_the_page(bench):
    request = start(bench).page(400)
    assert (request.job.outcome, bench.engine.stats.failures) == (Outcome.SERVED, {Kind.TARGET_HTTP_ERROR: 1})


def test_wrong_pages_do_not_move_a_session(bench):
    bench.pin("a", bench.upstreams[0])
    for _ in range(4):
        bench.wait(1)
        bench.start(bench.upstreams[1]).page(size=9000)
        request = bench.start(user="session-a").page(502)
        assert request.upstream is bench.upstreams[0]
        assert request.job.fault


def test_an_upstream_that_is_late_with_a_broken_tunnel_stays_late_until_that_closes(bench):
    request = start(bench).open().answer()
    transfer = Transfer(bench.now, bench.now, 3000, 200)
    bench.wait(2)
    bench.engine.results.lagged(request.job, request.attempt, transfer)
    bench.engine.results.transferred(request.job, request.attempt, transfer)
    assert (request.job.outcome, request.upstream.load.late) == (Outcome.BROKEN, 1)


@pytest.mark.parametrize(("status", "outcome"), [(404, Outcome.SERVED), (500, Outcome.SITE_ERROR)])
def test_a_404_is_the_sites_right_answer_and_a_500_is_its_error(status, outcome):
    assert start(Bench(specs(1))).page(status).job.outcome is outcome


def test_a_wrong_page_counts_though_its_client_has_closed(bench):
    assert start(bench, client=SimpleNamespace(eof=True), queued=True).page(waited=2).job.outcome == "broken"


@pytest.mark.parametrize(("waited", "strikes"), [(0, 0), (2, 1)])
def test_only_a_page_without_a_fault_clears_a_sessions_broken_tunnel(bench, waited, strikes):
    bench.pin("a", bench.upstreams[0])
    bench.start(user="session-a").transfer(received=0, cut=True)
    bench.start(bench.upstreams[1]).page(size=9000)
    assert bench.start(user="session-a").page(waited=waited).job.session.failover.strikes == strikes


def test_an_error_page_does_not_clear_an_upstreams_own_error(bench):
    own = bench.upstreams[0].trust.own_error = Page(403, 9, 0)
    assert start(bench).page(502).upstream.trust.own_error is own


def test_a_slow_page_is_compared_once():
    bench = Bench(specs(3))
    request = bench.start(user="session-a").answer()
    bench.engine.served(request.job, request.attempt)
    bench.engine.results.trickled(request.job, request.attempt, Page(200, 100, 1, 2.0))
    suspicion = request.upstream.trust.suspicion
    assert request.deliver(waited=3).upstream.trust.suspicion == suspicion > 0
    assert request.job.outcome is Outcome.SERVED


def test_a_page_that_has_come_is_not_counted_against_its_session_by_a_late_timer():
    request = Bench(specs(3)).start(user="session-a").page()
    request.engine.results.trickled(request.job, request.attempt, Page(200, 100, 1, 2.0))
    assert request.job.session.failover.strikes == 0
