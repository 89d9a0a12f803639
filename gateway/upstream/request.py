"""A request as a target should get it, and its form in each version of HTTP."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from gateway.upstream.fingerprints import Fingerprint
from gateway.upstream.http2.fields import CONNECTION_SPECIFIC, Field, as_lines
from gateway.upstream.http2.frames import Priority
from gateway.upstream.http2.preface import Preface

MAX_KEPT = 2**20  # of a body that is streamed, in case a target proves that it may be sent again
_WITH_BODY = ("POST", "PUT", "PATCH")


@dataclass(frozen=True, slots=True, eq=False)
class Profile:
    """How a client opens its connections. Only requests with the same profile share one of ours."""

    fingerprint: Fingerprint
    preface: Preface


profile_of = lru_cache(maxsize=1024)(Profile)  # Equal ones are one object, which is quick to compare.


@dataclass(slots=True)
class Request:
    method: str
    url: str  # An HTTP upstream gets this absolute form, as the client wrote it.
    path: str  # A target gets this origin form through a tunnel.
    fields: Sequence[Field]  # These are end-to-end. An HTTP/2 client's start with its pseudo-headers.
    server_name: str | None = None  # It is set if the target is reached over TLS.
    profile: Profile | None = None  # It is set if the request was decrypted.
    is_http2: bool = False
    priority: Priority | None = None
    upgrade: str | None = None
    private: bool = False  # It authenticates the connection (NTLM), so nobody else may use that.
    body: bytes = b""  # This is sent with the head.
    is_whole: bool = True  # Otherwise the client has more of the body to send.
    is_chunked: bool = False
    is_kept: bool = True  # `body` holds all that has been sent.
    trailers: Sequence[Field] = ()
    refusals: int = 0  # by targets that proved that they did nothing with it

    def add(self, content: bytes) -> None:
        self.is_kept = self.is_kept and len(self.body) + len(content) <= MAX_KEPT
        self.body += content[: max(0, MAX_KEPT - len(self.body))]

    def http1_fields(self) -> bytes:
        return b"\r\n".join(map(b": ".join, self._for_http1() if self.is_http2 else self.fields))

    def http1_content(self, content: bytes) -> bytes:
        if not self.is_chunked:
            return content
        return chunk(content) + (last_chunk(as_lines(self.trailers)) if self.is_whole else b"")

    def http2_fields(self) -> Sequence[Field]:
        if self.is_http2:
            return self.fields
        fields = [(name.lower(), value) for name, value in self.fields]
        pseudo = [
            (b":method", self.method.encode()),
            (b":scheme", b"https"),
            (b":authority", dict(fields)[b"host"]),
            (b":path", self.path.encode()),
        ]
        return pseudo + [f for f in fields if f[0] != b"host" and f[0] not in CONNECTION_SPECIFIC]

    def _for_http1(self) -> list[Field]:
        """RFC 9113, sections 8.2.3 and 8.3.1."""
        by_name = dict(self.fields)
        fields = [(b"Host", by_name.get(b":authority") or by_name[b"host"])]
        cookies = b"; ".join(value for name, value in self.fields if name == b"cookie")
        for name, value in self.fields:
            if name == b"cookie" and by_name.pop(name, None) is not None:
                fields.append((name, cookies))
            elif name not in (b"cookie", b"host", b"te") and not name.startswith(b":"):
                fields.append((name, value))
        if self.is_chunked:
            fields.append((b"Transfer-Encoding", b"chunked"))
        elif b"content-length" not in by_name and (self.body or self.method in _WITH_BODY):
            fields.append((b"Content-Length", b"%d" % len(self.body)))
        return fields


def chunk(content: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(content), content) if content else b""


def last_chunk(trailers: bytes) -> bytes:
    return b"0\r\n%b\r\n" % trailers
