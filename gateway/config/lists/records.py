"""An upstream whose fields have names: a row under a header, or an object in JSON or YAML."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from gateway.config.lists.countries import country_code
from gateway.config.lists.fields import Entry, Unusable, check_login, entry, read_protocol, unsupported
from gateway.config.lists.joined import read_joined
from gateway.config.lists.remarks import KINDS

# The names of each field, best first: a vendor's `ip` is often the exit, and its `host` the way in.
_SYNONYMS = {
    "host": """host hostname server entrypoint endpoint gateway proxyaddress serveraddress hostport ipport
        ipaddressport addressport hostportusernamepassword ipportloginpassword ipportuserpass proxy proxies
        address addr ip ipaddress ipaddr hostip iphost ipv4 serverip domain url uri connectionstring ipv6""",
    "port": "port portnumber portno serverport ports portrange",
    "http_port": "httpport porthttp httpsport porthttps",
    "socks_port": "socks5port portsocks5 socksport portsocks",
    "username": "username user login userid usr uname authuser authusername benutzer usuario utilisateur",
    "password": "password pass passwd pwd pw authpass authpassword secret passwort senha motdepasse",
    "auth": "auth credentials authentication userpass loginpassword usernamepassword",
    "protocol": "protocol protocols scheme proto",
    "type": "type types",
    "tls": "tls",
    "country": "countrycode isocode countryiso cc iso code country countryname geolocation location geo",
}
_FIELDS = {name: (field, rank) for field in _SYNONYMS for rank, name in enumerate(_SYNONYMS[field].split())}
_NOT_IN_A_NAME = re.compile(r"\([^()]*+\)|[\W_]")
_ABSENT = frozenset(("-", "n/a", "none", "null"))

Layout = dict[str, list[str]]  # field -> the keys that may hold it, best first


@lru_cache(maxsize=4096)
def field_named(key: str) -> tuple[str, int] | None:
    name = _NOT_IN_A_NAME.sub("", key.lower())
    return _FIELDS.get(name) or _FIELDS.get(name.removeprefix("proxy"))


@lru_cache(maxsize=256)
def layout_of(keys: tuple[str, ...]) -> Layout:
    layout: Layout = {}
    for (field, _), key in sorted((named, key) for key in keys if (named := field_named(key))):
        layout.setdefault(field, []).append(key)
    return layout


def pick(record: Mapping[str, Any]) -> dict[str, Any]:
    """The best value that the record has for each field."""
    fields: dict[str, Any] = {}
    for field, keys in layout_of(tuple(record)).items():
        for key in keys:
            if not (value := record[key]):
                continue
            if field == "host" and (not isinstance(value, str) or " " in value.strip()):
                fields.setdefault(
                    field, value
                )  # "proxy": true, or a street address: a later key may do better
                continue
            fields[field] = _country(record, keys) if field == "country" else value
            break
    return fields


def read_record(fields: Mapping[str, Any], scheme: str) -> Entry:
    """From the fields that `pick` found."""
    host = _text(fields, "host").strip()
    if not host:
        raise Unusable("there is no host")
    scheme = _scheme(fields, scheme)
    port = fields.get("port", "")
    if not port or isinstance(port, dict):
        scheme, port = _port_by_protocol(port or fields, scheme)
    if not isinstance(port, str):
        raise Unusable("the port is not a number")
    username, password = login_of(fields)
    country = fields.get("country")

    if ":" in host and (joined := read_joined(host, scheme) or read_joined(f"{host}:{port}", scheme)):
        found = joined.entry
        if joined.rest or (port and entry(scheme, found.host, port.strip()).ports != found.ports):
            raise Unusable("the address and the port field disagree")
        if found.username is None and (username or password):
            check_login(username, password)
            found = found._replace(username=username, password=password)
        return found._replace(country=country) if country else found
    return entry(scheme, host, port.strip(), username, password, country)


def login_of(fields: Mapping[str, Any]) -> tuple[str, str]:
    auth = fields.get("auth")
    if isinstance(auth, dict):
        fields = pick(auth)
    elif isinstance(auth, str) and ":" in auth and "username" not in fields:
        username, _, password = auth.partition(":")
        return username, password
    username, password = _text(fields, "username").strip(), _text(fields, "password")
    if username.lower() in _ABSENT and (not password or password == username):
        return "", ""
    if password and not username:
        raise Unusable("there is a password but no username")
    return username, password


def _text(fields: Mapping[str, Any], field: str) -> str:
    value = fields.get(field, "")
    if not isinstance(value, str):
        raise Unusable(f"the {field} is not text")
    return value


def _scheme(fields: Mapping[str, Any], default: str) -> str:
    scheme = default
    if stated := fields.get("protocol") or fields.get("type"):
        words = (stated if isinstance(stated, str) else str(stated)).strip()[:200]
        if known := read_protocol(words, default):
            scheme = known
        elif words and KINDS.isdisjoint(re.findall(r"\w+", words.lower())):
            raise unsupported(words)
    if "tls" in fields and _is_on(fields["tls"]):
        if not scheme.startswith("http"):
            raise Unusable("SOCKS over TLS is not supported")
        return "https"
    return scheme


def _is_on(value: object) -> bool:
    value = value.get("enabled") if isinstance(value, dict) else value
    return str(value).lower() in ("true", "yes", "on", "1")


def _port_by_protocol(ports: Mapping[str, Any], scheme: str) -> tuple[str, Any]:
    """Some vendors give each upstream one port for HTTP and another for SOCKS5."""
    http = ports.get("http_port") or ports.get("http")
    socks = ports.get("socks_port") or ports.get("socks5")
    if socks and (scheme.startswith("socks") or not http):
        return scheme if scheme.startswith("socks") else "socks5", socks
    return "http" if http and scheme.startswith("socks") else scheme, http or ""


def _country(record: Mapping[str, Any], keys: list[str], depth: int = 0) -> str | None:
    for key in keys:
        value = record[key]
        if isinstance(value, str) and (code := country_code(value[:64])):
            return code
        if isinstance(value, dict) and depth < 2:
            inner = layout_of(tuple(value)).get("country", [])
            if code := _country(value, inner, depth + 1):
                return code
    return None
