"""Pages per second through a simulated pool that misbehaves: `python -m benchmarks.storm`."""

import argparse
import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path
from statistics import mean

import uvloop

from benchmarks import rig
from benchmarks.storm_world import FAULTS, Endpoint, Fleet, Outcome, browse
from gateway.demo.fleet import TUNNEL_FAULTS, Mode

# Each has the number of good upstreams in 100 at the start, and the faults of the rest.
MIXES = {"paid": (80, FAULTS), "free": (30, FAULTS), "treacherous": (80, TUNNEL_FAULTS)}
SITES = [f"site{n}.test" for n in range(50_000)]  # a run of a minute does not use them up
PEERS: dict[str, rig.Setup] = {
    "HAProxy": rig.checking_haproxy(answer_ms=500, check_ms=200),
    "Squid": rig.Squid(
        SITES,
        "connect-timeout=1 connect-fail-limit=1",
        "connect_timeout 1 second\nforward_timeout 8 seconds\nread_timeout 1 second\nretry_on_error on",
    ),
}
# Checks would mark the one endpoint down for its exits' faults, and HAProxy does not retry a CONNECT.
# So it does best by failing soon, even at the cost of any tunnel that is idle for a second.
ENDPOINT_HAPROXY = rig.haproxy(
    " mode http\n retries 5\n retry-on all-retryable-errors\n"
    " timeout connect 1s\n timeout server 800ms\n timeout tunnel 1s"
)


@dataclass
class Run:
    outcome: Outcome
    good_used: float
    top_share: float  # over an even share among the upstreams that stayed good
    attempts: float  # for each page, by Rotagate's own count


def sites(new_each_time: bool) -> Callable[[], str]:
    return cycle(SITES if new_each_time else SITES[:5]).__next__


async def storm(name: str, setup: rig.Setup, mix: str, new_sites: bool, seed: int, seconds: float) -> Run:
    fleet = Endpoint(seed) if mix == "endpoint" else Fleet(100, MIXES[mix][0], seed, MIXES[mix][1])
    async with fleet.running():
        with rig.running(setup, fleet.urls) as proxy:
            await asyncio.sleep(3)  # time for a round of HAProxy's checks
            # The treacherous pool stays a fifth broken.
            decay = [] if mix == "treacherous" else [asyncio.create_task(fleet.decay(seconds))]
            outcome = await browse(proxy.port, seconds, sites(new_sites))
            await asyncio.gather(*decay)
            attempts = proxy.api("/status")["attempts"]["total"] if name in rig.OURS else 0
    pages = outcome.pages
    used = mean(upstream.port in pages for upstream in fleet.good)
    return Run(outcome, used, max(pages.values()) * len(fleet.good) / pages.total(), attempts / pages.total())


async def dead_list(name: str, setup: rig.Setup, seed: int) -> None:
    faults = (Mode.DOWN, Mode.SILENT, Mode.DOWN, Mode.EMPTY_TUNNEL, Mode.DOWN, Mode.SILENT, Mode.REJECTING)
    async with Fleet(5000, 500, seed, faults).running() as fleet:
        with rig.running(setup, fleet.urls) as proxy:
            await asyncio.sleep(4.5)  # it took the rest of five seconds to start
            outcome = await browse(proxy.port, 10, sites(False))
    print(f"{name}, 5,000 upstreams, 90% dead, from five seconds after start:")
    p99 = rig.percentile(outcome.times, 0.99)
    print(f"{1 - outcome.failed_share:.2%} served, {outcome.rate:.0f} pages/s, p99 {p99:.2f} s\n")


def report(title: str, runs: dict[str, list[Run]]) -> dict[str, float]:
    rates, rows = {name: mean(run.outcome.rate for run in seeds) for name, seeds in runs.items()}, []
    reference = "HAProxy" if "HAProxy" in runs else list(runs)[-1]
    for name, seeds in runs.items():
        times = [time for run in seeds for time in run.outcome.times]
        ratios = [a.outcome.rate / b.outcome.rate for a, b in zip(seeds, runs[reference], strict=True)]
        rows.append(
            [
                name,
                f"{rates[name]:.0f}",
                f"{mean(ratios):.2f} ({min(ratios):.2f})",
                f"{sum(run.outcome.failed for run in seeds) / len(times):.2%}",
                f"{rig.percentile(times, 0.99):.2f}",
                f"{min(run.good_used for run in seeds):.0%}",
                f"{max(run.top_share for run in seeds):.1f}",
                f"{max(run.attempts for run in seeds):.2f}" if seeds[0].attempts else "",
            ]
        )
    columns = [
        "Pages/s",
        f"x {reference} (worst seed)",
        "Failed",
        "p99, s",
        "Good used",
        "Top share",
        "Attempts a page",
    ]
    rig.table([title, *columns], rows)
    return rates


def plot(rates: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.5, 3.8), layout="constrained")
    axes, names = figure.subplots(), list(next(iter(rates.values())))
    colours = {"Rotagate": "#2563eb", "Baseline": "#93b4f5", "HAProxy": "#6b7280", "Squid": "#c4c9d2"}
    step = 0.8 / len(names)
    for place, name in enumerate(names):
        at = [n + (place - (len(names) - 1) / 2) * step for n in range(len(rates))]
        heights = [rate[name] for rate in rates.values()]
        axes.bar_label(axes.bar(at, heights, step - 0.02, label=name, color=colours[name]), fmt="%.0f")
    axes.set_xticks(range(len(rates)), [title.replace(", ", ",\n") for title in rates])
    axes.set(ylabel="pages per second", title="A simulated pool of 100 upstreams that misbehave")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--seconds", type=float, default=15)
    rig.add_contender_options(parser, PEERS)
    parser.add_argument(
        "--pools", nargs="+", choices=list(MIXES), help="default: all, but treacherous only on five sites"
    )
    parser.add_argument(
        "--parts", nargs="+", choices=(parts := ["busy", "new", "endpoint", "dead"]), default=parts
    )
    parser.add_argument("--plot", type=Path)
    options, rates = parser.parse_args(), {}
    rig.take_load_core()
    contenders = rig.contenders(options, PEERS)
    busy, new = options.pools or list(MIXES), options.pools or ["paid", "free"]
    workloads = [
        *(("busy", mix, f"{mix.title()} pool, five sites") for mix in busy),
        *(("new", mix, f"{mix.title()} pool, a new site each page") for mix in new),
        ("endpoint", "endpoint", "One endpoint, five sites"),
    ]
    for part, mix, title in (workload for workload in workloads if workload[0] in options.parts):
        peers = PEERS | {"HAProxy": ENDPOINT_HAPROXY} if part == "endpoint" else PEERS
        setups = rig.contenders(options, peers)
        runs: dict[str, list[Run]] = {name: [] for name in setups}
        # The contenders take turns, so that a drift in the machine's speed falls on all alike.
        for seed, (name, setup) in product(options.seeds, setups.items()):
            runs[name].append(await storm(name, setup, mix, part == "new", seed, options.seconds))
        rates[title] = report(title, runs)
    if "dead" in options.parts:
        for name in (name for name in rig.OURS if name in contenders):
            await dead_list(name, contenders[name], options.seeds[0])
    if options.plot:
        plot(rates, options.plot)


if __name__ == "__main__":
    uvloop.run(main())
