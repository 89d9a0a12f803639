"""Leases."""

import pytest

from gateway.policy.model.events import CloseTunnels
from gateway.policy.model.failures import Kind
from gateway.policy.model.options import Filter
from tests.policy.bench import Bench, Request, specs


def test_a_leased_upstream_serves_its_holder_alone_until_the_lease_ends():
    bench = Bench(specs(1))
    [upstream] = bench.upstreams
    bench.lease(upstream)
    assert (bench.serve(user="lease-x"), bench.engine.can_serve()) == (upstream, True)
    assert str(bench.refusal()) == "no upstream is eligible: 1 leased"
    request = bench.start(user="lease-x").fail(Kind.TUNNEL_SILENT)
    bench.wait(1)
    bench.engine.leases.set(upstream.id, bench.engine.leases.find("x")._replace(until=bench.now))
    assert request.refusal().status == bench.refusal(user="lease-x").status == 400
    bench.wait(0)
    assert (bench.serve(), bench.engine.leases.by_id, bench.refusal(user="lease-x").status) == (
        upstream,
        {},
        400,
    )


def test_a_new_holder_closes_the_tunnels_and_a_renewal_does_not():
    bench = Bench(specs(2))
    upstream, idle = bench.upstreams
    before = bench.start(upstream)
    bench.lease(idle, "idle")
    assert not bench.engine.is_revoked(before.job, before.attempt)
    for id, closed in ("x", 1), ("x", 0), ("y", 1):
        bench.lease(upstream, id)
        assert bench.take(CloseTunnels) == [CloseTunnels(upstreams={upstream.id})] * closed
    holder = bench.start(user="lease-y")
    assert [bench.engine.is_revoked(r.job, r.attempt) for r in (before, holder)] == [True, False]
    bench.wait(59)
    assert set(bench.engine.leases.by_id) == {"idle", "y"}


def test_the_best_free_upstreams_are_offered():
    bench = Bench(specs(7))
    poor, new, busy, best, kept, cooling, probed = bench.upstreams
    bench.prove(poor, busy, best, kept)
    bench.start(poor).fail(Kind.BODY_CUT)
    bench.start(busy)
    bench.pin("a", kept)
    bench.start(probed).fail()
    bench.wait(10)
    bench.start(cooling).fail()
    assert list(bench.engine.leases.candidates(Filter())) == [[best, busy, poor, new]]
    bench.lease(best)
    assert not bench.engine.leases.is_free(best)


def test_a_lease_keeps_its_exit_and_its_country_unless_another_is_asked_for():
    bench = Bench(specs(1, username="{country}-{session}"))
    bench.lease(bench.upstreams[0], country="de")
    [(name, _)] = {bench.start(user="lease-x").attempt.credentials for _ in range(3)}
    assert (name[:3], bench.start(user="lease-x,country-fr").attempt.credentials[0]) == (
        "de-",
        f"fr{name[2:]}",
    )
    assert bench.refusal(user="lease-x,pool-dc").status == 400


def test_a_lease_fails_while_its_upstream_is_withheld():
    bench = Bench(specs(1))
    bench.lease(bench.upstreams[0])
    assert not bench.engine.search.has_alternative(bench.job(user="lease-x"))
    bench.engine.set_disabled(bench.upstreams[0], True)
    assert str(bench.refusal(user="lease-x")) == "the lease's upstream is disabled"
    assert not bench.engine.can_serve()
    bench.load(specs(1, first=1))
    assert str(bench.refusal(user="lease-x")) == "the lease's upstream is no longer listed"
    bench.engine.set_disabled(bench.upstreams[0], True)
    assert not bench.engine.can_serve()
    assert not bench.engine.search.has_alternative(bench.job(user="lease-x"))
    bench.wait(60)
    assert bench.engine.leases.by_id == {}


@pytest.mark.parametrize(
    ("kind", "status", "attempts"),
    [
        (Kind.TUNNEL_SILENT, None, 2),
        (Kind.TUNNEL_REFUSED, 502, 2),
        (Kind.TUNNEL_REFUSED, 403, 1),
        (Kind.PROXY_THROTTLED, 429, 5),
    ],
)
def test_how_often_a_leased_upstream_is_tried(kind, status, attempts):
    bench = Bench(specs(2))
    bench.lease(bench.upstreams[0])
    request = Request(bench, bench.job(user="lease-x"))
    for _ in range(attempts):
        request.retry().fail(kind, status=status)
    assert request.refusal().status == 502


def test_those_known_to_be_alive_are_offered_first():
    bench = Bench(specs(4))
    new, gone, screened, proven = bench.upstreams
    bench.prove(gone, proven)
    bench.engine.recovery.screened(gone, alive=False)
    bench.engine.recovery.screened(screened, alive=True)
    assert list(bench.engine.leases.candidates(Filter())) == [[proven, screened, gone, new]]
