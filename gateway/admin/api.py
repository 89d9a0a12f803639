"""The calls under /api/v1."""

import asyncio
import heapq
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from urllib.parse import quote

from aiohttp import web
from yarl import URL

from gateway.admin import inputs, listing, views
from gateway.admin.backend import BACKEND, Backend
from gateway.config.errors import ConfigError
from gateway.config.lists.reader import read_list
from gateway.policy.model.failures import Refused, printable
from gateway.policy.model.options import Filter, country_code
from gateway.policy.model.rules import NO_RULE
from gateway.policy.model.session import Lease
from gateway.policy.model.spec import Spec, authority
from gateway.signs import EVERY_SITE

MAX_SKIPPED_SHOWN = 1000

routes = web.RouteTableDef()


@routes.get("/api/v1/status")
async def status(request: web.Request) -> web.Response:
    return web.json_response(views.status(request.app[BACKEND]))


@routes.get("/api/v1/traffic")
async def traffic(request: web.Request) -> web.Response:
    return web.json_response({"traffic": views.traffic(request.app[BACKEND])})


# Upstreams


@routes.get("/api/v1/upstreams")
async def upstreams(request: web.Request) -> web.Response:
    backend, query = request.app[BACKEND], inputs.query(request, inputs.UpstreamsQuery)
    found = await listing.search(backend.engine, query)
    distrust = views.distrust_in(backend.engine.blocks.oldest_first.values())
    view = partial(views.upstream, backend, distrust=distrust)
    return await listing.page("upstreams", query.of(found), view, len(found))


@routes.get("/api/v1/upstreams/{id}")
async def upstream(request: web.Request) -> web.Response:
    backend = request.app[BACKEND]
    engine = backend.engine
    found = engine.pool.find(request.match_info["id"])
    history = await _history(backend, found.id, 200)
    own = views.blocks_of(engine, found)
    blocks = [views.block(engine, block) for block in views.cooling(engine, own)]
    return web.json_response(views.upstream(backend, found) | {"transitions": history, "blocks": blocks})


@routes.get("/api/v1/transitions")
async def transitions(request: web.Request) -> web.Response:
    page = inputs.query(request, inputs.TransitionsQuery)
    return web.json_response({"transitions": page.of(await _history(request.app[BACKEND], None, page.end))})


async def _history(backend: Backend, id: str | None, limit: int) -> list[views.Json]:
    return [row | {"at": views.iso(row["at"])} for row in await backend.store.history(id, limit)]


@routes.post("/api/v1/upstreams/bulk")
async def bulk(request: web.Request) -> web.Response:
    backend, query = request.app[BACKEND], inputs.query(request, inputs.ImportQuery)
    try:
        given = await asyncio.to_thread(read_list, await request.read(), scheme=query.scheme)
    except ConfigError as error:
        raise Refused(400, str(error)) from None

    def identify() -> dict[str, Spec]:
        specs: Iterable[Spec] = given.specs
        if query.model_fields_set - {"scheme"}:
            specs = (
                replace(s, pool=query.pool, tier=query.tier, country=s.country or query.country)
                for s in specs
            )
        engine = backend.engine
        return {id: spec for spec in specs if (id := spec.id(engine.env.salt)) not in engine.pool.upstreams}

    async with backend.importing:
        if new := await asyncio.to_thread(identify):
            await backend.store.add_imports(new)
            await backend.apply_imports()
    skipped = [{"line": s.line, "reason": s.reason} for s in given.skipped[:MAX_SKIPPED_SHOWN]]
    counts = {"added": len(new), "unchanged": len(given.specs) - len(new)}
    return web.json_response(counts | {"skipped": skipped, "skipped_total": len(given.skipped)})


@routes.post("/api/v1/upstreams/{id}/{action:disable|enable}")
async def set_disabled(request: web.Request) -> web.Response:
    backend = request.app[BACKEND]
    found = backend.engine.pool.find(request.match_info["id"])
    await backend.store.set_disabled(found, request.match_info["action"] == "disable")
    return web.json_response(views.upstream(backend, found))


@routes.delete("/api/v1/upstreams/{id}")
async def delete(request: web.Request) -> web.Response:
    backend = request.app[BACKEND]
    id = backend.engine.pool.find(request.match_info["id"]).id
    if id not in backend.store.imports:
        raise Refused(409, "this upstream comes from the configuration: remove it there, or disable it")
    await backend.store.remove_import(id)
    await backend.apply_imports()
    return web.json_response({"deleted": id})


@routes.post("/api/v1/checks")
async def checks(request: web.Request) -> web.Response:
    request.app[BACKEND].start_checks()
    return web.json_response({"started": True}, status=202)


# Traffic


@routes.get("/api/v1/requests")
async def requests(request: web.Request) -> web.Response:
    engine, query = request.app[BACKEND].engine, inputs.query(request, inputs.RequestsQuery)
    jobs = list(reversed(engine.stats.recent_failed if query.failed else engine.stats.recent))
    return await listing.page("requests", query.of(jobs), partial(views.request, engine), len(jobs))


@routes.get("/api/v1/requests/{id}")
async def one_request(request: web.Request) -> web.Response:
    id = request.match_info["id"]
    if not (job := request.app[BACKEND].engine.stats.find(id)):
        raise Refused(404, f"unknown request '{printable(id, 60)}': only recent ones are kept")
    return web.json_response(views.request(request.app[BACKEND].engine, job))


@routes.get("/api/v1/sites")
async def sites(request: web.Request) -> web.Response:
    engine, page = request.app[BACKEND].engine, inputs.query(request, inputs.SitesQuery)
    seen = [
        site
        for site in engine.sites.all()
        if views.pace(site) or (not page.paced and (site.requests or site.blocks))
    ]
    top = heapq.nlargest(page.end, seen, key=lambda site: (site.failures + site.blocks, site.requests))
    return await listing.page("sites", page.of(top), partial(views.site, engine), len(seen))


@routes.get("/api/v1/rules")
async def rules(request: web.Request) -> web.Response:
    in_force = request.app[BACKEND].engine.env.rules
    entries = dict(in_force.sites)
    if in_force.other_sites != NO_RULE:
        entries[EVERY_SITE] = in_force.other_sites
    return web.json_response({"sites": {name: views.site_rule(rule) for name, rule in entries.items()}})


@routes.get("/api/v1/leaf-key")
async def leaf_key(request: web.Request) -> web.Response:
    ca = request.app[BACKEND].authority()
    return web.json_response({"spki_sha256": ca.leaf_key_hash if ca else None})


@routes.get("/api/v1/blocks")
async def blocks(request: web.Request) -> web.Response:
    engine, query = request.app[BACKEND].engine, inputs.query(request, inputs.BlocksQuery)
    live = [block for block in views.live_blocks(engine) if query.site in (None, block.site)]
    return await listing.page("blocks", query.of(live), partial(views.block, engine), len(live))


@routes.get("/api/v1/sessions")
async def sessions(request: web.Request) -> web.Response:
    engine, page = request.app[BACKEND].engine, inputs.query(request, inputs.Page)
    latest = list(islice(engine.sessions.latest_first(), page.offset, page.end))
    return await listing.page("sessions", latest, partial(views.session, engine), len(engine.sessions))


@routes.delete("/api/v1/sessions/{name}")
async def end_session(request: web.Request) -> web.Response:
    backend, name = request.app[BACKEND], request.match_info["name"]
    await backend.store.catch_up()
    backend.engine.sessions.end(name)
    await backend.store.flush()
    return web.json_response({"ended": name})


@routes.post("/api/v1/reports")
async def report(request: web.Request) -> web.Response:
    backend, given = request.app[BACKEND], await inputs.body(request, inputs.Report)
    engine, host = backend.engine, _host_of(given.site) if given.site else ""
    await backend.store.catch_up()
    if given.session:
        outcome = engine.reports.by_session(given.session, host, given.retry_after, given.current)
    elif given.lease:
        outcome = engine.reports.by_upstream(
            engine.leases.find(given.lease).upstream, host, given.retry_after
        )
    else:
        outcome = engine.reports.by_request(given.request or "", host, given.retry_after)
    await backend.store.flush()
    return web.json_response(outcome._asdict())


def _host_of(site: str) -> str:
    """Accept a host name, with or without a port, or any URL on that host."""
    try:
        bare_ipv6 = site.count(":") > 1 and "/" not in site and "[" not in site
        host = URL(site if "://" in site else f"http://[{site}]" if bare_ipv6 else f"http://{site}").raw_host
    except ValueError:
        host = None
    if not host or len(host) > 255 or not host.isprintable() or " " in host:
        raise Refused(400, "site must be a host name or a URL")
    return host


# Leases


@routes.post("/api/v1/leases")
async def acquire(request: web.Request) -> web.Response:
    given = await inputs.body(request, inputs.NewLease)
    backend, country = request.app[BACKEND], country_code(given.country)
    await backend.screen_for_lease(Filter(given.pool, country))
    lease = await backend.store.leases.acquire(given.holder, given.ttl, given.pool, country)
    return web.json_response(_lease(request, lease, with_password=True), status=201)


@routes.get("/api/v1/leases")
async def leases(request: web.Request) -> web.Response:
    live, query = views.live_leases(request.app[BACKEND].engine), inputs.query(request, inputs.LeasesQuery)
    return await listing.page("leases", query.of(live), partial(_lease, request), len(live))


@routes.post("/api/v1/leases/{id}/renew")
async def renew(request: web.Request) -> web.Response:
    ttl = (await inputs.body(request, inputs.Renewal)).ttl
    lease = await request.app[BACKEND].store.leases.renew(request.match_info["id"], ttl)
    return web.json_response(_lease(request, lease, with_password=True))


@routes.delete("/api/v1/leases/{id}")
async def release(request: web.Request) -> web.Response:
    await request.app[BACKEND].store.leases.release(request.match_info["id"])
    return web.json_response({"released": request.match_info["id"]})


def _lease(request: web.Request, lease: Lease, *, with_password: bool = False) -> views.Json:
    """`proxy_url` is on the port that always asks for credentials, so that browsers send them too."""
    backend = request.app[BACKEND]
    settings = backend.settings()
    host = settings.session_listen.host
    if host in ("0.0.0.0", "::"):
        host = request.url.host or "127.0.0.1"
    password = quote(settings.password, safe="") if settings.password and with_password else "x"
    return views.lease(
        backend.engine, lease, f"{password}@{authority(host, backend.ports['session_listen'])}"
    )
