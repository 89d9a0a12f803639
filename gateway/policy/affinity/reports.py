"""A client's word that a site has blocked it, which the gateway cannot see inside a tunnel."""

from dataclasses import dataclass
from typing import NamedTuple

from gateway.policy.affinity.sessions import Sessions
from gateway.policy.health.attribution import Attribution
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import CloseTunnels
from gateway.policy.model.failures import REPORTED, Failure, Kind, Refused, Stage, printable
from gateway.policy.model.job import Site
from gateway.policy.model.session import Pin, Session
from gateway.policy.model.upstream import Upstream
from gateway.policy.pool.sites import Sites
from gateway.policy.pool.stats import Stats
from gateway.policy.pool.upstreams import Pool


class Reported(NamedTuple):
    site: str
    upstream: str | None  # the one that was blocked, or None if the report came late
    moved: bool


@dataclass(slots=True)
class Reports:
    env: Environment
    pool: Pool
    sites: Sites
    stats: Stats
    attribution: Attribution
    sessions: Sessions

    def by_session(self, name: str, host: str, retry_after: float | None, current: bool = False) -> Reported:
        """`current` means that the blocked request is known to have begun after the last report."""
        site, session, now = self.sites.of(host), self.sessions.find(name), self.env.clock()
        session = self.sessions.by_name.get((session.side_sessions or {}).get(site.name, ""), session)
        upstream = self.sessions.upstream_of(session.pin)
        is_unvisited = session.visited is not None and site.name not in session.visited
        if upstream is None or is_unvisited or (now < session.reports_from and not current):
            return Reported(site.name, None, False)
        return self._block(site, upstream, retry_after, now, session)

    def by_upstream(self, id: str, host: str, retry_after: float | None) -> Reported:
        return self._block(self.sites.of(host), self.pool.find(id), retry_after, self.env.clock(), None)

    def by_request(self, id: str, host: str | None, retry_after: float | None) -> Reported:
        job = self.stats.find(id)
        if job is None or (carrier := job.carrier) is None:
            raise Refused(404, f"request '{printable(id, 60)}' is unknown, or no upstream carried it")
        has_stayed = job.session and job.session.pin == Pin.of(carrier)
        self.env.emit(CloseTunnels(request=id))
        site, session = self.sites.of(host or job.host), job.session if has_stayed else None
        return self._block(site, carrier.upstream, retry_after, carrier.began, session)

    def _block(
        self, site: Site, upstream: Upstream, retry_after: float | None, began: float, session: Session | None
    ) -> Reported:
        failure = Failure(Kind.TARGET_BLOCKED, Stage.TUNNEL, REPORTED, retry_after=retry_after)
        self.stats.count(site, failure)
        self.attribution.blocked(site, upstream, failure, began)
        blocked = frozenset(self.pool.sharing_exit(upstream))
        on_pair = CloseTunnels(session="", site=site.name, upstreams=blocked)
        if not (session and upstream.spec.rotating):
            self.env.emit(on_pair)
        if session is None:
            return Reported(site.name, upstream.id, False)
        self.sessions.note_block(session, site.name, blocked)
        if session.strict:
            self.env.emit(on_pair._replace(session=session.name))
        else:
            self.sessions.unpin(session, reported=True)
        return Reported(site.name, upstream.id, not session.strict)
