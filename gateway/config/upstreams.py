"""The entries under `upstreams:`. Each is an upstream written in place, or a list to get more from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from gateway.config.document import Document
from gateway.config.errors import ConfigError
from gateway.config.files import name_of, read_certificates
from gateway.config.lists.fields import Entry, Unusable, check_login
from gateway.config.lists.lines import read_line
from gateway.config.lists.reader import MAX_UPSTREAMS, expand
from gateway.config.schema import UpstreamSection
from gateway.config.variables import fill
from gateway.policy.model.spec import Spec

_HARMLESS = re.compile(r"[\w.:\[\]-]*")
_MASK = re.compile(r"\ue000([0-9]+)\ue001")  # The list reader gives these private-use characters no meaning.
_LABELS = {"pool", "country", "tier", "rotating", "max_connections", "ca", "username", "password"}


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a list comes from, and the scheme of the lines that name none.

    A file is often given another vendor's lines as its entry is given that vendor's login. So the login is
    part of a file's origin, and what was read under one login is never used under another.
    """

    location: Path | str = field(repr=False)  # A string is a URL.
    scheme: str
    login: tuple[str, str | None] | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        """A URL is named only by its host, since any other part may hold a key."""
        if isinstance(self.location, Path):
            return name_of(self.location)
        return f"list_url {urlsplit(self.location).hostname}"


@dataclass(frozen=True, slots=True)
class ListSource:
    origin: Origin
    options: UpstreamSection

    @classmethod
    def of_file(cls, path: Path, scheme: str = "http") -> ListSource:
        options = UpstreamSection(file=str(path), scheme=scheme)
        return cls(Origin(path, options.scheme), options)


def label(specs: list[Spec], options: UpstreamSection) -> list[Spec]:
    """Gives upstreams their entry's options. A line's own login and country are kept."""
    if options.model_fields_set.isdisjoint(_LABELS):
        return specs
    return [
        Spec(
            spec.scheme,
            spec.host,
            spec.port,
            *_login(spec, options),
            country=spec.country or options.country,
            pool=options.pool,
            tier=options.tier,
            rotating=options.rotating,
            max_connections=options.max_connections,
            ca=options.ca,
        )
        for spec in specs
    ]


def _login(spec: Spec, options: UpstreamSection) -> tuple[str | None, str | None]:
    username = spec.username if spec.username is not None else options.username or None
    return username, None if username is None else spec.password or options.password or ""


def read_upstreams(document: Document, nodes: list[object]) -> list[Spec | ListSource]:
    upstreams: list[Spec | ListSource] = []
    for index, node in enumerate(nodes):
        place = ("upstreams", index)
        try:
            if isinstance(node, str):
                upstreams += expand(_read_inline(node, "http", document.env))
            elif isinstance(node, dict):
                upstreams += _read_mapping(
                    document, document.check(UpstreamSection, node, place, as_is="url")
                )
            else:
                raise Unusable("expected an upstream, or keys with one of url, file and list_url")
        except ValueError as error:
            raise document.error(place, str(error)) from None
        if len(upstreams) > MAX_UPSTREAMS:
            raise document.error(place, f"more upstreams than the limit of {MAX_UPSTREAMS:,}")
    return upstreams


def _read_mapping(document: Document, options: UpstreamSection) -> list[Spec] | list[ListSource]:
    if options.ca:  # From here on it holds the certificates, so that a reload notices new ones.
        try:
            options = options.model_copy(update={"ca": read_certificates(document.resolve(options.ca))})
        except ConfigError as error:
            raise Unusable(f"ca: {error}") from None
    if options.list_url is not None:
        return [ListSource(Origin(options.list_url, options.scheme), options)]
    if options.url is None:
        login = (options.username, options.password) if options.username else None
        return [ListSource(Origin(document.resolve(options.file or ""), options.scheme, login), options)]
    specs = expand(_read_inline(options.url, options.scheme, document.env))
    if (options.username and specs[0].username) or (options.password and specs[0].password):
        raise Unusable("the login is given both in url and beside it; keep one")
    if options.password and not (options.username or specs[0].username):
        raise Unusable("there is a password but no username")
    return label(specs, options)


def _read_inline(template: str, scheme: str, env: Mapping[str, str]) -> list[Entry]:
    """A variable's punctuation is hidden from the list reader, unless the line makes no sense without it."""
    hidden: list[str] = []

    def mask(value: str, _: int) -> str:
        if _HARMLESS.fullmatch(value):
            return value
        hidden.append(value)
        return f"\ue000{len(hidden) - 1}\ue001"

    masked = fill(template, env, mask)
    try:
        entries = read_line(masked, scheme) if hidden else []
    except Unusable:
        entries = []
    if entries and all(found.username is not None for found in entries):
        return [_unmask(found, hidden) for found in entries]
    if entries := read_line(fill(template, env).strip(), scheme):
        return entries
    raise Unusable(
        "expected an upstream such as http://user:password@host:port; for a list, use file or list_url"
    )


def _unmask(found: Entry, hidden: list[str]) -> Entry:
    username, password = (
        _MASK.sub(lambda mask: hidden[int(mask[1])], part or "") for part in (found.username, found.password)
    )
    if not password:  # One variable may hold both.
        username, _, password = username.partition(":")
    check_login(username, password)
    return found._replace(username=username, password=password)
