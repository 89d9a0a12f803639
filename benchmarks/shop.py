"""HTTPS pages per second from real nginx, through a pool that misbehaves: `python -m benchmarks.shop`.

It needs nginx, haproxy, a Squid built with OpenSSL, and `mitmdump` on PATH.
"""

import argparse
import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass
from operator import sub
from statistics import mean
from typing import NamedTuple

import uvloop

from benchmarks import interceptors, rig
from benchmarks.interceptors import Certificates
from benchmarks.shop_world import USABLE, Habit, Limit, Shop, browse, shop

SETTLING = 3.0  # time for a round of the peers' checks, before any client comes
WARM_UP = 6.0
# Squid counts in whole seconds, so a timeout of one second drops good upstreams too. It takes an upstream
# back as soon as that accepts a connection, so the silent ones keep costing it these two seconds.
_SQUID = "connect_timeout 2 seconds\nforward_timeout 8 seconds\nread_timeout 2 seconds\nretry_on_error on"
# With no limit for each address, HAProxy gains by dropping more upstreams. Any shorter, and pages fail.
OPEN_PEERS = {"HAProxy": rig.checking_haproxy(answer_ms=350, check_ms=180)}


@dataclass(frozen=True)
class Scenario:
    limit: Limit | None
    clients: int = 24
    habit: Habit = Habit.KEEPS
    gateways: int = 1


LIMITED = Scenario(Limit(4, 4))
RETRYING = Scenario(Limit(4, 4), habit=Habit.RETRIES)
OPEN = Scenario(None, 32, Habit.RECONNECTS)
# A higher limit has more clients, so that they can ask for twice what is allowed.
VARIANTS = {
    "slow": ("1 a second", Scenario(Limit(1, 1))),
    "fast": ("10 a second", Scenario(Limit(10, 10), clients=60)),
    "retry-after": ("4 a second, with `Retry-After: 1`", Scenario(Limit(4, 4, retry_after=True))),
    "halved": ("4 a second, then 2", Scenario(Limit(4, 2))),
    "doubled": ("4 a second, then 8", Scenario(Limit(4, 8), clients=48)),
    "two": ("4 a second, two gateways", Scenario(Limit(4, 4), gateways=2)),
}

COST_COLUMNS = ["p99, s", "CPU: proxy, load"]
LIMITED_COLUMNS = [
    "Pages/s",
    "Of the allowance (last quarter)",
    "Failed at the client",
    "Refused by the site (from the start)",
    *COST_COLUMNS,
]


class Figures(NamedTuple):
    rate: float
    last_rate: float  # in the last quarter of the measured time
    failed: float
    refused: float
    refused_from_start: float
    p99: float
    proxy_cpu: float  # as a share of one core
    load_cpu: float


def peers(files: Certificates) -> dict[str, rig.Setup]:
    return {
        "HAProxy": rig.checking_haproxy(answer_ms=500, check_ms=400),
        "Squid": interceptors.squid(files, "connect-timeout=2 connect-fail-limit=1", _SQUID),
        "mitmproxy": interceptors.mitmproxy(files),
    }


@dataclass
class Bench:
    files: Certificates
    contenders: dict[str, rig.Setup]
    seeds: list[int]
    seconds: float

    async def limited(self) -> None:
        rows = [await self._limited_row(name, name, LIMITED) for name in self.contenders]
        for name in (name for name in self.contenders if name not in rig.OURS):
            rows.append(await self._limited_row(f"{name}, clients that reconnect and retry", name, RETRYING))
        rig.table(["Limited shop", *LIMITED_COLUMNS], rows)

    async def variants(self, chosen: list[str]) -> None:
        rows = [
            await self._limited_row(f"{name}, {title}", name, scenario)
            for title, scenario in map(VARIANTS.__getitem__, chosen)
            for name in self.contenders
            if name in rig.OURS
        ]
        rig.table(["Other limits", *LIMITED_COLUMNS], rows)

    async def open(self) -> None:
        results = {name: await self._measure(name, OPEN) for name in self.contenders}
        rows = [
            [
                name,
                f"{it.rate:.0f}",
                f"{results['Rotagate'].rate / it.rate:.2f}",
                f"{it.failed:.2%}",
                *_costs(it),
            ]
            for name, it in results.items()
        ]
        rig.table(["Open shop", "Pages/s", "Rotagate's ratio", "Failed", *COST_COLUMNS], rows)

    async def _limited_row(self, title: str, name: str, scenario: Scenario) -> list[str]:
        it, limit = await self._measure(name, scenario), scenario.limit
        assert limit
        allowed = USABLE * mean((limit.before, limit.after))
        return [
            title,
            f"{it.rate:.0f}",
            f"{it.rate / allowed:.0%} ({it.last_rate / (USABLE * limit.after):.0%})",
            f"{it.failed:.2%}",
            f"{it.refused:.1%} ({it.refused_from_start:.1%})",
            *_costs(it),
        ]

    async def _measure(self, name: str, scenario: Scenario) -> Figures:
        setups = self.contenders if scenario.limit else self.contenders | OPEN_PEERS
        runs = [await self._run(setups[name], scenario, seed) for seed in self.seeds]
        return Figures(*map(mean, zip(*runs, strict=True)))

    async def _run(self, setup: rig.Setup, scenario: Scenario, seed: int) -> Figures:
        async with shop(scenario.limit, self.files.site, seed) as site:
            with ExitStack() as stack:
                proxies = [
                    stack.enter_context(rig.running(setup, site.urls)) for _ in range(scenario.gateways)
                ]
                await asyncio.sleep(SETTLING)
                since = time.time() + WARM_UP
                until = since + self.seconds
                if scenario.limit and scenario.limit.after != scenario.limit.before:
                    asyncio.get_running_loop().call_later(WARM_UP + self.seconds / 2, site.change_limit)
                ports = [proxies[n % len(proxies)].port for n in range(scenario.clients)]
                before = _cpu_seconds(proxies, site)
                outcome = await browse(ports, scenario.habit, self.files.client_tls(), until)
                used = map(sub, _cpu_seconds(proxies, site), before, strict=True)
            if not outcome.pages:
                raise SystemExit(f"no page came, and {outcome.failed} failed")
            return Figures(
                outcome.rate(since, until),
                outcome.rate(until - self.seconds / 4, until),
                outcome.failed_share,
                site.refused_share(since),
                site.refused_share(0),
                rig.percentile(outcome.waits, 0.99),
                *(seconds / (WARM_UP + self.seconds) for seconds in used),
            )


def _cpu_seconds(proxies: list[rig.Running], site: Shop) -> tuple[float, float]:
    """Those of the proxies, and those of the clients, the upstreams and nginx together."""
    return sum(proxy.cpu_seconds() for proxy in proxies), time.process_time() + site.nginx.cpu_seconds()


def _costs(it: Figures) -> list[str]:
    return [f"{it.p99:.2f}", f"{it.proxy_cpu:.0%}, {it.load_cpu:.0%}"]


async def main(files: Certificates) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=(parts := ["limited", "open", *VARIANTS]), default=parts
    )
    rig.add_contender_options(parser, peers(files))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="figures are means over these")
    parser.add_argument("--seconds", type=float, default=14, help=f"measured, after {WARM_UP:g} of warm-up")
    options = parser.parse_args()
    rig.take_load_core()
    contenders = rig.contenders(options, peers(files), interceptors.rotagate_settings(files))
    bench = Bench(files, contenders, options.seeds, options.seconds)
    if "limited" in options.parts:
        await bench.limited()
    if variants := [part for part in options.parts if part in VARIANTS]:
        await bench.variants(variants)
    if "open" in options.parts:
        await bench.open()


if __name__ == "__main__":
    with interceptors.certificates() as made:
        uvloop.run(main(made))
