"""The table of sessions, and reports."""

from dataclasses import replace

import pytest

from gateway.policy.affinity import sessions
from gateway.policy.model.events import CloseTunnels, SessionChanged
from gateway.policy.model.failures import Refused
from gateway.policy.model.session import Pin, Session
from tests.policy.bench import Bench, specs


@pytest.fixture
def bench():
    bench = Bench([*specs(3), *specs(1, first=3, pool="dc", tier=2)])
    bench.prove()
    return bench


def test_a_session_lasts_from_the_end_of_its_last_job(bench):
    request = bench.start(user="session-a")
    bench.wait(800)
    request.succeed()
    bench.wait(1799)
    assert (list(bench.engine.sessions.by_name), request.job.session.active) == (["a"], 0)
    bench.wait(2)
    assert (len(bench.engine.sessions), bench.engine.sessions.on, bench.engine.sessions.pinned) == (0, {}, 0)
    assert dict(bench.engine.sessions.on) == {}


def test_the_store_hears_of_a_pin_a_settling_strictness_and_use_every_five_minutes(bench):
    def saves():
        return len(bench.take(SessionChanged))

    request = bench.start(user="session-a")
    assert (saves(), request.succeed() and saves()) == (1, 1)
    for seconds, user, expected in (299, "session-a", 0), (2, "session-a", 1), (0, "session-a,strict", 1):
        bench.wait(seconds)
        assert (bench.serve(user=user) and saves()) == expected
    bench.start(user="session-open")
    saves()
    bench.wait(901)
    assert saves() == 1


def test_sessions_are_listed_by_their_last_use(bench):
    for user in "session-a", "session-b,strict", "session-c", "session-a":
        bench.serve(user=user)
    assert [session.name for session in bench.engine.sessions.latest_first()] == ["a", "c", "b"]


def test_past_the_caps_the_oldest_is_forgotten_and_a_new_strict_one_is_refused(bench, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 2)
    monkeypatch.setattr(sessions, "MAX_STRICT", 1)
    bench.serve(user="session-s,strict")
    forgotten = bench.start(user="session-a")
    for name in "bc":
        bench.serve(user=f"session-{name}")
    forgotten.fail().next().answer()
    assert (set(bench.engine.sessions.by_name), bench.engine.sessions.pinned) == ({"s", "b", "c"}, 3)
    assert bench.serve(user="session-s,strict")
    assert bench.refusal(user="session-t,strict").status == 503


def test_a_strict_session_that_never_settled_or_was_ended_expires(bench):
    bench.start(user="session-a,strict").drop().finish()
    bench.serve(user="session-b,strict")
    bench.engine.sessions.end("b")
    bench.wait(1801)
    assert len(bench.engine.sessions) == 0


def test_another_pool_gets_a_side_session_which_reports_and_ends_reach(bench):
    pin, side = bench.serve(user="session-a"), bench.upstreams[3]
    for host in "dc.test", "dc2.test":
        assert bench.serve(user="session-a,pool-dc", host=host) is side
    assert (bench.serve(user="session-a"), set(bench.engine.sessions.by_name)) == (pin, {"a", "a,dc,"})
    assert bench.engine.reports.by_session("a", "dc.test", None).upstream == side.id
    bench.serve(user="session-a,pool-dc", host="dc2.test")
    bench.engine.sessions.end("a")
    assert bench.engine.sessions.pinned == 0


def test_each_country_gets_a_side_session_of_its_own():
    bench = Bench([spec for n, cc in enumerate(["de", "fr", "jp"]) for spec in specs(1, first=n, country=cc)])
    for country in "de", "fr", "jp":
        bench.serve(user=f"session-a,country-{country}")
    assert set(bench.engine.sessions.by_name) == {"a", "a,,fr", "a,,jp"}


def test_a_session_returns_to_its_upstream_once_the_list_is_read(bench):
    listed = [upstream.spec for upstream in bench.upstreams]
    pin = bench.serve(user="session-a")
    bench.engine.sessions.move(bench.job(user="session-s,strict").session, Pin(pin.id, "1"))
    bench.serve(user="session-s,strict")
    bench.engine.pool.awaited = frozenset(["default"])
    bench.load([spec for spec in listed if spec != pin.spec])
    assert bench.serve(user="session-a").id != pin.id
    assert bench.refusal(user="session-s,strict").status == 503
    assert bench.start(user="session-new").job.session.name == "new"
    bench.load(listed)
    assert bench.serve(user="session-a").id == pin.id


def test_an_unknown_session_or_request_is_a_404(bench):
    unserved, reports = bench.start().job.id, bench.engine.reports
    for call in (
        bench.engine.sessions.end,
        bench.engine.pool.find,
        lambda id: reports.by_request(id, None, None),
    ):
        for id in "nobody", unserved:
            with pytest.raises(Refused, match=id):
                call(id)


def test_a_report_moves_the_session_and_closes_its_tunnels_and_the_pairs(bench):
    request = bench.start(user="session-a").answer()
    id = request.upstream.id
    assert bench.engine.reports.by_session("a", "site.test", None) == ("site.test", id, True)
    pair = CloseTunnels(session="", site="site.test", upstreams={id})
    assert bench.take(CloseTunnels) == [pair, CloseTunnels(session="a")]
    assert (bench.engine.stats.failures, bench.serve(user="session-a").id == id) == (
        {"target_blocked": 1},
        False,
    )


def test_a_report_leaves_a_strict_session_where_it_is(bench):
    id = bench.serve(user="session-a,strict").id
    assert bench.engine.reports.by_session("a", "site.test", None) == ("site.test", id, False)
    assert bench.take(CloseTunnels)[1:] == [CloseTunnels(session="a", site="site.test", upstreams={id})]


def test_on_a_rotating_endpoint_a_sessions_report_is_about_its_own_exit():
    bench = Bench(specs(1, rotating=True))
    bench.serve(user="session-a")
    bench.engine.reports.by_session("a", "site.test", None)
    assert (bench.take(CloseTunnels), bench.engine.sessions.by_name["a"].avoid) == ([], ())
    bench.block(bench.upstreams[0])
    assert len(bench.take(CloseTunnels)) == 1


def test_a_report_is_late_until_the_session_has_asked_for_the_site_again(bench):
    def report(host="site.test", **options):
        return bench.engine.reports.by_session("a", host, None, **options).moved

    bench.serve(user="session-a")
    assert [report(), report()] == [True, False]
    bench.serve(user="session-a", host="other.test")
    assert not report()
    for _ in range(2):
        bench.start(user="session-a")
    assert report()
    bench.start(user="session-a")
    assert [report(), report(current=True)] == [False, True]
    bench.wait(2)
    bench.start(user="session-a")
    assert report()


def test_an_end_or_many_sites_make_no_report_late(bench):
    bench.serve(user="session-a")
    bench.engine.sessions.end("a")
    assert not bench.engine.reports.by_session("a", "site.test", None).moved
    bench.serve(user="session-a", host="other.test")
    assert bench.engine.reports.by_session("a", "site.test", None).moved
    for n in range(70):
        bench.serve(user="session-a", host=f"{n}.test")
    assert len(bench.engine.sessions.by_name["a"].reached) == 8
    assert bench.engine.reports.by_session("a", "site.test", None).moved


def test_a_site_that_is_visited_often_does_not_push_out_the_others(bench):
    for host in ["site.test", "third.test", "site.test", *["often.test"] * 9]:
        bench.serve(user="session-a", host=host)
    assert {"third.test", "often.test"} <= set(bench.engine.sessions.by_name["a"].reached)


def test_a_report_by_request_names_its_upstream_and_moves_only_a_session_that_is_still_there(bench):
    first, second, plain = (bench.start(user=user).succeed() for user in ("session-a", "session-a", ""))
    report = bench.engine.reports.by_request
    assert report(first.job.id, None, None) == ("site.test", first.upstream.id, True)
    assert CloseTunnels(request=first.job.id) in bench.events
    assert report(second.job.id, "other.test", None) == ("other.test", first.upstream.id, False)
    assert report(plain.job.id, None, None) == ("site.test", plain.upstream.id, False)


def stored(bench, upstream, version, exit="12345678", **fields):
    return Session("a", bench.now - 10, Pin(upstream and upstream.id, exit), version, **fields)


def test_a_stored_session_comes_back_whole(bench):
    table, upstream = bench.engine.sessions, bench.upstreams[2]
    table.restore(stored(bench, upstream, 3, first_site="site.test", strict=True, avoid=("x",)))
    assert (bench.serve(user="session-a,strict"), bench.take(SessionChanged)) == (upstream, [])
    table.restore(stored(bench, upstream, 3, strict=True, avoid=("x",)))
    bench.wait(9999)
    assert (table.by_name["a"].avoid, table.on, table.by_name["a"].used_at > 1000) == (
        ("x",),
        {upstream.id: 1},
        True,
    )
    assert table.by_name["a"].visited is None


def test_between_gateways_the_later_pin_wins(bench):
    table, other = bench.engine.sessions, bench.upstreams[3]
    request = bench.start(user="session-a")
    session = request.job.session
    table.restore(stored(bench, other, 0))
    assert (session.pin.upstream, session.claimed) == (request.upstream.id, False)
    table.restore(stored(bench, other, 1))
    table.restore(stored(bench, other, 1, first_site="site.test"))
    assert (session.pin.upstream, session.first_site, bench.take(CloseTunnels)) == (other.id, "site.test", [])
    table.restore(stored(bench, None, 2, "2"))
    assert (session.visited, session.first_site, bench.take(CloseTunnels)) == (
        set(),
        None,
        [CloseTunnels(session="a")],
    )
    request.drop().finish()
    for version in 3, 4:
        table.restore(stored(bench, other, version, str(version), first_site="site.test"))
    assert not bench.take(CloseTunnels)


def test_a_session_whose_upstream_has_gone_for_good_moves_itself(bench):
    pin = bench.serve(user="session-a")
    bench.load([upstream.spec for upstream in bench.upstreams if upstream is not pin])
    assert bench.job(user="session-a").session.name == "a"


def test_an_ended_session_remembers_what_it_left_for_thirty_minutes(bench):
    bench.serve(user="session-a")
    bench.wait(1700)
    bench.engine.sessions.end("a")
    bench.wait(1700)
    assert bench.engine.sessions.by_name["a"].avoid


def test_a_stored_strict_session_lasts_though_it_is_never_used(bench):
    bench.engine.sessions.restore(stored(bench, bench.upstreams[0], 1, first_site="site.test", strict=True))
    bench.wait(9999)
    assert len(bench.engine.sessions) == 1


@pytest.mark.parametrize("side_first", [True, False])
def test_a_report_finds_a_stored_side_session(bench, side_first):
    main, side = bench.upstreams[0], bench.upstreams[3]
    rows = [
        stored(bench, main, 1, first_site="site.test"),
        replace(stored(bench, side, 1, first_site="dc.test"), name="a,dc,"),
        replace(stored(bench, side, 1), name="b,dc,"),
    ]
    for row in reversed(rows) if side_first else rows:
        bench.engine.sessions.restore(row)
    assert bench.engine.reports.by_session("a", "dc.test", None).upstream == side.id
    assert (bench.serve(user="session-a"), "b" in bench.engine.sessions.by_name) == (main, False)


def test_a_stored_side_session_does_not_age_its_main_one(bench):
    bench.serve(user="session-a")
    side = stored(bench, bench.upstreams[3], 1, first_site="dc.test")
    bench.engine.sessions.restore(replace(side, name="a,dc,", used_at=bench.now - 1000))
    bench.wait(1000)
    assert "a" in bench.engine.sessions.by_name
