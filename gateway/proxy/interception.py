"""Opening a client's TLS, so that each request inside it becomes a job of its own."""

import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from secrets import token_hex

from gateway.policy.engine import Engine
from gateway.policy.model.events import Notice
from gateway.policy.model.failures import Refused
from gateway.policy.model.job import Job
from gateway.policy.model.session import Login, Visitor
from gateway.proxy.front import HEAD_TIME, Front
from gateway.proxy.http2_front import Http2Front
from gateway.proxy.requests import Decrypted, Target, checked_target
from gateway.tasks import Tasks
from gateway.upstream.fingerprints import HTTP, fingerprint_of
from gateway.upstream.hello import FirstBytes, Hello, HelloReader, NoHello
from gateway.upstream.http2.preface import MAGIC, Preface
from gateway.upstream.imitation import why_not_reproduced
from gateway.upstream.link import Link
from gateway.upstream.request import profile_of
from gateway.upstream.tls import accept_tls, chose_http2

SILENT_CLIENT = 0.25  # A client that has sent nothing by then may be waiting for the server to speak.
# Mail, news, LDAP, DNS, FTP, XMPP, AMQP, IRC and MQTT clients start TLS on these, and name no protocol.
OTHER_PROTOCOLS = frozenset({465, 563, 636, 853, 989, 990, 993, 995, 5223, 5671, 6697, 8883})
MAX_WARNINGS = 20  # one for each of this many hosts
REJECTED = (
    "a client rejected our certificate for {name}: have it trust the CA (`rotagate ca` says how), "
    "or set `intercept: false` for a site whose certificate it pins"
)
UNOPENED = (
    "a tunnel to {name} stays unopened, as will others like it, because {why}. "
    "`intercept: force` opens it regardless"
)


class Interceptor:
    def __init__(
        self,
        engine: Engine,
        front: Front,
        http2: Http2Front,
        context_for: Callable[[str], Awaitable[ssl.SSLContext]],
        tasks: Tasks,
        handshakes: dict[Link, None],
    ) -> None:
        self._engine, self._front, self._http2, self._context_for = engine, front, http2, context_for
        self._tasks, self._handshakes = tasks, handshakes
        self._warned_of: set[str] = set()
        self.unopened = 0  # how many tunnels of browsers were passed through

    async def wait_for_hello(self, client: Link, reader: HelloReader) -> None:
        """No upstream is used until the client's first bytes show that it needs a tunnel."""
        until = time.monotonic() + SILENT_CLIENT
        self._handshakes[client] = None
        try:
            while (
                reader.read(client.buffer) is NoHello.PARTIAL and not client.eof and time.monotonic() < until
            ):
                await client.wait(client, until)
        except BaseException:
            client.abort()
            raise
        finally:
            self._handshakes.pop(client, None)

    def take(self, job: Job, client: Link, hello: FirstBytes) -> bool:
        """Take the client's connection, if it starts with a ClientHello that is to be opened."""
        sites = self._engine.sites
        if not sites.intercepts or not isinstance(hello, Hello) or job.unopened:
            return False
        name = job.host
        with suppress(Refused):
            name = checked_target(hello.server_name, job.port).host
        is_http = HTTP & {*hello.protocols} if hello.protocols else job.port not in OTHER_PROTOCOLS
        try:
            if not (sites.opens(job.host, name) and is_http) or self._spares_browser(job, hello, name):
                if not job.id:  # It has no upstream yet, so the rules of the site that it names can apply.
                    job.site = sites.of_request(job.host, name, name)
                return False
        except Refused as refused:
            self._engine.env.emit(Notice(f"refused a tunnel: {refused}"))
            client.abort()
            return True
        visitor = Visitor(Login(f"connection,{token_hex(6)}"))
        profile = profile_of(fingerprint_of(hello), Preface())
        decrypted = Decrypted(
            Target(job.host, job.port), name.lower().rstrip("."), job.options, visitor, profile
        )
        self._handshakes[client] = None
        self._tasks.spawn(self._open(client, decrypted))
        return True

    def _spares_browser(self, job: Job, hello: Hello, name: str) -> bool:
        """A site may block a browser whose hello is not that of its `User-Agent`."""
        if not (why := why_not_reproduced(hello)):
            return False
        if self._engine.sites.of_request(job.host, name, name).rule.intercept == "force":
            return False
        if not self.unopened:
            self._engine.env.emit(Notice(UNOPENED.format(name=name, why=why)))
        job.unopened = why
        self.unopened += 1
        return True

    async def _open(self, client: Link, decrypted: Decrypted) -> None:
        until = time.monotonic() + HEAD_TIME
        client.wait_until(lambda: until)
        is_open = False
        try:
            context = await self._context_for(decrypted.server_name)
            is_open = not client.eof and await self._handshake(client, context, decrypted.server_name)
        except OSError as error:
            self._engine.env.emit(Notice(f"cannot make a certificate for {decrypted.server_name}: {error}"))
        finally:
            self._handshakes.pop(client, None)
            if is_open:
                (self._http2 if client.buffer.startswith(MAGIC[:3]) else self._front).adopt(client, decrypted)
            else:
                client.abort()

    async def _handshake(self, client: Link, context: ssl.SSLContext, name: str) -> bool:
        try:
            await accept_tls(client, context)
        except TimeoutError:
            return False
        except OSError:
            if name not in self._warned_of and len(self._warned_of) < MAX_WARNINGS:
                self._warned_of.add(name)
                self._engine.env.emit(Notice(REJECTED.format(name=name)))
            return False
        if chose_http2(client):  # Some clients offer it, and speak HTTP/1.1 whatever is chosen.
            with suppress(OSError, EOFError):
                client.unread(await client.read_exactly(3))
        return True
