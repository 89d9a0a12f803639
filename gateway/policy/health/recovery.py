"""What a success undoes, and what is taken in from the store."""

from dataclasses import dataclass

from gateway.policy.health import witnesses
from gateway.policy.health.accounts import Accounts
from gateway.policy.health.blocks import Blocks
from gateway.policy.health.cooldowns import Cooldowns
from gateway.policy.health.network import Network
from gateway.policy.health.scores import Scores
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.breaker import Block, Health
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import CloseTunnels
from gateway.policy.model.failures import JUDGED_BY_RESULT, REPORTED, Blame
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import Snapshot, Upstream
from gateway.policy.pool.upstreams import Pool


@dataclass(slots=True)
class Recovery:
    env: Environment
    pool: Pool
    scores: Scores
    cooldowns: Cooldowns
    blocks: Blocks
    accounts: Accounts
    network: Network

    def accepted(self, attempt: Attempt, now: float) -> None:
        """The upstream can be reached, and has accepted its credentials."""
        self.network.connected(now)
        if account := attempt.upstream.account:
            self.accounts.accepted(account, attempt, now)

    def answered(self, job: Job, attempt: Attempt, now: float) -> None:
        """A target has answered through the upstream. A health check's job has no id, and lifts no block."""
        upstream, error = attempt.upstream, attempt.failure
        self.accepted(attempt, now)
        self.scores.worked(upstream, now, proof=error is None)
        if upstream.health.reason and upstream.health.reason not in JUDGED_BY_RESULT:
            self.cooldowns.recover(upstream, attempt.began, "a probe succeeded")
        if self.blocks.by_site and job.id and not (error and error.blame is Blame.BLOCK):
            self.blocks.lift(job, attempt)
        witnesses.note_answer(job, attempt, now)

    def screened(self, upstream: Upstream, *, alive: bool) -> None:
        """A screening changes an upstream's rank, and never its state."""
        self.scores.screened(upstream, alive=alive)
        if alive:
            self.network.connected(self.env.clock())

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
