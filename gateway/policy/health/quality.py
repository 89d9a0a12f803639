"""Comparing each upstream's results with its peers' on the same site.

A sign weighs more the rarer it is among trusted upstreams, and nothing once half of their results have it.
Weights add up for each upstream, and each usual result takes some away again (a CUSUM test). Enough weight
from faults cools the upstream, unless the site's own failures could well have fallen that way. Enough from
any signs has it asked a question, in `questions.py`.

Only jobs that could have gone through any upstream are evidence. A session's faults may come from what its
client asks for.
"""

from math import log

from gateway.policy.health.baselines import LOWEST_RATE, Baselines
from gateway.policy.health.blocks import Blocks
from gateway.policy.health.cooldowns import Cooldowns
from gateway.policy.health.questions import Questions
from gateway.policy.health.signs import SLOW, TRICKLED
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.baseline import Baseline
from gateway.policy.model.failures import JUDGED_BY_RESULT, Failure, Kind
from gateway.policy.model.job import Job, Site
from gateway.policy.model.results import NO_EVIDENCE, Evidence, Page, Question, Signs, Verdict
from gateway.policy.model.upstream import Upstream

BROKEN_RATE = 0.85  # A broken upstream is taken to show its sign this often.
USUAL_RATE, COMMON_RATE = 0.5, 0.7
USUAL_WEIGHT = 3.0  # A usual result takes this much away.
SUSPECT, GUILTY = 7.0, 9.0  # Each takes about three results with a sign that no peer shows.
BAD_LUCK = 2e-7  # A run of faults is not enough while chance gives it more often than this.
MAX_SITES = 8  # for one upstream's evidence


class Quality:
    def __init__(self, cooldowns: Cooldowns, blocks: Blocks, questions: Questions) -> None:
        self._cooldowns, self._blocks, self._questions = cooldowns, blocks, questions
        self._baselines = Baselines()

    def compare(
        self, job: Job, attempt: Attempt, page: Page | None, signs: Signs, now: float
    ) -> Verdict | None:
        """Returns a verdict if the result has a fault that the upstream's peers are not showing."""
        if attempt.is_compared:
            return None
        attempt.is_compared = True
        upstream, site, baselines = attempt.upstream, job.site, self._baselines
        trust, baseline, verdict = upstream.trust, site.baseline, None
        evidence = trust.by_site.get(site.name, NO_EVIDENCE) if trust.by_site else NO_EVIDENCE
        is_trusted = not trust.suspicion and evidence is NO_EVIDENCE
        fault, weight = self._rarest(signs.faults, baseline) if signs.faults else ("", 0.0)
        is_notable = weight or signs.anomalies or (signs.faults and job.session)
        if is_notable or trust.suspicion or self._questions.needs_first_question(upstream):
            self._suspect(job, upstream, page, signs, now)
        if not weight:
            baselines.note_usual(baseline, attempt, now)
            if trust.by_site or upstream.health.reason or self._blocks.by_site:
                self._forgive(site, attempt)
        elif baselines.peer_did_better(baseline, attempt, evidence.at):
            verdict = self._weigh(job, attempt, fault, weight, now)
        # When several upstreams in a row have a fault, the site may have changed, so all of them count.
        if is_trusted or (weight and not verdict and baseline.last_upstream != upstream.id):
            baselines.learn(baseline, upstream.id, signs)
        if page:
            trust.last_page, trust.last_site = page, site.name
        return verdict

    def _suspect(self, job: Job, upstream: Upstream, page: Page | None, signs: Signs, now: float) -> None:
        trust = upstream.trust
        notable = signs.faults + signs.anomalies if self._questions.may_ask(upstream, now) else signs.faults
        # Broken upstreams that are favoured for their speed can make their own sign look common.
        weight = self._rarest(notable, job.site.baseline, COMMON_RATE)[1] if notable else 0.0
        if signs.faults and job.session:  # It may be alone on its site, with no peer to be compared with.
            weight = max(weight, SUSPECT / 2)
        trust.suspicion = max(0.0, min(SUSPECT, trust.suspicion + (weight or -USUAL_WEIGHT)))
        # Where we open TLS, the requests themselves show the certificate.
        is_verified = job.server_name or (job.site.rule.intercept and not (page or job.unopened))
        if not is_verified and (trust.suspicion == SUSPECT or self._questions.needs_first_question(upstream)):
            question = Question(job.site.name, job.host, job.port, page, job.session is not None)
            self._questions.suspect(upstream, question, now)

    def _rarest(
        self, signs: tuple[str, ...], baseline: Baseline, usual: float = USUAL_RATE
    ) -> tuple[str, float]:
        sign = min(signs, key=lambda sign: self._baselines.rate(sign, baseline))
        rate = self._baselines.rate(sign, baseline)
        return sign, log(BROKEN_RATE / max(rate, LOWEST_RATE)) if rate < usual else 0.0

    def _weigh(self, job: Job, attempt: Attempt, fault: str, weight: float, now: float) -> Verdict:
        upstream, trust, site = attempt.upstream, attempt.upstream.trust, job.site
        peers = f"{self._baselines.rate(fault, site.baseline):.0%} of its peers' results"
        was_slow = fault in (SLOW, TRICKLED)
        if job.session or job.lease or upstream.spec.rotating:
            return Verdict(Failure(Kind.BAD_RESULTS, attempt.stage, f"it {fault}, as in {peers}"), was_slow)
        if fault == TRICKLED:  # Each one holds a client up for long, and sites seldom do it.
            weight *= 2
        by_site = trust.by_site = trust.by_site or {}
        here = by_site[site.name] = _add(by_site.pop(site.name, NO_EVIDENCE), fault, weight, now)
        trust.evidence = _add(trust.evidence, fault, weight, now)
        if len(by_site) > MAX_SITES:
            del by_site[next(iter(by_site))]

        chance = self._baselines.chance(fault, site.baseline)
        everywhere = len(by_site) > 1 and _is_enough(trust.evidence, chance)
        count, where = (
            (trust.evidence.faults, f"{len(by_site)} sites") if everywhere else (here.faults, site.name)
        )
        detail = f"it {fault}, as in {count} of its latest results on {where} and {peers}"
        failure = Failure(Kind.BAD_RESULTS, attempt.stage, detail)
        return Verdict(failure, was_slow, True, _is_enough(here, chance), everywhere)

    def _forgive(self, site: Site, attempt: Attempt) -> None:
        """A usual result takes some evidence away, and ends a cooldown that waited for one."""
        upstream, trust = attempt.upstream, attempt.upstream.trust
        trust.evidence = self._lessened(trust.evidence, None)
        if trust.by_site and site.name in trust.by_site:
            left = self._lessened(trust.by_site.pop(site.name), site.baseline)
            if left.faults:
                trust.by_site[site.name] = left
        if upstream.health.reason in JUDGED_BY_RESULT and not trust.failed_question:
            self._cooldowns.recover(upstream, attempt.began, "a probe succeeded")
        block = self._blocks.get(site.name, upstream.id)
        if block and block.health.reason == Kind.BAD_RESULTS:
            self._blocks.succeed(block, attempt.began)

    def _lessened(self, evidence: Evidence, baseline: Baseline | None) -> Evidence:
        if evidence.first_fault:
            self._baselines.note_forgiven(evidence.first_fault, baseline)
        if evidence.weight <= USUAL_WEIGHT:
            return NO_EVIDENCE
        return Evidence(evidence.weight - USUAL_WEIGHT, max(1, evidence.faults - 1), evidence.at)


def _add(evidence: Evidence, fault: str, weight: float, now: float) -> Evidence:
    first_fault = evidence.first_fault if evidence.faults else fault
    return Evidence(evidence.weight + weight, evidence.faults + 1, now, first_fault)


def _is_enough(evidence: Evidence, chance: float) -> bool:
    return evidence.weight >= GUILTY and chance**evidence.faults < BAD_LUCK
