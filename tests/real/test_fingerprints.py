"""What a site sees of real clients through the gateway is what it sees of them directly."""

import re
import ssl

import pytest

from tests.kit import authority, require
from tests.proxy.decrypted import intercepting
from tests.real.fingerprints import COLUMNS, Clients, direct_and_through, end_to_end
from tests.real.proxies import RealProxy

BROWSERS = ["Chromium", "curl_cffi as Chrome"]
OTHERS = ["curl", "requests", "httpx", "httpx with HTTP/2", "Node's https", "Node's fetch"]
# OpenSSL 3.0 lists this among its ciphers. Later releases do so only at security level 0.
RENEGOTIATION_SIGNAL = 0x00FF


class Nginx(RealProxy):
    """It answers with what it knows of the client's hello."""

    def command(self):
        pem = authority().issue_cert("localhost").private_key_and_cert_chain_pem.bytes().decode()
        temporary = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        config = f"""
            daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                access_log off;
                {" ".join(f"{kind}_temp_path .;" for kind in temporary)}
                server {{
                    listen {self.host}:{self.port} ssl http2;
                    ssl_protocols TLSv1.2 TLSv1.3;
                    ssl_certificate {self._file("site.pem", pem)};
                    ssl_certificate_key site.pem;
                    return 200 "$remote_addr $server_protocol,$ssl_protocol,$ssl_alpn_protocol $ssl_ciphers";
                }}
            }}
        """
        return require("nginx"), "-p", self.folder, "-e", "stderr", "-c", self._file("nginx.conf", config)


@pytest.fixture
async def gateway(world):
    return await intercepting(world, await world.upstreams(2))


async def methods(gateway):
    return {request["method"] for request in (await gateway.api("/requests")).json["requests"]}


@pytest.mark.parametrize("name", BROWSERS)
async def test_chrome_looks_the_same_in_every_way(world, gateway, name):
    direct, through = await direct_and_through(world, gateway, name)
    assert direct.http2
    assert {key: of(through) for key, of in COLUMNS.items()} == {
        key: of(direct) for key, of in COLUMNS.items()
    }
    assert "GET" in await methods(gateway)


@pytest.mark.parametrize("name", OTHERS)
async def test_other_clients_keep_their_ciphers_and_alpn(world, gateway, name):
    direct, through = await direct_and_through(world, gateway, name)
    assert through.hello.ciphers == [code for code in direct.hello.ciphers if code != RENEGOTIATION_SIGNAL]
    assert (through.hello.alpn, through.http2) == (direct.hello.alpn, direct.http2)
    assert through.names == end_to_end(direct)
    assert await methods(gateway) == {"GET"}
    if hasattr(ssl.SSLContext, "set_groups"):  # Python 3.15
        assert (through.hello.groups, through.hello.signatures) == (
            direct.hello.groups,
            direct.hello.signatures,
        )


@pytest.mark.parametrize("name", ["requests", "httpx"])
async def test_pythons_clients_keep_their_ja4(world, gateway, name):
    direct, through = await direct_and_through(world, gateway, name)
    assert through.hello.ja4 == direct.hello.ja4


@pytest.mark.parametrize(("name", "method"), [("git", "GET"), ("Firefox", "CONNECT")])
async def test_of_those_that_cannot_be_imitated_only_a_browser_stays_unopened(world, gateway, name, method):
    direct, through = await direct_and_through(world, gateway, name)
    assert await methods(gateway) == {method}
    assert (through.hello.ja4 == direct.hello.ja4) == (method == "CONNECT")


@pytest.mark.parametrize("name", BROWSERS + OTHERS)
async def test_nginx_sees_the_same_ciphers_and_protocol(world, gateway, name):
    url, clients, seen = (
        f"https://localhost:{(await Nginx.started(world)).port}/",
        Clients(world, gateway),
        [],
    )
    for proxy in (None, gateway.proxy):
        address, protocols, ciphers = (await clients.fetch(name, url, proxy)).split()
        assert (address == "127.0.0.1") == (proxy is None)
        seen.append((protocols, re.sub(r"0x(.a)\1:|:TLS_EMPTY_RENEGOTIATION_INFO_SCSV", "", ciphers)))
    assert seen[0] == seen[1]
    assert "GET" in await methods(gateway)
