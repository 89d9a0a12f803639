"""Reading a client's request: whom it wants, who is asking, and what is to be passed on."""

import hmac
import re
from binascii import a2b_base64
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv6Address
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

from aiohttp.http import RawRequestMessage
from yarl import URL

from gateway.policy.model.failures import Refused
from gateway.policy.model.options import NO_OPTIONS, Options
from gateway.policy.model.session import Visitor
from gateway.policy.model.spec import Credentials, authority
from gateway.proxy.username import parse_options
from gateway.upstream.request import Profile, Request

_URL = re.compile(r"(https?|wss?)://(?:[^/?#]*@)?([^/?#]*)([^#]*)", re.IGNORECASE)
_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([^:\[\]]+))(?::(\d{0,5}))?", re.ASCII)
_NAME = re.compile(r"[\w-]{1,63}(?:\.[\w-]{1,63})*\.?", re.ASCII)
_HOP_BY_HOP = frozenset({b"connection", b"keep-alive", b"te", b"upgrade"})
_FRAMING = frozenset({b"content-length", b"transfer-encoding", b"host"})


class Target(NamedTuple):
    host: str
    port: int


@dataclass(slots=True)
class Decrypted:
    """What the requests on one decrypted connection share."""

    target: Target
    server_name: str  # from the ClientHello, or else the target's host
    options: Options
    visitor: Visitor
    profile: Profile


def checked_target(host: str, port: int) -> Target:
    """The host goes into handshakes and logs, so it must be no more than a name or an address."""
    try:
        valid = (
            "%" not in host and IPv6Address(host)
            if ":" in host
            else len(host) < 255 and _NAME.fullmatch(host)
        )
    except ValueError:
        valid = False
    if not valid or not 0 < port < 65536:
        raise Refused(400, "the target needs a valid host name or address, and a port from 1 to 65535")
    return Target(host, port)


@lru_cache(maxsize=1024)
def target_of(text: str, default_port: int = 0) -> Target:
    if not (parts := _AUTHORITY.fullmatch(text)):
        return checked_target("", 0)
    return checked_target(parts[1] or parts[2], int(parts[3]) if parts[3] else default_port)


def forwarded(message: RawRequestMessage) -> tuple[Target, Request]:
    """The request as the target should get it: everything but the hop-by-hop fields."""
    target, host, request = _addressed(message.method, message.path)
    if "Authorization" in message.headers:
        request.private = logs_connection_in(message.headers["Authorization"])
    return target, _with_fields(request, message, host)


def forwarded_inside(decrypted: Decrypted, message: RawRequestMessage) -> tuple[str, Request]:
    """As `forwarded`, but it goes where its connection goes. Returns the host that the request names."""
    path, name, port = message.path, decrypted.server_name, decrypted.target.port
    if path[0] not in "/*":
        raise Refused(400, "a request inside TLS must name a path: to reach a proxy, set `intercept: false`")
    host = message.headers.get("Host") or authority(name, port)
    request = _with_fields(Request(message.method, host + path, path, (), name), message, host)
    return target_of(host, port).host, request


def _with_fields(request: Request, message: RawRequestMessage, host: str) -> Request:
    headers = message.headers
    upgrade = request.upgrade = headers["Upgrade"].lower() if message.upgrade else None
    fields = message.raw_headers if "Host" in headers else ((b"Host", host.encode()), *message.raw_headers)
    connection = ",".join(headers.getall("Connection", ()))
    is_kept = _kept(tuple(map(itemgetter(0), fields)), connection, bool(upgrade))
    request.fields = [*compress(fields, is_kept)]
    return request


def logs_connection_in(authorization: str) -> bool:
    return authorization.lower().startswith(("ntlm", "negotiate"))


def own_request(url: str) -> tuple[Target, Request]:
    """A health check's request."""
    try:
        target, host, request = _addressed("GET", str(URL(url)))
    except ValueError, IndexError:  # yarl raises either.
        raise Refused(400, "the URL to check with is not valid") from None
    request.fields = (b"Host", host.encode()), (b"User-Agent", b"rotagate"), (b"Accept", b"*/*")
    return target, request


def _addressed(method: str, url: str) -> tuple[Target, str, Request]:
    if not (parts := _URL.match(url)):
        raise Refused(400, "only http:// and https:// URLs can be fetched")
    scheme, host, path = parts.groups()
    tls = len(scheme) > 2 and scheme[-1] in "sS"
    if path[:1] != "/":
        path = "*" if not path and method == "OPTIONS" else "/" + path
    target = target_of(host, 443 if tls else 80)
    return target, host, Request(method, parts[0], path, (), target.host if tls else None)


@lru_cache(maxsize=256)
def _kept(names: tuple[bytes, ...], connection: str, is_upgrade: bool) -> list[bool]:
    """Which of these fields are end-to-end. A client repeats its names, so this is worked out once."""
    named = {name.strip().lower().encode(errors="replace") for name in connection.split(",")}
    dropped = _HOP_BY_HOP - {b"connection", b"upgrade"} if is_upgrade else _HOP_BY_HOP | (named - _FRAMING)
    return [name not in dropped and not name.startswith(b"proxy-") for name in map(bytes.lower, names)]


@lru_cache(maxsize=1024)
def basic_credentials(header: str) -> Credentials:
    scheme, _, token = header.partition(" ")
    try:
        if scheme.lower() == "basic":
            username, _, password = a2b_base64(token).decode(errors="replace").partition(":")
            return username, password
    except ValueError:
        pass
    raise Refused(407, "Proxy-Authorization must use the Basic scheme")


def authorised(credentials: Credentials | None, password: str | None, *, always_ask: bool) -> Options:
    if credentials is None:
        if password or always_ask:
            raise Refused(407, "this port needs a proxy username and password")
        return NO_OPTIONS
    if password and not hmac.compare_digest(credentials[1].encode(), password.encode()):
        raise Refused(407, "wrong proxy password")
    return parse_options(credentials[0])
