"""HTTP/2's header fields: checking them, and turning them into HTTP/1.1's lines and back."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import itemgetter

from gateway.upstream.heads import BadReply, Head, head_from

Field = tuple[bytes, bytes]

CONNECTION_SPECIFIC = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
)
_NAME = re.compile(rb"[-a-z0-9!#$%&'*+.^_`|~]+")
_LINE = re.compile(rb"\n([-\w!#$%&'*+.^`|~]++):[ \t]*+(.*)")
_name, _value = itemgetter(0), itemgetter(1)


class Malformed(BadReply):
    """A message breaks RFC 9113, section 8.1.1. In HTTP/1.1 it could be read as another message."""


def checked(fields: Sequence[Field], pseudo: frozenset[bytes] = frozenset()) -> dict[bytes, bytes]:
    """The fields by name, provided that they are well formed and start with just these pseudo-headers."""
    _check_names(tuple(map(_name, fields)), pseudo)
    by_name, text = dict(fields), b"".join(map(_value, fields))
    if text.translate(None, b"\0\r\n") != text:
        raise Malformed("a header's value holds CR, LF or NUL")
    length = by_name.get(b"content-length")
    if length is not None and not (length.isdigit() and len(length) < 20):
        raise Malformed("invalid Content-Length")
    return by_name


@lru_cache(maxsize=256)
def _check_names(names: tuple[bytes, ...], pseudo: frozenset[bytes]) -> None:
    """A peer repeats its names, so each list is checked once."""
    if pseudo != set(names[: len(pseudo)]):
        raise Malformed("a pseudo-header is missing, repeated or out of place")
    others = names[len(pseudo) :]
    if not all(map(_NAME.fullmatch, others)) or not CONNECTION_SPECIFIC.isdisjoint(others):
        raise Malformed("a header's name is not allowed in HTTP/2")
    if others.count(b"content-length") > 1:
        raise Malformed("Content-Length is repeated")


def head_of(fields: Sequence[Field]) -> Head:
    """For a response's fields that have been checked."""
    headers = fields[1:]
    head = head_from([b"HTTP/1.1 %b " % fields[0][1], *map(b": ".join, headers)], tuple(map(_name, headers)))
    if len(head.lines) == len(fields):  # None has been dropped.
        head.fields = headers
    return head


def as_lines(fields: Iterable[Field]) -> bytes:
    return b"".join(map(b"%b: %b\r\n".__mod__, fields))


def as_fields(lines: Iterable[bytes]) -> list[Field]:
    """Lines that HTTP/2 does not allow are left out, since they would fail the whole message."""
    return [
        (lower, value.rstrip())
        for name, value in _LINE.findall(b"\n".join((b"", *lines)).replace(b"\0", b" "))
        if (lower := name.lower()) not in CONNECTION_SPECIFIC
    ]
