"""The kinds of value that settings take, as pydantic types."""

import ipaddress
import re
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter

from gateway.config.lists.fields import read_host, read_scheme
from gateway.policy.model.options import country_code
from gateway.policy.model.rules import Intercept
from gateway.policy.model.spec import authority
from gateway.signs import EVERY_SITE

MAX_BLOCK_TEXTS, MAX_BLOCK_TEXT_LENGTH = 20, 200  # Each text is looked for in every page of its site.

_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) ?(ms|s|m|h|d|)")


class Address(NamedTuple):
    host: str
    port: int  # 0 means any free port.

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def for_local_client(self) -> Address:
        """A wildcard address cannot be dialled everywhere, so loopback takes its place."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)

    def __str__(self) -> str:
        return authority(self.host, self.port)


def read_address(value: object) -> Address:
    """`host:port`, or a port alone for loopback."""
    host, colon, port = str(value).strip().rpartition(":")
    bare_ipv6 = ":" in host and not host.startswith("[")
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535 or (colon and not host) or bare_ipv6:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:8899, 0.0.0.0:8899 or [::1]:8899")
    return Address(read_host(host or "127.0.0.1"), int(port))


def _seconds(value: object) -> float:
    if not (match := _DURATION.fullmatch(str(value).strip())):
        raise ValueError("expected a duration such as 500ms, 10s, 5m or 1h, or a number of seconds")
    return float(match[1]) * _SECONDS[match[2]]


def _pool_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        raise ValueError("a pool's name goes in a proxy username, so use only letters, digits and _ . -")
    return name


def _site_name(name: str) -> str:
    if name == EVERY_SITE:
        return name
    try:
        return read_host(name.removeprefix("*").removeprefix("."))
    except ValueError:
        raise ValueError("expected a host name such as shop.example, with no scheme, port or path") from None


def _country(code: str) -> str:
    if not re.fullmatch("[A-Za-z]{2}", code):
        raise ValueError("expected a two-letter country code, such as us")
    return country_code(code) or ""


def _web_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        read_host(parts.hostname or "")
        if parts.scheme in ("http", "https") and parts.port != 0 and url.isprintable():
            return url
    except ValueError:
        pass  # urllib's own message would quote the URL.
    raise ValueError("expected an http:// or https:// URL")


def _file_name(name: str) -> str:
    """Errors quote a file's name, so a key that was pasted in its place must stop here."""
    if "\0" in name or "-----BEGIN" in name:
        raise ValueError("expected the name of a file")
    return name


def _as_words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _block_texts(texts: tuple[str, ...]) -> tuple[str, ...]:
    if len(texts) > MAX_BLOCK_TEXTS:
        raise ValueError(f"give at most {MAX_BLOCK_TEXTS} texts")
    if not all(text.strip() for text in texts):
        raise ValueError("an empty text would match every page")
    if any(len(text) > MAX_BLOCK_TEXT_LENGTH for text in texts):
        raise ValueError(f"a text may have at most {MAX_BLOCK_TEXT_LENGTH} characters")
    return texts


def _intercept(value: object) -> Intercept:
    if str(value).lower() == "force":
        return "force"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("expected true, false or force") from None


InterceptSetting = Annotated[Intercept, PlainValidator(_intercept)]
Listen = Annotated[Address, PlainValidator(read_address)]
Interval = Annotated[float, BeforeValidator(_seconds)]  # Unlike a Duration, it may be zero.
Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds)]
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Statuses = Annotated[frozenset[Annotated[int, Field(ge=200, le=599)]], BeforeValidator(_as_words)]
BlockTexts = Annotated[tuple[str, ...], BeforeValidator(_as_list), AfterValidator(_block_texts)]
FileName = Annotated[str, Field(min_length=1), AfterValidator(_file_name)]
PoolName = Annotated[str, AfterValidator(_pool_name)]
SiteName = Annotated[str, AfterValidator(_site_name)]
Country = Annotated[str, AfterValidator(_country)]
Scheme = Annotated[str, AfterValidator(read_scheme)]
WebUrl = Annotated[str, AfterValidator(_web_url)]
