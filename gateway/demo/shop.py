"""The demo's HTTPS site, which limits how often each address may ask."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from gateway.intercept.authority import Authority
from gateway.intercept.leaves import Issuer

LIMIT = 4  # Each address may have this many pages a second, and save up a second's worth.


@asynccontextmanager
async def shop(host: str, authority: Authority) -> AsyncIterator[str]:
    """Yields its URL. A page holds the address that asked for it."""
    used_until: dict[str | None, float] = {}

    async def page(request: web.BaseRequest) -> web.Response:
        now = time.monotonic()
        until = max(now, used_until.get(request.remote, now)) + 1 / LIMIT
        if until > now + 1:
            return web.Response(status=429, text="Slow down")
        used_until[request.remote] = until
        return web.Response(text=request.remote)

    runner = web.ServerRunner(web.Server(page, access_log=None))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=Issuer(authority).context(host)).start()
        yield f"https://{host}:{runner.addresses[0][1]}/"
    finally:
        await runner.cleanup()
