"""The tunnels that are open or opening, from a client's CONNECT or SOCKS request to their end."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.events import CloseTunnels
from gateway.policy.model.failures import Refused
from gateway.policy.model.job import Job
from gateway.policy.model.upstream import Upstream
from gateway.proxy.front import reply_and_close
from gateway.proxy.interception import Interceptor
from gateway.proxy.opening import Opening
from gateway.proxy.relay import Relay
from gateway.proxy.services import Services
from gateway.upstream.batches import Step
from gateway.upstream.hello import HelloReader
from gateway.upstream.link import Link


class Replies(NamedTuple):
    """How a client is told whether it has its tunnel."""

    accepted: Callable[[Job], bytes]
    refused: Callable[[Job, Refused], bytes]


class Tunnels:
    def __init__(
        self, services: Services, interceptor: Interceptor, finish: Callable[[Job, str | None], None]
    ) -> None:
        self._services, self._interceptor, self._finish = services, interceptor, finish
        self._clients: dict[Job, Link] = {}
        self._unanswered: dict[Job, Replies] = {}

    def __len__(self) -> int:
        return len(self._clients)

    async def serve(self, job: Job, client: Link, replies: Replies) -> None:
        """Returns once the relay or the interceptor has the connection."""
        reader = HelloReader()
        if not job.site.rule.intercept:
            self._unanswered[job] = replies
        else:
            client.write_soon(replies.accepted(job))
            await self._interceptor.wait_for_hello(client, reader)
            if self._interceptor.take(job, client, reader.read(client.buffer)):
                return
            if client.eof and not client.buffer:
                client.close()
                return
        opening = Opening(self._services, job, client, reader)
        self._clients[job], batches = client, self._services.dialer.batches
        try:
            if job.options.lease:
                await self._services.queue.find_lease(job.options.lease)
            self._services.engine.admit(job, client)
            await batches.join(Step.PICK)
            await opening.open()
            job.status = 200
            if self._unanswered.pop(job, None):
                client.write_soon(replies.accepted(job))
            first = await opening.first_bytes()
            await batches.join(Step.FIRST_BYTES)
            # The hello may have come late, or may name a site where the CONNECT gave only an address.
            if self._interceptor.take(job, client, reader.read(client.buffer)):
                opening.abandon()
                self._ended(job, None)
                return
            await opening.confirm(first)
        except BaseException as error:
            opening.abandon()
            self._refuse(job, error)
            self._ended(job, str(error) if isinstance(error, Refused) else None)
            if not isinstance(error, Refused | ConnectionError):
                raise
        else:
            self.relay(job, opening.attempt, client, opening.link, is_tls=opening.is_tls)

    def relay(self, job: Job, attempt: Attempt, client: Link, link: Link, *, is_tls: bool = False) -> None:
        self._clients[job] = client
        Relay(self._services, job, attempt, self._ended, is_tls).start(
            self._services.dialer.alarms, client, link
        )

    def close_matching(self, wanted: CloseTunnels) -> None:
        for job, client in list(self._clients.items()):
            if job.carrier and _matches(wanted, job, job.carrier.upstream):
                client.transport.abort()

    def close(self, why: Refused) -> None:
        for job, client in list(self._clients.items()):
            if job in self._unanswered:
                self._refuse(job, why)
            client.transport.abort()

    def _refuse(self, job: Job, why: BaseException) -> None:
        replies, client = self._unanswered.pop(job, None), self._clients[job]
        if replies and isinstance(why, Refused):
            job.status = why.status
            reply_and_close(client, replies.refused(job, why))
        else:
            client.close()

    def _ended(self, job: Job, error: str | None) -> None:
        del self._clients[job]
        self._finish(job, error)


def _matches(wanted: CloseTunnels, job: Job, upstream: Upstream) -> bool:
    return (
        (wanted.upstreams is None or upstream.id in wanted.upstreams)
        and wanted.session in (None, job.session.name if job.session else "")
        and wanted.site in (None, job.site.name)
        and wanted.request in (None, job.id)
        and (job.fault is not None or not wanted.only_broken)
        and wanted.pool in (None, upstream.spec.pool)
    )
