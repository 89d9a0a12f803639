"""Sending a hello like a browser's. This is the only module that uses utls, which may not be installed."""

import re
import ssl
from contextlib import suppress

from gateway.upstream.fingerprints import Fingerprint
from gateway.upstream.hello import records

_SHA_1 = {0x0201, 0x0202, 0x0203}  # The standard library's security level refuses these signatures too.
_REASON = re.compile(r"OPENSSL_internal:(\w+)")


def is_installed() -> bool:
    with suppress(ImportError):
        import utls  # noqa: F401

        return True
    return False


def imitating(client: Fingerprint) -> ssl.SSLContext:
    """A context that verifies no certificate. Raises `ImportError`, `ssl.SSLError` or `ValueError`."""
    import utls

    try:
        captured = utls.Fingerprint.from_capture(records(client.sample)).to_dict()
    except utls._utls.CoreError as error:
        raise ValueError("utls cannot read this hello") from error
    signatures = [code for code in dict.fromkeys(captured["signature_algorithms"]) if code not in _SHA_1]
    if not signatures:  # BoringSSL would use its own list, which has SHA-1.
        raise ValueError("the hello has no strong signature algorithm")
    changes = {"signature_algorithms": signatures, "alpn": client.protocols}
    context = utls.SSLContext(utls.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = utls.CERT_NONE
    context.set_fingerprint(utls.Fingerprint.from_dict(captured | changes))
    return context


def name_reason(error: ssl.SSLError) -> None:
    """utls gives the reason for a failure only in its text."""
    if found := _REASON.search(str(error)):
        error.reason = found[1]
