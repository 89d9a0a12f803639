"""Healthy upstreams that cost as little as can be: each plays the target too. Run as a process of its own.

Clients name a target where nothing listens, so an answer proves that an upstream was used.
"""

import asyncio
import json
import re
import ssl
import sys
from contextlib import suppress
from functools import partial
from typing import cast

import uvloop

BLOCK = bytes(2**20)
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
_SIZE = re.compile(rb"/(bytes|chunks)/(\d+) ")


class Upstream(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.write = self.transport.write
        self.head, self.to_read, self.to_write, self.paused = b"", 0, 0, False

    def data_received(self, data: bytes) -> None:
        if self.to_read:
            self.to_read -= len(data)
        elif data[0] == 5:
            return self.write(b"\5\0" if len(data) < 6 else b"\5\0\0\1\0\0\0\0\0\0")
        elif data[0] == 0x16:
            return self.write(b"\x16" * 1024)
        else:
            self.head, blank, body = (self.head + data).partition(b"\r\n\r\n")
            if not blank:
                return None
            if self.head[0] == ord("P") and (length := _LENGTH.search(self.head)):
                self.to_read = int(length[1]) - len(body)
        return None if self.to_read else self._answer()

    def _answer(self) -> None:
        head, self.head = self.head, b""
        if head.startswith(b"CONNECT"):
            refused = b"refused.test" in head
            return self.write(
                b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n" if refused else b"HTTP/1.1 200 OK\r\n\r\n"
            )
        kind, size = match.groups() if (match := _SIZE.search(head)) else (b"bytes", b"0")
        start = (
            b"HTTP/1.1 200 OK\r\nServer: upstream\r\nContent-Type: text/html\r\nCache-Control: no-store\r\n"
        )
        if kind == b"chunks":
            chunks = b"1000\r\n%b\r\n" % BLOCK[:4096] * (int(size) // 4096)
            return self.write(start + b"Transfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n")
        self.to_write = max(0, int(size) - len(BLOCK))
        self.write(start + b"Content-Length: %b\r\n\r\n" % size + BLOCK[: int(size)])
        return self._write_body()

    def _write_body(self) -> None:
        while self.to_write and not self.paused and not self.transport.is_closing():
            piece = BLOCK[: self.to_write]
            self.to_write -= len(piece)
            self.write(piece)

    def pause_writing(self) -> None:
        self.paused = True

    def resume_writing(self) -> None:
        self.paused = False
        asyncio.get_running_loop().call_soon(self._write_body)


class TlsTarget(Upstream):
    """It plays an HTTPS target inside the tunnel."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_side=True)
        self.in_tunnel = False

    def data_received(self, data: bytes) -> None:
        if not self.in_tunnel:
            super().data_received(data)
            if not self.head:
                self.in_tunnel, self.write = True, self._encrypt
            return
        self.incoming.write(data)
        with suppress(ssl.SSLWantReadError):
            while self.incoming.pending:
                if not (plain := self.tls.read(2**16)):  # The client has ended its TLS.
                    self.transport.close()
                    return
                super().data_received(plain)
        self.transport.write(self.outgoing.read())

    def _encrypt(self, data: bytes) -> None:
        self.tls.write(data)
        self.transport.write(self.outgoing.read())


async def main(certificate: str) -> None:
    """Prints its ports, and serves until its standard input closes."""
    loop, tls = asyncio.get_running_loop(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate)
    listen = partial(loop.create_server, host="127.0.0.1", port=0, backlog=4096)
    servers = {
        "plain": [await listen(Upstream) for _ in range(100)],
        "tls": [await listen(Upstream, ssl=tls) for _ in range(10)],
        "tls_target": [await listen(partial(TlsTarget, tls)) for _ in range(10)],
    }
    ports = {kind: [server.sockets[0].getsockname()[1] for server in some] for kind, some in servers.items()}
    print(json.dumps(ports), flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
