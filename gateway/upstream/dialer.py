"""Connecting to an upstream, and opening a tunnel through it."""

import asyncio
import errno
import ssl
import time
from functools import cached_property, lru_cache, partial
from ipaddress import ip_address
from weakref import WeakKeyDictionary, WeakSet

from gateway.policy.engine import Engine
from gateway.policy.model.attempt import Attempt, Role
from gateway.policy.model.failures import Failed, Failure, Kind, Refused, Stage
from gateway.policy.model.job import Job
from gateway.policy.model.spec import SCHEMES, Spec
from gateway.policy.model.upstream import Account, Vendor
from gateway.upstream.ahead import Ahead
from gateway.upstream.alarms import Alarms
from gateway.upstream.batches import Batches, Step
from gateway.upstream.connect_only import ConnectOnly
from gateway.upstream.contexts import Contexts
from gateway.upstream.diagnosis import NETWORK_ERRORS, diagnose
from gateway.upstream.fingerprints import Fingerprint
from gateway.upstream.heads import BadReply
from gateway.upstream.http2.target import TargetConnection
from gateway.upstream.idle import IdleLinks
from gateway.upstream.link import Link
from gateway.upstream.names import Names
from gateway.upstream.protocols import Handshake, protocol_of
from gateway.upstream.request import Profile
from gateway.upstream.shared import SharedLinks
from gateway.upstream.tls import chose_http2, connect_tls

MIN_WARM_RATE = 1.2  # An upstream gets warm connections from this many new ones a second.


class Dialer:
    def __init__(self, engine: Engine, most_idle: int = 0) -> None:
        self.engine = engine
        self._loop = asyncio.get_running_loop()
        self.alarms, self.batches = Alarms(), Batches()
        self._names = Names()
        self.own: dict[int, str] = {}  # This maps each port that the gateway listens on to its host.
        self.admin_port: int | None = None
        self._target_ca: str | None = None
        self._contexts = Contexts()
        self.idle = IdleLinks(most_idle)
        self.ahead = Ahead(engine, self.idle, most_idle // 2)
        self.shared = SharedLinks(self.idle)
        self.connect_only = ConnectOnly()
        self.had_room_at: WeakKeyDictionary[Vendor, float] = WeakKeyDictionary()  # as a tunnel showed
        self.logins_tried: WeakSet[Account] = WeakSet()  # These have had a 407 checked with a tunnel.

    @cached_property
    def tls(self) -> ssl.SSLContext:
        """Verifies against the system's certificates, or those in SSL_CERT_FILE."""
        return _trusting()

    def trust(self, target_ca: str | None) -> None:
        """Trust these roots too, in PEM form, for targets but not for upstreams."""
        self._target_ca = target_ca

    def tls_through(self, spec: Spec, fingerprint: Fingerprint | None = None) -> ssl.SSLContext:
        """For a target, which also trusts `target_ca` and the upstream's `ca`."""
        roots = self._target_ca, spec.ca
        verifier = _shared_trusting(*roots) if any(roots) else self.tls
        if not fingerprint:
            return verifier
        return self._contexts.imitating(fingerprint, verifier, partial(_trusting, *roots))

    def _take_warm(self, job: Job, attempt: Attempt) -> Link | None:
        """Only for a tunnel. If the connection has closed or broken a cap, a plain request could not tell."""
        upstream, policy = attempt.upstream, self.engine.standby
        if not policy.is_worth_warming(job, upstream) or job.port == self.admin_port:
            return None
        link = self.idle.take(upstream)
        self.ahead.note_demand(upstream, MIN_WARM_RATE)
        begin = partial(policy.begin_warming, upstream=upstream)
        self.ahead.refill(upstream, job, upstream.score.latency or 0, begin, self._warm)
        if link:
            policy.note_warm_used(attempt)
        return link

    async def _warm(self, job: Job, attempt: Attempt) -> Link:
        link = await self.connect(job, attempt)
        if greet := protocol_of(attempt.upstream.spec).greet:
            await self._speak(greet, job, attempt, link)
        return link

    async def connect(self, job: Job, attempt: Attempt, inner: ssl.SSLContext | None = None) -> Link:
        """A new connection to the upstream. `inner` is for our TLS to the target. Raises `Failed`."""
        if attempt.upstream.vendor.idle and (full := self.engine.limits.in_the_way_of(attempt.upstream)):
            self.idle.close_oldest(lambda upstream: full in (upstream.load, upstream.vendor))
        due = self.engine.timeouts.due
        spec, link = attempt.upstream.spec, Link(self.alarms, partial(due, job, attempt))
        try:
            if ":" in spec.host or spec.host[-1].isdigit():
                await link.in_time(self._dial(link, spec.host, spec.port))
            else:
                await link.in_time(self._dial_name(link, spec.host, spec.port, due(job, attempt)))
        except OSError as error:
            link.drop_alarm()
            raise Failed(diagnose(job, attempt, error)) from None
        if spec.port in self.own and self._is_own_listener(link, spec.port):
            link.abort()
            raise Failed(Failure(Kind.BAD_REPLY, Stage.CONNECT, "this upstream is the gateway itself"))
        # The guard covers targets that a client chose. A check has no id, and its target is the operator's.
        if (
            job.port == self.admin_port
            and (job.id or attempt.role is Role.STANDBY)
            and _is_on_this_machine(link)
        ):
            link.abort()  # Only the upstream knows what a name leads to, so every name on this port counts.
            raise Refused(403, "the gateway's admin port cannot be reached through the proxy")
        if SCHEMES[spec.scheme].tls:
            attempt.enter(Stage.PROXY_TLS, time.monotonic())
            await self.secure(job, attempt, link, spec.host, self.tls, inner)
        return link

    async def tunnel(self, job: Job, attempt: Attempt, inner: ssl.SSLContext | None = None) -> Link:
        """A tunnel to the job's target. Raises `Failed`."""
        spec = attempt.upstream.spec
        handshake, suits_warm = protocol_of(spec).handshake, not (inner and SCHEMES[spec.scheme].tls)
        if link := self._take_warm(job, attempt) if suits_warm else None:
            link.wait_until(partial(self.engine.timeouts.due, job, attempt))
            try:
                await self._speak(handshake, job, attempt, link)
            except Failed as failed:
                hung_up = failed.failure.kind is Kind.BAD_REPLY and failed.failure.unclear
                if not (hung_up or failed.failure.status == 408):
                    raise
                link = None  # That may be only because the connection had been idle.
                attempt.enter(Stage.CONNECT, time.monotonic())
        if not link:
            link = await self.connect(job, attempt, inner)
            await self._speak(handshake, job, attempt, link)
        self.engine.opened(job, attempt)
        return link

    async def _speak(self, step: Handshake, job: Job, attempt: Attempt, link: Link) -> None:
        attempt.enter(Stage.HANDSHAKE, time.monotonic())
        try:
            await step(job, attempt, link)
            await self.batches.join(Step.OPENED)
        except BaseException as error:
            link.abort()
            if isinstance(error, NETWORK_ERRORS):
                raise Failed(diagnose(job, attempt, error)) from None
            raise

    async def secured_tunnel(
        self, job: Job, attempt: Attempt, server_name: str, profile: Profile | None
    ) -> Link:
        """A tunnel with our own TLS to the target, whose certificate is always verified. Raises `Failed`."""
        context = self.tls_through(attempt.upstream.spec, profile.fingerprint if profile else None)
        link = await self.tunnel(job, attempt, context)
        await self.secure(job, attempt, link, server_name, context)
        self.engine.secured(job, attempt)
        if profile and chose_http2(link):
            return TargetConnection(link, self.alarms, profile.preface)
        return link

    async def try_tunnel(self, job: Job, like: Attempt) -> Failure | None:
        """Open a tunnel and close it again, with nobody charged. A refusal can only be the upstream's own."""
        now = time.monotonic()
        attempt = Attempt(like.upstream, now, now, credentials=like.credentials)
        try:
            link = await self.connect(job, attempt)
            attempt.enter(Stage.HANDSHAKE, time.monotonic())
            try:
                await protocol_of(attempt.upstream.spec).handshake(job, attempt, link)
            finally:
                link.abort()
        except Failed as failed:
            return failed.failure
        except BadReply as error:
            return Failure(Kind.BAD_REPLY, Stage.HANDSHAKE, str(error))
        except OSError, EOFError:
            return Failure(Kind.TUNNEL_REFUSED, Stage.HANDSHAKE, "no reply")
        return None

    async def secure(
        self,
        job: Job,
        attempt: Attempt,
        link: Link,
        host: str,
        context: ssl.SSLContext,
        inner: ssl.SSLContext | None = None,
    ) -> None:
        try:
            await connect_tls(link, context, host, inner)
        except BaseException as error:
            link.abort()
            if isinstance(error, OSError | UnicodeError):
                raise Failed(diagnose(job, attempt, error)) from None
            raise

    async def _dial(self, link: Link, address: str, port: int) -> None:
        await self.batches.join(Step.CONNECT)
        try:
            await self._loop.create_connection(lambda: link, address, port)
        except OSError as error:
            if error.errno == errno.EADDRNOTAVAIL and ":" in address:  # For IPv4 it means "out of ports".
                raise ConnectionError("this machine has no IPv6 address") from None
            raise

    async def _dial_name(self, link: Link, host: str, port: int, due: float) -> None:
        addresses = await self._names.resolve(host)
        for left, address in zip(range(len(addresses), 0, -1), list(addresses), strict=True):
            try:
                async with asyncio.timeout((due - time.monotonic()) / left if left > 1 else None):
                    await self._dial(link, address, port)
            except OSError:
                if left == 1:
                    self._names.forget(host)
                    raise
            else:
                addresses.sort(key=address.__ne__)  # The address that worked is tried first next time.
                return

    def _is_own_listener(self, link: Link, port: int) -> bool:
        if ip_address(self.own[port]).is_unspecified:
            return _is_on_this_machine(link)
        far = link.transport.get_extra_info("peername")
        return bool(far and far[0] == self.own[port])


def _trusting(*roots: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Vendors' CAs may lack extensions that no browser needs.
    context.set_alpn_protocols(["http/1.1"])
    for pem in filter(None, roots):
        context.load_verify_locations(cadata=pem)
    return context


_shared_trusting = lru_cache(maxsize=64)(_trusting)


def _is_on_this_machine(link: Link) -> bool:
    near, far = (link.transport.get_extra_info(end) for end in ("sockname", "peername"))
    return bool(near and far and (far[0] == near[0] or ip_address(far[0]).is_loopback))
