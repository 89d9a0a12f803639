"""The demo: small sites, a few upstreams, and a guided tour of rotation, failover, recovery and HTTPS."""

import asyncio
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiohttp import web

from gateway.demo.fleet import FakeUpstream, Mode
from gateway.demo.shop import LIMIT, shop
from gateway.intercept.authority import Authority

SHOP_PAGES = 30
CONFIG = """\
state: state.db
strategy: round_robin
budget: {{connect: 1s, response: 1s}}
cooldown: {{base: 4s, after: 2}}
upstreams: [{upstreams}]
target_ca: shop-ca.pem
sites: {{opened.test: {{intercept: true, retry_blocked: true}}}}
"""


@dataclass
class Setup:
    upstreams: list[FakeUpstream]
    site: str
    tunnelled_shop: str
    opened_shop: str
    shop_ca: str

    def write_config(self, path: Path) -> None:
        path.with_name("shop-ca.pem").write_text(self.shop_ca)
        path.write_text(CONFIG.format(upstreams=", ".join(f'"{up.url}"' for up in self.upstreams)))


@asynccontextmanager
async def setup() -> AsyncIterator[Setup]:
    async def page(request: web.BaseRequest) -> web.Response:
        return web.Response(text=f"Hello, {request.remote}\n")

    runner = web.ServerRunner(web.Server(page, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    upstreams = [
        FakeUpstream(),
        FakeUpstream(scheme="socks5", login=("demo", "password")),
        FakeUpstream(),
        FakeUpstream(Mode.REJECTING, login=("demo", "expired")),
        FakeUpstream(Mode.NO_EXIT),
    ]
    try:
        for number, upstream in enumerate(upstreams, 11):
            upstream.exit = f"127.0.0.{number}" if sys.platform == "linux" else None
            await upstream.start()
        site, authority = f"http://demo.test:{runner.addresses[0][1]}/", Authority.generate()
        async with shop("tunnelled.test", authority) as tunnelled, shop("opened.test", authority) as opened:
            yield Setup(upstreams, site, tunnelled, opened, authority.pem)
    finally:
        for upstream in upstreams:
            upstream.stop()
        await runner.cleanup()


async def run(setup: Setup, proxy: str, gateway_ca: str) -> None:
    async with aiohttp.ClientSession(proxy=proxy) as client:

        async def step(title: str, requests: int) -> None:
            print(f"\n== {title}", flush=True)
            for _ in range(requests):
                async with client.get(setup.site) as reply:
                    via = reply.headers.get("Rotagate-Upstream")
                    print(f"   {reply.status} via {via}: {(await reply.text()).strip()}", flush=True)
                await asyncio.sleep(0.4)

        await step("Rotation. Of five upstreams, one rejects our password and one has no exit", 7)
        await setup.upstreams[0].become(Mode.DOWN)
        await step("Failover. A third goes down, and still no request fails", 6)
        await setup.upstreams[0].become(Mode.GOOD)
        await step("Recovery. It is back: when its cooldown ends, one request probes it", 12)

        tls = ssl.create_default_context(cadata=setup.shop_ca + gateway_ca)
        print(f"\n== HTTPS. A shop allows each address {LIMIT} pages a second. A client keeps one connection")
        print(f"   Through a tunnel:  {await _crawl(client, setup.tunnelled_shop, tls)}", flush=True)
        print(f"   With HTTPS opened: {await _crawl(client, setup.opened_shop, tls)}", flush=True)


async def _crawl(client: aiohttp.ClientSession, url: str, tls: ssl.SSLContext) -> str:
    addresses = []
    for number in range(SHOP_PAGES):
        async with client.get(f"{url}item/{number}", ssl=tls) as reply:
            text = await reply.text()
            if reply.ok:
                addresses.append(text)
    return f"{len(addresses)} of {SHOP_PAGES} pages, from {', '.join(sorted(set(addresses)))}"
