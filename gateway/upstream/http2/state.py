"""jh2's state of one connection, made fit for a proxy. Only this and `frames.py` lean on its internals."""

from collections.abc import Mapping, Sequence
from typing import Any

from jh2.config import H2Configuration
from jh2.connection import ALTERNATIVE_HPACK, AllowedStreamIDs, H2Connection, OversizedHeaderListError
from jh2.events import TrailersReceived
from jh2.exceptions import DenialOfServiceError, ProtocolError, TooManyStreamsError
from jh2.hpack import NeverIndexedHeaderTuple
from jh2.settings import SettingCodes, Settings
from jh2.stream import H2Stream, StreamInputs

from gateway.upstream.http2.fields import Field
from gateway.upstream.http2.frames import DATA, END_STREAM, IncomingFrames, Priority, frame, head_frames

MAX_STREAMS = 256
MAX_CLOSED = 4 * MAX_STREAMS  # These are remembered, since frames for them may still be on the way.
MAX_FIELDS = 256 * 1024  # the size of one message's header fields, once they are decompressed
# These hold until a peer says otherwise (RFC 9113, section 6.5.2). jh2 starts from Chrome's instead.
DEFAULTS = {
    SettingCodes.HEADER_TABLE_SIZE: 4096,
    SettingCodes.INITIAL_WINDOW_SIZE: 65535,
    SettingCodes.MAX_FRAME_SIZE: 16384,
}


class _AlwaysOpen:
    """jh2's own state machine refuses every frame after a GOAWAY, though open streams may still finish."""

    def process_input(self, input: object) -> list[Any]:
        return []


class State(H2Connection):  # type: ignore[misc]
    def __init__(self, settings: Mapping[int, int], *, is_client: bool) -> None:
        """`settings` are those that we send. jh2 would reorder them, so the caller writes that frame."""
        # Fields must pass unchanged, and a bad one must fail only its own stream, so `fields.py` checks them.
        config = H2Configuration(
            client_side=is_client, validate_inbound_headers=False, normalize_inbound_headers=False
        )
        super().__init__(config)
        self.state_machine = _AlwaysOpen()
        self.remote_settings = Settings(not is_client, DEFAULTS)
        self.local_settings = Settings(is_client, {**DEFAULTS, **settings})
        self.max_inbound_frame_size = self.local_settings.max_frame_size
        self.decoder.max_allowed_table_size = max(4096, self.local_settings.header_table_size)
        self.decoder.max_header_list_size = MAX_FIELDS
        self.incoming_buffer = IncomingFrames(server=not is_client)
        self._closed_streams: dict[int, object] = {}
        self._peers_ids = AllowedStreamIDs.EVEN if is_client else AllowedStreamIDs.ODD

    @property
    def has_data_to_send(self) -> bool:
        return bool(self._data_to_send)

    def clear_outbound_data_buffer(self) -> None:
        """jh2 calls this at a GOAWAY, and would lose frames of the streams that go on."""

    def _terminate_connection(self, error_code: int) -> None:
        """The caller sends the GOAWAY, with the reason."""

    def _open_streams(self, remainder: int) -> int:
        """Counting also forgets the streams that have closed, but for how the latest did."""
        count: int = super()._open_streams(remainder)
        if len(self._closed_streams) > 2 * MAX_CLOSED:
            self._closed_streams = dict(list(self._closed_streams.items())[-MAX_CLOSED:])
        return count

    def open_stream(self, stream_id: int, ids: int = AllowedStreamIDs.ODD) -> H2Stream:
        """jh2 would count all streams for each new one."""
        if len(self.streams) >= MAX_STREAMS and self._open_streams(stream_id % 2) >= MAX_STREAMS:
            raise TooManyStreamsError("too many streams are open")
        return self._begin_new_stream(stream_id, ids)

    # jh2's own ways to do the rest check and scan every message again, which doubles the cost of HTTP/2.

    def _receive_headers_frame(self, received: Any) -> tuple[list[Any], list[Any]]:
        fields, is_last = self._decode(received.data), "END_STREAM" in received.flags
        stream = self.streams.get(received.stream_id) or self.open_stream(received.stream_id, self._peers_ids)
        step, is_interim = stream.state_machine.process_input, _is_interim(fields)
        events = step(StreamInputs.RECV_INFORMATIONAL_HEADERS if is_interim else StreamInputs.RECV_HEADERS)
        head = events[0]
        head.headers = fields
        if is_interim if is_last else isinstance(head, TrailersReceived):
            raise ProtocolError("trailers must end a stream, and an interim reply must not")
        if is_last:
            events += step(StreamInputs.RECV_END_STREAM)
        if "PRIORITY" in received.flags:
            _, [head.priority_updated] = self._receive_priority_frame(received)
        return [], events

    def _decode(self, block: bytes) -> Sequence[Field]:
        try:
            fields: list[Any] = self.decoder.decode(block, True)
        except OversizedHeaderListError:
            raise DenialOfServiceError("the header fields are too large") from None
        except BaseException as error:  # The decoder is in Rust, whose panics are not of `Exception`.
            raise ProtocolError("the header fields cannot be decoded") from error
        if not ALTERNATIVE_HPACK:
            return fields
        return [NeverIndexedHeaderTuple(n, v) if is_secret else (n, v) for n, v, is_secret in fields]

    def send_head(
        self, stream_id: int, fields: Sequence[Field], is_last: bool, priority: Priority | None = None
    ) -> None:
        step = self._get_stream_by_id(stream_id).state_machine.process_input
        step(StreamInputs.SEND_INFORMATIONAL_HEADERS if _is_interim(fields) else StreamInputs.SEND_HEADERS)
        if is_last:
            step(StreamInputs.SEND_END_STREAM)
        block = self.encoder.encode([(f[0], f[1], type(f) is NeverIndexedHeaderTuple) for f in fields])
        self._data_to_send += head_frames(stream_id, block, is_last, priority, self.max_outbound_frame_size)

    def send_content(self, stream_id: int, content: memoryview, start: int, most: int, is_last: bool) -> int:
        """One frame, with as much from `start` on as the peer's windows allow. Returns how much that is."""
        stream = self._get_stream_by_id(stream_id)
        windows = self.outbound_flow_control_window, stream.outbound_flow_control_window
        size = min(len(content) - start, most, self.max_outbound_frame_size, *windows)
        if size <= 0:
            return 0
        step, flags = stream.state_machine.process_input, 0
        step(StreamInputs.SEND_DATA)
        if is_last and start + size == len(content):
            step(StreamInputs.SEND_END_STREAM)
            flags = END_STREAM
        self.outbound_flow_control_window -= size
        stream.outbound_flow_control_window -= size
        self._data_to_send += frame(DATA, flags, stream_id, content[start : start + size])
        return size


def _is_interim(fields: Sequence[Field]) -> bool:
    return bool(fields) and fields[0][0] == b":status" and fields[0][1].startswith(b"1")
