"""A rotating add-on for mitmproxy, as good as its hooks allow. `mitmdump` loads it, in its own environment.

mitmproxy has no timeout for connecting and cannot send a request again, so checks keep broken and slow
exits out. It keeps a connection to a target only for the client connection that opened it, so each
client takes turns over a few exits. An exit that the site refuses rests.
"""

import asyncio
import ssl
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

from mitmproxy import connection, ctx, http
from mitmproxy.addonmanager import Loader

CHECK_TIMEOUT, CHECK_INTERVAL = 0.8, 30.0
REST = {429: 1.0, 403: 600.0}  # seconds, by status
EXITS_PER_CLIENT = 2


@dataclass(eq=False)
class Exit:
    address: tuple[str, int]
    works: bool = False
    used_at: float = 0.0
    rests_until: float = 0.0


class Rotation:
    def __init__(self) -> None:
        self.exits: list[Exit] = []
        self.connected: dict[str, set[Exit]] = defaultdict(set)  # by client connection

    def load(self, loader: Loader) -> None:
        loader.add_option("exits", Sequence[str], [], "The upstreams' URLs")
        loader.add_option("check_host", str, "", "Checks make a TLS handshake with this host")

    def running(self) -> None:
        self.tls = ssl.create_default_context(cafile=ctx.options.ssl_verify_upstream_trusted_ca)
        self.exits = [Exit((url.hostname, url.port)) for url in map(urlsplit, ctx.options.exits)]
        self.checks = [asyncio.create_task(self.keep_checking(exit)) for exit in self.exits]

    async def request(self, flow: http.HTTPFlow) -> None:
        while not (ready := [e for e in self.exits if e.works and e.rests_until < time.monotonic()]):
            await asyncio.sleep(0.02)
        connected = self.connected[flow.client_conn.id]
        kept = [exit for exit in ready if exit in connected]
        choices = kept if kept and len(connected) >= EXITS_PER_CLIENT else ready
        exit = flow.metadata["exit"] = min(choices, key=lambda exit: exit.used_at)
        exit.used_at = time.monotonic()
        connected.add(exit)
        flow.server_conn = connection.Server(address=flow.server_conn.address, via=("http", exit.address))

    def response(self, flow: http.HTTPFlow) -> None:
        if rest := REST.get(flow.response.status_code):
            wait = float(flow.response.headers.get("Retry-After", rest))
            flow.metadata["exit"].rests_until = time.monotonic() + wait

    def client_disconnected(self, client: connection.Client) -> None:
        self.connected.pop(client.id, None)

    async def keep_checking(self, exit: Exit) -> None:
        while True:
            try:
                await asyncio.wait_for(self.handshake(exit, ctx.options.check_host), CHECK_TIMEOUT)
                exit.works = True
            except OSError, EOFError:
                exit.works = False
            await asyncio.sleep(CHECK_INTERVAL if exit.works else 1)

    async def handshake(self, exit: Exit, host: str) -> None:
        reader, writer = await asyncio.open_connection(*exit.address)
        with closing(writer):
            writer.write(f"CONNECT {host}:443 HTTP/1.1\r\nHost: {host}:443\r\n\r\n".encode())
            await reader.readuntil(b"\r\n\r\n")
            await writer.start_tls(self.tls, server_hostname=host)


addons = [Rotation()]
