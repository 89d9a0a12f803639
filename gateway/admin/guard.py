"""Who may use the admin port. The browsers that we serve load hostile pages, which can reach loopback."""

import hmac
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from gateway.admin.backend import BACKEND
from gateway.policy.model.failures import Refused

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Check access, and turn every error into JSON."""
    try:
        _check(request, request.app[BACKEND].settings().admin_token)
        response = await handler(request)
    except Refused as refused:
        response = web.json_response({"error": str(refused)}, status=refused.status)
        if refused.status == 401:
            response.headers["WWW-Authenticate"] = 'Bearer realm="rotagate"'
    except web.HTTPError as error:
        response = web.json_response({"error": error.text}, status=error.status)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
    response.headers.update(HEADERS)
    return response


def _check(request: web.Request, token: str | None) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    given_bytes = given.strip().encode(errors="surrogateescape")
    if token and scheme.lower() == "bearer" and hmac.compare_digest(given_bytes, token.encode()):
        return
    # With a token set, only the dashboard's files, the health checks and the CA's certificate are open.
    if token and (
        request.path in ("/", "/healthz", "/readyz", "/ca.pem") or request.path.startswith("/static/")
    ):
        return
    if token:
        raise Refused(401, "this needs the admin token, as `Authorization: Bearer TOKEN`")
    host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
    if not _is_local(host):
        raise Refused(403, "foreign Host header: use 127.0.0.1 or localhost, or set `admin_token`")
    if origin is not None and origin.lower() != f"http://{host.lower()}":
        raise Refused(403, "requests from other origins need the admin token")


def _is_local(host: str) -> bool:
    try:
        name = URL(f"http://{host}").host or ""
        return "@" not in host and (name == "localhost" or ip_address(name).is_loopback)
    except ValueError:
        return False
