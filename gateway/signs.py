"""Signs that a target has blocked an upstream. The gateway and the client helpers share this rule."""

from collections.abc import Container, Mapping
from email.utils import mktime_tz, parsedate_tz

EVERY_SITE = "*"  # The `sites:` entry of this name holds the defaults.
SIGN_HEADERS = frozenset({"cf-mitigated", "x-vercel-mitigated", "x-amzn-waf-action", "x-dd-b"})


def block_sign(status: int, headers: Mapping[str, str], block_statuses: Container[int] = ()) -> str | None:
    """What marks this response as a block, if anything. Header names are in lower case."""
    if status == 429 or status in block_statuses:
        return f"status {status}"
    if SIGN_HEADERS.isdisjoint(headers):
        return None
    for name in ("cf-mitigated", "x-vercel-mitigated"):
        if (action := headers.get(name, "").lower()) in ("challenge", "deny"):
            return f"{name}: {action}"
    if status in (202, 405) and "x-amzn-waf-action" in headers:
        return f"status {status} with x-amzn-waf-action"
    if status in (401, 403) and "x-dd-b" in headers:
        return f"status {status} with x-dd-b"
    return None


def site_of(host: str, entries: Container[str]) -> str:
    """The closest of the `sites:` entries that covers the host, or else the host itself."""
    name = host = host.lower().rstrip(".")
    while entries and name:
        if name in entries:
            return name
        name = name.partition(".")[2]
    return host


def retry_after(headers: Mapping[str, str], utc_now: float) -> float | None:
    """The seconds that `Retry-After` asks for, whether it holds a number or a date."""
    value = headers.get("retry-after", "").strip()
    if value.isascii() and value.isdigit():
        return float(value[:12])
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - utc_now) if date else None
    except ValueError, OverflowError:
        return None
