"""The admin port's application."""

from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gateway.admin import api, views
from gateway.admin.backend import BACKEND, Backend
from gateway.admin.guard import guard
from gateway.admin.metrics import registry_for
from gateway.config.files import MAX_BYTES
from gateway.policy.model.failures import Refused

STATIC = Path(__file__).with_name("static")


def admin_app(backend: Backend) -> web.Application:
    registry = registry_for(backend)

    async def dashboard(request: web.Request) -> web.FileResponse:
        return web.FileResponse(STATIC / "index.html")

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def healthz(request: web.Request) -> web.Response:
        """This always answers 200, since a restart would not fix a full disk or a vendor's outage."""
        return web.json_response({"status": "degraded" if views.problems(backend) else "ok"})

    async def readyz(request: web.Request) -> web.Response:
        if backend.engine.can_serve():
            return web.json_response({"status": "ready"})
        return web.json_response({"status": "nothing can serve"}, status=503)

    async def ca(request: web.Request) -> web.Response:
        if not (authority := backend.authority()):
            raise Refused(404, "this gateway opens no HTTPS: set `intercept: true`, or use --intercept")
        return web.Response(text=authority.pem, content_type="application/x-pem-file")

    app = web.Application(middlewares=[guard], client_max_size=MAX_BYTES)
    app[BACKEND] = backend
    app.add_routes(api.routes)
    app.add_routes([web.get("/", dashboard), web.get("/metrics", metrics), web.get("/ca.pem", ca)])
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    app.router.add_static("/static", STATIC)
    return app
