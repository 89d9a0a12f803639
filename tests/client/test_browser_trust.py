"""Real Chromium under the Playwright helper accepts the gateway's certificates, and no other bad one."""

import asyncio
import ssl

import pytest
import trustme
from playwright.async_api import Error

from gateway.client import Gateway, RotagateError
from gateway.client.playwright import AsyncSession, chromium_args
from tests.kit import OK, free_port
from tests.proxy.decrypted import intercepting
from tests.real.browsers import chromium


def settings_for(gateway):
    return Gateway(gateway.proxy, session_url=gateway.session_proxy, admin_url=gateway.admin)


async def args_for(gateway):
    return await asyncio.to_thread(chromium_args, settings_for(gateway))


@pytest.mark.parametrize("adds_our_ca", [False, True])
async def test_an_opened_site_loads_and_an_excluded_one_is_still_verified(world, adds_our_ca):
    site, excluded = await world.site(), {"other.test": {"intercept": False}}
    gateway = await intercepting(world, await world.upstreams(2), sites=excluded)
    forged, chain = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), world.folder / "forged.pem"
    trustme.CA().issue_cert("other.test").private_key_and_cert_chain_pem.write_to_path(chain)
    if adds_our_ca:
        chain.write_text(chain.read_text() + gateway.gateway.certificates.pem)
    forged.load_cert_chain(chain)

    async def impostor(reader, writer):
        await writer.start_tls(forged)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK)

    async with chromium(trust=await args_for(gateway)) as browser:
        page = await (await AsyncSession(settings_for(gateway)).new_context(browser)).new_page()
        response = await page.goto(site.url(tls=True))
        assert (response.status, "rotagate-request" in response.headers) == (200, True)
        with pytest.raises(Error, match="ERR_CERT_AUTHORITY_INVALID"):
            await page.goto(f"https://other.test:{await world.script(impostor)}/")


async def test_the_arguments_last_as_long_as_the_ca(world):
    first, other = await intercepting(world, []), await intercepting(world, [], state="other/state.db")
    args = await args_for(first)
    await first.stop()
    assert await args_for(await world.gateway(config=first.config)) == args != await args_for(other)


async def test_a_gateway_that_opens_nothing_needs_none_and_one_that_is_down_raises(world):
    assert await args_for(await world.gateway()) == []
    with pytest.raises(RotagateError):
        chromium_args(Gateway(admin_url=f"http://127.0.0.1:{free_port()}"))


async def test_a_websocket_is_opened_too_though_its_hello_is_another(world):
    site, gateway = await world.site(), await intercepting(world, await world.upstreams(2))
    echo = """url => new Promise((done, fail) => {
        const socket = new WebSocket(url);
        Object.assign(socket, {onopen: () => socket.send("hi"), onmessage: m => done(m.data), onerror: fail});
    })"""
    async with chromium(trust=await args_for(gateway)) as browser:
        page = await (await AsyncSession(settings_for(gateway)).new_context(browser)).new_page()
        await page.goto(site.url(tls=True))
        assert await page.evaluate(echo, site.url("/ws", tls=True).replace("https", "wss")) == "hi"


async def test_a_contexts_own_requests_trust_the_ca_that_node_is_given(world, monkeypatch):
    site, gateway = await world.site(), await intercepting(world, await world.upstreams(2))
    (world.folder / "ours.pem").write_text(gateway.gateway.certificates.pem)
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(world.folder / "ours.pem"))
    async with chromium(trust=await args_for(gateway)) as browser:
        context = await AsyncSession(settings_for(gateway)).new_context(browser)
        assert (await context.request.get(site.url(tls=True))).status == 200
