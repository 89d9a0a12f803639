"""The shop: real nginx with real TLS, the upstreams that reach it, and its customers."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import count
from pathlib import Path
from random import Random

import aiohttp

from benchmarks import rig
from benchmarks.interceptors import SITE
from gateway.demo.fleet import FakeUpstream, Mode

UPSTREAMS, SLOW, BANNED = 40, 2, 6
BROKEN = (Mode.DOWN, Mode.SILENT, Mode.EMPTY_TUNNEL) * 2
USABLE = UPSTREAMS - len(BROKEN) - BANNED
BURST, PATIENCE = 4, 10.0
PAGE = b"<p>A line of the shop page.</p>\n" * 256

# A reload would close kept connections. So there are two limits, and a file says which one holds.
# The second starts with its burst unspent, so a run that changes it can get a little over its allowance.
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr crit;
events {{ worker_connections 8192; }}
http {{
  log_format brief '$msec $status'; access_log {folder}/access.log brief;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  geo $banned {{ default 0; {banned} }}
  map $status $mitigated {{ 403 challenge; }}
  map $status $retry_after {{ 429 "{retry_after}"; }}
  limit_req_zone $before zone=before:1m rate={before}r/s;
  limit_req_zone $after zone=after:1m rate={after}r/s;
  limit_req_status 429;
  server {{
    listen 127.0.0.1:{port} ssl backlog=4096; root {folder}; default_type text/html;
    ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate {certificate}; ssl_certificate_key {certificate};
    add_header cf-mitigated $mitigated always; add_header Retry-After $retry_after always;
    set $before $remote_addr; set $after "";
    if (-f {folder}/changed) {{ set $before ""; set $after $remote_addr; }}
    if ($banned) {{ return 403; }}
    location / {{ {limits} try_files /page =404; }}
  }}
}}
"""
LIMITS = f"limit_req zone=before burst={BURST} nodelay; limit_req zone=after burst={BURST} nodelay;"


@dataclass(frozen=True)
class Limit:
    """Requests a second that the shop allows each address, before and after it changes its mind."""

    before: int
    after: int
    retry_after: bool = False


@dataclass
class Shop:
    urls: list[str]  # of the upstreams
    nginx: rig.Running

    def change_limit(self) -> None:
        (self.nginx.folder / "changed").touch()

    def refused_share(self, since: float) -> float:
        """Of the requests in nginx's own log."""
        lines = map(str.split, (self.nginx.folder / "access.log").read_text().splitlines())
        statuses = [status for at, status in lines if float(at) >= since]
        return sum(status in ("403", "429") for status in statuses) / max(1, len(statuses))


@asynccontextmanager
async def shop(limit: Limit | None, certificate: Path, seed: int) -> AsyncIterator[Shop]:
    """With no limit, it bans nobody either."""
    random = Random(seed)
    upstreams = [
        FakeUpstream(exit=f"127.1.0.{n + 1}", round_trip=random.uniform(0.06, 0.15), random=random)
        for n in range(UPSTREAMS)
    ]
    # Squid falls back on upstreams in the order of the list, so the first is always sound.
    unspoilt = random.sample(upstreams[1:], UPSTREAMS - 1)
    for mode in BROKEN:
        unspoilt.pop().mode = mode
    for _ in range(SLOW):
        unspoilt.pop().round_trip = random.uniform(0.4, 0.8)
    banned = unspoilt[:BANNED] if limit else []
    with rig.running(partial(_nginx, limit, banned, certificate), [], core=rig.LOAD_CORE) as nginx:
        try:
            for upstream in upstreams:
                upstream.carrier = partial(carry, nginx.port)
                await upstream.start()
            yield Shop([upstream.url for upstream in upstreams], nginx)
        finally:
            for upstream in upstreams:
                upstream.stop()


def _nginx(
    limit: Limit | None, banned: list[FakeUpstream], certificate: Path, folder: Path, port: int, _: object
) -> list[str]:
    rates = limit or Limit(1, 1)
    config = NGINX.format(
        folder=folder,
        port=port,
        certificate=certificate,
        banned=" ".join(f"{upstream.exit} 1;" for upstream in banned),
        before=rates.before,
        after=rates.after,
        retry_after="1" if rates.retry_after else "",
        limits=LIMITS if limit else "",
    )
    (folder / "nginx.conf").write_text(config)
    (folder / "page").write_bytes(PAGE)
    return [rig.program("nginx"), "-e", "stderr", "-c", str(folder / "nginx.conf")]


async def carry(
    port: int, upstream: FakeUpstream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Bytes take half of the round trip each way, and those sent together arrive together."""

    async def one_way(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        def deliver(data: bytes) -> None:
            if not sink.is_closing():
                sink.write(data)

        with closing(sink), suppress(OSError):
            while data := await source.read(2**16):
                asyncio.get_running_loop().call_later(upstream.round_trip / 2, deliver, data)
            await asyncio.sleep(upstream.round_trip)

    answers, requests = await asyncio.open_connection("127.0.0.1", port, local_addr=(upstream.exit, 0))
    await asyncio.gather(one_way(reader, requests), one_way(answers, writer))


class Habit(Enum):
    KEEPS = auto()  # It keeps one connection and never retries, as a `requests.Session` does.
    RETRIES = auto()  # Likewise, but after a failure it reconnects and asks again, while its patience lasts.
    RECONNECTS = auto()  # It makes a connection for each page, and never retries.


@dataclass
class Outcome:
    pages: list[float] = field(default_factory=list)  # when each was whole, by nginx's clock
    waits: list[float] = field(default_factory=list)  # for each page
    failed: int = 0

    def rate(self, since: float, until: float) -> float:
        return sum(since <= at < until for at in self.pages) / (until - since)

    @property
    def failed_share(self) -> float:
        return self.failed / (self.failed + len(self.pages))


async def browse(ports: Sequence[int], habit: Habit, tls: ssl.SSLContext, until: float) -> Outcome:
    """One client for each of `ports`. Each asks for its next page when the last has come or failed."""
    outcome, numbers = Outcome(), count()

    async def client(port: int) -> None:
        customer = _Customer(port, habit, tls)
        while (began := time.time()) < until:
            if await customer.gets(f"https://{SITE}/item/{next(numbers)}"):
                outcome.pages.append(time.time())
                outcome.waits.append(time.time() - began)
            else:
                outcome.failed += 1
        await customer.hang_up()

    await asyncio.gather(*map(client, ports))
    return outcome


class _Customer:
    def __init__(self, port: int, habit: Habit, tls: ssl.SSLContext) -> None:
        self._proxy, self._habit, self._tls = f"http://127.0.0.1:{port}", habit, tls
        self._session: aiohttp.ClientSession | None = None

    async def gets(self, url: str) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                while not (is_right := await self._ask(url)) and self._habit is Habit.RETRIES:
                    await self.hang_up()
                if self._habit is Habit.RECONNECTS:
                    await self.hang_up()
                return is_right
        return False

    async def hang_up(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()

    async def _ask(self, url: str) -> bool:
        if self._session is None:
            self._session = aiohttp.ClientSession(proxy=self._proxy)
            self._session._retry_connection = False  # or it would hide a dropped connection
        try:
            async with self._session.get(url, ssl=self._tls) as reply:
                return (await reply.read(), reply.status) == (PAGE, 200)
        except aiohttp.ClientError:
            return False
