"""The breaker of an upstream."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.policy.model.breaker import State
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.rules import Cooldown
from tests.policy.bench import Bench, specs

MOVES = {
    "fail": {(State.ELIGIBLE, State.COOLING), (State.PROBE, State.COOLING), (State.PROBE, State.DISABLED)},
    "wait": {(State.COOLING, State.PROBE), (State.DISABLED, State.PROBE)},
    "succeed": {(state, State.ELIGIBLE) for state in State if state is not State.ELIGIBLE},
    "disable": {(state, State.DISABLED) for state in State},
    "enable": {(state, State.ELIGIBLE) for state in State if state is not State.ELIGIBLE},
}
steps = st.tuples(
    st.sampled_from(["fail", "wait"] * 6 + list(MOVES)),
    st.sampled_from([Kind.CONNECT_REFUSED, Kind.PROXY_AUTH, Kind.PROXY_THROTTLED]),
    st.floats(0, 2000),
)


def trip(bench, kind, **details):
    """Returns how long the first upstream then cools."""
    upstream = bench.upstreams[0]
    bench.engine.cooldowns.trip(upstream, Failure(kind, Stage.CONNECT, "", **details), bench.now)
    return upstream.health.until and upstream.health.until - bench.now


def without_jitter():
    bench = Bench(specs(2))
    bench.env.random.random = lambda: 0
    return bench


@given(st.lists(steps, max_size=80))
def test_any_history_makes_only_listed_moves_and_bounded_waits(history):
    bench = Bench(specs(1))
    [upstream] = bench.upstreams
    for action, kind, seconds in history:
        old = upstream.health
        if action == "fail":
            trip(bench, kind)
        elif action == "wait":
            bench.wait(seconds)
        elif action == "succeed":
            bench.engine.cooldowns.recover(upstream, bench.now, "")
        else:
            bench.engine.set_disabled(upstream, action == "disable")
        new = upstream.health
        assert new is old or (old.state, new.state) in MOVES[action]
        assert new is old or not old.disabled_by_operator or action == "enable"
        if new.state is State.COOLING:
            assert 0 < new.until - new.since <= 300 + 1e-6
        if new.state is State.DISABLED and not new.disabled_by_operator:
            assert new.until is not None


def test_cooldowns_double_to_the_maximum_and_then_disable():
    bench, waits = without_jitter(), []
    for _ in range(11):
        waits.append(trip(bench, Kind.CONNECT_REFUSED))
        state = bench.upstreams[0].health.state
        bench.wait(waits[-1])
    assert (waits, state) == ([10, 20, 40, 80, 160, 300, 300, 300, 300, 300, 1800], State.DISABLED)


def test_a_cooldown_ends_at_its_deadline_and_no_sooner():
    bench = without_jitter()
    trip(bench, Kind.CONNECT_REFUSED)
    bench.wait(9.75)
    assert bench.upstreams[0].health.state is State.COOLING
    bench.wait(0.25)
    assert bench.upstreams[0].health.state is State.PROBE


def test_rejected_credentials_cool_for_the_maximum_and_throttling_briefly():
    kinds = (Kind.PROXY_AUTH, Kind.PROXY_QUOTA, Kind.PROXY_THROTTLED)
    assert [trip(without_jitter(), kind) for kind in kinds] == [300, 300, 1]


def test_only_a_throttle_may_name_its_wait_and_only_up_to_the_base():
    assert [trip(without_jitter(), Kind.PROXY_THROTTLED, retry_after=s) for s in (3, 60)] == [3, 10]
    assert trip(without_jitter(), Kind.PROXY_AUTH, retry_after=3) == 300


def test_an_attempt_from_before_a_cooldown_does_not_end_it():
    bench = Bench(specs(1))
    job = bench.job()
    attempt = bench.pick(job)
    bench.wait(1)
    trip(bench, Kind.CONNECT_REFUSED)
    assert bench.succeed(job, attempt).health.state is State.COOLING


def test_an_earlier_cooldowns_deadline_does_not_end_a_later_one():
    bench = without_jitter()
    trip(bench, Kind.CONNECT_REFUSED)
    bench.engine.set_disabled(bench.upstreams[0], False)
    trip(bench, Kind.PROXY_AUTH)
    bench.wait(10)
    assert bench.upstreams[0].health.state is State.COOLING


def test_rejected_credentials_disable_after_five_failed_probes():
    bench, waits = without_jitter(), []
    for _ in range(6):
        waits.append(trip(bench, Kind.PROXY_AUTH))
        bench.wait(waits[-1])
    assert waits == [300] * 5 + [1800]


def test_throttles_neither_lengthen_the_next_cooldown_nor_disable():
    bench = without_jitter()
    for _ in range(9):
        bench.wait(trip(bench, Kind.PROXY_THROTTLED))
    assert trip(bench, Kind.CONNECT_REFUSED) == 10


def test_a_lone_endpoint_cools_briefly_for_its_first_rejection():
    bench, waits = Bench(specs(1)), []
    for kind in Kind.PROXY_AUTH, Kind.PROXY_QUOTA:
        waits.append(trip(bench, kind))
        bench.wait(1)
    assert waits == pytest.approx([1, 300], rel=0.1)


@pytest.mark.parametrize("proven", [True, False])
def test_a_job_sits_out_a_stray_rejection_from_an_endpoint_that_has_worked(proven):
    bench = Bench(specs(1))
    if proven:
        bench.prove()
    request = bench.start().fail(Kind.PROXY_AUTH)
    assert bench.start().wait == 0.1
    assert request.retry().job.spent == 2 if proven else request.refusal().status == 503


def test_each_cooldown_ends_in_its_turn():
    bench = without_jitter()
    for upstream in bench.upstreams:
        bench.start(upstream).fail(seconds=5)
    for upstream in bench.upstreams:
        bench.wait(5)
        assert upstream.health.state is State.PROBE


def test_the_first_failure_is_no_failed_probe_even_if_its_cooldown_is_the_longest():
    bench = Bench(specs(2), cooldown=Cooldown(max=10, disable_after=1))
    assert trip(bench, Kind.WRONG_ANSWER) <= 10


def test_an_eligible_upstream_has_nothing_to_recover_from():
    bench = Bench(specs(1))
    bench.engine.cooldowns.recover(bench.upstreams[0], bench.now, "")
    assert not bench.events
