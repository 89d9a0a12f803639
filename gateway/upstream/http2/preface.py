"""The frames that a client sends before its first request. Sites tell clients apart by them."""

from typing import NamedTuple

from jh2.settings import SettingCodes

from gateway.upstream.http2.frames import Priority

MAGIC = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Preface(NamedTuple):
    """The defaults are for a client that speaks HTTP/1.1 to us."""

    settings: tuple[tuple[int, int], ...] = ((SettingCodes.ENABLE_PUSH, 0),)
    window_update: int = 0
    priorities: tuple[tuple[int, Priority], ...] = ()  # by stream
    first_stream: int = 1
