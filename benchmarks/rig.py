"""Starting Rotagate and its peers over a list of upstreams, each in a process of its own, on loopback."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import psutil

PROXY_CORE, LOAD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))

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

    def api(self, path: str, body: bytes | None = None) -> Any:
        request = Request(f"http://127.0.0.1:{self.port + 2}/api/v1{path}", body)
        with build_opener(ProxyHandler({})).open(request, timeout=30) as reply:
            return json.load(reply)

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def take_load_core() -> None:
    """Everything but the proxy under test shares one core. The proxy has another to itself."""
    os.sched_setaffinity(0, {LOAD_CORE})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextmanager
def running(setup: Setup, upstreams: Sequence[str], env: dict[str, str] | None = None) -> Iterator[Running]:
    with TemporaryDirectory() as name:
        folder, port = Path(name), _free_ports()
        folder.chmod(0o777)  # Squid gives up root
        with (folder / "log").open("wb") as log:
            command = ["taskset", "-c", str(PROXY_CORE), *setup(folder, port, upstreams)]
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
        finally:
            with suppress(psutil.Error):
                for process in reversed(proxy._family()):
                    process.kill()
            child.wait()


def rotagate(folder: Path, port: int, upstreams: Sequence[str]) -> list[str]:
    (folder / "list.txt").write_text("\n".join(upstreams))
    (folder / "gateway.yaml").write_text(
        f"listen: {port}\nstate: state.db\nupstreams: [{{file: list.txt}}]\n"
    )
    return [sys.executable, "-m", "gateway", "serve", "--config", str(folder / "gateway.yaml")]


def haproxy(defaults: str, server: str = "", listen: str = "") -> Setup:
    def setup(folder: Path, port: int, upstreams: Sequence[str]) -> list[str]:
        lines = [
            "global\n nbthread 1\n maxconn 9000\n maxpipes 100\n tune.pipesize 1048576",
            f"defaults\n timeout client 10m\n timeout tunnel 10m\n{defaults}",
            f"listen proxy\n bind 127.0.0.1:{port}\n{listen}",
            *(f" server u{n} {url.partition('://')[2]} {server}" for n, url in enumerate(upstreams)),
        ]
        (folder / "haproxy.cfg").write_text("\n".join(lines) + "\n")
        return [program("haproxy"), "-db", "-f", str(folder / "haproxy.cfg")]

    return setup


def squid(peer: str = "", more: str = "") -> Setup:
    def setup(folder: Path, port: int, upstreams: Sequence[str]) -> list[str]:
        addresses = [url.partition("://")[2].split(":") for url in upstreams]
        lines = [
            f"http_port 127.0.0.1:{port}\nhttp_access allow all\nnever_direct allow all\ncache deny all",
            "cache_mem 0\naccess_log none\ncache_log /dev/null\npid_filename none\npinger_enable off",
            "dns_nameservers 127.0.0.1\nvisible_hostname localhost\nnetdb_filename none\nclient_db off",
            f"max_filedescriptors 19000\n{more}",
            *(
                f"cache_peer {host} parent {at} 0 no-query no-digest no-netdb-exchange "
                f"round-robin name=u{n} {peer}"
                for n, (host, at) in enumerate(addresses)
            ),
        ]
        (folder / "squid.conf").write_text("\n".join(lines) + "\n")
        return [program("squid"), "-N", "-n", f"bench{port}", "-f", str(folder / "squid.conf")]

    return setup


def program(name: str) -> str:
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(Path(sys.executable).parent)])
    return shutil.which(name, path=path) or sys.exit(f"this benchmark needs {name}")


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def percentile(values: Sequence[float], fraction: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * fraction))]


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
