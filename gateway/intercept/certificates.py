"""The TLS contexts of the hosts that clients have asked for lately."""

import asyncio
import ssl
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from gateway.intercept.authority import Authority
    from gateway.intercept.leaves import Issuer

MAX_HOSTS = 1000  # Past this, the least recently used is forgotten.
RENEW_AFTER = 86_400.0  # This is early in a certificate's life, for a client whose clock is ahead.


class _Entry(NamedTuple):
    context: asyncio.Future[ssl.SSLContext]
    made_at: float  # This is by the wall clock, which certificates follow even while the machine sleeps.

    @property
    def is_usable(self) -> bool:
        failed = self.context.done() and self.context.exception()
        return not failed and abs(time.time() - self.made_at) < RENEW_AFTER


class Certificates:
    def __init__(self) -> None:
        self._issuer: Issuer | None = None
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        # With a thread of its own, a burst of new hosts delays no name lookup and no reload.
        self._thread = ThreadPoolExecutor(1, "certificates")

    @property
    def authority(self) -> Authority | None:
        return self._issuer.authority if self._issuer else None

    @property
    def pem(self) -> str:
        """The CA's certificate, without its key. It is empty until there is a CA."""
        return self.authority.pem if self.authority else ""

    def use(self, authority: Authority) -> None:
        """Sign with this CA from now on."""
        from gateway.intercept.leaves import Issuer  # A gateway that opens no HTTPS never imports it.

        if authority != self.authority:
            self._issuer = Issuer(authority)
            self._entries.clear()

    async def context_for(self, name: str) -> ssl.SSLContext:
        """A server context for an IP address, or for a host name in lower-case ASCII.

        Raises `OSError` if no temporary file can be written, and `ValueError` for a name that is not ASCII.
        """
        assert self._issuer, "the gateway intercepts only while it has a CA"
        entry = self._entries.pop(name, None)
        if not (entry and entry.is_usable):
            making = asyncio.wrap_future(self._thread.submit(self._issuer.context, name))
            entry = _Entry(making, time.time())
        self._entries[name] = entry
        if len(self._entries) > MAX_HOSTS:
            self._entries.popitem(last=False)
        return await asyncio.shield(entry.context)  # Other clients may be waiting for it too.
