"""From a path to bytes, and from bytes to text."""

import sys
from pathlib import Path

from gateway.config.errors import ConfigError

MAX_BYTES = 64 * 2**20
STDIN = Path("-")
POSTGRES_PREFIXES = ("postgresql://", "postgres://")  # A state that starts with one of these is not a path.
BAD_BYTE = "\ufffd"  # `decode` gives this for a byte that is not text.
SAVE_AS_UTF8 = "save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')"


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


def read_certificates(path: Path) -> str:
    """The text of a PEM file that `ssl` accepts as roots."""
    import ssl  # It is imported here, so that a command that reads no certificate does not wait for it.

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        return path.read_bytes().decode("ascii", "ignore")
    except ssl.SSLError:
        raise ConfigError(f"{path} holds no certificate in PEM form") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def decode(data: bytes) -> str:
    """The text, in UTF-8 unless a byte-order mark says otherwise, with every line ending as a line feed."""
    # It is imported here, so that a command that reads no file does not wait for it.
    from w3lib.encoding import html_to_unicode

    if len(data) > MAX_BYTES:
        raise ConfigError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
    _, text = html_to_unicode("text/plain; charset=utf-8", data)
    return text.replace("\r\n", "\n").replace("\r", "\n")
