"""What is opened and what is not, and what both ends of an opened connection see."""

import asyncio
import gc
import logging
import re
import socket
import ssl
from datetime import datetime

import aiohttp
import pytest
import trustme
from aiohttp import web

from gateway.demo.fleet import Mode
from gateway.upstream.link import Link
from tests.kit import OK, authority, client_hello, client_tls, require, server_tls, until
from tests.proxy.decrypted import Scraper, ask, intercepting, secured


def serving(certificate):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(context)
    return context


async def tls_script(world, handler, context=None):
    async def serve(reader, writer):
        await writer.start_tls(context or server_tls())
        await handler(reader, writer)

    return await world.script(serve)


async def test_each_request_on_a_kept_connection_gets_its_own_pick_and_a_kept_connection(world):
    upstreams, site = await world.upstreams(4), await world.site()
    gateway = await intercepting(world, upstreams, strategy="round_robin")
    exits = await Scraper(world, gateway).exits(site.url(tls=True), 20)
    assert sorted(exits) == sorted(upstream.exit for upstream in upstreams for _ in range(5))
    assert [len(upstream.asked) for upstream in upstreams] == [1, 1, 1, 1]
    assert (await gateway.api("/status")).json["requests"]["served"] == 20


async def test_a_request_arrives_as_it_was_sent(world):
    heard = []

    async def target(reader, writer):
        heard.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(OK)

    port, gateway = await tls_script(world, target), await intercepting(world, await world.upstreams(2))
    head = "GET /a%2fb?q=%41 HTTP/1.1\r\nzZ: 1\r\nHost: site.test\r\naa:  b"
    await ask(await secured(gateway, port), head + "\r\nProxy-Authorization: Basic eDp5")
    assert heard == [head.replace(":  ", ": ").encode() + b"\r\n\r\n"]


async def test_a_socks_client_that_names_an_address_is_opened_under_its_server_name(world):
    site = await world.site()
    gateway = await intercepting(
        world, await world.upstreams(2), intercept=False, sites={"site.test": {"intercept": True}}
    )
    reader, writer = await gateway.open(b"\5\1\0\5\1\0\1\x7f\0\0\1" + site.tls_port.to_bytes(2))
    await reader.readexactly(12)
    await writer.start_tls(gateway.trust, server_hostname="site.test")
    answer = await ask((reader, writer), "GET / HTTP/1.1\r\nHost: site.test")
    id = answer.partition(b"Rotagate-Request: ")[2].split()[0].decode()
    assert (await gateway.api(f"/requests/{id}")).json["site"] == "site.test"


async def test_a_hello_that_comes_late_is_opened(world):
    upstreams, site = await world.upstreams(2), await world.site()
    gateway = await intercepting(world, upstreams)
    reader, writer = await gateway.tunnel(site.tls_port)
    await until(lambda: any(upstream.asked for upstream in upstreams))
    await writer.start_tls(gateway.trust, server_hostname="site.test")
    assert (await ask((reader, writer), "GET / HTTP/1.1\r\nHost: site.test")).startswith(b"HTTP/1.1 200")


async def test_a_hello_that_comes_with_the_connect_is_opened(world):
    upstreams = await world.upstreams(2)
    gateway = await intercepting(world, upstreams)
    reader, _ = await gateway.open(b"CONNECT site.test:443 HTTP/1.1\r\nHost: x\r\n\r\n" + client_hello())
    await reader.readuntil(b"\r\n\r\n")
    assert await reader.readexactly(1) == b"\x16"
    assert not any(upstream.asked for upstream in upstreams)


@pytest.mark.parametrize("host", ["site.test", "127.0.0.1"])
async def test_a_site_that_is_excluded_shows_its_own_certificate(world, host):
    site = await world.site()
    gateway = await intercepting(world, await world.upstreams(2), sites={"site.test": {"intercept": False}})
    reader, writer = await gateway.tunnel(site.tls_port, host)
    await writer.start_tls(client_tls(), server_hostname="site.test")
    assert b"Rotagate" not in await ask((reader, writer), "GET / HTTP/1.1\r\nHost: site.test")


async def test_tls_for_another_protocol_passes_through(world):
    site, gateway = await world.site(), await intercepting(world, await world.upstreams(2))
    context = ssl.create_default_context(cadata=authority().cert_pem.bytes().decode())
    context.set_alpn_protocols(["imap"])
    _, writer = await gateway.tunnel(site.tls_port)
    await writer.start_tls(context, server_hostname="site.test")
    assert writer.get_extra_info("peercert")["subjectAltName"][0] == ("DNS", "localhost")


async def test_tls_that_names_no_protocol_passes_through_on_a_mail_port(world):
    async def mail(upstream, reader, writer):
        await writer.start_tls(server_tls())
        writer.write(b"* OK\r\n")
        await reader.read()

    gateway = await intercepting(world, await world.upstreams(2, carrier=mail))
    reader, writer = await gateway.tunnel(993)
    await writer.start_tls(client_tls(), server_hostname="site.test")
    assert await reader.readline() == b"* OK\r\n"


@pytest.mark.parametrize("greeting", [b"", b"220 ready\n"])
async def test_a_tunnel_that_is_not_tls_passes_through_whoever_speaks_first(world, greeting):
    async def echo(reader, writer):
        writer.write(greeting)
        writer.write(await reader.readline())

    port, gateway = await world.script(echo), await intercepting(world, await world.upstreams(2))
    reader, writer = await gateway.tunnel(port)
    assert await reader.readexactly(len(greeting)) == greeting
    writer.write(b"hello\n")
    assert await reader.read() == b"hello\n"


async def test_a_connect_that_is_never_used_costs_no_upstream_anything(world):
    upstreams = await world.upstreams(2)
    gateway = await intercepting(world, upstreams)
    reader, writer = await gateway.tunnel(443)
    writer.write_eof()
    assert await reader.read() == b""
    assert not any(upstream.asked for upstream in upstreams)


BAD_CERTIFICATES = {
    "has expired": lambda: authority().issue_cert("site.test", not_after=datetime(2020, 1, 1)),
    "mismatch": lambda: authority().issue_cert("other.test"),
    "unable to get local issuer": lambda: trustme.CA().issue_cert("site.test"),
    "self-signed": lambda: self_signed(),
}


def self_signed():
    ca = trustme.CA()
    return trustme.LeafCert(ca.private_key_pem.bytes(), ca.cert_pem.bytes(), [])


@pytest.mark.parametrize("why", BAD_CERTIFICATES)
async def test_a_target_with_a_bad_certificate_gets_no_request_and_costs_nobody(world, why):
    heard = []

    async def target(reader, writer):
        heard.append(await reader.read(1))

    port, site = await tls_script(world, target, serving(BAD_CERTIFICATES[why]())), await world.site()
    gateway = await intercepting(world, await world.upstreams(3))
    scraper = Scraper(world, gateway)
    for _ in range(4):
        await scraper.exits(site.url(tls=True), 3)
        reply = await scraper.get(f"https://site.test:{port}/")
        assert (reply.status, set(reply.failures)) == (502, {"target_tls"})
        assert why in reply.json["error"]
    assert not any(heard)
    assert [(u["state"], u["failures"]) for u in await gateway.upstreams()] == [("eligible", 0)] * 3
    assert (await gateway.api("/blocks")).json["blocks"] == []


async def test_an_upstream_that_forges_certificates_is_charged(world):
    forged = serving(trustme.CA().issue_cert("site.test"))
    forger, site = await world.upstream(Mode.OWN_CERTIFICATE, certificate=forged), await world.site()
    good = await world.upstreams(2)
    gateway = await intercepting(world, [forger, *good], strategy="round_robin")
    assert set(await Scraper(world, gateway).exits(site.url(tls=True), 12)) == {u.exit for u in good}
    view = await gateway.view(forger)
    assert (view["failures"], [block["reason"] for block in view["blocks"]]) == (1, ["target_tls"])


async def test_an_opening_that_is_late_is_hedged_and_the_post_is_sent_once(world):
    slow, quick, site = await world.upstream(round_trip=0.6), await world.upstream(), await world.site()
    gateway = await intercepting(world, [slow, quick], strategy="round_robin")
    reply = await Scraper(world, gateway).request("POST", site.url(tls=True), data=b"x")
    await gateway.quiet()
    assert site.hits == [(quick.exit, "/")]
    attempts = (await gateway.api(f"/requests/{reply.headers['Rotagate-Request']}")).json["attempts"]
    assert [attempt["hedge"] for attempt in attempts] == [False, True]


async def test_a_client_that_rejects_our_certificate_is_told_once_how_to_trust_it(world, caplog):
    upstreams, site = await world.upstreams(2), await world.site()
    gateway = await intercepting(world, upstreams)
    for _ in range(3):
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await gateway.get(site.url(tls=True))
    await gateway.quiet()
    assert caplog.text.count("rotagate ca") == 1
    assert not any(upstream.asked for upstream in upstreams)


@pytest.mark.parametrize(
    ("connect", "name", "host"),
    [
        ("site.test", "other.test", "other.test"),
        ("other.test", "site.test", "other.test"),
        ("other.test", "other.test", "SITE.test.:443"),
        ("127.0.0.1", "127.0.0.1", "www.site.test"),
    ],
)
async def test_no_choice_of_names_dodges_a_sites_rules(world, connect, name, host):
    cheap, dear, site = await world.upstreams(2), await world.upstreams(2), await world.site()
    upstreams = [*cheap, *((upstream, {"pool": "dear"}) for upstream in dear)]
    gateway = await intercepting(world, upstreams, sites={"site.test": {"pool": "dear"}})
    connection = await secured(gateway, site.tls_port, connect, name)
    for _ in range(6):
        await ask(connection, f"GET / HTTP/1.1\r\nHost: {host}")
    assert {address for address, _ in site.hits} == {upstream.exit for upstream in dear}


@pytest.mark.parametrize(
    ("head", "status"),
    [
        ("GET / HTTP/1.1\r\nHost: other.test", b"421"),
        ("GET https://other.test/ HTTP/1.1\r\nHost: site.test", b"400"),
        ("CONNECT other.test:443 HTTP/1.1\r\nHost: site.test", b"400"),
    ],
)
async def test_a_request_for_another_entrys_site_is_refused(world, head, status):
    site = await world.site()
    sites = {"site.test": {"min_interval": 1}, "other.test": {"min_interval": 2}}
    gateway = await intercepting(world, await world.upstreams(2), sites=sites)
    assert (await ask(await secured(gateway, site.tls_port), head)).split()[1] == status
    assert site.hits == []


async def test_a_websocket_works(world):
    site, gateway = await world.site(), await intercepting(world, await world.upstreams(2))
    async with Scraper(world, gateway).websocket(site.url("/ws", tls=True)) as websocket:
        for text in ("one", "x" * 1_000_000):
            await websocket.send_str(text)
            assert await websocket.receive_str() == text
    await gateway.quiet()


async def test_events_arrive_as_they_are_sent_under_block_body(world):
    async def events(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: captcha\n\n")
        await asyncio.Event().wait()

    site = await world.site()
    site.handler = events
    gateway = await intercepting(world, await world.upstreams(2), sites={"*": {"block_body": "captcha"}})
    reader, writer = await secured(gateway, site.tls_port)
    writer.write(b"GET / HTTP/1.1\r\nHost: site.test\r\n\r\n")
    await reader.readuntil(b"data: captcha")
    assert (await gateway.api("/blocks")).json["blocks"] == []


async def test_large_uploads_work_on_new_and_kept_connections(world):
    site, gateway = await world.site(), await intercepting(world, await world.upstreams(2))
    scraper, body = Scraper(world, gateway, "session-a"), bytes(range(256)) * 40_000
    for options in ({}, {"chunked": True}, {"expect100": True}):
        reply = await scraper.request("POST", site.url("/echo", tls=True), data=body, **options)
        assert reply.body == body


async def test_nothing_of_a_request_but_its_host_is_logged_or_stored(world, caplog):
    async def handler(request):
        return web.Response(status=429, text="hunter2", headers={"Set-Cookie": "sid=hunter2"})

    caplog.set_level(logging.DEBUG, "rotagate")
    site = await world.site()
    site.handler = handler
    gateway = await intercepting(world, await world.upstreams(2), log={"level": "debug", "access": True})
    scraper, shown = Scraper(world, gateway), []
    for method, headers in ("POST", {}), ("GET", {}), ("GET", {"Authorization": "Bearer hunter2"}):
        await scraper.request(
            method, site.url("/hunter2?hunter2", tls=True), data=b"hunter2", headers=headers
        )
    for path in ("/requests", "/sessions", "/sites", "/blocks", "/status"):
        shown.append((await gateway.api(path)).body)
    await gateway.stop()
    stored = [path.read_bytes() for path in world.folder.glob("*.db*") if path.is_file()]
    assert "site.test" in caplog.text
    assert b"hunter2" not in b"".join([caplog.text.encode(), *shown, *stored])


async def test_an_excluded_sites_name_in_the_hello_does_not_get_another_site_passed_through(world, caplog):
    upstreams, site = await world.upstreams(2), await world.site()
    gateway = await intercepting(world, upstreams, sites={"other.test": {"intercept": False}})
    _, writer = await gateway.tunnel(site.tls_port, "site.test")
    with pytest.raises(ConnectionError):
        await writer.start_tls(client_tls(), server_hostname="other.test")
    assert not any(upstream.asked for upstream in upstreams)
    assert "ClientHello for other.test" in caplog.text


async def test_a_tunnel_to_an_address_follows_the_rules_of_the_excluded_site_that_it_names(world):
    cheap, dear, site = await world.upstream(), await world.upstream(), await world.site()
    sites = {"site.test": {"intercept": False, "pool": "dear"}}
    gateway = await intercepting(world, [cheap, (dear, {"pool": "dear"})], sites=sites)
    for _ in range(3):
        _, writer = await gateway.tunnel(site.tls_port, "127.0.0.1")
        await writer.start_tls(client_tls(), server_hostname="site.test")
    assert (len(cheap.asked), len(dear.asked)) == (0, 3)


async def test_a_certificate_that_cannot_be_made_is_not_put_down_to_the_client(world, caplog, monkeypatch):
    gateway = await intercepting(world, await world.upstreams(2))
    monkeypatch.setattr("tempfile.tempdir", str(world.folder / "missing"))
    with pytest.raises(ConnectionError):
        await secured(gateway, 443)
    assert "cannot make a certificate for site.test" in caplog.text
    assert "rejected" not in caplog.text


async def test_a_private_ca_needs_no_extensions_that_browsers_do_not_ask_for(world):
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    ca = f"{make} -subj /CN=vendor -keyout ca.key -out vendor.pem"
    leaf = f"{make} -subj /CN=site -keyout key.pem -out site.pem -CA vendor.pem -CAkey ca.key"
    for command in (ca, f"{leaf} -addext subjectAltName=DNS:site.test"):
        assert (await world.run(require("openssl"), *command.split()))[0] == 0
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(world.folder / "site.pem", world.folder / "key.pem")

    async def target(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK)

    port = await tls_script(world, target, context)
    gateway = await intercepting(world, await world.upstreams(2), target_ca="vendor.pem")
    assert (await Scraper(world, gateway).get(f"https://site.test:{port}/")).body == b"ok"


async def test_the_end_of_a_body_that_comes_while_reading_is_paused_is_not_lost(world):
    sent, links = [], []

    async def target(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        links.extend(link for link in gc.get_objects() if isinstance(link, Link))
        for _ in range(1000):
            is_last = any(link._paused for link in links)
            writer.write(bytes(50_000))
            sent.append(50_000)
            await asyncio.sleep(0.002)
            if is_last:
                break
        with writer.get_extra_info("socket").dup() as raw:
            raw.shutdown(socket.SHUT_WR)
        links.clear()
        await reader.read()

    port, gateway = await tls_script(world, target), await intercepting(world, await world.upstreams(2))
    reader, writer = await secured(gateway, port)
    writer.write(b"GET / HTTP/1.1\r\nHost: site.test\r\n\r\n")
    await reader.readuntil(b"\r\n\r\n")
    await until(lambda: sent and not links)
    await asyncio.sleep(0.2)
    assert len(await reader.read()) == sum(sent) < 50_000_000


async def test_pipelined_answers_and_a_refusal_keep_their_order(world):
    site, gateway = await world.site(), await intercepting(world, await world.upstreams(2))
    reader, writer = await secured(gateway, site.tls_port)
    paths = ["/status/201", "/status/202", "https://site.test/"]
    writer.write("".join(f"GET {path} HTTP/1.1\r\nHost: site.test\r\n\r\n" for path in paths).encode())
    answers = await reader.readuntil(b" 400 ")
    assert re.findall(rb"HTTP/1.1 (\d+)", answers) == [b"201", b"202", b"400"]
