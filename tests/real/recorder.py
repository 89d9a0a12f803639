"""An HTTPS site that records what its clients can be told by. It shares no code with the gateway."""

import hashlib
import io
import socket
import ssl
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread

from jh2.hpack import Decoder

from tests.kit import authority

DATA, HEADERS, PRIORITY, SETTINGS, WINDOW_UPDATE = 0, 1, 2, 4, 8
END_STREAM = ACK = 1
END_HEADERS, HAS_PRIORITY = 4, 32
SERVER_NAME, GROUPS, SIGNATURES, ALPN, PRE_SHARED_KEY, VERSIONS = 0, 10, 13, 16, 41, 43


def _sized(stream, width):
    return stream.read(int.from_bytes(stream.read(width)))


def _codes(data):
    """Without GREASE."""
    return [code for (code,) in struct.iter_unpack("!H", data) if code & 0x0F0F != 0x0A0A]


class SeenHello:
    def __init__(self, record):
        stream = io.BytesIO(record[43:])
        _, ciphers, _, rest = (_sized(stream, width) for width in (1, 2, 1, 2))
        self.ciphers, self.extensions, stream = _codes(ciphers), {}, io.BytesIO(rest)
        while kind := stream.read(2):
            self.extensions |= dict.fromkeys(_codes(kind), _sized(stream, 2))
        self.groups, self.signatures = (_codes(self.extensions[kind][2:]) for kind in (GROUPS, SIGNATURES))
        stream = io.BytesIO(self.extensions.get(ALPN, b"")[2:])
        self.alpn = list(iter(lambda: _sized(stream, 1).decode(), ""))

    @property
    def ja4(self):
        def listed(codes):
            return ",".join(f"{code:04x}" for code in codes)

        def digest(text):
            return hashlib.sha256(text.encode()).hexdigest()[:12]

        version = "13" if 0x0304 in _codes(self.extensions.get(VERSIONS, b"")[1:]) else "12"
        name = "d" if SERVER_NAME in self.extensions else "i"
        alpn = self.alpn[0][0] + self.alpn[0][-1] if self.alpn else "00"
        others = listed(sorted(self.extensions.keys() - {SERVER_NAME, ALPN}))
        return (
            f"t{version}{name}{len(self.ciphers):02}{len(self.extensions):02}{alpn}"
            f"_{digest(listed(sorted(self.ciphers)))}_{digest(f'{others}_{listed(self.signatures)}')}"
        )


@dataclass(eq=False)
class SeenConnection:
    hello: SeenHello
    protocol: str | None = None
    was_resumed: bool = False
    settings: list = field(default_factory=list)
    window_update: int = 0
    priorities: list = field(default_factory=list)


@dataclass
class SeenRequest:
    connection: SeenConnection
    names: list  # of its fields, in order
    priority: bytes = b""  # in its HEADERS frame

    @property
    def hello(self):
        return self.connection.hello

    @property
    def http2(self):
        """None for a request in HTTP/1.1."""
        seen, pseudo = self.connection, [name for name in self.names if name.startswith(":")]
        if seen.protocol != "h2":
            return None
        return seen.settings, seen.window_update, seen.priorities, self.priority, pseudo


class Recorder(ThreadingTCPServer):
    """`seen` has the last request for each path."""

    daemon_threads = True

    def __init__(self, world):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.seen, self.port = {}, self.server_address[1]
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.tls.set_alpn_protocols(["h2", "http/1.1"])
        authority().issue_cert("localhost", "127.0.0.1").configure_cert(self.tls)
        Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        world.callback(self.server_close)
        world.callback(self.shutdown)

    def url(self, path, host="localhost"):
        return f"https://{host}:{self.port}{path}"


class _Handler(BaseRequestHandler):
    def handle(self):
        with suppress(OSError, struct.error):
            [size] = struct.unpack("!3xH", self._peek(5))
            seen = SeenConnection(SeenHello(self._peek(5 + size)))
            with (
                self.server.tls.wrap_socket(self.request, server_side=True) as tls,
                tls.makefile("rb") as file,
            ):
                seen.protocol, seen.was_resumed = tls.selected_alpn_protocol(), tls.session_reused
                (self._http2 if seen.protocol == "h2" else self._http1)(seen, file, tls.sendall)

    def _peek(self, size):
        return self.request.recv(size, socket.MSG_PEEK | socket.MSG_WAITALL)

    def _http1(self, seen, file, send):
        while line := file.readline():
            names = [text.split(b":")[0].decode() for text in iter(lambda: file.readline().strip(), b"")]
            self.server.seen[line.split()[1].decode()] = SeenRequest(seen, names)
            send(b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 2\r\n\r\nok")

    def _http2(self, seen, file, send):
        def frame(kind, flags, stream, payload=b""):
            send(len(payload).to_bytes(3) + struct.pack("!BBI", kind, flags, stream) + payload)

        decoder, is_opening = Decoder(), True
        file.read(24)
        frame(SETTINGS, 0, 0)
        while True:
            size, kind, flags, stream = struct.unpack("!3sBBI", file.read(9))
            payload = file.read(int.from_bytes(size))
            if kind == SETTINGS and not flags:
                seen.settings += struct.iter_unpack("!HI", payload)
                frame(SETTINGS, ACK, 0)
            elif kind == WINDOW_UPDATE and is_opening:
                seen.window_update += int.from_bytes(payload)
            elif kind == PRIORITY and is_opening:
                seen.priorities.append((stream, payload))
            elif kind == HEADERS:
                is_opening, start = False, 5 if flags & HAS_PRIORITY else 0
                fields = decoder.decode(payload[start:])
                request = SeenRequest(seen, [name for name, _ in fields], payload[:start])
                self.server.seen[dict(fields)[":path"]] = request
                frame(HEADERS, END_HEADERS, stream, b"\x88\x0f\x10\x0atext/plain")
                frame(DATA, END_STREAM, stream, b"ok")
