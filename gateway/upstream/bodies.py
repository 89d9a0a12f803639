"""Where a response's body ends."""

import httptools

from gateway.upstream.heads import MAX_HEAD, BadReply, Head


class Body:
    """Feed it what arrives and it returns the content. This one runs until the connection closes."""

    length: int | None = None
    chunked = False
    done = False
    surplus = False  # bytes came after the end, so the connection cannot be trusted again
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
    chunked = True

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._framing = 0  # bytes since the last content: chunk sizes, extensions and trailers
        self._in_body = False
        self.on_body = self._pieces.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._parser.feed_data(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        self._in_body = True

    def feed(self, data: bytes) -> bytes:
        assert self._parser
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            if not self.done:
                raise BadReply(f"malformed chunk: {error}") from None
            self.surplus = True
        content = b"".join(self._pieces)
        self._pieces.clear()
        self._framing = 0 if content else self._framing + len(data)
        if self._framing > MAX_HEAD:
            raise BadReply("endless chunk framing")
        if self.done:
            self._parser = None
        return content

    def end(self) -> None:
        raise EOFError("closed before the last chunk")

    def on_message_begin(self) -> None:
        if self.done:
            raise BadReply("a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_body:
            self.trailers += b"%b: %b\r\n" % (name, value)

    def on_message_complete(self) -> None:
        self.done = True


def body_of(head: Head, method: str) -> Body:
    """RFC 9112, section 6.3."""
    if method == "HEAD" or head.status in (101, 204, 304):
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
        if not (length.isascii() and length.isdigit() and len(length) < 20):
            raise BadReply("invalid Content-Length")
        return Sized(int(length))
    head.keep_alive = False
    return Body()
