"""Asking an upstream for a tunnel. Each handshake leaves whatever follows its reply in the link."""

import asyncio
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failed, Failure, Kind, Stage
from gateway.policy.model.job import Job
from gateway.policy.model.spec import authority
from gateway.upstream.diagnosis import refusal
from gateway.upstream.heads import BadReply, basic, read_head
from gateway.upstream.link import Link

MAX_INTERIM = 16  # Without a limit, an upstream could send 1xx replies for ever.

_SOCKS5_ERRORS = {
    1: "general failure",
    2: "not allowed by its rules",
    3: "network unreachable",
    4: "host unreachable",
    5: "connection refused",
    6: "TTL expired",
    7: "command not supported",
    8: "address type not supported",
}


def proxy_authorization(attempt: Attempt) -> str:
    return f"Proxy-Authorization: Basic {basic(attempt.credentials)}\r\n" if attempt.credentials else ""


async def http_connect(job: Job, attempt: Attempt, link: Link) -> None:
    target = authority(job.host, job.port)
    request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{proxy_authorization(attempt)}\r\n"
    link.write_soon(request.encode())
    for _ in range(MAX_INTERIM):
        head = await read_head(link)
        if 200 <= head.status < 300:
            return
        if head.status > 100 and (failure := refusal(attempt, head, to_connect=True)):
            raise Failed(failure)
    raise BadReply("endless interim replies")


async def socks5(job: Job, attempt: Attempt, link: Link) -> None:
    """RFC 1928 and 1929. Names are always left to the upstream, so that they do not leak."""
    if not link.greeting:
        await greet_socks5(job, attempt, link)
    await _socks5_login(attempt, link)
    address = _ip(job.host)
    if address is None:
        target = b"\3" + _length_prefixed(job.host)
    else:
        target = (b"\1" if address.version == 4 else b"\4") + address.packed
    link.write_soon(b"\5\1\0" + target + job.port.to_bytes(2))
    version, code = await link.read_exactly(2)
    if version != 5:
        raise BadReply("not a SOCKS5 reply")
    if code:
        raise _failed(Kind.TUNNEL_REFUSED, f"SOCKS5 reply {code}: {_SOCKS5_ERRORS.get(code, 'unknown')}")
    _, kind, first = await link.read_exactly(3)
    if kind not in (1, 3, 4):
        raise BadReply(f"unknown SOCKS5 address type {kind}")
    await link.read_exactly({1: 3, 3: first, 4: 15}[kind] + 2)


async def greet_socks5(job: Job, attempt: Attempt, link: Link) -> None:
    link.write_soon(b"\5\2\0\2" if attempt.credentials else b"\5\1\0")
    try:
        link.greeting = await link.read_exactly(2)
    except EOFError, ConnectionError:
        raise BadReply("closed at the SOCKS5 greeting") from None  # The target cannot be the cause yet.
    if link.greeting[0] != 5:
        raise BadReply("not a SOCKS5 reply: is the scheme right?")


async def _socks5_login(attempt: Attempt, link: Link) -> None:
    method = link.greeting[1]
    if method == 2 and attempt.credentials:
        link.write_soon(b"\1" + b"".join(map(_length_prefixed, attempt.credentials)))
        if (await link.read_exactly(2))[1]:
            raise _failed(Kind.PROXY_AUTH, "SOCKS5: the username or password was rejected")
    elif method:
        raise _failed(Kind.PROXY_AUTH, "SOCKS5: none of our ways to log in was accepted")


async def socks4(job: Job, attempt: Attempt, link: Link) -> None:
    """SOCKS4 carries only IPv4 addresses, so a name is resolved here."""
    address = _ip(job.host)
    if not isinstance(address, IPv4Address):
        address = await link.in_time(_resolve_ipv4(job.host))
    await _socks4_request(job, attempt, link, address, b"")


async def socks4a(job: Job, attempt: Attempt, link: Link) -> None:
    if isinstance(_ip(job.host), IPv4Address):
        await socks4(job, attempt, link)
    else:
        await _socks4_request(job, attempt, link, IPv4Address(1), job.host.encode() + b"\0")


async def _socks4_request(job: Job, attempt: Attempt, link: Link, address: IPv4Address, name: bytes) -> None:
    user = attempt.credentials[0].encode() if attempt.credentials else b""
    link.write_soon(b"\4\1" + job.port.to_bytes(2) + address.packed + user + b"\0" + name)
    version, code = await link.read_exactly(2)
    if version not in (0, 4) or not 90 <= code <= 93:
        raise BadReply("not a SOCKS4 reply: is the scheme right?")
    if code == 91:
        raise _failed(Kind.TUNNEL_REFUSED, "SOCKS4 reply 91: rejected or failed")
    if code > 91:
        raise _failed(Kind.PROXY_AUTH, f"SOCKS4 reply {code}: the user id was rejected")
    await link.read_exactly(6)


async def _resolve_ipv4(host: str) -> IPv4Address:
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(host, None, family=socket.AF_INET, type=socket.SOCK_STREAM)
    except socket.gaierror, UnicodeError:
        raise _failed(Kind.TUNNEL_REFUSED, "SOCKS4 needs an IPv4 address, and the target has none") from None
    return IPv4Address(found[0][4][0])


def _ip(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host) if ":" in host or host[-1].isdigit() else None
    except ValueError:
        return None


def _length_prefixed(text: str) -> bytes:
    data = text.encode()
    if len(data) > 255:
        raise _failed(Kind.PROXY_AUTH, "SOCKS5 takes at most 255 bytes of username or password")
    return bytes([len(data)]) + data


def _failed(kind: Kind, detail: str) -> Failed:
    return Failed(Failure(kind, Stage.HANDSHAKE, detail))
