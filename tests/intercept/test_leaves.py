"""The certificates that clients are shown."""

import asyncio
import re
import ssl
import subprocess
import tempfile

import pytest
from playwright.async_api import Error, async_playwright

from gateway.cli.ca import HOW_TO_TRUST
from gateway.intercept import certificates
from gateway.intercept.authority import Authority
from tests.kit import require
from tests.proxy.decrypted import intercepting
from tests.real.browsers import address_seen, launch_options


@pytest.fixture
def issued():
    issued = certificates.Certificates()
    issued.use(Authority.generate())
    return issued


@pytest.mark.parametrize(
    "name",
    ["site.test", "a_b.site.test", "xn--bcher-kva.test", f"{'a' * 63}.{'b' * 63}.test", "127.0.0.1", "::1"],
)
async def test_strict_verification_accepts_a_leaf_for_its_own_name_only(world, issued, name):
    trust = ssl.create_default_context(cadata=issued.pem)
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    context = await issued.context_for(name)
    server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0, ssl=context)
    world.callback(server.close)
    address = server.sockets[0].getsockname()
    _, writer = await asyncio.open_connection(*address, ssl=trust, server_hostname=name)
    writer.close()
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        await asyncio.open_connection(*address, ssl=trust, server_hostname="other.test")


async def test_chromium_accepts_a_leaf_once_it_is_told_as_the_command_says(world):
    require("certutil")
    upstream, site = await world.upstream(), await world.site()
    gateway = await intercepting(world, [upstream])
    (world.folder / "FILE").write_text(gateway.gateway.certificates.pem)
    options = launch_options() | {"env": {"HOME": str(world.folder)}}
    options["args"].remove("--ignore-certificate-errors")

    async def visit():
        async with async_playwright() as playwright, await playwright.chromium.launch(**options) as browser:
            # After a bad certificate it looks for a captive portal, which the bypass leaves unresolved.
            page = await browser.new_page(proxy={"server": gateway.proxy, "bypass": ".com"})
            return await address_seen(page, site.url(tls=True))

    with pytest.raises(Error, match="ERR_CERT_AUTHORITY_INVALID"):
        await visit()
    [command] = re.findall(r"certutil .*", HOW_TO_TRUST)
    subprocess.run(["sh", "-c", command], cwd=world.folder, env=world.env(options["env"]), check=True)
    assert await visit() == upstream.exit


async def test_the_latest_hosts_are_kept_and_a_burst_shares_one_certificate(issued, monkeypatch):
    monkeypatch.setattr(certificates, "MAX_HOSTS", 2)
    a, again, b = await asyncio.gather(*map(issued.context_for, ["a.test", "a.test", "b.test"]))
    assert a is again is await issued.context_for("a.test")
    await issued.context_for("c.test")
    assert await issued.context_for("a.test") is a
    assert await issued.context_for("b.test") is not b


async def test_a_leaf_is_made_again_after_a_day(issued, monkeypatch):
    old = await issued.context_for("a.test")
    monkeypatch.setattr(certificates, "RENEW_AFTER", 0)
    assert await issued.context_for("a.test") is not old


async def test_a_leaf_that_could_not_be_made_is_tried_again(issued, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(FileNotFoundError):
        await issued.context_for("a.test")
    (tmp_path / "gone").mkdir()
    assert isinstance(await issued.context_for("a.test"), ssl.SSLContext)
    assert not list((tmp_path / "gone").iterdir())
