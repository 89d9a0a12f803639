"""Debian's Chromium under Playwright, kept on loopback."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.kit import CHROMIUM_FLAGS, require


def launch_options(trust=("--ignore-certificate-errors",)):
    """It can resolve no name by itself, so a page on site.test loads through the gateway or not at all."""
    resolver = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = [*CHROMIUM_FLAGS, resolver, *trust]
    return {"executable_path": require("chromium"), "args": flags}


@asynccontextmanager
async def chromium(**changes):
    options = launch_options(**changes)
    async with async_playwright() as playwright, await playwright.chromium.launch(**options) as browser:
        yield browser


async def address_seen(page, url):
    response = await page.goto(url)
    assert response.status == 200
    return (await response.json())["ip"]
