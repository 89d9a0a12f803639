"""Which site, and so which rule, a request has."""

import pytest

from gateway.policy.model.failures import Refused
from gateway.policy.model.rules import SiteRule
from tests.policy.bench import Bench, specs

OPENED, PACED = SiteRule(intercept=True), SiteRule(min_interval=1)


def test_the_default_rule_reaches_known_and_new_sites_that_have_no_entry():
    bench = Bench([], sites={"bank.test": PACED})
    sites = bench.engine.sites
    known = sites.of("known.test")
    assert not sites.intercepts
    bench.load([], other_sites=OPENED)
    assert known.rule is sites.of("new.test").rule is OPENED
    assert (sites.of("www.bank.test").rule, sites.intercepts) == (PACED, True)


@pytest.mark.parametrize(
    ("names", "site"),
    [
        (("bank.test", "a.test", "b.test"), "bank.test"),
        (("a.test", "www.bank.test", "b.test"), "bank.test"),
        (("a.test", "b.test", "bank.test"), "bank.test"),
        (("a.test", "b.test", "c.test"), "a.test"),
        (("192.0.2.1", "b.test", "c.test"), "b.test"),
        (("2001:db8::a", "b.test", "c.test"), "b.test"),
    ],
)
def test_a_decrypted_request_has_the_entry_of_any_of_its_names_or_else_its_targets_name(names, site):
    assert Bench([], sites={"bank.test": PACED}).engine.sites.of_request(*names).name == site


def test_one_that_names_two_entries_is_refused():
    sites = Bench([], sites={"a.test": PACED, "b.test": OPENED}).engine.sites
    with pytest.raises(Refused, match=r"different sites: a\.test, b\.test"):
        sites.of_request("a.test", "a.test", "b.test")


@pytest.mark.parametrize(
    ("target", "name", "by_default", "opens"),
    [
        ("any.test", "any.test", True, True),
        ("any.test", "any.test", False, False),
        ("bank.test", "bank.test", True, False),
        ("bank.test", "shop.test", True, None),
        ("any.test", "shop.test", False, True),
        ("any.test", "shop.test", True, True),
        ("192.0.2.1", "shop.test", False, True),
        ("2001:db8::a", "bank.test", True, False),
        ("192.0.2.9", "shop.test", True, None),
        ("any.test", "bank.test", True, None),
        ("any.test", "any.test", "force", True),
        ("shop.test", "forced.test", False, True),
        ("forced.test", "shop.test", False, True),
    ],
)
def test_the_target_decides_what_is_opened_unless_it_is_only_an_address(target, name, by_default, opens):
    entries = {"bank.test": SiteRule(), "192.0.2.9": SiteRule(), "shop.test": SiteRule(intercept=True)}
    entries["forced.test"] = SiteRule(intercept="force")
    sites = Bench(specs(1), sites=entries, other_sites=SiteRule(intercept=by_default)).engine.sites
    if opens is None:
        with pytest.raises(Refused):
            sites.opens(target, name)
    else:
        assert sites.opens(target, name) is opens
