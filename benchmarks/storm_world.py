"""The storm's simulated pool and its clients."""

import asyncio
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from math import log
from random import Random

from gateway.demo.fleet import FakeUpstream, Mode, trickle

CLIENTS, PATIENCE = 64, 10.0
ANSWER, PAGE = 3 * 1024, 16 * 1024
HANDSHAKE = b"\x16\x03\x03" + (ANSWER - 5).to_bytes(2) + b"\x16" * (ANSWER - 5)
REQUEST = b"\x17\x03\x03\x00\xfb" + bytes(251)
FAULTS = (Mode.DOWN, Mode.SILENT, Mode.REJECTING, "slow", Mode.EMPTY_TUNNEL, Mode.FLAKY)
TURNING_BAD = 0.18
EXITS = {Mode.GOOD: 88, Mode.NO_EXIT: 6, Mode.SILENT: 3, Mode.EMPTY_TUNNEL: 3}  # of an endpoint's hundred


@cache
def client_hello(*protocols: str) -> bytes:
    outgoing, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(protocols)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="site.test").do_handshake()
    return outgoing.read()


async def _site(upstream: FakeUpstream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """The far end of a tunnel. The page names the upstream that carried it."""
    await reader.readexactly(len(client_hello()))
    await upstream.delay()
    if not writer.is_closing():
        writer.write(HANDSHAKE)
    await reader.readexactly(len(REQUEST))
    await upstream.delay()
    page = upstream.port.to_bytes(2) + bytes(PAGE - 2)
    if upstream.mode is Mode.TRICKLING:
        await trickle(page, writer)
    elif upstream.mode is not Mode.CUTTING and not writer.is_closing():
        writer.write(page)


class Fleet:
    def __init__(self, size: int, good: int, seed: int, faults: tuple[Mode | str, ...] = FAULTS) -> None:
        self.random, self._faults = Random(seed), faults
        self.upstreams = [FakeUpstream(carrier=_site, random=self.random) for _ in range(size)]
        self.good = self.random.sample(self.upstreams, good)  # and not yet turned bad

    @property
    def urls(self) -> list[str]:
        return [upstream.url for upstream in self.upstreams]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Fleet]:
        bad = count()
        try:
            for upstream in self.upstreams:
                await self.heal(upstream)
                if upstream not in self.good:
                    await self._spoil(upstream, self._faults[next(bad) % len(self._faults)])
            yield self
        finally:
            for upstream in self.upstreams:
                upstream.stop()

    async def decay(self, seconds: float) -> None:
        """Nearly a fifth of the good ones go bad, at random moments."""
        victims, began = self.random.sample(self.good, round(len(self.good) * TURNING_BAD)), time.monotonic()
        for at, victim in zip(sorted(self.random.uniform(0, seconds) for _ in victims), victims, strict=True):
            await asyncio.sleep(began + at - time.monotonic())
            self.good.remove(victim)
            await self._spoil(victim, self.random.choice(self._faults))

    async def heal(self, upstream: FakeUpstream) -> None:
        upstream.round_trip = self.random.uniform(0.02, 0.06)
        await upstream.become(Mode.GOOD)

    async def _spoil(self, upstream: FakeUpstream, fault: Mode | str) -> None:
        if isinstance(fault, Mode):
            await upstream.become(fault)
        else:
            upstream.round_trip = self.random.uniform(0.25, 0.6)


class Endpoint(Fleet):
    """One vendor address that gives each tunnel another exit."""

    def __init__(self, seed: int) -> None:
        super().__init__(1, 1, seed)
        self.upstreams[0].new_exit = self._new_exit

    def _new_exit(self) -> FakeUpstream:
        [endpoint], [mode] = self.upstreams, self.random.choices(list(EXITS), list(EXITS.values()))
        round_trip = endpoint.round_trip + self.random.lognormvariate(log(0.14), 0.9)
        return FakeUpstream(
            mode, port=endpoint.port, round_trip=round_trip, carrier=_site, random=self.random
        )


@dataclass
class Outcome:
    seconds: float
    pages: Counter[int] = field(default_factory=Counter)  # by the upstream's port
    in_time: int = 0  # pages that were whole before the end
    failed: int = 0
    times: list[float] = field(default_factory=list)  # of pages and failures alike

    @property
    def rate(self) -> float:
        return self.in_time / self.seconds

    @property
    def failed_share(self) -> float:
        return self.failed / len(self.times)


async def browse(port: int, seconds: float, next_site: Callable[[], str], clients: int = CLIENTS) -> Outcome:
    """A closed loop: each client asks for its next page when the last has come or failed. None retries."""
    outcome, end = Outcome(seconds), time.monotonic() + seconds

    async def client() -> None:
        while (began := time.monotonic()) < end:
            try:
                async with asyncio.timeout(PATIENCE):
                    outcome.pages[await _page(port, next_site())] += 1
                outcome.in_time += time.monotonic() < end
            except OSError, EOFError, RuntimeError:
                outcome.failed += 1
            outcome.times.append(time.monotonic() - began)

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcome


async def _page(port: int, site: str) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"CONNECT {site}:443 HTTP/1.1\r\nHost: {site}:443\r\n\r\n".encode())
        if (await reader.readuntil(b"\r\n\r\n"))[9:12] != b"200":
            raise ConnectionRefusedError
        writer.write(client_hello())
        header = await reader.readexactly(5)
        if (
            header[0] != HANDSHAKE[0]
            or header + await reader.readexactly(int.from_bytes(header[3:])) != HANDSHAKE
        ):
            raise ConnectionAbortedError("not TLS, or not the site's certificate")
        writer.write(REQUEST)
        return int.from_bytes((await reader.readexactly(PAGE))[:2])
    finally:
        writer.close()
