"""Results against those of peers."""

from functools import partial
from random import Random
from types import SimpleNamespace

import pytest

from gateway.policy.model.breaker import HEALTHY, State
from gateway.policy.model.events import BlockChanged, CloseTunnels, Transition
from gateway.policy.model.failures import Kind, Stage
from gateway.policy.model.results import NO_EVIDENCE, Outcome, Page, Transfer
from gateway.policy.model.upstream import POOR
from tests.policy.bench import Bench, Request, specs, states
from tests.policy.crowd import Crowd

FAULTS = {
    "answered 502": lambda request: request.page(502),
    "answered 400": lambda request: request.page(400),
    "trickled": lambda request: request.page(waited=2),
    "carried nothing": lambda request: request.transfer(sent=7, received=0),
    "cut the tunnel,": lambda request: request.transfer(cut=True),
    "cut the tunnel early": lambda request: request.transfer(received=500, cut=True),
    "was far slower than a page": lambda request: request.transfer(2, received=500, closed=False),
}


def good(request, like=""):
    return request.page() if "answered" in like or like == "trickled" else request.transfer()


def run(bench, how_many, result, sites=1, **request):
    return [result(bench.start(host=f"{n % sites}.test", **request)) for n in range(how_many)]


def blocked(bench, host="0.test"):
    return [upstream for upstream in bench.upstreams if bench.block_on(upstream, host).until]


@pytest.mark.parametrize("sites", [1, 5, 10**6])
@pytest.mark.parametrize("sign", FAULTS)
def test_broken_upstreams_are_found_within_300_requests(sign, sites):
    bench = Bench(specs(40), strategy="round_robin")
    broken = bench.upstreams[:8]
    sites += 2 if sites == 5 else 0  # With five, each upstream's turn would always fall on the same site.
    requests = run(bench, 600, lambda r: FAULTS[sign](r) if r.upstream in broken else good(r, sign), sites)
    assert [request.upstream in broken for request in requests[300:]].count(True) <= 9
    assert not set(blocked(bench)) - set(broken)
    assert states(bench.upstreams[8:]) == [State.ELIGIBLE] * 32
    details = [
        event.health.detail if sites == 1 else event.new.detail
        for event in bench.take(BlockChanged if sites == 1 else Transition)
    ]
    assert details and all(
        detail.startswith(f"it {sign.strip(',')}") for detail in details if detail[:2] == "it"
    )


@pytest.mark.parametrize("sites", [1, 5])
@pytest.mark.parametrize("clients", [4, 16])
@pytest.mark.parametrize("patience", [1, 3, 8])
def test_upstreams_that_trickle_spoil_few_pages_however_long_clients_wait(patience, clients, sites):
    crowd = Crowd(40, broken=8, seed=patience + clients + sites)
    crowd.run(partial(crowd.tunnel, patience=patience), clients, 5500, sites)
    assert (crowd.share_wrong(100) <= 0.05, crowd.share_wrong(4000) < 0.005) == (True, True)
    assert not crowd.wrongly_cooled


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("sites", [1, 5, 10**6])
@pytest.mark.parametrize("rate", [0.02, 0.15, 0.4, 0.9])
def test_errors_that_fall_at_random_cost_no_upstream(rate, sites, size):
    bench, random = Bench(specs(size)), Random(1)
    run(bench, 2000, lambda request: request.page(503 if random.random() < rate else None), sites)
    assert sum(upstream.score.failures for upstream in bench.upstreams) == 0


@pytest.mark.parametrize("sites", [1, 5])
def test_nor_do_they_from_cold_with_many_clients(sites):
    for seed in range(25):
        crowd = Crowd(20, broken=0, seed=seed)
        assert not crowd.run(partial(crowd.page, rate=0.2), 16, 300, sites).wrongly_cooled


def test_broken_upstreams_are_still_found_on_a_site_that_errors_at_random():
    crowd = Crowd(40, broken=8, seed=1)
    crowd.run(partial(crowd.page, rate=0.2), 1, 1500)
    assert (set(blocked(crowd)), crowd.wrongly_cooled) == (crowd.broken, [])


@pytest.mark.parametrize("size", [2, 3, 40])
def test_an_outage_of_the_site_costs_nobody(size):
    bench = Bench(specs(size))
    for status in None, 503, None, 503:
        requests = run(bench, 100, lambda request, status=status: request.page(status))
    assert (blocked(bench), requests[-1].job.outcome) == ([], Outcome.SITE_ERROR)


@pytest.fixture
def bench():
    bench = Bench(specs(4), strategy="round_robin")
    bench.env.random.random = lambda: 0
    for host in "0.test", "1.test":
        for upstream in bench.upstreams * 3:
            bench.start(upstream, host=host).page()
    return bench


def fault(bench, times=1, host="0.test", result=FAULTS["answered 502"], **request):
    """The first upstream has a fault, after a peer has done better."""
    for _ in range(times):
        bench.start(bench.upstreams[1], host=host).page()
        last = result(bench.start(bench.upstreams[0], host=host, **request))
    return last


def test_faults_on_one_site_cool_there_alone_and_only_a_whole_result_ends_that(bench):
    first = bench.upstreams[0]
    assert (fault(bench, 2).job.outcome, blocked(bench)) == (Outcome.SITE_ERROR, [])
    for wait in 60, 120:
        assert fault(bench).job.outcome is Outcome.BROKEN
        health = bench.block_on(first, "0.test")
        assert (health.until - bench.now, first.health.state) == (pytest.approx(wait), State.ELIGIBLE)
        bench.wait(wait + 1)
    assert health.detail.startswith("it answered 502, as in 4 of its latest results on 0.test and ")
    probe = bench.start(first, host="0.test").answer()
    assert (bench.engine.blocks.get("0.test", first.id).probe, first.score.failures) == (probe.attempt, 2)
    probe.deliver()
    assert (bench.block_on(first, "0.test"), probe.attempt.probes) == (HEALTHY, ())


def test_faults_on_several_sites_cool_everywhere_with_no_last_resort(bench):
    first, *others = bench.upstreams
    fault(bench, 2)
    fault(bench, host="1.test")
    assert (first.health.reason, first.health.until - bench.now) == ("bad_results", pytest.approx(60))
    for upstream in others:
        bench.engine.set_disabled(upstream, True)
    assert bench.refusal().status == 503
    bench.wait(61)
    probe = bench.start(host="0.test").answer()
    assert (first.health.state, first.probe) == (State.PROBE, probe.attempt)
    probe.deliver().finish()
    assert first.health.state is State.ELIGIBLE


def test_one_fault_of_a_probe_cools_again(bench):
    fault(bench, 2)
    fault(bench, host="1.test")
    bench.wait(61)
    bench.upstreams[0].trust.evidence = NO_EVIDENCE
    assert fault(bench).upstream.health.level == 2


def test_usual_results_take_the_evidence_away_but_only_on_their_own_site(bench):
    first = bench.upstreams[0]
    run(bench, 300, Request.page)
    for _ in range(3):
        fault(bench)
        for _ in range(3):
            bench.start(first, host="0.test").page()
    assert (blocked(bench), first.trust.by_site, first.trust.suspicion) == ([], {}, 0)
    for _ in range(8):
        fault(bench)
        for _ in range(3):
            bench.start(first, host="1.test").page()
    assert (blocked(bench), first.health.state) == ([first], State.ELIGIBLE)


def test_two_trickles_are_enough_and_the_first_lowers_the_rank(bench):
    first = fault(bench, result=FAULTS["trickled"]).upstream
    assert (first.cost > POOR, blocked(bench)) == (True, [])
    fault(bench, result=FAULTS["trickled"])
    assert blocked(bench) == [first]


def test_a_quick_fault_leaves_the_rank_alone_so_that_it_is_soon_decided(bench):
    assert fault(bench).upstream.cost < POOR


def test_faults_with_no_better_result_between_count_once(bench):
    fault(bench)
    for _ in range(9):
        request = bench.start(bench.upstreams[0], host="0.test").page(502)
    assert (blocked(bench), request.job.outcome) == ([], Outcome.SITE_ERROR)


def test_a_sessions_faults_only_lower_the_rank(bench):
    first = fault(bench, 9, user="session-a").upstream
    assert (blocked(bench), first.cost > POOR) == ([], True)


def test_blocks_are_no_evidence(bench):
    for n in range(9):
        request = fault(bench, host=f"new{n}.test", result=lambda request: request.page(429))
    assert (request.upstream.health.state, request.job.outcome) == (State.ELIGIBLE, Outcome.BLOCKED)


def test_the_same_page_for_every_site_is_a_fault_unless_peers_do_that_too():
    for same, cooling in (slice(1), 1), (slice(8), 0):
        bench = Bench(specs(8), strategy="round_robin")
        run(
            bench,
            200,
            lambda r, b=bench, s=same: (
                r.page(digest=7, size=10) if r.upstream in b.upstreams[s] else r.page()
            ),
            5,
        )
        assert states(bench.upstreams).count(State.COOLING) == cooling


def test_a_suspect_gains_nothing_by_its_speed(bench):
    first = bench.upstreams[0]
    first.score.slowness = 0.5
    assert first.cost == 0.5
    assert fault(bench).upstream.cost >= 1


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        (lambda request: request.transfer(), Outcome.SERVED),
        (lambda request: request.transfer(2, sent=80, received=0, closed=False), Outcome.SERVED),
        (lambda request: request.transfer(2, received=500, quiet=1.9, closed=False), Outcome.SERVED),
        (lambda request: request.transfer(2, received=10**6, closed=False), Outcome.SERVED),
        (lambda request: request.transfer(2, received=0, closed=False), Outcome.BROKEN),
        (lambda request: request.transfer(2, sent=0, received=0, closed=False), Outcome.BROKEN),
        (lambda request: request.page(size=10**6, waited=9), Outcome.SERVED),
        (lambda request: request.page(404), Outcome.SERVED),
        (lambda request: request.page(403), Outcome.SITE_ERROR),
    ],
)
def test_what_counts_as_the_page(bench, result, outcome):
    bench.start(bench.upstreams[1], host="0.test").transfer()
    for _ in range(20):
        bench.start(bench.upstreams[2], host="0.test").transfer()
    assert result(bench.start(bench.upstreams[0], host="0.test")).job.outcome is outcome


def test_a_tunnel_that_is_cut_after_the_handshake_is_broken_even_with_no_peer():
    assert Bench(specs(1)).start().transfer(received=0, cut=True).job.outcome is Outcome.BROKEN
    assert Bench(specs(1)).start().transfer(received=0).job.outcome is Outcome.SERVED


def test_a_session_leaves_a_distrusted_upstream_unless_it_is_strict(bench):
    for name in "ab":
        bench.pin(name, bench.upstreams[0])
        bench.serve(user=f"session-{name}", host="1.test")
    first = fault(bench, 3).upstream
    assert bench.start(user="session-b,strict", host="0.test").upstream is first
    assert bench.start(user="session-a", host="0.test").upstream is not first


@pytest.mark.parametrize(("received", "late"), [(0, True), (10**6, False)])
def test_an_upstream_with_an_overdue_tunnel_ranks_last_until_that_turns_out_well(bench, received, late):
    request = bench.start(host="0.test").open().answer()
    began = bench.now
    bench.wait(0.2)
    transfer = Transfer(began, bench.now if received else began, 3000, 200, received)
    bench.engine.results.lagged(request.job, request.attempt, transfer)
    assert (request.upstream.cost > POOR) == late
    bench.engine.results.transferred(
        request.job, request.attempt, Transfer(bench.now, bench.now, 3000, 200, 100)
    )
    assert request.upstream.load.late == 0


def test_broken_tunnels_are_closed_once_their_upstream_is_distrusted(bench):
    def trickle(request):
        return request.transfer(2, received=0, closed=False)

    fault(bench, 2, result=trickle)
    assert not bench.take(CloseTunnels)
    first = fault(bench, result=trickle).upstream
    assert bench.take(CloseTunnels) == [CloseTunnels(session="", upstreams={first.id}, only_broken=True)]


@pytest.mark.parametrize(("size", "late"), [(10, 1), (1000, 0)])
def test_a_plain_body_is_overdue_only_while_it_is_smaller_than_the_sites_pages(bench, size, late):
    request = bench.start(host="0.test").answer()
    bench.engine.results.body_lagged(request.job, request.attempt, size)
    assert request.upstream.load.late == late


@pytest.mark.parametrize("status", [204, 304, 404])
def test_empty_and_missing_pages_are_nobodys_fault(status):
    bench, random = Bench(specs(10)), Random(1)

    def result(request):
        if random.random() > 0.3:
            return request.page()
        request.answer(404 if status == 404 else None)
        bench.engine.served(request.job, request.attempt)
        bench.engine.results.delivered(request.job, request.attempt, Page(status, 0, 0))
        return request.finish()

    assert {request.job.outcome for request in run(bench, 2000, result, 20)} == {Outcome.SERVED}
    assert not bench.take(Transition) and not bench.engine.blocks.by_site


@pytest.mark.parametrize(("pieces", "outcome"), [(9, Outcome.BROKEN), (2, Outcome.SERVED)])
def test_a_client_that_gave_up_on_a_trickle_differs_from_one_that_got_a_slow_page(bench, pieces, outcome):
    request = bench.start(bench.upstreams[0], host="0.test")
    assert request.transfer(5, received=50, pieces=pieces).job.outcome is outcome


def test_a_page_that_comes_after_its_client_has_left_is_not_served():
    for result in Request.page, lambda request: request.transfer(received=0, sent=0):
        request = Bench(specs(1)).start()
        request.job.client, request.job.queued = SimpleNamespace(eof=True), True
        assert (result(request).job.outcome, request.engine.stats.abandoned) == (None, 1)


def test_new_upstreams_that_only_give_errors_are_decided_early():
    bench = Bench(specs(40))
    broken = bench.upstreams[::5]
    requests = run(bench, 600, lambda request: request.page(502 if request.upstream in broken else None))
    assert not [request for request in requests[300:] if request.upstream in broken]


def test_a_page_that_trickles_through_every_upstream_is_not_served_until_it_is_whole():
    request = Bench(specs(2)).start().answer()
    request.engine.served(request.job, request.attempt)
    request.engine.results.trickled(request.job, request.attempt, Page(200, 10, 0, waited=5))
    request.fail(Kind.BODY_CUT, stage=Stage.BODY).finish("cut")
    assert (request.engine.stats.served, request.engine.stats.failed) == (0, 1)


def test_one_page_under_two_names_is_no_fault_when_peers_give_it_too():
    bench = Bench(specs(10))
    for number in range(400):
        request = bench.start(host=f"{bench.env.random.randrange(2)}.test").page(digest=7, url=number)
        assert request.job.outcome is Outcome.SERVED


def test_a_page_that_shows_the_exits_address_on_two_sites_is_no_fault():
    bench = Bench(specs(10))
    requests = [bench.start(host=f"{bench.env.random.randrange(2)}.test") for _ in range(300)]
    outcomes = [request.page(digest=request.upstream.spec.port).job.outcome for request in requests]
    assert set(outcomes[2:]) == {Outcome.SERVED}
    assert set(states(bench.upstreams)) == {State.ELIGIBLE}


def test_a_page_that_came_through_verified_tls_is_not_the_upstreams_own():
    bench = Bench(specs(10))
    for number in range(100):
        request = bench.start(host=f"{number % 3}.test", server_name="site.test")
        digest = 1 if request.upstream is bench.upstreams[0] else 2 + number
        assert request.page(digest=digest, size=10 if digest == 1 else 100).job.outcome is Outcome.SERVED


def test_a_sites_own_errors_are_not_called_broken():
    bench = Bench(specs(10))
    requests = run(bench, 300, lambda request: request.page(500 if bench.env.random.random() < 0.1 else None))
    assert {request.job.outcome for request in requests} == {Outcome.SERVED, Outcome.SITE_ERROR}


@pytest.mark.parametrize(("closed", "outcome"), [(True, None), (False, Outcome.SERVED)])
def test_with_no_peer_a_sessions_trickle_counts_against_its_pin_once_its_client_gives_up(closed, outcome):
    request = Bench(specs(2)).start(user="session-a")
    job = request.transfer(20, received=50, pieces=9, closed=closed).job
    assert (job.session.failover.strikes, job.outcome) == (int(closed), outcome)


def test_with_no_peer_and_no_session_a_trickle_is_the_sites():
    assert Bench(specs(2)).start().transfer(20, received=50, pieces=9).job.outcome is Outcome.SERVED


def test_a_sessions_trickle_is_broken_when_peers_are_quick(bench):
    request = bench.start(host="0.test", user="session-a")
    assert request.transfer(20, received=50, pieces=9).job.outcome is Outcome.BROKEN


def test_an_upstream_is_no_witness_against_itself():
    bench = Bench(specs(2))
    for _ in range(20):
        bench.start(bench.upstreams[0]).page()
    bench.wait(1)
    assert bench.start(bench.upstreams[0]).transfer(20, received=50, pieces=9).job.outcome is Outcome.SERVED


def test_a_page_from_a_busy_site_is_no_witness_for_a_new_one():
    bench = Bench(specs(2))
    for upstream in [bench.upstreams[0]] * 20 + [bench.upstreams[1]]:
        bench.start(upstream).page()
    request = bench.start(bench.upstreams[0], host="new.test")
    assert request.transfer(20, received=50, pieces=9).job.outcome is Outcome.SERVED


def test_a_sessions_tunnel_that_is_not_tls_is_served(bench):
    request = bench.start(user="session-a").open()
    bench.engine.results.transferred(request.job, request.attempt, None)
    assert request.job.outcome is Outcome.SERVED
