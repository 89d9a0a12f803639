"""Prometheus metrics, read from policy's own counts at each scrape. No label names a site or a session."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.admin import views
from gateway.admin.backend import Backend
from gateway.policy.model.failures import Kind


def registry_for(backend: Backend) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Collector(backend))
    return registry


class _Collector(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[Metric]:
        backend, engine = self._backend, self._backend.engine
        stats, meters = engine.stats, engine.spending.meters.values()
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        results = {str(outcome): count for outcome, count in stats.outcomes.items()}
        results |= {"failed": stats.failed, "abandoned": stats.abandoned}
        failures = {str(kind): stats.failures[kind] for kind in Kind}
        yield _by("result", counter, "requests", "Plain requests and tunnels", results)
        yield _by(
            "failure", counter, "failures", "Attempts that failed, or met an error or a block", failures
        )
        yield _by("state", gauge, "upstreams", "Upstreams", views.states(engine))
        yield _by("kind", gauge, "open", "What the data path holds now", backend.gauges())
        yield _by("pool", counter, "bytes", "Bytes carried", {m.name: m.total for m in meters})
        yield _by(
            "pool",
            counter,
            "cost",
            "Their cost, at price_per_gb",
            {m.name: m.cost for m in meters},
        )
        yield _by("pool", gauge, "bytes_today", "Bytes since 00:00 UTC", {m.name: m.today for m in meters})
        yield _by(
            "pool", gauge, "at_daily_limit", "1 at the daily limit", {m.name: m.at_limit for m in meters}
        )
        for family, name, text, value in (
            (counter, "attempts", "Attempts at upstreams, with standbys and checks", engine.attempts),
            (counter, "hedges", "Attempts started beside a late one", engine.hedging.count),
            (counter, "questions", "Questions asked of suspect upstreams", engine.questions.count),
            (counter, "standbys", "Tunnels opened ahead of demand", engine.standby.opened),
            (counter, "standbys_used", "Standby tunnels that a client took", engine.standby.used),
            (counter, "warm_connections", "Connections opened ahead of demand", engine.standby.warmed),
            (counter, "warm_connections_used", "Warm connections that a job took", engine.standby.warm_used),
            (counter, "priced_ahead", "Both kinds, through priced upstreams", engine.standby.priced),
            (
                counter,
                "dropped_log_lines",
                "Log lines that could not be written",
                backend.dropped_log_lines(),
            ),
            (gauge, "sessions", "Live sessions", len(engine.sessions)),
            (gauge, "leases", "Live leases", len(views.live_leases(engine))),
            (gauge, "blocks", "Cooling pairs of upstream and site", len(views.live_blocks(engine))),
            (gauge, "paused_accounts", "Accounts that are paused", len(engine.accounts.paused)),
            (gauge, "local_outage", "1 while no upstream can be reached", bool(engine.network.outage)),
            (gauge, "state_fault", "1 while the state cannot be written", bool(backend.store.fault)),
            (gauge, "source_problems", "Sources that cannot be read", len(backend.source_problems())),
        ):
            yield family(f"rotagate_{name}", text, value=value)
        bounds = [*map(str, stats.latency_bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(stats.latencies), strict=True))
        text = "From a request's arrival to the target's first bytes"
        yield HistogramMetricFamily("rotagate_latency_seconds", text, buckets, stats.latency_sum)


def _by(
    label: str,
    family: type[CounterMetricFamily] | type[GaugeMetricFamily],
    name: str,
    text: str,
    values: Mapping[str, float],
) -> Metric:
    metric = family(f"rotagate_{name}", text, labels=[label])
    for key, value in values.items():
        metric.add_metric([str(key)], value)
    return metric
