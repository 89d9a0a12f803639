"""One request of a client, and the way to answer it, in either version of HTTP."""

import asyncio
from abc import ABC, abstractmethod

from gateway.policy.model.attempt import Attempt, Caller
from gateway.policy.model.job import Job
from gateway.proxy.requests import Decrypted
from gateway.upstream.bodies import Body
from gateway.upstream.heads import Head
from gateway.upstream.request import Request


class Client(ABC):
    """What writes raises `ConnectionError` once the client has gone."""

    caller: Caller
    decrypted: Decrypted | None
    keep_alive: bool

    @abstractmethod
    def header(self, name: str) -> str | None: ...

    @property
    @abstractmethod
    def cookies(self) -> str: ...

    @abstractmethod
    def request_inside(self, decrypted: Decrypted) -> tuple[str, Request]:
        """The host that a decrypted request names, and the request. Raises `Refused`."""

    @abstractmethod
    def take_body(self, request: Request) -> None:
        """Put the body in the request, if all of it has come."""

    @abstractmethod
    async def read_body(self, request: Request) -> bytes:
        """More of the body. `request.is_whole` says when it has ended."""

    @abstractmethod
    def send_interim(self, head: Head) -> None: ...

    @abstractmethod
    def begin(self, job: Job, attempt: Attempt, request: Request, head: Head, body: Body) -> None:
        """The head goes out with the first content."""

    @abstractmethod
    def send(self, body: Body, content: bytes) -> int:
        """The response ends with this if the body is done. Returns about how many bytes that took."""

    @abstractmethod
    def send_reply(self, reply: bytes) -> None:
        """A whole response of our own, from `replies.py`."""

    @property
    @abstractmethod
    def is_congested(self) -> bool: ...

    async def drain(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._drained()
        except TimeoutError:
            raise ConnectionAbortedError("the client has stopped reading") from None

    @abstractmethod
    async def _drained(self) -> None: ...

    @property
    @abstractmethod
    def gone(self) -> bool: ...

    async def check_is_waiting(self) -> None:
        """For a client that has closed its side. Raises `ConnectionError` unless it still reads."""
        raise ConnectionResetError("the client has gone")

    @abstractmethod
    def cut(self) -> None:
        """End a response early, in a way that shows that it is not whole."""
