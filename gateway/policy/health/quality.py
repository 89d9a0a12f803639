"""Comparing each upstream's results with its peers' on the same site.

A sign weighs more the rarer it is among trusted upstreams, and nothing once half of their results have it.
Weights add up for each upstream, and each usual result takes some away again (a CUSUM test). Enough weight
from faults cools the upstream. Enough from any signs has it asked a question, in `questions.py`.

Only jobs that could have gone through any upstream are evidence. A session's faults may come from what its
client asks for.
"""

from math import log

from gateway.policy.health.blocks import Blocks
from gateway.policy.health.cooldowns import Cooldowns
from gateway.policy.health.questions import Questions
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.baseline import Baseline
from gateway.policy.model.breaker import HEALTHY
from gateway.policy.model.failures import DISTRUSTED, JUDGED_BY_RESULT, Failure, Kind
from gateway.policy.model.job import Job, Site
from gateway.policy.model.results import Evidence, Page, Question, Signs, Transfer, Trust, Verdict
from gateway.policy.model.upstream import Upstream

BROKEN_RATE = 0.85  # A broken upstream is taken to show its sign this often.
LOWEST_RATE, USUAL_RATE, COMMON_RATE = 0.01, 0.5, 0.7
USUAL_WEIGHT = 3.0  # A usual result takes this much away.
SUSPECT, GUILTY = 7.0, 9.0  # Each takes about three results with a sign that no peer shows.
NEW_SITE = 3  # Until a site has this many results, those of other new sites count too.
SETTLED = 80
MAX_SITES = 8  # for one upstream's evidence


class Quality:
    def __init__(self, cooldowns: Cooldowns, blocks: Blocks, questions: Questions) -> None:
        self._cooldowns, self._blocks, self._questions = cooldowns, blocks, questions
        self._new_sites = Baseline()

    def record(
        self, job: Job, attempt: Attempt, result: Page | Transfer | None, signs: Signs, now: float
    ) -> Verdict | None:
        """Returns a verdict if the result has a fault that the upstream's peers are not showing."""
        upstream, trust, baseline = attempt.upstream, attempt.upstream.trust, job.site.baseline
        is_trusted = not trust.suspicion and not (trust.by_site and job.site.name in trust.by_site)
        fault, weight = self._rarest(signs.faults, baseline) if signs.faults else ("", 0.0)
        is_notable = weight or signs.oddities or (signs.faults and job.session)
        if is_notable or trust.suspicion or self._questions.is_owed(upstream):
            self._suspect(job, upstream, result, signs, now)
        verdict = None
        if not weight:
            self._usual(job, attempt, now)
        elif self._has_witness(job, attempt):
            verdict = self._weigh(job, attempt, fault, weight, now)
        # When several upstreams in a row have a fault, the site may have changed, so all of them count.
        if is_trusted or (weight and not verdict and baseline.last_upstream != upstream.id):
            self._learn(baseline, upstream.id, signs)
        # The medians hear from all, or the first upstreams to answer would decide what is usual.
        if isinstance(result, Page):
            trust.last_page, trust.last_site, baseline.last_page = result, job.site.name, result
            if result.size and result.status < 300:
                baseline.size.add(result.size, now)
        elif result:
            baseline.handshake.add(result.handshake, now)
            if result.received:
                baseline.size.add(result.received, now)
        return verdict

    def is_distrusted(self, upstream: Upstream, site: Site) -> bool:
        block = self._blocks.get(site.name, upstream.id)
        return upstream.health.reason in DISTRUSTED or (
            block is not None and block.health.reason in DISTRUSTED
        )

    def _suspect(
        self, job: Job, upstream: Upstream, result: Page | Transfer | None, signs: Signs, now: float
    ) -> None:
        trust = upstream.trust
        notable = signs.faults + signs.oddities if self._questions.may_ask(upstream, now) else signs.faults
        # Broken upstreams that are favoured for their speed can make their own sign look common.
        weight = self._rarest(notable, job.site.baseline, COMMON_RATE)[1] if notable else 0.0
        if signs.faults and job.session:  # It may be alone on its site, with no peer to be compared with.
            weight = max(weight, SUSPECT / 2)
        trust.suspicion = min(SUSPECT, trust.suspicion + weight) if weight else _lessen(trust.suspicion)
        page = result if isinstance(result, Page) else None
        # Where we open TLS, the requests themselves show the certificate.
        is_verified = job.server_name or (job.site.rule.intercept and not page)
        if not is_verified and (trust.suspicion == SUSPECT or self._questions.is_owed(upstream)):
            question = Question(job.site.name, job.host, job.port, page, job.session is not None)
            self._questions.suspect(upstream, question, now)

    def _rarest(
        self, signs: tuple[str, ...], baseline: Baseline, usual: float = USUAL_RATE
    ) -> tuple[str, float]:
        sign = min(signs, key=lambda sign: self._rate(sign, baseline))
        rate = self._rate(sign, baseline)
        return sign, log(BROKEN_RATE / max(rate, LOWEST_RATE)) if rate < usual else 0.0

    def _rate(self, sign: str, baseline: Baseline) -> float:
        rate = baseline.rates.get(sign, 0.0)
        return max(rate, self._new_sites.rates.get(sign, 0.0)) if baseline.results < NEW_SITE else rate

    def _has_witness(self, job: Job, attempt: Attempt) -> bool:
        """Whether a peer has done better since the upstream's last fault here. In an outage none has."""
        baseline = job.site.baseline if job.site.baseline.results else self._new_sites
        last_fault = (attempt.upstream.trust.by_site or {}).get(job.site.name, Evidence())
        usual = baseline.last_usual
        return (
            usual is not None and usual.upstream is not attempt.upstream and baseline.usual_at > last_fault.at
        )

    def _weigh(self, job: Job, attempt: Attempt, fault: str, weight: float, now: float) -> Verdict:
        upstream, trust, site = attempt.upstream, attempt.upstream.trust, job.site
        by_site = trust.by_site = trust.by_site or {}
        if job.session or job.lease or upstream.spec.rotating:
            weight = 0.0
        old = by_site.pop(site.name, Evidence())
        here = by_site[site.name] = Evidence(old.weight + weight, old.faults + 1, now)
        trust.evidence += weight
        if len(by_site) > MAX_SITES:
            del by_site[next(iter(by_site))]

        everywhere = weight > 0 and trust.evidence >= GUILTY and len(by_site) > 1
        count = sum(evidence.faults for evidence in by_site.values()) if everywhere else here.faults
        where = f"{len(by_site)} sites" if everywhere else site.name
        peers = f"{self._rate(fault, site.baseline):.0%} of its peers' results"
        detail = f"it {fault}, as in {count} of its latest results on {where} and {peers}"
        failure = Failure(Kind.BAD_RESULTS, attempt.stage, detail)
        return Verdict(failure, weight > 0, here.weight >= GUILTY, everywhere)

    def _usual(self, job: Job, attempt: Attempt, now: float) -> None:
        upstream, site = attempt.upstream, job.site
        site.baseline.last_usual, site.baseline.usual_at = attempt, now
        if site.baseline.results < NEW_SITE:
            self._new_sites.last_usual, self._new_sites.usual_at = attempt, now
        if upstream.trust.by_site:
            _forgive(upstream.trust, site.name)
        if upstream.health.reason in JUDGED_BY_RESULT and not upstream.trust.failed_question:
            self._cooldowns.recover(upstream, attempt.began, "a probe succeeded")
        block = self._blocks.get(site.name, upstream.id) if self._blocks.by_site else None
        if block and block.health.reason == Kind.BAD_RESULTS and attempt.began >= block.health.since:
            self._blocks.set(block, HEALTHY)

    def _learn(self, baseline: Baseline, id: str, signs: Signs) -> None:
        if baseline.results < NEW_SITE:
            _add(self._new_sites, signs)
        _add(baseline, signs)
        baseline.last_upstream = id


def _add(baseline: Baseline, signs: Signs) -> None:
    baseline.results += 1
    if baseline.rates or signs.faults or signs.oddities:
        # A young site must soon forget its broken upstreams' first results. Later a steady rate matters more.
        step = max(0.1, 1 / baseline.results) if baseline.results < SETTLED else 0.03
        rates = baseline.rates
        for sign, rate in tuple(rates.items()):
            if rate > LOWEST_RATE:
                rates[sign] = rate * (1 - step)
            else:
                del rates[sign]
        for sign in signs.faults + signs.oddities:
            rates[sign] = rates.get(sign, 0) + step


def _forgive(trust: Trust, site: str) -> None:
    by_site = trust.by_site or {}
    trust.evidence = _lessen(trust.evidence)
    if (old := by_site.pop(site, None)) and _lessen(old.weight):
        by_site[site] = old._replace(weight=_lessen(old.weight))


def _lessen(weight: float) -> float:
    return max(0.0, weight - USUAL_WEIGHT)
