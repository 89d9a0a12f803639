"""Finding the TLS context whose hello is nearest to a client's, by having each make one in memory."""

import ssl
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from gateway.upstream import boringssl, openssl
from gateway.upstream.fingerprints import Fingerprint, fingerprint_of
from gateway.upstream.hello import Extension, Hello, read_hello

MAX_FINGERPRINTS = 256  # Past this, the least recently used is forgotten.


class Imitation(NamedTuple):
    context: ssl.SSLContext  # It has no roots and verifies nothing, so it is used only in a `SplitContext`.
    sends: Fingerprint
    is_padded: bool

    @property
    def is_standard(self) -> bool:
        return type(self.context) is ssl.SSLContext


@lru_cache(MAX_FINGERPRINTS)
def nearest(client: Fingerprint) -> Imitation | None:
    """None if no candidate can send anything like it. A tie goes to the standard library, which is faster."""
    candidates = []
    for make in (_standard, boringssl.imitating):
        with suppress(ImportError, ssl.SSLError, ValueError):
            candidates.append(_tried(make(client)))
    return min(candidates, key=lambda candidate: client.distance(candidate.sends), default=None)


def why_not_reproduced(hello: Hello) -> str | None:
    """In words for the request's record, if this is a browser's hello and a site could tell ours from it."""
    client = fingerprint_of(hello)
    if not client.is_browser:
        return None
    if not (imitation := nearest(client)):
        return "this browser's TLS hello cannot be reproduced"
    differences = client.differences(imitation.sends)
    if not differences and Extension.PADDING in hello.extensions and not imitation.is_padded:
        differences = ("padding",)  # JA4 counts it.
    if not differences:
        return None
    if not boringssl.is_installed():
        return "this browser's TLS hello cannot be reproduced without the package utls"
    return f"this browser's TLS hello cannot be reproduced: ours would differ in {', '.join(differences)}"


def _standard(client: Fingerprint) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    openssl.imitate(context, client)
    return context


def _tried(context: ssl.SSLContext) -> Imitation:
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="example.com").do_handshake()
    hello = read_hello(outgoing.read())
    if not isinstance(hello, Hello):
        raise ValueError("it sent no hello")
    return Imitation(context, Fingerprint.of(hello), Extension.PADDING in hello.extensions)
