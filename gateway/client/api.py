"""The admin API as Python calls."""

import json
import os
import sys
from contextlib import suppress
from typing import Any, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import ValidationError

from gateway.client.errors import NotAdminApi, NotFound, Unreachable
from gateway.client.records import (
    Grant,
    Imported,
    LeafKey,
    Listing,
    Record,
    Rules,
    SiteRule,
    State,
    Upstream,
    Verdict,
)
from gateway.client.transport import Json, Transport, without_none


class Client:
    """Each call has a connection of its own, so threads may share a client. Proxy variables are ignored."""

    def __init__(
        self, url: str = "http://127.0.0.1:8901", *, token: str | None = None, timeout: float = 30.0
    ) -> None:
        token = token or os.environ.get("ROTAGATE_TOKEN", "")
        self._transport = Transport(split_url(url), token.strip(), connect_timeout=timeout)
        self._timeout = timeout

    def upstreams(
        self, *, state: State | None = None, pool: str | None = None, limit: int = sys.maxsize
    ) -> list[Upstream]:
        listing = self._transport.upstreams(state=state, pool=pool, limit=limit, timeout=self._timeout)
        return self._parse(Listing, listing).upstreams

    def upstream(self, id: str) -> Upstream:
        return self._call(Upstream, "GET", "upstreams", id)

    def enable(self, id: str) -> Upstream:
        return self._call(Upstream, "POST", "upstreams", id, "enable")

    def disable(self, id: str) -> Upstream:
        return self._call(Upstream, "POST", "upstreams", id, "disable")

    def delete(self, id: str) -> None:
        """Remove an upstream that was imported."""
        self._call(Record, "DELETE", "upstreams", id)

    def import_list(
        self,
        text: str | bytes,
        *,
        scheme: str | None = None,
        pool: str | None = None,
        country: str | None = None,
        tier: int | None = None,
    ) -> Imported:
        """Add the upstreams in a list of any format that `rotagate parse` reads."""
        body = text.encode() if isinstance(text, str) else text
        labels = {"scheme": scheme, "pool": pool, "country": country, "tier": tier}
        return self._call(Imported, "POST", "upstreams", "bulk", body=body, **labels)

    def lease(
        self,
        holder: str | None = None,
        *,
        ttl: float | str | None = None,
        pool: str | None = None,
        country: str | None = None,
    ) -> Lease:
        """Take an upstream for sole use. Raises `Conflict` when none is free."""
        body = _json(holder=holder, ttl=ttl, pool=pool, country=country)
        return Lease(self, self._call(Grant, "POST", "leases", body=body))

    def report(
        self,
        site: str | None = None,
        *,
        session: str | None = None,
        lease: str | None = None,
        request: str | None = None,
        retry_after: float | None = None,
        current: bool | None = None,
    ) -> Verdict:
        """Say that a site, named by host or URL, has blocked one session, lease or request.

        `current` says that the blocked request began after the session's last report.
        """
        blocked = {"session": session, "lease": lease, "request": request}
        body = _json(site=site, retry_after=retry_after, current=current, **blocked)
        return self._call(Verdict, "POST", "reports", body=body)

    def site_rules(self) -> dict[str, SiteRule]:
        """The gateway's `sites:` entries, by name. That of "*", if any, holds for every other site."""
        return self._call(Rules, "GET", "rules").sites

    def leaf_key_hash(self) -> str | None:
        """The hash of the key in the gateway's certificates for sites. None if it opens no HTTPS."""
        return self._call(LeafKey, "GET", "leaf-key").spki_sha256

    def end_session(self, name: str) -> None:
        """Free its upstream now, rather than when it expires."""
        with suppress(NotFound):
            self._call(Record, "DELETE", "sessions", name)

    def _call[Answer: Record](self, answer: type[Answer], method: str, *path: str, **options: Any) -> Answer:
        return self._parse(answer, self._transport.call(method, *path, timeout=self._timeout, **options))

    def _parse[Answer: Record](self, answer: type[Answer], reply: Json) -> Answer:
        try:
            return answer.model_validate(reply)
        except ValidationError:
            raise NotAdminApi.at(self._transport.address, "its reply has the wrong fields") from None


class Lease:
    """Sole use of one upstream, through `proxy_url`. Leaving a `with` block releases it."""

    def __init__(self, client: Client, grant: Grant) -> None:
        self._client = client
        self.id, self.upstream = grant.id, grant.upstream
        self.proxy_url, self.expires_at = grant.proxy_url, grant.expires_at

    def renew(self, ttl: float | str | None = None) -> None:
        """Start its time again. Raises `NotFound` once it has expired."""
        grant = self._client._call(Grant, "POST", "leases", self.id, "renew", body=_json(ttl=ttl))
        self.expires_at = grant.expires_at

    def report(self, site: str, *, retry_after: float | None = None) -> Verdict:
        return self._client.report(site, lease=self.id, retry_after=retry_after)

    def release(self) -> None:
        with suppress(NotFound):  # It has already ended.
            self._client._call(Record, "DELETE", "leases", self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.release()
        except Unreachable as failure:
            if error is None:
                raise
            error.add_note(f"Lease {self.id} is left to expire: {failure}")


def split_url(url: str) -> SplitResult:
    """The error does not quote the URL, which may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise ValueError("Rotagate's address must be a URL such as http://127.0.0.1:8899")


def _json(**values: object) -> bytes:
    return json.dumps(without_none(values)).encode()
