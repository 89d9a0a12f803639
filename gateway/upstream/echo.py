"""Keeping an upstream's password out of the responses that we pass on.

An HTTP upstream gets its credentials with each plain request, and its own pages may quote them. Such a
page often has no mark that tells it from the target's, so it is recognised by the credentials in it.
"""

from gateway.policy.model.spec import Credentials
from gateway.upstream.decoding import decoded
from gateway.upstream.secrets import Secret, secrets_of

SMALL = 8 * 1024  # Decoding is slow, so a 2xx body is decoded only up to this size.
BLOCK = 256 * 1024  # Any other body is searched in pieces of this size, so a usual one is searched whole.
_LONGEST_ESCAPE = 12  # One byte becomes at most this many when it is escaped twice.
_COMPRESSED = (b"\x1f\x8b", b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")  # gzip and zlib start with these.


class Echoed(Exception):
    """The response holds the password, so no more of it may be passed on."""


class EchoFilter:
    """Searches one response. `check` and `feed` raise `Echoed`."""

    __slots__ = ("_coding", "_held", "_secrets", "_seen_word", "_start", "holds_body")

    def __init__(self, credentials: Credentials) -> None:
        self._secrets = secrets_of(credentials)
        self._seen_word: Secret | None = None
        self._held = b""

    def expect_body(self, status: int, length: int | None, content_encoding: str) -> None:
        self._coding = content_encoding
        # A 2xx body of unknown length may be a live stream, so it cannot be held back even if it is small.
        self.holds_body = status >= 300 or (length is not None and length <= SMALL)
        self._start = b"" if length is None else None  # It is all of the body so far, while that is small.

    def check(self, data: bytes) -> None:
        for secret in self._secrets:
            if secret.longest_run in data and secret.is_in_any_reading(data):
                self._found(secret)

    def feed(self, content: bytes, *, last: bool) -> bytes:
        """The content that is safe so far. What may be the start of a secret is held for the next call."""
        data = self._held + content
        if not self.holds_body:
            self._check_streamed(data, content)
        elif last or len(data) >= BLOCK:
            self.check(data)
            self._check_decoded(data, 4 * BLOCK)
        else:
            self._held = data
            return b""
        if last:
            self._held = b""
            return data
        safe = len(data) - self._unfinished(data)
        self._held = data[safe:]
        return data[:safe]

    def _check_streamed(self, data: bytes, content: bytes) -> None:
        for secret in self._secrets:
            if secret.is_in(data):
                self._found(secret)
        if self._start is None or len(self._start) + len(content) > SMALL:
            self._start = None
            return
        start = self._start = self._start + content
        self.check(start)
        self._check_decoded(start, 8 * SMALL)

    def _check_decoded(self, data: bytes, limit: int) -> None:
        if coding := "gzip" if data.startswith(_COMPRESSED) else self._coding:
            self.check(decoded(data, coding, limit))

    def _found(self, secret: Secret) -> None:
        if not secret.is_word or self._seen_word not in (None, secret):
            raise Echoed
        self._seen_word = secret

    def _unfinished(self, data: bytes) -> int:
        if self.holds_body:
            return min(len(data), _LONGEST_ESCAPE * max(len(secret.raw) for secret in self._secrets))
        return max(secret.begun_at_end_of(data) for secret in self._secrets)
