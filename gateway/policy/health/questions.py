"""Questions with a known answer, for an upstream whose results stand out. `checks/questions.py` asks them.

A request for a name that does not exist should fail, and a site's certificate should verify. A wrong answer
counts only if most peers answer otherwise, since some vendors say yes to everything.
"""

from collections import Counter
from math import inf

from gateway.policy.model.breaker import OUT_OF_SERVICE, State
from gateway.policy.model.environment import Environment
from gateway.policy.model.estimates import TokenBucket
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.results import Answer, Page, Question
from gateway.policy.model.upstream import LONG_LIST, Standing, Upstream
from gateway.policy.pool.upstreams import Pool

ASK_EVERY = 600.0  # An upstream that has answered is left alone for this long.


class Questions:
    def __init__(self, env: Environment, pool: Pool) -> None:
        self._env, self._pool = env, pool
        self._budget = TokenBucket(burst=50, per_job=0, per_second=5)
        self._waiting: dict[Upstream, Question] = {}
        self._failed: dict[Upstream, Question] = {}
        self._has_found_one = False
        self.count = 0

    def may_ask(self, upstream: Upstream, now: float) -> bool:
        return is_free_to_ask(upstream) and now >= upstream.trust.asked_at + ASK_EVERY

    def needs_first_question(self, upstream: Upstream) -> bool:
        """Each upstream is asked once in a long public list, or if another has answered wrongly."""
        if upstream.trust.asked_at > -inf:
            return False
        return self._has_found_one or (upstream.account is None and len(self._pool.upstreams) > LONG_LIST)

    def suspect(self, upstream: Upstream, question: Question, now: float) -> None:
        if self.may_ask(upstream, now):
            self._waiting[upstream] = question

    def due(self) -> list[tuple[Upstream, Question]]:
        """One that has failed a question is asked it again when its cooldown ends, in place of a probe."""
        now, due = self._env.clock(), []
        for upstream in [u for u in self._waiting if not is_free_to_ask(u)]:
            del self._waiting[upstream]
            self._clear(upstream)
        for upstream in [u for u in self._failed if u.health.state not in OUT_OF_SERVICE]:
            question = self._failed.pop(upstream)
            if upstream.health.state is State.PROBE and is_free_to_ask(upstream):
                self._waiting[upstream] = question
            else:
                self._clear(upstream)
        while self._waiting and self._budget.allows(0, now):
            upstream = next(iter(self._waiting))
            due.append((upstream, self._waiting.pop(upstream)))
            upstream.trust.asked_at = now
            self._budget.add(-1)
            self.count += 1
        return due

    def needs_peers(self, question: Question, answer: Answer | None) -> bool:
        if answer is None:
            return False
        asked, given = question.page, answer.page
        return not answer.is_right or bool(asked and given and asked.status == given.status < 500)

    def answered(
        self, upstream: Upstream, question: Question, answer: Answer | None, peers: list[Answer]
    ) -> Failure | None:
        """Returns a failure if the answer was wrong. With no answer, one that has failed before still has."""
        if answer is None:
            detail = upstream.health.detail or ""
            return self._fail(upstream, question, detail) if upstream.trust.failed_question else None
        if not answer.is_right and _most_differ(answer, peers):
            what = f"gave a certificate for {question.site} that does not verify"
            if answer.page:
                what = f"answered {answer.page.status} for a host that does not exist"
            return self._fail(upstream, question, f"it {what}, unlike its peers")
        self._clear(upstream)
        if _is_own_error(question, answer.page, peers):
            upstream.trust.own_error = question.page
        return None

    def worked(self, upstream: Upstream) -> None:
        upstream.trust.own_error = None

    def _fail(self, upstream: Upstream, question: Question, detail: str) -> Failure:
        upstream.trust.failed_question = self._failed[upstream] = question
        self._has_found_one = True
        return Failure(Kind.WRONG_ANSWER, Stage.RESPONSE, detail)

    def _clear(self, upstream: Upstream) -> None:
        upstream.trust.failed_question = None
        self._pool.changed(upstream)


def is_free_to_ask(upstream: Upstream) -> bool:
    is_withheld = upstream.standing is Standing.WITHHELD or upstream.is_paused
    return not (is_withheld or upstream.meter.priced or upstream.spec.rotating or upstream.is_lone)


def _is_own_error(question: Question, given: Page | None, peers: list[Answer]) -> bool:
    """Whether the error that made the upstream a suspect is one that it gives for any host."""
    page = question.page
    if not (page and given and given.status == page.status >= 400):
        return False
    if page.status >= 500:  # Many proxies say so of a name that does not exist, so the page must be the same.
        return question.of_session and given.size == page.size
    alike = [peer for peer in peers if peer.page and peer.page.status == page.status]
    return 2 * len(alike) < len(peers)


def _most_differ(answer: Answer, peers: list[Answer]) -> bool:
    """A certificate that does not verify is right all the same if several peers give it."""
    shared = Counter(peer.identity for peer in peers if peer.identity != answer.identity)
    differing = [peer for peer in peers if peer.is_right or shared[peer.identity] > 1]
    return 2 * len(differing) > len(peers)
