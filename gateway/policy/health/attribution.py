"""Why an upstream is cooling. Every cooldown, block and pause starts here, and `cooldowns.py` says how long.

`health.reason` is the kind of the failure, and its row in `model/failures.py` gives the blame.

method      reason                        what happened                           what cools
charge      blame UPSTREAM or ACCOUNT     it failed by itself, once               the upstream
_rejected   blame ACCOUNT                 its account's endpoints reject a login  the account, or a country
_witnessed  blame UNCLEAR or BODY         it failed, and a peer reached the site  the site, then the upstream
blocked     target_blocked                the site refused it, or a client says   the site
judged      bad_results                   it has faults that its peers have not   the site, or the upstream
questioned  wrong_answer                  it failed a question that peers passed  the upstream
swept       a failed connect              a sweep could not reach it              the upstream

Otherwise the state was read from the store, where another gateway or an earlier run put it by these rules.
"""

from dataclasses import dataclass, replace

from gateway.policy.health import witnesses
from gateway.policy.health.accounts import Accounts
from gateway.policy.health.blocks import Blocks, country_site
from gateway.policy.health.cooldowns import STRAY_REJECTION, Cooldowns
from gateway.policy.health.network import Network
from gateway.policy.health.questions import Questions
from gateway.policy.health.scores import Scores
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.breaker import State
from gateway.policy.model.environment import Environment
from gateway.policy.model.failures import JUDGED_BY_RESULT, UNREACHABLE, Blame, Failure, Kind, Stage
from gateway.policy.model.job import Job, Site
from gateway.policy.model.results import Answer, Question, Verdict
from gateway.policy.model.upstream import Upstream
from gateway.policy.pool.upstreams import Pool

LONG_WAIT = 1.0


@dataclass(slots=True)
class Attribution:
    env: Environment
    pool: Pool
    scores: Scores
    cooldowns: Cooldowns
    blocks: Blocks
    accounts: Accounts
    network: Network
    questions: Questions

    def failed(self, job: Job, attempt: Attempt, failure: Failure) -> None:
        """A failure that the site may have caused waits for `resolve`."""
        upstream, country = attempt.upstream, job.filter.country
        self._login_failed(attempt, failure)
        named_country = country and "country" in upstream.placeholders
        if failure.is_upstreams_own and failure.kind is Kind.PROXY_AUTH and named_country:
            site = country_site(country)
            wait = STRAY_REJECTION if upstream.is_lone and not self.blocks.get(site, upstream.id) else None
            self.blocks.add(site, upstream.id, replace(failure, retry_after=wait), attempt.began)
            self._rejected(attempt, failure, country)
        elif failure.is_upstreams_own:
            self.charge(attempt, failure)
        elif failure.blame in (Blame.UNCLEAR, Blame.BODY):
            job.pending += (attempt,)
            witnesses.note_failure(job.site, upstream)
            if failure.blame is Blame.BODY or not upstream.score.proven:
                self.scores.demote(upstream)

    def check_failed(self, attempt: Attempt, failure: Failure) -> None:
        """Charge a health check's failure if it is the upstream's own. Others wait for a peer's success."""
        self._login_failed(attempt, failure)
        if failure.is_upstreams_own:
            self.charge(attempt, failure)

    def charge(self, attempt: Attempt, failure: Failure) -> None:
        """The upstream is at fault whatever the site, so one failure cools it."""
        self.scores.failed(attempt.upstream)
        self.cooldowns.trip(attempt.upstream, failure, attempt.began)
        if failure.kind in UNREACHABLE:
            self.network.unreachable(attempt.upstream)
        if failure.blame is Blame.ACCOUNT:
            self._rejected(attempt, failure, None)

    def _rejected(self, attempt: Attempt, failure: Failure, country: str | None) -> None:
        """Five endpoints in a row pause their account, or seven if the one that last worked is not one.

        An account of three or four takes all. If each login named the same country, only that cools.
        """
        upstream, account = attempt.upstream, attempt.upstream.account
        if account is None or not self.accounts.rejected(account, upstream, country):
            return
        if account.country and not account.paused:
            longest = replace(failure, retry_after=self.env.rules.cooldown.max)
            for member in account.members:
                self.blocks.add(country_site(account.country), member.id, longest, self.env.clock())
        else:
            self.accounts.pause(account, attempt, failure)

    def _login_failed(self, attempt: Attempt, failure: Failure) -> None:
        """However a paused account's probe fails, the vendor may have counted it, so the pause goes on."""
        account = attempt.upstream.account
        if account and (cause := self.accounts.failed(account, attempt, failure)):
            self.accounts.pause(account, attempt, cause)

    def resolve(self, job: Job) -> None:
        """Decide the failures that waited for a witness. A body's is known only at the job's end."""
        pending, job.pending = job.pending, ()
        for attempt in pending:
            assert attempt.failure
            if attempt.failure.blame is Blame.BODY and not job.over:
                job.pending += (attempt,)
            elif witnesses.is_witnessed(job, attempt, attempt.failure):
                self._witnessed(job.site, attempt, attempt.failure)
            elif attempt.left and not job.witness:
                self.scores.fell_silent(attempt.upstream, self.env.clock())
            elif job.site.failing == (attempt.upstream,):
                self.scores.suspect(attempt.upstream)

    def _witnessed(self, site: Site, attempt: Attempt, failure: Failure) -> None:
        """One failure cools the upstream on this site, unless it was in a body.

        It cools everywhere after `cooldown.after` of them with no whole answer between, or one as a probe.
        """
        upstream = attempt.upstream
        self.scores.failed(upstream)
        if upstream.spec.rotating:
            return  # One exit was at fault, and the next attempt gets another.
        if failure.kind is not Kind.PROXY_THROTTLED:
            failure = replace(failure, retry_after=None)  # It is the upstream's, and not the site's.
        is_new = failure.blame is Blame.BODY or (
            self.blocks.add(site.name, upstream.id, failure, attempt.began)
            and upstream.score.worked_at < attempt.began
        )
        too_many = is_new and self.scores.strike(upstream) >= self.env.rules.cooldown.after
        if too_many or upstream.health.state is State.PROBE:
            self.cooldowns.trip(upstream, failure, attempt.began)
        else:
            self.scores.missed(upstream)

    def blocked(self, site: Site, upstream: Upstream, failure: Failure, began: float) -> None:
        """One refusal that means "not you", or one report, blocks every upstream that shares the exit."""
        if not upstream.spec.rotating:
            for id in self.pool.sharing_exit(upstream):
                self.blocks.add(site.name, id, failure, began)

    def judged(self, site: Site, attempt: Attempt, verdict: Verdict) -> None:
        """Three faults in a row are enough if no peer shows them, or two trickles. It takes more the more
        peers do: about ten on a site that fails a fifth of its requests.

        The upstream cools on their site, or everywhere if they came from several. A probe needs only one.
        """
        upstream, block = attempt.upstream, self.blocks.get(site.name, attempt.upstream.id)
        # Each slow one holds up a client, so they must be rare.
        if verdict.was_slow or not verdict.is_evidence:
            self.scores.demote(upstream)
        if not verdict.is_evidence:
            return
        if verdict.is_enough_everywhere or upstream.health.reason in JUDGED_BY_RESULT:
            self.scores.failed(upstream)
            self.cooldowns.trip(upstream, verdict.failure, attempt.began)
        elif verdict.is_enough_here or (block and block.health.reason == Kind.BAD_RESULTS):
            self.scores.failed(upstream)
            self.blocks.add(site.name, upstream.id, verdict.failure, attempt.began)

    def questioned(
        self, upstream: Upstream, question: Question, answer: Answer | None, peers: list[Answer]
    ) -> None:
        """One wrong answer cools the upstream, if most of the peers that were asked answered otherwise."""
        if failure := self.questions.answered(upstream, question, answer, peers):
            self.cooldowns.trip(upstream, failure, self.env.clock())

    def swept(self, failures: dict[Upstream, Failure | None], began: float, *, of_whole_pool: bool) -> None:
        """One failed connect cools a proven upstream, which spares requests from finding out one by one."""
        for upstream, failure in self.network.swept(failures, began, of_whole_pool=of_whole_pool).items():
            if failure and upstream.score.proven:
                self.cooldowns.trip(upstream, failure, began)

    def abandoned(self, attempt: Attempt, now: float) -> None:
        """Nothing cools, but clients that give up early must not keep a silent upstream in favour."""
        if attempt.sent and attempt.stage is not Stage.BODY and now > attempt.stage_began + LONG_WAIT:
            self.scores.suspect(attempt.upstream)
