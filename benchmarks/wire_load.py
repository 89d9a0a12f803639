"""A load generator on bare sockets. Each client is a generator that yields the socket it waits to read."""

import select
import socket
import ssl
import time
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import count

from benchmarks.storm_world import client_hello

TARGET = "127.0.0.9"  # nothing listens there
FIELDS = "User-Agent: wire/1.0\r\nAccept: */*\r\nAccept-Encoding: gzip, deflate\r\n"

Steps = Generator[socket.socket | None]  # None marks one piece of work done
Client = Callable[[int], Steps]

_sources, _numbers = count(), count()
_scratch = bytearray(2**20)


def connect(port: int) -> socket.socket:
    """From many source addresses, so that ports do not run out."""
    client = socket.socket()
    client.setsockopt(socket.IPPROTO_IP, 24, 1)  # IP_BIND_ADDRESS_NO_PORT
    client.bind((f"127.2.0.{next(_sources) % 250 + 1}", 0))
    client.connect(("127.0.0.1", port))
    return client


def reply(client: socket.socket, size: int, status: bytes = b"200") -> Iterator[socket.socket]:
    """Read a head and `size` bytes more; or, if `size` is negative, up to the last chunk."""
    data = b""
    while b"\r\n\r\n" not in data:
        yield client
        data += _received(client)
    head, _, body = data.partition(b"\r\n\r\n")
    if head[9:12] != status:
        raise ConnectionError(head)
    left = size - len(body)
    while not body.endswith(b"\r\n0\r\n\r\n") if size < 0 else left > 0:
        yield client
        if size < 0:
            body = body[-8:] + _received(client)
        elif got := client.recv_into(_scratch):
            left -= got
        else:
            raise ConnectionError("cut short")


def request(url: str, host: str = TARGET, method: str = "GET", more: str = "") -> bytes:
    return f"{method} {url} HTTP/1.1\r\nHost: {host}\r\n{FIELDS}{more}\r\n".encode()


def open_tunnel(client: socket.socket, host: str = TARGET, socks: bool = False) -> Iterator[socket.socket]:
    if not socks:
        client.sendall(f"CONNECT {host}:443 HTTP/1.1\r\nHost: {host}:443\r\n\r\n".encode())
        yield from reply(client, 0)
        return
    for message in (b"\5\1\0", b"\5\1\0\1" + socket.inet_aton(host) + b"\1\xbb"):
        client.sendall(message)
        yield client
        if _received(client)[1]:
            raise ConnectionError("SOCKS refusal")


def plain(
    size: int = 1024, chunked: bool = False, upload: int = 0, sites: int = 1, sessions: int = 0
) -> Client:
    def steps(port: int) -> Steps:
        with connect(port) as client:
            while True:
                n, more = next(_numbers), f"Content-Length: {upload}\r\n" if upload else ""
                host = f"site{n % sites}.test" if sites > 1 else TARGET
                if sessions:
                    login = b64encode(b"session-%d:x" % (n % sessions)).decode()
                    more += f"Proxy-Authorization: Basic {login}\r\n"
                url = f"http://{host}/{'chunks' if chunked else 'bytes'}/{size}"
                client.sendall(request(url, host, "POST" if upload else "GET", more) + bytes(upload))
                yield from reply(client, -1 if chunked else size)
                yield None

    return steps


def tunnels(size: int = 1024, hello: bool = False, socks: bool = False, sites: int = 1) -> Client:
    """A new tunnel for each exchange: a ClientHello and 1 KiB back, or a request and `size` bytes back."""

    def steps(port: int) -> Steps:
        while True:
            with connect(port) as client:
                yield from open_tunnel(
                    client, f"site{next(_numbers) % sites}.test" if sites > 1 else TARGET, socks
                )
                client.sendall(client_hello() if hello else request(f"/bytes/{size}"))
                if hello:
                    yield client
                    _received(client)
                else:
                    yield from reply(client, size)
            yield None

    return steps


def open_tls(port: int, host: str, tls: ssl.SSLContext) -> ssl.SSLSocket:
    client = connect(port)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    finish(open_tunnel(client, host))
    return tls.wrap_socket(client, server_hostname=host)


def https(host: str, tls: ssl.SSLContext, size: int = 1024, upload: int = 0) -> Client:
    """Requests on kept connections. These outlast a turn, so that no handshake is measured."""
    kept: dict[int, list[ssl.SSLSocket]] = defaultdict(list)
    method, more = ("POST", f"Content-Length: {upload}\r\n") if upload else ("GET", "")
    message = request(f"/bytes/{size}", host, method, more) + bytes(upload)

    def steps(port: int) -> Steps:
        client = kept[port].pop() if kept[port] else open_tls(port, host, tls)
        try:
            while True:
                client.sendall(message)
                for waits_on in (answer := reply(client, size)):  # noqa: UP028  `yield from` would close it
                    yield waits_on
                yield None
        except GeneratorExit:
            finish(answer)
            kept[port].append(client)

    return steps


def failures(port: int) -> Steps:
    while True:
        with connect(port) as client:
            client.sendall(b"CONNECT refused.test:443 HTTP/1.1\r\nHost: refused.test:443\r\n\r\n")
            yield client
            if _received(client)[9] not in b"45":
                raise ConnectionError("a refused tunnel was opened")
        yield None


def drive(
    client: Client, port: int, clients: int, seconds: float, most: float = float("inf")
) -> tuple[int, float]:
    """Returns how many pieces of work were done, and in how long."""
    waiting: dict[int, Steps] = {}
    done, began = 0, time.monotonic()
    with closing(select.epoll()) as poll:

        def advance(steps: Steps, before: int | None) -> None:
            nonlocal done
            while (waits_on := next(steps)) is None:
                done += 1
            if before is not None:
                del waiting[before]
            waiting[waits_on.fileno()] = steps
            try:
                poll.register(waits_on, select.EPOLLIN)
            except FileExistsError:
                return

        for _ in range(clients):
            advance(client(port), None)
        while time.monotonic() < began + seconds and done < most:
            for descriptor, _ in poll.poll(0.5):
                advance(waiting[descriptor], descriptor)
    elapsed = time.monotonic() - began
    for steps in waiting.values():
        steps.close()
    return done, elapsed


def finish(steps: Iterator[socket.socket]) -> None:
    """Run one client's steps with blocking reads."""
    for _ in steps:
        pass


def _received(client: socket.socket) -> bytes:
    if not (data := client.recv(2**16)):
        raise ConnectionError("closed early")
    return data
