"""The TLS context for a target: it sends a hello like the client's, and always verifies."""

import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache

from gateway.policy.model.estimates import TokenBucket
from gateway.upstream import openssl
from gateway.upstream.fingerprints import Fingerprint
from gateway.upstream.imitation import MAX_FINGERPRINTS, nearest
from gateway.upstream.verification import SplitContext

MAX_WITH_ROOTS = 32

_split = lru_cache(MAX_FINGERPRINTS)(SplitContext)


class Contexts:
    """A standard context with roots of its own is the fastest to use, but loading them blocks the loop.

    So those are rationed. Any other hello borrows the roots of one verifier, and looks the same to a site.
    """

    def __init__(self) -> None:
        self._with_roots: OrderedDict[tuple[Fingerprint, ssl.SSLContext], ssl.SSLContext] = OrderedDict()
        self._loads = TokenBucket(burst=8, per_job=0, per_second=0.2)

    def imitating(
        self, client: Fingerprint, verifier: ssl.SSLContext, copy_verifier: Callable[[], ssl.SSLContext]
    ) -> ssl.SSLContext:
        key = client, verifier
        if context := self._with_roots.get(key):
            self._with_roots.move_to_end(key)
            return context
        if not (imitation := nearest(client)):
            return verifier
        if not (imitation.is_standard and self._loads.allows(0, time.monotonic())):
            return _split(imitation.context, verifier)
        self._loads.add(-1)
        context = self._with_roots[key] = copy_verifier()
        openssl.imitate(context, client)
        if len(self._with_roots) > MAX_WITH_ROOTS:
            self._with_roots.popitem(last=False)
        return context
