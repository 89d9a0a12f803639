"""The stored form of each kind of fact. These keys are the format, so no rename in Python may change them.

Keys that a record does not name are ignored. Times are stored in UTC. A wait that is read back is cut to what
the settings allow now.
"""

from typing import Any

from gateway.policy.model.breaker import Health, State, disabled_since
from gateway.policy.model.options import country_code
from gateway.policy.model.pace import Pace
from gateway.policy.model.rules import Rules
from gateway.policy.model.spec import Spec
from gateway.policy.model.upstream import Snapshot
from gateway.store.database import Transaction

Body = dict[str, Any]


def dump_health(tx: Transaction, health: Health) -> Body:
    own = {"state": health.state, "stage": health.stage, "failed_at_max": health.failed_at_max}
    return _dump_cooldown(tx, health) | own


def load_health(tx: Transaction, body: Body, rules: Rules) -> Health:
    state = State.DISABLED if body["state"] == "disabled" else State.COOLING
    max_wait = rules.health.interval if state is State.DISABLED else rules.cooldown.max
    return _load_cooldown(tx, body, max_wait)._replace(state=state, failed_at_max=body["failed_at_max"])


def dump_block(tx: Transaction, health: Health) -> Body:
    return _dump_cooldown(tx, health) | {"asked": health.requested, "lifted": health.state is State.ELIGIBLE}


def load_block(tx: Transaction, body: Body, rules: Rules) -> Health:
    health = _load_cooldown(tx, body, max(rules.cooldown.site_max, rules.cooldown.max))
    health = health._replace(requested=body["asked"])
    return health._replace(state=State.ELIGIBLE, until=None) if body["lifted"] else health


def dump_pause(tx: Transaction, health: Health) -> Body:
    """A pause's stored level counts from 0."""
    return _dump_cooldown(tx, health) | {"stage": health.stage, "level": max(0, health.level - 1)}


def load_pause(tx: Transaction, body: Body, rules: Rules) -> Health:
    return _load_cooldown(tx, body, rules.cooldown.max)._replace(level=body["level"] + 1)


def dump_disable(tx: Transaction, endpoint_id: str, since: float) -> Body:
    return {"seat": endpoint_id, "since": tx.to_utc(since)}


def load_disable(tx: Transaction, body: Body) -> tuple[str, Health]:
    return body["seat"], disabled_since(tx.to_monotonic(body["since"], 0))


def dump_pace(tx: Transaction, pace: Pace) -> Body:
    """`at` is when the gap last changed, since it shortens with time from then on."""
    return {"gap": pace.gap, "at": tx.to_utc(max(pace.slowed_at, pace.served_at))}


def load_pace(tx: Transaction, body: Body) -> tuple[float, float]:
    return body["gap"], tx.to_monotonic(body["at"], 0)


def dump_totals(snapshot: Snapshot) -> Body:
    return {
        "seat": snapshot.endpoint_id,
        "proven": snapshot.proven,
        "latency": snapshot.latency,
        "exit_ip": snapshot.exit_ip,
        "successes": snapshot.successes,
        "failures": snapshot.failures,
        "bytes": snapshot.bytes,
    }


def load_totals(body: Body, known: Snapshot) -> Snapshot:
    return known._replace(
        endpoint_id=body.get("seat") or known.endpoint_id,  # Format 1 has none.
        proven=body["proven"],
        latency=body["latency"],
        exit_ip=body["exit_ip"],
        successes=body["successes"],
        failures=body["failures"],
        bytes=body["bytes"],
    )


_SPEC_DEFAULTS: Body = {
    "username": None,
    "password": None,
    "country": None,
    "pool": "default",
    "tier": 1,
    "rotating": False,
    "max_connections": None,
}


def dump_spec(spec: Spec) -> Body:
    """Defaults are left out, since there may be a great many imports."""
    body = {
        "scheme": spec.scheme,
        "host": spec.host,
        "port": spec.port,
        "username": spec.username,
        "password": spec.password,
        "country": spec.country,
        "pool": spec.pool,
        "tier": spec.tier,
        "rotating": spec.rotating,
        "max_connections": spec.max_connections,
    }
    return {key: value for key, value in body.items() if value != _SPEC_DEFAULTS.get(key)}


def load_spec(body: Body) -> Spec:
    body = _SPEC_DEFAULTS | body
    return Spec(
        scheme=body["scheme"],
        host=body["host"],
        port=body["port"],
        username=body["username"],
        password=body["password"],
        country=country_code(body["country"]),
        pool=body["pool"],
        tier=body["tier"],
        rotating=body["rotating"],
        max_connections=body["max_connections"],
    )


def _dump_cooldown(tx: Transaction, health: Health) -> Body:
    return {
        "reason": health.reason,
        "detail": health.detail,
        "since": tx.to_utc(health.since),
        "until": tx.to_utc(health.until or health.since),
        "level": health.level,
    }


def _load_cooldown(tx: Transaction, body: Body, max_wait: float) -> Health:
    return Health(
        State.COOLING,
        reason=body["reason"],
        stage=body.get("stage"),  # A block has none.
        detail=body["detail"],
        since=tx.to_monotonic(body["since"], 0),
        until=tx.to_monotonic(body["until"], max_wait),
        level=body["level"],
    )
