"""jh2's state of one connection, made fit for a proxy. All that depends on jh2's internals is here."""

from collections.abc import Mapping
from typing import Any

from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.errors import ErrorCodes
from jh2.events import StreamReset
from jh2.exceptions import InvalidBodyLengthError
from jh2.settings import SettingCodes, Settings

MAX_STREAMS = 256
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
    MAX_CLOSED_STREAMS = 4 * MAX_STREAMS

    def __init__(self, settings: Mapping[int, int], *, is_client: bool) -> None:
        """`settings` are those that we send. jh2 would reorder them, so the caller writes that frame."""
        # Fields must pass unchanged, and a bad one must fail only its own stream, so `fields.py` checks them.
        config = H2Configuration(
            client_side=is_client,
            validate_inbound_headers=False,
            validate_outbound_headers=False,
            normalize_inbound_headers=False,
            normalize_outbound_headers=False,
        )
        super().__init__(config)
        self.state_machine = _AlwaysOpen()
        self.remote_settings = Settings(not is_client, DEFAULTS)
        self.local_settings = Settings(is_client, {**DEFAULTS, **settings})
        self.max_inbound_frame_size = self.local_settings.max_frame_size
        self.decoder.max_allowed_table_size = max(4096, self.local_settings.header_table_size)
        self.decoder.max_header_list_size = MAX_FIELDS
        self.frames_received = 0

    def clear_outbound_data_buffer(self) -> None:
        """jh2 calls this at a GOAWAY, and would lose frames of the streams that go on."""

    def _open_streams(self, remainder: int) -> int:
        """jh2 would go through all streams for each new one. Under the limit, an upper bound will do."""
        settings = self.remote_settings if self.config.client_side else self.local_settings
        if len(self.streams) < min(settings.max_concurrent_streams, MAX_STREAMS):
            return len(self.streams)
        return int(super()._open_streams(remainder))

    def _receive_frame(self, frame: Any) -> Any:
        self.frames_received += 1
        try:
            return super()._receive_frame(frame)
        except InvalidBodyLengthError:  # jh2 would end the whole connection.
            self.reset_stream(frame.stream_id, ErrorCodes.PROTOCOL_ERROR)
            reset = StreamReset()
            reset.stream_id, reset.error_code = frame.stream_id, ErrorCodes.PROTOCOL_ERROR
            return [reset]
