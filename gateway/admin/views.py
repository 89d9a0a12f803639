"""Policy's records as JSON. Times are ISO 8601 in UTC, and no view holds a password."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import Any

from gateway import evidence
from gateway.admin.backend import Backend
from gateway.admin.traffic import Sample, request_counts
from gateway.evidence import milliseconds
from gateway.policy.engine import Engine
from gateway.policy.model.breaker import Block, Health, State
from gateway.policy.model.failures import DISTRUSTED
from gateway.policy.model.job import Job, Site
from gateway.policy.model.rules import SiteRule
from gateway.policy.model.session import Lease, Session
from gateway.policy.model.upstream import Meter, Upstream

Json = dict[str, Any]

CA_WARNING = timedelta(days=30)


def iso(utc: float) -> str:
    return datetime.fromtimestamp(utc, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def moment(engine: Engine, monotonic: float | None) -> str | None:
    return None if monotonic is None or monotonic == -inf else iso(engine.env.to_utc(monotonic))


def shown_health(upstream: Upstream) -> Health:
    """An upstream whose account is paused shows the account's state, unless its own is worse."""
    account, own = upstream.account, upstream.health
    if account is None or not account.paused or own.state in (State.COOLING, State.DISABLED):
        return own
    shown = account.health._replace(detail=f"its account is paused: {account.health.detail}")
    if account.next_up is not upstream:
        return shown._replace(state=State.COOLING)
    return shown if shown.state is State.PROBE else own


def shown_states(engine: Engine, upstreams: Iterable[Upstream]) -> list[State]:
    """This gives the same states as `shown_health`, but is quick enough for a whole pool."""
    if not engine.accounts.paused:
        return [upstream.health.state for upstream in upstreams]
    return [shown_health(upstream).state for upstream in upstreams]


def states(engine: Engine) -> dict[str, int]:
    engine.advance()
    shown = shown_states(engine, engine.pool.upstreams.values())
    return {state: shown.count(state) for state in State}


def blocks_of(engine: Engine, upstream: Upstream) -> list[Block]:
    return [on_site[upstream.id] for on_site in engine.blocks.by_site.values() if upstream.id in on_site]


def distrust_in(blocks: Iterable[Block]) -> dict[str, str | None]:
    """Why each upstream is distrusted on some site, by its id."""
    return {block.upstream: block.health.detail for block in blocks if block.health.reason in DISTRUSTED}


def upstream(backend: Backend, upstream: Upstream, distrust: Mapping[str, str | None] | None = None) -> Json:
    """A listing passes `distrust`, so that the blocks are read once and not for each upstream."""
    engine, spec, health = backend.engine, upstream.spec, shown_health(upstream)
    if distrust is None:
        distrust = distrust_in(blocks_of(engine, upstream))
    is_distrusted = upstream.health.reason in DISTRUSTED
    return {
        "id": upstream.id,
        "scheme": spec.scheme,
        "host": spec.host,
        "port": spec.port,
        "username": spec.username if spec.password else None,  # Without a password, it is an API key.
        "pool": spec.pool,
        "tier": spec.tier,
        "country": spec.country,
        "rotating": spec.rotating,
        "imported": upstream.id in backend.store.imports,
        "state": health.state,
        "reason": health.reason,
        "stage": health.stage,
        "detail": health.detail,
        "since": moment(engine, health.since),
        "until": moment(engine, health.until),
        "seconds_left": _left(engine, health.until),
        "distrusted": upstream.health.detail if is_distrusted else distrust.get(upstream.id),
        "connection_cap": None if upstream.vendor.cap == inf else int(upstream.vendor.cap),
        "proven": upstream.score.proven,
        "exit_ip": upstream.exit_ip,
        "latency_ms": milliseconds(upstream.score.latency),
        "checked_at": moment(engine, upstream.score.checked_at),
        "active": upstream.load.active,
        "sessions": engine.sessions.on[upstream.id],
        "leased": upstream.id in engine.leases.by_upstream,
        "successes": upstream.score.successes,
        "failures": upstream.score.failures,
        "bytes": upstream.bytes,
    }


def block(engine: Engine, block: Block) -> Json:
    return {
        "site": block.site,
        "upstream": block.upstream,
        "reason": block.health.reason,
        "detail": block.health.detail,
        "since": moment(engine, block.health.since),
        "until": moment(engine, block.health.until),
        "seconds_left": _left(engine, block.health.until),
    }


def request(engine: Engine, job: Job) -> Json:
    described = evidence.describe(job, engine.env)
    return described | {"id": job.id, "at": iso(described["at"])}


def site(engine: Engine, site: Site) -> Json:
    blocks = engine.blocks.by_site.get(site.name, {})
    return {
        "site": site.name,
        "requests": site.requests,
        "failures": site.failures,
        "blocks": site.blocks,
        "blocked_upstreams": len(cooling(engine, blocks.values())),
        "pace": pace(site),
        "bytes": site.bytes,
        "cost": site.cost,
    }


def pace(site: Site) -> float | None:
    return round(site.pace.gap, 3) or None


def site_rule(rule: SiteRule) -> Json:
    statuses = {"block_statuses": sorted(rule.block_statuses), "pace_statuses": sorted(rule.pace_statuses)}
    return asdict(rule) | statuses


def lease(engine: Engine, lease: Lease, proxy: str) -> Json:
    return {
        "id": lease.id,
        "upstream": lease.upstream,
        "holder": lease.holder,
        "ttl": lease.ttl,
        "proxy_url": f"http://lease-{lease.id}:{proxy}",
        "expires_at": moment(engine, lease.until),
        "seconds_left": _left(engine, lease.until),
    }


def session(engine: Engine, session: Session) -> Json:
    return {
        "session": session.name,
        "upstream": session.pin.upstream,
        "site": session.first_site,
        "strict": session.strict,
        "active": session.active,
        "idle_seconds": 0 if session.active else round(engine.env.clock() - session.used_at, 1),
    }


def spending(meter: Meter) -> Json:
    return {
        "pool": meter.name,
        "bytes": meter.total,
        "bytes_today": meter.today,
        "cost": meter.cost,
        "cost_today": meter.today * meter.price,
        "daily_limit_bytes": None if meter.limit == inf else round(meter.limit),
        "at_limit": meter.at_limit,
    }


def live_leases(engine: Engine) -> list[Lease]:
    now = engine.env.clock()
    return [lease for lease in engine.leases.by_id.values() if lease.until > now]


def cooling(engine: Engine, blocks: Iterable[Block]) -> list[Block]:
    now = engine.env.clock()
    return [block for block in blocks if block.health.until is not None and block.health.until > now]


def live_blocks(engine: Engine) -> list[Block]:
    """List the blocks that are in force, latest first."""
    return cooling(engine, reversed(engine.blocks.oldest_first.values()))


def problems(backend: Backend) -> list[str]:
    faults = backend.store.fault, backend.engine.network.outage, _ca_warning(backend)
    return [*filter(None, faults), *backend.source_problems()]


def _ca_warning(backend: Backend) -> str | None:
    authority = backend.authority()
    if not authority or authority.expires_at > datetime.now(UTC) + CA_WARNING:
        return None
    is_own = isinstance(backend.settings().ca, Path)
    remedy = "run `rotagate ca --replace`" if is_own else "replace the files under `ca`"
    return f"the CA is valid only until {authority.expires_at:%Y-%m-%d}: {remedy}, and reload"


def status(backend: Backend) -> Json:
    engine, stats, authority = backend.engine, backend.engine.stats, backend.authority()
    return {
        "strategy": engine.env.rules.strategy,
        "ports": backend.ports,
        "gateways": engine.env.gateways,
        "ca_expires_at": authority and iso(authority.expires_at.timestamp()),
        "problems": problems(backend),
        "upstreams": {"total": len(engine.pool.upstreams), **states(engine)},
        "requests": {"total": stats.jobs, **request_counts(engine)},
        "attempts": {
            "total": engine.attempts,
            "hedges": engine.hedging.count,
            "standbys": engine.standby.opened,
            "standbys_used": engine.standby.used,
            "warm_connections": engine.standby.warmed,
            "warm_connections_used": engine.standby.warm_used,
            "priced_ahead": engine.standby.priced,
            "questions": engine.questions.count,
        },
        "failures": {kind: count for kind, count in stats.failures.most_common() if count},
        "open": backend.gauges(),
        "sessions": len(engine.sessions),
        "leases": len(live_leases(engine)),
        "blocks": len(live_blocks(engine)),
        "paused_accounts": len(engine.accounts.paused),
        "dropped_log_lines": backend.dropped_log_lines(),
        "pools": [spending(meter) for meter in engine.spending.meters.values()],
    }


def traffic(backend: Backend) -> list[Json]:
    """Return the rates between each sample and the next."""
    return [_rates(backend.engine, old, new) for old, new in pairwise(backend.traffic.samples)]


def _rates(engine: Engine, old: Sample, new: Sample) -> Json:
    seconds = new.at - old.at
    added = {name: count - old.requests[name] for name, count in new.requests.items()}
    served = added["served"]
    return {
        "at": moment(engine, new.at),
        **{f"{name}_per_second": count / seconds for name, count in added.items()},
        "bytes_per_second": (new.bytes - old.bytes) / seconds,
        "latency_ms": milliseconds((new.latency - old.latency) / served) if served else None,
    }


def _left(engine: Engine, until: float | None) -> float | None:
    return None if until is None else round(max(0.0, until - engine.env.clock()), 1)
