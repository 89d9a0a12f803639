"""Keeps the settings and the upstreams up to date with the files and URLs that they come from.

A source that cannot be read changes nothing: what it last gave stays in use. All parsing is done in a
thread, so that a large list does not hold up traffic.
"""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from functools import partial
from pathlib import Path

from gateway.config.download import download
from gateway.config.errors import ConfigError
from gateway.config.files import STDIN
from gateway.config.lists.reader import Listing, read_file, read_list
from gateway.config.settings import Settings
from gateway.config.upstreams import ListSource, Origin, label
from gateway.config.watch import Stamp, notify, routes, settled, stamp
from gateway.policy.spec import Identity, Spec

__all__ = ["Apply", "Sources", "read_file"]

POLL = 2.0  # events can be missed: on network mounts, or when a folder is replaced
FILE_RETRY = 30.0  # for a file that could not be read and has not changed since
URL_RETRY, URL_RETRY_MAX = 1.0, 60.0
FIRST_TIMEOUT, TIMEOUT = 10.0, 60.0  # a silent vendor may delay start-up only briefly
_SKIPPED_SHOWN = 5
_FIXED_AT_START = ("listen", "session_listen", "admin_listen", "state")

log = logging.getLogger("rotagate.config")

Apply = Callable[[Settings, list[Spec]], Awaitable[None]]


class Sources:
    def __init__(self, load: Callable[[], Settings], config_path: Path | None) -> None:
        self._load = load
        self._config = Origin(config_path or Path("settings"), "")
        self._has_config = config_path is not None
        self._stamps: dict[Origin, Stamp] = {self._config: stamp(config_path) if config_path else None}
        self.settings = load()
        self._sources = _list_sources(self.settings)
        self._lists: dict[Origin, Listing] = {}  # the last good one of each
        self._problems: dict[Origin, str] = {}
        self._retry_at: dict[Origin, float] = {}
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        self._wake = asyncio.Event()
        self._forced = False  # by `reload`
        self._dirty = False  # something was read that is not yet applied

    @property
    def problems(self) -> dict[str, str]:
        """Why the last read of each failing source failed, by the source's name."""
        named: dict[str, str] = {}
        for number, (origin, why) in enumerate(self._problems.items(), 1):
            named[f"{origin.name} ({number})" if origin.name in named else origin.name] = why
        return named

    async def read(self) -> list[Spec]:
        """The first load. A bad file is an error; a `list_url` that is down is only a problem."""
        for origin in self._sources:
            if isinstance(path := origin.location, Path):
                self._stamps[origin] = stamp(path)
                await self._keep(origin, await asyncio.to_thread(read_file, path, origin.scheme))
        await asyncio.gather(*(self._fetch(origin, FIRST_TIMEOUT) for origin in self._urls()))
        self._dirty = False
        return await asyncio.to_thread(_merge, self.settings, dict(self._lists))

    def reload(self) -> None:
        """Has `watch` read every source again now, whether or not it seems changed."""
        self._forced = True
        self._wake.set()

    async def watch(self, apply: Apply) -> None:
        """Calls `apply` after each change, one call at a time, until cancelled."""
        try:
            while True:
                self._wake.clear()
                forced, self._forced = self._forced, False
                await self._read_files(forced)
                self._follow(restart=forced)
                if self._dirty or forced:
                    self._dirty = False
                    await apply(
                        self.settings, await asyncio.to_thread(_merge, self.settings, dict(self._lists))
                    )
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL):
                        await self._wake.wait()
        finally:
            tasks, self._tasks = self._tasks.values(), {}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _files(self) -> dict[Origin, Path]:
        """What can be read again: not standard input, nor a pipe."""
        origins = [self._config, *self._sources] if self._has_config else self._sources
        paths = {origin: origin.location for origin in origins if isinstance(origin.location, Path)}
        return {origin: path for origin, path in paths.items() if path != STDIN and not _is_stream(path)}

    def _urls(self) -> list[Origin]:
        return [origin for origin in self._sources if isinstance(origin.location, str)]

    async def _read_files(self, forced: bool) -> None:
        now = time.monotonic()
        due = {
            origin: path
            for origin, path in self._files().items()
            if forced or stamp(path) != self._stamps.get(origin) or self._retry_at.get(origin, now) < now
        }
        ready = await settled(due.values())
        if self._config in due and due[self._config] in ready:
            await self._read_config(due[self._config])
        for origin, path in self._files().items():
            if origin != self._config and ((origin in due and path in ready) or origin not in self._stamps):
                await self._read_list(origin, path)

    async def _read_config(self, path: Path) -> None:
        before = self._stamps[self._config] = stamp(path)
        try:
            settings = self._as_bound(await asyncio.to_thread(self._load))
        except ConfigError as error:
            self._failed(self._config, error, "keeping the last good settings")
            return
        if stamp(path) == before:  # or else it is being written again
            self._adopt(settings)
            self._recovered(self._config)

    def _as_bound(self, settings: Settings) -> Settings:
        """The new settings, but with what only a restart can change left as it is."""
        fixed = {key: getattr(self.settings, key) for key in _FIXED_AT_START}
        bound = dataclasses.replace(settings, **fixed)
        if unguarded := bound.unguarded():
            raise ConfigError(f"{unguarded[0]} stays as it is until a restart, and {unguarded[1]}")
        if moved := [key for key in fixed if getattr(settings, key) != fixed[key]]:
            log.warning("%s: the change to %s needs a restart", self._config.name, " and ".join(moved))
        return bound

    def _adopt(self, settings: Settings) -> None:
        old, new = self._sources, _list_sources(settings)
        gone = [origin for origin in old if origin not in new]
        added = [origin for origin in new if origin not in old]
        # An entry whose path or URL was edited keeps its list until the new one has been read.
        for before, after in zip(gone, added, strict=False):
            if before in self._lists:
                self._lists[after] = self._lists[before]
        for origin in gone:
            for table in self._lists, self._stamps, self._problems, self._retry_at:
                table.pop(origin, None)
        self.settings, self._sources, self._dirty = settings, new, True

    async def _read_list(self, origin: Origin, path: Path) -> None:
        before = self._stamps[origin] = stamp(path)
        try:
            listing = await asyncio.to_thread(read_file, path, origin.scheme)
        except ConfigError as error:
            self._failed(origin, error, self._fallback(origin))
            return
        if stamp(path) == before:
            await self._keep(origin, listing)
            self._dirty = True

    def _follow(self, restart: bool) -> None:
        """Keeps one task watching the files, and one refreshing each URL."""
        paths = routes(self._files().values())
        wanted: dict[Hashable, Callable[[], Coroutine[None, None, None]]]
        wanted = {paths: partial(notify, paths, self._wake.set)}
        for origin in self._urls():
            refresh = self._sources[origin].options.refresh
            wanted[origin, refresh] = partial(self._refresh, origin, refresh, at_once=restart)
        for key in list(self._tasks):
            if restart or key not in wanted:
                self._tasks.pop(key).cancel()
        for key in wanted.keys() - self._tasks.keys():
            self._tasks[key] = asyncio.create_task(wanted[key]())

    async def _refresh(self, origin: Origin, every: float, at_once: bool) -> None:
        if at_once or origin not in self._stamps:
            await self._fetch(origin, TIMEOUT)
        retry = URL_RETRY
        while True:
            failing = origin in self._problems
            await asyncio.sleep(min(retry, every) if failing else every)
            retry = min(retry * 2, URL_RETRY_MAX) if failing else URL_RETRY
            await self._fetch(origin, TIMEOUT)

    async def _fetch(self, origin: Origin, timeout: float) -> None:
        self._stamps[origin] = None  # has been tried
        try:
            data = await download(str(origin.location), timeout)
            listing = await asyncio.to_thread(read_list, data, scheme=origin.scheme)
        except ConfigError as error:
            self._failed(origin, error, self._fallback(origin))
        else:
            await self._keep(origin, listing)

    async def _keep(self, origin: Origin, listing: Listing) -> None:
        self._recovered(origin)
        if await asyncio.to_thread(listing.__eq__, self._lists.get(origin)) is True:
            return
        self._lists[origin], self._dirty = listing, True
        self._wake.set()
        for skipped in listing.skipped[:_SKIPPED_SHOWN]:
            log.warning("%s: skipped %s", origin.name, skipped)
        if (more := len(listing.skipped) - _SKIPPED_SHOWN) > 0:
            log.warning("%s: skipped %d more lines; `rotagate parse` shows them all", origin.name, more)

    def _fallback(self, origin: Origin) -> str:
        return "keeping its last good list" if origin in self._lists else "it will be tried again"

    def _failed(self, origin: Origin, error: ConfigError, outcome: str) -> None:
        why = str(error).removeprefix(f"{origin.name}: ")
        if self._problems.get(origin) != why:
            log.warning("%s: %s (%s)", origin.name, why, outcome)
        self._problems[origin] = why
        self._retry_at[origin] = time.monotonic() + FILE_RETRY

    def _recovered(self, origin: Origin) -> None:
        self._retry_at.pop(origin, None)
        if self._problems.pop(origin, None):
            log.info("%s: can be read again", origin.name)


def _is_stream(path: Path) -> bool:
    try:
        return path.is_fifo() or path.is_char_device()
    except OSError:
        return False


def _list_sources(settings: Settings) -> dict[Origin, ListSource]:
    return {source.origin: source for source in settings.upstreams if isinstance(source, ListSource)}


def _merge(settings: Settings, lists: dict[Origin, Listing]) -> list[Spec]:
    """Every upstream in the order written. One that is named twice keeps its first entry's options."""
    merged: dict[Identity, Spec] = {}
    for item in settings.upstreams:
        if isinstance(item, Spec):
            merged.setdefault(item.identity, item)
        elif item.origin in lists:
            for spec in label(lists[item.origin].specs, item.options):
                merged.setdefault(spec.identity, spec)
    return list(merged.values())
