"""From a path to bytes, and from bytes to text."""

import json
import sys
from pathlib import Path

from gateway.config.errors import ConfigError

MAX_BYTES = 64 * 2**20
STDIN = Path("-")


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def read_bytes(path: Path) -> bytes:
    """Reads one byte past the limit at most, which is enough for `decode` to refuse it."""
    try:
        if path == STDIN:
            return sys.stdin.buffer.read(MAX_BYTES + 1)
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from None


def decode(data: bytes) -> str:
    """The text, with every line ending as a line feed."""
    if len(data) > MAX_BYTES:
        raise ConfigError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"line {line}: not UTF-8 or UTF-16 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
