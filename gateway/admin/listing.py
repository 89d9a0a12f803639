"""Searches and pages a pool in batches, so that a large one does not hold up traffic."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence

from aiohttp import web

from gateway.admin import inputs, views
from gateway.policy.engine import Engine
from gateway.policy.model.upstream import Upstream

SEARCH_BATCH, WRITE_BATCH = 10_000, 250  # Each batch takes a few milliseconds.


async def search(engine: Engine, query: inputs.UpstreamsQuery) -> list[Upstream]:
    engine.advance()
    everything = list(engine.pool.upstreams.values())
    text = (query.q or "").strip().lower().rpartition("://")[2]
    if not (query.pool or query.state or text):
        return everything
    found: list[Upstream] = []
    async for some in _slices(everything, SEARCH_BATCH):
        if query.pool:
            some = [u for u in some if u.spec.pool == query.pool]
        if query.state:
            state = query.state
            some = [u for u, its in zip(some, views.shown_states(engine, some), strict=True) if its is state]
        found += _matching(engine, some, text) if text else some
    return found


def _matching(engine: Engine, upstreams: Sequence[Upstream], text: str) -> list[Upstream]:
    """Credentials are never searched, or a password could be found a letter at a time."""
    pools = {name for name in engine.spending.meters if text in name.lower()}
    host, colon, port = text.replace("[", "").replace("]", "").rpartition(":")
    is_port = port.isdigit()  # Formatting every port is the slowest part, so it is skipped where possible.
    return [
        u
        for u in upstreams
        if text in (spec := u.spec).host
        or text in u.id
        or (is_port and spec.host.endswith(host) and str(spec.port).startswith(port))
        or (colon and not port and spec.host.endswith(host))
        or text == spec.country
        or text == spec.scheme
        or spec.pool in pools
        or (u.exit_ip and text in u.exit_ip)
        or (
            (reason := (views.shown_health(u) if engine.accounts.paused else u.health).reason)
            and text in reason
        )
    ]


async def page[Item](
    name: str, items: Sequence[Item], view: Callable[[Item], views.Json], total: int
) -> web.Response:
    """`{"total": total, name: [view(item), ...]}`."""
    parts = [json.dumps(list(map(view, some)))[1:-1] async for some in _slices(items, WRITE_BATCH)]
    return web.json_response(text=f'{{"total": {total}, "{name}": [{", ".join(parts)}]}}')


async def _slices[Item](items: Sequence[Item], size: int) -> AsyncIterator[Sequence[Item]]:
    for start in range(0, len(items), size):
        if start:
            await asyncio.sleep(0)
        yield items[start : start + size]
