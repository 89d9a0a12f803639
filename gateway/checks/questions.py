"""Asking an upstream a question with a known answer. No request is sent to any target."""

import asyncio
import secrets
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import cached_property

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Failed, Kind
from gateway.policy.model.job import Job
from gateway.policy.model.results import Answer, Page, Question
from gateway.policy.model.upstream import Upstream
from gateway.proxy.requests import own_request
from gateway.tasks import Tasks
from gateway.upstream.dialer import Dialer
from gateway.upstream.exchange import Exchange
from gateway.upstream.protocols import protocol_of

ANSWER_TIME = 5.0
PEERS = 5


class Questioner:
    def __init__(self, dialer: Dialer, tasks: Tasks) -> None:
        self._engine, self._dialer, self._tasks = dialer.engine, dialer, tasks

    def tick(self) -> None:
        for upstream, question in self._engine.questions.due():
            self._tasks.spawn(self._settle(upstream, question))

    async def _settle(self, upstream: Upstream, question: Question) -> None:
        answer, others = await self._ask(upstream, question), []
        if self._engine.questions.needs_peers(question, answer):
            peers = self._engine.search.peers_of(upstream, PEERS)
            others = await asyncio.gather(*(self._ask(peer, question) for peer in peers))
        self._engine.attribution.questioned(upstream, question, answer, list(filter(None, others)))

    async def _ask(self, upstream: Upstream, question: Question) -> Answer | None:
        """None if the upstream could not be asked."""
        if question.page is None:
            for verify in (True, False):
                try:
                    return await self._through(
                        upstream, question.host, question.port, self._handshake(verify)
                    )
                except Failed as failed:
                    if failed.failure.kind is not Kind.TARGET_TLS:
                        break
            return None
        if protocol_of(upstream.spec).resolves_here:
            return None
        try:
            return await self._through(upstream, f"{secrets.token_hex(6)}.invalid", 80, self._request)
        except Failed as failed:
            return None if failed.failure.is_upstreams_own else Answer(is_right=True)

    async def _through(
        self, upstream: Upstream, host: str, port: int, ask: Callable[[Job, Attempt], Awaitable[Answer]]
    ) -> Answer | None:
        job = self._engine.own_job(host, port, ANSWER_TIME)
        if not self._engine.limits.has_room(job, upstream, time.monotonic()):
            return None
        attempt = self._engine.limits.begin(job, upstream)
        try:
            return await ask(job, attempt)
        finally:
            self._engine.dropped(job, attempt)

    async def _request(self, job: Job, attempt: Attempt) -> Answer:
        exchange = Exchange(self._dialer, job, attempt, own_request(f"http://{job.host}/")[1])
        await exchange.open()
        exchange.send()
        await exchange.receive()
        exchange.link.abort()
        size = exchange.body.length or len(exchange.take())
        return Answer(exchange.head.status >= 400, page=Page(exchange.head.status, size, 0))

    def _handshake(self, verify: bool) -> Callable[[Job, Attempt], Awaitable[Answer]]:
        async def ask(job: Job, attempt: Attempt) -> Answer:
            link = await self._dialer.tunnel(job, attempt)
            context = self._dialer.tls_through(attempt.upstream.spec) if verify else self._trusting
            await self._dialer.secure(job, attempt, link, job.host, context)
            certificate = link.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
            link.abort()
            return Answer(verify, certificate)

        return ask

    @cached_property
    def _trusting(self) -> ssl.SSLContext:
        """This is only for reading a certificate. Nothing is sent under it."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
