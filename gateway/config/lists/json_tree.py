"""JSON, read so that numbers stay text and the entries of a list know their lines.

The outer arrays and objects are walked here, and each entry is left to the standard decoder. One call
for the whole document would tell no lines, and would hold the GIL for as long as it took.
"""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from gateway.config.errors import ConfigError
from gateway.config.tree import MAX_DEPTH, Map, Seq

_GAP = re.compile(r"(?:\s++|//[^\n]*+)*+")
_WALKED_OBJECTS = 3  # levels of objects, as in {"data": {"list": {...}}}, that are taken for wrappers


def _share_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Saves memory, and as Python code it lets other threads run in the middle of a large value."""
    return {sys.intern(key): value for key, value in pairs}


_DECODER = json.JSONDecoder(object_pairs_hook=_share_keys, parse_int=str, parse_float=str, parse_constant=str)


def read_json_line(line: str) -> Any:
    """The value that fills this line, or None if there is no such value."""
    try:
        return _DECODER.decode(line.strip().removesuffix(","))
    except (ValueError, RecursionError):
        return None


def read_json(text: str, start: int) -> Seq:
    """Every value from `start` on: there are several when a vendor's pages were saved to one file."""
    walker = _Walker(text, start)
    try:
        return walker.sequence(closer="", depth=0)
    except json.JSONDecodeError as error:
        why = "it ends too soon" if error.pos >= len(text.rstrip()) else error.msg.removesuffix(" at").lower()
        raise ConfigError(f"line {error.lineno}, column {error.colno}: not valid JSON: {why}") from None
    except RecursionError:
        raise ConfigError(f"nested deeper than the limit of {MAX_DEPTH} levels") from None


class _Walker:
    def __init__(self, text: str, start: int) -> None:
        self._text = text
        self._at = start
        self._line = 1
        self._counted = 0  # how far `_line` has been counted

    def sequence(self, closer: str, depth: int) -> Seq:
        items = Seq()
        items.lines = []
        for line in self._members(closer):
            items.lines.append(line)
            items.append(self._value(depth, walk_object=not closer))
        return items

    def _mapping(self, depth: int) -> Map:
        pairs = Map()
        pairs.lines = []
        for line in self._members("}"):
            if self._peek() != '"':
                raise self._expected("a name in double quotes")
            key = self._value(depth, walk_object=False)
            if self._peek() != ":":
                raise self._expected("a colon")
            self._at += 1
            if key not in pairs:
                pairs.lines.append(line)
            pairs[key] = self._value(depth, walk_object=depth <= _WALKED_OBJECTS)
        return pairs

    def _value(self, depth: int, walk_object: bool) -> Any:
        if depth > MAX_DEPTH:
            raise RecursionError
        first = self._peek()
        if first == "[" or (first == "{" and walk_object):
            self._at += 1
            return self.sequence("]", depth + 1) if first == "[" else self._mapping(depth + 1)
        value, self._at = _DECODER.raw_decode(self._text, self._at)
        return value

    def _members(self, closer: str) -> Iterator[int]:
        """Stops at each member, for the caller to read it, and gives its line."""
        while self._peek() != closer:
            self._line += self._text.count("\n", self._counted, self._at)
            self._counted = self._at
            yield self._line
            following = self._peek()
            if following == ",":
                self._at += 1
            elif closer and following != closer:
                raise self._expected("a comma")
        self._at += 1

    def _peek(self) -> str:
        """The next character that means something, or "" at the end."""
        char = self._text[self._at : self._at + 1]
        if (char.isspace() or char == "/") and (gap := _GAP.match(self._text, self._at)):
            self._at = gap.end()
            return self._text[self._at : self._at + 1]
        return char

    def _expected(self, what: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(f"expecting {what}", self._text, self._at)
