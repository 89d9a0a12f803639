"""What the Scrapy middleware and the Playwright helper share: logins for sessions, and block reports."""

import logging
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import inf
from secrets import token_hex
from urllib.parse import SplitResult, unquote, urlsplit

from gateway.client.api import Client, split_url
from gateway.client.errors import RotagateError, Unreachable
from gateway.policy.signs import retry_after

DEFAULT_URL = "http://127.0.0.1:8899"
REPORT_TIMEOUT = 5.0  # a page waits for its report
PAUSE = 10.0  # between tries at an admin API that is down, and between warnings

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
        self.password = unquote(parts.password or "") or os.environ.get("ROTAGATE_PASSWORD") or "x"
        # A name without a hyphen, such as `user`, asks for nothing.
        self._options = [o for o in unquote(parts.username or "").split(",") if "-" in o or o == "strict"]
        if any(option.startswith(("session-", "lease-")) for option in self._options):
            raise ValueError("leave session and lease out of the gateway's URL: sessions are added to it")
        self._client = Client(admin_url or _origin(parts, 2), token=token, timeout=REPORT_TIMEOUT)
        self._down_until = self._quiet_until = -inf

    def username(self, session: str) -> str:
        return ",".join([f"session-{session}", *self._options])

    def addresses(self, most: int) -> int | None:
        """How many addresses sessions can have, up to `most`. None if that cannot be told."""
        pool = next((option[5:] for option in self._options if option.startswith("pool-")), None)
        try:
            upstreams = self._client.upstreams(state="eligible", pool=pool, limit=most)
        except RotagateError as error:
            logger.warning("Blocks may go unreported: %s", error)
            return None
        return None if any(upstream.rotating for upstream in upstreams) else len(upstreams)

    def report(self, session: str, url: str, headers: Mapping[str, str]) -> bool:
        """Whether the gateway took the report. Trouble is only logged: a crawl can go on without reports."""
        if time.monotonic() < self._down_until:
            return False
        wait = retry_after(headers, time.time())
        try:
            self._client.report(urlsplit(url).hostname, session=session, retry_after=wait, current=True)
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
        with suppress(RotagateError):  # they expire by themselves
            for session in sessions:
                self._client.end_session(session)


def new_session_name() -> str:
    return token_hex(8)


def _origin(url: SplitResult, ports_on: int = 0) -> str:
    host = f"[{url.hostname}]" if ":" in (url.hostname or "") else url.hostname
    port = url.port or (443 if url.scheme == "https" else 80)
    return f"{url.scheme}://{host}:{port + ports_on}"
