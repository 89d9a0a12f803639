"""What the Playwright helper and the Scrapy middleware both need to put a browser behind the gateway."""

from collections.abc import Mapping

from gateway.client.forwarder import forwarder_to
from gateway.client.sessions import NO_PASSWORD, Gateway

# WebRTC sends UDP past any proxy, which shows a site the machine's own address.
DISABLE_WEBRTC = "delete window.RTCPeerConnection; delete window.webkitRTCPeerConnection;"

_ACTION_HEADERS = ("cf-mitigated", "x-vercel-mitigated", "x-amzn-waf-action")


def proxy_settings(gateway: Gateway, session: str) -> dict[str, str]:
    """Playwright's `proxy` option. A site may get to see it, so it never holds the gateway's password."""
    username = gateway.username(session)
    if gateway.password == NO_PASSWORD:
        return {"server": gateway.session_url, "username": username, "password": NO_PASSWORD}
    forwarder = forwarder_to(gateway.session_url, gateway.password)
    return {"server": forwarder.url, "username": username, "password": forwarder.secret}


def chromium_args(gateway: Gateway | None = None) -> list[str]:
    """Launch arguments with which Chromium accepts this gateway's certificates, and verifies all others.

    Chromium accepts any chain that merely contains the key that is named. So that is not the CA's, which
    anyone may have, but the key of the gateway's certificates for sites, which only its clients see.
    """
    key = (gateway or Gateway()).leaf_key_hash()
    return [f"--ignore-certificate-errors-spki-list={key}"] if key else []


def is_challenge(headers: Mapping[str, str]) -> bool:
    """Whether a block is one that a browser may get past by running the page."""
    actions = {headers.get(name, "").lower() for name in _ACTION_HEADERS}
    return "x-dd-b" in headers or not actions.isdisjoint({"challenge", "captcha"})
