"""The addresses of upstreams' host names."""

import asyncio
import socket
import time

LIFE = 30.0
MAX_NAMES = 10_000
MAX_ADDRESSES = 3  # for one name


class Names:
    def __init__(self) -> None:
        self._lookups: dict[str, tuple[float, asyncio.Future[list[str]]]] = {}

    async def resolve(self, host: str) -> list[str]:
        """Those who ask at once share one lookup. They share the list too, and may reorder it."""
        expires, lookup = self._lookups.get(host, (0.0, None))
        if lookup is None or time.monotonic() >= expires or (lookup.done() and lookup.exception()):
            if len(self._lookups) >= MAX_NAMES:
                self._lookups.clear()
            lookup = asyncio.ensure_future(_look_up(host))
            lookup.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody may wait.
            self._lookups[host] = time.monotonic() + LIFE, lookup
        return await asyncio.shield(lookup)

    def forget(self, host: str) -> None:
        self._lookups.pop(host, None)


async def _look_up(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4_first = sorted(found, key=lambda entry: entry[0] != socket.AF_INET)
    return list(dict.fromkeys(str(entry[4][0]) for entry in ipv4_first))[:MAX_ADDRESSES]
