"""Setting up the standard library's TLS to send a hello like a client's, at the same security level."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache

from gateway.upstream.fingerprints import TLS_1_2, TLS_1_3, Codes, Fingerprint
from gateway.upstream.hello import Extension

_GROUPS = {
    0x0017: "secp256r1",
    0x0018: "secp384r1",
    0x0019: "secp521r1",
    0x001D: "x25519",
    0x001E: "x448",
    0x001F: "brainpoolP256r1tls13",
    0x0020: "brainpoolP384r1tls13",
    0x0021: "brainpoolP512r1tls13",
    0x0100: "ffdhe2048",
    0x0101: "ffdhe3072",
    0x0102: "ffdhe4096",
    0x0103: "ffdhe6144",
    0x0104: "ffdhe8192",
    0x0201: "MLKEM768",
    0x0202: "MLKEM1024",
    0x11EB: "SecP256r1MLKEM768",
    0x11EC: "X25519MLKEM768",
    0x11ED: "SecP384r1MLKEM1024",
}
_SIGNATURES = {
    0x0301: "rsa_pkcs1_sha224",
    0x0302: "dsa_sha224",
    0x0303: "ecdsa_sha224",
    0x0401: "rsa_pkcs1_sha256",
    0x0402: "dsa_sha256",
    0x0403: "ecdsa_secp256r1_sha256",
    0x0501: "rsa_pkcs1_sha384",
    0x0502: "dsa_sha384",
    0x0503: "ecdsa_secp384r1_sha384",
    0x0601: "rsa_pkcs1_sha512",
    0x0602: "dsa_sha512",
    0x0603: "ecdsa_secp521r1_sha512",
    0x0804: "rsa_pss_rsae_sha256",
    0x0805: "rsa_pss_rsae_sha384",
    0x0806: "rsa_pss_rsae_sha512",
    0x0807: "ed25519",
    0x0808: "ed448",
    0x0809: "rsa_pss_pss_sha256",
    0x080A: "rsa_pss_pss_sha384",
    0x080B: "rsa_pss_pss_sha512",
    0x081A: "ecdsa_brainpoolP256r1tls13_sha256",
    0x081B: "ecdsa_brainpoolP384r1tls13_sha384",
    0x081C: "ecdsa_brainpoolP512r1tls13_sha512",
    0x0904: "mldsa44",
    0x0905: "mldsa65",
    0x0906: "mldsa87",
}
_SUITES = {
    0x1301: "TLS_AES_128_GCM_SHA256",
    0x1302: "TLS_AES_256_GCM_SHA384",
    0x1303: "TLS_CHACHA20_POLY1305_SHA256",
    0x1304: "TLS_AES_128_CCM_SHA256",
}


def imitate(context: ssl.SSLContext, client: Fingerprint) -> None:
    """What this Python or its OpenSSL cannot set is left as it was."""
    context.set_alpn_protocols(client.protocols)
    context.post_handshake_auth = Extension.POST_HANDSHAKE_AUTH in client.extensions
    if Extension.SESSION_TICKET not in client.extensions:
        context.options |= ssl.OP_NO_TICKET
    if TLS_1_3 not in client.versions:
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    elif TLS_1_2 not in client.versions:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    # In OpenSSL's lists, `?` allows a name that it may not know, and `*` asks for a key share.
    groups = {
        code: f"?*{name}" if code in client.key_shares else f"?{name}" for code, name in _GROUPS.items()
    }
    lists = {
        "set_ciphers": _named(client.ciphers, _ciphers()),
        # These three came with Python 3.15.
        "set_ciphersuites": _named(client.ciphers, _SUITES),
        "set_groups": _named(client.groups, groups),
        "set_server_sigalgs": (f"?{name}" for name in _named(client.signatures, _SIGNATURES)),
    }
    for setter, names in lists.items():
        if hasattr(context, setter) and (text := ":".join(names)):
            with suppress(ssl.SSLError):
                getattr(context, setter)(text)


def _named(codes: Codes, names: Mapping[int, str]) -> Iterator[str]:
    return (names[code] for code in dict.fromkeys(codes) if code in names)


@cache
def _ciphers() -> dict[int, str]:
    """The TLS 1.2 ciphers that may be offered: each has a certificate, and a strong cipher."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_ciphers("HIGH:!aNULL:!eNULL:!PSK:!SRP")
    known = context.get_ciphers()
    return {cipher["id"] & 0xFFFF: cipher["name"] for cipher in known if cipher["protocol"] != "TLSv1.3"}
