"""What a site means when it refuses a request: "slower", "not you", or "not this URL".

A 429 slows the site down (`balancer/pacing.py`). A challenge, or a status in `block_statuses`, blocks the
exit on that site. A URL that is refused through any exit, while others are served, costs nobody, and what its
refusals have already cost is given back.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from gateway.policy.affinity.sessions import Sessions
from gateway.policy.balancer.pacing import Pacing
from gateway.policy.balancer.search import Search
from gateway.policy.health.attribution import Attribution
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failure
from gateway.policy.model.job import Job, Site
from gateway.policy.model.pace import Exit, Slowdown

ENOUGH = 3  # refusals of one URL, with no page
MAX_URLS, MAX_COSTS = 20_000, 64
FIRST_BACKOFF = 0.25  # A job waits this long after its second 429, and twice as long after each further one.


@dataclass(slots=True, eq=False)
class _Url:
    site: Site
    pages_before: int  # the site's count at its first refusal
    refusals: int = 0
    was_served: bool = False
    is_at_fault: bool = False
    exit_serves_others: bool = False  # One that has refused it has served another URL, just before or after.
    blocked: list[tuple[str, Exit | None]] = field(default_factory=list)
    slowdown: Slowdown | None = None


class Refusals:
    def __init__(self, attribution: Attribution, pacing: Pacing, search: Search, sessions: Sessions) -> None:
        self._attribution, self._pacing, self._search, self._sessions = attribution, pacing, search, sessions
        self._urls: OrderedDict[int, _Url] = OrderedDict()  # those that have been refused, the oldest first
        self._in_doubt: dict[Site, _Url] = {}  # The site's next page decides.

    def refused(self, job: Job, attempt: Attempt, block: Failure, now: float) -> bool:
        """Returns whether the job should have another attempt."""
        session, url = job.session, self._url(job)
        if session and self._sessions.is_first_challenge(job, session, attempt, block, now):
            return False
        if url.is_at_fault:
            return False
        if self._in_doubt.get(job.site, url) is not url:
            del self._in_doubt[job.site]  # Other URLs are being refused too.
        url.refusals += 1
        exit = attempt.paced
        url.exit_serves_others |= exit.has_served and not exit.refusals if exit else True
        is_pace = block.status == 429 and exit is not None and not self._pacing.is_banned(exit, attempt)
        if is_pace:
            self._slow_down(job, attempt, block, url, now)
        is_retried = self._may_retry(job, now)
        # A lone endpoint is taken for one address only once new connections have not helped.
        has_other_exits = attempt.upstream.is_lone and (
            is_retried or (self._is_suspect(url) and url.site.pace.pages)
        )
        if (not is_pace or block.retry_after is not None) and not has_other_exits:
            self._attribution.blocked(job.site, attempt.upstream, block, attempt.began)
        if not is_pace and exit:
            self._pacing.undo(job.site, exit.slowdown)
            self._pacing.excuse(exit)
        if len(url.blocked) < MAX_COSTS:
            url.blocked.append((attempt.upstream.id, exit))
        if job.login and session and not session.first_site:
            self._sessions.unpin(session)  # It has no address to lose yet, and no client to report for it.
        if not is_retried and self._is_suspect(url):
            self._in_doubt[job.site] = url
            self._decide(url)
        return is_retried

    def served(self, job: Job, attempt: Attempt, now: float) -> None:
        """The site has answered with something other than a refusal."""
        self._pacing.served(job.site, attempt, now)
        if job.session and job.session.challenge:
            self._sessions.passed_challenge(job, job.session)
        if self._urls and (url := self._urls.get(job.url)):
            url.was_served, url.is_at_fault = True, False
        if self._in_doubt and (url := self._in_doubt.get(job.site)):
            url.exit_serves_others |= any(id == attempt.upstream.id for id, _ in url.blocked)
            self._decide(url)

    def _slow_down(self, job: Job, attempt: Attempt, block: Failure, url: _Url, now: float) -> None:
        assert attempt.paced
        # Only one slowdown is owed to a URL that may itself be the cause.
        slows = url.was_served or url.refusals == 1
        url.slowdown = (
            self._pacing.refused(job.site, attempt.paced, attempt, now, slows=slows) or url.slowdown
        )
        job.allow_again(attempt.upstream)
        if earlier := sum(1 for other in job.attempts if other.failure and other.failure.status == 429) - 1:
            asked = block.retry_after if earlier + 1 >= ENOUGH else None
            job.not_before = now + (asked or FIRST_BACKOFF * 2 ** (earlier - 1))

    def _may_retry(self, job: Job, now: float) -> bool:
        """A site may close an account whose requests hop from one address to another."""
        rule = job.site.rule
        is_login = job.login is not None and rule.rotate == "auto"
        has_time = job.not_before < job.deadline
        return rule.retry_blocked and not is_login and has_time and self._search.may_retry(job)

    def _is_suspect(self, url: _Url) -> bool:
        return url.refusals >= ENOUGH and not url.was_served

    def _decide(self, url: _Url) -> None:
        site, blocks = url.site, self._attribution.blocks
        if url.was_served:
            del self._in_doubt[site]
        elif site.pace.pages > url.pages_before:
            # Its exits may all be banned. If so, the one that is let back will soon be refused again.
            for id, exit in url.blocked if url.exit_serves_others else url.blocked[:1]:
                blocks.forgive(site.name, id)
                if exit:
                    self._pacing.excuse(exit)
            if url.exit_serves_others:
                self._pacing.undo(site, url.slowdown)
                url.is_at_fault, url.blocked = True, []
                del self._in_doubt[site]

    def _url(self, job: Job) -> _Url:
        url = self._urls.pop(job.url, None) or _Url(job.site, job.site.pace.pages)
        self._urls[job.url] = url
        if len(self._urls) > MAX_URLS:
            oldest = self._urls.popitem(last=False)[1]
            if self._in_doubt.get(oldest.site) is oldest:
                del self._in_doubt[oldest.site]
        return url
