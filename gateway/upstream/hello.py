"""Reading a TLS ClientHello: the only bytes that are ever sent through a second tunnel."""

from enum import Enum, IntEnum, auto
from functools import cached_property

MAX_HELLO = 64 * 1024
_HANDSHAKE_RECORD = b"\x16\x03"


class Extension(IntEnum):
    SERVER_NAME = 0
    GROUPS = 10
    POINT_FORMATS = 11
    SIGNATURES = 13
    ALPN = 16
    PADDING = 21
    CERTIFICATE_COMPRESSION = 27
    DELEGATED_CREDENTIALS = 34
    SESSION_TICKET = 35
    PRE_SHARED_KEY = 41
    EARLY_DATA = 42  # It says that a request is sent with the hello (RFC 8446, 4.2.10).
    VERSIONS = 43
    KEY_EXCHANGE_MODES = 45
    POST_HANDSHAKE_AUTH = 49
    KEY_SHARE = 51
    OLD_ALPS = 17513
    ALPS = 17613
    TRUST_ANCHORS = 51764


_EMPTY_EARLY_DATA = Extension.EARLY_DATA.to_bytes(2) + b"\0\0"


class NoHello(Enum):
    PARTIAL = auto()  # More bytes could still make it a hello.
    OTHER = auto()


class Hello:
    """One whole hello. Its fields are parsed when one is first asked for, which most tunnels never do."""

    def __init__(self, message: bytes) -> None:
        self.message = message

    @cached_property
    def _parts(self) -> tuple[bytes, dict[int, bytes]] | None:
        """Its cipher suites, and its extensions by type. None if it is malformed."""
        message, extensions = self.message, {}
        at, size = 4 + 2 + 32, len(message)  # This skips the header, the version and the random.
        at += 1 + len(field(message, at, 1))  # This skips the session id.
        ciphers = field(message, at, 2)
        for width in (2, 1):  # This skips the cipher suites and the compression methods.
            at += width + int.from_bytes(message[at : at + width])
        if at < size:
            at += 2
        while at + 4 <= size:
            end = at + 4 + (message[at + 2] << 8) + message[at + 3]
            extensions[message[at] << 8 | message[at + 1]] = message[at + 4 : end]
            at = end
        return (ciphers, extensions) if at == size else None

    @property
    def ciphers(self) -> bytes:
        return self._parts[0] if self._parts else b""

    @property
    def extensions(self) -> dict[int, bytes]:
        return self._parts[1] if self._parts else {}

    @property
    def server_name(self) -> str:
        """It is empty if the client sent none."""
        return field(self.extensions.get(Extension.SERVER_NAME, b""), 3, 2).decode("latin-1")

    @cached_property
    def protocols(self) -> list[bytes]:
        listed, protocols, at = self.extensions.get(Extension.ALPN, b""), [], 2
        while at < len(listed):
            protocols.append(field(listed, at, 1))
            at += 1 + listed[at]
        return protocols

    @property
    def may_have_early_data(self) -> bool:
        if _EMPTY_EARLY_DATA not in self.message:  # This spares nearly every hello the parsing.
            return False
        return self._parts is None or Extension.EARLY_DATA in self.extensions


type FirstBytes = Hello | NoHello


class HelloReader:
    """Says what a client's first bytes in a tunnel are, and reads them again only when more have come."""

    __slots__ = ("_data", "_first")

    def __init__(self) -> None:
        self._data = b""
        self._first: FirstBytes = NoHello.PARTIAL

    def read(self, data: bytes) -> FirstBytes:
        if data is not self._data:
            self._data, self._first = data, read_hello(data)
        return self._first


def read_hello(data: bytes) -> FirstBytes:
    """Only one whole hello counts, with no early data and nothing after it."""
    message, at = b"", 0
    while True:  # The message may be split over records, and those over packets.
        header = data[at : at + 5]
        if not _HANDSHAKE_RECORD.startswith(header[:2]) or len(data) > MAX_HELLO:
            return NoHello.OTHER
        end = at + 5 + int.from_bytes(header[3:])
        message += data[at + 5 : end]
        if message[:1] not in (b"", b"\1"):
            return NoHello.OTHER
        if end > len(data):
            return NoHello.PARTIAL
        at, size = end, 4 + int.from_bytes(message[1:4])
        if len(message) >= size:
            hello = Hello(message)
            is_alone = len(message) == size and at == len(data) and not hello.may_have_early_data
            return hello if is_alone else NoHello.OTHER


def field(data: bytes, at: int, width: int) -> bytes:
    """The bytes that follow a length of this many bytes."""
    return data[at + width : at + width + int.from_bytes(data[at : at + width])]


def sized(data: bytes, width: int) -> bytes:
    """The bytes, after their length."""
    return len(data).to_bytes(width) + data


def records(messages: bytes) -> bytes:
    """Handshake messages as they are sent."""
    pieces = (messages[at : at + 2**14] for at in range(0, len(messages), 2**14))
    return b"".join(_HANDSHAKE_RECORD + b"\3" + sized(piece, 2) for piece in pieces)


def starts_like_tls(answer: bytes) -> bool:
    """A server answers a ClientHello with a handshake record or an alert."""
    return answer[:1] in (b"\x16", b"\x15")


def ends_with_close_notify(data: bytes) -> bool:
    """The alert is encrypted, but its record has a known size in TLS 1.3 and a known type in TLS 1.2."""
    return data[-24:-19] == b"\x17\3\3\0\x13" or b"\x15\3\3\0" in data[-90:]
