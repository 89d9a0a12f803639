"""Making a handshake with one TLS context, and verifying the target's certificate with another.

BoringSSL has other roots, rules and messages than the standard library: it accepts a 1024-bit key, for one.
So the chain that it received is shown to the standard context, as a TLS 1.2 server would send it.
That context verifies a chain as soon as it arrives. The real handshake proves that the target has the key.
"""

import ssl
from contextlib import suppress
from typing import Any, Self

from gateway.upstream.boringssl import name_reason
from gateway.upstream.hello import records, sized

_SERVER_HELLO, _CERTIFICATE = b"\x02", b"\x0b"
_RSA_KEY = bytes.fromhex("06092a864886f70d010101")  # the identifier that such a key has in a certificate
_ECDHE_RSA, _ECDHE_ECDSA = b"\xc0\x2f", b"\xc0\x2b"
_SECURE_RENEGOTIATION = b"\xff\x01\0\1\0"


class SplitContext(ssl.SSLContext):
    """It works only through `wrap_bio`. Whatever goes round that finds a context that trusts nobody."""

    _speaker: ssl.SSLContext
    _verifier: ssl.SSLContext

    def __new__(cls, speaker: ssl.SSLContext, verifier: ssl.SSLContext) -> Self:
        self = super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)
        self._speaker, self._verifier = speaker, verifier
        return self

    def wrap_bio(
        self,
        incoming: ssl.MemoryBIO,
        outgoing: ssl.MemoryBIO,
        server_side: bool = False,
        server_hostname: str | bytes | None = None,
        session: ssl.SSLSession | None = None,
    ) -> Any:
        check = _Check(self._verifier, server_hostname)
        return _Connection(self._speaker.wrap_bio(incoming, outgoing, False, check.name), check)


class _Check:
    def __init__(self, verifier: ssl.SSLContext, name: str | bytes | None) -> None:
        self._incoming = ssl.MemoryBIO()
        self._client = verifier.wrap_bio(self._incoming, ssl.MemoryBIO(), server_hostname=name)
        self.name = self._client.server_hostname

    def verify(self, chain: list[bytes]) -> None:
        """Raises what a handshake with this chain would have raised."""
        if not chain:
            raise ssl.SSLError("the target sent no certificate")
        cipher = _ECDHE_RSA if _RSA_KEY in chain[0] else _ECDHE_ECDSA  # It must suit the key.
        hello = b"\3\3" + bytes(32) + sized(b"", 1) + cipher + b"\0" + sized(_SECURE_RENEGOTIATION, 2)
        certificates = sized(b"".join(sized(certificate, 3) for certificate in chain), 3)
        self._incoming.write(records(_SERVER_HELLO + sized(hello, 3) + _CERTIFICATE + sized(certificates, 3)))
        with suppress(ssl.SSLWantReadError):
            self._client.do_handshake()
        if self._client.get_verified_chain()[:1] != chain[:1]:
            raise ssl.SSLError("the certificate was not verified")


class _Connection:
    """An `ssl.SSLObject` whose handshake ends only when the chain has been verified."""

    def __init__(self, tls: ssl.SSLObject, check: _Check) -> None:
        self._tls = tls
        self._check: _Check | None = check
        self._is_drained = False

    def do_handshake(self) -> None:
        try:
            self._tls.do_handshake()
        except ssl.SSLError as error:
            name_reason(error)
            raise
        if self._check:
            chain: list[Any] = self._tls.get_unverified_chain()
            self._check.verify([c if isinstance(c, bytes) else c.public_bytes(c.ENCODING_DER) for c in chain])
            self._check = None

    def read(self, size: int, buffer: Any = None) -> Any:
        self._is_drained = True  # It stays so if the read wants more bytes.
        data = self._tls.read(size, buffer)
        self._is_drained = False
        return data

    def pending(self) -> int:
        """uvloop reads only while this is positive, and utls does not count records that it holds unread."""
        return 0 if self._is_drained else 1

    def write(self, data: bytes) -> int:
        return self._tls.write(bytes(data))  # utls takes no bytearray.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tls, name)
