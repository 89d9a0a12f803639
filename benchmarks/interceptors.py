"""Setting up the proxies that open HTTPS. All sign with the same P-256 key, and all verify the target."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import trustme

from benchmarks import rig

SITE = "shop.test"
ADD_ON = Path(__file__).with_name("mitmproxy_rotation.py")


@dataclass
class Certificates:
    site: Path  # the key and certificate of `SITE` and its subdomains
    site_ca: Path
    proxy_ca: Path
    proxy_key: Path

    def client_tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.site_ca)
        context.load_verify_locations(self.proxy_ca)
        return context


@contextmanager
def certificates() -> Iterator[Certificates]:
    with TemporaryDirectory() as name:
        Path(name).chmod(0o755)  # Squid gives up root
        files = Certificates(*(Path(name, f"{file}.pem") for file in ("site", "site-ca", "ca", "ca-key")))
        site_ca, proxy_ca = trustme.CA(), trustme.CA()
        site_ca.issue_cert(SITE, f"*.{SITE}").private_key_and_cert_chain_pem.write_to_path(files.site)
        site_ca.cert_pem.write_to_path(files.site_ca)
        proxy_ca.cert_pem.write_to_path(files.proxy_ca)
        proxy_ca.private_key_pem.write_to_path(files.proxy_key)
        yield files


def rotagate_settings(files: Certificates) -> str:
    """What `rotagate run` turns on, and no more."""
    return (
        'intercept: true\nsites: {"*": {retry_blocked: true}}\n'
        f"target_ca: {files.site_ca}\nca: {{cert: {files.proxy_ca}, key: {files.proxy_key}}}\n"
    )


def squid(files: Certificates, peer: str = "", more: str = "") -> rig.Squid:
    """Each client connection keeps one upstream, and one connection to the target.

    `server-first` uses Squid's cache of certificates, which `peek` followed by `bump` would bypass.
    `client-first` shares no connection to the target either. `standby=N` is of no use: on a standby
    connection, Squid 5.7 leaves out CONNECT and TLS, and sends the upstream the decrypted request.
    """
    return rig.Squid(
        [SITE],
        peer,
        "ssl_bump server-first all\n"
        "sslcrtd_program /usr/lib/squid/security_file_certgen\n"
        f"sslcrtd_children 1 startup=1\ntls_outgoing_options cafile={files.site_ca} default-ca=off\n{more}",
        f"ssl-bump tls-cert={files.proxy_ca} tls-key={files.proxy_key} dynamic_cert_mem_cache_size=16MB",
    )


def mitmproxy(files: Certificates, *, http2: bool = False) -> rig.Setup:
    """Its pins conflict with Rotagate's, so it needs an environment of its own, with `mitmdump` on PATH."""

    def setup(folder: Path, port: int, upstreams: Sequence[str]) -> list[str]:
        (folder / "mitmproxy-ca.pem").write_text(files.proxy_key.read_text() + files.proxy_ca.read_text())
        options = [
            f"confdir={folder}",
            f"ssl_verify_upstream_trusted_ca={files.site_ca}",
            "connection_strategy=lazy",  # or it connects before the add-on has chosen
            "upstream_cert=false",
            f"http2={str(http2).lower()}",
            f"check_host={SITE}",
            *(f"exits={url}" for url in upstreams),
        ]
        command = [rig.program("mitmdump"), "--quiet", "--scripts", str(ADD_ON)]
        command += ["--mode", f"upstream:{upstreams[0]}@127.0.0.1:{port}"]
        return command + [word for option in options for word in ("--set", option)]

    return setup
