"""What a site can tell about a client from its TLS hello, without what changes from one hello to the next."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from gateway.upstream import hello as wire
from gateway.upstream.hello import Extension, Hello

GREASE = 0x0A0A  # It stands for all sixteen values of RFC 8701, of which a client picks some at random.
HTTP = frozenset({b"h2", b"http/1.1", b"http/1.0"})  # A site is offered no protocol that we cannot speak.
TLS_1_2, TLS_1_3 = 0x0303, 0x0304
# No real hello comes near these. They bound what a job and a cache entry hold.
MAX_CODES, MAX_DETAIL, MAX_SAMPLE = 200, 1024, 8192

# Whether these are sent depends on the target, the hello's length, and the client's earlier connections.
_OCCASIONAL = {Extension.SERVER_NAME, Extension.PADDING, Extension.PRE_SHARED_KEY}
_DETAILED = (
    Extension.POINT_FORMATS,
    Extension.CERTIFICATE_COMPRESSION,
    Extension.KEY_EXCHANGE_MODES,
    Extension.OLD_ALPS,
    Extension.ALPS,
    Extension.TRUST_ANCHORS,
)
# The first matters most when two hellos are compared.
_ASPECTS = {
    "protocols": "ALPN",
    "ciphers": "ciphers",
    "extensions": "extensions",
    "signatures": "signature algorithms",
    "versions": "versions",
    "groups": "groups",
    "key_shares": "key shares",
    "details": "extension values",
}

type Codes = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Fingerprint:
    protocols: tuple[str, ...]
    ciphers: Codes = ()
    extensions: frozenset[int] = frozenset()  # Chrome shuffles them.
    signatures: Codes = ()
    versions: Codes = ()
    groups: Codes = ()
    key_shares: Codes = ()
    details: tuple[bytes, ...] = ()
    sample: bytes = field(default=b"", compare=False, repr=False)  # one hello that has this fingerprint

    @classmethod
    def of(cls, hello: Hello) -> Self:
        def listed(extension: Extension, width: int = 2) -> bytes:
            return wire.field(hello.extensions.get(extension, b""), 0, width)

        kinds = [kind for kind in hello.extensions if kind not in _OCCASIONAL]
        return cls(
            protocols=tuple(
                name.decode("latin-1") for name in dict.fromkeys(hello.protocols) if name in HTTP
            ),
            ciphers=_codes(hello.ciphers),
            extensions=frozenset(map(_steady, kinds[:MAX_CODES])),
            signatures=_codes(listed(Extension.SIGNATURES)),
            versions=_codes(listed(Extension.VERSIONS, 1)),
            groups=_codes(listed(Extension.GROUPS)),
            key_shares=_codes(_shared_groups(listed(Extension.KEY_SHARE))),
            # Chrome shuffles its trust anchors too.
            details=tuple(bytes(sorted(hello.extensions.get(kind, b"")[:MAX_DETAIL])) for kind in _DETAILED),
            sample=hello.message if len(hello.message) <= MAX_SAMPLE else b"",
        )

    @property
    def is_browser(self) -> bool:
        """Chrome and Safari put GREASE among their ciphers, and Firefox asks for delegated credentials."""
        return GREASE in self.ciphers or Extension.DELEGATED_CREDENTIALS in self.extensions

    def differences(self, other: Fingerprint) -> tuple[str, ...]:
        return tuple(name for key, name in _ASPECTS.items() if getattr(self, key) != getattr(other, key))

    def distance(self, other: Fingerprint) -> list[bool]:
        """For sorting. A difference in one aspect outweighs all those after it."""
        return [getattr(self, key) != getattr(other, key) for key in _ASPECTS]


fingerprint_of = lru_cache(maxsize=1)(Fingerprint.of)  # Those who ask about one hello do so in a row.


def _steady(code: int) -> int:
    return GREASE if code & 0x0F0F == GREASE and code >> 8 == code & 0xFF else code


def _codes(data: bytes) -> Codes:
    end = min(len(data), 2 * MAX_CODES)
    return tuple(_steady(int.from_bytes(data[at : at + 2])) for at in range(0, end, 2))


def _shared_groups(shares: bytes) -> bytes:
    groups, at = b"", 0
    while at < len(shares) and len(groups) < 2 * MAX_CODES:
        groups += shares[at : at + 2]
        at += 4 + len(wire.field(shares, at + 2, 2))
    return groups
