"""The parts of the gateway that the admin port uses."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from aiohttp import web

from gateway.admin.traffic import Traffic
from gateway.config.settings import Settings
from gateway.policy.engine import Engine
from gateway.policy.model.options import Filter
from gateway.store.store import Store

if TYPE_CHECKING:
    from gateway.intercept.authority import Authority


@dataclass(frozen=True)
class Backend:
    engine: Engine
    store: Store
    settings: Callable[[], Settings]
    authority: Callable[[], Authority | None]  # This gives None while nothing is intercepted.
    ports: dict[str, int]  # These are the bound ports, by the listener's key in the settings.
    apply_imports: Callable[[], Awaitable[None]]
    start_checks: Callable[[], None]
    screen_for_lease: Callable[[Filter], Awaitable[None]]
    source_problems: Callable[[], list[str]]
    gauges: Callable[[], dict[str, int]]
    dropped_log_lines: Callable[[], int]
    traffic: Traffic
    # Without this lock, two imports could both add the same upstream.
    importing: asyncio.Lock = field(default_factory=asyncio.Lock)


BACKEND = web.AppKey("backend", Backend)
