"""The guard against a lockout."""

import pytest

from gateway.policy.model.breaker import HEALTHY, Health, State
from gateway.policy.model.events import AccountChanged, Notice
from gateway.policy.model.failures import Kind
from gateway.policy.model.upstream import Standing
from tests.policy.bench import Bench, specs, states


def account(size, **options):
    bench = Bench(specs(size, username=options.pop("username", "al"), password="pw", **options))
    return bench, bench.upstreams[0].account


def reject(bench, upstreams, kind=Kind.PROXY_AUTH, **request):
    for upstream in upstreams:
        bench.start(upstream, **request).fail(kind).finish("failed")


def paused(size=9):
    bench, its = account(size)
    reject(bench, bench.upstreams[:5])
    return bench, its


@pytest.mark.parametrize(("size", "needed"), [(3, 3), (4, 4), (9, 5)])
def test_rejections_in_a_row_pause_the_account(size, needed):
    bench, its = account(size)
    reject(bench, bench.upstreams[: needed - 1] * 2)
    assert not its.paused
    assert not bench.take(Notice)
    reject(bench, [bench.upstreams[needed - 1]])
    assert (its.paused, {u.standing for u in bench.upstreams}) == (True, {Standing.COOLING})
    assert [type(event) for event in bench.events[-2:]] == [AccountChanged, Notice]
    assert f"{size} in a paused account (proxy_auth)" in str(bench.refusal())


def test_other_failures_and_upstreams_with_no_login_pause_nothing():
    bench, its = account(9)
    reject(bench, bench.upstreams, Kind.BAD_REPLY)
    assert not its.paused
    bench = Bench(specs(9))
    reject(bench, bench.upstreams)
    assert not bench.engine.accounts.paused


def test_the_endpoint_that_last_worked_is_asked_after_two_rejections():
    bench, its = account(20)
    *others, last = bench.prove()
    reject(bench, others[:1])
    assert its.next_up is None
    reject(bench, others[1:2])
    assert its.next_up is last
    request = bench.start()
    assert (request.upstream, its.next_up, its.probe) == (last, None, None)
    request.succeed()
    assert (its.rejected, last.standing) == ((), Standing.READY)


def test_a_success_elsewhere_ends_the_doubt():
    bench, its = account(20)
    *others, last = bench.prove()
    reject(bench, others[:2])
    bench.start(others[5]).open()
    assert (its.next_up, last.standing) == (None, Standing.READY)


@pytest.mark.parametrize("asked", [True, False])
def test_it_takes_seven_rejections_unless_the_one_that_worked_is_among_five(asked):
    bench, its = account(20)
    *others, last = bench.prove()
    if not asked:
        bench.start(last).fail()
    order = [last, *others] if asked else others
    reject(bench, order[: 4 if asked else 6])
    assert (its.paused, its.next_up) == (False, None)
    reject(bench, [others[10]])
    assert its.paused


@pytest.mark.parametrize("kind", [Kind.PROXY_AUTH, Kind.TUNNEL_REFUSED])
def test_probes_go_round_singly_and_back_off(kind):
    (bench, its), times = paused(), []
    began = bench.now
    while len(times) < 4:
        bench.wait(0.25)
        if its.next_up:
            request = bench.start()
            assert (request.upstream.health.state, its.probe) == (State.ELIGIBLE, request.attempt)
            bench.wait(0)
            assert its.next_up is None
            request.fail(kind, 0).finish("failed")
            times.append(bench.now - began)
    assert times == pytest.approx([2, 6, 14, 30], rel=0.13)
    assert (its.health.reason, its.health.detail) == ("proxy_auth", "simulated")


def test_only_the_chosen_endpoint_is_the_accounts_probe():
    bench, its = paused()
    bench.wait(2)
    chosen = its.next_up
    bench.start(bench.upstreams[0])
    assert (its.probe, its.next_up) == (None, chosen)


def test_a_success_lifts_the_pause_and_has_the_rejected_endpoints_probed():
    bench, its = account(9)
    bench.start(bench.upstreams[5]).fail()
    reject(bench, bench.upstreams[:5])
    bench.events.clear()
    bench.wait(2)
    assert not bench.take(AccountChanged)
    bench.start().succeed()
    assert states(bench.upstreams) == [State.PROBE] * 5 + [State.COOLING] + [State.ELIGIBLE] * 3
    assert (its.paused, bench.engine.accounts.paused) == (False, set())
    assert "works again" in bench.events[-1].text
    assert bench.take(AccountChanged)
    assert Standing.COOLING not in {upstream.standing for upstream in bench.upstreams[6:]}


def test_a_rejected_endpoint_whose_probe_lifts_the_pause_is_eligible():
    bench, _ = paused(5)
    bench.wait(2)
    assert bench.start().succeed().upstream.health.state is State.ELIGIBLE


def test_a_success_in_an_account_that_is_not_paused_says_nothing():
    bench, _ = account(9)
    reject(bench, bench.upstreams[:1])
    bench.prove(bench.upstreams[1])
    assert (bench.upstreams[0].health.state, bench.take(Notice)) == (State.COOLING, [])


def test_late_rejections_do_not_pause_again():
    bench, its = account(12)
    late = [bench.start(upstream) for upstream in bench.upstreams[6:11]]
    reject(bench, bench.upstreams[:5])
    bench.prove(bench.upstreams[11])
    bench.events.clear()
    for request in late:
        request.fail(Kind.PROXY_AUTH)
    bench.prove(bench.upstreams[11])
    assert (its.paused, bench.take(Notice)) == (False, [])


def test_enable_has_the_endpoint_tried_at_once_and_singly():
    bench, _ = paused()
    last = bench.upstreams[-1]
    bench.engine.set_disabled(last, False)
    assert bench.start().upstream is last
    bench.engine.set_disabled(last, False)
    assert bench.start().wait == 1


def test_enable_in_an_account_that_is_not_paused_does_not_jump_the_queue():
    bench, its = account(9)
    bench.engine.set_disabled(bench.upstreams[0], False)
    assert its.next_up is None


@pytest.mark.parametrize(("size", "at_once"), [(5, 9), (9, 5)])
def test_until_a_login_has_worked_only_five_run_at_once(size, at_once):
    bench, _ = account(size)
    assert [bench.start().wait for _ in range(9)] == [None] * at_once + [0.5] * (9 - at_once)


@pytest.mark.parametrize(
    ("step", "room"),
    [
        (lambda request: request.bench.wait(0.5), 5),
        (lambda request: request.open(), 9),
        (lambda request: request.fail(), 1),
        (lambda request: request.fail(Kind.PROXY_AUTH), 0),
    ],
)
def test_what_makes_room_for_more_logins(step, room):
    bench, _ = account(30)
    first, *_ = [bench.start() for _ in range(5)]
    step(first)
    assert [bench.start().wait for _ in range(9)].count(None) == room


def test_two_rejections_bring_the_limit_back_whatever_has_timed_out():
    bench, _ = account(30)
    bench.start().fail(Kind.CONNECT_TIMEOUT, timed_out=True)
    bench.prove(bench.upstreams[-1])
    reject(bench, bench.upstreams[1:3])
    assert [bench.start().wait for _ in range(9)].count(None) == 3


def test_a_rejected_country_cools_only_that_country_until_enable():
    bench, its = account(9, username="al-{country}")
    reject(bench, bench.upstreams[:1], user="country-de")
    assert bench.block_on(bench.upstreams[0], "country de").until <= bench.now + 10
    reject(bench, bench.upstreams[1:5], user="country-de")
    bench.wait(200)
    assert "9 cooling on country de (proxy_auth)" in str(bench.refusal(user="country-de"))
    assert not its.paused
    assert bench.start(user="country-fr").succeed().attempt.credentials == ("al-fr", "pw")
    bench.block(bench.upstreams[8], "other.test")
    bench.engine.set_disabled(bench.upstreams[8], False)
    assert bench.start(user="country-de").upstream is bench.upstreams[8]
    assert bench.block_on(bench.upstreams[8], "other.test").state is State.COOLING


def test_rejections_of_several_countries_pause_the_account():
    bench, its = account(9, username="al-{country}")
    reject(bench, bench.upstreams[:1], user="country-fr")
    reject(bench, bench.upstreams[1:5], user="country-de")
    assert its.paused


@pytest.mark.parametrize(
    ("username", "user", "kind"),
    [
        ("al", "country-de", Kind.PROXY_AUTH),
        ("al-{country}", "", Kind.PROXY_AUTH),
        ("al-{country}", "country-de", Kind.PROXY_QUOTA),
    ],
)
def test_any_other_rejection_cools_the_upstream(username, user, kind):
    bench, _ = account(1, username=username, country="de")
    assert bench.start(user=user).fail(kind).upstream.health.state is State.COOLING


def test_a_407_that_may_be_the_targets_is_not_a_rejection():
    bench, its = account(1, username="al-{country}")
    bench.start(user="country-de").fail(Kind.PROXY_AUTH, unclear=True)
    assert (its.rejected, bench.engine.blocks.by_site) == ((), {})


def test_one_rejection_of_a_country_leaves_the_other_endpoints_to_try():
    bench, _ = account(9, username="al-{country}")
    bench.block(bench.upstreams[1], "other.test")
    reject(bench, bench.upstreams[:1], user="country-de")
    bench.engine.set_disabled(bench.upstreams[2], False)
    assert len(bench.engine.blocks.by_site["country de"]) == 1


def test_a_stored_pause_starts_and_ends_afresh_and_is_not_announced():
    bench, its = account(20)
    bench.prove()
    reject(bench, bench.upstreams[:4])
    bench.events.clear()
    for health in Health(State.COOLING, since=0, until=2000), HEALTHY:
        bench.engine.accounts.set(its, health, announce=False)
    assert (its.rejected, its.next_up, bench.events) == ((), None, [])


def test_another_gateway_may_pause_an_account_that_is_not_listed_here():
    bench = Bench([])
    unlisted = bench.engine.pool.account("key")
    bench.engine.accounts.set(unlisted, Health(State.COOLING, since=0, until=1))
    bench.wait(1)
    assert unlisted.next_up is None


def test_lifting_a_pause_does_not_end_a_probe_that_is_due():
    bench, _ = paused()
    bench.wait(300)
    due = bench.upstreams[0].health
    bench.prove(bench.upstreams[8])
    assert bench.upstreams[0].health is due


def test_only_the_probes_failure_lengthens_a_pause_and_its_reason_is_the_latest():
    bench, its = paused()
    bench.wait(2)
    probe = bench.start()
    bench.start(bench.upstreams[0]).fail(Kind.TUNNEL_REFUSED)
    assert its.health.state is State.PROBE
    probe.fail(Kind.PROXY_QUOTA)
    assert its.health.reason == "proxy_quota"
    bench.wait(4)
    probe = bench.start()
    bench.prove(bench.upstreams[0])
    probe.fail(Kind.TUNNEL_REFUSED)
    assert not its.paused


def test_a_probe_that_we_could_not_make_does_not_lengthen_a_pause():
    bench, its = paused()
    bench.wait(2)
    bench.start().fail(Kind.LOCAL_RESOURCE)
    assert its.health.state is State.PROBE


def test_a_pause_is_announced_once_and_a_rejected_country_does_not_replace_it():
    bench, its = account(9, username="al-{country}")
    reject(bench, bench.upstreams[:1], user="country-de")
    bench.engine.accounts.set(its, Health(State.PROBE, Kind.PROXY_AUTH, level=1))
    reject(bench, bench.upstreams[1:2], user="country-de")
    assert (its.health.level, bench.take(Notice)) == (2, [])


def test_stray_rejections_shut_a_country_of_a_lone_endpoint_for_a_second_each():
    bench, _ = account(1, username="al-{country}")
    bench.prove()
    for _ in range(4):
        request = bench.start(user="country-de").fail(Kind.PROXY_AUTH, retry_after=3600).next()
        assert request.wait == 1
        request.retry().succeed()
        assert bench.block_on(request.upstream, "country de") is HEALTHY


def test_a_country_that_a_lone_endpoint_rejects_twice_cools_for_longer_even_against_the_last_resort():
    bench, _ = account(1, username="al-{country}")
    bench.block(bench.prove()[0])
    request = bench.start(user="country-de").fail(Kind.PROXY_AUTH).retry()
    request.fail(Kind.PROXY_AUTH, retry_after=3600)
    assert 10 < bench.block_on(request.upstream, "country de").until - bench.now <= 20
    assert bench.refusal(user="country-de").status == 503


def test_a_rejected_country_cools_from_base_where_there_are_other_endpoints():
    bench, _ = account(9, username="al-{country}")
    reject(bench, bench.upstreams[:1], user="country-de")
    assert bench.block_on(bench.upstreams[0], "country de").until > bench.now + 8


def test_a_login_from_before_a_pause_does_not_lift_it():
    bench, its = account(20)
    old = bench.start(bench.prove()[0]).open()
    reject(bench, bench.upstreams[1:9])
    bench.events.clear()
    old.answer()
    assert (its.paused, bench.take(Notice)) == (True, [])
