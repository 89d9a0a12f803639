"""HTTP/2 in opened HTTPS, to real nginx: `python -m benchmarks.http2`.

It needs nginx, h2load, chromium, and `mitmdump` on PATH.
"""

import argparse
import asyncio
import re
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from secrets import token_hex
from statistics import median
from typing import NamedTuple

import psutil
import uvloop
from playwright.async_api import Browser, async_playwright

from benchmarks import http2_world as world
from benchmarks import interceptors, rig
from benchmarks.interceptors import SITE, Certificates

UPSTREAMS, TURNS = 10, 5
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--ignore-certificate-errors",
]
LOADED = """() => [
    performance.getEntriesByType("navigation").map(page => [page.loadEventStart, page.nextHopProtocol])[0],
    [...document.images].filter(image => image.naturalWidth).length,
]"""


class Turn(NamedTuple):
    rate: float
    cpu: float  # seconds for each request
    proxy_core: float  # how busy it was
    load_core: float


@dataclass
class Bench:
    files: Certificates
    nginx: rig.Running
    options: argparse.Namespace
    contenders: dict[str, rig.Setup]

    async def requests(self) -> None:
        """Medians of turns that are taken in rotation. The first of each only warms up."""
        async with AsyncExitStack() as stack:
            upstream = partial(world.forwarder, self.nginx.port, is_proxy=True)
            urls = [
                f"http://127.0.0.1:{await stack.enter_async_context(upstream())}" for _ in range(UPSTREAMS)
            ]
            proxies = {
                name: stack.enter_context(rig.running(it, urls)) for name, it in self.contenders.items()
            }
            turns: dict[str, list[Turn]] = {name: [] for name in proxies}
            for _ in range(1 + TURNS):
                for name, proxy in proxies.items():
                    turns[name].append(await self._turn(proxy))
        results = {name: Turn(*map(median, zip(*taken[1:], strict=True))) for name, taken in turns.items()}
        ours = results["Rotagate"]
        rows = [
            [
                name,
                f"{it.rate:,.0f}",
                f"{it.cpu * 1e6:.0f}",
                f"{ours.rate / it.rate:.2f}",
                f"{it.cpu / ours.cpu:.2f}",
                f"{it.proxy_core:.0%}, {it.load_core:.0%}",
            ]
            for name, it in results.items()
        ]
        title = f"h2load, {self.options.connections} connections of {self.options.streams} streams"
        rig.table(
            [title, "Per second", "CPU µs each", "Rotagate's ratio", "By CPU", "Busy: proxy, load"], rows
        )

    async def _turn(self, proxy: rig.Running) -> Turn:
        """h2load counts nothing in its own warm-up, so no handshake is measured."""
        options, warm_up = self.options, 0.5
        async with world.forwarder(proxy.port, sends=world.connect_request()) as port:
            h2load = await asyncio.create_subprocess_exec(
                rig.program("h2load"),
                f"--connect-to=127.0.0.1:{port}",
                f"--clients={options.connections}",
                f"--max-concurrent-streams={options.streams}",
                f"--warm-up-time={warm_up * 1000:.0f}ms",
                f"--duration={options.seconds * 1000:.0f}ms",
                f"https://{SITE}/small.html",
                stdout=asyncio.subprocess.PIPE,
            )
            await asyncio.sleep(warm_up)
            before, began = proxy.cpu_seconds(), time.monotonic()
            psutil.cpu_percent(percpu=True)
            await asyncio.sleep(options.seconds)
            used = (proxy.cpu_seconds() - before) / (time.monotonic() - began)
            busy = psutil.cpu_percent(percpu=True)
            report = (await h2load.communicate())[0].decode()
        await asyncio.sleep(0.3)  # for it to close what was left open
        done = re.search(r" ([1-9]\d*) succeeded, 0 failed, 0 errored", report)
        if not done or "Application protocol: h2" not in report:
            raise SystemExit(report)
        rate = int(done[1]) / options.seconds
        return Turn(rate, used / rate, busy[rig.PROXY_CORE] / 100, busy[rig.LOAD_CORE] / 100)

    async def page(self) -> None:
        async with (
            async_playwright() as playwright,
            await playwright.chromium.launch(
                executable_path=rig.program("chromium"), args=CHROMIUM_FLAGS
            ) as browser,
        ):
            rows = [row for ms in self.options.round_trips for row in await self._page_rows(browser, ms)]
        title = f"A page of {world.RESOURCES} images in Chromium"
        rig.table([title, "Round trip, ms", "Median load, ms", "Over a tunnel's", "Proxy's CPU, ms"], rows)

    async def _page_rows(self, browser: Browser, round_trip: int) -> list[list[object]]:
        setups = {f"{name}, opened": it for name, it in self.contenders.items() if name in rig.OURS}
        setups = {"Tunnel": rig.rotagate, **setups}
        async with AsyncExitStack() as stack:
            upstreams = world.distant_upstreams(UPSTREAMS, round_trip / 1000, self.nginx.port)
            urls = await stack.enter_async_context(upstreams)
            proxies = {name: stack.enter_context(rig.running(it, urls)) for name, it in setups.items()}
            loads: dict[str, list[tuple[float, float]]] = {name: [] for name in proxies}
            for _ in range(1 + self.options.loads):
                for name, proxy in proxies.items():
                    loads[name].append(await _load(browser, proxy))
        results = {name: [*map(median, zip(*taken[1:], strict=True))] for name, taken in loads.items()}
        return [
            [name, round_trip, f"{ms:.0f}", f"{ms / results['Tunnel'][0]:.2f}", f"{cpu * 1000:.0f}"]
            for name, (ms, cpu) in results.items()
        ]


async def _load(browser: Browser, proxy: rig.Running) -> tuple[float, float]:
    """Milliseconds by the page's own clock, and the proxy's CPU seconds.

    With a new context and a new session, there is no connection to use again.
    """
    # Given a login, Playwright would pause every request, and its cost would hide the proxy's.
    async with (
        world.forwarder(proxy.port, sends=world.connect_request(token_hex(4)), is_proxy=True) as port,
        await browser.new_context(proxy={"server": f"http://127.0.0.1:{port}"}) as context,
    ):
        page = await context.new_page()
        await asyncio.sleep(0.2)  # for its process to finish starting
        before = proxy.cpu_seconds()
        await page.goto(f"https://{SITE}/page.html")
        (ms, protocol), images = await page.evaluate(LOADED)
        if (protocol, images) != ("h2", world.RESOURCES):
            raise SystemExit(f"{images} images came, over {protocol}")
        return ms, proxy.cpu_seconds() - before


async def main(files: Certificates) -> None:
    peers = {"mitmproxy": interceptors.mitmproxy(files, http2=True)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=(parts := ["requests", "page"]), default=parts)
    rig.add_contender_options(parser, peers)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each turn")
    parser.add_argument("--connections", type=int, default=4)
    parser.add_argument("--streams", type=int, default=16, help="on each connection")
    parser.add_argument("--round-trips", type=int, nargs="+", default=[20, 100], metavar="MS")
    parser.add_argument("--loads", type=int, default=11, help="of the page, each way")
    options = parser.parse_args()
    rig.take_load_core()
    contenders = rig.contenders(options, peers, interceptors.rotagate_settings(files))
    with rig.running(partial(world.nginx, files.site), [], core=rig.LOAD_CORE) as nginx:
        for part in options.parts:
            await getattr(Bench(files, nginx, options, contenders), part)()


if __name__ == "__main__":
    with interceptors.certificates() as made:
        uvloop.run(main(made))
