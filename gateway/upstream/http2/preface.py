"""The frames that a client sends before its first request. Sites tell clients apart by them."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from jh2.hyperframe.frame import SettingsFrame
from jh2.settings import SettingCodes

MAGIC = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Priority(NamedTuple):
    weight: int
    depends_on: int
    is_exclusive: bool


class Preface(NamedTuple):
    """The defaults are for a client that speaks HTTP/1.1 to us."""

    settings: tuple[tuple[int, int], ...] = ((SettingCodes.ENABLE_PUSH, 0),)
    window_update: int = 0
    priorities: tuple[tuple[int, Priority], ...] = ()  # by stream
    first_stream: int = 1


def settings_frame(settings: Iterable[tuple[int, int]]) -> bytes:
    """jh2 would cut each identifier to eight bits."""
    body = b"".join(struct.pack("!HL", *setting) for setting in settings)
    return len(body).to_bytes(3) + struct.pack("!BBL", SettingsFrame.type, 0, 0) + body
