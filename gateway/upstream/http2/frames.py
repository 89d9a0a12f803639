"""Frames as bytes. Nearly all are plain HEADERS and DATA, for which jh2's frame objects cost too much."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jh2.frame_buffer import FrameBuffer
from jh2.hyperframe.frame import DataFrame, Frame, HeadersFrame

DATA, HEADERS, SETTINGS, CONTINUATION = 0, 1, 4, 9
END_STREAM, END_HEADERS, PRIORITY = 0x1, 0x4, 0x20
_START = struct.Struct("!LBL")  # length and type, flags, stream
# These have no padding, priority or continuation, so the whole payload is their data.
_PLAIN = {
    (DATA, 0): (DataFrame, frozenset[str]()),
    (DATA, END_STREAM): (DataFrame, frozenset({"END_STREAM"})),
    (HEADERS, END_HEADERS): (HeadersFrame, frozenset({"END_HEADERS"})),
    (HEADERS, END_HEADERS | END_STREAM): (HeadersFrame, frozenset({"END_HEADERS", "END_STREAM"})),
}


class Priority(NamedTuple):
    weight: int
    depends_on: int
    is_exclusive: bool


def frame(kind: int, flags: int, stream_id: int, payload: bytes | memoryview) -> bytes:
    return _START.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def settings_frame(settings: Iterable[tuple[int, int]]) -> bytes:
    """jh2 would cut each identifier to eight bits."""
    return frame(SETTINGS, 0, 0, b"".join(struct.pack("!HL", *setting) for setting in settings))


def head_frames(stream_id: int, block: bytes, is_last: bool, priority: Priority | None, size: int) -> bytes:
    """A HEADERS frame, and as many CONTINUATION frames as it takes for none to be over `size`."""
    kind, flags, frames = HEADERS, END_STREAM if is_last else 0, b""
    if priority:
        parent = priority.depends_on | (2**31 if priority.is_exclusive else 0)
        flags, block = flags | PRIORITY, struct.pack("!LB", parent, priority.weight - 1) + block
    while len(block) > size:
        frames += frame(kind, flags, stream_id, block[:size])
        kind, flags, block = CONTINUATION, 0, block[size:]
    return frames + frame(kind, flags | END_HEADERS, stream_id, block)


class IncomingFrames(FrameBuffer):  # type: ignore[misc]
    _data_offset: int
    count = 0

    def __iter__(self) -> Iterator[Frame]:
        while self._data:
            if not self._headers_buffer:
                yield from self._plain_frames()
            if not (other := next(self, None)):
                return
            self.count += 1
            yield other

    def _plain_frames(self) -> Iterator[Frame]:
        """Up to the first that is anything else, or is wrong, which is left to jh2."""
        data, at = self._data, self._data_offset
        while (start := at + 9) <= len(data):
            word, flags, stream_id = _START.unpack_from(data, at)
            size, plain = word >> 8, _PLAIN.get((word & 0xFF, flags))
            at = start + size
            if not (plain and 0 < stream_id < 2**31 and size <= self.max_frame_size and at <= len(data)):
                return
            received: Any = object.__new__(plain[0])
            received.stream_id, received.flags, received.data = stream_id, plain[1], bytes(data[start:at])
            self._data_offset = at
            self.count += 1
            yield received
