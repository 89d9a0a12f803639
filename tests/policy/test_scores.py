"""Times and error rates, against those of peers."""

import pytest

from gateway.policy.model.estimates import Median
from gateway.policy.model.failures import Kind, Stage
from tests.policy.bench import Bench, specs


def test_a_median_finds_its_level_quickly_and_then_ignores_outliers():
    median = Median()
    for sample in [8, *[1] * 20]:
        median.add(sample, 0)
    assert median.value == 1
    for sample in [1] * 1000 + [1000] * 3:
        median.add(sample, 0)
    assert median.value == pytest.approx(1.03**3)
    median.add(0.001, 5)
    median.add(1000, 9)
    assert (median.value, median.quick_at) == (pytest.approx(1.03**3), 5)


def test_slowness_and_latency_are_moving_averages():
    bench = Bench(specs(1))
    for seconds in 1, 1, 1, 16:
        score = bench.start().succeed(seconds=seconds).upstream.score
    assert (score.slowness, score.latency) == pytest.approx((2, 4.75), rel=0.01)


@pytest.mark.parametrize(("visits", "slowness"), [(1, 10), (3, 1)])
def test_a_site_has_its_own_usual_time_from_its_third_answer(visits, slowness):
    bench = Bench(specs(2))
    first, second = bench.upstreams
    for _ in range(300):
        bench.start(first, host="quick.test").succeed(seconds=1)
    for _ in range(visits):
        bench.start(first).succeed(seconds=10)
    assert bench.start(second).succeed(seconds=10).upstream.score.slowness == pytest.approx(slowness, rel=0.1)


def test_a_busy_site_does_not_set_the_usual_time_for_new_ones():
    bench = Bench(specs(1))
    for seconds in [1] * 32 + [9] * 200:
        bench.start().succeed(seconds=seconds)
    assert bench.engine.scores.medians[Stage.RESPONSE].value == 1


def test_each_answer_halves_the_error_rate_and_the_first_clears_it():
    bench = Bench(specs(1))
    rates = []
    for _ in range(2):
        bench.start().fail(Kind.BODY_CUT)
        rates.append(bench.serve().score.error_rate)
    assert (rates, bench.engine.scores.unsaved) == ([0, 0.15], set(bench.upstreams))


@pytest.mark.parametrize(("alive", "screened"), [(False, None), (True, True)])
def test_an_answer_ends_only_what_a_failed_screening_showed(alive, screened):
    bench = Bench(specs(1))
    bench.engine.recovery.screened(bench.upstreams[0], alive=alive)
    assert bench.serve().score.screened is screened
