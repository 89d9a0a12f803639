"""The CA as its operator meets it: how it is made, kept secret, brought along and replaced."""

import asyncio
import base64
import os
import signal
import ssl
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from gateway.config.errors import ConfigError
from gateway.intercept import authority, files
from tests.kit import until
from tests.proxy.decrypted import Scraper, intercepting

OWN = {"cert": "own.pem", "key": "own.key"}
PEM, PKCS8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8


def bring(world, ca, *above):
    (world.folder / "own.pem").write_bytes(b"".join(link.cert_pem.bytes() for link in (*above, ca)))
    ca.private_key_pem.write_to_path(world.folder / "own.key")


async def admin(world, gateway, path):
    async with world.client.get(gateway.admin + path) as reply:
        return reply.status, await reply.text()


async def fetch_trusting(world, gateway, site, pem):
    gateway.trust = ssl.create_default_context(cadata=pem)
    return (await Scraper(world, gateway).get(site.url(tls=True))).status


def test_the_key_is_private_before_its_first_byte_is_written(tmp_path, monkeypatch):
    opened, fdopen = [], os.fdopen

    def watching(descriptor, mode):
        opened.append(os.fstat(descriptor))
        return fdopen(descriptor, mode)

    monkeypatch.setattr(os, "fdopen", watching)
    path, umask = tmp_path / "new" / "ca.key", os.umask(0)
    try:
        files.read_or_make_authority(path)
    finally:
        os.umask(umask)
    [at_first] = opened
    assert (at_first.st_size, stat.filemode(at_first.st_mode)) == (0, "-rw-------")
    assert (path.stat().st_ino, stat.filemode(path.parent.stat().st_mode)) == (at_first.st_ino, "drwx------")


async def test_the_key_is_in_no_output_reply_or_other_file(world):
    site, temporary = await world.site(), world.folder / "tmp"
    temporary.mkdir()
    gateway = await world.process(
        [await world.upstream()], args=["--intercept", "--debug"], env={"TMPDIR": str(temporary)}
    )
    _, pem, advice = await world.cli("ca", "-c", gateway.config)
    assert await fetch_trusting(world, gateway, site, pem) == 200
    assert await admin(world, gateway, "/ca.pem") == (200, pem)
    paths = "/metrics", *(f"/api/v1/{name}" for name in ("status", "rules", "sites", "requests", "upstreams"))
    shown = [pem, advice, *[(await admin(world, gateway, path))[1] for path in paths]]
    shown += (await world.cli("status", "--admin", gateway.admin))[1:]
    shown += (await world.cli("run", "-c", gateway.config, "--", "sh", "-c", 'env; cat "$SSL_CERT_FILE"'))[1:]
    await gateway.stop()

    key_file = world.folder / "rotagate-ca.key"
    others = [path for path in world.folder.rglob("*") if path.is_file() and path != key_file]
    everything = "".join(shown).encode() + b"".join(path.read_bytes() for path in others)
    number = files.read_authority(key_file, key_file).key.private_numbers().private_value
    secret = number.to_bytes(32)
    forms = secret, secret.hex().encode(), base64.b64encode(secret), b"%d" % number, b"PRIVATE KEY"
    assert not [form for form in (*forms, key_file.read_bytes().splitlines()[2]) if form in everything]
    assert {".db", ".log"} <= {path.suffix for path in others}


async def test_processes_that_start_at_once_get_one_ca(world):
    results = await asyncio.gather(*(world.cli("ca") for _ in range(3)))
    [(code, pem)] = {result[:2] for result in results}
    assert (code, pem.count("BEGIN")) == (0, 1)
    assert pem in (world.folder / "rotagate" / "rotagate-ca.key").read_text()


def test_of_two_that_find_no_ca_only_the_first_makes_one(tmp_path, monkeypatch):
    both_found_none, writing = threading.Barrier(2, timeout=10), files._writing

    def write_together(path):
        both_found_none.wait()
        return writing(path)

    monkeypatch.setattr(files, "_writing", write_together)
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(files.read_or_make_authority, [tmp_path / "ca.key"] * 2)
    assert one == other


async def test_a_gateway_that_opens_no_https_has_no_ca(world):
    gateway = await world.gateway()
    assert (await admin(world, gateway, "/ca.pem"))[0] == 404
    assert (await gateway.api("/status")).json["ca_expires_at"] is None
    assert not list(world.folder.glob("rotagate-ca*"))


async def test_a_replaced_ca_is_taken_up_on_sighup(world):
    site, gateway = await world.site(), await world.process([await world.upstream()], intercept=True)
    _, old = await admin(world, gateway, "/ca.pem")
    assert await fetch_trusting(world, gateway, site, old) == 200
    _, new, _ = await world.cli("ca", "-c", gateway.config, "--replace")
    gateway.process.send_signal(signal.SIGHUP)
    await until(lambda: "the CA has changed" in gateway.log)
    assert new != old
    assert await fetch_trusting(world, gateway, site, new) == 200


@pytest.mark.parametrize("kind", trustme.KeyType)
async def test_clients_that_trust_a_root_accept_an_intermediate_of_your_own(world, kind):
    root = trustme.CA()
    bring(world, root.create_child_ca(key_type=kind), root)
    site, gateway = await world.site(), await intercepting(world, [await world.upstream()], ca=OWN)
    assert await fetch_trusting(world, gateway, site, root.cert_pem.bytes().decode()) == 200


async def test_your_own_ca_serves_a_run_and_is_never_replaced(world):
    bring(world, own := trustme.CA())
    site, config = await world.site(), world.write_config([await world.upstream()], ca=OWN)
    curl = "curl", "-fsS", "--cacert", "own.pem", site.url(tls=True)
    assert (await world.cli("run", "-c", config, "--", *curl))[0] == 0
    code, _, errors = await world.cli("ca", "-c", config, "--replace")
    assert (code, "replace its files yourself" in errors) == (1, True)
    assert (world.folder / "own.key").read_bytes() == own.private_key_pem.bytes()


def encrypted(ca):
    key = serialization.load_pem_private_key(ca.private_key_pem.bytes(), None)
    return key.private_bytes(PEM, PKCS8, serialization.BestAvailableEncryption(b"secret"))


def ed25519_key(ca):
    return ed25519.Ed25519PrivateKey.generate().private_bytes(PEM, PKCS8, serialization.NoEncryption())


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("own.pem", lambda ca: ca.private_key_pem.bytes(), "holds no certificate"),
        ("own.key", lambda ca: ca.cert_pem.bytes(), "holds no private key"),
        ("own.key", lambda ca: trustme.CA().private_key_pem.bytes(), "does not match"),
        ("own.key", encrypted, "is encrypted"),
        ("own.key", ed25519_key, "must be RSA or EC"),
    ],
)
async def test_a_ca_that_cannot_sign_stops_the_start_and_is_not_quoted(world, name, content, said):
    bring(world, own := trustme.CA())
    (world.folder / name).write_bytes(content(own))
    with pytest.raises(ConfigError, match=said) as raised:
        await world.gateway(intercept=True, ca=OWN)
    assert "BEGIN" not in str(raised.value)


async def test_a_sites_certificate_is_no_ca(world):
    trustme.CA().issue_cert("site.test").private_key_and_cert_chain_pem.write_to_path(world.folder / "a.pem")
    with pytest.raises(ConfigError, match="is not a CA"):
        await world.gateway(intercept=True, ca={"cert": "a.pem", "key": "a.pem"})


async def test_status_warns_before_the_end_and_an_ended_ca_stops_the_start(world, monkeypatch):
    monkeypatch.setattr(authority, "LIFE", timedelta(days=29))
    gateway = await world.gateway(intercept=True)
    status = (await gateway.api("/status")).json
    assert (datetime.fromisoformat(status["ca_expires_at"]) - datetime.now(UTC)).days == 28
    assert "run `rotagate ca --replace`" in status["problems"][0]

    monkeypatch.setattr(authority, "LIFE", timedelta(days=-1))
    files.replace_authority(world.folder / "rotagate-ca.key")
    with pytest.raises(ConfigError, match=r"expired on .*`rotagate ca --replace`"):
        await world.gateway(intercept=True)


async def test_a_ca_that_breaks_at_a_reload_leaves_the_last_good_one(world):
    site, gateway = await world.site(), await intercepting(world, [await world.upstream()])
    (world.folder / "rotagate-ca.key").write_text("oops")
    gateway.gateway.sources.reload()

    async def problems():
        return (await gateway.api("/status")).json["problems"]

    assert "keeping the last good CA" in (await until(problems))[0]
    assert (await Scraper(world, gateway).get(site.url(tls=True))).status == 200


async def test_https_stays_unopened_when_a_reload_asks_for_a_ca_that_is_missing(world):
    upstream, site = await world.upstream(), await world.site()
    gateway = await world.gateway([upstream])
    world.write_config([upstream], gateway.config, intercept=True, ca=OWN, strategy="round_robin")
    await until(lambda: gateway.engine.env.rules.strategy == "round_robin")
    assert "HTTPS stays unopened" in (await gateway.api("/status")).json["problems"][0]
    assert await gateway.exit_for(site.url(tls=True)) == upstream.exit
