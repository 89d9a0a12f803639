"""What a site's usual results are learned from, and how evidence against an upstream adds up."""

from itertools import cycle, islice

import pytest

from gateway.policy.health import quality
from gateway.policy.model.breaker import HEALTHY, Health, State
from gateway.policy.model.events import CloseTunnels
from gateway.policy.model.failures import Kind
from gateway.policy.model.results import Answer, Outcome
from gateway.policy.model.rules import SiteRule
from tests.policy.bench import Bench, specs
from tests.policy.test_quality import blocked, fault


def known(**options):
    """Two sites have given each upstream their page. The options are the first upstream's."""
    bench = Bench([*specs(1, **options), *specs(5, first=1)], strategy="round_robin")
    for host in "0.test", "1.test":
        for upstream in bench.upstreams * 2:
            bench.start(upstream, host=host).page()
    return bench


@pytest.fixture
def bench():
    return known()


def give(bench, status, upstreams, host="0.test", **request):
    return [bench.start(upstream, host=host, **request).page(status) for upstream in upstreams][-1]


def rate(bench, sign, host="0.test"):
    return bench.engine.sites.of(host).baseline.rates.get(sign, 0)


def distrust(bench):
    fault(bench, 2)
    return fault(bench, host="1.test").upstream


def test_a_suspect_cannot_make_its_own_sign_usual(bench):
    for upstream, status in zip(bench.upstreams, (302, 502), strict=False):
        give(bench, status, [upstream] * 9)
        assert 0 < rate(bench, f"answered {status}") <= 0.1


def test_evidence_on_one_site_does_not_silence_an_upstream_on_another(bench):
    first = fault(bench, 2).upstream
    give(bench, None, [first] * 3, "1.test")
    give(bench, 302, [first], "1.test")
    assert rate(bench, "answered 302", "1.test") > 0


def test_when_several_suspects_in_a_row_have_a_fault_the_site_has_changed(bench):
    suspects = bench.upstreams[:2]
    give(bench, 502, suspects * 9)
    assert rate(bench, "answered 502") >= 0.5
    give(bench, 302, suspects * 2)
    assert rate(bench, "answered 302") == 0


def test_a_fault_that_half_of_the_peers_show_is_the_sites(bench):
    give(bench, 503, bench.upstreams * 2)
    assert fault(bench, result=lambda request: request.page(503)).job.outcome is Outcome.SITE_ERROR


def test_a_new_site_is_taken_to_be_like_other_new_ones_and_a_known_one_is_not():
    bench = Bench(specs(30))
    for upstream in bench.upstreams[:3]:
        give(bench, None, [upstream], "known.test")
    for n, upstream in enumerate(bench.upstreams[3:20]):
        give(bench, 403, [upstream], f"{n}.test")
    give(bench, None, bench.upstreams[20:21] * 20, "known.test")
    assert give(bench, 403, bench.upstreams[21:22], "new.test").job.fault is None
    assert give(bench, 403, bench.upstreams[22:23], "known.test").job.fault


def test_a_page_from_a_known_site_is_no_witness_for_a_new_one(bench):
    first, second, *_ = bench.upstreams
    give(bench, None, [first], "new.test")
    give(bench, None, [second])
    assert give(bench, 502, [first], "newer.test").job.outcome is Outcome.SITE_ERROR


def test_an_old_sites_rates_are_steadier_than_a_young_ones(bench):
    give(bench, None, bench.upstreams * 12)
    give(bench, 302, bench.upstreams[:1])
    assert rate(bench, "answered 302") == 0.03


def test_errors_and_empty_pages_do_not_change_a_sites_usual_size(bench):
    bench.start(host="0.test").page(404, size=9)
    assert bench.start(host="0.test").page(size=0).job.site.baseline.size.value == 100


def test_an_empty_tunnel_does_not_change_it_either():
    bench = Bench(specs(1))
    bench.start().transfer()
    assert bench.start().transfer(received=0).job.site.baseline.size.value == 9000


def test_a_session_is_suspected_for_a_common_fault_and_other_jobs_are_not(bench):
    first, second, *others = bench.upstreams
    give(bench, 403, others * 9, "closed.test")
    give(bench, 302, [first])
    give(bench, 403, [first] * 2, "closed.test")
    give(bench, 403, [second] * 2, "closed.test", user="session-b")
    assert [upstream.is_in_doubt for upstream in (first, second)] == [False, True]


@pytest.mark.parametrize("user", ["", "session-a"])
def test_one_oddity_is_a_doubt_but_no_reason_to_ask(bench, user):
    first = give(bench, 302, bench.upstreams[:1], user=user).upstream
    assert (first.is_in_doubt, bench.engine.questions.due()) == (True, [])
    assert not give(bench, None, [first] * 2, user=user).upstream.is_in_doubt


def test_anomalies_do_not_count_against_one_that_cannot_be_asked_about_them():
    bench = known(rotating=True)
    assert not give(bench, 302, bench.upstreams[:1]).upstream.is_in_doubt


@pytest.mark.parametrize(
    ("result", "server_name", "asked"),
    [
        (lambda request: request.page(502), None, True),
        (lambda request: request.page(502), "0.test", False),
        (lambda request: request.transfer(cut=True), None, False),
    ],
)
def test_where_tls_is_opened_only_plain_requests_lead_to_questions(bench, result, server_name, asked):
    bench.load(specs(6), other_sites=SiteRule(intercept=True))
    fault(bench, 3, result=result, server_name=server_name)
    assert bool(bench.engine.questions.due()) == asked


def test_a_tunnel_that_was_left_unopened_leads_to_a_question(bench):
    def cut(request):
        request.job.unopened = "its hello cannot be reproduced"
        return request.transfer(cut=True)

    bench.load(specs(6), other_sites=SiteRule(intercept=True))
    fault(bench, 3, result=cut)
    assert bench.engine.questions.due()


@pytest.mark.parametrize(("options", "user"), [({"rotating": True}, ""), ({}, "lease-x")])
def test_the_faults_of_a_rotating_or_leased_upstream_only_lower_its_rank(options, user):
    bench = known(**options)
    bench.lease(bench.upstreams[0])
    assert (fault(bench, 4, user=user).upstream.is_in_doubt, blocked(bench)) == (True, [])


def test_the_reason_counts_the_faults_that_it_rests_on(bench):
    fault(bench)
    assert "as in 1 of its latest results on 1.test" in fault(bench, host="1.test").job.fault.detail
    first = fault(bench).upstream
    assert ("as in 3 of its latest results on 2 sites" in first.health.detail, first.score.failures) == (
        True,
        1,
    )


def test_evidence_is_kept_for_only_a_few_sites(bench, monkeypatch):
    monkeypatch.setattr(quality, "MAX_SITES", 1)
    fault(bench)
    assert list(fault(bench, host="1.test").upstream.trust.by_site) == ["1.test"]


def test_each_usual_result_takes_away_only_part_of_the_evidence(bench):
    give(bench, None, bench.upstreams * 50)
    first = fault(bench, 2).upstream
    give(bench, None, [first])
    fault(bench, 2)
    assert blocked(bench) == [first]


def faults_to_cool(bench, host="0.test"):
    return next(n for n in range(1, 20) if fault(bench, host=host) and blocked(bench, host))


def forgive(bench, times, host):
    for upstream in islice(cycle(bench.upstreams[2:]), times):
        give(bench, None, bench.upstreams[1:2], host)
        give(bench, 502, [upstream], host)
        give(bench, None, [upstream] * 3, host)


@pytest.mark.parametrize(("since", "needed"), [(100, 7), (2000, 3)])
def test_faults_that_peers_got_over_make_it_take_more_until_they_are_forgotten(bench, since, needed):
    forgive(bench, 20, "0.test")
    give(bench, None, bench.upstreams[1:2] * since)
    assert faults_to_cool(bench) == needed


@pytest.mark.parametrize(("results", "needed"), [(10, 10), (100, 3)])
def test_they_count_on_another_site_only_while_that_is_young(bench, results, needed):
    forgive(bench, 40, "1.test")
    give(bench, None, bench.upstreams[1:2] * results)
    assert faults_to_cool(bench) == needed


def test_faults_on_two_sites_are_forgiven_by_usual_results_on_any(bench):
    first = fault(bench, 2).upstream
    give(bench, None, [first] * 3, "2.test")
    assert fault(bench, host="1.test").upstream.health.state is State.ELIGIBLE


@pytest.mark.parametrize(("user", "level"), [("", 2), ("session-a", 1)])
def test_one_fault_of_a_probe_is_enough_unless_it_is_a_sessions(user, level):
    bench = known()
    distrust(bench)
    bench.wait(60)
    assert fault(bench, user=user).upstream.health.level == level
    bench = known()
    first = fault(bench, 3).upstream
    bench.wait(60)
    first.trust.by_site = None
    assert bench.block_on(fault(bench, user=user).upstream, "0.test").level == level


def test_a_block_of_another_kind_is_no_distrust(bench):
    first = bench.upstreams[0]
    request = bench.start(first, host="0.test").answer()
    bench.block(first, "0.test")
    bench.take(CloseTunnels)
    bench.engine.served(request.job, request.attempt)
    request.transfer(cut=True)
    assert (request.job.outcome, first.score.failures, bench.take(CloseTunnels)) == (Outcome.BROKEN, 0, [])


def test_the_broken_tunnels_of_an_upstream_that_is_distrusted_everywhere_are_closed(bench):
    first = distrust(bench)
    assert bench.take(CloseTunnels) == [CloseTunnels(session="", upstreams={first.id}, only_broken=True)]


def test_a_page_ends_no_cooldown_that_began_meanwhile_or_that_awaits_a_question(bench):
    first = bench.upstreams[0]
    early = bench.start(first, host="0.test")
    fault(bench, 3)
    early.page()
    assert blocked(bench) == [first]
    [(_, question)] = bench.engine.questions.due()
    bench.engine.attribution.questioned(first, question, Answer(False), [Answer(True)])
    assert give(bench, None, [first], "1.test").upstream.health.reason == Kind.WRONG_ANSWER


def test_a_probe_after_bad_results_holds_its_place_only_until_its_result_or_its_end(bench):
    first = distrust(bench)
    bench.wait(60)
    bench.start(first, host="0.test").answer().drop()
    assert first.probe is None
    probe = bench.start(first, host="0.test").answer(502).deliver()
    assert (first.probe, probe.attempt.probes) == (None, ())


def test_any_other_probe_is_over_with_its_first_bytes():
    assert Bench(specs(1)).start().answer().attempt.probes == ()


def test_speed_counts_against_a_doubtful_upstream_and_never_for_it(bench):
    first = bench.start(bench.upstreams[0]).fail(Kind.BODY_CUT).upstream
    costs = []
    for first.score.slowness in 0.5, 1, 2:
        costs.append(first.cost)
    assert costs == pytest.approx([3.4, 3.4, 6.8])


def test_a_page_with_a_rare_fault_is_not_taken_for_the_sites_own(bench):
    def own_page(upstream, host):
        return bench.start(upstream, host=host).page(digest=7, size=10).job.outcome

    first, second, *_ = bench.upstreams
    for upstream in first, second:
        own_page(upstream, "elsewhere.test")
    assert [own_page(upstream, "0.test") for upstream in (first, second)] == [Outcome.BROKEN] * 2


def test_a_fault_that_most_peers_show_raises_no_suspicion_by_itself(bench):
    first = bench.upstreams[0]
    bench.engine.sites.of("0.test").baseline.rates["answered 503"] = 0.6
    assert not give(bench, 503, [first]).upstream.is_in_doubt


def test_a_tunnel_between_two_pages_does_not_hide_that_they_are_the_same(bench):
    first = bench.upstreams[0]
    bench.start(first, host="1.test").page(digest=7, size=10)
    bench.start(first, host="2.test").transfer()
    assert bench.start(first, host="0.test").page(digest=7, size=10).job.outcome is Outcome.BROKEN


def test_an_upstream_with_faults_on_a_site_does_not_set_what_is_usual_there(bench):
    first = fault(bench, 2).upstream
    give(bench, None, [first] * 3, "1.test")
    give(bench, 302, [first])
    assert rate(bench, "answered 302") == 0


def test_a_page_ends_a_stored_block_for_bad_results(bench):
    first = bench.upstreams[0]
    bench.engine.recovery.restore_block("0.test", first.id, Health(State.PROBE, Kind.BAD_RESULTS))
    assert bench.block_on(give(bench, None, [first]).upstream, "0.test") is HEALTHY


def test_an_upstream_that_stays_under_suspicion_adds_only_its_first_fault_to_the_sites_own(bench):
    fault(bench)
    for _ in range(2):
        give(bench, None, [fault(bench).upstream])
    count, _ = bench.engine.sites.of("0.test").baseline.forgiven["answered 502"]
    assert count == 1


def test_a_usual_result_of_a_distrusted_upstream_closes_nothing(bench):
    early = bench.start(bench.upstreams[0], host="0.test")
    distrust(bench)
    bench.take(CloseTunnels)
    assert (early.page().job.outcome, bench.take(CloseTunnels)) == (Outcome.SERVED, [])


def test_a_sessions_fault_is_not_counted_with_the_evidence_from_other_jobs():
    bench = Bench(specs(5))
    for host in ("site.test", "b.test") * 10:
        bench.prove(host=host)
    broken, peer = bench.upstreams[:2]
    bench.pin("a", broken)
    assert bench.start(user="session-a", host="b.test").page(403).job.fault
    for _ in range(3):
        bench.start(broken).page(502)
        bench.start(peer).page()
    assert (broken.health.state, bench.block_on(broken).state) == (State.ELIGIBLE, State.COOLING)
