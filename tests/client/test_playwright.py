"""The Playwright helper, with real Chromium."""

import asyncio
import time

import pytest
from aiohttp import web
from playwright.sync_api import sync_playwright

from gateway.client import Gateway
from gateway.client.playwright import AsyncSession, Session
from tests.kit import until
from tests.proxy.decrypted import intercepting
from tests.real.browsers import address_seen, chromium, launch_options


def settings_for(gateway, **changes):
    return Gateway(
        gateway.proxy, **{"session_url": gateway.session_proxy, "admin_url": gateway.admin} | changes
    )


class Shop:
    """Ties each login to the address that made it, and refuses the addresses in `blocked`."""

    def __init__(self):
        self.blocked = set()

    async def __call__(self, request):
        if request.remote in self.blocked:
            return web.Response(status=429, text="<h1>Slow down</h1>", content_type="text/html")
        response = web.json_response({"ip": request.remote})
        response.force_close()  # Each page then needs a new tunnel.
        if request.path == "/login":
            response.set_cookie("login", request.remote)
        elif request.path.startswith("/account") and request.cookies.get("login") != request.remote:
            response.set_status(401)
        return response


class Challenger:
    """Challenges every request that lacks its cookie. The script earns one once `ready` is set."""

    SCRIPT = """<h1>Checking</h1><img src="/logo.png"><script>
    fetch("/verify").then(() => { document.cookie = "passed=1"; location.reload(); })</script>"""

    def __init__(self, status=403, headers=None, banned=()):
        self.refusal = {"status": status, "headers": headers or {"cf-mitigated": "challenge"}}
        self.banned, self.ready = banned, asyncio.Event()

    async def __call__(self, request):
        if request.path == "/verify":
            await self.ready.wait()
        elif "passed" not in request.cookies or request.remote in self.banned:
            return web.Response(**self.refusal, text=self.SCRIPT, content_type="text/html")
        return None


@pytest.fixture
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture
async def site(world):
    return await world.site()


@pytest.fixture
async def gateway(world):
    return await world.gateway(await world.upstreams(3))


async def page_of(session, browser):
    return await (await session.new_context(browser)).new_page()


async def fetch_from(page, url):
    await page.evaluate("url => fetch(url, {mode: 'no-cors'}).then(() => {}, () => {})", url)


async def test_ten_contexts_keep_ten_addresses_and_only_a_blocked_one_moves(world, browser, site):
    gateway = await world.gateway(await world.upstreams(12))
    shop = site.handler = Shop()
    sessions = [AsyncSession(settings_for(gateway)) for _ in range(10)]
    pages = [await page_of(session, browser) for session in sessions]

    async def addresses(path):
        return await asyncio.gather(*(address_seen(page, site.url(path, tls=True)) for page in pages))

    before = await addresses("/login")
    assert len(set(before)) == 10
    for number in range(5):
        assert await addresses(f"/account/{number}") == before

    shop.blocked.add(before[0])
    assert (await pages[0].goto(site.url("/account", tls=True))).status == 429
    await sessions[0].reported()
    after = await addresses("/")
    assert after[0] not in before
    assert after[1:] == before[1:]
    assert [session.blocks for session in sessions] == [1] + [0] * 9


@pytest.mark.parametrize(("options", "moves"), [("", True), ("strict@", False)])
async def test_a_429_that_the_gateway_has_paced_bans_no_address(world, browser, site, options, moves):
    gateway = await intercepting(world, await world.upstreams(3))
    url = gateway.proxy.replace("//", f"//{options}")
    session = AsyncSession(Gateway(url, session_url=gateway.session_proxy, admin_url=gateway.admin))
    page = await (await session.new_context(browser, ignore_https_errors=True)).new_page()
    before = await address_seen(page, site.url(tls=True))
    await fetch_from(page, site.url("/status/429", tls=True))
    await until(lambda: session.blocks)
    await session.reported()
    assert (await gateway.api("/blocks")).json["total"] == 0
    assert (await address_seen(page, site.url(tls=True)) != before) == moves


async def test_third_party_blocks_move_nothing(browser, site, gateway):
    session = AsyncSession(settings_for(gateway))
    page = await page_of(session, browser)
    before = await address_seen(page, site.url(tls=True))
    for tls in (True, False):
        await page.goto(site.url(tls=tls))
        foreign = site.url("/status/429", "other.test", tls)
        for tag in ("img", "iframe"):
            async with page.expect_response(foreign):
                await page.set_content(f'<{tag} src="{foreign}">')
    await session.reported()
    assert session.blocks == 0
    assert await address_seen(page, site.url(tls=True)) == before


async def test_a_burst_of_the_sites_own_blocks_is_reported_once(browser, site, gateway):
    session = AsyncSession(settings_for(gateway), block_statuses=[403])
    page = await page_of(session, browser)
    before = await address_seen(page, site.url(host="www.site.test", tls=True))
    everyone = asyncio.Barrier(4)

    async def refuse_together(request):
        if request.path.startswith("/api") and request.remote == before:
            await everyone.wait()
            return web.Response(status=403, headers={"Access-Control-Allow-Origin": "*"})
        return None

    site.handler = refuse_together
    await asyncio.gather(*(fetch_from(page, site.url(f"/api/{n}", "api.site.test", True)) for n in range(4)))
    await until(lambda: session.blocks)
    await session.reported()
    assert session.blocks == (await gateway.api("/blocks")).json["total"] == 1
    assert await address_seen(page, site.url(host="api.site.test", tls=True)) != before


async def test_block_in_a_popup_is_reported(browser, site, gateway):
    session = AsyncSession(settings_for(gateway))
    page = await page_of(session, browser)
    await page.goto(site.url(tls=True))
    await page.evaluate("url => { window.open(url) }", site.url("/status/429", tls=True))
    await until(lambda: session.blocks)
    await session.reported()
    assert (await gateway.api("/blocks")).json["total"] == 1


async def test_browsing_goes_on_when_the_admin_api_is_down(world, browser, site, gateway, caplog):
    session = AsyncSession(settings_for(gateway, admin_url=f"127.0.0.1:{await world.replying()}"))
    page = await page_of(session, browser)
    before = await address_seen(page, site.url(tls=True))
    await session.report(page.url)
    assert "could not be reported" in caplog.text
    assert await address_seen(page, site.url(tls=True)) == before


async def test_sync_session_moves_on_a_block_and_on_a_report(world, site, monkeypatch):
    gateway = await world.gateway(await world.upstreams(3), password="p@ss:é", admin_token="token")
    monkeypatch.setenv("ROTAGATE_PASSWORD", "p@ss:é")
    shop, options, url = Shop(), launch_options(), site.url(tls=True)
    site.handler = shop

    def browse():
        with sync_playwright() as playwright, playwright.chromium.launch(**options) as browser:
            session = Session(settings_for(gateway, token="token"))
            page = session.new_context(browser).new_page()
            first = page.goto(url).json()["ip"]
            shop.blocked.add(first)
            assert page.goto(url).status == 429
            assert page.inner_text("h1") == "Slow down"
            second = page.goto(url).json()["ip"]
            session.report(url)
            return {first, second, page.goto(url).json()["ip"]}, session.blocks

    addresses, blocks = await asyncio.to_thread(browse)
    assert (len(addresses), blocks) == (3, 2)


async def test_the_gateways_block_statuses_are_followed(world, browser, site):
    gateway = await world.gateway(await world.upstreams(3), sites={"site.test": {"block_statuses": [403]}})
    session = AsyncSession(settings_for(gateway))
    page = await page_of(session, browser)
    for host, blocks in (("other.test", 0), ("www.site.test", 1)):
        await page.goto(site.url(host=host, tls=True))
        await fetch_from(page, site.url("/status/403", host, tls=True))
        await session.reported()
        assert session.blocks == blocks


async def test_the_browser_is_given_nothing_that_the_gateway_accepts(world, site):
    gateway = await world.gateway(await world.upstreams(1), password="hunter2")
    proxy = Session(Gateway(gateway.proxy.replace("//", "//user:hunter2@"))).proxy
    assert "hunter2" not in str(proxy)
    assert (await gateway.get(site.url(), user=proxy["username"], password=proxy["password"])).status == 407


@pytest.mark.parametrize(
    ("tls", "status", "headers"),
    [
        (True, 403, {"cf-mitigated": "challenge"}),
        (True, 429, {"x-vercel-mitigated": "challenge"}),
        (True, 202, {"x-amzn-waf-action": "challenge"}),
        (True, 403, {"x-dd-b": "1"}),
        (False, 403, {"cf-mitigated": "challenge"}),
    ],
)
async def test_a_challenge_that_is_passed_moves_nothing(browser, site, gateway, tls, status, headers):
    challenger = site.handler = Challenger(status, headers)
    session = AsyncSession(settings_for(gateway), block_statuses=[403])
    page = await page_of(session, browser)
    assert (await page.goto(site.url(tls=tls))).status == status
    await session.reported()
    challenger.ready.set()
    assert await session.wait_for_challenge(page)
    assert '"ip"' in await page.content()
    assert (session.blocks, len({address for address, _ in site.hits})) == (0, 1)
    if tls:  # The gateway reads plain responses for itself.
        assert (await gateway.api("/blocks")).json["total"] == 0


@pytest.mark.parametrize("comes_again", [False, True])
async def test_a_challenge_that_fails_is_reported_once(browser, site, gateway, comes_again):
    session = AsyncSession(settings_for(gateway), challenge_timeout=1)
    page = await page_of(session, browser)
    before = await address_seen(page, site.url(tls=True))
    challenger = site.handler = Challenger(banned={before})
    await page.goto(site.url(tls=True))
    if comes_again:
        challenger.ready.set()
    assert not await session.wait_for_challenge(page)
    assert session.blocks == (await gateway.api("/blocks")).json["total"] == 1
    site.handler = None
    assert await address_seen(await page.context.new_page(), site.url(tls=True)) != before


async def test_a_challenge_that_is_left_is_not_reported(browser, site, gateway):
    site.handler = Challenger()
    session = AsyncSession(settings_for(gateway), challenge_timeout=2)
    page = await page_of(session, browser)
    await page.goto(site.url(tls=True))
    await page.goto("about:blank")
    await asyncio.sleep(2.5)
    assert session.blocks == 0


async def test_sync_session_judges_challenges_though_the_program_was_busy(site, gateway):
    challenger, options = Challenger(), launch_options()
    site.handler, loop = challenger, asyncio.get_running_loop()

    def browse():
        with sync_playwright() as playwright, playwright.chromium.launch(**options) as browser:
            session = Session(settings_for(gateway), challenge_timeout=2)
            page = session.new_context(browser).new_page()
            page.goto(site.url(host="other.test", tls=True))
            failed = session.wait_for_challenge(page)
            page.goto(site.url(tls=True))
            loop.call_soon_threadsafe(challenger.ready.set)
            time.sleep(4)
            passed = session.wait_for_challenge(page)
            page.goto(site.url(host="www.site.test", tls=True))  # This one is under way at the end.
            return failed, passed, session.blocks

    assert await asyncio.to_thread(browse) == (False, True, 1)
