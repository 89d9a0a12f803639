"""Who is charged for a failure, and what a success undoes. `Kind` gives the blame for each failure."""

from dataclasses import dataclass

from gateway.policy.health.accounts import Accounts
from gateway.policy.health.blocks import Blocks, country_site
from gateway.policy.health.cooldowns import Cooldowns
from gateway.policy.health.network import Network
from gateway.policy.health.scores import Scores
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.breaker import Block, Health, State
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import CloseTunnels
from gateway.policy.model.failures import JUDGED_BY_RESULT, REPORTED, UNREACHABLE, Blame, Failure, Kind, Stage
from gateway.policy.model.job import Job, Site
from gateway.policy.model.upstream import Snapshot, Upstream
from gateway.policy.pool.upstreams import Pool

MAX_FAILING = 256  # upstreams noted for one site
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

    def failed(self, job: Job, attempt: Attempt, failure: Failure) -> None:
        upstream, site, country = attempt.upstream, job.site, job.filter.country
        if upstream.account:
            self.accounts.failed(upstream.account, attempt, failure)
        named_country = country and "country" in upstream.placeholders
        if failure.is_upstreams_own and failure.kind is Kind.PROXY_AUTH and named_country:
            self.blocks.add(country_site(country), upstream.id, failure, attempt.began)
            self.accounts.rejected(upstream, failure, attempt.began, country)
        elif failure.is_upstreams_own:
            self.charge(attempt, failure)
        elif failure.blame in (Blame.UNCLEAR, Blame.BODY):
            job.pending += (attempt,)
            if upstream not in site.failing:
                site.failing = (*site.failing, upstream)[-MAX_FAILING:]
            if failure.blame is Blame.BODY or not upstream.score.proven:
                self.scores.demote(upstream)

    def abandoned(self, attempt: Attempt, now: float) -> None:
        """Clients that always give up before our timeout must not keep a silent upstream in favour."""
        if attempt.sent and attempt.stage is not Stage.BODY and now > attempt.stage_began + LONG_WAIT:
            self.scores.suspect(attempt.upstream)

    def charge(self, attempt: Attempt, failure: Failure) -> None:
        """The upstream is at fault, whatever the site."""
        self.scores.failed(attempt.upstream)
        self.cooldowns.trip(attempt.upstream, failure, attempt.began)
        if failure.kind in UNREACHABLE:
            self.network.unreachable(attempt.upstream)
        if failure.blame is Blame.ACCOUNT:
            self.accounts.rejected(attempt.upstream, failure, attempt.began, None)

    def blocked(self, site: Site, upstream: Upstream, failure: Failure, began: float) -> None:
        """The site has blocked this exit, and so every upstream that is known to share it."""
        if not upstream.spec.rotating:
            for id in self.pool.sharing_exit(upstream):
                self.blocks.add(site.name, id, failure, began)

    def resolve(self, job: Job) -> None:
        """Decide the failures that waited for a witness. A body's is known only at the job's end."""
        pending, job.pending = job.pending, ()
        for attempt in pending:
            assert attempt.failure
            if attempt.failure.blame is Blame.BODY and not job.over:
                job.pending += (attempt,)
            elif _is_witnessed(job, attempt, attempt.failure):
                self._witnessed(job, attempt, attempt.failure)
            elif job.site.failing == (attempt.upstream,):
                self.scores.suspect(attempt.upstream)

    def _witnessed(self, job: Job, attempt: Attempt, failure: Failure) -> None:
        """The upstream cools on this site at once, and on all sites after several such failures in a row."""
        upstream = attempt.upstream
        self.scores.failed(upstream)
        if upstream.spec.rotating:
            return  # One exit was at fault, and the next attempt gets another.
        is_new = failure.blame is Blame.BODY or (
            self.blocks.add(job.site.name, upstream.id, failure, attempt.began)
            and upstream.score.worked_at < attempt.began
        )
        too_many = is_new and self.scores.strike(upstream, failure.blame) >= self.env.rules.cooldown.after
        if too_many or upstream.health.state is State.PROBE:
            self.cooldowns.trip(upstream, failure, attempt.began)
        else:
            self.scores.missed(upstream)

    def accepted(self, upstream: Upstream, now: float) -> None:
        """The upstream can be reached, and has accepted its credentials."""
        self.network.connected(now)
        if upstream.account:
            self.accounts.accepted(upstream.account, upstream, now)

    def worked(self, attempt: Attempt, now: float, *, proof: bool) -> None:
        """A target has answered through the upstream."""
        upstream = attempt.upstream
        self.accepted(upstream, now)
        self.scores.worked(upstream, now, proof=proof)
        if upstream.health.reason and upstream.health.reason not in JUDGED_BY_RESULT:
            self.cooldowns.recover(upstream, attempt.began, "a probe succeeded")

    def answered(self, job: Job, attempt: Attempt, now: float) -> None:
        upstream, site, error = attempt.upstream, job.site, attempt.failure
        self.worked(attempt, now, proof=error is None)
        if self.blocks.by_site and not (error and error.blame is Blame.BLOCK):
            self.blocks.lift(job, attempt)
        # Broken proxies send errors of their own, so an error is a witness only from one that works.
        if error is None or (upstream.score.proven and (error.status or 0) < 500):
            if site.failing:
                _note_recovery(site, upstream, now)
            site.last_answer = attempt
            job.witness = job.witness or attempt

    def delivered(self, site: Site, attempt: Attempt) -> None:
        site.last_whole_body = attempt
        self.scores.delivered(attempt.upstream)

    def screened(self, upstream: Upstream, *, alive: bool) -> None:
        """A screening changes an upstream's rank, and never its state."""
        self.scores.screened(upstream, alive=alive)
        if alive:
            self.network.connected(self.env.clock())

    def checked(self, attempt: Attempt, exit_ip: str | None) -> None:
        """A health check has ended. Its round decides a failure that may be the URL's."""
        upstream, failure, now = attempt.upstream, attempt.failure, self.env.clock()
        self.scores.checked(upstream, now, None if failure else attempt.elapsed)
        if failure is None:
            self.worked(attempt, now, proof=True)
            self.pool.set_exit_ip(upstream, exit_ip)
        elif upstream.account:
            self.accounts.failed(upstream.account, attempt, failure)
        if failure and failure.is_upstreams_own:
            self.charge(attempt, failure)

    def restore(self, id: str, stored: Snapshot) -> None:
        """Take in an upstream from the store. If it is listed, the counts are another gateway's own."""
        if (upstream := self.pool.upstreams.get(id)) is None:
            self.pool.remember(id, stored)
            return
        self.pool.set_exit_ip(upstream, stored.exit_ip or upstream.exit_ip)
        if stored.proven:
            self.scores.prove(upstream)
        if stored.health is not upstream.health:
            self.cooldowns.set(upstream, stored.health, announce=False)

    def restore_block(self, site: str, id: str, stored: Health) -> None:
        """A report closes tunnels here as it has on the gateway that took it."""
        self.blocks.set(self.blocks.get(site, id) or Block(site, id), stored, announce=False)
        if stored.detail == REPORTED and stored.until and stored.until > self.env.clock():
            self.env.emit(CloseTunnels(session="", site=site, upstreams=frozenset([id])))


def _note_recovery(site: Site, upstream: Upstream, now: float) -> None:
    failing, site.failing = site.failing, ()
    if len(failing) > 1 and upstream in failing:
        site.recovered_at = now  # It was failing here along with others, so the site was down.
    # Several sessions can have broken upstreams at once, but in an outage their candidates fail too.
    if site.recovered_at == now or (len(failing) > 2 and now < site.candidate_failed_at + 10):
        site.outage_ended_at = now


def _is_witnessed(job: Job, attempt: Attempt, failure: Failure) -> bool:
    site, upstream, of_body, witness = job.site, attempt.upstream, failure.blame is Blame.BODY, job.witness
    if attempt.began < site.recovered_at:
        return False
    if witness is None or (of_body and witness.failure):
        if any(other.upstream is not upstream and _got_nothing(other) for other in job.attempts):
            return False  # This very request fails through others too.
        witness = site.last_whole_body if of_body else site.last_answer
        if witness is None or witness.began < attempt.began:
            return False
    nearly_as_slow = failure.timed_out and 2 * witness.took > (attempt.elapsed or 0)
    return witness.upstream is not upstream and not nearly_as_slow


def _got_nothing(attempt: Attempt) -> bool:
    if (failure := attempt.failure) is None:
        return attempt.sent  # It was given up before its answer.
    return failure.kind is Kind.DEADLINE or failure.blame in (Blame.UNCLEAR, Blame.BODY)
