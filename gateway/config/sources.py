"""Keeps the settings and the upstreams up to date with the files and URLs that they come from.

A source that cannot be read keeps what it last gave, and is never given another source's list. All parsing
is done in a thread, so that a large list does not hold up traffic.
"""

import asyncio
import contextlib
import dataclasses
import logging
import operator
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from functools import partial
from pathlib import Path

from gateway.config.copies import Copies
from gateway.config.download import download
from gateway.config.errors import ConfigError
from gateway.config.files import STDIN
from gateway.config.lists.reader import Listing, read_file, read_list
from gateway.config.schema import UpstreamSection
from gateway.config.settings import Settings
from gateway.config.source_state import Source, merge, sources_of
from gateway.config.upstreams import Origin
from gateway.config.watch import fingerprint, notify, settled, with_symlinks
from gateway.policy.model.spec import Spec

POLL = 2.0  # Events can be missed on network mounts, or when a folder is replaced.
URL_RETRY, URL_RETRY_MAX = 1.0, 60.0
FIRST_TIMEOUT, TIMEOUT = 10.0, 60.0  # A silent vendor may delay start-up only briefly.
_SKIPPED_SHOWN = 5
_FIXED_AT_START = ("listen", "session_listen", "admin_listen", "state")

log = logging.getLogger("rotagate.config")

Apply = Callable[[Settings, list[Spec]], Awaitable[None]]


class Sources:
    def __init__(self, load: Callable[[], Settings], config_path: Path | None) -> None:
        self._load = load
        self._config_path = config_path
        self._config = Source(Origin(config_path or Path("settings"), ""))
        self._config.fingerprint = fingerprint(config_path) if config_path else None
        self.settings = load()
        self._lists = sources_of(self.settings, {})
        self._copies: Copies | None = None
        self._unread: list[UpstreamSection] = []
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        self._wake = asyncio.Event()
        self._reload_requested = False
        self._dirty = False  # Something was read that is not yet applied.
        self._fetched = False  # A copy that could not be saved is tried again after the next fetch.

    @property
    def problems(self) -> dict[str, str]:
        """Why the last read of each failing source failed, by the source's name."""
        failing = [(s.origin.name, s.problem) for s in (self._config, *self._lists.values()) if s.problem]
        named: dict[str, str] = {}
        for number, (name, why) in enumerate(failing, 1):
            named[f"{name} ({number})" if name in named else name] = why
        return named

    @property
    def unread(self) -> list[UpstreamSection]:
        """The entries that had never given a list when the upstreams were last handed out."""
        return self._unread

    async def read(self, *, use_copies: bool = False) -> list[Spec]:
        """The first load. A bad file is an error; a `list_url` that is down is only a problem."""
        if use_copies and self._config_path:
            self._copies = Copies(self.settings.state, self._config_path)
        for origin, source in self._lists.items():
            if isinstance(path := origin.location, Path):
                source.tried, source.fingerprint = True, fingerprint(path)
                await self._accept(source, await asyncio.to_thread(read_file, path, origin.scheme))
        await asyncio.gather(*(self._fetch(source, at_start=True) for source in self._urls()))
        return await self._upstreams()

    async def save(self) -> None:
        """Update the copies on disk. Only the gateway that owns the state deletes any."""
        self._fetched = False
        if not self._copies:
            return
        if not self.settings.guest:
            await asyncio.to_thread(self._copies.keep_only, [source.origin for source in self._urls()])
        for source in self._urls():
            if (listing := source.listing) and not source.saved:
                saved = await asyncio.to_thread(self._copies.save, source.origin, listing)
                source.saved = saved and source.listing is listing

    def reload(self) -> None:
        """Has `watch` read every source again now, whether or not it seems changed."""
        self._reload_requested = True
        self._wake.set()

    async def watch(self, apply: Apply) -> None:
        """Calls `apply` after each change, one call at a time, until cancelled."""
        try:
            while True:
                self._wake.clear()
                forced, self._reload_requested = self._reload_requested, False
                await self._read_files(forced)
                self._update_tasks(restart=forced)
                changed = self._dirty or forced
                if changed:
                    await apply(self.settings, await self._upstreams())
                if changed or self._fetched:
                    await self.save()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL):
                        await self._wake.wait()
        finally:
            tasks, self._tasks = self._tasks.values(), {}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _upstreams(self) -> list[Spec]:
        sources = self._lists.values()
        self._dirty = False
        self._unread = [entry for source in sources if not source.listing for entry in source.entries]
        lists = {source.origin: source.in_use for source in sources if source.in_use}
        return await asyncio.to_thread(merge, self.settings, lists)

    def _files(self) -> dict[Source, Path]:
        """Return the files that can be read again, which leaves out standard input and pipes."""
        sources = [self._config, *self._lists.values()] if self._config_path else self._lists.values()
        paths = {source: path for source in sources if isinstance(path := source.origin.location, Path)}
        return {source: path for source, path in paths.items() if path != STDIN and not _is_stream(path)}

    def _urls(self) -> list[Source]:
        return [source for origin, source in self._lists.items() if isinstance(origin.location, str)]

    async def _read_files(self, forced: bool) -> None:
        now = time.monotonic()
        due = {
            source: path
            for source, path in self._files().items()
            if forced or fingerprint(path) != source.fingerprint or source.retry_at < now
        }
        stable = await settled(due.values())
        ready = {source for source, path in due.items() if path in stable}
        if self._config in ready:
            await self._read_config(due[self._config])
        for source, path in self._files().items():
            if source is not self._config and (source in ready or not source.tried):
                await self._read_list(source, path)

    async def _read_config(self, path: Path) -> None:
        before = fingerprint(path)
        try:
            settings = self._keep_fixed_settings(await asyncio.to_thread(self._load))
        except ConfigError as error:
            self._config.failed(error, "keeping the last good settings")
        else:
            if fingerprint(path) != before:  # It is being written again.
                return
            self.settings, self._lists, self._dirty = settings, sources_of(settings, self._lists), True
            self._config.recovered()
        self._config.fingerprint = before

    def _config_is_changing(self) -> bool:
        path = self._files().get(self._config)
        return path is not None and fingerprint(path) != self._config.fingerprint

    def _keep_fixed_settings(self, settings: Settings) -> Settings:
        """Return the new settings, with the old values of the keys that only a restart can change."""
        fixed = {key: getattr(self.settings, key) for key in _FIXED_AT_START}
        bound = dataclasses.replace(settings, **fixed)
        if unprotected := bound.unprotected():
            raise ConfigError(f"{unprotected[0]} stays as it is until a restart, and {unprotected[1]}")
        if moved := [key for key in fixed if getattr(settings, key) != fixed[key]]:
            log.warning("%s: the change to %s needs a restart", self._config_path, " and ".join(moved))
        return bound

    async def _read_list(self, source: Source, path: Path) -> None:
        """A file's new lines may be meant for a new login, so they wait for an edit of the settings."""
        before = fingerprint(path)
        if source.origin.login and self._config.problem:
            if before != source.fingerprint:
                self._fail(
                    source, ConfigError("its entry has a login, so it waits until the settings are mended")
                )
            return
        try:
            listing = await asyncio.to_thread(read_file, path, source.origin.scheme)
        except ConfigError as error:
            self._fail(source, error)
        else:
            if fingerprint(path) != before or (source.origin.login and self._config_is_changing()):
                return
            await self._accept(source, listing)
            self._dirty = True
        source.tried, source.fingerprint = True, before

    def _update_tasks(self, restart: bool) -> None:
        """Keeps one task watching the files, and one refreshing each URL."""
        paths = with_symlinks(self._files().values())
        wanted: dict[Hashable, Callable[[], Coroutine[None, None, None]]]
        wanted = {paths: partial(notify, paths, self._wake.set)}
        for source in self._urls():
            every = min(entry.refresh for entry in source.entries)
            wanted[source, every] = partial(self._refresh, source, every, at_once=restart)
        for key in list(self._tasks):
            if restart or key not in wanted:
                self._tasks.pop(key).cancel()
        for key in wanted.keys() - self._tasks.keys():
            self._tasks[key] = asyncio.create_task(wanted[key]())

    async def _refresh(self, source: Source, every: float, at_once: bool) -> None:
        if at_once or not source.tried:
            await self._fetch(source)
        retry = URL_RETRY
        while True:
            await asyncio.sleep(min(retry, every) if source.problem else every)
            retry = min(retry * 2, URL_RETRY_MAX) if source.problem else URL_RETRY
            await self._fetch(source)

    async def _fetch(self, source: Source, at_start: bool = False) -> None:
        try:
            data = await download(str(source.origin.location), FIRST_TIMEOUT if at_start else TIMEOUT)
            listing = await asyncio.to_thread(read_list, data, scheme=source.origin.scheme, downloaded=True)
            if listing.could_be_message and (
                last := await self._copy_of(source) if at_start else source.listing
            ):
                listing.check_against(last)
        except ConfigError as error:
            if at_start:
                source.listing, source.saved = await self._copy_of(source), True
            self._fail(source, error)
        else:
            await self._accept(source, listing)
            self._fetched = True
        source.tried = True

    async def _copy_of(self, source: Source) -> Listing | None:
        return await asyncio.to_thread(self._copies.load, source.origin) if self._copies else None

    def _fail(self, source: Source, error: ConfigError) -> None:
        if source.previous:
            source.previous, self._dirty = None, True
            self._wake.set()
        source.failed(error)

    async def _accept(self, source: Source, listing: Listing) -> None:
        source.recovered()
        if await asyncio.to_thread(operator.eq, listing, source.listing):
            return
        source.listing, source.previous, source.saved = listing, None, False
        self._dirty = True
        self._wake.set()
        name = source.origin.name
        for skipped in listing.skipped[:_SKIPPED_SHOWN]:
            log.warning("%s: skipped %s", name, skipped)
        if (more := len(listing.skipped) - _SKIPPED_SHOWN) > 0:
            log.warning("%s: skipped %d more lines; `rotagate parse` shows them all", name, more)


def _is_stream(path: Path) -> bool:
    try:
        return path.is_fifo() or path.is_char_device()
    except OSError:
        return False
