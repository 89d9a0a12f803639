"""What the Scrapy middleware and the Playwright helper share: logins, site rules and block reports."""

import logging
import os
import time
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from math import inf
from secrets import token_hex
from urllib.parse import SplitResult, unquote, urlsplit

from gateway.client.api import Client, split_url
from gateway.client.errors import RotagateError, Unreachable
from gateway.client.records import SiteRule
from gateway.signs import EVERY_SITE, block_sign, retry_after, site_of

DEFAULT_URL = "http://127.0.0.1:8899"
NO_PASSWORD = "x"  # A gateway without a password accepts any.
NO_RULE = SiteRule(block_statuses=frozenset(), min_interval=0)
RULES_LIFETIME = 30.0  # The rules are read again after this long, since the gateway reloads its config.
REPORT_TIMEOUT = 5.0  # This is short, because a page waits for its report.
PAUSE = 10.0  # This spaces out both tries at an admin API that is down, and warnings.

logger = logging.getLogger(__name__)


class Gateway:
    """Where a gateway listens. By default its session and admin ports are the two after `url`'s.

    A username in `url` holds options for every session, such as `pool-dc,country-us`. The password
    comes from `url` or from ROTAGATE_PASSWORD.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        session_url: str | None = None,
        admin_url: str | None = None,
        token: str | None = None,
    ) -> None:
        parts = split_url(url)
        self.url = _origin(parts)
        self.session_url = _origin(split_url(session_url)) if session_url else _origin(parts, 1)
        self.password = unquote(parts.password or "") or os.environ.get("ROTAGATE_PASSWORD") or NO_PASSWORD
        # A name without a hyphen, such as `user`, asks for nothing.
        self._options = [o for o in unquote(parts.username or "").split(",") if "-" in o or o == "strict"]
        if any(option.startswith(("session-", "lease-")) for option in self._options):
            raise ValueError("leave session and lease out of the gateway's URL: sessions are added to it")
        self.strict = "strict" in self._options
        self._client = Client(admin_url or _origin(parts, 2), token=token, timeout=REPORT_TIMEOUT)
        self._rules: dict[str, SiteRule] = {}
        self._down_until = self._quiet_until = self._rules_until = -inf

    def username(self, session: str | None) -> str:
        return ",".join([f"session-{session}", *self._options] if session else self._options)

    @property
    def rules_expired(self) -> bool:
        return time.monotonic() >= self._rules_until

    def read_rules(self) -> None:
        """Fetch the gateway's `sites:` entries. If that fails, the last ones stay in force."""
        try:
            self._rules = self._client.site_rules()
        except RotagateError as error:
            logger.warning("The gateway's site rules could not be read: %s", error)
        self._rules_until = time.monotonic() + RULES_LIFETIME

    def leaf_key_hash(self) -> str | None:
        """Raises `RotagateError`, since a browser that is launched without it could load no opened site."""
        return self._client.leaf_key_hash()

    def site(self, url: str) -> str:
        """The name under which the gateway paces and blocks this URL."""
        return site_of(urlsplit(url).hostname or "", self._rules)

    def rule(self, url: str) -> SiteRule:
        return self._rules.get(self.site(url)) or self._rules.get(EVERY_SITE, NO_RULE)

    def rotates_requests(self, url: str) -> bool:
        """Whether the gateway itself gives each request an exit, paces it, and retries its blocks."""
        rule = self.rule(url)
        return rule.retry_blocked and bool(rule.intercept or url.startswith("http:")) and not self.strict

    def is_block(self, url: str, status: int, headers: Mapping[str, str], statuses: Container[int]) -> bool:
        """Apply the gateway's rule for the site, and the caller's further `statuses`."""
        return status in statuses or bool(block_sign(status, headers, self.rule(url).block_statuses))

    def has_judged(self, url: str, status: int, headers: Mapping[str, str]) -> bool:
        """Whether the gateway saw this block itself. In HTTPS it lets a session's first challenge by."""
        if "rotagate-request" not in headers:  # It came through a tunnel.
            return False
        return self.is_block(url, status, {} if urlsplit(url).scheme == "https" else headers, ())

    def addresses(self, most: int) -> int | None:
        """How many addresses sessions can have, up to `most`. None if that cannot be told."""
        pool = next((option[5:] for option in self._options if option.startswith("pool-")), None)
        try:
            upstreams = self._client.upstreams(state="eligible", pool=pool, limit=most)
        except RotagateError as error:
            logger.warning("Blocks may go unreported: %s", error)
            return None
        return None if any(upstream.rotating for upstream in upstreams) else len(upstreams)

    def move(self, session: str | None, url: str, status: int, headers: Mapping[str, str]) -> bool:
        """Leave a blocked address. Returns whether the gateway knows of the block.

        A report bans the address, which would be wrong where the gateway has only slowed the site down.
        """
        if not self.has_judged(url, status, headers):
            return self.report(session, url, headers)
        if session and not self.strict:
            self.end([session])
        return True

    def report(self, session: str | None, url: str, headers: Mapping[str, str]) -> bool:
        """Whether the gateway took the report. Trouble is only logged: a crawl can go on without reports."""
        if time.monotonic() < self._down_until:
            return False
        wait = retry_after(headers, time.time())
        try:
            if session:
                self._client.report(urlsplit(url).hostname, session=session, retry_after=wait, current=True)
            else:
                self._client.report(request=headers.get("rotagate-request"), retry_after=wait)
        except RotagateError as error:
            now = time.monotonic()
            if isinstance(error, Unreachable):
                self._down_until = now + PAUSE
            if now >= self._quiet_until:
                self._quiet_until = now + PAUSE
                logger.warning("A block could not be reported: %s", error)
            return False
        return True

    def end(self, sessions: Iterable[str]) -> None:
        with suppress(RotagateError):  # The crawl's results do not depend on it.
            for session in sessions:
                self._client.end_session(session)


def new_session_name() -> str:
    return token_hex(8)


def _origin(url: SplitResult, port_offset: int = 0) -> str:
    host = f"[{url.hostname}]" if ":" in (url.hostname or "") else url.hostname
    port = url.port or (443 if url.scheme == "https" else 80)
    return f"{url.scheme}://{host}:{port + port_offset}"
