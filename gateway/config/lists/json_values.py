"""JSON, read by the standard decoder, with numbers kept as text."""

import json
import re
import sys
from typing import Any

from gateway.config.errors import ConfigError, show_key
from gateway.config.lists.names import field_named
from gateway.config.tree import MAX_DEPTH, Seq

_GAP = re.compile(r"[\s,]*+")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Shares the keys. As Python code, it also lets other threads run in the middle of a large list."""
    found = {sys.intern(key): value for key, value in pairs}
    if len(found) < len(pairs):
        for key, value in pairs:
            if value is not found[key] and value != found[key] and field_named(key):
                raise ConfigError(f"the key '{show_key(key)}' is given twice in one object")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=str)


def read_json_line(line: str) -> Any:
    """The value that fills this line, or None if there is no such value."""
    try:
        return _DECODER.decode(line.strip().removesuffix(","))
    except ValueError, RecursionError:
        return None


def read_json(text: str, start: int) -> Seq:
    """Every value from `start` on: there are several when a vendor's pages were saved to one file."""
    try:
        return _values(text, start)
    except json.JSONDecodeError as error:
        why = "it ends too soon" if error.pos >= len(text.rstrip()) else error.msg.removesuffix(" at").lower()
        if text.startswith(("/", "]", "}"), error.pos):
            why += "; JSON has no comments or trailing commas"
        raise ConfigError(f"line {error.lineno}, column {error.colno}: not valid JSON: {why}") from None
    except RecursionError:
        raise ConfigError(f"nested deeper than the limit of {MAX_DEPTH} levels") from None


def _values(text: str, start: int) -> Seq:
    values = Seq()
    values.lines = []
    line, counted = 1, 0
    while start < len(text):
        line, counted = line + text.count("\n", counted, start), start
        value, end = _DECODER.raw_decode(text, start)
        values.append(value)
        values.lines.append(line)
        start = gap.end() if (gap := _GAP.match(text, end)) else end
    return values
