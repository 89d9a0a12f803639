"""What the engine tells the store, the log and the open tunnels. An event holds only plain values."""

from typing import NamedTuple

from gateway.policy.model.breaker import Health


class Transition(NamedTuple):
    upstream: str
    address: str
    old: Health
    new: Health


class BlockChanged(NamedTuple):
    site: str
    upstream: str
    health: Health


class PaceChanged(NamedTuple):
    site: str
    gap: float


class AccountChanged(NamedTuple):
    key: str


class SessionChanged(NamedTuple):
    name: str


class Unlisted(NamedTuple):
    """The snapshot of an upstream that is not in the list has changed."""

    upstream: str
    enabled: bool = False  # An operator's `disable` has passed from it to its replacement.


class CloseTunnels(NamedTuple):
    """Open tunnels must close if they match every field that is given. An empty `session` means none."""

    request: str | None = None
    session: str | None = None
    site: str | None = None
    pool: str | None = None
    upstreams: frozenset[str] | None = None
    only_broken: bool = False


class Throttled(NamedTuple):
    """A vendor has begun to refuse connections, so those that no client needs must close."""


class Notice(NamedTuple):
    text: str
    warning: bool = True


Event = (
    Transition
    | BlockChanged
    | PaceChanged
    | AccountChanged
    | SessionChanged
    | Unlisted
    | CloseTunnels
    | Throttled
    | Notice
)
