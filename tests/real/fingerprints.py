"""Real clients, each fetching one URL directly or through a gateway.

`python -m tests.real.fingerprints` prints the table in docs/fingerprints.md.
"""

import asyncio
import json
import ssl
import sys
from functools import partial
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import curl_cffi
import httpx
import requests
from playwright.async_api import async_playwright

from gateway.client import Gateway
from gateway.client.browsers import chromium_args
from tests.kit import CHROMIUM_FLAGS, World, require, until
from tests.real.recorder import Recorder

NODE_HTTPS = "require('https').get(process.argv[1], r => r.pipe(process.stdout))"
NODE_FETCH = "fetch(process.argv[1]).then(r => r.text()).then(text => process.stdout.write(text))"
QUIET_FIREFOX = {
    "app.normandy.enabled": False,
    "app.update.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.forceResolve": "127.0.0.1",
    "network.proxy.allow_hijacking_localhost": True,
    "network.proxy.failover_direct": False,
    "network.proxy.type": 2,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


class Clients:
    """Each trusts the site's CA and the gateway's. `proxy` is None to go direct."""

    def __init__(self, world, gateway):
        self._world, self._gateway = world, gateway
        self.roots = world.folder / "both.pem"
        self.roots.write_text(world.ca_file.read_text() + gateway.gateway.certificates.pem)

    async def fetch(self, name, url, proxy):
        """Returns the body."""
        return await CLIENTS[name](self, url, proxy)

    async def chromium(self, url, proxy):
        """Through the gateway it trusts only the gateway's CA."""
        admin = Gateway(self._gateway.proxy, admin_url=self._gateway.admin)
        trust = await asyncio.to_thread(chromium_args, admin) if proxy else ["--ignore-certificate-errors"]
        resolver = "--host-resolver-rules=MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        flags = [*CHROMIUM_FLAGS, resolver, *trust]
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=require("chromium"), args=flags)
            page = await browser.new_page(proxy=proxy and {"server": proxy})
            return await (await page.goto(url)).text()

    async def firefox(self, url, proxy):
        """It gives no body. Whatever else it asks for goes to a server that hangs up."""
        world, profile = self._world, Path(mkdtemp(dir=self._world.folder))
        sink = await world.script(lambda reader, writer: asyncio.sleep(0))
        route = f"PROXY {proxy.removeprefix('http://')}" if proxy else "DIRECT"
        choice = f"host == 'localhost' ? '{route}' : 'PROXY 127.0.0.1:{sink}'"
        script = f"function FindProxyForURL(url, host) {{ return {choice} }}"
        settings = QUIET_FIREFOX | {"network.proxy.autoconfig_url": f"data:text/javascript,{script}"}
        lines = [f"user_pref({json.dumps(key)}, {json.dumps(value)});\n" for key, value in settings.items()]
        (profile / "user.js").write_text("".join(lines))
        for name, pem in (
            ("site", world.ca_file.read_text()),
            ("ours", self._gateway.gateway.certificates.pem),
        ):
            add = require("certutil"), "-d", f"sql:{profile}", "-A", "-a", "-t", "C,,", "-n", name
            assert (await world.run(*add, input=pem.encode()))[0] == 0
        env = {"HOME": str(profile), "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1"}
        command = (
            require("firefox-esr"),
            "--headless",
            "--profile",
            profile,
            "--screenshot",
            profile / "a.png",
        )
        await world.run(*command, url, env=env)

    async def curl_cffi(self, url, proxy, impersonate):
        get = partial(curl_cffi.get, url, proxy=proxy, verify=str(self.roots), impersonate=impersonate)
        return (await asyncio.to_thread(get)).text

    async def curl(self, url, proxy):
        return await self._run(require("curl"), "-sS", "--cacert", self.roots, "-x", proxy or "", url)

    async def requests(self, url, proxy):
        get = partial(requests.get, url, proxies={"https": proxy}, verify=str(self.roots))
        return (await asyncio.to_thread(get)).text

    async def httpx(self, url, proxy, http2):
        trust = ssl.create_default_context(cafile=self.roots)
        async with httpx.AsyncClient(proxy=proxy, verify=trust, http2=http2) as client:
            return (await client.get(url)).text

    async def node(self, url, proxy, script):
        env = {"NODE_EXTRA_CA_CERTS": str(self.roots), "NODE_USE_ENV_PROXY": "1", "https_proxy": proxy or ""}
        return await self._run(require("node"), "-e", script, url, env=env)

    async def git(self, url, proxy):
        """It gives no body, and adds to the path."""
        env = {"GIT_SSL_CAINFO": str(self.roots), "https_proxy": proxy or ""}
        await self._world.run(require("git"), "ls-remote", url, env=env)

    async def _run(self, *command, env=None):
        code, output, errors = await self._world.run(*command, env=env)
        assert code == 0, errors
        return output


def end_to_end(request):
    """The names of its fields, without the one that no proxy passes on."""
    return [name for name in request.names if name.lower() != "connection"]


CLIENTS = {
    "Chromium": Clients.chromium,
    "curl_cffi as Chrome": partial(Clients.curl_cffi, impersonate="chrome"),
    "curl": Clients.curl,
    "requests": Clients.requests,
    "httpx": partial(Clients.httpx, http2=False),
    "httpx with HTTP/2": partial(Clients.httpx, http2=True),
    "Node's https": partial(Clients.node, script=NODE_HTTPS),
    "Node's fetch": partial(Clients.node, script=NODE_FETCH),
    "git": Clients.git,
    "Firefox": Clients.firefox,
    "curl_cffi as Firefox": partial(Clients.curl_cffi, impersonate="firefox"),
    "curl_cffi as Safari": partial(Clients.curl_cffi, impersonate="safari"),
}
COLUMNS = {
    "JA4": attrgetter("hello.ja4"),
    "Ciphers": attrgetter("hello.ciphers"),
    "ALPN": attrgetter("hello.alpn"),
    "Groups": attrgetter("hello.groups"),
    "Signatures": attrgetter("hello.signatures"),
    "HTTP/2": attrgetter("http2"),
    "Header order": end_to_end,
}


async def direct_and_through(world, gateway, name):
    """The requests that a site saw from this client."""
    site, clients, seen = Recorder(world), Clients(world, gateway), []
    for proxy in (None, gateway.proxy):
        await clients.fetch(name, site.url("/page"), proxy)
        await until(lambda: site.seen)
        seen.append(next(request for path, request in site.seen.items() if path.startswith("/page")))
        site.seen.clear()
    return seen


async def print_table(names):
    print(f"| Client | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    with TemporaryDirectory() as folder:
        async with World(Path(folder)) as world:
            upstreams = await world.upstreams(2)
            for name in names:
                gateway = await world.gateway(upstreams, intercept="force")
                direct, through = await direct_and_through(world, gateway, name)
                pairs = [(column(direct), column(through)) for column in COLUMNS.values()]
                cells = [
                    "differs" if ours != own else "unused" if own is None else "same" for own, ours in pairs
                ]
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    asyncio.run(print_table(sys.argv[1:] or CLIENTS))
