"""For `http2.py`: real nginx with HTTP/2, and the forwarders on either side of a proxy."""

import asyncio
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import cast

from benchmarks import rig
from benchmarks.interceptors import SITE
from benchmarks.shop_world import carry
from gateway.demo.fleet import FakeUpstream

RESOURCES, RESOURCE_SIZE = 100, 8192
GIF = b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr crit;
events {{ worker_connections 8192; }}
http {{
  access_log off; keepalive_requests 100000000; open_file_cache max=16;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  types {{ text/html html; image/gif gif; }}
  server {{
    listen 127.0.0.1:{port} ssl http2 backlog=4096; root {folder};
    ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate {certificate}; ssl_certificate_key {certificate};
    if ($server_protocol != HTTP/2.0) {{ return 505; }}
    location /images/ {{ try_files /image.gif =404; }}
  }}
}}
"""


def nginx(certificate: Path, folder: Path, port: int, _: object) -> list[str]:
    """It refuses HTTP/1.1, so each answer shows that the proxy spoke HTTP/2."""
    images = "".join(f'<img src="/images/{n}.gif">' for n in range(RESOURCES))
    (folder / "page.html").write_text(f'<!doctype html><link rel="icon" href="data:,">{images}')
    (folder / "image.gif").write_bytes(GIF.ljust(RESOURCE_SIZE))
    (folder / "small.html").write_bytes(bytes(1024))
    (folder / "nginx.conf").write_text(NGINX.format(folder=folder, port=port, certificate=certificate))
    return [rig.program("nginx"), "-e", "stderr", "-c", str(folder / "nginx.conf")]


@asynccontextmanager
async def distant_upstreams(count: int, round_trip: float, port: int) -> AsyncIterator[list[str]]:
    """Yields their URLs. Every tunnel leads to `port`."""
    carrier = partial(carry, port)
    upstreams = [
        await FakeUpstream(exit=f"127.1.0.{n + 1}", round_trip=round_trip, carrier=carrier).start()
        for n in range(count)
    ]
    try:
        yield [upstream.url for upstream in upstreams]
    finally:
        for upstream in upstreams:
            upstream.stop()


def connect_request(session: str = "") -> bytes:
    login = b64encode(f"session-{session}:x".encode()).decode()
    more = f"Proxy-Authorization: Basic {login}\r\n" if session else ""
    return f"CONNECT {SITE}:443 HTTP/1.1\r\nHost: {SITE}:443\r\n{more}\r\n".encode()


@asynccontextmanager
async def forwarder(port: int, *, sends: bytes = b"", is_proxy: bool = False) -> AsyncIterator[int]:
    """Yields a port whose connections are joined to `port`, at as little cost as can be.

    It first `sends` a CONNECT, if given one. As a proxy it then answers its client's, whatever that names.
    """
    loop, ends = asyncio.get_running_loop(), list[_End]()

    async def join(near: _End) -> None:
        _, far = await loop.create_connection(_End, "127.0.0.1", port)
        ends.extend((near, far))
        if sends:
            far.transport.write(sends)
            await far.skip_head()
        if is_proxy:
            await near.skip_head()
            near.transport.write(b"HTTP/1.1 200 OK\r\n\r\n")
        near.pass_to(far)
        far.pass_to(near)

    def accept() -> _End:
        joins.append(loop.create_task(join(near := _End())))
        return near

    joins: list[asyncio.Task[None]] = []
    server = await loop.create_server(accept, "127.0.0.1", 0, backlog=4096)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in joins:
            task.cancel()
        for end in ends:
            end.transport.abort()


class _End(asyncio.Protocol):
    def __init__(self) -> None:
        self._other: _End | None = None
        self._held, self._has_head = b"", asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not self._other:
            self._held += data
            if b"\r\n\r\n" in self._held:
                self._has_head.set()
        elif not self._other.transport.is_closing():
            self._other.transport.write(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._other:
            self._other.transport.close()

    async def skip_head(self) -> None:
        await self._has_head.wait()
        self._held = self._held.partition(b"\r\n\r\n")[2]

    def pass_to(self, other: _End) -> None:
        self._other = other
        self.data_received(self._held)
