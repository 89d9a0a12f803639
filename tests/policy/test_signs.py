"""What is notable about one result, on a site whose pages have 1,000 bytes and take half a second."""

import pytest

from gateway.policy.health import signs
from gateway.policy.model.results import Page, Transfer
from gateway.policy.pool import sites
from tests.policy.bench import Bench, specs


def after(result):
    bench = Bench(specs(1))
    result(bench.start().answer(seconds=0.5))
    return bench.start().answer(seconds=0.5)


@pytest.mark.parametrize(
    ("first", "page", "found"),
    [
        (Page(200, 1000, 1), Page(404, 1000, 2), (0, 1)),
        (Page(200, 1000, 1), Page(304, 0, 2), (0, 0)),
        (Page(200, 1000, 1), Page(206, 10, 2), (0, 0)),
        (Page(200, 1000, 1), Page(200, 1000, 2, url=2), (0, 0)),
        (Page(200, 1000, 1), Page(200, 1000, 1, url=2), (0, 1)),
        (Page(200, 1000, 1), Page(500, 1000, 2), (1, 0)),
        (Page(204, 0, 1), Page(204, 0, 1, url=2), (0, 0)),
        (Page(404, 9, 1), Page(404, 9, 1, url=2), (0, 1)),
        (Page(200, 1000, 1), Page(200, 1000, 1, waited=4), (0, 0)),
        (Page(200, 1000, 1), Page(200, 1000, 1, waited=6), (1, 0)),
        (Page(200, 1000, 1), Page(200, 3000, 1, waited=6), (0, 1)),
        (Page(404, 9, 1), Page(200, 1000, 1), (0, 0)),
        (Page(200, 1000, 1, headers=9), Page(200, 1000, 1, headers=8), (0, 0)),
        (Page(200, 1000, 1, headers=9), Page(200, 1000, 1, headers=7), (0, 1)),
        (Page(200, 1000, 1, headers=9), Page(200, 1000, 1, headers=11), (0, 1)),
        (Page(404, 9, 1, headers=9), Page(200, 1000, 1, headers=3), (0, 0)),
        (Page(204, 0, 1), Page(200, 1000, 1), (0, 0)),
    ],
)
def test_the_faults_and_anomalies_of_a_page(first, page, found):
    request = after(lambda request: request.engine.results.delivered(request.job, request.attempt, first))
    assert tuple(map(len, signs.of_page(page, request.attempt, request.job))) == found


def test_the_same_page_again_is_no_fault_on_the_same_site_even_one_that_was_forgotten(monkeypatch):
    monkeypatch.setattr(sites, "MAX_SITES", 1)
    bench = Bench(specs(1))
    bench.start().page(digest=1)
    bench.job("other.test")
    request = bench.start().answer()
    found = signs.of_page(Page(200, 100, 1, url=2), request.attempt, request.job)
    assert found == ((), ("gave the same page for another URL",))


@pytest.mark.parametrize(
    ("transfer", "faults"),
    [
        (Transfer(0, 9, 3000, 200, 600, cut=True, closed=True), ("cut the tunnel",)),
        (Transfer(0, 9, 3000, 200, 100, cut=True, closed=True), ("cut the tunnel early",)),
        (Transfer(8, 9, 3000, 200, 100, pieces=9, closed=True), ()),
        (Transfer(0, 9, 3000, 80, 100, pieces=9, closed=True), (signs.TRICKLED,)),
        (Transfer(7, 9, 3000, 200, 100, pieces=9, closed=True), (signs.TRICKLED,)),
        (Transfer(7, 9, 3000, 200, 600, pieces=9, closed=True), ()),
        (Transfer(0, 9, 3000, 200, 100, pieces=9), (signs.TRICKLED,)),
        (Transfer(0, 9, 3000, 200, 100), (signs.SLOW,)),
        (Transfer(0, 9, 3000, 200, 2000), ()),
        (Transfer(0, 1, 3000), (signs.SLOW,)),
    ],
)
def test_the_faults_of_a_tunnel(transfer, faults):
    usual = Transfer(0, 0, 3000, 200, 1000, closed=True)
    request = after(lambda request: request.engine.results.transferred(request.job, request.attempt, usual))
    assert signs.of_transfer(transfer, request.attempt, request.job.site, 9) == (faults, ())


def test_a_sites_first_tunnel_is_not_odd_and_an_empty_one_says_nothing_of_its_pages():
    bench = Bench(specs(1))
    request = bench.start().open()
    assert signs.of_transfer(Transfer(0, 0, 3000, 200, 9), request.attempt, request.job.site, 0) == ((), ())
    request.transfer(received=0)
    assert bench.start().transfer(received=1000).job.site.baseline.size.value == 1000


def test_until_a_sites_pages_are_known_they_are_taken_to_be_small():
    request = Bench(specs(1)).start().open()
    known = request.attempt, request.job.site
    assert signs.of_page(Page(200, 1000, 1, waited=2), request.attempt, request.job).faults == (
        signs.TRICKLED,
    )
    assert signs.of_transfer(Transfer(0, 9, 3000, 200, 1000), *known, 9).faults == (signs.SLOW,)
    cut = Transfer(0, 9, 3000, 200, 0, cut=True, closed=True)
    assert signs.of_transfer(cut, *known, 9).faults == (
        "carried nothing after the TLS handshake",
        "cut the tunnel early",
    )


@pytest.mark.parametrize(
    ("own", "host", "peers", "page", "found"),
    [
        (Page(200, 9, 1), "other.test", None, Page(200, 9, 1), "gave the same page for another site"),
        (Page(200, 9, 1), "other.test", Page(200, 9, 1), Page(200, 9, 1, url=2), None),
        (Page(200, 9, 1), "other.test", None, Page(200, 8, 1), None),
        (Page(304, 9, 1), "other.test", None, Page(304, 9, 1), None),
        (Page(200, 9, 1), "site.test", Page(200, 9, 3, url=3), Page(200, 9, 1), None),
        (Page(200, 9, 1), "site.test", Page(200, 9, 3), Page(200, 9, 1, url=2), "for another URL"),
    ],
)
def test_an_upstreams_last_page_is_notable_for_another_address_unless_its_peers_give_it(
    own, host, peers, page, found
):
    bench = Bench(specs(2))
    upstream, peer = bench.upstreams
    for request, result in (bench.start(upstream, host=host), own), (bench.start(peer), peers):
        if result:
            bench.engine.results.delivered(request.job, request.attempt, result)
    request = bench.start(upstream)
    faults, anomalies = signs.of_page(page, request.attempt, request.job)
    assert [sign.endswith(found) for sign in faults + anomalies] == ([True] if found else [])
