"""Finds the upstreams in a JSON or YAML document, however they are wrapped."""

from collections.abc import Iterator
from typing import Any

from gateway.config.errors import ConfigError, Skipped
from gateway.config.lists.fields import PROTOCOLS, Entry, Unusable, check_login
from gateway.config.lists.lines import read_fields, read_line
from gateway.config.lists.records import login_of, pick, read_record
from gateway.config.tree import MAX_DEPTH, children

Found = Entry | Skipped

# Where one of these holds the list, what stands beside it (Clash's DNS servers, an API's paging) is ignored.
_WRAPPERS = frozenset(
    ("proxies", "proxy_list", "proxyList", "upstreams", "outbounds", "data", "results", "items", "list")
)


def read_document(
    node: Any, scheme: str, line: int = 1, listed: bool = False, depth: int = 0
) -> Iterator[Found]:
    """`listed` says that the node is an item of a list, and so is expected to be an upstream."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        if isinstance(node, str):
            for text in node.split("\n"):
                yield from read_line(text.rstrip("\r"), scheme)
        elif isinstance(node, dict):
            yield from _mapping(node, scheme, line, listed, depth + 1)
        elif isinstance(node, list):
            yield from _sequence(node, scheme, line, listed, depth + 1)
    except Unusable as error:
        yield Skipped(line, str(error))


def _sequence(node: list[Any], scheme: str, line: int, listed: bool, depth: int) -> Iterator[Found]:
    is_row = listed and len(node) < 20 and all(isinstance(cell, str) for cell in node)
    if is_row and any(map(str.isdigit, node)) and (row := read_fields(node, scheme)):
        yield row
        return
    lines = getattr(node, "lines", None)
    on_one_line = len(node) > 1 and (not lines or lines[0] == lines[-1])
    for number, (_, item, at) in enumerate(children(node, line), 1):
        for found in read_document(item, scheme, at, True, depth):
            if on_one_line and isinstance(found, Skipped):
                found = Skipped(found.line, f"entry {number}: {found.reason}")
            yield found


def _mapping(node: dict[str, Any], scheme: str, line: int, listed: bool, depth: int) -> Iterator[Found]:
    fields = pick(node)
    wrappers = [key for key in _WRAPPERS.intersection(node) if isinstance(node[key], list | dict)]
    host = fields.get("host")
    if isinstance(host, str) and (not wrappers or (listed and "port" in fields)):
        yield read_record(fields, scheme)
        return

    login = login_of(fields) if "username" in fields or "auth" in fields else ("", "")
    check_login(*login)
    empty = True
    for key, value, at in children(node, line):
        protocol = PROTOCOLS.get(str(key).lower())
        if wrappers and key not in wrappers:
            continue
        if isinstance(value, str) and not (protocol or key in _WRAPPERS):
            continue
        for found in read_document(value, protocol or scheme, at, False, depth):
            empty = False
            if login[1] and isinstance(found, Entry) and found.username is None:
                found = found._replace(username=login[0], password=login[1])  # one login for the whole list
            yield found
    if empty and listed and not wrappers:
        raise Unusable("there is no host")
