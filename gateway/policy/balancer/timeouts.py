"""How long an attempt may wait in its present stage."""

from dataclasses import dataclass
from math import inf

from gateway.policy.balancer.search import Search
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.failures import Stage
from gateway.policy.model.job import Job
from gateway.policy.model.session import Pin, Session
from gateway.policy.pool.upstreams import Pool

SILENCE = 5.0  # A plain request waits at least this long for its response.


@dataclass(slots=True)
class Timeouts:
    env: Environment
    pool: Pool
    search: Search

    def due(self, job: Job, attempt: Attempt) -> float:
        """When to stop waiting. Ask again then, because the answer may have changed."""
        budget, due = job.budget, self._of_stage(job, attempt)
        if budget.deadline <= budget.response or budget.deadline <= budget.connect:
            due = min(due, self._share_of_deadline(job, attempt))
        if job.session and _may_leave_pin(job, job.session, attempt):
            due = min(due, attempt.stage_began + job.site.long_wait)
        return min(due, job.deadline, job.ends_at)

    def _of_stage(self, job: Job, attempt: Attempt) -> float:
        budget, stage, began = job.budget, attempt.stage, attempt.stage_began
        if stage is Stage.RESPONSE:
            if job.slow_fetches or not job.repeatable:
                return began + budget.response
            return began + min(self._on_quick_site(job, began), budget.response)
        if stage is not Stage.TUNNEL:
            return began + budget.stall if stage is Stage.BODY else attempt.began + budget.connect
        if attempt.sent:
            return began + budget.response
        if job.server_name:  # This is our own TLS handshake, which costs nothing to try elsewhere.
            return began + min(budget.connect, budget.response)
        if job.session:  # It gets no hedge, so this leaves time for a retry and a move.
            return began + min(budget.deadline / 3, budget.response)
        # Once overtaken or abandoned, it waits only to be judged.
        is_wanted = not (attempt.late or job.over) and self.env.clock() >= began + budget.connect
        return began + (budget.response if is_wanted else min(budget.connect, budget.response))

    def _on_quick_site(self, job: Job, began: float) -> float:
        """A plain request is never hedged, so on a site that is known to be quick it leaves early, once."""
        least = max(SILENCE, job.budget.connect)
        if self.env.clock() < began + least:
            return least
        median = job.site.medians.get(Stage.RESPONSE)
        return max(least, 8 * median.value) if median and self.search.has_alternative(job) else inf

    def _share_of_deadline(self, job: Job, attempt: Attempt) -> float:
        """Under a deadline that one stage's timeout would use up, an attempt gets half of the time left."""
        stage = attempt.stage
        if stage is Stage.BODY or not job.id:
            return inf
        has_other = not job.lease and (len(self.pool.upstreams) > 1 or attempt.upstream.spec.rotating)
        site_may_be_slow = len(job.site.failing) > 1  # Then no half would be enough.
        if site_may_be_slow or not (has_other and job.has_attempts_left and job.may_repeat):
            return inf
        began, median = attempt.began, job.site.medians.get(Stage.HANDSHAKE)
        if stage in (Stage.RESPONSE, Stage.TUNNEL):
            began, median = attempt.stage_began, job.site.medians.get(stage)
        return began + max((job.deadline - began) / 2, 2 * median.value if median else 0)


def _may_leave_pin(job: Job, session: Session, attempt: Attempt) -> bool:
    """A pin that has failed twice gets less time, so that even an impatient client sees another tried."""
    if session.strict or session.failover.strikes < 2 or session.failover.site != job.site.name:
        return False
    is_first = attempt is job.attempts[0] and Pin.of(attempt) == session.pin
    return is_first and job.may_repeat and attempt.stage is not Stage.BODY
