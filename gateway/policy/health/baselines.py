"""Learning what is usual on each site: how often each sign shows, and the size of its answers."""

from math import exp

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.baseline import Baseline
from gateway.policy.model.results import NO_SIGNS, Page, Signs, Transfer

LOWEST_RATE = 0.01
NEW_SITE = 3  # Until a site has this many results, those of other new sites count too.
SETTLED = 80
MEMORY = 300  # results, after which a forgiven fault counts for a third


class Baselines:
    def __init__(self) -> None:
        self._new_sites, self._all_sites = Baseline(), Baseline()

    def rate(self, sign: str, baseline: Baseline) -> float:
        """The share of trusted upstreams' latest results that have the sign."""
        rate = baseline.rates.get(sign, 0.0)
        return max(rate, self._new_sites.rates.get(sign, 0.0)) if baseline.results < NEW_SITE else rate

    def chance(self, fault: str, baseline: Baseline) -> float:
        """The share of results that had the fault, and whose upstream then did well.

        Upstreams that are broken add nothing to it. While a site is too young to tell, all sites count too.
        """
        here = _share_forgiven(baseline, fault)
        return max(here, _share_forgiven(self._all_sites, fault)) if baseline.results < SETTLED else here

    def note_forgiven(self, fault: str, baseline: Baseline | None = None) -> None:
        baseline = baseline or self._all_sites
        baseline.forgiven[fault] = _forgiven(baseline, fault) + 1, baseline.results

    def peer_did_better(self, baseline: Baseline, attempt: Attempt, since: float) -> bool:
        """Whether another upstream has had a usual result since then. In an outage of the site none has."""
        baseline = baseline if baseline.results else self._new_sites
        usual = baseline.last_usual
        return usual is not None and usual.upstream is not attempt.upstream and baseline.usual_at > since

    def note_usual(self, baseline: Baseline, attempt: Attempt, now: float) -> None:
        baseline.last_usual, baseline.usual_at = attempt, now
        if baseline.results < NEW_SITE:
            self._new_sites.last_usual, self._new_sites.usual_at = attempt, now

    def learn(self, baseline: Baseline, id: str, signs: Signs) -> None:
        for each in (self._new_sites, baseline) if baseline.results < NEW_SITE else (baseline,):
            each.results += 1
            if each.rates or signs is not NO_SIGNS:
                _move_rates(each, signs)
        self._all_sites.results += 1
        baseline.last_upstream = id


def measure_page(baseline: Baseline, page: Page, now: float) -> None:
    """The medians hear from all, or the first upstreams to answer would decide what is usual."""
    baseline.last_page = page
    if page.size and page.status < 300:
        baseline.size.add(page.size, now)
        baseline.headers.add(page.headers, now)


def measure_transfer(baseline: Baseline, transfer: Transfer, now: float) -> None:
    baseline.handshake.add(transfer.handshake, now)
    if transfer.received:
        baseline.size.add(transfer.received, now)


def _forgiven(baseline: Baseline, fault: str) -> float:
    count, at = baseline.forgiven.get(fault, (0.0, 0))
    return count * exp((at - baseline.results) / MEMORY)


def _share_forgiven(baseline: Baseline, fault: str) -> float:
    remembered = MEMORY * (1 - exp(-baseline.results / MEMORY))
    return _forgiven(baseline, fault) / max(1, remembered)


def _move_rates(baseline: Baseline, signs: Signs) -> None:
    # A young site must soon forget its broken upstreams' first results. Later a steady rate matters more.
    step = max(0.1, 1 / baseline.results) if baseline.results < SETTLED else 0.03
    rates = baseline.rates
    for sign, rate in tuple(rates.items()):
        if rate > LOWEST_RATE:
            rates[sign] = rate * (1 - step)
        else:
            del rates[sign]
    for sign in signs.faults + signs.anomalies:
        rates[sign] = rates.get(sign, 0) + step
