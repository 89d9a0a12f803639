"""Reading a TLS ClientHello: the only bytes that are ever sent through a second tunnel."""

from enum import Enum, auto
from typing import NamedTuple

MAX_HELLO = 64 * 1024
_HANDSHAKE_RECORD = b"\x16\x03"
_SERVER_NAME, _ALPN = 0, 16
_EARLY_DATA = 42  # This extension says that a request is sent with the hello (RFC 8446, 4.2.10).
_EMPTY_EARLY_DATA = _EARLY_DATA.to_bytes(2) + b"\0\0"


class FirstBytes(Enum):
    """What a client's first bytes in a tunnel are."""

    PARTIAL = auto()  # More bytes could still make it a hello.
    HELLO = auto()  # It is one whole hello, with no early data and nothing after it.
    OTHER = auto()


class Hello(NamedTuple):
    server_name: str  # It is empty if the client sent none.
    protocols: list[bytes]


def classify(data: bytes) -> FirstBytes:
    message = _message(data)
    if isinstance(message, FirstBytes):
        return message
    if _EMPTY_EARLY_DATA not in message:  # This spares nearly every hello the walk over its extensions.
        return FirstBytes.HELLO
    starts = _extension_starts(message)
    return FirstBytes.OTHER if starts is None or _EARLY_DATA in starts else FirstBytes.HELLO


def read_hello(data: bytes) -> Hello:
    """For bytes that `classify` takes for a hello."""
    message = _message(data)
    assert isinstance(message, bytes)
    starts = _extension_starts(message) or {}
    names, listed = (_field(message, starts.get(kind, len(message)), 2) for kind in (_SERVER_NAME, _ALPN))
    protocols, at = [], 2
    while at < len(listed):
        protocols.append(_field(listed, at, 1))
        at += 1 + listed[at]
    return Hello(_field(names, 3, 2).decode("latin-1"), protocols)


def _message(data: bytes) -> bytes | FirstBytes:
    message, at = b"", 0
    while True:  # The message may be split over records, and those over packets.
        header = data[at : at + 5]
        if not _HANDSHAKE_RECORD.startswith(header[:2]) or len(data) > MAX_HELLO:
            return FirstBytes.OTHER
        end = at + 5 + int.from_bytes(header[3:])
        message += data[at + 5 : end]
        if message[:1] not in (b"", b"\1"):
            return FirstBytes.OTHER
        if end > len(data):
            return FirstBytes.PARTIAL
        at, size = end, 4 + int.from_bytes(message[1:4])
        if len(message) >= size:
            return message if len(message) == size and at == len(data) else FirstBytes.OTHER


def _extension_starts(message: bytes) -> dict[int, int] | None:
    """Where each extension's length stands, by its type. None if the message is malformed."""
    at, size, starts = 4 + 2 + 32, len(message), {}  # This skips the header, the version and the random.
    for width in (1, 2, 1):  # This skips the session id, the cipher suites and the compression methods.
        at += width + int.from_bytes(message[at : at + width])
    if at < size:
        at += 2
    while at + 4 <= size:
        starts[message[at] << 8 | message[at + 1]] = at + 2
        at += 4 + (message[at + 2] << 8) + message[at + 3]
    return starts if at == size else None


def _field(data: bytes, at: int, width: int) -> bytes:
    """The bytes that follow a length of this many bytes."""
    return data[at + width : at + width + int.from_bytes(data[at : at + width])]


def starts_like_tls(answer: bytes) -> bool:
    """A server answers a ClientHello with a handshake record or an alert."""
    return answer[:1] in (b"\x16", b"\x15")


def ends_with_close_notify(data: bytes) -> bool:
    """The alert is encrypted, but its record has a known size in TLS 1.3 and a known type in TLS 1.2."""
    return data[-24:-19] == b"\x17\3\3\0\x13" or b"\x15\3\3\0" in data[-90:]
