"""Real clients, through the gateway, through real proxies."""

import asyncio
import json
from functools import partial

import httpx
import pytest
import requests

from tests.kit import client_tls, require, until
from tests.real.browsers import address_seen, chromium
from tests.real.proxies import KINDS

ECHO = """url => new Promise((resolve, reject) => {
    const socket = new WebSocket(url);
    socket.onopen = () => socket.send("ping");
    socket.onmessage = event => { resolve(event.data); socket.close(); };
    socket.onerror = () => reject(new Error("the WebSocket failed"));
})"""


async def with_curl(world, gateway, url, scheme="http"):
    proxy = gateway.proxy.replace("http", scheme)
    code, output, errors = await world.run(
        require("curl"), "-fsS", "--cacert", world.ca_file, "-x", proxy, url
    )
    assert code == 0, errors
    return json.loads(output)["ip"]


async def with_requests(world, gateway, url):
    proxies = dict.fromkeys(("http", "https"), gateway.proxy)
    reply = await asyncio.to_thread(requests.get, url, proxies=proxies, verify=world.ca_file, timeout=30)
    return reply.json()["ip"]


async def with_httpx(world, gateway, url):
    async with httpx.AsyncClient(proxy=gateway.proxy, verify=client_tls(), timeout=30) as client:
        return (await client.get(url)).json()["ip"]


async def with_aiohttp(world, gateway, url):
    if url.startswith("http"):
        return await gateway.exit_for(url)
    async with world.client.ws_connect(url, proxy=gateway.proxy, ssl=client_tls()) as socket:
        await socket.send_str("ping")
        assert await socket.receive_str() == "ping"
    return None


async def with_chromium(browser, world, gateway, url):
    """In a new context, since one that is kept would keep its tunnels too."""
    async with await browser.new_context(proxy={"server": gateway.proxy}) as context:
        page = await context.new_page()
        if url.startswith("http"):
            return await address_seen(page, url)
        await page.goto(url.replace("ws", "http", 1).removesuffix("ws"))
        assert await page.evaluate(ECHO, url) == "ping"
    return None


CLIENTS = {
    "curl": (with_curl, ["http", "https"]),
    "curl over SOCKS5": (partial(with_curl, scheme="socks5h"), ["http", "https"]),
    "requests": (with_requests, ["http", "https"]),
    "httpx": (with_httpx, ["http", "https"]),
    "aiohttp": (with_aiohttp, ["http", "https", "ws", "wss"]),
    "Chromium": (with_chromium, ["http", "https", "ws", "wss"]),
}


async def fetcher(world, client, site):
    """Fetches a page by one scheme, and returns the address that the site saw."""
    fetch = CLIENTS[client][0]
    if fetch is with_chromium:
        fetch = partial(fetch, await world.enter_async_context(chromium()))

    async def exit_by(gateway, scheme):
        path = "/ws" if "ws" in scheme else "/"
        url = site.url(path, host="127.0.0.1", tls=scheme in ("https", "wss"))
        site.hits.clear()
        said = await fetch(world, gateway, f"{scheme}:{url.partition(':')[2]}")
        [seen] = [address for address, asked in site.hits if asked == path]
        assert said in (seen, None)
        return seen

    return exit_by


@pytest.mark.parametrize("client", CLIENTS)
async def test_client_gets_every_kind_of_page_through_each_proxy(world, client):
    exit_by = await fetcher(world, client, await world.site())
    for kind in KINDS:
        gateway = await world.gateway([(await kind.started(world)).url()])
        for scheme in CLIENTS[client][1]:
            assert await exit_by(gateway, scheme) == kind.exit, (kind, scheme)


@pytest.mark.parametrize(("client", "victim"), list(zip(CLIENTS, KINDS * 2, strict=True)))
async def test_client_loses_no_page_while_a_proxy_is_killed_and_brought_back(world, client, victim):
    proxies = {kind: await kind.started(world) for kind in KINDS}
    gateway = await world.gateway(
        [proxy.url() for proxy in proxies.values()],
        strategy="round_robin",
        standby=False,
        cooldown={"base": "200ms", "max": "500ms", "disable_after": 1000},
    )
    exit_by, seen = await fetcher(world, client, await world.site()), set()

    async def a_round_completes(exits):
        seen.update([await exit_by(gateway, scheme) for scheme in CLIENTS[client][1]])
        return seen == exits

    async def victim_is_found_dead():
        await a_round_completes(None)
        return any(t["reason"] == "connect_refused" for t in (await gateway.view(dying))["transitions"])

    everyone, dying = {kind.exit for kind in KINDS}, proxies[victim]
    await until(lambda: a_round_completes(everyone), 40)
    await dying.kill()
    seen.clear()
    await until(victim_is_found_dead, 40)
    assert victim.exit not in seen
    await dying.start()
    await until(lambda: a_round_completes(everyone), 40)
    assert await gateway.states() == ["eligible"] * 3


async def test_curl_over_socks5_gives_options_and_the_password(world):
    upstreams, site = await world.upstreams(3), await world.site()
    gateway = await world.gateway(
        [upstreams[0], *((u, {"pool": "dc"}) for u in upstreams[1:])], password="pw"
    )

    async def curl(password):
        proxy = gateway.proxy.replace("http://", f"socks5h://session-a,pool-dc:{password}@")
        return await world.run(require("curl"), "-fsS", "-x", proxy, site.url())

    [exit] = {json.loads((await curl("pw"))[1])["ip"] for _ in range(4)}
    assert exit in {upstream.exit for upstream in upstreams[1:]}
    assert "rejected" in (await curl("wrong"))[2]
