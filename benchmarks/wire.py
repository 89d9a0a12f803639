"""What each request costs, with healthy upstreams and one core for the proxy: `python -m benchmarks.wire`."""

import argparse
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import trustme

from benchmarks import rig
from benchmarks import wire_load as load

MB, GB = 10**6, 10**9
GIGABYTE_COLUMNS = ["1 GB each way to a slow reader", "Memory before, MB", "Peak, MB"]


def pproxy(folder: Path, port: int, upstreams: Sequence[str]) -> list[str]:
    # Its own start-up fails on this uvloop, which no longer makes a loop unasked.
    start = "import asyncio, uvloop, pproxy.server; asyncio.set_event_loop(uvloop.new_event_loop()); "
    # It keeps no reference to the tasks that relay, so the collector would end them in mid-connection.
    start += "uvloop.install = lambda: None; import gc; gc.disable(); pproxy.server.main()"
    remotes = [word for url in upstreams for word in ("-r", url)]
    return [sys.executable, "-c", start, "-l", f"http+socks5://127.0.0.1:{port}", "-s", "rr", *remotes]


def proxy_py(folder: Path, port: int, upstreams: Sequence[str]) -> list[str]:
    pool = [word for url in upstreams for word in ("--proxy-pool", url.partition("://")[2])]
    options = f"--port {port} --num-acceptors 1 --num-workers 1 --log-level e --timeout 600 --backlog 4096"
    plugin = "--plugins proxy.plugin.ProxyPoolPlugin --open-file-limit 19000"
    return [rig.program("proxy"), *options.split(), *plugin.split(), "--data-dir", str(folder), *pool]


_HAPROXY = (
    " balance roundrobin\n timeout connect 5s\n timeout server 1m\n option splice-request\n"
    " option splice-response\n option tcp-smart-accept\n option tcp-smart-connect\n"
)
SQUID_TUNING = (
    "client_request_buffer_max_size 16 MB\n"  # or it drops fast uploads
    "server_pconn_for_nonretriable allow all\n"  # or each POST needs a new connection
    "memory_pools_limit 256 MB"
)
PEERS: dict[str, rig.Setup] = {
    "Squid": rig.Squid(["site0.test", "site1.test", "refused.test"], more=SQUID_TUNING),
    "HAProxy": rig.haproxy(_HAPROXY + " mode http\n http-reuse always", tune=" tune.bufsize 65536"),
    "HAProxy, TCP mode": rig.haproxy(_HAPROXY + " mode tcp"),
    "pproxy": pproxy,
    "proxy.py": proxy_py,
}
US = list(rig.OURS)
FAST = [*US, "Squid", "HAProxy"]
ALL = [*FAST, "pproxy", "proxy.py"]


@dataclass
class Work:
    title: str
    client: load.Client
    proxies: list[str]
    clients: int = 64
    scheme: str = "http"
    upstreams: int = 10  # Squid slows down with more
    size: int = 0  # of each piece of work, when the figure is bytes a second
    warm: int = 0  # pieces of work to do before measuring


WORKS = {
    "plain": Work("Plain requests, kept alive", load.plain(sites=2), ALL),
    "tunnels": Work("New tunnels", load.tunnels(sites=2), ALL),
    "hello": Work("New tunnels that start with a ClientHello", load.tunnels(hello=True, sites=2), ALL),
    "bulk": Work("Bulk through a tunnel", load.tunnels(50 * MB, sites=2), [*US, *PEERS], 1, size=50 * MB),
    "large": Work("Plain bodies of 10 MB", load.plain(10 * MB), FAST, 4, size=10 * MB),
    "chunked": Work("Chunked bodies of 256 KiB", load.plain(2**18, chunked=True), FAST, 8, size=2**18),
    "upload": Work("Uploads of 10 MB", load.plain(upload=10 * MB), FAST, 1, size=10 * MB),
    "post": Work("Small POSTs", load.plain(upload=500), FAST),
    "failures": Work("Tunnels that every upstream refuses", load.failures, FAST),
    "socks-in": Work("New tunnels from SOCKS5 clients", load.tunnels(socks=True), [*US, "pproxy"]),
    "socks-out": Work(
        "New tunnels through SOCKS5 upstreams", load.tunnels(), [*US, "pproxy"], scheme="socks5"
    ),
    "tls-plain": Work("Plain requests through TLS upstreams", load.plain(), US, scheme="https"),
    "tls-tunnels": Work("New tunnels through TLS upstreams", load.tunnels(), US, scheme="https"),
}
# Each is measured beside the work that it varies.
VARIANTS = {
    "session": ("plain", Work("1,000 sessions", load.plain(sites=2, sessions=1000), US, upstreams=100)),
    "sessions": (
        "plain",
        Work("100,000 sessions", load.plain(sites=2, sessions=100_000), US, upstreams=100, warm=100_000),
    ),
    "sites": ("plain", Work("A million sites", load.plain(sites=10**6), US, upstreams=100, warm=10**6)),
    "pool-plain": ("plain", Work("100,000 upstreams", load.plain(sites=2), US, upstreams=100_000)),
    "pool-tunnels": ("tunnels", Work("100,000 upstreams", load.tunnels(sites=2), US, upstreams=100_000)),
}


class Bench:
    def __init__(
        self,
        upstream: subprocess.Popen[bytes],
        ports: dict[str, list[int]],
        authority: Path,
        seconds: float,
        contenders: dict[str, rig.Setup],
    ) -> None:
        self.upstream, self.ports, self.seconds, self.contenders = upstream, ports, seconds, contenders
        self._env = {"SSL_CERT_FILE": str(authority)}

    def chosen(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self.contenders]

    @contextmanager
    def proxy(self, name: str, scheme: str = "http", count: int = 10) -> Iterator[rig.Running]:
        ports = self.ports["tls" if scheme == "https" else "plain"]
        urls = [f"{scheme}://127.0.0.1:{port}" for port in ports[:count]]
        if count > 100:  # exits that differ in the username, as vendors list them
            urls = [f"{scheme}://exit{n}:pw@127.0.0.1:{ports[n % len(ports)]}" for n in range(count)]
        with rig.running(self.contenders[name], urls, self._env) as running:
            yield running

    def compare(self, entrants: list[tuple[str, Work]]) -> list[tuple[float, float, int] | None]:
        """Work a second, CPU seconds for each and memory: medians of five turns, taken in rotation."""
        with ExitStack() as stack:
            proxies = [stack.enter_context(self.proxy(name, w.scheme, w.upstreams)) for name, w in entrants]
            turns: list[list[tuple[float, float]] | None] = [[] for _ in entrants]
            for turn in range(6):
                for n, (proxy, (_, work)) in enumerate(zip(proxies, entrants, strict=True)):
                    try:
                        if (taken := turns[n]) is not None:
                            taken.append(self._turn(proxy, work, warming=not turn))
                    except (OSError, ZeroDivisionError) as error:
                        print(f"{entrants[n][0]}: {error!r}"[:300], file=sys.stderr)
                        turns[n] = None
            return [
                taken
                and (median(t[0] for t in taken[1:]), median(t[1] for t in taken[1:]), proxy.resident_bytes())
                for taken, proxy in zip(turns, proxies, strict=True)
            ]

    def _turn(self, proxy: rig.Running, work: Work, warming: bool) -> tuple[float, float]:
        if warming and work.warm:
            load.drive(work.client, proxy.port, work.clients, 180, work.warm)
        before = proxy.cpu_seconds()
        done, elapsed = load.drive(work.client, proxy.port, work.clients, self.seconds)
        cpu = proxy.cpu_seconds() - before
        time.sleep(0.2)  # for it to close what was left open
        return done / elapsed, cpu / done

    def throughput(self, work: Work) -> None:
        names = self.chosen(work.proxies)
        results, rows = self.compare([(name, work) for name in names]), []
        for name, result in zip(names, results, strict=True):
            if not result or not results[0]:
                rows.append([name, "failed", "", "", ""])
                continue
            rate, cpu, _ = result
            shown = [f"{rate:,.0f}", f"{cpu * 1e6:.0f}"]
            if work.size:
                shown = [f"{rate * work.size / GB:.2f}", f"{cpu / work.size * GB:.2f}"]
            rows.append([name, *shown, f"{results[0][0] / rate:.2f}", f"{cpu / results[0][1]:.2f}"])
        units = ["GB/s", "CPU s per GB"] if work.size else ["Per second", "CPU µs each"]
        rig.table([work.title, *units, "Rotagate's ratio", "By CPU"], rows)

    def variant(self, base: Work, work: Work) -> None:
        names, rows = self.chosen(US), []
        results = self.compare([(name, w) for name in names for w in (replace(base, upstreams=100), work)])
        for name, usual, varied in zip(names, results[::2], results[1::2], strict=True):
            assert usual and varied
            rows += [
                [f"{name}, {title}", f"{rate:,.0f}", f"{rate / usual[0]:.2f}", f"{memory / MB:.0f}"]
                for title, (rate, _, memory) in (("100 upstreams, two sites", usual), (work.title, varied))
            ]
        rig.table([base.title, "Per second", "Ratio", "Memory, MB"], rows)

    def latency(self) -> None:
        def median_ms(client: load.Client, port: int) -> float:
            steps, times = client(port), []
            for _ in range(500):
                time.sleep(0.002)
                began = time.perf_counter()
                while next(steps):
                    pass
                times.append(time.perf_counter() - began)
            steps.close()
            return median(times) * 1000

        clients, rows = (load.plain(), load.tunnels()), []
        direct = [median_ms(client, self.ports["plain"][0]) for client in clients]
        for name in self.chosen(FAST):
            with self.proxy(name) as proxy:
                added = [
                    median_ms(client, proxy.port) - base for client, base in zip(clients, direct, strict=True)
                ]
            rows.append([name, *(f"{ms:.2f}" for ms in added)])
        rig.table(["Median latency added, ms", "Plain request", "New tunnel and one exchange"], rows)

    def idle(self) -> None:
        rows = []
        for name in self.chosen(FAST):
            row = [name]
            for used in (True, False):
                with self.proxy(name) as proxy, ExitStack() as stack:
                    before = proxy.resident_bytes()
                    for _ in range(8000):
                        client = stack.enter_context(load.connect(proxy.port))
                        load.finish(load.open_tunnel(client))
                        if used:
                            client.sendall(load.request("/bytes/1024"))
                            load.finish(load.reply(client, 1024))
                    time.sleep(1.5)
                    row.append(f"{(proxy.resident_bytes() - before) / 8000 / 1000:.1f}")
            rows.append(row)
        rig.table(["KB for each of 8,000 idle tunnels", "After one exchange", "Never used"], rows)

    def flat(self) -> None:
        rows = []
        for name, tunnel in product(self.chosen(US), (True, False)):
            with self.proxy(name) as proxy, load.connect(proxy.port) as client:
                url = "" if tunnel else f"http://{load.TARGET}"
                if tunnel:
                    load.finish(load.open_tunnel(client))
                title = f"{name}, {'tunnel' if tunnel else 'plain'}"
                rows.append([title, *self.gigabyte(proxy, client, url, load.TARGET)])
        rig.table(GIGABYTE_COLUMNS, rows)

    def gigabyte(self, proxy: rig.Running, client: socket.socket, origin: str, host: str) -> list[str]:
        """1 GB up to an upstream that is stopped by turns, and 1 GB down to a reader that starts slowly."""
        before = proxy.resident_bytes()
        client.sendall(load.request(f"{origin}/bytes/{GB}", host, "POST", f"Content-Length: {GB}\r\n"))
        for _ in range(20):
            with _stopped(self.upstream, 0.4):
                client.sendall(bytes(GB // 20))
        for n, _ in enumerate(load.reply(client, GB)):
            if n < 1000:
                time.sleep(0.01)
        return [f"{before / MB:.0f}", f"{proxy.peak_bytes() / MB:.0f}"]

    def start_up(self) -> None:
        rows = []
        for name in self.chosen(ALL):
            began = time.monotonic()
            with self.proxy(name):
                rows.append([name, f"{time.monotonic() - began:.2f}"])
        rig.table(["Start-up", "Seconds"], rows)


@contextmanager
def _stopped(process: subprocess.Popen[bytes], seconds: float) -> Iterator[None]:
    process.send_signal(signal.SIGSTOP)
    resume = threading.Timer(seconds, process.send_signal, [signal.SIGCONT])
    resume.start()
    try:
        yield
    finally:
        resume.join()


@contextmanager
def healthy_upstreams(certificate: Path) -> Iterator[tuple[subprocess.Popen[bytes], dict[str, list[int]]]]:
    command = [sys.executable, "-m", "benchmarks.wire_upstream", str(certificate)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as upstream:
        assert upstream.stdout
        yield upstream, json.loads(upstream.stdout.readline())


@contextmanager
def bench(seconds: float, contenders: dict[str, rig.Setup]) -> Iterator[Bench]:
    with TemporaryDirectory() as name:
        folder, authority = Path(name), trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        with healthy_upstreams(folder / "server.pem") as (upstream, ports):
            yield Bench(upstream, ports, folder / "ca.pem", seconds, contenders)


def main() -> None:
    others = ["latency", "idle", "flat", "start_up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=(parts := [*WORKS, *VARIANTS, *others]), default=parts)
    rig.add_contender_options(parser, PEERS)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn")
    options = parser.parse_args()
    rig.take_load_core()
    with bench(options.seconds, rig.contenders(options, PEERS)) as it:
        for part in options.parts:
            if part in WORKS:
                it.throughput(WORKS[part])
            elif part in VARIANTS:
                it.variant(WORKS[VARIANTS[part][0]], VARIANTS[part][1])
            else:
                getattr(it, part)()


if __name__ == "__main__":
    main()
