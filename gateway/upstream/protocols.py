"""How each protocol is spoken. To add a scheme, add it to `SCHEMES`, and here if its protocol is new."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.job import Job
from gateway.policy.model.spec import SCHEMES, Spec
from gateway.upstream import handshakes
from gateway.upstream.link import Link

type Handshake = Callable[[Job, Attempt, Link], Awaitable[None]]


class Protocol(NamedTuple):
    handshake: Handshake  # It asks for a tunnel.
    screening: bytes | None = None  # Any working proxy answers this by itself, with no target and no login.
    greet: Handshake | None = None  # the start of the handshake that needs no target and no login
    forwards: bool = False  # It takes plain HTTP requests without a tunnel.
    resolves_here: bool = False  # The gateway must look up the target's name.


_OPTIONS = b"OPTIONS * HTTP/1.1\r\nHost: localhost\r\nMax-Forwards: 0\r\nConnection: close\r\n\r\n"

PROTOCOLS = {
    "http": Protocol(handshakes.http_connect, _OPTIONS, forwards=True),
    "socks4": Protocol(handshakes.socks4, resolves_here=True),
    "socks4a": Protocol(handshakes.socks4a),
    "socks5": Protocol(handshakes.socks5, b"\5\1\0", handshakes.greet_socks5),
}


def protocol_of(spec: Spec) -> Protocol:
    return PROTOCOLS[SCHEMES[spec.scheme].protocol]
