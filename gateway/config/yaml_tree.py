"""YAML, read so that `012345` and `no` stay text and every value knows its line.

The tree is built here, from the parser's events, because PyYAML's own composer is one C call: it would
hold the GIL, and so the event loop, for seconds on a large list.
"""

import sys
from collections.abc import Callable
from typing import Any

import yaml

from gateway.config.errors import ConfigError, show_key
from gateway.config.files import BAD_BYTE
from gateway.config.tree import MAX_DEPTH, Map, Seq, children

MAX_ALIASED = 5_000_000  # Aliases may expand to this many values in total.

_MAX_WITH_LINES = 20_000  # Past this many values, a key has only the line that its mapping starts on.

_Parser = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))


class YamlSyntaxError(ConfigError):
    """The text is not YAML at all, as opposed to YAML that is refused."""


def read_yaml(text: str, allow_bad_bytes: bool = False) -> Any:
    """A `Map`, a `Seq`, text, or None for a null or an empty document.

    A value that holds a bad byte is refused, unless the caller checks the values that it uses.
    """
    try:
        return _Builder(_Parser(text).get_event, allow_bad_bytes).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        source = "".join(text.split("\n", line)[line - 1 : line])
        hint = "; inside {...} or [...], put quotes around a ${VARIABLE}" if "${" in source else ""
        hint = "; indent with spaces, not tabs" if source.lstrip(" ").startswith("\t") else hint
        hint = (
            '; put quotes around a name that starts with *, as in "*":'
            if source.lstrip()[:1] == "*"
            else hint
        )
        raise YamlSyntaxError(f"line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise YamlSyntaxError("not valid YAML: it holds a control character; save it as UTF-8 text") from None


def _refuse(event: Any, why: str) -> ConfigError:
    return ConfigError(f"line {event.start_mark.line + 1}: {why}")


class _Builder:
    def __init__(self, next_event: Callable[[], Any], allow_bad_bytes: bool) -> None:
        self._next = next_event
        self._allow_bad_bytes = allow_bad_bytes
        self._anchors: dict[str, tuple[Any, int]] = {}  # Each is stored with the number of values in it.
        self._written = 0
        self._aliased = 0

    def document(self) -> Any:
        root = None
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, 0)
                if root is not None and value is not None:
                    raise _refuse(event, "a second YAML document starts here; only one is read")
                root = root if value is None else value
        return root

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._alias(event)
        if event.tag and not event.tag.startswith("tag:yaml.org,"):
            raise _refuse(event, "put quotes around a value that starts with !")
        if depth > MAX_DEPTH:
            raise _refuse(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        before = self._written + self._aliased
        self._written += 1
        if kind is yaml.ScalarEvent:
            if not self._allow_bad_bytes and BAD_BYTE in event.value:
                raise _refuse(event, "a value holds a byte that is not UTF-8; save the file as UTF-8")
            value = None if event.value in _NULLS and event.implicit[0] else event.value
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = self._sequence(depth + 1)
        if event.anchor:
            if value is None:
                raise _refuse(event, "put quotes around a value that starts with &")
            self._anchors[event.anchor] = value, self._written + self._aliased - before
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _refuse(event, "this alias has no anchor; put quotes around a value that starts with *")
        value, size = self._anchors[event.anchor]
        self._aliased += size
        if self._aliased > MAX_ALIASED:
            raise _refuse(event, f"aliases expand past the limit of {MAX_ALIASED:,} values")
        return value

    def _sequence(self, depth: int) -> Seq:
        items = Seq()
        items.lines = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            items.lines.append(event.start_mark.line + 1)
            items.append(self._value(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        pairs = Map()
        pairs.lines = []
        bases: list[Any] = []
        merged_at = 0
        while type(event := self._next()) is not yaml.MappingEndEvent:
            line = event.start_mark.line + 1
            if type(event) is not yaml.ScalarEvent:
                raise _refuse(event, "a key must be text; put quotes around a value that starts with { or [")
            key = sys.intern(event.value)
            if not self._allow_bad_bytes and BAD_BYTE in key:
                raise _refuse(event, "a key holds a byte that is not UTF-8; save the file as UTF-8")
            if key in pairs:
                raise _refuse(event, f"the key '{show_key(key)}' is given twice")
            value = self._value(self._next(), depth)
            if key == "<<":
                merged_at = line
                bases += value if isinstance(value, Seq) else [value]
                if not all(isinstance(base, dict) for base in bases):
                    raise _refuse(event, "only mappings can be merged with <<")
            else:
                pairs[key] = value
                pairs.lines.append(line)
        for base in bases:
            for name, value, line in children(base, merged_at):
                if name not in pairs:
                    pairs[str(name)] = value
                    pairs.lines.append(line)
        # The garbage collector skips a plain dict of text, but would stall on 100,000 of these.
        return dict(pairs) if depth > 1 and self._written > _MAX_WITH_LINES else pairs
