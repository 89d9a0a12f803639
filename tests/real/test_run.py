"""Unchanged clients under `rotagate run`. One that needs a line gets the line that docs/run.md names."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from benchmarks.crawl_spider import SETTINGS
from tests.kit import require

MANUAL = (Path(__file__).parents[2] / "docs" / "run.md").read_text()


def named_for(client):
    """The pieces of code in the client's row of the manual."""
    return re.findall("`(.+?)`", MANUAL.partition(f"\n| {client} |")[2].partition("\n")[0])


# Each fetches its arguments in order, and fails if one fails.
PYTHON = {
    "requests": """
import requests
with requests.Session() as client:
    for url in urls: client.get(url).raise_for_status()""",
    "httpx": """
import httpx
with httpx.Client() as client:
    for url in urls: client.get(url).raise_for_status()""",
    "curl_cffi": """
import curl_cffi
with curl_cffi.Session(impersonate="chrome") as client:
    for url in urls: client.get(url).raise_for_status()""",
    "urllib": """
import urllib.request
for url in urls: urllib.request.urlopen(url).read()""",
    "aiohttp": f"""
import aiohttp, asyncio
async def main():
    async with {named_for("aiohttp")[0]} as client:
        for url in urls: await (await client.get(url, raise_for_status=True)).read()
asyncio.run(main())""",
    "Scrapy": f"""
import scrapy, scrapy.crawler
class Chain(scrapy.Spider):
    name, start_urls = "chain", [urls.pop(0)]
    def parse(self, response):
        if urls: yield scrapy.Request(urls.pop(0))
process = scrapy.crawler.CrawlerProcess({SETTINGS})
process.crawl(Chain)
process.start()
sys.exit(len(urls))""",
}
NODE = {
    "Node fetch": """
for (const url of process.argv.slice(1)) {
  await (await fetch(url)).json();
  await new Promise(setImmediate);  // Only then is the connection free again.
}""",
    "Node https": """
import http from "node:http"; import https from "node:https"; import { json } from "node:stream/consumers";
for (const url of process.argv.slice(1))
  await json(await new Promise(resolve => (url.startsWith("https") ? https : http).get(url, resolve)));""",
}


def command_for(client):
    if client == "curl":
        return [require("curl"), "-fsS"]
    if client in PYTHON:
        return [sys.executable, "-c", f"import sys; urls = sys.argv[1:]{PYTHON[client]}"]
    return [require("node"), "--input-type=module", "--eval", NODE[client]]


def exits_for(site, prefix):
    return [address for address, path in site.hits if path.startswith(prefix)]


@pytest.mark.parametrize("client", ["curl", *PYTHON, *NODE])
async def test_client_rotates_and_only_loopback_goes_direct(world, client):
    """The tunnel to other.test shows that the client keeps its connection, and still has its old roots."""
    upstreams, site = await world.upstreams(3), await world.site()
    config = world.write_config(
        upstreams,
        strategy="round_robin",
        standby=False,
        password="p@ss/word",
        sites={"other.test": {"intercept": False}},
    )
    urls = [
        *(site.url(f"/opened/{n}", tls=True) for n in range(3)),
        *(site.url(f"/tunnel/{n}", host="other.test", tls=True) for n in range(3)),
        *(site.url(f"/plain/{n}") for n in range(3)),
        *(site.url("/local", host, tls) for host in ("127.0.0.1", "localhost") for tls in (False, True)),
    ]
    code, _, errors = await world.cli("run", "-c", config, "--", *command_for(client), *urls)
    assert code == 0, errors
    everyone = sorted(upstream.exit for upstream in upstreams)
    assert sorted(exits_for(site, "/opened")) == sorted(exits_for(site, "/plain")) == everyone
    assert len(set(exits_for(site, "/tunnel")) & set(everyone)) == (3 if client == "urllib" else 1)
    assert exits_for(site, "/local") == ["127.0.0.1"] * 4


@pytest.mark.parametrize("client", ["curl", "requests", "curl_cffi"])
async def test_client_that_reads_ranges_reaches_any_loopback_address_directly(world, client):
    upstream = await world.upstream()
    port = await world.script(answer_once, host="127.0.0.2")
    command = *command_for(client), f"http://127.0.0.2:{port}/"
    code, _, errors = await world.cli("run", "-c", world.write_config([upstream]), "--", *command)
    assert (code, upstream.asked) == (0, []), errors


async def answer_once(reader, writer):
    await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.0 200 OK\r\n\r\n")


@pytest.mark.parametrize(("options", "exits"), [([], 3), (["--session", "me"], 1)])
async def test_git_clones_through_every_exit_or_through_its_sessions(world, options, exits):
    upstreams, site, git = await world.upstreams(3), await world.site(), require("git")
    author = "-c", "user.name=a", "-c", "user.email=a@site.test"
    (world.folder / "origin").mkdir()
    for step in ["init"], [*author, "commit", "--allow-empty", "-m", "First"], ["update-server-info"]:
        subprocess.run([git, *step], cwd=world.folder / "origin", check=True)

    async def files(request):
        return web.FileResponse(world.folder / "origin" / ".git" / request.path[1:])

    site.handler = files
    config = world.write_config(upstreams, strategy="round_robin", standby=False)
    code, _, errors = await world.cli(
        "run", "-c", config, *options, "--", git, "clone", site.url(tls=True), "copy"
    )
    assert code == 0, errors
    seen = set(exits_for(site, "/"))
    assert len(seen) == exits
    assert seen <= {upstream.exit for upstream in upstreams}


async def test_a_websocket_goes_through_the_gateway(world):
    upstream, site = await world.upstream(), await world.site()
    script = f"""
import aiohttp, asyncio, sys
async def main():
    async with {named_for("aiohttp")[0]} as client:
        for url in sys.argv[1:]:
            async with client.ws_connect(url) as socket:
                await socket.send_str("ping")
                print(await socket.receive_str())
asyncio.run(main())"""
    urls = [site.url("/ws", tls=tls).replace("http", "ws") for tls in (False, True)]
    config = world.write_config([upstream])
    _, output, errors = await world.cli("run", "-c", config, "--", sys.executable, "-c", script, *urls)
    assert (output, exits_for(site, "/ws")) == ("ping\nping\n", [upstream.exit] * 2), errors


async def test_a_client_that_rejects_our_certificate_is_told_of_once(world):
    site, config = await world.site(), world.write_config([await world.upstream()])
    curl = require("curl"), "-s", "--cacert", world.ca_file, site.url("/[1-5]", tls=True)
    code, _, errors = await world.cli("run", "-c", config, "--", *curl)
    assert (code, errors.count("rotagate: a client rejected our certificate"), site.hits) == (60, 1, []), (
        errors
    )
