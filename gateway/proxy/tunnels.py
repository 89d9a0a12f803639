"""The tunnels that are open or opening, from a client's CONNECT or SOCKS request to their end."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.policy import outcomes
from gateway.policy.failures import Refused
from gateway.policy.jobs import Attempt, Job
from gateway.proxy.front import hang_up
from gateway.proxy.opening import Means, Opening
from gateway.proxy.relay import Relay
from gateway.upstream.link import Link


class Dialect(NamedTuple):
    """How a client is told whether it has its tunnel."""

    accepted: Callable[[Job, Attempt], bytes]
    refused: Callable[[Job, Refused], bytes]


class Tunnels:
    def __init__(self, means: Means) -> None:
        self._means = means
        self._clients: dict[Job, Link] = {}
        self._untold: dict[Job, Dialect] = {}

    def __len__(self) -> int:
        return len(self._clients)

    async def serve(self, job: Job, client: Link, dialect: Dialect) -> None:
        """Returns once the relay has the tunnel."""
        opening = Opening(self._means, job, client)
        self._clients[job], self._untold[job] = client, dialect
        try:
            await self._means.queue.admit(job)
            await opening.open()
            job.status = 200
            self._untold.pop(job, None)
            client.write(dialect.accepted(job, opening.attempt))
            await opening.prove()
        except BaseException as error:
            opening.abandon()
            self._turn_away(job, error)
            self._ended(job, str(error) if isinstance(error, Refused) else None)
            if not isinstance(error, Refused | ConnectionError):
                raise
        else:
            self.relay(job, opening.attempt, client, opening.link)

    def relay(self, job: Job, attempt: Attempt, client: Link, link: Link) -> None:
        self._clients[job] = client
        Relay(job, attempt, self._ended).start(self._means.dialer.alarms, client, link)

    def evict(self, applies: Callable[[Job], bool]) -> None:
        for job, client in list(self._clients.items()):
            if job.carrier and applies(job):
                client.transport.abort()

    def close(self, why: Refused) -> None:
        for job, client in list(self._clients.items()):
            if job in self._untold:
                self._turn_away(job, why)
            client.transport.abort()

    def _turn_away(self, job: Job, why: BaseException) -> None:
        dialect, client = self._untold.pop(job, None), self._clients[job]
        if dialect and isinstance(why, Refused):
            job.status = why.status
            hang_up(client, dialect.refused(job, why))
        else:
            client.close()

    def _ended(self, job: Job, error: str | None) -> None:
        del self._clients[job]
        outcomes.finish(job, error)
