"""Telling our own outage from the failure of upstreams."""

import pytest

from gateway.policy.model.breaker import State
from gateway.policy.model.events import Notice
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.spec import Spec
from gateway.policy.model.upstream import Standing
from tests.policy.bench import Bench, specs, states

REFUSED = Failure(Kind.CONNECT_REFUSED, Stage.CONNECT, "")


@pytest.fixture
def bench():
    bench = Bench(specs(6))
    bench.prove(*bench.upstreams[:5])
    bench.wait(60)
    return bench


def fail(bench, how_many, kind=Kind.CONNECT_REFUSED):
    for upstream in bench.upstreams[:how_many]:
        bench.start(upstream).fail(kind).finish("failed")


def sweep(bench, reached=(), failure=REFUSED):
    network = bench.engine.network
    bench.wait(0.01)
    bench.engine.attribution.swept(
        {u: None if u in reached else failure for u in network.to_sweep()},
        bench.now,
        of_whole_pool=network.is_failing(),
    )


@pytest.mark.parametrize(
    ("size", "failed", "kind", "swept"),
    [
        (6, 3, Kind.CONNECT_REFUSED, 6),
        (6, 2, Kind.CONNECT_REFUSED, 0),
        (6, 3, Kind.BAD_REPLY, 0),
        (2, 2, Kind.PROXY_DNS, 2),
        (1, 1, Kind.CONNECT_REFUSED, 0),
    ],
)
def test_failed_connects_in_a_row_call_for_a_sweep(size, failed, kind, swept):
    bench = Bench(specs(size))
    fail(bench, failed, kind)
    assert len(bench.engine.network.to_sweep()) == swept


def test_a_disabled_upstream_is_not_dialled(bench):
    fail(bench, 3)
    bench.engine.set_disabled(bench.upstreams[4], True)
    assert bench.upstreams[4] not in bench.engine.network.to_sweep()


def test_a_sweep_that_gets_through_cools_the_proven_ones_that_failed_and_frees_those_reached(bench):
    fail(bench, 3)
    sweep(bench, reached=[bench.upstreams[0], bench.upstreams[4]])
    assert states(bench.upstreams) == ["eligible", "cooling", "cooling", "cooling", "eligible", "eligible"]
    assert (bench.engine.network.outage, bench.engine.network.to_sweep()) == (None, [])


def test_an_outage_fails_fast_and_its_end_undoes_only_its_own_cooldowns(bench):
    *_, older, broken, last = bench.upstreams
    bench.start(older).fail()
    bench.wait(6)
    bench.prove(last)
    bench.start(broken).fail(Kind.BAD_REPLY)
    fail(bench, 3)
    sweep(bench)
    assert bench.take(Notice) == [
        Notice("local outage: no upstream can be reached, so our own network is down")
    ]
    assert not bench.engine.can_serve()
    request = bench.start()
    assert "our own network" in str(bench.refusal())
    request.open()
    assert states(bench.upstreams) == ["eligible"] * 3 + ["cooling", "cooling", "eligible"]
    assert (bench.engine.can_serve(), len(bench.take(Notice))) == (True, 1)


def test_in_an_outage_one_request_a_second_tries_an_eligible_upstream(bench):
    bench.load(specs(9))
    fail(bench, 3)
    sweep(bench)
    assert bench.start().upstream.health.state is State.ELIGIBLE
    assert bench.refusal().retry_after == 1
    assert not list(bench.engine.search.to_screen(9))
    bench.load(specs(10))
    assert bench.engine.network.outage is None


def test_with_one_host_the_outage_may_be_that_hosts():
    bench = Bench([Spec("http", "192.0.2.1", port) for port in (1, 2, 3)])
    fail(bench, 3)
    sweep(bench)
    assert "either 192.0.2.1 or our own" in bench.engine.network.outage


def test_a_sweep_that_ran_out_of_descriptors_shows_nothing(bench):
    fail(bench, 3)
    sweep(bench, failure=Failure(Kind.LOCAL_RESOURCE, Stage.CONNECT, ""))
    assert (bench.engine.network.outage, bench.upstreams[4].health.state) == (None, State.ELIGIBLE)


def test_a_connect_during_the_sweep_shows_that_there_is_no_outage(bench):
    fail(bench, 3)
    network, began = bench.engine.network, bench.now
    bench.engine.recovery.screened(bench.upstreams[5], alive=True)
    fail(bench, 3)
    bench.engine.attribution.swept(dict.fromkeys(bench.upstreams, REFUSED), began - 1, of_whole_pool=True)
    assert network.outage is None


def test_after_a_short_outage_those_that_failed_are_dialled_once_more(bench):
    fail(bench, 3)
    bench.prove(*bench.upstreams[2:4])
    assert set(bench.engine.network.to_sweep()) == set(bench.upstreams[:2])
    sweep(bench)
    assert (bench.engine.network.outage, bench.engine.network.to_sweep()) == (None, [])


def test_after_a_few_failures_nothing_is_dialled_again(bench):
    fail(bench, 2)
    bench.prove(bench.upstreams[3])
    assert bench.engine.network.to_sweep() == []


def test_only_so_many_failing_upstreams_are_noted():
    bench = Bench(specs(200))
    fail(bench, 199)
    bench.prove(bench.upstreams[199])
    assert len(bench.engine.network.to_sweep()) == 128


def test_screening_only_ranks(bench):
    bench.load(specs(7))
    proven, *_, alive, dead = bench.upstreams
    fail(bench, 3)
    for upstream in proven, dead, bench.upstreams[4]:
        bench.engine.recovery.screened(upstream, alive=False)
    assert len(bench.engine.network.to_sweep()) == 7
    bench.engine.recovery.screened(alive, alive=True)
    assert (alive.standing, dead.standing, dead.health.state) == (
        Standing.SCREENED,
        Standing.SUSPECT,
        "eligible",
    )
    assert [upstream.score.error_rate for upstream in bench.upstreams[4:]] == [0, 0, 0.9]


def test_the_end_of_an_outage_also_undoes_connects_that_were_under_way_at_its_start(bench):
    bench.start(bench.upstreams[3]).fail()
    bench.wait(2)
    bench.prove(bench.upstreams[4])
    fail(bench, 3)
    sweep(bench)
    assert not bench.engine.can_serve()
    bench.engine.network.connected(bench.now)
    assert bench.upstreams[3].health.state is State.ELIGIBLE


def test_in_an_outage_nothing_can_serve_though_some_are_eligible(bench):
    bench.load(specs(9))
    fail(bench, 3)
    sweep(bench)
    assert not bench.engine.can_serve()


def test_a_failed_redial_is_no_outage_whatever_fails_meanwhile(bench):
    fail(bench, 3)
    bench.prove(bench.upstreams[4])
    redialled = dict.fromkeys(bench.engine.network.to_sweep(), REFUSED)
    bench.wait(1)
    fail(bench, 3)
    bench.engine.attribution.swept(redialled, bench.now, of_whole_pool=False)
    assert bench.engine.network.outage is None
