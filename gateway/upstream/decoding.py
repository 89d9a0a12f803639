"""Reading the start of a compressed body, in bounded time and memory."""

import zlib
from collections.abc import Callable
from compression import zstd

import brotli  # type: ignore[import-untyped]

MAX_CODINGS = 3
_ZSTD_LIMITS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}  # 8 MB, as in RFC 9659


def _inflate(data: bytes, limit: int) -> bytes:
    return zlib.decompressobj(wbits=32 + zlib.MAX_WBITS).decompress(data, limit)


_DECODERS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": _inflate,
    "x-gzip": _inflate,
    "deflate": _inflate,
    "br": lambda data, limit: brotli.Decompressor().process(data, output_buffer_limit=limit),
    "zstd": lambda data, limit: zstd.ZstdDecompressor(options=_ZSTD_LIMITS).decompress(data, limit),
}


def decoded(data: bytes, content_encoding: str, limit: int) -> bytes:
    """At most `limit` bytes from the start of the body. One that cannot be decoded is returned as it is."""
    for coding in reversed(content_encoding.lower().split(",")[-MAX_CODINGS:]):
        try:
            if decode := _DECODERS.get(coding.strip()):
                data = decode(data, limit)
        except zlib.error, brotli.error, zstd.ZstdError:
            break
    return data[:limit]
