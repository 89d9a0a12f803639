"""What a site means when it refuses a request: "slower", "not you", or "not this URL".

A 429 slows the site down (`balancer/pacing.py`). A challenge, or a status in `block_statuses`, blocks the
exit on that site. A URL that is refused through any exit, while others are served, costs nobody, and what its
refusals have already cost is given back.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from functools import partial
from math import inf

from gateway.policy.affinity.sessions import Sessions
from gateway.policy.balancer.pacing import QUOTA_WAIT, Pacing
from gateway.policy.balancer.search import Search
from gateway.policy.health.attribution import Attribution
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failure
from gateway.policy.model.job import Job, Site
from gateway.policy.model.pace import Pace, Quota, Slowdown

ENOUGH = 3  # After this many refusals in a row, the URL itself is suspected.
ENOUGH_IF_ONCE_SERVED = 15
MAX_IN_DOUBT = 16  # With this many URLs refused and no page between, the site is taken at its word.
SHORT_PAUSE = 5.0  # A `Retry-After` up to this long may stop the whole site.
MAX_URLS, MAX_REFUSALS = 20_000, 64
JUST_SERVED = 1.0  # A site that served a page within this long is not refusing every URL.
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
    deferred: Attempt | None = None  # a 429 that has not slowed the site down yet
    held_until: float = -inf
    is_at_fault: bool = False

    def note(self, attempt: Attempt) -> None:
        if not self.refusals:
            self.pages_before = self.site.pace.pages
        self.refusals.append(_Refusal(attempt))
        exit = attempt.paced
        if exit is None or (exit.has_served and not exit.refusals):
            self.exit_serves_others = True

    @property
    def is_suspect(self) -> bool:
        if self.was_served:
            return len(self.refusals) >= ENOUGH_IF_ONCE_SERVED and self.site.pace.pages > self.pages_before
        return len(self.refusals) >= ENOUGH


class Refusals:
    def __init__(self, attribution: Attribution, pacing: Pacing, search: Search, sessions: Sessions) -> None:
        self._attribution, self._pacing, self._search, self._sessions = attribution, pacing, search, sessions
        self._urls: OrderedDict[int, _Url] = OrderedDict()  # the least recently refused first
        self._in_doubt: dict[Site, set[_Url]] = {}  # The site's next page decides.

    def admit(self, job: Job) -> None:
        if self._urls and (url := self._urls.get(job.url)) and not url.is_at_fault:
            job.not_before = url.held_until

    def refused(self, job: Job, attempt: Attempt, block: Failure, now: float) -> bool:
        """Returns whether the job should have another attempt."""
        site, session, url = job.site, job.session, self._url(job)
        if url.is_at_fault:
            return False
        if session and self._sessions.is_first_challenge(job, session, attempt, block, now):
            return False
        if not (url.refusals or block.retry_after) and now > site.pace.served_at + QUOTA_WAIT:
            self._in_doubt.pop(site, None)  # The site is refusing every URL.
        url.note(attempt)
        is_banned = self._pace(job, attempt, block, url, now)
        is_retried = self._may_retry(job, url, now)
        # An endpoint is blocked only once new connections have not helped.
        has_other_exits = not attempt.paced and (is_retried or (url.is_suspect and site.pace.pages))
        keeps_last_exit = not has_other_exits and self._would_shut_site(job, attempt, block, url)
        if keeps_last_exit:
            url.held_until, is_retried = now + (block.retry_after or 0), False
        elif (is_banned or block.retry_after is not None) and not has_other_exits:
            self._attribution.blocked(site, attempt.upstream, block, attempt.began)
        if job.login and session and not session.first_site:
            self._sessions.unpin(session)  # It has no address to lose yet, and no client to report for it.
        if (keeps_last_exit or url.is_suspect) and not is_retried:
            self._in_doubt.setdefault(site, set()).add(url)
        return is_retried

    def served(self, job: Job, attempt: Attempt, now: float) -> None:
        """The site has answered a request with something other than a refusal."""
        self._pacing.served(job.site, attempt, now)
        if job.session and job.session.challenge:
            self._sessions.passed_challenge(job, job.session)
        if job.site.pace.quota:
            self._confirm_quota(job, job.site.pace, job.site.pace.quota)
        if self._urls and (url := self._urls.get(job.url)):
            if url.deferred:
                self._pacing.refused(job.site, url.deferred, now)
            self._forget(job.url)
            self._urls[job.url] = _Url(job.site, was_served=True)
        for url in self._in_doubt.pop(job.site, ()) if self._in_doubt else ():
            if any(each.attempt.upstream is attempt.upstream for each in url.refusals):
                url.exit_serves_others = True
            self._decide(url)

    def _confirm_quota(self, job: Job, pace: Pace, quota: Quota) -> None:
        """A run of bad URLs looks like a quota that is used up, but none of those is served on a retry."""
        url = self._urls.get(job.url)
        has_waited = url and any(each.attempt.began < quota.ended_at for each in url.refusals)
        if has_waited or not job.site.rule.retry_blocked:
            self._pacing.confirm_quota(pace, quota)
            pace.bad_urls = 0  # Those that ran out of attempts had only met the quota.

    def _pace(self, job: Job, attempt: Attempt, block: Failure, url: _Url, now: float) -> bool:
        """Slow the site or the job down as the refusal asks. Returns True if it means "not you" instead."""
        site, exit = job.site, attempt.paced
        if block.retry_after:
            self._pacing.hold(site, attempt, block.retry_after, now)
        if not site.rule.means_slower(block.status) or (exit and self._pacing.is_banned(exit, attempt, now)):
            if exit:
                self._pacing.undo(site, exit, exit.slowdown)
            return True
        pace = site.pace
        pace.in_a_row, pace.refused_at = pace.in_a_row + 1 if pace.refused_at >= pace.served_at else 1, now
        is_deferred = _may_be_another_bad_url(url, now)
        # While other URLs are served, this one's second 429 says more about it than about the pace.
        is_repeat = pace.pages > url.pages_before and not url.was_served
        if exit:
            job.allow_again(attempt.upstream)
            if is_deferred:
                url.deferred = attempt
            elif not (url.is_suspect or is_repeat):
                url.refusals[-1].slowdown = self._pacing.refused(site, attempt, now)
        else:
            url.refusals[-1].slowdown = self._pacing.refused_endpoint(job, attempt, len(url.refusals), now)
        if not (is_deferred or attempt.upstream.spec.rotating):
            _back_off(job, block, block.retry_after if exit else None, now)
        return exit is None  # An exit that is used only once cannot be asked more slowly.

    def _would_shut_site(self, job: Job, attempt: Attempt, block: Failure, url: _Url) -> bool:
        """Whether a long `Retry-After` that may be about the URL would block the site's last exit."""
        doubted = len(self._in_doubt.get(job.site, ()))
        if job.site.rule.retry_blocked:  # Our own retries may be what has blocked the other exits.
            may_be_at_fault = (len(url.refusals) > 1 or doubted > 0) and doubted < MAX_IN_DOUBT
        else:
            may_be_at_fault = len(url.refusals) > 1 and url.exit_serves_others and not url.was_served
        is_long = (block.retry_after or 0) > SHORT_PAUSE
        return is_long and may_be_at_fault and self._search.is_last(job, attempt.upstream)

    def _may_retry(self, job: Job, url: _Url, now: float) -> bool:
        """A site may close an account whose requests hop from one address to another."""
        rule = job.site.rule
        is_login = job.login is not None and rule.rotate == "auto"
        is_hopeless = job.not_before >= job.deadline or (url.is_suspect and _may_be_another_bad_url(url, now))
        return rule.retry_blocked and not (is_login or is_hopeless) and self._search.may_retry(job)

    def _decide(self, url: _Url) -> None:
        """Exits that have served nothing may all be banned, so one of them is let back to show it."""
        for refusal in url.refusals if url.exit_serves_others else [url.refusals[0]]:
            self._attribution.blocks.undo(url.site.name, refusal.attempt.upstream.id)
            self._pacing.undo(url.site, refusal.attempt.paced, refusal.slowdown)
        if url.exit_serves_others:
            url.is_at_fault = True
            url.site.pace.bad_urls += 1
        else:
            self._in_doubt[url.site] = {url}  # Only the latest waits for the exit that was let back.

    def _url(self, job: Job) -> _Url:
        if (url := self._urls.get(job.url)) is None:
            last = job.site.baseline.last_page
            was_served = last is not None and last.url == job.url and last.status < 400
            url = self._urls[job.url] = _Url(job.site, was_served)
        self._urls.move_to_end(job.url)
        if len(self._urls) > MAX_URLS:
            self._forget(next(iter(self._urls)))
        return url

    def _forget(self, key: int) -> None:
        url = self._urls.pop(key)
        if others := self._in_doubt.pop(url.site, set()) - {url}:
            self._in_doubt[url.site] = others


def _may_be_another_bad_url(url: _Url, now: float) -> bool:
    """On a site with several, a new URL's 429 counts only once a retry has been served."""
    site = url.site
    serves_others = now < site.pace.served_at + JUST_SERVED and site.pace.in_a_row <= 2 * ENOUGH
    return site.pace.bad_urls > 1 and serves_others and site.rule.retry_blocked and not url.was_served


def _back_off(job: Job, block: Failure, retry_after: float | None, now: float) -> None:
    """The job's few attempts must outlast the wait, and one URL's `Retry-After` must not stop every exit."""
    refusals = sum(1 for each in job.attempts if each.failure and each.failure.status == block.status)
    if refusals > 1:
        pace = job.site.pace
        wait = max(FIRST_BACKOFF, min(pace.gap, 1), 2 * (pace.next_at - now)) * 2 ** (refusals - 2)
        job.not_before = now + (retry_after if retry_after and refusals >= ENOUGH else wait)
