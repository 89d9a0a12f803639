"""The gateway's hello towards a site follows its client's, and the site is verified all the same."""

import asyncio
import os
import random
import ssl
import sys
import tomllib
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice, permutations
from pathlib import Path

import curl_cffi
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from gateway.upstream import contexts, imitation
from gateway.upstream.fingerprints import Fingerprint
from gateway.upstream.hello import Extension, Hello, read_hello, sized
from gateway.upstream.verification import SplitContext
from tests.kit import OK, authority, client_hello, server_tls, until
from tests.proxy.decrypted import Scraper, ask, intercepting, secured
from tests.real.recorder import PRE_SHARED_KEY, Recorder

WITHOUT_UTLS = "import sys; sys.modules['utls'] = None; import gateway.__main__"


async def fetch(world, gateway, url, browser="chrome", method="GET", **options):
    """curl_cffi's Chrome is imitated with utls. It trusts the sites' CA too, for a tunnel left unopened."""
    roots = world.folder / "both.pem"
    async with world.client.get(f"{gateway.admin}/ca.pem") as ours:
        roots.write_text(world.ca_file.read_text() + await ours.text())
    options |= {"proxy": gateway.proxy, "verify": str(roots), "impersonate": browser}
    return await asyncio.to_thread(partial(curl_cffi.request, method, url, **options))


def is_opened(response):
    assert response.status_code == 200, response.text
    return "rotagate-request" in response.headers


async def serving(world, certificate, heard, newest=ssl.TLSVersion.TLSv1_3):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    context.maximum_version = newest
    certificate.configure_cert(context)

    async def serve(reader, writer):
        await writer.start_tls(context)
        heard.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(OK)

    return await world.script(serve)


def self_signed():
    ca = trustme.CA()
    return trustme.LeafCert(ca.private_key_pem.bytes(), ca.cert_pem.bytes(), [])


def with_rsa_key(bits, purpose=x509.ExtendedKeyUsageOID.SERVER_AUTH):
    key, pem, now = rsa.generate_private_key(65537, bits), serialization.Encoding.PEM, datetime.now(UTC)
    issuer = x509.load_pem_x509_certificate(authority().cert_pem.bytes()).subject
    name = x509.Name.from_rfc4514_string("O=Test")
    certificate = (
        x509.CertificateBuilder(issuer, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("site.test")]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        .sign(serialization.load_pem_private_key(authority().private_key_pem.bytes(), None), hashes.SHA256())
    )
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return trustme.LeafCert(private, certificate.public_bytes(pem), [])


@pytest.mark.parametrize(
    ("why", "host", "certificate"),
    [
        (
            "has expired",
            "site.test",
            lambda: authority().issue_cert("site.test", not_after=datetime(2020, 1, 1)),
        ),
        ("hostname mismatch", "site.test", lambda: authority().issue_cert("other.test")),
        ("IP address mismatch", "127.0.0.1", lambda: authority().issue_cert("site.test", "127.0.0.2")),
        ("unable to get local issuer", "site.test", lambda: trustme.CA().issue_cert("site.test")),
        ("unable to get local issuer", "127.0.0.1", lambda: trustme.CA().issue_cert("127.0.0.1")),
        ("self-signed", "site.test", self_signed),
        ("key too weak", "site.test", lambda: with_rsa_key(1024)),
        ("purpose", "site.test", lambda: with_rsa_key(2048, x509.ExtendedKeyUsageOID.CLIENT_AUTH)),
    ],
)
async def test_a_bad_certificate_fails_alike_for_every_client(world, why, host, certificate):
    heard, gateway = [], await intercepting(world, await world.upstreams(2))
    url = f"https://{host}:{await serving(world, certificate(), heard)}/"
    usual, browser = await Scraper(world, gateway).get(url), await fetch(world, gateway, url)
    assert (usual.status, browser.status_code, heard) == (502, 502, [])
    attempts = usual.json["attempts"] + browser.json()["attempts"]
    [(failure, detail)] = {(attempt["failure"], attempt["detail"]) for attempt in attempts}
    assert failure == "target_tls"
    assert why in detail


@pytest.mark.parametrize("newest", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize(
    ("host", "certificate"),
    [
        ("site.test", lambda: with_rsa_key(2048)),
        ("a.site.test", lambda: authority().create_child_ca().issue_cert("*.site.test")),
        ("127.0.0.1", lambda: authority().issue_cert("127.0.0.1")),
        ("site.test", lambda: authority().issue_cert("site.test", *(f"{n}.site.test" for n in range(1500)))),
    ],
)
async def test_a_good_certificate_is_accepted_for_a_browser(world, host, certificate, newest):
    gateway = await intercepting(world, [await world.upstream()])
    port = await serving(world, certificate(), [], newest)
    assert is_opened(await fetch(world, gateway, f"https://{host}:{port}/"))


@pytest.mark.parametrize("where", ["SSL_CERT_FILE", "target_ca", "ca", "nowhere"])
async def test_a_browser_has_the_same_roots(world, where):
    ca, file, upstream = trustme.CA(), str(world.folder / "private.pem"), await world.upstream()
    ca.cert_pem.write_to_path(file)
    gateway = await world.process(
        [(upstream, {"ca": file} if where == "ca" else {})],
        env={"SSL_CERT_FILE": file} if where == "SSL_CERT_FILE" else {},
        intercept=True,
        **{"target_ca": file} if where == "target_ca" else {},
    )
    port = await serving(world, ca.issue_cert("site.test"), [])
    response = await fetch(world, gateway, f"https://site.test:{port}/")
    assert response.status_code == (502 if where == "nowhere" else 200)


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
@pytest.mark.parametrize("browser", ["chrome", "safari180", None])
async def test_no_client_leads_to_an_old_version_of_tls(world, browser):
    site, gateway = Recorder(world), await intercepting(world, [await world.upstream()], intercept="force")
    site.tls.set_ciphers("DEFAULT:@SECLEVEL=0")
    site.tls.minimum_version = site.tls.maximum_version = ssl.TLSVersion.TLSv1_1
    [attempt, *_] = (await fetch(world, gateway, site.url("/"), browser)).json()["attempts"]
    assert (attempt["failure"], site.seen) == ("target_tls", {})
    assert attempt["detail"] == "SSLError: TLSV1_ALERT_PROTOCOL_VERSION"


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
async def test_large_bodies_pass_both_ways_for_a_browser_through_any_upstream(world, scheme):
    upstream = await world.upstream(scheme=scheme, tls=server_tls() if scheme == "https" else None)
    site, gateway, body = await world.site(), await intercepting(world, [upstream]), os.urandom(5_000_000)
    response = await fetch(world, gateway, site.url("/echo", tls=True), method="POST", data=body)
    assert is_opened(response)
    assert response.content == body
    recorder = Recorder(world)
    await fetch(world, gateway, recorder.url("/"))
    assert Extension.ALPS in recorder.seen["/"].hello.extensions


async def test_an_answer_that_ends_with_the_connection_reaches_a_browser_whole(world):
    async def serve(reader, writer):
        await writer.start_tls(server_tls())
        await reader.readuntil(b"\r\n\r\n")
        writer.writelines([b"HTTP/1.1 200 OK\r\n\r\n", bytes(300_000)])

    gateway = await intercepting(world, [await world.upstream()])
    response = await fetch(world, gateway, f"https://site.test:{await world.script(serve)}/")
    assert (is_opened(response), len(response.content)) == (True, 300_000)


@pytest.mark.parametrize("browser", ["chrome", None])
async def test_no_session_is_resumed(world, browser):
    site, gateway = (
        Recorder(world),
        await intercepting(world, await world.upstreams(3), strategy="round_robin"),
    )
    for number in range(3):
        await fetch(world, gateway, site.url(f"/{number}"), browser)
    connections = {request.connection for request in site.seen.values()}
    assert len(connections) == 3
    assert not any(seen.was_resumed or PRE_SHARED_KEY in seen.hello.extensions for seen in connections)


async def test_only_clients_with_one_fingerprint_share_a_connection(world):
    site, gateway = Recorder(world), await intercepting(world, [await world.upstream()])
    gateway.proxy = gateway.proxy.replace("//", "//session-one:x@")
    browsers = ["chrome", "chrome131", "chrome124", None]
    for round in "ab":
        for browser in browsers:
            await fetch(world, gateway, site.url(f"/{round}/{browser}"), browser)
    first, second = ([site.seen[f"/{round}/{browser}"].connection for browser in browsers] for round in "ab")
    assert first == second
    assert len(set(first)) == len(browsers)


@pytest.mark.parametrize(
    ("browser", "why"), [("firefox", "extensions"), ("safari", "ciphers"), ("chrome110", "padding")]
)
async def test_a_browser_that_cannot_be_imitated_stays_unopened_and_the_record_says_why(world, browser, why):
    site = await world.site()
    gateway = await world.process([await world.upstream()], intercept=True, log={"access": True})
    for _ in range(2):
        assert not is_opened(await fetch(world, gateway, site.url(tls=True), browser))
    await until(lambda: gateway.log.count("left unopened: this browser's TLS hello cannot be") == 2)
    [record, _] = (await gateway.api("/requests")).json["requests"]
    assert (record["method"], why in record["unopened"]) == ("CONNECT", True)
    _, explained, _ = await world.cli("explain", record["id"], env={"ROTAGATE_ADMIN": gateway.admin})
    assert "cannot be reproduced" in explained
    assert gateway.log.count("intercept: force") == 1


@pytest.mark.parametrize(
    ("everywhere", "here", "opened"), [("force", None, True), (True, "force", True), ("force", True, False)]
)
async def test_force_opens_it_regardless(world, everywhere, here, opened):
    site, sites = await world.site(), {"site.test": {"intercept": here} if here else {}}
    gateway = await intercepting(world, [await world.upstream()], intercept=everywhere, sites=sites)
    assert is_opened(await fetch(world, gateway, site.url(tls=True), "firefox")) == opened
    [record] = await until(lambda: requests_of(gateway))
    assert bool(record["unopened"]) != opened


async def requests_of(gateway):
    return (await gateway.api("/requests")).json["requests"]


async def test_without_utls_a_browser_stays_unopened_and_the_summary_of_run_says_so(world):
    site, proxies = await world.site(), world.folder / "proxies.txt"
    proxies.write_text((await world.upstream()).url)
    script = f"""import curl_cffi
for browser in ("chrome", None):
    print("rotagate-request" in curl_cffi.get({site.url(tls=True)!r}, impersonate=browser).headers)"""
    command = sys.executable, "-c", WITHOUT_UTLS, "run", proxies, "--", sys.executable, "-c", script
    code, output, errors = await world.run(*command)
    assert (code, output.split()) == (0, ["False", "True"]), errors
    assert "without the package utls" in errors
    assert "1 tunnel of a browser stayed unopened" in errors.splitlines()[-1]


def test_utls_is_required_only_where_it_has_wheels():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [marker] = [each.marker for each in map(Requirement, project["dependencies"]) if each.name == "utls"]
    with_wheels = {("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64")}
    for system, machine in with_wheels | {("linux", "armv7l"), ("linux", "riscv64"), ("freebsd14", "amd64")}:
        is_required = marker.evaluate({"sys_platform": system, "platform_machine": machine})
        assert is_required == ((system, machine) in with_wheels)


async def test_a_hello_is_parsed_once(world, monkeypatch):
    site, gateway = await world.site(), await intercepting(world, [await world.upstream()])
    made, make = [], Hello.__init__
    monkeypatch.setattr(Hello, "__init__", lambda self, message: made.append(message) or make(self, message))
    for browser in ("chrome", "firefox"):
        await fetch(world, gateway, site.url(tls=True), browser)
    assert len([message for message in made if b"site.test" in message]) == 2


async def test_a_client_with_ever_new_hellos_is_imitated_without_loading_roots_for_each(world, monkeypatch):
    untrusted = await serving(world, trustme.CA().issue_cert("site.test"), [])
    loads, load = [], ssl.create_default_context
    site, gateway = Recorder(world), await intercepting(world, [await world.upstream()])
    monkeypatch.setattr(ssl, "create_default_context", lambda: loads.append(1) or load())
    ciphers = {cipher["name"]: cipher["id"] & 0xFFFF for cipher in gateway.trust.get_ciphers()[3:]}
    for order in islice(permutations(ciphers), 40):
        gateway.trust.set_ciphers(":".join(order))
        answer = await ask(
            await secured(gateway, site.port, "localhost"), "GET / HTTP/1.1\r\nHost: localhost"
        )
        assert answer.startswith(b"HTTP/1.1 200")
        assert site.seen["/"].hello.ciphers[3:] == [ciphers[name] for name in order]
    assert len(loads) < 15
    assert b" 502 " in await ask(await secured(gateway, untrusted), "GET / HTTP/1.1\r\nHost: site.test")


def test_few_contexts_are_kept(monkeypatch):
    clock, made, verifier = iter(range(0, 10**6, 60)), contexts.Contexts(), ssl.create_default_context()
    monkeypatch.setattr(contexts.time, "monotonic", partial(next, clock))
    empty = partial(ssl.SSLContext, ssl.PROTOCOL_TLS_CLIENT)
    first, busy = (made.imitating(Fingerprint((name,)), verifier, empty) for name in ("first", "busy"))
    for number in range(imitation.MAX_FINGERPRINTS + 1):
        made.imitating(Fingerprint((str(number),)), verifier, empty)
        assert made.imitating(Fingerprint(("busy",)), verifier, empty) is busy
    assert made.imitating(Fingerprint(("first",)), verifier, empty) is not first
    assert imitation.nearest.cache_info().currsize == imitation.MAX_FINGERPRINTS


def hello_of(ciphers, extensions):
    listed = b"".join(kind.to_bytes(2) + sized(body, 2) for kind, body in extensions.items())
    return Hello(
        b"\1" + sized(b"\3\3" + os.urandom(32) + b"\0" + sized(ciphers, 2) + b"\1\0" + sized(listed, 2), 3)
    )


def test_what_changes_between_a_clients_hellos_leaves_its_fingerprint_alone():
    base = read_hello(client_hello())

    def varied(grease, more):
        shares = grease + sized(b"\0", 2) + b"\0\x1d" + sized(os.urandom(32), 2)
        extensions = (
            base.extensions | {int.from_bytes(grease): b"", Extension.KEY_SHARE: sized(shares, 2)} | more
        )
        shuffled = dict(random.sample(list(extensions.items()), len(extensions)))
        return Fingerprint.of(hello_of(grease + base.ciphers, shuffled))

    more = {Extension.PADDING: bytes(9), Extension.PRE_SHARED_KEY: b"ticket", Extension.SERVER_NAME: b""}
    assert len({varied(b"\x1a\x1a", {}), varied(b"\xfa\xfa", more)}) == 1
    assert varied(b"\x1a\x1a", {}) != varied(b"\x1a\x1a", {5: b""})


def test_weak_ciphers_and_signatures_are_not_offered():
    null, anonymous, rc4, triple_des, strong = 0x003B, 0x00A6, 0x0005, 0x000A, 0xC02F
    ciphers = b"".join(code.to_bytes(2) for code in (null, anonymous, rc4, triple_des, strong))
    for grease in (b"", b"\x0a\x0a"):
        extensions = read_hello(client_hello()).extensions | {Extension.SIGNATURES: sized(b"\2\1\4\1", 2)}
        client = Fingerprint.of(hello_of(grease + b"\x13\1\x13\2\x13\3" + ciphers, extensions))
        sends = imitation.nearest(client).sends
        assert [code for code in sends.ciphers if code >> 8 not in (0x13, 0x0A)] == [strong]
        assert 0x0201 not in sends.signatures


@given(st.binary(max_size=20), st.dictionaries(st.sampled_from(Extension), st.binary(max_size=12)))
def test_any_hello_gets_a_context_that_verifies(ciphers, changes):
    hello = hello_of(ciphers, read_hello(client_hello()).extensions | changes)
    client, empty = Fingerprint.of(hello), partial(ssl.SSLContext, ssl.PROTOCOL_TLS_CLIENT)
    imitation.why_not_reproduced(hello)
    context = contexts.Contexts().imitating(client, empty(), empty)
    verifier = context._verifier if isinstance(context, SplitContext) else context
    assert (verifier.verify_mode, verifier.check_hostname, verifier.security_level) == (
        ssl.CERT_REQUIRED,
        True,
        2,
    )


async def test_a_hello_that_a_site_refuses_costs_no_upstream_while_others_are_served(world):
    site, gateway = Recorder(world), await intercepting(world, await world.upstreams(3))
    site.tls.maximum_version = ssl.TLSVersion.TLSv1_2
    usual = Scraper(world, gateway)
    gateway.trust = ssl.create_default_context(cadata=gateway.gateway.certificates.pem)
    gateway.trust.minimum_version = ssl.TLSVersion.TLSv1_3
    strict = Scraper(world, gateway)
    for _ in range(10):
        replies = await asyncio.gather(*(client.get(site.url("/")) for client in (strict, usual, usual)))
        assert [reply.status for reply in replies] == [502, 200, 200]
    assert [(u["state"], u["failures"]) for u in await gateway.upstreams()] == [("eligible", 0)] * 3
    assert (await gateway.api("/blocks")).json["blocks"] == []
