"""Tracks background tasks that nobody awaits, so that they can be cancelled."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Tasks:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        task = self._loop.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def cancel(self) -> None:
        while self._running:
            await asyncio.sleep(0)  # A task cancelled before its first step would skip its clean-up.
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
