"""Reads a list of upstreams, telling its format from its content."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gateway.config.errors import ConfigError, ListError, Skipped
from gateway.config.files import BAD_BYTE, SAVE_AS_UTF8, decode, name_of, read_bytes
from gateway.config.lists.documents import Found, read_document
from gateway.config.lists.error_pages import (
    MAX_MENTIONED,
    is_error_document,
    refuse_error_text,
    refuse_markup,
)
from gateway.config.lists.fields import Entry, Unusable, read_scheme
from gateway.config.lists.json_values import read_json, read_json_line
from gateway.config.lists.shapes import says_more, shape_of_document, shape_of_text
from gateway.config.lists.text import read_text
from gateway.config.tree import children, discard
from gateway.policy.model.spec import Identity, Spec

__all__ = ["Listing", "Skipped", "expand", "read_file", "read_list"]

MAX_UPSTREAMS = 1_000_000
MAX_SKIPPED = 200_000
_MAX_UPSTREAMS_IN_MESSAGE = 2
_REASONS_SHOWN = 3
_SNIFFED = 2**18  # A YAML list is recognised only within this many characters.

# A list copied from a page or a chat may include code fences.
_FENCE = re.compile(r"^```\w*+$", re.MULTILINE)
_NOT_DIGITS = re.compile(r"[^0-9]++")
_PREAMBLE = re.compile(r"(?:\s++|(?:#|//)[^\n]*+)*+")
_JSON = re.compile(r'\{\s*+["}/]|\[\s*+(?:["\[\]/]|\{\s*+["}]|$)')
_JSON_LINES = re.compile(r"([^\n]{1,65536}+)\n\s*+[^\s\]}]")
_YAML_FLOW = re.compile(r"\{|\[\s*+[{']")
_YAML_START = re.compile(r"""---\s|%YAML|-\s|["']?[\w.-]++["']? *+:\s""")
_YAML_NESTS = re.compile(r"^ *+(?:-\s|[\w-]++: ++[\[{&]|(?:server|host): )", re.MULTILINE)
_YAML_RECORD = re.compile(r"^[ \t]*+(?:- ++\{|proxies: ++\[|(?:- ++)?(?:server|host): )", re.MULTILINE)

# These are the fields of an `Entry`.
_Row = tuple[str, str, range, str | None, str | None, str | None, str | None]


@dataclass(frozen=True, slots=True)
class Listing:
    specs: list[Spec]  # They are in the list's order, without repeats.
    skipped: list[Skipped]
    shape: frozenset[str] = frozenset()  # This is what a download says beside its upstreams: see `shapes`.

    @property
    def could_be_message(self) -> bool:
        return bool(self.shape) and len(self.specs) <= _MAX_UPSTREAMS_IN_MESSAGE

    def check_against(self, last: Listing) -> None:
        """Raise `ConfigError` if this list, which could be a message, should not replace `last`."""
        addresses = {spec.address for spec in self.specs}
        if says_more(self.shape, last.shape) and any(spec.address not in addresses for spec in last.specs):
            raise ConfigError(
                "it may be an error message: it has an address or two, and text that its last good list "
                "did not have; if it is a list, add #new to the URL"
            )


def read_list(data: bytes, *, scheme: str = "http", downloaded: bool = False) -> Listing:
    """`scheme` is for the lines that name none. Raises `ListError` past a limit, or if no line is usable.

    What was `downloaded` is sooner taken for an error message, since nobody has looked at it.
    """
    entries: list[_Row] = []
    skipped: list[Skipped] = []
    shape: set[str] = set()
    total = 0
    try:
        text = decode(data)
        for found in _find(text, read_scheme(scheme), downloaded, shape):
            if isinstance(found, Skipped):
                skipped.append(found)
                if len(skipped) > MAX_SKIPPED:
                    raise ConfigError(f"more unusable lines than the limit of {MAX_SKIPPED:,}")
            else:
                entries.append(found[:])  # The garbage collector need not visit a plain tuple.
                total += len(found.ports)
                if total > MAX_UPSTREAMS:
                    raise ConfigError(f"more upstreams than the limit of {MAX_UPSTREAMS:,}, counting ranges")
    except (ConfigError, Unusable) as error:
        raise ListError(str(error)) from None
    if not entries and ("\0" in text or (BAD_BYTE in text and not skipped)):
        raise ListError(f"not text in UTF-8, or in UTF-16 with a byte-order mark; {SAVE_AS_UTF8}")
    if not entries:
        more = [f"and {len(skipped) - _REASONS_SHOWN:,} more"] if len(skipped) > _REASONS_SHOWN else []
        reasons = "; ".join([*map(str, skipped[:_REASONS_SHOWN]), *more])
        raise ListError(f"no usable upstream in the list{f' ({reasons})' if reasons else ''}", skipped)
    return Listing(expand(_without_reverse_names(entries)), skipped, frozenset(shape))


def read_file(path: Path | str, scheme: str = "http") -> Listing:
    """As `read_list`, with errors that name the file. `-` is standard input."""
    path = Path(path)
    try:
        return read_list(read_bytes(path), scheme=scheme)
    except ConfigError as error:
        skipped = error.skipped if isinstance(error, ListError) else []
        raise ListError(f"{name_of(path)}: {error}", skipped) from None


def expand(entries: Iterable[_Row]) -> list[Spec]:
    specs: dict[Identity, Spec] = {}
    for scheme, host, ports, username, password, country, _ in entries:
        for port in ports:
            identity = scheme, host, port, username, password
            if identity not in specs:
                specs[identity] = Spec(scheme, host, port, username, password, country)
    return list(specs.values())


def _without_reverse_names(entries: list[_Row]) -> list[_Row]:
    """Where some row's host only spells its IP, the hosts are reverse DNS names, which need not resolve."""
    if not any(row[6] and _spells(row[1], row[6]) for row in entries):
        return entries
    return [(row[0], row[6], *row[2:]) if row[6] else row for row in entries]


def _spells(host: str, ip: str) -> bool:
    dotted = f".{_NOT_DIGITS.sub('.', host)}."
    return host == ip or f".{ip}." in dotted or f".{'.'.join(reversed(ip.split('.')))}." in dotted


def _find(text: str, scheme: str, downloaded: bool, shape: set[str]) -> Iterator[Found]:
    """Adds to `shape` as it reads."""
    if "```" in text:
        text = _FENCE.sub("", text)
    preamble = _PREAMBLE.match(text)
    start = preamble.end() if preamble else 0
    refuse_markup(text, start)
    if _JSON.match(text, start):
        if _is_json_lines(text, start):
            return _read_lines(text, scheme, downloaded, shape)
        return _read_documents(read_json(text, start), scheme, downloaded, shape)

    is_flow = _YAML_FLOW.match(text, start)
    if is_flow or (_YAML_START.match(text, start) and _YAML_NESTS.search(text, start, start + _SNIFFED)):
        # It is imported here, since most lists do not need it.
        from gateway.config.yaml_tree import YamlSyntaxError, read_yaml

        try:
            return _read_documents([read_yaml(text, allow_bad_bytes=True)], scheme, downloaded, shape)
        except YamlSyntaxError:
            # "Updated: today" and a bullet look like YAML too, but YAML with records is no good as lines.
            if is_flow or _YAML_RECORD.search(text, start, start + _SNIFFED):
                raise
    return _read_lines(text, scheme, downloaded, shape)


def _read_lines(text: str, scheme: str, downloaded: bool, shape: set[str]) -> Iterator[Found]:
    upstreams = 0
    for found in read_text(text, scheme):
        if isinstance(found, Entry):
            upstreams += 1
        yield found
    if 0 < upstreams <= MAX_MENTIONED:
        refuse_error_text(text, downloaded)
    if downloaded:
        shape.update(shape_of_text(text))


def _read_documents(
    documents: list[object], scheme: str, downloaded: bool, shape: set[str]
) -> Iterator[Found]:
    for _, document, line in children(documents, 1):
        upstreams = 0
        for found in read_document(document, scheme, line):
            if isinstance(found, Entry):
                upstreams += 1
            yield found
        if upstreams <= MAX_MENTIONED and is_error_document(document, downloaded):
            raise ConfigError("no usable upstream: it is an error message, not a list")
        if downloaded:
            shape.update(shape_of_document(document))
        discard(document)


def _is_json_lines(text: str, start: int) -> bool:
    """Whether there are several lines, and the first or (if it is broken) the second is a whole value."""
    first = _JSON_LINES.match(text, start)
    if not first:
        return False
    if read_json_line(first[1]) is not None:
        return True
    second = text[first.end(1) + 1 : first.end(1) + 65536].partition("\n")[0]
    return second.startswith("{") and "[" not in first[1] and read_json_line(second) is not None
