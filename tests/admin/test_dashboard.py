"""The dashboard, in Chromium."""

import re

import pytest
from playwright.async_api import async_playwright, expect

from gateway.demo.fleet import Mode
from tests.admin.outcomes import with_broken_upstream
from tests.kit import CHROMIUM_FLAGS, free_port, require
from tests.store.steps import learn_pace

HOSTILE = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=20_000)


@pytest.fixture
async def page(world):
    """A script error, or anything that the page's policy refuses, fails the test."""
    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=require("chromium"), args=CHROMIUM_FLAGS)
        page = await browser.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda note: "Content Security Policy" in note.text and faults.append(note.text))
        yield page
        await browser.close()
    assert not faults


async def press(scope, name):
    await scope.get_by_role("button", name=name, exact=True).click()


async def test_from_an_empty_pool_to_an_upstream_and_back(world, page):
    gateway, upstream = await world.gateway(), await world.upstream(login=("alice", "s3cret"))
    rows, detail = page.locator("#rows"), page.locator("#detail")
    await page.goto(gateway.admin)
    await expect(rows).to_contain_text("No upstreams yet")
    await press(page, "Check now")
    await expect(page.locator("#toast")).to_contain_text("set health.url")

    await press(page, "Import")
    for text, said in (
        ("hello", "no usable"),
        ("127.0.0.1:0\n" + upstream.url, "Line 1"),
        (upstream.url, "1 unchanged"),
    ):
        await page.fill("textarea", text)
        await press(page, "Add to the pool")
        await expect(page.locator("#import-result")).to_contain_text(said)
    await expect(page.locator("textarea")).to_have_value("")
    await press(page, "Close")

    await press(rows, "Disable")
    await expect(rows).to_contain_text("operator")
    assert await gateway.states() == ["disabled"]
    await rows.get_by_role("link").click()
    await press(detail, "Enable")
    await expect(detail.locator("tbody tr")).to_contain_text(["disabled → eligible", "eligible → disabled"])
    assert "s3cret" not in await page.content()
    page.once("dialog", lambda question: question.accept())
    await press(detail, "Delete")
    await expect(detail).to_contain_text("Not found")
    assert await gateway.upstreams() == []


async def test_traffic_shows_in_every_view_and_outside_text_stays_text(world, page):
    bad = await world.replying(f"HTTP/1.1 407 {HOSTILE}\r\nContent-Length: 0\r\n\r\n".encode())
    site, pools = await world.site(), {"default": {"price_per_gb": 1e7, "daily_limit_gb": 1}}
    gateway = await world.gateway([bad, await world.upstream()], strategy="round_robin", pools=pools)
    await page.goto(gateway.admin)
    await gateway.get(site.url(tls=True))
    id = next(reversed(gateway.engine.stats.recent)).id
    await gateway.get(site.url("/status/429", host="other.test"))
    await gateway.api("/leases", "POST", json={"holder": HOSTILE})

    await expect(page.locator("#by-kind")).to_contain_text("proxy_auth")
    await expect(page.locator("#by-site")).to_contain_text("other.test")
    await expect(page.locator("#spending")).to_contain_text("of 1 GB, cost")
    await expect(page.locator("#charts .good .line")).to_have_attribute("d", re.compile("^M"))
    shown = {
        "Sites": "site.test",
        "Leases": HOSTILE,
        "Blocks": "other.test",
        "History": "proxy_auth",
        "Requests": id,
    }
    for tab, text in shown.items():
        await press(page, tab)
        await expect(page.locator("#rows")).to_contain_text(text)
        assert not await page.locator("main img, main b").count()
    for asked, text in (id, "407 Proxy Authentication Required"), ("<b>bold", "unknown request '<b>bold'"):
        await page.get_by_label("Request id").fill(asked)
        await page.keyboard.press("Enter")
        await expect(page.locator("#detail")).to_contain_text(text)
        assert not await page.locator("#detail img, #detail b").count()
        await press(page, "Close")
        await expect(page).not_to_have_url(re.compile("#"))


async def test_a_learned_pace_is_shown(world, page):
    gateway = await world.gateway([await world.upstream()])
    pace = await learn_pace(gateway, await world.site())
    await page.goto(gateway.admin)
    await press(page, "Sites")
    await expect(page.locator("#rows")).to_contain_text(f"every {1000 * pace:,.0f} ms")


async def test_a_large_pool_is_paged_and_updates_keep_focus_selection_and_scroll(world, page):
    gateway = await world.gateway(["127.3.0.1:20001-30000"], budget={"attempts": 10_000})  # None is screened.
    ids, rows = list(gateway.pool.upstreams), page.locator("#rows tbody tr")
    await page.goto(gateway.admin)
    await press(page, "Next")
    await expect(page.locator("#range")).to_have_text("51\N{EN DASH}100 of 10,000")
    await rows.nth(31).get_by_role("link").evaluate("link => getSelection().selectAllChildren(link)")
    await rows.nth(30).get_by_role("button").focus()
    place = "[getSelection().toString(), document.activeElement.closest('tr').dataset.key, rows.scrollTop]"
    before = await page.evaluate(place)
    assert all(before)
    for id in ids[80:82]:
        await gateway.api(f"/upstreams/{id}/disable", "POST")
    await expect(rows.nth(31)).to_contain_text("disabled")
    assert await page.evaluate(place) == before

    await page.get_by_label("State").select_option("disabled")
    await expect(rows).to_have_count(2)
    await page.get_by_label("Search upstreams").fill(":20082")
    await expect(rows).to_have_count(1)
    await page.get_by_label("Search upstreams").fill("nowhere")
    await expect(page.locator("#rows")).to_have_text("Nothing matches.")


async def test_behind_a_token_on_a_narrow_window_and_through_a_restart(world, page):
    upstream, site = await world.upstream(), await world.site()
    gone = {"list_url": (await world.upstream(Mode.DOWN)).url}
    gateway = await world.gateway([upstream, gone], admin_token="t\xf6ken", admin_listen=free_port())
    await gateway.get(site.url(), user="session-cart")
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(gateway.admin)
    for token, place, said in ("wrong", "#unlock", "was refused"), ("t\xf6ken", "#link", "Live"):
        await page.get_by_label("Admin token").fill(token)
        await press(page, "Unlock")
        await expect(page.locator(place)).to_contain_text(said)
    await page.reload()
    await expect(page.locator("#problems")).to_contain_text("cannot connect")
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    await press(page, "Sessions")
    await expect(page.locator("#rows")).to_contain_text("cart")

    await gateway.stop()
    await expect(page.locator("#offline")).to_contain_text("did not answer")
    await world.gateway(config=gateway.config)
    await expect(page.locator("#link")).to_have_text("Live")
    await expect(page.locator("#offline")).to_be_hidden()


async def test_broken_answers_lower_success_and_their_upstream_is_marked(world, page):
    gateway, _ = await with_broken_upstream(world)
    bad, *_ = await gateway.upstreams()
    await page.goto(gateway.admin)
    await expect(page.locator("#tiles")).to_contain_text(re.compile(r"Success\d\d(\.\d+)?%.*\d broken"))
    await page.locator("#rows tr", has_text="distrusted").get_by_role("link").click()
    await expect(page.locator("#detail dl")).to_contain_text(bad["distrusted"])
    await press(page, "Close")
    await press(page, "Requests")
    await expect(page.locator("#rows")).to_contain_text("502 broken")
