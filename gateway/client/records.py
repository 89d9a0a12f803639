"""What the admin API answers with."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

State = Literal["eligible", "cooling", "probe", "disabled"]


class Record(BaseModel, frozen=True):
    """Fields that a newer gateway adds are ignored."""


class Upstream(Record, frozen=True):
    id: str
    scheme: str
    host: str
    port: int
    pool: str
    tier: int
    country: str | None
    rotating: bool
    state: State
    reason: str | None
    detail: str | None
    until: datetime | None
    distrusted: str | None  # It says why, in a sentence that starts with "it".
    connection_cap: int | None
    exit_ip: str | None
    latency_ms: float | None
    sessions: int
    leased: bool


class Skipped(Record, frozen=True):
    line: int
    reason: str


class Imported(Record, frozen=True):
    added: int
    unchanged: int
    skipped: list[Skipped]


class Verdict(Record, frozen=True):
    site: str
    upstream: str | None  # This is the one that was blocked, or None if the report came late.
    moved: bool


class SiteRule(Record, frozen=True):
    block_statuses: frozenset[int]
    min_interval: float
    retry_blocked: bool = False
    intercept: bool | Literal["force"] = False


class Rules(Record, frozen=True):
    sites: dict[str, SiteRule]


class LeafKey(Record, frozen=True):
    spki_sha256: str | None


class Listing(Record, frozen=True):
    upstreams: list[Upstream]


class Grant(Record, frozen=True):
    id: str
    upstream: str
    proxy_url: str
    expires_at: datetime
