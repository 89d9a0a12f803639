"""The gateway, wired together."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from random import Random
from typing import TYPE_CHECKING

from aiohttp import web

from gateway import logs
from gateway.admin.backend import Backend
from gateway.admin.server import admin_app
from gateway.admin.traffic import Traffic
from gateway.ca import CaLoader
from gateway.checks.health import Checker
from gateway.checks.questions import Questioner
from gateway.checks.screening import Screener
from gateway.checks.sweeps import Sweeper
from gateway.config.errors import ConfigError
from gateway.config.settings import Address, Settings
from gateway.config.sources import Sources
from gateway.intercept.certificates import Certificates
from gateway.policy.engine import TICK, Engine
from gateway.policy.model.environment import Environment
from gateway.policy.model.spec import Spec
from gateway.proxy.server import Proxy
from gateway.store.store import Store, database_at
from gateway.tasks import Tasks
from gateway.upstream.dialer import Dialer

if TYPE_CHECKING:
    from gateway.intercept.authority import Authority

INTERRUPT_DRAIN = 1.0

log = logging.getLogger("rotagate")

# aiohttp would log a malformed admin request's offending line, which may hold the token.
_admin_log = logging.Logger("rotagate.admin")
_admin_log.addFilter(
    lambda record: not record.exc_info or "aiohttp" not in type(record.exc_info[1]).__module__
)
_admin_log.parent = log


class Gateway:
    def __init__(
        self, sources: Sources, descriptors: int = 1024, *, authority: Authority | None = None
    ) -> None:
        """`authority` takes the place of the CA beside the state, but not of one that `ca` names."""
        self.sources = sources
        self.engine = Engine(Environment(sources.settings.rules, time.monotonic, time.time, Random()))
        self._log = logs.EventLog(self.engine.env)
        self._database = database_at(sources.settings.state, guest=sources.settings.guest)
        self.store = Store(self._database, self.engine)
        self.dialer = Dialer(self.engine, most_idle=descriptors // 4)
        self.certificates = Certificates()
        self._ca = CaLoader(self.certificates, authority)
        self.proxy = Proxy(
            self.dialer, descriptors, self.store, self.certificates.context_for, self._log.finished
        )
        self.checker = Checker(self.dialer, descriptors // 4)
        self.traffic = Traffic(self.engine)
        self._connects = Tasks()
        self._screener = Screener(self.dialer, self._connects, descriptors)
        self._sweeper = Sweeper(self.dialer, self._connects, descriptors)
        self._questioner = Questioner(self.dialer, self._connects)
        self.ports: dict[str, int] = {}
        self.interrupted = False  # After Ctrl-C a person is waiting, so the drain is short.
        self._specs: list[Spec] = []
        self._applying = asyncio.Lock()

    @property
    def settings(self) -> Settings:
        return self.sources.settings

    @property
    def grace(self) -> float:
        """How long open requests and tunnels get when it stops."""
        return min(self.settings.drain, INTERRUPT_DRAIN) if self.interrupted else self.settings.drain

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Gateway]:
        """Serves until the block is left, then drains. A bad start raises `ConfigError` or `StateError`."""
        async with AsyncExitStack() as stack:
            specs = await self.sources.read(use_copies=True)
            stack.push_async_callback(self._database.close)
            await self.store.open()
            await self.sources.save()
            await self._ca.load(self.settings)
            await self._apply(self.settings, specs)
            stack.push_async_callback(self.store.close)
            stack.push_async_callback(self._connects.cancel)
            background = Tasks()
            stack.push_async_callback(background.cancel)
            await self._listen(stack)
            for loop in (
                self._tick,
                self._follow_imports,
                self.store.run,
                partial(self.sources.watch, self._reload),
                partial(self.checker.keep_schedule, lambda: self.store.is_leader),
            ):
                background.spawn(_restart_on_error(loop))
            yield self

    async def _listen(self, stack: AsyncExitStack) -> None:
        """All ports are bound in one step, so whoever finds one open can use the others."""
        with ExitStack() as on_error:
            bound = {
                key: on_error.enter_context(_bind(key, at)) for key, at in self.settings.listeners.items()
            }
            on_error.pop_all()
        self.ports |= {key: listener.getsockname()[1] for key, listener in bound.items()}
        self.dialer.admin_port = self.ports["admin_listen"]
        runner = web.AppRunner(
            admin_app(self._backend()), access_log=None, logger=_admin_log, shutdown_timeout=1
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(lambda: self.proxy.close(self.grace))
        await self.proxy.serve(bound["listen"], always_ask=False)
        await self.proxy.serve(bound["session_listen"], always_ask=True)
        await web.SockSite(runner, bound["admin_listen"]).start()

    def _backend(self) -> Backend:
        return Backend(
            engine=self.engine,
            store=self.store,
            settings=lambda: self.settings,
            authority=lambda: self.certificates.authority if self.settings.intercepts else None,
            ports=self.ports,
            apply_imports=self._reconcile,
            start_checks=self.checker.request,
            screen_for_lease=self._screener.screen_for_lease,
            source_problems=self._source_problems,
            gauges=lambda: self.proxy.gauges() | {"tasks": len(asyncio.all_tasks())},
            dropped_log_lines=logs.dropped,
            traffic=self.traffic,
        )

    def _source_problems(self) -> list[str]:
        problems = [f"{name}: {why}" for name, why in self.sources.problems.items()]
        return [*problems, self._ca.problem] if self._ca.problem else problems

    async def _reload(self, settings: Settings, specs: list[Spec]) -> None:
        await self._ca.reload(settings)
        await self._apply(settings, specs)
        log.info("reloaded: %d upstreams", len(self.engine.pool.upstreams))

    async def _apply(self, settings: Settings, specs: list[Spec]) -> None:
        self._specs, self.proxy.password = specs, settings.password
        self.proxy.reports_all = settings.log.access or settings.log.level == "debug"
        logs.adjust(settings.log)
        self.dialer.trust(settings.target_ca)
        awaited = frozenset(options.pool for options in self.sources.unread)
        # A list that has just arrived is still awaited until its upstreams are in the pool.
        self.engine.pool.awaited |= awaited
        await self._reconcile()
        self.engine.pool.awaited = awaited

    async def _reconcile(self) -> None:
        async with self._applying:
            specs = [*self._specs, *self.store.imports.values()]
            for _ in self.engine.apply(self._ca.limit(self.settings.rules), specs):
                await asyncio.sleep(0)

    async def _follow_imports(self) -> None:
        while await self.store.imports_changed.wait():
            self.store.imports_changed.clear()
            await self._reconcile()

    async def _tick(self) -> None:
        while True:
            self.engine.tick()
            self.proxy.tick()
            self._screener.tick()
            self._sweeper.tick()
            self._questioner.tick()
            self.traffic.tick()
            self._log.tick()
            await asyncio.sleep(TICK)


async def _restart_on_error(loop: Callable[[], Awaitable[None]]) -> None:
    """A fault in a background loop must neither stop the traffic nor silently end the loop."""
    while True:
        try:
            await loop()
        except Exception:
            log.exception("a background task failed, and will be started again")
        await asyncio.sleep(1)


def _bind(key: str, address: Address) -> socket.socket:
    try:
        listener = socket.create_server(
            address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET
        )
    except OSError as error:
        why = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "unknown host"
        raise ConfigError(f"cannot listen on {address} ({key}): {why}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted connections inherit this.
    return listener
