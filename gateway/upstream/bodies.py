"""Where a response's body ends."""

import re
import sys

from gateway.upstream.heads import MAX_HEAD, BadReply, Head, has_body
from gateway.upstream.http2.fields import as_lines
from gateway.upstream.http2.stream import Stream

_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[^\r]*)?")
_NEXT_CHUNK = re.compile(rb"\r\n([1-9A-Fa-f][0-9A-Fa-f]{0,7})\r\n")


class Body:
    """Turns the bytes that arrive into content. The base class reads until the connection closes."""

    length: int | None = None
    chunked = False
    done = False
    surplus = False  # Bytes came after the end, so the connection must not be reused.
    trailers = b""

    def feed(self, data: bytes) -> bytes:
        return data

    def end(self) -> None:
        """The connection has closed."""
        self.done = True


class Sized(Body):
    def __init__(self, length: int) -> None:
        self.length = self.left = length
        self.done = not length

    def feed(self, data: bytes) -> bytes:
        if len(data) >= self.left:
            self.done, self.surplus, data = True, len(data) > self.left, data[: self.left]
        self.left -= len(data)
        return data

    def end(self) -> None:
        raise EOFError(f"closed with {self.left} of {self.length} bytes to come")


class Chunked(Body):
    """RFC 9112, section 7.1. Lines may end in a bare LF, which browsers accept and llhttp cannot."""

    chunked = True

    def __init__(self) -> None:
        self._left_in_chunk = 0
        self._partial_line = b""
        self._read_line = Chunked._read_size

    def feed(self, data: bytes) -> bytes:
        data, at, pieces = self._partial_line + data, 0, []
        view, size = memoryview(data), len(data)
        while at < size and not self.done:
            if self._left_in_chunk:
                end = min(at + self._left_in_chunk, sys.maxsize)
                # Most chunks are followed at once by a plain size line, which is read in one step.
                while following := _NEXT_CHUNK.match(data, end):
                    pieces.append(view[at:end])
                    at = following.end()
                    end = at + int(following[1], 16)
                pieces.append(view[at:end])
                self._left_in_chunk, at = max(0, end - size), end
            elif (end := data.find(b"\n", at)) >= 0:
                self._read_line(self, data[at:end].removesuffix(b"\r"))
                at = end + 1
            else:
                break
        self._partial_line = data[at:]
        if self.done:
            self.surplus = bool(self._partial_line)
        elif len(self._partial_line) + len(self.trailers) > MAX_HEAD:
            raise BadReply("endless chunk framing")
        return b"".join(pieces)

    def end(self) -> None:
        raise EOFError("closed before the last chunk")

    def _read_size(self, line: bytes) -> None:
        if not (size := _CHUNK_SIZE.fullmatch(line)):
            raise BadReply("malformed chunk size")
        self._left_in_chunk = int(size[1], 16)
        self._read_line = Chunked._read_chunk_end if self._left_in_chunk else Chunked._read_trailer

    def _read_chunk_end(self, line: bytes) -> None:
        if line:
            raise BadReply("a chunk is longer than its size")
        self._read_line = Chunked._read_size

    def _read_trailer(self, line: bytes) -> None:
        if not line:
            self.done = True
        elif b":" in line and b"\r" not in line:
            self.trailers += line + b"\r\n"
        else:
            raise BadReply("malformed trailer")


class Framed(Body):
    """The content of an HTTP/2 stream. With no declared length, an HTTP/1.1 client gets it in chunks."""

    def __init__(self, stream: Stream, head: Head, method: str) -> None:
        self._stream = stream
        if not has_body(method, head.status):
            self.length = 0
        elif stream.left is not None:
            self.length = stream.left + len(stream.buffer)
        else:
            self.chunked = True
            head.lines.append(b"Transfer-Encoding: chunked")
        self.feed(b"")

    def feed(self, data: bytes) -> bytes:
        stream = self._stream
        if stream.eof and not (stream.error or stream.buffer):
            self.done, self.trailers = True, as_lines(stream.trailers) if stream.trailers else b""
        return b"" if self.length == 0 else data


def body_of(head: Head, method: str) -> Body:
    """RFC 9112, section 6.3."""
    if not has_body(method, head.status):
        return Sized(0)
    noted = head.noted
    if "transfer-encoding" in noted:
        if "content-length" in noted:
            head.drop("content-length")
            head.keep_alive = False
        if noted["transfer-encoding"].rpartition(",")[2].strip().lower() == "chunked":
            return Chunked()
    elif (length := noted.get("content-length")) is not None:
        if "," in length and len(values := {value.strip() for value in length.split(",")}) == 1:
            length = values.pop()
            head.drop("content-length")
            head.lines.append(b"Content-Length: " + length.encode("latin-1"))
        if not (length.isascii() and length.isdigit() and len(length) < 20):
            raise BadReply("invalid Content-Length")
        return Sized(int(length))
    head.keep_alive = False
    return Body()
