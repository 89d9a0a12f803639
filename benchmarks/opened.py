"""What opening HTTPS costs, with healthy upstreams and one core: `python -m benchmarks.opened`.

It needs a Squid built with OpenSSL, and `mitmdump` on PATH.
"""

import argparse
import ssl
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks import interceptors, rig, wire
from benchmarks import wire_load as load
from benchmarks.interceptors import SITE

VISITORS = 4  # clients that each visit one new host after another


def many_hosts(bench: wire.Bench, tls: ssl.SSLContext, count: int) -> None:
    """The same visits to a single host show what the other client would wait with no certificate to make."""
    rows = []
    for name in bench.chosen(wire.US):
        for title, hosts in (
            ("one host", [f"www.{SITE}"] * min(count, 2000)),
            (f"{count:,} hosts", [f"host{n}.{SITE}" for n in range(count)]),
        ):
            with bench.proxy(name) as proxy:
                before, began = proxy.resident_bytes(), time.monotonic()
                waits = _waits_during_visits(proxy.port, tls, hosts)
                rate = len(hosts) / (time.monotonic() - began)
                memory = [f"{size / wire.MB:.0f}" for size in (before, proxy.peak_bytes())]
                descriptors = proxy.process.num_fds()
            times = [
                f"{wait * 1000:.1f}" for wait in (median(waits), rig.percentile(waits, 0.99), max(waits))
            ]
            rows.append([f"{name}, {title}", f"{rate:.0f}", *memory, descriptors, *times])
    held = ["Memory before, MB", "Peak, MB", "Descriptors at the end"]
    waited = ["Another client: median, ms", "p99", "Slowest"]
    rig.table(["A new connection for each request", "Per second", *held, *waited], rows)


def gigabyte(bench: wire.Bench, tls: ssl.SSLContext) -> None:
    rows = []
    for name in bench.chosen(wire.US):
        with bench.proxy(name) as proxy, load.open_tls(proxy.port, SITE, tls) as client:
            rows.append([f"{name}, decrypted", *bench.gigabyte(proxy, client, "", SITE)])
    rig.table(wire.GIGABYTE_COLUMNS, rows)


def _waits_during_visits(port: int, tls: ssl.SSLContext, hosts: list[str]) -> list[float]:
    """How long each request of a client with a kept connection takes, while others visit `hosts`."""

    def visit(some: Iterable[str]) -> None:
        for host in some:
            with load.open_tls(port, host, tls) as visitor:
                _fetch(visitor, host)

    with load.open_tls(port, SITE, tls) as client, ThreadPoolExecutor(VISITORS) as pool:
        for _ in range(100):  # for the gateway to open this client's connections to the target
            _fetch(client, SITE)
        visits, waits = [pool.submit(visit, hosts[n::VISITORS]) for n in range(VISITORS)], []
        while not all(visit.done() for visit in visits):
            waits.append(_fetch(client, SITE))
            time.sleep(0.01)
        for finished in visits:
            finished.result()
    return waits


def _fetch(client: ssl.SSLSocket, host: str) -> float:
    began = time.perf_counter()
    client.sendall(load.request("/bytes/1024", host))
    load.finish(load.reply(client, 1024))
    return time.perf_counter() - began


def main(files: interceptors.Certificates) -> None:
    tls = files.client_tls()
    peers = {
        "Squid": interceptors.squid(files, more=wire.SQUID_TUNING),
        "mitmproxy": interceptors.mitmproxy(files),
    }
    everyone = [*wire.US, *peers]
    works = {
        "kept": wire.Work("Decrypted requests, kept alive", load.https(SITE, tls), everyone, warm=1000),
        "post": wire.Work("Small decrypted POSTs", load.https(SITE, tls, upload=500), everyone, warm=1000),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=(parts := [*works, "gigabyte", "hosts"]), default=parts)
    rig.add_contender_options(parser, peers)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn")
    parser.add_argument("--hosts", type=int, default=100_000)
    options = parser.parse_args()
    rig.take_load_core()
    contenders = rig.contenders(options, peers, interceptors.rotagate_settings(files))
    with wire.healthy_upstreams(files.site) as (upstream, ports):
        bench = wire.Bench(
            upstream, {"plain": ports["tls_target"]}, files.site_ca, options.seconds, contenders
        )
        for part in options.parts:
            if part in works:
                bench.throughput(works[part])
            elif part == "gigabyte":
                gigabyte(bench, tls)
            else:
                many_hosts(bench, tls, options.hosts)


if __name__ == "__main__":
    with interceptors.certificates() as made:
        main(made)
