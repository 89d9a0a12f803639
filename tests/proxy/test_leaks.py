"""What a client, or a script on a page that it has loaded, must never be told."""

import asyncio
import gzip
import html
import json
from base64 import b64encode
from compression import zstd
from urllib.parse import quote

import brotli
import pytest

from gateway.demo.fleet import Mode
from gateway.upstream import dialer
from tests.kit import OK, until

USERNAME, PASSWORD = "alice", 's3cr"et&<pä/ss>'
TOKEN = b64encode(f"{USERNAME}:{PASSWORD}".encode())
SPELLINGS = {
    "as it is": PASSWORD.encode(),
    "token": TOKEN,
    "json": json.dumps(PASSWORD).replace("/", r"\/").encode(),
    "html": html.escape(PASSWORD).encode("ascii", "xmlcharrefreplace"),
    "url": quote(PASSWORD).encode(),
    "json in json": json.dumps(json.dumps(PASSWORD)).encode(),
    "json in html": html.escape(json.dumps(PASSWORD)).encode(),
}
GET = b"GET http://site.test/ HTTP/1.0\r\n\r\n"
CONNECT = b"CONNECT site.test:443 HTTP/1.0\r\n\r\n"


def response(status, body=b"", reason=b"No", fields=b""):
    return b"HTTP/1.1 %d %b\r\n%bContent-Length: %d\r\n\r\n%b" % (status, reason, fields, len(body), body)


async def everything_shown(world, caplog, sent, *pieces):
    """All that the client, the log and the API say after an upstream has answered with these pieces."""
    caplog.set_level("DEBUG", "rotagate")
    port = await world.replying(*pieces)
    url = f"http://{USERNAME}:{quote(PASSWORD, safe='')}@127.0.0.1:{port}"
    gateway = await world.gateway([url], budget={"attempts": 1}, log={"level": "debug"})
    reader, _ = await gateway.open(sent)
    shown = b""
    try:
        while data := await reader.read(2**16):
            shown += data
    except ConnectionResetError:
        pass
    assert shown.startswith(b"HTTP/1.1 ")
    for path in ("/requests", "/upstreams", "/transitions", "/blocks", "/status"):
        shown += (await gateway.api(path)).body
    return shown + caplog.text.encode()


def holds_the_secret(shown):
    return b"s3cr" in shown or TOKEN[:16] in shown


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("sent", "status"), [(GET, 200), (GET, 302), (GET, 400), (GET, 502), (GET, 407), (CONNECT, 502)]
)
async def test_a_response_that_quotes_the_password_reaches_nobody(world, caplog, spelling, sent, status):
    secret = SPELLINGS[spelling]
    for reply in (
        response(status, b"<p>Bad login %b</p>" % secret),
        response(status, reason=b"Bad login %b" % secret),
        response(status, fields=b"X-Error-Description: %b\r\n" % secret),
    ):
        assert not holds_the_secret(await everything_shown(world, caplog, sent, reply))


@pytest.mark.parametrize(
    ("status", "spelling"), [(400, "as it is"), (502, "html"), (200, "token"), (200, "as it is")]
)
@pytest.mark.parametrize("padding", [0, 300_000])
async def test_a_password_that_is_split_across_packets_reaches_nobody(
    world, caplog, status, spelling, padding
):
    secret = SPELLINGS[spelling]
    first, rest = b"HTTP/1.1 %d No\r\n\r\n" % status + b"." * padding + secret[:-3], secret[-3:]
    assert not holds_the_secret(await everything_shown(world, caplog, GET, first, 0.1, rest))


async def test_a_small_page_is_held_until_all_of_it_has_been_searched(world, caplog):
    reply = response(200, SPELLINGS["html"])
    assert not holds_the_secret(await everything_shown(world, caplog, GET, reply[:-3], 0.1, reply[-3:]))


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize("spelling", ["token", "json"])
@pytest.mark.parametrize("coding", [b"gzip", b"br", b"zstd"])
async def test_a_compressed_page_that_quotes_the_password_is_withheld(
    world, caplog, status, spelling, coding
):
    compress = {b"gzip": gzip, b"br": brotli, b"zstd": zstd}[coding].compress
    body, field = compress(SPELLINGS[spelling] + b" " * 200), b"Content-Encoding: %b\r\n" % coding
    unsized = b"HTTP/1.1 %d No\r\n%b\r\n" % (status, field)
    for pieces in ([response(status, body, fields=field)], [unsized + body[:10], 0.05, body[10:]]):
        assert body[10:] not in await everything_shown(world, caplog, GET, *pieces)


async def test_junk_that_quotes_the_password_reaches_nobody(world, caplog):
    for junk in (PASSWORD.encode() + b"\r\n\r\n", b"HTTP/1.1 200 OK\r\n" + PASSWORD.encode() + b"\r\n\r\n"):
        assert not holds_the_secret(await everything_shown(world, caplog, GET, junk))


async def fetched_with(world, login, reply):
    gateway = await world.gateway([f"http://{login}@127.0.0.1:{await world.replying(reply)}"])
    return await gateway.get("http://site.test/")


@pytest.mark.parametrize("status", [200, 404, 429])
@pytest.mark.parametrize(
    "login",
    [
        "al:password",
        "al:residential",
        "al:Forgot",
        "al:12345",
        "al:a1",
        "user:password",
        "your:your",
        "a1:our",
        "our:",
    ],
)
async def test_a_page_may_hold_a_password_that_is_an_ordinary_word(world, login, status):
    page = b"Forgot your password? Ask our residential user desk, room a1, on 12345."
    reply = await fetched_with(world, login, response(status, page))
    assert (reply.status, reply.body) == (status, page)


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize(
    ("login", "fields", "page"),
    [
        ("al:Xk3p9", b"", b"bad password Xk3p9"),
        ("al:qzvkwhrmtplxbnsd", b"", b"bad password qzvkwhrmtplxbnsd"),
        ("al:83920174655", b"", b"bad password 83920174655"),
        ("KEY123456789:", b"", b"bad key KEY123456789"),
        ("al:secret", b"", b'{"password": "secret", "user": "al"}'),
        ("al:secret", b"", b"/login?as=al%3Asecret"),
        ("al:secret", b"X-User: al\r\n", b"bad password secret"),
        ("user:password", b"", b"bad login user:password"),
        ("al:pw", b"", b"YWw6cHc="),
    ],
)
async def test_what_counts_as_quoting_a_login(world, status, login, fields, page):
    reply = await fetched_with(world, login, response(status, page, fields=fields))
    assert (reply.status, reply.failures[0]) == (502, "tunnel_refused")


async def test_a_stream_through_an_upstream_with_a_login_is_not_held_back(world):
    port = await world.replying(b"HTTP/1.1 200 OK\r\n\r\ndata: 1\n\n", hold=True)
    reader, _ = await (await world.gateway([f"http://al:Xk3p9@127.0.0.1:{port}"])).open(GET)
    await asyncio.wait_for(reader.readuntil(b"data: 1\n\n"), 2)


async def test_a_reply_that_quotes_the_password_fails_over(world):
    echoing = await world.replying(response(400, b"bad login alice:hunter22"))
    upstreams = [f"http://alice:hunter22@127.0.0.1:{echoing}", await world.replying(OK)]
    gateway = await world.gateway(upstreams, strategy="round_robin")
    assert (await gateway.get("http://site.test/")).body == b"ok"


@pytest.mark.parametrize("mode", [Mode.DOWN, Mode.SILENT, Mode.NO_EXIT, Mode.REJECTING])
@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
async def test_an_error_names_upstreams_only_by_their_ids(world, mode, scheme):
    upstreams = await world.upstreams(2, mode, host="127.0.0.77", scheme=scheme, login=("al", "pw"))
    gateway = await world.gateway(upstreams, budget={"connect": "200ms", "response": "200ms"})
    first = await gateway.raw(GET)
    assert b'"failure"' in first
    for reply in (first, await gateway.raw(CONNECT), await gateway.raw(GET)):
        assert b"127.0.0.77" not in reply
    oldest = (await gateway.api("/requests")).json["requests"][-1]
    assert "127.0.0.77" in oldest["attempts"][0]["address"]


async def test_an_outage_does_not_name_the_vendor(world):
    gateway = await world.gateway(await world.upstreams(3, Mode.DOWN, host="127.0.0.77"))

    async def outage_reply():
        reply = await gateway.raw(GET)
        return b"network is down" in reply and reply

    assert b"127.0.0.77" not in await until(outage_reply)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "any-name.test"])
async def test_the_admin_port_cannot_be_reached_through_an_upstream_on_this_machine(world, scheme, host):
    site, upstream = await world.site(), await world.upstream(scheme=scheme)
    gateway = await world.gateway([upstream])
    await gateway.exit_for(site.url())  # This leaves a connection to the upstream open.
    admin = f"{host}:{gateway.ports[2]}"
    plain = await gateway.get(f"http://{admin}/api/v1/status", headers={"Host": "localhost"})
    tunnel = await gateway.raw(f"CONNECT {admin} HTTP/1.0\r\n\r\n".encode())
    socks = await gateway.raw(b"\5\1\0\5\1\0\1\x7f\0\0\1" + gateway.ports[2].to_bytes(2))
    assert (plain.status, tunnel[:12], socks[2:4]) == (403, b"HTTP/1.1 403", b"\5\2")
    assert [asked.port for asked in upstream.asked] == [site.port]
    assert await gateway.states() == ["eligible"]


async def test_no_standby_is_opened_to_the_admin_port_through_an_upstream_on_this_machine(world, monkeypatch):
    # Standbys follow tunnels that worked, so the other upstreams must pass for remote ones.
    site, local, remote = await world.site(), await world.upstream(), await world.upstreams(2)
    monkeypatch.setattr(
        dialer, "_is_on_this_machine", lambda link: link.transport.get_extra_info("peername")[1] == local.port
    )
    gateway = await world.gateway([local, *remote], strategy="round_robin")
    gateway.gateway.dialer.admin_port = site.tls_port
    for _ in range(3):  # Only proven upstreams get standbys.
        await gateway.exit_for(site.url())
    for _ in range(40):
        await gateway.get(site.url(tls=True))
    assert gateway.engine.standby.used
    assert [asked.port for asked in local.asked] == [site.port]


@pytest.mark.parametrize("countries", [["de"], ["de", "fr", "us"]])
async def test_a_wrong_password_is_tried_on_few_endpoints_though_a_country_is_asked_for(world, countries):
    upstreams = await world.upstreams(40, Mode.REJECTING)
    gateway = await world.gateway([f"http://al-{{country}}:wrong@127.0.0.1:{u.port}" for u in upstreams])
    for country in countries * 15:
        assert (await gateway.get("http://site.test/", user=f"country-{country}")).status in (502, 503)
    assert 0 < sum(bool(upstream.asked) for upstream in upstreams) <= 7


async def test_a_country_that_the_vendor_rejects_leaves_the_account_usable(world):
    site, upstreams = await world.site(), await world.upstreams(12, login=("al-us", "right"))
    gateway = await world.gateway([f"http://al-{{country}}:right@127.0.0.1:{u.port}" for u in upstreams])
    for _ in range(5):
        assert (await gateway.get(site.url(), user="country-de")).status in (502, 503)
    assert (await gateway.get(site.url(), user="country-us")).status == 200
