"""How Rotagate copes with a very large pool. Run as `python -m benchmarks.scale`; prints Markdown tables.

Gateways are real `rotagate serve` processes. A large pool is a few working upstreams among many loopback
addresses that refuse connections, as most of a public list does.
"""

import argparse
import asyncio
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from gateway.cli import process
from tests.kit import Process, World, until

SMALL = 100
CHECKED, WORKING = 5_000, 100
PATIENCE = 120
ENDPOINTS = (
    "/healthz",
    "/metrics",
    "/api/v1/status",
    "/api/v1/traffic",
    "/api/v1/upstreams",
    "/api/v1/upstreams?state=cooling",
    "/api/v1/upstreams?pool=live",
    "/api/v1/upstreams?q=127.16.0.7",
    "/api/v1/upstreams?q=8080",
    "/api/v1/upstreams?limit=1000",
    "/api/v1/upstreams/{upstream}",
    "/api/v1/transitions",
    "/api/v1/requests",
    "/api/v1/requests/{request}",
    "/api/v1/sites",
    "/api/v1/blocks",
    "/api/v1/sessions",
    "/api/v1/leases",
    "POST /api/v1/upstreams/{upstream}/disable",
    "POST /api/v1/upstreams/{upstream}/enable",
)
COMMANDS = ("status", "status --json", "explain {request}", "disable {upstream}", "enable {upstream}")

Work = Callable[[], Awaitable[object]]


class Bench:
    def __init__(self, world: World, size: int) -> None:
        self.world, self.size = world, size
        self.list = world.folder / "list.txt"
        # Bound on every address and never listening, so that no other program can be what answers there.
        holder = world.enter_context(socket.socket())
        holder.bind(("", 0))
        self.closed_port = holder.getsockname()[1]

    def lines(self, count: int, first: str = "127.16.0.1", logins: bool = True) -> str:
        start, login = IPv4Address(first), ":customer{0}:secret-{0:08x}" * logins
        return "".join(f"{start + n}:{self.closed_port}{login.format(n)}\n" for n in range(count))

    async def gateway(self, lines: str) -> tuple[Process, float]:
        """With how long it took to start."""
        self.list.write_text(lines)
        live = [(upstream, {"pool": "live"}) for upstream in await self.world.upstreams(3)]
        began = time.perf_counter()
        gateway = await self.world.process([*live, {"file": str(self.list)}])
        return gateway, time.perf_counter() - began

    async def load(self) -> None:
        rows = []
        for count, logins in (SMALL, False), (self.size, False), (self.size, True):
            gateway, seconds = await self.gateway(self.lines(count, logins=logins))
            memory = psutil.Process(gateway.process.pid).memory_info().rss
            rows.append(
                (f"{count:,}{', each with a login' * logins}", f"{seconds:.2f} s", f"{memory / 1e6:.0f} MB")
            )
            await gateway.stop()
        table(("Upstreams", "Start to serving", "Resident memory"), rows)

    async def changes(self) -> None:
        """A client asks without pause while the pool changes. Its slowest request is the hold-up."""
        gateway, _ = await self.gateway(self.lines(1))
        url, other = (await self.world.site()).url(), self.lines(self.size, "127.32.0.1")
        imported = self.lines(self.size, "127.48.0.1").encode()

        async def reload(lines: str | None) -> None:
            before = gateway.log.count("reloaded")
            if lines:
                self.list.write_text(lines)
            else:
                gateway.process.send_signal(signal.SIGHUP)
            await until(lambda: gateway.log.count("reloaded") > before, PATIENCE)

        async def add() -> None:
            assert (await gateway.api("/upstreams/bulk", "POST", data=imported)).json["added"] == self.size

        async def measured(name: str, work: Work) -> tuple[str, ...]:
            working, waits = asyncio.ensure_future(timed(work)), []
            while not working.done():
                waits.append(await timed(partial(gateway.exit_for, url, user="pool-live")))
            return name, f"{working.result():.1f} s", ms(median(waits)), ms(max(waits))

        rows = [
            await measured("Nothing", partial(asyncio.sleep, 1)),
            await measured(f"Reload: {self.size:,} join", partial(reload, self.lines(self.size))),
            await measured("Reload: none change", partial(reload, None)),
            await measured("Reload: all are replaced", partial(reload, other)),
            await measured("Reload: all leave", partial(reload, self.lines(1))),
            await measured(f"Import {self.size:,}", add),
        ]
        await gateway.stop()
        table(("Change", "Took", "Median request", "Slowest request"), rows)

    async def check(self) -> None:
        """A silent upstream is a socket that listens and is never accepted from."""
        hosts = (str(IPv4Address("127.64.0.1") + n) for n in range(CHECKED - WORKING))
        silent = [self.world.enter_context(socket.create_server((host, 0))) for host in hosts]
        lines = ["{}:{}".format(*listener.getsockname()) for listener in silent]
        for place, upstream in enumerate(await self.world.upstreams(WORKING)):
            lines.insert(place * CHECKED // WORKING, upstream.url)
        self.list.write_text("\n".join(lines))
        url, began = (await self.world.site()).url(tls=True), time.perf_counter()
        _, output, _ = await self.world.cli("check", self.list, "--url", url)
        row = f"{CHECKED:,}, of which {len(silent):,} silent", f"{time.perf_counter() - began:.1f} s"
        table(("`rotagate check`", "Took", "Found"), [(*row, output.partition("\n")[0])])

    async def calls(self) -> None:
        names = [f"`{name}`" for name in (*ENDPOINTS, *(f"rotagate {command}" for command in COMMANDS))]
        names += ["`POST /api/v1/leases`", "`rotagate import`, one line", "`rotagate parse`"]
        small, large = await self._calls(SMALL), await self._calls(self.size)
        heading = "Median time of", f"{SMALL:,} upstreams", f"{self.size:,} upstreams"
        table(heading, zip(names, map(ms, small), map(ms, large), strict=True))

    async def _calls(self, size: int) -> list[float]:
        gateway, _ = await self.gateway(self.lines(size))
        url = (await self.world.site()).url()
        for number in range(200):
            reply = await gateway.get(url, user=f"pool-live,session-{number}")
        ids = {"upstream": reply.upstream, "request": reply.headers["Rotagate-Request"]}
        newcomers = iter(self.lines(3, "127.48.0.1").encode().splitlines())

        async def call(endpoint: str) -> None:
            method, _, path = endpoint.format_map(ids).rpartition(" ")
            async with self.world.client.request(method or "GET", gateway.admin + path) as answer:
                assert answer.ok, await answer.text()
                await answer.read()

        async def run(*command: object, input: bytes = b"") -> None:
            code, _, errors = await self.world.cli(
                *command, env={"ROTAGATE_ADMIN": gateway.admin}, input=input
            )
            assert code == 0, errors

        times = [await typical(partial(call, endpoint), 7) for endpoint in ENDPOINTS]
        times += [await typical(partial(run, *command.format_map(ids).split()), 3) for command in COMMANDS]
        times.append(await typical(partial(call, "POST /api/v1/leases"), 7))
        times.append(await typical(lambda: run("import", "-", input=next(newcomers)), 3))
        await gateway.stop()
        return [*times, await timed(partial(run, "parse", self.list))]


async def timed(work: Work) -> float:
    began = time.perf_counter()
    await work()
    return time.perf_counter() - began


async def typical(work: Work, runs: int) -> float:
    return median([await timed(work) for _ in range(runs)])


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{int(seconds < 0.01)}f} ms"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in heading, ["---", *["---:"] * (len(heading) - 1)], *rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


PARTS = {"load": Bench.load, "changes": Bench.changes, "calls": Bench.calls, "check": Bench.check}


async def main(parts: Iterable[str], size: int) -> None:
    for part in parts:
        with TemporaryDirectory() as folder:
            async with World(Path(folder)) as world:
                await PARTS[part](Bench(world, size))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part; may be repeated")
    parser.add_argument("--size", type=int, default=100_000, help="upstreams in the large pool")
    options = parser.parse_args()
    if not SMALL <= options.size <= 1_000_000:
        parser.error(f"--size must be from {SMALL} to 1,000,000")
    process.raise_descriptor_limit()
    process.run(main(options.only or PARTS, options.size))
