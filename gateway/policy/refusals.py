"""What a site means when it refuses a request: "slower", "not you", or "not this URL".

A 429 slows the site down (`balancer/pacing.py`). A challenge, or a status in `block_statuses`, blocks the
exit on that site. A URL that is refused through any exit, while others are served, costs nobody, and what its
refusals have already cost is given back.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from functools import partial

from gateway.policy.affinity.sessions import Sessions
from gateway.policy.balancer.pacing import Pacing
from gateway.policy.balancer.search import Search
from gateway.policy.health.attribution import Attribution
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failure
from gateway.policy.model.job import Job, Site
from gateway.policy.model.pace import Slowdown

ENOUGH = 3  # After this many refusals in a row, the URL itself is suspected.
ENOUGH_IF_ONCE_SERVED = 15
MAX_URLS, MAX_REFUSALS = 20_000, 64
FIRST_BACKOFF = 0.25  # A job waits this long after its second 429, and twice as long after each further one.


@dataclass(slots=True)
class _Refusal:
    attempt: Attempt
    slowdown: Slowdown | None = None


@dataclass(slots=True, eq=False)
class _Url:
    """The refusals of one URL since it was last served."""

    site: Site
    was_served: bool = False
    refusals: deque[_Refusal] = field(default_factory=partial(deque, maxlen=MAX_REFUSALS))
    pages_before: int = 0  # the site's count at the first of them
    exit_serves_others: bool = False  # One that has refused it has served another URL, just before or after.
    put_off: Attempt | None = None  # a 429 that has not slowed the site down yet
    is_at_fault: bool = False

    def note(self, attempt: Attempt) -> None:
        if not self.refusals:
            self.pages_before = self.site.pace.pages
        self.refusals.append(_Refusal(attempt))
        exit = attempt.paced
        self.exit_serves_others |= exit is None or (exit.has_served and not exit.refusals)

    @property
    def is_suspect(self) -> bool:
        if self.was_served:
            return len(self.refusals) >= ENOUGH_IF_ONCE_SERVED and self.site.pace.pages > self.pages_before
        return len(self.refusals) >= ENOUGH


class Refusals:
    def __init__(self, attribution: Attribution, pacing: Pacing, search: Search, sessions: Sessions) -> None:
        self._attribution, self._pacing, self._search, self._sessions = attribution, pacing, search, sessions
        self._urls: OrderedDict[int, _Url] = OrderedDict()  # the least recently refused first
        self._in_doubt: dict[Site, _Url] = {}  # The site's next page decides.

    def refused(self, job: Job, attempt: Attempt, block: Failure, now: float) -> bool:
        """Returns whether the job should have another attempt."""
        site, session, url = job.site, job.session, self._url(job)
        if url.is_at_fault:
            return False
        if session and self._sessions.is_first_challenge(job, session, attempt, block, now):
            return False
        if self._in_doubt.get(site) is not url:
            self._in_doubt.pop(site, None)  # Other URLs are being refused too.
        url.note(attempt)
        means_slower = self._means_slower(job, attempt, block, now)
        if means_slower:
            self._slow_down(site, url, now)
            _back_off(job, attempt, block, now)
        elif attempt.paced:
            self._pacing.excuse(site, attempt.paced, attempt.paced.slowdown)
        if block.retry_after:
            self._pacing.hold(site, attempt, block.retry_after, now)

        is_retried = self._may_retry(job)
        # A lone endpoint is taken for one address only once new connections have not helped.
        is_endpoint = attempt.upstream.is_lone and not attempt.paced
        has_other_exits = is_endpoint and (is_retried or (url.is_suspect and site.pace.pages))
        if (not means_slower or block.retry_after is not None) and not has_other_exits:
            self._attribution.blocked(site, attempt.upstream, block, attempt.began)
        if job.login and session and not session.first_site:
            self._sessions.unpin(session)  # It has no address to lose yet, and no client to report for it.
        if url.is_suspect and not is_retried:
            self._in_doubt[site] = url
        return is_retried

    def _means_slower(self, job: Job, attempt: Attempt, block: Failure, now: float) -> bool:
        if block.status != 429 or 429 in job.site.rule.block_statuses or attempt.paced is None:
            return False
        return not self._pacing.is_banned(attempt.paced, attempt, now)

    def _slow_down(self, site: Site, url: _Url, now: float) -> None:
        """On a site with several bad URLs, a new URL's 429 counts only once a retry has been served."""
        refusal = url.refusals[-1]
        has_bad_urls = site.pace.bad_urls > 1 and now < site.pace.served_at + 1
        if has_bad_urls and site.rule.retry_blocked and not url.was_served:
            url.put_off = url.put_off or refusal.attempt
        elif not url.is_suspect:
            refusal.slowdown = self._pacing.refused(site, refusal.attempt, now)

    def served(self, job: Job, attempt: Attempt, now: float) -> None:
        """The site has answered a request with something other than a refusal."""
        self._pacing.served(job.site, attempt, now)
        if job.session and job.session.challenge:
            self._sessions.passed_challenge(job, job.session)
        if self._urls and (url := self._urls.get(job.url)) and url.refusals:
            if url.put_off:
                self._pacing.refused(job.site, url.put_off, now)
            self._forget(job.url)
            self._urls[job.url] = _Url(job.site, was_served=True)
        if self._in_doubt and (url := self._in_doubt.get(job.site)):
            url.exit_serves_others |= any(
                refusal.attempt.upstream is attempt.upstream for refusal in url.refusals
            )
            self._decide(url)

    def _may_retry(self, job: Job) -> bool:
        """A site may close an account whose requests hop from one address to another."""
        rule = job.site.rule
        is_login = job.login is not None and rule.rotate == "auto"
        return (
            rule.retry_blocked
            and not is_login
            and job.not_before < job.deadline
            and self._search.may_retry(job)
        )

    def _decide(self, url: _Url) -> None:
        """Exits that have served nothing may all be banned, so one of them is let back to show it."""
        for refusal in url.refusals if url.exit_serves_others else [url.refusals[0]]:
            self._attribution.blocks.forgive(url.site.name, refusal.attempt.upstream.id)
            if refusal.attempt.paced:
                self._pacing.excuse(url.site, refusal.attempt.paced, refusal.slowdown)
        if url.exit_serves_others:
            url.is_at_fault = True
            url.site.pace.bad_urls += 1
            del self._in_doubt[url.site]

    def _url(self, job: Job) -> _Url:
        url = self._urls.setdefault(job.url, _Url(job.site))
        self._urls.move_to_end(job.url)
        if len(self._urls) > MAX_URLS:
            self._forget(next(iter(self._urls)))
        return url

    def _forget(self, key: int) -> None:
        url = self._urls.pop(key)
        if self._in_doubt.get(url.site) is url:
            del self._in_doubt[url.site]


def _back_off(job: Job, attempt: Attempt, block: Failure, now: float) -> None:
    """The job's few attempts must outlast the wait, and one URL's `Retry-After` must not stop every exit."""
    job.allow_again(attempt.upstream)
    refusals = sum(1 for other in job.attempts if other.failure and other.failure.status == 429)
    if refusals > 1:
        wait = max(FIRST_BACKOFF, 2 * job.site.pace.pause) * 2 ** (refusals - 2)
        job.back_off(now + (block.retry_after if block.retry_after and refusals >= ENOUGH else wait))
