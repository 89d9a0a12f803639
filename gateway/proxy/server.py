"""The proxy's listeners: they turn each request into a job, and run it to its end."""

import asyncio
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from gateway.policy.model.events import CloseTunnels, Event, Notice, Throttled
from gateway.policy.model.failures import Refused
from gateway.policy.model.job import Job
from gateway.policy.model.options import Options
from gateway.policy.model.spec import Credentials
from gateway.proxy import replies, socks
from gateway.proxy.client import Client
from gateway.proxy.delivery import deliver
from gateway.proxy.fetch import Fetch
from gateway.proxy.front import HEAD_TIME, Connection, Front, reply_and_close
from gateway.proxy.http1 import Http1Client
from gateway.proxy.http2_front import Http2Front
from gateway.proxy.interception import Interceptor
from gateway.proxy.queue import Peers, Queue
from gateway.proxy.requests import (
    Decrypted,
    authorised,
    basic_credentials,
    forwarded,
    logs_connection_in,
    target_of,
)
from gateway.proxy.services import Services
from gateway.proxy.standby import StandbyTunnels
from gateway.proxy.tunnels import Replies, Tunnels
from gateway.proxy.unused import UnusedTunnels
from gateway.proxy.username import check_pool_names
from gateway.tasks import Tasks
from gateway.upstream.batches import Step
from gateway.upstream.dialer import Dialer
from gateway.upstream.link import Link
from gateway.upstream.request import Request

REPEATABLE = ("GET", "HEAD", "OPTIONS")
FORM = 4096  # This much of a body is looked at for a password field.
# This many connections are accepted in one turn of the loop. uvloop accepts one per descriptor, so it gets
# copies of the listener. asyncio accepts a whole backlog, which could use up our descriptors uncounted.
ACCEPTS = 4
BACKLOG = 4096
RESERVE = 64  # The store, the admin port and the rest of the process need descriptors too.
HTTP = Replies(replies.established, replies.job_error)
SOCKS = Replies(lambda job: socks.reply(0), lambda job, refused: socks.refusal(refused))


class Proxy:
    def __init__(
        self,
        dialer: Dialer,
        descriptors: int,
        peers: Peers,
        context_for: Callable[[str], Awaitable[ssl.SSLContext]],
        on_finish: Callable[[Job], None],
    ) -> None:
        self.password: str | None = None
        self.reports_all = False  # Otherwise `on_finish` hears only of the jobs that failed.
        engine = self._engine = dialer.engine
        self._dialer, self._descriptors, self._on_finish = dialer, descriptors, on_finish
        self.tasks = Tasks()
        unused = UnusedTunnels(engine.waiting.is_in_the_way)
        self.queue = Queue(engine, peers, unused.make_room)
        self._services = Services(engine, dialer, self.queue, StandbyTunnels(dialer), unused, self.tasks)
        self._idle, self._ahead = dialer.idle, dialer.ahead
        self._fetching: dict[Job, Client] = {}
        self._handshakes: dict[Link, None] = {}  # SOCKS and TLS. The oldest is first, and is dropped first.
        self._servers: list[asyncio.Server] = []
        self._fronts: list[Front | Http2Front] = []
        self._clients: dict[Connection, None] = {}
        inside = self._new_front(self._on_decrypted, Link.abort)
        self._http2 = Http2Front(
            engine.env, dialer.alarms, self.tasks, self._on_decrypted, self._on_decrypted_end
        )
        self._fronts.append(self._http2)
        self.interceptor = Interceptor(engine, inside, self._http2, context_for, self.tasks, self._handshakes)
        self.tunnels = Tunnels(self._services, self.interceptor, self._finish)
        self._draining = False
        engine.env.listeners.append(self._on_event)

    async def serve(self, listener: socket.socket, *, always_ask: bool) -> None:
        loop = asyncio.get_running_loop()
        front = self._new_front(partial(self._on_plain, always_ask), partial(self._on_socks, always_ask))
        host, port = listener.getsockname()[:2]
        self._dialer.own[port] = host
        copies = 0 if isinstance(loop, asyncio.BaseEventLoop) else ACCEPTS - 1
        for copy in [listener, *(listener.dup() for _ in range(copies))]:
            self._servers.append(await loop.create_server(front, sock=copy, backlog=ACCEPTS))
        listener.listen(BACKLOG)

    def tick(self) -> None:
        self.queue.tick()
        self._idle.expire(self._engine.standby.may_hold)
        for front in self._fronts:
            front.expire()

    @property
    def busy(self) -> int:
        return len(self._fetching) + len(self.tunnels)

    def gauges(self) -> dict[str, int]:
        return {
            "requests": len(self._fetching),
            "tunnels": len(self.tunnels),
            "queued": self.queue.waiting,
            "standbys": self._ahead.opening + len(self._idle.ahead),
            "idle_connections": len(self._idle) - len(self._idle.ahead),
        }

    async def close(self, grace: float) -> None:
        """Take nothing new, give what is under way `grace` seconds, then close the rest."""
        self._draining = True
        for server in self._servers:
            server.close()
        await self._ahead.close()
        for front in self._fronts:
            front.close(busy_too=False)
        until = time.monotonic() + grace
        while (self.busy or self._http2.is_serving) and time.monotonic() < until:
            await asyncio.sleep(0.02)
        stopping = Refused(503, "the gateway is stopping")
        self.tunnels.close(stopping)
        for job, client in self._fetching.items():
            with suppress(ConnectionError):
                if job.status:
                    client.cut()
                else:
                    client.send_reply(replies.job_error(job, stopping))
        for front in self._fronts:
            front.close(busy_too=True)
        await self.tasks.cancel()
        self._idle.clear()

    def _new_front(
        self, start: Callable[[Http1Client], Awaitable[None]], on_socks: Callable[[Link], None]
    ) -> Front:
        serve = partial(self._serve, start)
        front = Front(
            self._dialer.alarms,
            serve,
            lambda client: self.tasks.spawn(serve(client)),
            on_socks,
            self._on_decrypted_end,
            self._make_room,
            self._clients,
        )
        self._fronts.append(front)
        return front

    def _on_decrypted_end(self, decrypted: Decrypted) -> None:
        self._engine.sessions.forget(decrypted.visitor.own_session.name)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, CloseTunnels):
            self.tunnels.close_matching(event)
        elif isinstance(event, Throttled):
            self._idle.clear()

    def _make_room(self) -> bool:
        """False if one more client could leave a job without the descriptor for its upstream."""
        clients = len(self._clients) + len(self._http2.open) + len(self._handshakes)
        used = clients + len(self._fetching) + 2 * len(self.tunnels) + self._ahead.opening
        room = self._descriptors - RESERVE - self._descriptors // 16 - used
        if room < len(self._idle):
            self._idle.clear()
        if room <= 0 and self._handshakes:
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.transport.abort()
            return True
        return room > 0 or self._http2.close_one_idle()

    def _authorise(self, always_ask: bool, credentials: Credentials | None) -> Options:
        options = authorised(credentials, self.password, always_ask=always_ask)
        if credentials:
            check_pool_names(options, self._engine.spending.meters)
        return options

    def _finish(self, job: Job, error: str | None) -> None:
        self._engine.finish(job, error)
        if error or self.reports_all:
            self._on_finish(job)

    async def _serve(
        self, start: Callable[[Http1Client], Awaitable[None]], client: Http1Client
    ) -> Http1Client:
        try:
            await start(client)
            if client.is_congested and client.keep_alive:  # It pipelines without reading.
                await client.drain(self._engine.env.rules.budget.idle)
        except Refused as refused:
            client.keep_alive = False
            client.connection.refuse(refused.status, str(refused))
            if refused.status == 400:
                self._engine.env.emit(Notice(f"refused a request: {refused}"))
        except ConnectionError:
            client.cut()
        return client

    def _on_plain(self, always_ask: bool, client: Http1Client) -> Awaitable[None]:
        message = client.message
        if message.path[0] in "/*":
            return _help(client)
        login = message.headers.get("Proxy-Authorization")
        options = self._authorise(always_ask, basic_credentials(login) if login else None)
        if message.method == "CONNECT":
            job = self._engine.new_job("CONNECT", *target_of(message.path), options)
            return self.tunnels.serve(job, client.detach(), HTTP)
        (host, port), request = forwarded(message)
        return self._fetch(self._engine.new_job(message.method, host, port, options), client, request)

    def _on_decrypted(self, client: Client) -> Awaitable[None]:
        """It goes to the target of its connection's CONNECT, with the options that that had."""
        engine, decrypted = self._engine, client.decrypted
        assert decrypted
        named, request = client.request_inside(decrypted)
        (host, port), visitor, request.profile = decrypted.target, decrypted.visitor, decrypted.profile
        site = engine.sites.of_request(host, decrypted.server_name, named)
        job = engine.new_job(request.method, host, port, decrypted.options, site)
        if (authorization := client.header("authorization")) and logs_connection_in(authorization):
            visitor.is_authenticated = True
        request.private = visitor.is_authenticated
        engine.logins.assign(job, visitor, request.path, authorization, client.cookies)
        return self._fetch(job, client, request)

    async def _fetch(self, job: Job, client: Client, request: Request) -> None:
        engine, batches = self._engine, self._dialer.batches
        client.take_body(request)
        job.url, job.server_name = hash(request.url), request.server_name
        job.repeatable = request.method in REPEATABLE and request.is_whole and not request.body
        fetch, error, upgraded = Fetch(self._services, job, client, request), None, False
        self._fetching[job] = client
        try:
            if job.options.lease:
                await self.queue.find_lease(job.options.lease)
            engine.admit(job, client.caller)
            await batches.join(Step.PICK)
            exchange = await fetch.run()
            if self._draining:
                client.keep_alive = False
            engine.served(job, exchange.attempt)
            job.status, decrypted = exchange.head.status, client.decrypted
            if decrypted and engine.logins.may_change(job, decrypted.visitor):
                form = request.body[:FORM]
                engine.logins.note(job, decrypted.visitor, form, client.cookies, exchange.head.values)
            error = await deliver(engine, batches, fetch, exchange)
            if job.status == 101 and isinstance(client, Http1Client):
                self.tunnels.relay(job, exchange.attempt, client.detach(), exchange.link)
                upgraded = True
        except Refused as refused:
            job.status, error = refused.status, str(refused)
            if self._draining or not request.is_whole:
                client.keep_alive = False
            with suppress(ConnectionError):
                client.send_reply(replies.job_error(job, refused, keep_alive=client.keep_alive))
        finally:
            del self._fetching[job]
            if fetch.upload:
                fetch.upload.cancel()
            if not upgraded:
                self._finish(job, error)

    def _on_socks(self, always_ask: bool, link: Link) -> None:
        self.tasks.spawn(self._serve_socks(link, partial(self._authorise, always_ask)))

    async def _serve_socks(self, link: Link, authorise: Callable[[Credentials | None], Options]) -> None:
        until = time.monotonic() + HEAD_TIME
        link.wait_until(lambda: until)
        self._handshakes[link] = None
        try:
            target, options = await socks.negotiate(link, authorise)
        except socks.Declined as declined:
            self._engine.env.emit(Notice(f"refused a SOCKS5 client: {declined}"))
            return reply_and_close(link, declined.reply)
        except OSError, EOFError:
            return link.abort()
        finally:
            self._handshakes.pop(link, None)
        job = self._engine.new_job("CONNECT", *target, options)
        return await self.tunnels.serve(job, link, SOCKS)


async def _help(client: Http1Client) -> None:
    client.keep_alive = False
    client.send_reply(replies.help_page(client.message.headers.get("Host", "HOST:PORT")))
