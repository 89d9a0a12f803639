"""Starting Rotagate and its peers over a list of upstreams, each in a process of its own, on loopback."""

import argparse
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import psutil

PROXY_CORE, LOAD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
CHECKOUT = Path(__file__).parent.parent
OURS = ("Rotagate", "Baseline")

# Takes a folder, the port to listen on and the upstreams' URLs; returns the command.
Setup = Callable[[Path, int, Sequence[str]], list[str]]


@dataclass
class Running:
    port: int
    process: psutil.Process
    folder: Path

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._family())

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._family())

    def peak_bytes(self) -> int:
        """The most that has been resident, by the kernel's own record."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._family())
        return sum(1024 * int(size) for status in statuses for size in re.findall(r"VmHWM:\s+(\d+)", status))

    def api(self, path: str, body: bytes | None = None) -> Any:
        return json.loads(_fetch(f"http://127.0.0.1:{self.port + 2}/api/v1{path}", body))

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def take_load_core() -> None:
    """Everything but the proxy under test shares one core. The proxy has another to itself."""
    os.sched_setaffinity(0, {LOAD_CORE})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextmanager
def running(
    setup: Setup, upstreams: Sequence[str], env: dict[str, str] | None = None, core: int = PROXY_CORE
) -> Iterator[Running]:
    with TemporaryDirectory() as name:
        folder, port = Path(name), _free_ports()
        folder.chmod(0o777)  # Squid gives up root
        with (folder / "log").open("wb") as log:
            command = ["taskset", "-c", str(core), *setup(folder, port, upstreams)]
            child = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        proxy = Running(port, psutil.Process(child.pid), folder)
        try:
            while not _listens(port):
                if child.poll() is not None or time.time() > proxy.process.create_time() + 120:
                    raise SystemExit(f"{command} did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.01)
            yield proxy
            if "Traceback" in (text := (folder / "log").read_text()) and "gateway" in command:
                raise SystemExit(text)
            if isinstance(setup, Squid):
                setup.check_lookups(port)
        finally:
            with suppress(psutil.Error):
                for process in reversed(proxy._family()):
                    process.kill()
            child.wait()


def add_contender_options(parser: argparse.ArgumentParser, peers: Iterable[str]) -> None:
    names = list(peers)
    parser.add_argument(
        "--peers", nargs="*", choices=names, default=names, help="all by default; none if no name follows"
    )
    parser.add_argument(
        "--baseline", type=_checkout, metavar="PATH", help="another checkout, whose Rotagate runs too"
    )


def contenders(options: argparse.Namespace, peers: dict[str, Setup], settings: str = "") -> dict[str, Setup]:
    ours = partial(rotagate, settings=settings)
    baseline = {"Baseline": partial(ours, checkout=options.baseline)} if options.baseline else {}
    return {"Rotagate": ours, **baseline, **{name: peers[name] for name in options.peers}}


def rotagate(
    folder: Path, port: int, upstreams: Sequence[str], checkout: Path = CHECKOUT, settings: str = ""
) -> list[str]:
    (folder / "list.txt").write_text("\n".join(upstreams))
    (folder / "gateway.yaml").write_text(
        f"listen: {port}\nstate: state.db\nupstreams: [{{file: list.txt}}]\n{settings}"
    )
    # Without -P, the package in the working directory would be run whatever the checkout.
    python = ["env", f"PYTHONPATH={checkout}", sys.executable, "-P"]
    return [*python, "-m", "gateway", "serve", "--config", str(folder / "gateway.yaml")]


def haproxy(defaults: str, server: str = "", listen: str = "", tune: str = "") -> Setup:
    def setup(folder: Path, port: int, upstreams: Sequence[str]) -> list[str]:
        lines = [
            f"global\n nbthread 1\n maxconn 9000\n maxpipes 100\n tune.pipesize 1048576\n{tune}",
            f"defaults\n timeout client 10m\n timeout tunnel 10m\n{defaults}",
            f"listen proxy\n bind 127.0.0.1:{port}\n{listen}",
            *(f" server u{n} {url.partition('://')[2]} {server}" for n, url in enumerate(upstreams)),
        ]
        (folder / "haproxy.cfg").write_text("\n".join(lines) + "\n")
        return [program("haproxy"), "-db", "-f", str(folder / "haproxy.cfg")]

    return setup


def checking_haproxy(answer_ms: int, check_ms: int) -> Setup:
    """For a pool that misbehaves. The check's timeout drops slow upstreams too."""
    return haproxy(
        " mode http\n balance leastconn\n retries 5\n option redispatch 1\n retry-on all-retryable-errors\n"
        f" timeout connect {answer_ms}ms\n timeout server {answer_ms}ms\n timeout check {check_ms}ms",
        server="check inter 2s fall 1 rise 2 observe layer7 error-limit 1 on-error mark-down",
        listen=" option httpchk\n http-check send meth GET uri http://check.test/ ver HTTP/1.1\n"
        " http-check expect status 200",
    )


@dataclass
class Squid:
    """It looks up each target's name even when it only forwards, and a failing lookup halves its speed."""

    sites: Sequence[str]  # every name that its clients will ask for
    peer: str = ""
    more: str = ""
    listen: str = ""

    def __call__(self, folder: Path, port: int, upstreams: Sequence[str]) -> list[str]:
        hosts = ["127.0.0.1 localhost", *(f"127.0.0.9 {site}" for site in self.sites)]
        (folder / "hosts").write_text("\n".join(hosts) + "\n")
        addresses = [url.partition("://")[2].split(":") for url in upstreams]
        lines = [
            f"http_port 127.0.0.1:{port} {self.listen}",
            "http_access allow all\nnever_direct allow all\ncache deny all",
            "cache_mem 0\naccess_log none\ncache_log /dev/null\npid_filename none\npinger_enable off",
            "dns_nameservers 127.0.0.1\nvisible_hostname localhost\nnetdb_filename none\nclient_db off",
            f"hosts_file {folder / 'hosts'}\nipcache_size {2 * len(hosts) + 1024}",
            # Their default formats hold the client's name, for which Squid would look up every client.
            'url_rewrite_extras "-"\nstore_id_extras "-"',
            f"via off\nforwarded_for transparent\nmax_filedescriptors 19000\n{self.more}",
            *(
                f"cache_peer {host} parent {at} 0 no-query no-digest no-netdb-exchange "
                f"round-robin name=u{n} {self.peer}"
                for n, (host, at) in enumerate(addresses)
            ),
        ]
        (folder / "squid.conf").write_text("\n".join(lines) + "\n")
        return [program("squid"), "-N", "-n", f"bench{port}", "-f", str(folder / "squid.conf")]

    def check_lookups(self, port: int) -> None:
        for cache in ("ipcache", "fqdncache"):
            report = _fetch(f"http://localhost:{port}/squid-internal-mgr/{cache}").decode()
            [misses] = re.findall(r"(?:IP|FQDN)cache Misses: +(\d+)", report)
            if int(misses):
                raise SystemExit(f"Squid's figures are void: {misses} lookups were not in its hosts file")


def program(name: str) -> str:
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(Path(sys.executable).parent)])
    return shutil.which(name, path=path) or sys.exit(f"this benchmark needs {name}")


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def percentile(values: Sequence[float], fraction: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * fraction))]


def _checkout(text: str) -> Path:
    if not Path(text, "gateway/__main__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of Rotagate")
    return Path(text).resolve()


def _fetch(url: str, body: bytes | None = None) -> bytes:
    with build_opener(ProxyHandler({})).open(Request(url, body), timeout=30) as reply:
        return reply.read()


def _free_ports() -> int:
    """The first of three in a row, below the range that outgoing connections use."""
    for port in range(20000 + os.getpid() % 1000 * 10, 32000, 3):
        with suppress(OSError):
            for offset in range(3):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port + offset))
            return port
    raise SystemExit("no free port")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
