"""Response heads. Header lines are kept byte for byte; only those that we act on are decoded."""

import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from gateway.policy.model.spec import Credentials
from gateway.signs import SIGN_HEADERS
from gateway.upstream.link import Link
from gateway.upstream.vendors import REASON, STANDARD, WORDINGS

MAX_HEAD = 256 * 1024  # Chromium accepts this much.

_END = re.compile(rb"\n\r?\n")
_STATUS = re.compile(rb"HTTP/1\.([01]) ([1-9]\d\d)(?: [^\0]*)?")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_SPACE_BEFORE_COLON = re.compile(rb"(\n[^:\s]*+)[ \t]+:")
_NAME = re.compile(rb"\n([^:\s]++):")

_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "proxy-authentication-info", "upgrade"}
_OURS = {"rotagate-request", "rotagate-upstream"}
_FRAMING = {"content-length", "transfer-encoding"}
_VENDORS = {wording.header for wording in WORDINGS + STANDARD if wording.header}
_READ = {"retry-after", "content-type", "content-encoding", *SIGN_HEADERS, *_VENDORS}
_NOTED = {name.encode(): name for name in _HOP_BY_HOP | _OURS | _FRAMING | _READ}
_DROPPED = _HOP_BY_HOP | _OURS


class BadReply(Exception):
    """What came back does not follow the protocol."""


@dataclass(slots=True)
class Head:
    status: int
    lines: list[bytes]  # The status line comes first, then the end-to-end headers.
    noted: dict[str, str]  # These are the headers that we act on, by lower-case name.
    keep_alive: bool
    fields: Sequence[tuple[bytes, bytes]] = ()  # These are the same headers, if they came in HTTP/2.

    def values(self, name: bytes) -> list[str]:
        return [line.partition(b":")[2].decode("latin-1") for line in self.lines if _name_of(line) == name]

    def drop(self, *names: str) -> None:
        unwanted = {name.encode() for name in names}
        self.lines[1:] = [line for line in self.lines[1:] if _name_of(line) not in unwanted]


@lru_cache(maxsize=4096)
def basic(credentials: Credentials) -> str:
    return b64encode(":".join(credentials).encode()).decode()


def has_body(method: str, status: int) -> bool:
    """RFC 9110, section 6.4.1."""
    return method != "HEAD" and status >= 200 and status not in (204, 304)


def split_head(data: bytes, searched: int = 0) -> tuple[bytes, bytes] | None:
    """The head and what follows it, or None if more is needed. Junk is refused at its first bytes."""
    if not data.startswith(b"HTTP/1.") and not b"HTTP/1.".startswith(data):
        raise BadReply("not an HTTP reply: is the scheme right?")
    if end := _END.search(data, max(0, searched - 2), MAX_HEAD):
        return data[: end.start()], data[end.end() :]
    if len(data) >= MAX_HEAD:
        raise BadReply(f"the reply's head is over {MAX_HEAD // 1024} KiB")
    return None


def parse_head(raw: bytes) -> Head:
    lines, names = raw.splitlines(), tuple(_NAME.findall(raw))
    if len(names) != len(lines) - 1:
        lines, names = _repaired(raw)
    return head_from(lines, names)


def head_from(lines: list[bytes], names: tuple[bytes, ...]) -> Head:
    """`names` are those of the lines after the first."""
    first = lines[0]
    status, lines[0], is_http11 = _read_status(first)
    noted = {REASON: first[13:].decode("latin-1")} if status == 407 else {}
    places, dropped = _layout(names, status == 101)
    for place, start, name in places:
        text = lines[place][start:].strip().decode("latin-1")
        noted[name] = f"{noted[name]}, {text}" if name in noted else text
    for place in dropped:
        del lines[place]
    head = Head(status, lines, noted, is_http11)
    connection = (noted.get("connection") or noted.get("proxy-connection") or "").lower()
    if connection == "keep-alive":
        head.keep_alive = True
    elif connection and status != 101:
        options = {option.strip() for option in connection.split(",")}
        head.keep_alive = "close" not in options and (head.keep_alive or "keep-alive" in options)
        if named := options - _FRAMING - {"close", "keep-alive"}:
            head.drop(*named)
    return head


def _repaired(raw: bytes) -> tuple[list[bytes], tuple[bytes, ...]]:
    """RFC 9112, section 5, has a proxy remove folds, and spaces before a colon."""
    lines = _SPACE_BEFORE_COLON.sub(rb"\1:", _FOLD.sub(b" ", raw)).splitlines()
    if not all(b":" in line for line in lines[1:]):
        raise BadReply("a header line has no colon")
    return lines, tuple(line.partition(b":")[0] for line in lines[1:])


@lru_cache(maxsize=64)
def _read_status(line: bytes) -> tuple[int, bytes, bool]:
    """The status, the line as we send it on, and whether it came as HTTP/1.1."""
    if not (parts := _STATUS.fullmatch(line)):
        raise BadReply("malformed status line")
    return int(parts[2]), b"HTTP/1.1" + line[8:], parts[1] == b"1"


@lru_cache(maxsize=256)
def _layout(names: tuple[bytes, ...], is_upgrade: bool) -> tuple[list[tuple[int, int, str]], list[int]]:
    """Where the values that we act on are, and the lines to drop, last first. A site repeats its names."""
    known = ((place, len(name) + 1, _NOTED.get(name.lower())) for place, name in enumerate(names, 1))
    places = [(place, start, name) for place, start, name in known if name]
    unwanted = _OURS if is_upgrade else _DROPPED
    return places, [place for place, _, name in reversed(places) if name in unwanted]


async def read_head(link: Link) -> Head:
    """Whatever follows the head stays in the link."""
    data, searched = await link.read(), 0
    while not (parts := split_head(data, searched)):
        if not data or not (more := await link.read()):
            raise EOFError("closed in the middle of its reply" if data else "closed without a reply")
        data, searched = data + more, len(data)
    link.unread(parts[1])
    return parse_head(parts[0])


def _name_of(line: bytes) -> bytes:
    return line.partition(b":")[0].strip().lower()
