"""Runs every recipe in docs/recipes.md, changing only its addresses and how Chromium is started."""

import json
import re
import socket
import sys
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from random import SystemRandom

import pytest
from aiohttp import web
from filelock import FileLock
from platformdirs import user_cache_path

from benchmarks.crawl_spider import SETTINGS
from tests.kit import require
from tests.real.browsers import launch_options
from tests.real.proxies import Microsocks

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
RECIPES = {
    section.partition("\n")[0]: dict(blocks)
    for section in re.split(r"^##+ ", PAGE, flags=re.MULTILINE)
    if (blocks := re.findall(r"^```(\w+)\n(.*?)^```", section, re.MULTILINE | re.DOTALL))
}
SOCKS = "A browser over SOCKS5 with a password"
# How many addresses a recipe's three pages come from, and whether it gets past a block.
PROMISES = {
    "curl and proxy variables": (3, False),
    "requests": (3, False),
    "httpx": (1, False),
    "Leases and reports": (1, False),
    "Scrapy": (3, True),
    "Playwright in Python": (3, True),
    "With asyncio": (3, True),
    "Playwright in Node": (3, True),
}


def three_ports():
    """The first of three free ones in a row, below those that the system hands out."""
    for first in SystemRandom().sample(range(15000, 30000), 50):
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + 3):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    pytest.fail("no three ports in a row are free")


async def install_playwright_for_node(world):
    """playwright-core is the same library without the download of browsers."""
    release = ".".join(version("playwright").split(".")[:2])
    cache = user_cache_path("rotagate-tests", ensure_exists=True) / f"playwright-{release}"
    with FileLock(f"{cache}.lock"):
        if not (cache / "package.json").exists():
            package = f"playwright@npm:playwright-core@{release}"
            flags = "--no-audit", "--no-fund", "--no-package-lock", "--ignore-scripts"
            code, _, errors = await world.run(require("npm"), "install", "--prefix", cache, *flags, package)
            assert code == 0, errors
    (world.folder / "node_modules").symlink_to(cache / "node_modules")


async def command_for(world, title, language):
    if language == "sh":
        require("curl")
        return ["sh", "-e"]
    if language == "js":
        node = require("node")
        await install_playwright_for_node(world)
        return [node]
    if title == "Scrapy":
        return [sys.executable, "-m", "scrapy", "runspider", *(f"-s{k}={v}" for k, v in SETTINGS.items())]
    return [sys.executable]


async def run(world, title, gateway, site):
    """Returns the addresses in the pages that the recipe printed."""
    [(language, code)] = [block for block in RECIPES[title].items() if block[0] != "text"]
    ports = dict(zip(("8899", "8900", "8901"), map(str, gateway.ports), strict=True))
    code = re.sub(r"\b(8899|8900|8901)\b", lambda port: ports[port[0]], code)
    code = code.replace("https://example.com/", site.url(host="127.0.0.1", tls=True))
    if ".launch()" in code:
        options = json.dumps(launch_options())
        options = options.replace("executable_path", "executablePath") if language == "js" else f"**{options}"
        code = code.replace(".launch()", f".launch({options})")
    script = world.folder / f"recipe.{ {'python': 'py', 'js': 'mjs', 'sh': 'sh'}[language] }"
    script.write_text(code)
    trust = dict.fromkeys(("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"), str(world.ca_file))
    status, output, errors = await world.run(*await command_for(world, title, language), script, env=trust)
    assert status == 0, errors
    return re.findall(r'"ip": "([\d.]+)"', output)


def test_no_recipe_is_left_out():
    assert set(RECIPES) == {*PROMISES, SOCKS}
    assert sum(map(len, RECIPES.values())) == PAGE.count("```") / 2


@pytest.mark.parametrize("title", PROMISES)
async def test_recipe(world, title):
    (distinct, meets_block), upstreams, site = PROMISES[title], await world.upstreams(4), await world.site()
    gateway = await world.gateway(upstreams, listen=f"127.0.0.1:{three_ports()}", strategy="round_robin")

    async def refuse_the_first(request):
        return web.Response(status=429, text="slow down") if request.remote == site.hits[0][0] else None

    site.handler = refuse_the_first if meets_block else None
    addresses = await run(world, title, gateway, site)
    assert (len(addresses), len(set(addresses))) == (3, distinct)
    assert set(addresses) <= {upstream.exit for upstream in upstreams}
    status = (await gateway.api("/status")).json
    assert (status["blocks"], status["leases"]) == (meets_block, 0)


async def test_browser_over_socks5_with_a_password(world):
    proxy = await Microsocks.started(world)
    line = RECIPES[SOCKS]["text"].strip().replace("192.0.2.1:1080", f"127.0.0.1:{proxy.port}")
    assert line == proxy.url()
    assert await run(world, SOCKS, await world.gateway([line]), await world.site()) == [proxy.exit]
