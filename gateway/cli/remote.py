"""Finding a running gateway, and calling its API.

This uses `http.client`, which loads quickly and pays no heed to proxy variables: they may point at us.
"""

import json
import os
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import SplitResult, quote, urlencode, urlsplit

import typer

from gateway.config.errors import ConfigError
from gateway.policy.failures import Refused, printable
from gateway.policy.spec import authority

DEFAULT_ADMIN = "127.0.0.1:8901"
CONNECT_TIME = 5.0
READ_TIME = 15.0
WRITE_TIME = 300.0  # the reply to an import comes when all of it is committed

Json = dict[str, Any]


def _finding(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Finding the gateway")


AdminOption = Annotated[
    str | None, _finding(metavar="URL", help=f"Its admin port. Else ROTAGATE_ADMIN, else {DEFAULT_ADMIN}.")
]
ConfigOption = Annotated[Path | None, _finding("--config", "-c", metavar="FILE", help="As given to serve.")]
ListenOption = Annotated[str | None, _finding(metavar="HOST:PORT", help="As given to serve.")]
TokenOption = Annotated[str | None, _finding(metavar="TEXT", help="Its admin token. Else ROTAGATE_TOKEN.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


@dataclass(frozen=True)
class Remote:
    url: SplitResult
    token: str | None = field(repr=False)

    @classmethod
    def find(cls, admin: str | None, config: Path | None, listen: str | None, token: str | None) -> "Remote":
        """Options come before the configuration, and that before the environment."""
        address, its_token = _as_served(config, listen) if config or listen else (None, None)
        token = token or its_token or os.environ.get("ROTAGATE_TOKEN")
        if token and not token.isprintable():
            raise ConfigError("the admin token holds a line break or another control character")
        return cls(_admin_url(admin or address or os.environ.get("ROTAGATE_ADMIN") or DEFAULT_ADMIN), token)

    def __str__(self) -> str:
        return self.url.geturl()

    def get(self, *path: str, **query: object) -> Json:
        return self._call("GET", path, query, None, READ_TIME)

    def post(self, *path: str, body: bytes = b"", **query: object) -> Json:
        return self._call("POST", path, query, body, WRITE_TIME)

    def _call(
        self, method: str, path: tuple[str, ...], query: Json, body: bytes | None, seconds: float
    ) -> Json:
        from http.client import HTTPConnection, HTTPException, HTTPSConnection

        target = "/".join([quote(self.url.path), "api/v1", *(quote(part, safe="") for part in path)])
        target += "?" + urlencode({name: value for name, value in query.items() if value is not None})
        headers = {"Authorization": f"Bearer {self.token}".encode()} if self.token else {}
        connection_to = HTTPSConnection if self.url.scheme == "https" else HTTPConnection
        try:
            with closing(connection_to(self.url.netloc, timeout=CONNECT_TIME)) as connection:
                connection.connect()
                connection.sock.settimeout(seconds)
                connection.request(method, target, body, headers)
                response = connection.getresponse()
                return self._understood(response.status, response.read())
        except ConnectionRefusedError:
            hint = "start one with `rotagate serve`, or say where it is with --admin, --config or --listen"
            raise Refused(503, f"no gateway is running at {self}: {hint}") from None
        except HTTPException:
            raise self._stranger() from None
        except OSError as error:
            raise Refused(503, f"no answer from a gateway at {self}: {error.strerror or error}") from None

    def _understood(self, status: int, body: bytes) -> Json:
        reply = None
        with suppress(ValueError):
            reply = json.loads(body)
        if not isinstance(reply, dict) or (status >= 300 and set(reply) != {"error"}):
            raise self._stranger()
        if status == 401:
            why = "refused the admin token" if self.token else "needs its admin token"
            raise Refused(
                401, f"the gateway at {self} {why}: set ROTAGATE_TOKEN, or give --token or --config"
            )
        if status >= 300:
            raise Refused(status, printable(str(reply["error"]), 1000))
        return reply

    def _stranger(self) -> Refused:
        return Refused(502, f"{self} is not a gateway's admin port, which is by default 2 above the proxy's")


def _admin_url(text: str) -> SplitResult:
    with suppress(ValueError):
        url = urlsplit((text if "://" in text else f"http://{text}").rstrip("/"))
        is_plain = text.isascii() and text.isprintable() and set(text).isdisjoint(" @?#")
        if is_plain and url.scheme in ("http", "https") and url.hostname and url.port != 0:
            url.hostname.encode("idna")  # as the resolver will
            return url
    raise ConfigError(f"the admin address must be a URL or HOST:PORT, such as {DEFAULT_ADMIN}")


def _as_served(config: Path | None, listen: str | None) -> tuple[str | None, str | None]:
    """The admin address and token. Only their keys are read: the rest may need variables that we lack."""
    from gateway.config.document import Document
    from gateway.config.schema import SettingsFile
    from gateway.config.values import read_address

    document = Document.read(config, os.environ)
    keys = document.root.keys() & {"listen", "admin_listen", "admin_token"}
    file = document.check(SettingsFile, {key: document.root[key] for key in keys})
    try:
        main = read_address(listen) if listen else file.listen
    except ValueError as error:
        raise ConfigError(f"--listen: {error}") from None
    host, port = file.admin_listen or ("127.0.0.1", main.port and main.port + 2)
    return authority({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port), file.admin_token
