"""The settings that a gateway runs with: its file, its command line and its environment, put together."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from gateway.config.document import Document
from gateway.config.errors import ConfigError
from gateway.config.files import POSTGRES_PREFIXES, read_certificates
from gateway.config.lists.fields import read_scheme
from gateway.config.schema import DEFAULT_LISTEN, Log, SettingsFile
from gateway.config.upstreams import ListSource, read_upstreams
from gateway.config.values import Address
from gateway.policy.model.rules import Rules
from gateway.policy.model.spec import SCHEMES, Spec

__all__ = ["DEFAULT_LISTEN", "Address", "CaFiles", "Log", "Settings", "load_ca", "load_settings"]

OWN_CA_FILE = "rotagate-ca.key"
FREE_PORT = Address("127.0.0.1", 0)


@dataclass(frozen=True, slots=True)
class CaFiles:
    cert: Path
    key: Path


@dataclass(frozen=True, slots=True)
class Settings:
    listen: Address
    session_listen: Address
    admin_listen: Address
    password: str | None = field(repr=False)
    admin_token: str | None = field(repr=False)
    state: Path | str = field(repr=False)  # A string is a PostgreSQL URL.
    drain: float
    log: Log
    rules: Rules
    target_ca: str | None = field(repr=False)  # This is PEM text.
    ca: CaFiles | Path  # A path is the file of the CA that the gateway makes for itself.
    upstreams: Sequence[Spec | ListSource] = field(repr=False)
    guest: bool = False  # It takes free ports and shares the state, so that it can run beside other gateways.

    @property
    def intercepts(self) -> bool:
        return any(rule.intercept for rule in (self.rules.other_sites, *self.rules.sites.values()))

    @property
    def listeners(self) -> dict[str, Address]:
        return {
            "listen": self.listen,
            "session_listen": self.session_listen,
            "admin_listen": self.admin_listen,
        }

    def unprotected(self) -> tuple[str, str] | None:
        """Return the key of a listener that anyone could use, and how to protect it."""
        for key, address in self.listeners.items():
            secret, remedy = self.password, "`password` in the configuration, or ROTAGATE_PASSWORD"
            if key == "admin_listen":
                secret, remedy = self.admin_token, "`admin_token` in the configuration, or ROTAGATE_TOKEN"
            if not (secret or address.is_loopback):
                return key, f"anyone who can reach {address} could use it: set {remedy}"
        return None


def load_settings(
    path: Path | None,
    lists: Sequence[Path] = (),
    listen: str | None = None,
    env: Mapping[str, str] = os.environ,
    scheme: str = "http",
    *,
    intercept: bool = False,
    retry_blocked: bool = False,
    guest: bool = False,
) -> Settings:
    """`lists`, read with `scheme`, and `listen` take the place of the file's `upstreams` and `listen`.

    `intercept` stands for the top-level key, and `retry_blocked` for the key of the site "*".
    """
    try:
        scheme = read_scheme(scheme)
    except ValueError:
        raise ConfigError(f"--scheme: expected one of {', '.join(SCHEMES)}") from None
    document = Document.read(path, env)
    file = document.check(SettingsFile, document.root, as_is="upstreams")
    if len(file.sites) < len(document.root.get("sites") or ()):
        raise document.error(("sites",), "two entries name the same site")
    if not lists and file.upstreams is None:
        raise document.error(
            (), "no upstreams: name a list, or set `upstreams:` (to [] if they will all be imported)"
        )
    main, session, admin = file.listeners(listen)
    # A list that is run alone must not meet the imports of a `serve` that happens to use the default state.
    state = _state(document, file.state, "run.db" if guest and not path else _state_name(main.port))
    if guest:
        main = session = admin = FREE_PORT
    settings = Settings(
        listen=main,
        session_listen=session,
        admin_listen=admin,
        password=file.password or env.get("ROTAGATE_PASSWORD") or None,
        admin_token=file.admin_token or env.get("ROTAGATE_TOKEN") or None,
        state=state,
        drain=file.drain,
        log=file.log,
        rules=file.rules(intercept=intercept, retry_blocked=retry_blocked),
        target_ca=_target_ca(document, file.target_ca),
        ca=_ca(document, file),
        upstreams=[ListSource.of_file(name, scheme) for name in lists]
        or read_upstreams(document, file.upstreams or []),
        guest=guest,
    )
    if mistake := _port_conflict(settings) or settings.unprotected():
        key, why = mistake
        raise ConfigError(f"--listen: {why}") if listen and key == "listen" else document.error((key,), why)
    return settings


def load_ca(path: Path | None, env: Mapping[str, str] = os.environ) -> CaFiles | Path:
    """Return `Settings.ca`. The other keys are not read, so their lists and variables are not needed."""
    document = Document.read(path, env)
    keys = {key: value for key, value in document.root.items() if key in ("ca", "state")}
    return _ca(document, document.check(SettingsFile, keys))


def _ca(document: Document, file: SettingsFile) -> CaFiles | Path:
    """Gateways that keep their states in one folder share a CA, so that a client need trust only one."""
    if file.ca:
        return CaFiles(document.resolve(file.ca.cert), document.resolve(file.ca.key))
    state = _state(document, file.state, _state_name(DEFAULT_LISTEN.port))
    folder = state.parent if isinstance(state, Path) else platformdirs.user_state_path("rotagate")
    return folder / OWN_CA_FILE


def _target_ca(document: Document, name: str | None) -> str | None:
    try:
        return read_certificates(document.resolve(name)) if name else None
    except ConfigError as error:
        raise document.error(("target_ca",), str(error)) from None


def _state_name(port: int) -> str:
    return "state.db" if port == DEFAULT_LISTEN.port else f"state-{port}.db"


def _state(document: Document, written: str | None, default_name: str) -> Path | str:
    state = written or document.env.get("ROTAGATE_STATE")
    if not state:
        return platformdirs.user_state_path("rotagate") / default_name
    if state.startswith(POSTGRES_PREFIXES):
        return state
    if "://" in state:
        raise document.error(("state",), "the state must be a file's path or a postgresql:// URL")
    return document.resolve(state) if written else Path(state).expanduser().absolute()


def _port_conflict(settings: Settings) -> tuple[str, str] | None:
    """Return the key of a listener that could not be bound, and the reason."""
    taken: dict[Address, str] = {}
    for key, address in settings.listeners.items():
        if address.port > 65535:
            return key, f"listen's port leaves no room for {key} above it: set {key}, or choose a lower port"
        if address.port and taken.setdefault(address, key) != key:
            return key, f"{taken[address]} and {key} are both {address}: give each its own port"
    return None
